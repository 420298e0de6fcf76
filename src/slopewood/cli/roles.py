"""The flags that say what each column is for."""

from collections.abc import Sequence
from dataclasses import dataclass

from slopewood.tables.options import option


@dataclass(frozen=True)
class Roles:
    """Columns that are not inputs. A model file remembers them."""

    target: Sequence[str] = option("COLUMN", "What to predict.", ())
    event: str | None = option(
        "COLUMN", "For survival: 1 if the time is an event's, 0 if censored."
    )
    weight: str | None = option("COLUMN", "How much each row counts.")
    group: str | None = option("COLUMN", "Each row's query, or other group that must stay whole.")
    drop_unlabelled: bool = option("", "Leave out the rows whose target is missing.", False)

    def by_role(self) -> dict[str, tuple[str, ...]]:
        """The names that were given."""
        names = {"target": tuple(self.target)}
        for role in ("event", "weight", "group"):
            names[role] = () if getattr(self, role) is None else (getattr(self, role),)
        return {role: given for role, given in names.items() if given}


@dataclass(frozen=True)
class Inputs:
    """Every other column is an input, of the kind that its cells suggest."""

    drop: Sequence[str] = option("COLUMN", "A column to leave out, such as an identifier.", ())
    categories: Sequence[str] = option("COLUMN", "A column to read as categories.", ())
    numbers: Sequence[str] = option("COLUMN", "A column to read as numbers.", ())
