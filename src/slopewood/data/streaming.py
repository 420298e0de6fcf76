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
from slopewood.errors import ColumnTypeError, DataError, column_text

PARQUET_SUFFIXES = (".parquet", ".pq")
MAX_HELD_CELLS = 2**26  # a larger table's bins and raw cells are kept in temporary files
BATCH_CELLS = 2**20
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@contextmanager
def _as_data_errors(what: object) -> Iterator[None]:
    """Turn polars' errors into a `DataError` that names the source."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise DataError.of("{} cannot be read ({!s:.200}).", what, error) from None


@dataclass(frozen=True)
class Stream:
    """A table on disk, as consecutive parts that give the same rows each time they are read."""

    lazy_kind: ClassVar[str] = "a lazy frame"
    label: str
    columns: list[str]
    parts: list[pl.LazyFrame]
    sizes: list[int]

    def __len__(self) -> int:
        return sum(self.sizes)

    @property
    def is_large(self) -> bool:
        """Whether it is too large to hold in memory."""
        return len(self) * len(self.columns) > MAX_HELD_CELLS

    def select(self, names: Sequence[str]) -> "Stream":
        """Some of the columns, picked by position because polars reads names as patterns."""
        picked = pl.nth([*map(self.columns.index, names)])
        return replace(self, columns=[*names], parts=[part.select(picked) for part in self.parts])

    def _pair_with_parts(self, series: pl.Series) -> Iterator[tuple[pl.LazyFrame, pl.Series]]:
        """Each part, with its rows of a series that covers the whole table."""
        starts = np.cumsum([0, *self.sizes]).tolist()
        for part, start, size in zip(self.parts, starts, self.sizes, strict=False):
            yield part, series.slice(start, size)

    def where(self, chosen: Array) -> "Stream":
        """Some of the rows."""
        masked = [*self._pair_with_parts(pl.Series(chosen))]
        return replace(
            self,
            parts=[part.filter(mask) for part, mask in masked],
            sizes=[int(mask.sum()) for _, mask in masked],
        )

    def holding(self, series: pl.Series) -> "Stream":
        """The table with one column replaced by a series of the same name."""
        return replace(
            self,
            parts=[part.with_columns(values) for part, values in self._pair_with_parts(series)],
        )

    def collect(self) -> pl.DataFrame:
        """Read the whole table."""
        with _as_data_errors(self.label):
            return pl.concat(self.parts).collect()

    def column(self, name: str) -> pl.Series:
        """Read one column."""
        return self.select([name]).collect().to_series()

    def slices(self, n_cells: int) -> Iterator[pl.LazyFrame]:
        """Batches of rows of about `n_cells` cells each. There is always at least one."""
        step = max(n_cells // max(len(self.columns), 1), 256)
        for part, size in zip(self.parts, self.sizes, strict=True):
            yield from (part.slice(start, step) for start in range(0, size, step))
        if not len(self):
            yield self.parts[0]

    def source(self) -> TableSource:
        """A source that reads each column from disk whenever it is needed."""
        source = TableSource(len(self), len(self.columns), tuple(self.columns))
        source.read = lambda j: read_series(
            self.column(self.columns[j]), column_text(self.columns[j])
        )
        if self.is_large:
            fits_float32 = set(self.parts[0].collect_schema().dtypes()) <= {
                pl.Float32(),
                pl.Boolean(),
            }
            source.disk_type = np.float32 if fits_float32 else np.float64
        return source


def _natural_sort_key(path: Path) -> list[Any]:
    """Sort part.2 before part.10, because writers do not pad their file numbers."""
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)]


def _parse_hive_folders(subfolders: Sequence[str]) -> dict[str, Any]:
    pairs = [name.split("=", 1) for name in subfolders if "=" in name]
    return {key: None if text == _HIVE_NULL else unquote(text) for key, text in pairs}


def _hive_columns(folder: Path, files: Sequence[Path]) -> list[dict[str, Any]]:
    """For each file, the values that Hive-style subfolders (key=value) give its rows."""
    by_file = [_parse_hive_folders(file.relative_to(folder).parts[:-1]) for file in files]
    for key in {key for values in by_file for key in values}:
        with_key = [values for values in by_file if values.get(key) is not None]
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", values[key]) for values in with_key):
            for values in with_key:
                values[key] = int(values[key])
    return by_file


def _type_family(dtype: pl.DataType) -> str:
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
        file_of_type = {
            schema[name]: file for file, schema in schemas.items() if schema[name] != pl.Null
        }
        families = {
            _type_family(dtype): f"{dtype} in {file}" for dtype, file in file_of_type.items()
        }
        if len(families) > 1:
            raise ColumnTypeError.of(
                "column {column} is {}.", ", but ".join([*families.values()][:2]), column=name
            )
        empties = [pl.DataFrame(schema={"": dtype}) for dtype in file_of_type or [pl.Null()]]
        is_mixed_text = len(file_of_type) > 1 and "text" in families
        types[name] = (
            pl.String() if is_mixed_text else pl.concat(empties, how="vertical_relaxed").dtypes[0]
        )
    return types


def _list_files(folder: Path) -> list[Path]:
    """The Parquet files under a folder, except hidden and unfinished ones."""
    files = [
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in PARQUET_SUFFIXES
        and file.is_file()
        and not any(name[0] in "._" for name in file.relative_to(folder).parts)
    ]
    if not files:
        raise DataError(f"the folder {folder} holds no .parquet file.")
    return sorted(files, key=_natural_sort_key)


def _scan(file: Path, constants: Mapping[str, Any]) -> tuple[pl.LazyFrame, int]:
    """A file with any constant columns that it lacks, and its number of rows."""
    file.open("rb").close()  # raises the operating system's error, which is clearer
    with _as_data_errors(f"{file}, as Parquet,"):
        scan = pl.scan_parquet(file.resolve(), glob=False, hive_partitioning=False)
        n_rows = scan.select(pl.len()).collect().item()
        stored = scan.collect_schema()
    added = (pl.lit(value).alias(key) for key, value in constants.items() if key not in stored)
    return scan.with_columns(added), n_rows


def _cast_to_schema(
    scan: pl.LazyFrame, schema: pl.Schema, types: dict[str, pl.DataType]
) -> pl.LazyFrame:
    """The columns in the order of `types`, and of those types."""
    if [*schema.items()] == [*types.items()]:
        return scan
    return scan.select(
        pl.nth(schema.names().index(name)).cast(dtype) for name, dtype in types.items()
    )


def open_parquet(path: Path) -> Stream:
    """A file, or the files under a folder in the order of their names."""
    files = _list_files(path) if path.is_dir() else [path]
    scans, sizes = {}, {}
    for file, constants in zip(files, _hive_columns(path, files), strict=True):
        scans[file], sizes[file] = _scan(file, constants)
    # An empty file may declare any types, so it is skipped.
    files = [file for file in files if sizes[file]] or files[:1]
    schemas = {file: scans[file].collect_schema() for file in files}
    types = _common_types(schemas)
    parts = [_cast_to_schema(scans[file], schemas[file], types) for file in files]
    return Stream(str(path), [*types], parts, [sizes[file] for file in files])


def batches_of(X: Any, n_cells: int = 8 * BATCH_CELLS) -> Iterator[pl.DataFrame]:
    """The rows of a path, a lazy frame or a stream, in order; at least one batch."""
    if not isinstance(X, pl.LazyFrame):
        stream = X if isinstance(X, Stream) else open_parquet(Path(X))
        with _as_data_errors(stream.label):
            yield from (batch.collect() for batch in stream.slices(n_cells))
        return
    with _as_data_errors("X"):
        schema = X.collect_schema()
        batch = None
        for batch in X.collect_batches(chunk_size=math.ceil(n_cells / max(len(schema), 1))):
            yield batch
        if batch is None:
            yield schema.to_frame()


def _write_to_temporary_file(args: FitArgs, stack: ExitStack) -> FitArgs:
    """Run a lazy frame's query once: it may be slow, or order its rows differently each time."""
    frames = [args.X]
    names = {}
    path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "rows.parquet")
    with _as_data_errors("X"):
        for role, value in zip(FitArgs._fields[1:], args[1:], strict=True):
            if isinstance(value, pl.LazyFrame):
                frames.append(value.select(pl.all().name.prefix(f"({role}) ")))
                listed = frames[-1].collect_schema().names()
                names[role] = listed if len(listed) > 1 else listed[0]
        pl.concat(frames, how="horizontal").sink_parquet(path, compression="lz4")
    return args._replace(X=open_parquet(path), **names)


def open_streamed(args: FitArgs, stack: ExitStack) -> FitArgs:
    """Open a path or lazy frame as X, and read the arguments that name its columns.

    Any temporary file lasts until `stack` is closed.
    """
    args = _write_to_temporary_file(args, stack) if isinstance(args.X, pl.LazyFrame) else args
    stream = args.X if isinstance(args.X, Stream) else open_parquet(Path(args.X))
    named = args.named_columns(stream.columns)
    taken = {name for names in named.values() for name in names}
    arrays = {
        role: stream.select(names).collect() if len(names) > 1 else stream.column(names[0])
        for role, names in named.items()
    }
    features = stream.select([name for name in stream.columns if name not in taken])
    return args._replace(X=features.source(), **arrays)
