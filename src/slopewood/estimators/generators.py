"""The estimators that learn a whole table: to draw rows like it, or to fill its gaps."""

from typing import Any, ClassVar, Self

import narwhals as nw
import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin

from slopewood.config import parameters
from slopewood.config.declaration import COUNT, check_values, signature_of
from slopewood.config.resolve import Config
from slopewood.data.decoding import build_table, describe_layout, fill_table
from slopewood.data.table import TableSource, open_source
from slopewood.errors import ColumnTypeError, ParameterError
from slopewood.estimators.base import ModelHolder, params_of
from slopewood.training import conditionals


def _check_count(name: str, value: Any) -> None:
    if value not in COUNT:
        raise ParameterError.of("{parameter} must be {}; got {!r}.", COUNT, value, parameter=name)


class _TableEstimator(ModelHolder):
    def _config(self) -> Config:
        check_values(params_of(self))
        names = ("categorical_features", "random_state", "n_jobs")
        settings = {name: getattr(self, name) for name in names}
        return Config.of(**settings, verbose=False, owner=type(self).__name__)

    def _open(self, X: Any) -> TableSource:
        source = open_source(X)
        has_records = source.names and not nw.dependencies.is_into_dataframe(X)
        if source.sparse is not None or has_records:
            raise ColumnTypeError.of(
                "{} takes a data frame or a plain array, but {X} is sparse or holds records.",
                type(self).__name__,
            )
        return source


class BoostSynthesizer(_TableEstimator):
    """Synthetic data: new rows that resemble a table's. It gives no guarantee of privacy.

    Examples
    --------
    >>> import pandas as pd, slopewood as sw
    >>> X = pd.DataFrame({"city": ["Oslo", "Rome"] * 50, "degrees": [5, 20] * 50})
    >>> sw.BoostSynthesizer().fit(X).sample(1000).groupby("city")["degrees"].median().to_dict()
    {'Oslo': 5.0, 'Rome': 20.0}
    """

    _params_class: ClassVar[type] = parameters.SynthesizerParams

    @signature_of(parameters.SynthesizerParams)
    def __init__(self, **params: Any) -> None:
        super().__init__(**params)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn a table. `y` is ignored, so a target to be generated must be one of the columns."""
        config = self._config()
        table = conditionals.learn_table(config, self._open(X))
        layout = describe_layout(X, table)
        build_table(np.empty((0, table.schema.n_columns)), table.schema, layout)  # checks the types
        self.model_ = conditionals.fit_synthesizer(config, table, layout)
        return self

    def sample(self, n_rows: int = 1, random_state: Any = 0) -> Any:
        """Synthetic rows, as the same kind of table. `random_state=None` gives new ones."""
        _check_count("n_rows", n_rows)
        model, rng = self.model_, np.random.default_rng(random_state)
        assert model.table_model
        cells = conditionals.synthesize(model, n_rows, rng, self.n_jobs)
        return build_table(cells, model.schema, model.table_model.layout)


class BoostImputer(OneToOneFeatureMixin, TransformerMixin, _TableEstimator):  # type: ignore[misc]
    """Imputation: fills the gaps in a table from the other columns, and keeps all observed values.

    Examples
    --------
    >>> import pandas as pd, slopewood as sw
    >>> X = pd.DataFrame({"city": ["Oslo", "Rome"] * 50 + [None], "degrees": [5, 20] * 50 + [19]})
    >>> sw.BoostImputer().fit_transform(X)["city"].iloc[-1]
    'Rome'
    """

    _params_class: ClassVar[type] = parameters.ImputerParams

    @signature_of(parameters.ImputerParams)
    def __init__(self, **params: Any) -> None:
        super().__init__(**params)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn each column of a table from the others. The table may have gaps. `y` is ignored."""
        config = self._config()
        table = conditionals.learn_table(config, self._open(X))
        self.model_ = conditionals.fit_imputer(config, table, bool(self.sample_posterior))
        return self

    def _draws(self) -> bool:
        assert self.model_.table_model
        return self.model_.table_model.draws

    def _filled(self, X: Any, rng: np.random.Generator | None) -> Any:
        table = self.model_.read(self._open(X))
        return fill_table(X, table, conditionals.impute(self.model_, table, rng, self.n_jobs))

    def transform(self, X: Any) -> Any:
        """A copy of a table, of the same kind, with its gaps filled."""
        seed = self._config().draw_seed()
        return self._filled(X, np.random.default_rng(seed) if self._draws() else None)

    def sample(self, X: Any, n_samples: int = 5, random_state: Any = 0) -> list[Any]:
        """Multiple imputation: a list of completions of a table. This needs `sample_posterior`."""
        _check_count("n_samples", n_samples)
        if not self._draws():
            raise ParameterError.of("sample needs an imputer fitted with {sample_posterior:True}.")
        rng = np.random.default_rng(random_state)
        return [self._filled(X, rng) for _ in range(n_samples)]


TABLE_KINDS: dict[str, type[ModelHolder]] = {
    kind.__name__: kind for kind in (BoostSynthesizer, BoostImputer)
}
