"""Categories as people write them."""

from collections.abc import Sequence

import polars as pl

from slopewood.cli.tables.cells import MISSING, MISSING_UNLESS_TEXT, Cells, is_error
from slopewood.cli.tables.options import Reading


def _plain(text: pl.Series) -> pl.Series:
    """Without differences that cannot be seen."""
    return text.str.normalize("NFC").str.replace_all(r"[\s\x00]+", " ").str.strip_chars()


def _is_among(plain: pl.Series, spellings: Sequence[str]) -> pl.Series:
    return plain.str.to_lowercase().is_in([word.strip().lower() for word in spellings])


def _respell(text: pl.Series, old: pl.Series, new: pl.Series) -> pl.Series:
    is_changed = old.ne_missing(new)
    if not is_changed.any():
        return text
    return text.replace(old.filter(is_changed), new.filter(is_changed))


def learn_labels(text: pl.Series, reading: Reading) -> pl.Series:
    """A training column's categories."""
    spellings = text.drop_nulls().unique()
    plain = _plain(spellings)
    is_missing = _is_among(plain, MISSING) | is_error(plain, reading)
    others = plain.filter(~is_missing)
    # Among codes such as DE and FR, or EU and APAC, NA is Namibia or North America.
    if others.str.contains(r"^[A-Z]{2,5}$").all() and len(others) > 1:
        is_missing &= plain != "NA"
    return _respell(
        text, spellings, plain.set(is_missing | _is_among(plain, reading.missing), None)
    )


def _look_up(keys: pl.Series, known_keys: pl.Series, known: pl.Series) -> pl.Series:
    is_clear = known_keys.is_unique() & known_keys.is_not_null()
    return keys.replace_strict(
        known_keys.filter(is_clear), known.filter(is_clear), default=None, return_dtype=pl.String
    )


def _as_code(plain: pl.Series) -> pl.Series:
    """What a spreadsheet leaves of a code such as 00501, or of true."""
    code = plain.str.extract(r"^0*([0-9]+)(?:\.0+)?$")
    return code.fill_null(plain.str.to_lowercase().str.extract("^(true|false)$"))


class Labels:
    """Reads one column's batches as the categories of training."""

    def __init__(self, known: Sequence[str], reading: Reading) -> None:
        self._reading = reading
        self._known = pl.Series(known, dtype=pl.String)
        self._plain = _plain(self._known)

    def __call__(self, cells: Cells) -> pl.Series:
        text = cells.values
        spellings = text.drop_nulls().unique()
        is_known = spellings.is_in(self._known.implode())
        odd = spellings.filter(~is_known | _is_among(spellings, self._reading.missing))
        if odd.is_empty():
            return text
        plain = _plain(odd)
        found = _look_up(plain, self._plain, self._known)
        found = found.fill_null(_look_up(_as_code(plain), _as_code(self._plain), self._known))
        is_gap = _is_among(plain, [*MISSING, *MISSING_UNLESS_TEXT]) | is_error(plain, self._reading)
        is_missing = found.is_null() & is_gap
        is_missing |= _is_among(plain, self._reading.missing)
        return _respell(text, odd, found.fill_null(odd).set(is_missing, None))
