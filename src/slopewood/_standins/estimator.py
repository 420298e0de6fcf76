"""What the peers' scikit-learn estimators share."""

import inspect
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from slopewood._standins.settings import Params, ParamTable


class BaseModel(BaseEstimator):  # type: ignore[misc]
    """An estimator with some declared parameters, which takes any of its peer's others too."""

    _defaults: ClassVar[Params]
    _table: ClassVar[ParamTable]
    _Booster: Any

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_defaults" in vars(cls):  # scikit-learn and editors read the signature

            def init(self: BaseModel, **params: Any) -> None:
                BaseModel.__init__(self, **params)

            declare = inspect.Parameter
            listed = [declare(x, declare.KEYWORD_ONLY, default=y) for x, y in cls._defaults.items()]
            first, last = inspect.signature(init).parameters.values()
            vars(init)["__signature__"] = inspect.Signature([first, *listed, last])
            cls.__init__ = init  # type: ignore[method-assign]

    def __init__(self, **params: Any) -> None:
        self.set_params(**self._defaults | params)

    def get_params(self, deep: bool = True) -> Params:
        """All the parameters, declared or not."""
        names = [*self._defaults, *self._get_param_names(), *getattr(self, "_other_names", ())]
        return {name: getattr(self, name) for name in names}

    def set_params(self, **params: Any) -> Self:
        """Change parameters, for the next fit."""
        if others := [name for name in params if name not in self._defaults]:
            self._other_names = [*dict.fromkeys([*getattr(self, "_other_names", ()), *others])]
        self.__dict__.update(params)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_Booster")

    def _fitted(self) -> Any:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit.")
        return self._Booster

    def _booster_params(self, *wrappers_own: str) -> Params:
        params = {x: y for x, y in self.get_params().items() if x not in wrappers_own}
        if isinstance(state := params["random_state"], np.random.RandomState | np.random.Generator):
            params["random_state"] = int(state.random() * 2**31)
        # A user's subclass may declare parameters of its own.
        declared = set(self._get_param_names()) - self._defaults.keys()
        return {x: y for x, y in params.items() if x not in declared or self._table.knows(x)}

    @property
    def n_features_in_(self) -> int:
        """The number of columns in the training table."""
        return self._fitted()._model.n_features_in_

    @property
    def feature_names_in_(self) -> Any:
        """The names of the columns in the training table, if they had any."""
        if not (names := self._fitted()._names):
            raise AttributeError("the training table had no column names.")
        return np.array(names, object)


def entry(listed: Any, index: int) -> Any:
    """A validation set's entry in an optional list or dict."""
    if isinstance(listed, dict):
        return listed.get(index)
    return listed[index] if listed is not None and index < len(listed) else None


def with_complement(probabilities: Any) -> Any:
    """A column for each class, if there is only the second one's."""
    is_binary = probabilities.ndim == 1
    return np.column_stack([1 - probabilities, probabilities]) if is_binary else probabilities
