"""What a model knows about the columns it was trained on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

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

    @cached_property
    def codes(self) -> dict[Label, int]:
        """Each category's position."""
        return {label: code for code, label in enumerate(self.categories)}


PLAIN = Column()


@dataclass(frozen=True)
class Schema:
    """A table's columns. Plain numbers are not listed, as sparse tables have millions."""

    n_columns: int
    names: tuple[str, ...] | None = None
    encoded: Mapping[int, Column] = field(default_factory=dict)

    def column(self, index: int) -> Column:
        """The description of a column."""
        return self.encoded.get(index, PLAIN)

    def name(self, index: int) -> str:
        """A column's own name, or x0, x1 and so on."""
        return self.names[index] if self.names else f"x{index}"
