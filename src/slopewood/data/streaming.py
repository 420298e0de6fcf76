"""Parquet files and lazy polars frames, read a column or a batch of rows at a time."""

import math
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import unquote

import numpy as np
import polars as pl

from slopewood._runtime.arrays import Array
from slopewood.data.arguments import FitArgs, check_same_columns
from slopewood.data.readers import read_series
from slopewood.data.table import TableSource
from slopewood.errors import ColumnTypeError, DataError

PARQUET_SUFFIXES = (".parquet", ".pq")
MAX_HELD_CELLS = 2**26  # a larger table's bins and raw cells are kept in temporary files
BATCH_CELLS = 2**20
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@contextmanager
def refusing_damage(what: object) -> Iterator[None]:
    """Turn the reader's errors into ours."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise DataError(f"{what} cannot be read ({error!s:.200}).") from None


@dataclass(frozen=True)
class Stream:
    """Runs of rows with the same columns, which give the same rows whenever they are read."""

    lazy_kind: ClassVar[str] = "a lazy frame"
    label: str
    columns: list[str]
    parts: list[pl.LazyFrame]
    sizes: list[int]

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def is_large(self) -> bool:
        """Whether it is too large to be held in memory as a matter of course."""
        return len(self) * len(self.columns) > MAX_HELD_CELLS

    def select(self, names: Sequence[str]) -> "Stream":
        """Some of the columns. They are picked by position, as polars reads names as patterns."""
        picked = pl.nth([*map(self.columns.index, names)])
        return replace(self, columns=[*names], parts=[own.select(picked) for own in self.parts])

    def _cut(self, series: pl.Series) -> Iterator[tuple[pl.LazyFrame, pl.Series]]:
        starts = np.cumsum([0, *self.sizes]).tolist()
        return (
            (own, series.slice(start, size))
            for own, start, size in zip(self.parts, starts, self.sizes, strict=False)
        )

    def where(self, chosen: Array) -> "Stream":
        """Some of the rows."""
        cut = [*self._cut(pl.Series(chosen))]
        return replace(
            self,
            parts=[own.filter(mask) for own, mask in cut],
            sizes=[int(mask.sum()) for _, mask in cut],
        )

    def holding(self, series: pl.Series) -> "Stream":
        """The same with other values in one column."""
        return replace(self, parts=[own.with_columns(run) for own, run in self._cut(series)])

    def collect(self) -> pl.DataFrame:
        """All of it."""
        with refusing_damage(self.label):
            return pl.concat(self.parts).collect()

    def column(self, name: str) -> pl.Series:
        """One column."""
        return self.select([name]).collect().to_series()

    def slices(self, n_cells: int) -> Iterator[pl.LazyFrame]:
        """Runs of rows of about so many cells; at least one."""
        step = max(n_cells // max(len(self.columns), 1), 256)
        for own, size in zip(self.parts, self.sizes, strict=True):
            yield from (own.slice(start, step) for start in range(0, size, step))
        if not len(self):
            yield self.parts[0]

    def source(self) -> TableSource:
        """The table, with each column read anew when it is needed."""
        source = TableSource(len(self), len(self.columns), tuple(self.columns))
        source.read = lambda j: read_series(
            self.column(self.columns[j]), f"column {self.columns[j]!r}"
        )
        if self.is_large:
            is_single = set(self.parts[0].collect_schema().dtypes()) <= {pl.Float32(), pl.Boolean()}
            source.disk_type = np.float32 if is_single else np.float64
        return source


def _in_natural_order(path: Path) -> list[Any]:
    """Writers number their files without padding."""
    return [int(own) if i % 2 else own for i, own in enumerate(re.split(r"([0-9]+)", str(path)))]


def _named_values(subfolders: Sequence[str]) -> dict[str, Any]:
    pairs = [name.split("=", 1) for name in subfolders if "=" in name]
    return {key: None if text == _HIVE_NULL else unquote(text) for key, text in pairs}


def _folder_values(folder: Path, files: Sequence[Path]) -> list[dict[str, Any]]:
    """The columns that subfolders named key=value stand for."""
    found = [_named_values(file.relative_to(folder).parts[:-1]) for file in files]
    for key in {key for own in found for key in own}:
        filled = [own for own in found if own.get(key) is not None]
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", own[key]) for own in filled):
            for own in filled:
                own[key] = int(own[key])
    return found


def _family(dtype: pl.DataType) -> str:
    if dtype.is_numeric() or dtype == pl.Boolean:
        return "numbers"
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return "text"
    return str(dtype.base_type()) + str(getattr(dtype, "time_zone", None) or "")


def _common_types(schemas: Mapping[Path, pl.Schema]) -> dict[str, pl.DataType]:
    """Each column's type in all files, or an error that names two which disagree."""
    check_same_columns(schemas)
    types = {}
    for name in next(iter(schemas.values())):
        found = {own[name]: file for file, own in schemas.items() if own[name] != pl.Null}
        families = {_family(dtype): f"{dtype} in {file}" for dtype, file in found.items()}
        if len(families) > 1:
            raise ColumnTypeError(f"column {name!r} is {', but '.join([*families.values()][:2])}.")
        empties = [pl.DataFrame(schema={"": dtype}) for dtype in found or [pl.Null()]]
        is_mixed_text = len(found) > 1 and "text" in families
        types[name] = (
            pl.String() if is_mixed_text else pl.concat(empties, how="vertical_relaxed").dtypes[0]
        )
    return types


