"""Predicted distributions, and how much of their spread is the model's own doubt."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from slopewood.arrays import Floats
from slopewood.errors import DataError, ParameterError
from slopewood.losses.likelihood import Likelihood
from slopewood.params.declare import COUNT


class Distribution:
    """One distribution for each row.

    A method's argument is one number or one for each row, and gives shape (n_rows,). A list of
    levels, or values of shape (1, k) or (n_rows, k), gives shape (n_rows, k).
    """

    def __init__(self, family: Likelihood, margin: Floats) -> None:
        self._family = family
        self._margin = margin

    def __len__(self) -> int:
        return self._margin.shape[1]

    def __repr__(self) -> str:
        return f"Distribution({self._family.name!r}, {len(self)} rows)"

    @cached_property
    def _law(self) -> Any:
        return self._family.law(self._margin)

    @property
    def parameters(self) -> dict[str, Floats]:
        """Each row's parameters, by name."""
        return self._family.parameters(self._margin)

    def mean(self) -> Floats:
        """Each row's mean."""
        return self._family.predictions(self._margin)[0].copy()

    def variance(self) -> Floats:
        """Each row's variance. Student's t has an infinite one up to 2 degrees of freedom."""
        return self._law.var()

    def quantile(self, level: Any) -> Floats:
        """The least value that the target stays at or below with a chance of `level`."""
        levels = np.asarray(level)
        if levels.ndim > 1 or levels.dtype.kind != "f" or not ((levels > 0) & (levels < 1)).all():
            raise ParameterError(
                f"level must be a number above 0 and below 1, or a list of those; got {level!r}."
            )
        return self._law.ppf(levels[..., None]).T

    def _values(self, y: Any) -> Floats:
        """With the rows last, where they meet the parameters."""
        try:
            values = np.asarray(y, np.float64)
        except (TypeError, ValueError) as error:
            raise DataError(f"y must hold numbers: {error}.") from None
        if values.ndim > 2 or (values.ndim and len(values) not in (1, len(self))):
            raise DataError(
                f"y must be one number, or have {len(self)} rows; got shape {values.shape}. For "
                "several values in every row, pass a list in a list."
            )
        return values.T

    def cdf(self, y: Any) -> Floats:
        """The chance that the target is at most `y`."""
        return self._law.cdf(self._values(y)).T

    def log_density(self, y: Any) -> Floats:
        """The logarithm of the density at `y` or, for counts, of its chance."""
        law = self._law
        return (law.logpmf if self._family.is_discrete else law.logpdf)(self._values(y)).T

    def crps(self, y: Any) -> Floats:
        """The continuous ranked probability score, in the target's unit. Lower is better."""
        return self._family.crps(self._values(y), self._margin).T

    def sample(self, n_samples: int = 1, random_state: Any = 0) -> Floats:
        """Draws of shape (n_rows, n_samples). `random_state=None` gives new ones each time."""
        if n_samples not in COUNT:
            raise ParameterError(f"n_samples must be {COUNT}; got {n_samples!r}.")
        return self._law.rvs((n_samples, len(self)), np.random.default_rng(random_state)).T


@dataclass(frozen=True)
class Uncertainty:
    """A virtual ensemble's verdict on each row (Malinin, Prokhorenkova and Ustimenko, 2021).

    `model` is the variance of the members' means, which more data would reduce. `data` is the
    mean of their variances: the noise. `members` holds their distributions, the latest first.
    """

    members: tuple[Distribution, ...]

    @cached_property
    def model(self) -> Floats:
        """The variance that is due to the model."""
        return np.var([member.mean() for member in self.members], axis=0)

    @cached_property
    def data(self) -> Floats:
        """The variance that is due to noise."""
        return np.mean([member.variance() for member in self.members], axis=0)

    @property
    def total(self) -> Floats:
        """The variance of the members' mixture."""
        return self.model + self.data
