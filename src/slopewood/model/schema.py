"""What a model knows about the columns it was trained on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

import numpy as np

from slopewood.arrays import Floats, Ints
from slopewood.model.profile import Profile

Label = str | int | float | bool


class Kind(StrEnum):
    """What a column holds. Trees see every kind as numbers, with NaN for missing."""

    NUMBERS = "numbers"
    CATEGORIES = "categories"
    DATES = "dates"
    ZONED_DATES = "dates with a time zone"
    DURATIONS = "durations"
    NOTHING = "nothing but missing values"


@dataclass(frozen=True)
class Column:
    """How one column becomes numbers.

    A category becomes its position in `categories`, and any other one `len(categories)`. Dates
    and durations become seconds. `origin` is subtracted first where float64 would merge values.
    """

    kind: Kind = Kind.NUMBERS
    categories: tuple[Label, ...] = ()
    origin: int = 0
    # Whether the categories are text. It follows from them, and is kept when they are removed.
    is_text: bool = field(default=True, compare=False)

    def __post_init__(self) -> None:
        if self.categories:
            object.__setattr__(self, "is_text", isinstance(self.categories[0], str))

    @cached_property
    def codes(self) -> dict[Label, int]:
        """Each category's position."""
        return {label: code for code, label in enumerate(self.categories)}


PLAIN = Column()


class Operation(StrEnum):
    """How a derived column follows from its sources."""

    MEAN = "mean target"
    COUNT = "count"
    RANK = "rank"
    DIFFERENCE = "difference"
    SUM = "sum"
    PRODUCT = "product"
    RATIO = "ratio"
    HOUR = "hour"
    WEEKDAY = "weekday"
    DAY = "day"
    DAY_OF_YEAR = "day of year"
    MASKED = "masked"


STATISTICS = (Operation.MEAN, Operation.COUNT)  # the lookups that are learned from rows
LOOKUPS = (*STATISTICS, Operation.RANK)
ARITHMETIC = (Operation.DIFFERENCE, Operation.SUM, Operation.PRODUCT, Operation.RATIO)
KEY_BITS = 21
LEAST_NONZERO = float(np.float32(1e-35))  # LightGBM's; sizes up to this count as zero
ZEROS = (-LEAST_NONZERO, LEAST_NONZERO)


@dataclass(frozen=True, eq=False)
class Derived:
    """A numeric column that is computed from the table's own, as trees see them.

    A lookup finds one to three columns of categories among `keys`: each code plus 1, or 0 if
    missing, takes `KEY_BITS`, the first source highest. Arithmetic takes two numeric columns.
    The calendar parts take one of dates. A masked column is a copy of a numeric one in which
    the values that another library takes for missing are NaN.
    """

    operation: Operation
    sources: tuple[int, ...]
    keys: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # sorted
    values: Floats = field(default_factory=lambda: np.empty(0))
    default: float = 0.0  # for a key that is not listed
    statistic: int = 0  # the class or target that a mean is of
    min_divisor: float = -np.inf  # a ratio's divisor is raised to this, so it never reaches 0
    abs_divisor: bool = False  # whether the divisor first loses its sign
    masked: tuple[float, float] = ZEROS  # the lowest and the highest value that become NaN


@dataclass(frozen=True)
class Schema:
    """A table's columns. Plain numbers are not listed, as sparse tables have millions.

    Trees number the derived columns after the table's own.
    """

    n_columns: int
    names: tuple[str, ...] | None = None
    encoded: Mapping[int, Column] = field(default_factory=dict)
    derived: tuple[Derived, ...] = ()
    unsplit: frozenset[int] = frozenset()  # columns that trees do not use directly
    offset: int | None = None  # this column is added to the margins
    exposure: int | None = None  # and this one's logarithm
    needs_dense: bool = False  # the model is XGBoost's, for which an absent cell is missing
    rounds_integers: bool = False  # the model is LightGBM's, which reads integer arrays as float32
    profile: Profile | None = field(default=None, compare=False)  # an imported model has none

    @property
    def n_inputs(self) -> int:
        """Columns, own and derived."""
        return self.n_columns + len(self.derived)

    def column(self, index: int) -> Column:
        """The description of a column."""
        return self.encoded.get(index, PLAIN)

    def sources(self, index: int) -> tuple[int, ...]:
        """The table's own columns that a column stands for."""
        return (index,) if index < self.n_columns else self.derived[index - self.n_columns].sources

    def name(self, index: int) -> str:
        """A column's own name, or x0, x1 and so on; a derived one's formula."""
        if index < self.n_columns:
            return self.names[index] if self.names else f"x{index}"
        derived = self.derived[index - self.n_columns]
        which = f" {derived.statistic}" if derived.statistic else ""
        return f"{derived.operation}{which}({', '.join(map(self.name, derived.sources))})"