def _list_files(folder: Path) -> list[Path]:
    """The Parquet files under a folder, less those that writers hide or have not finished."""
    files = [
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in PARQUET_SUFFIXES
        and file.is_file()
        and not any(name[0] in "._" for name in file.relative_to(folder).parts)
    ]
    if not files:
        raise DataError(f"the folder {folder} holds no .parquet file.")
    return sorted(files, key=_in_natural_order)


def _scan(file: Path, constants: Mapping[str, Any]) -> tuple[pl.LazyFrame, int]:
    """A file with any constant columns that it lacks, and its number of rows."""
    file.open("rb").close()  # for the system's own message
    with refusing_damage(f"{file}, as Parquet,"):
        scan = pl.scan_parquet(file.resolve(), glob=False, hive_partitioning=False)
        n_rows = scan.select(pl.len()).collect().item()
        stored = scan.collect_schema()
    added = (pl.lit(value).alias(key) for key, value in constants.items() if key not in stored)
    return scan.with_columns(added), n_rows


def _conformed(scan: pl.LazyFrame, own: pl.Schema, types: dict[str, pl.DataType]) -> pl.LazyFrame:
    """The columns in the order of `types`, and of those types."""
    if [*own.items()] == [*types.items()]:
        return scan
    return scan.select(pl.nth(own.names().index(name)).cast(dtype) for name, dtype in types.items())


def open_parquet(path: Path) -> Stream:
    """A file, or the files under a folder in the order of their names."""
    files = _list_files(path) if path.is_dir() else [path]
    scans, sizes = {}, {}
    for file, constants in zip(files, _folder_values(path, files), strict=True):
        scans[file], sizes[file] = _scan(file, constants)
    files = [file for file in files if sizes[file]] or files[:1]  # an empty one may have any types
    schemas = {file: scans[file].collect_schema() for file in files}
    types = _common_types(schemas)
    parts = [_conformed(scans[file], schemas[file], types) for file in files]
    return Stream(str(path), [*types], parts, [sizes[file] for file in files])


def batches_of(X: Any, n_cells: int = 8 * BATCH_CELLS) -> Iterator[pl.DataFrame]:
    """The rows of a path, a lazy frame or a stream, in order; at least one batch."""
    if not isinstance(X, pl.LazyFrame):
        stream = X if isinstance(X, Stream) else open_parquet(Path(X))
        with refusing_damage(stream.label):
            yield from (own.collect() for own in stream.slices(n_cells))
        return
    with refusing_damage("X"):
        schema = X.collect_schema()
        batch = None
        for batch in X.collect_batches(chunk_size=math.ceil(n_cells / max(len(schema), 1))):
            yield batch
        if batch is None:
            yield schema.to_frame()


def _spool(given: FitArgs, stack: ExitStack) -> FitArgs:
    """Run a lazy frame's query once, into a file: it may be slow, or give its rows in any order."""
    frames = [given.X]
    names = {}
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rows.parquet")
    with refusing_damage("X"):
        for role, own in zip(FitArgs._fields[1:], given[1:], strict=True):
            if isinstance(own, pl.LazyFrame):
                frames.append(own.select(pl.all().name.prefix(f"({role}) ")))
                listed = frames[-1].collect_schema().names()
                names[role] = listed if len(listed) > 1 else listed[0]
        pl.concat(frames, how="horizontal").sink_parquet(path, compression="lz4")
    return given._replace(X=open_parquet(path), **names)


def open_given(given: FitArgs, stack: ExitStack) -> FitArgs:
    """The same rows with a `TableSource` as X, which lasts as long as the stack."""
    given = _spool(given, stack) if isinstance(given.X, pl.LazyFrame) else given
    stream = given.X if isinstance(given.X, Stream) else open_parquet(Path(given.X))
    named = given.named_columns(stream.columns)
    taken = {name for names in named.values() for name in names}
    arrays = {
        role: stream.select(names).collect() if len(names) > 1 else stream.column(names[0])
        for role, names in named.items()
    }
    return given._replace(
        X=stream.select([own for own in stream.columns if own not in taken]).source(), **arrays
    )
