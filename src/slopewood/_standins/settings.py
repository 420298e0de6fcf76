"""Reading a peer's parameters: aliases, defaults, and the refusal of what is not supported."""

import difflib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from slopewood.config.declaration import LIST
from slopewood.config.names import counterpart
from slopewood.errors import ParameterError

Params = dict[str, Any]
# Scripts often carry these over from the other peer or an old version. Both peers only warn.
_LEFTOVERS = """
    silent use_label_encoder verbose verbose_eval n_estimators early_stopping_rounds metric metrics
    importance_type class_weight colsample_bylevel max_features subsample_for_bin n_rounds nrounds
    loss_function random_strength seed_everything is_training_metric maximize
"""


def as_list(value: Any) -> list[Any]:
    """The items of a list or of comma-separated text. Any other value is one item."""
    if isinstance(value, str):
        return [item.strip() for item in value.strip("[]() ").split(",") if item.strip()]
    return [] if value is None else [*value] if value in LIST else [value]


def _typed(value: Any, default: Any) -> Any:
    """A value in the type of its default, as the peers also take numbers and flags as text."""
    if isinstance(default, bool):
        return ("false", "true", "0", "1", "-", "+").index(str(value).lower()) % 2 == 1
    if isinstance(default, int) and float(value) % 1:
        raise ValueError
    return type(default)(float(value)) if isinstance(default, int | float) else value


def without_category_settings(params: Params) -> Params:
    """The parameters that matter for a table without categories."""
    unused = "cat_l2", "min_data_per_group", "max_cat_threshold", "max_cat_to_onehot"
    return {name: value for name, value in params.items() if name not in unused}


@dataclass(frozen=True)
class ParamTable:
    """All the parameters of a peer."""

    peer: str
    defaults: Params  # of the parameters that are translated
    choices: Mapping[str, Any]  # the supported values of some of those
    fixed: Params  # the parameters that are supported only at these values
    harmless: str  # the names of those that do not change the model
    aliases: str  # on each line, a main name and then its aliases
    peer_names: Mapping[str, str]  # by the name of slopewood's parameter

    def renamed(self, params: Params, names: str) -> Params:
        """Some of slopewood's parameters, with the values of the peer's that mean the same."""
        return {name: params[self.peer_names[name]] for name in names.split()}

    @cached_property
    def _main_names(self) -> dict[str, str]:
        lines = [line.split() for line in self.aliases.splitlines()]
        mains = {name: name for name in [*self.defaults, *self.fixed, *self.harmless.split()]}
        return mains | {name: names[0] for names in lines for name in names}

    def knows(self, name: str) -> bool:
        """Whether the peer has a parameter."""
        return name in self._main_names

    def with_main_names(self, given: Mapping[str, Any] | None) -> Params:
        """Some parameters without aliases. The main name wins, and then the shortest alias."""
        found: Params = {}
        given = {name: value for name, value in (given or {}).items() if value is not None}
        for name in sorted(given, key=lambda x: (self._main_names.get(x) != x, len(x), x)):
            main, value = self._main_names.get(name, name), given[name]
            used = found.setdefault(main, value)
            if str(value) not in (str(used), str(self.defaults.get(main, value))):
                warnings.warn(f"{name}={value} is ignored, as {main} is {used}.", stacklevel=2)
        return found

    def read(self, given: Mapping[str, Any]) -> Params:
        """Every translated parameter, from some with main names. All faults are raised at once."""
        params = dict(self.defaults)
        leftovers = {
            x for x in given if not self.knows(x) and (counterpart(x) or x in _LEFTOVERS.split())
        }
        if faults := [*self._faults({x: given[x] for x in given if x not in leftovers}, params)]:
            raise ParameterError(
                f"slopewood's stand-in for {self.peer} cannot use these settings: "
                f'{"; ".join(faults)}. See "Coming from LightGBM or XGBoost" in the manual.'
            )
        if unused := sorted(leftovers - {"verbose", "silent"}):
            text = f"{self.peer} has no parameter {' or '.join(unused)}, so it is ignored."
            warnings.warn(text, stacklevel=2)
        return params

    def _faults(self, given: Params, params: Params) -> Iterator[str]:
        """Describe each unusable setting, and put the others into `params`."""
        for name, value in given.items():
            default = self.defaults.get(name, self.fixed.get(name))
            try:
                value = _typed(value, default)
            except (ValueError, TypeError, OverflowError):
                yield f"{name}={value!r} is not of type {type(default).__name__}"
                continue
            if name not in self._main_names:
                close = difflib.get_close_matches(name, self._main_names, n=1)
                yield f"{name} is unknown" + "".join(f" (did you mean {x}?)" for x in close)
            elif name in self.fixed and as_list(value) != as_list(default):
                only = "" if default is None else f" (only {default!r} is)"
                yield f"{name}={value!r} is not supported{only}"
            elif name in self.choices and not callable(value):
                items = [str(item).lower() for item in as_list(value)]
                value = items if default is None else _typed(str(value).lower(), default)
                refused = [x for x in items if x.partition("@")[0] not in self.choices[name]]
                yield from (f"{name}={item!r} is not supported" for item in refused)
            if name in params:
                params[name] = value
