"""Tables and models that hold everything a model can, for the tests of prediction and export."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from samples import smooth, with_gaps

import slopewood as sw
from slopewood.data.table import Table, open_source
from slopewood.estimators.base import with_model
from slopewood.model.schema import ColumnKind, DerivedFeature, Operation

NAME = 'it\'s "a" -- /* b */ %s {0} $1 ??/\n\\'
TEXTS = [
    "plain",
    "O'Neil",
    '"); DROP TABLE input; --',
    "*/ x /*",
    "\\",
    "\\'",
    "=1+1",
    "é😀",
    "??/",
]
TEXTS += ["a\nb", " plain", "PLAIN", "%s {0} $x"]


def table(n_rows=600, seed=0):
    """A frame with every kind of column, and a target that needs them all."""
    X, y = smooth(n_rows, seed=seed, noise=0.1)
    rng = np.random.default_rng(seed)
    text, shop, grade = (rng.integers(n + seed, size=n_rows) for n in (len(TEXTS), 90, 4))
    when = rng.integers(-(10**15), 10**15, n_rows).astype("M8[us]")
    wait, serial = rng.integers(-(10**9), 10**9, n_rows), rng.integers(1000, size=n_rows)
    frame = pd.DataFrame(with_gaps(X, 0.1, seed), columns=["a", "b", NAME, "select"]).assign(
        text=np.array([*TEXTS, *["new"] * seed])[text],
        shop=shop.astype(str),
        grade=pd.Categorical(10 * grade),
        when=when,
        zoned=pd.Series(when[::-1]).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        wait=wait.astype("m8[us]"),
        serial=pd.array(2**60 + serial, "Int64"),
        count=rng.integers(-1, 3, n_rows),
        empty=np.nan,
    )
    y = y + text % 3 + shop % 2 + grade % 2 + wait / 1e9 + serial / 500
    y = y + when.view("i8") / 1e15 + when.view("i8")[::-1] / 1e15
    for name in "text", "shop", "grade", "when", "zoned", "wait", "serial":
        is_missing = rng.random(n_rows) < 0.08
        frame[name] = frame[name].mask(is_missing)
        y = y + is_missing
    return frame, y


FRAME, Y = table()
NEW = table(300, seed=1)[0]
TIMES = ["when", "zoned", "wait"]


def with_derived(frame, y, derived, **settings):
    """A model of derived features alone, fitted on their values as if they were columns."""
    schema = Table.learn(open_source(frame), None).schema
    schema = replace(schema, derived=tuple(derived))
    rows = Table.match(open_source(frame), schema, "")
    values = np.column_stack([rows.column(j) for j in range(schema.n_columns, schema.n_inputs)])
    model = sw.BoostRegressor(n_estimators=16, max_depth=4, colsample=0.4, **settings)
    ensemble = model.fit(values, y).model_.ensemble
    ensemble.nodes["column"] += schema.n_columns
    ensemble.terms["column"] += schema.n_columns
    return with_model(model, replace(model.model_, schema=schema))


def lookup(operation, sources):
    rng = np.random.default_rng(len(sources))
    keys = np.zeros(300, np.int64)
    for _ in sources:
        keys = keys << 21 | rng.integers(6, size=len(keys))
    keys = np.unique(keys)
    return DerivedFeature(operation, sources, keys, rng.normal(size=len(keys)), 0.25)


@cache
def derived_model():
    """What a default fit makes: an average of ensembles, over derived features."""
    derived = [lookup(Operation.MEAN, sources) for sources in [(4,), (4, 6), (4, 5, 6)]]
    derived += [lookup(Operation.COUNT, (4, 6))]
    derived += [
        DerivedFeature(Operation[name], (0, 1)) for name in ("DIFFERENCE", "SUM", "PRODUCT")
    ]
    derived += [DerivedFeature(Operation.RATIO, (0, 11)), DerivedFeature(Operation.RATIO, (11, 11))]
    derived += [
        DerivedFeature(Operation[n], (7,)) for n in ("HOUR", "WEEKDAY", "DAY", "DAY_OF_YEAR")
    ]
    return sw.average(
        [
            with_derived(FRAME, Y, derived, linear_leaves=True),
            with_derived(FRAME, Y, derived, growth="symmetric"),
            fitted("linear"),
            fitted("statistics"),
        ]
    )


LABELS = np.array(TEXTS)[np.digitize(Y, np.quantile(Y, [0.3, 0.6]))]
MODELS = {
    "constant": (sw.BoostRegressor, Y, {"growth": "leafwise"}),
    "linear": (sw.BoostRegressor, Y, {"linear_leaves": True}),
    "unguarded": (sw.BoostRegressor, Y, {"linear_leaves": True, "linear_guard": False}),
    "statistics": (sw.BoostRegressor, Y, {"target_statistics": True}),
    "trend": (sw.BoostRegressor, Y, {"extrapolate": ["a", "when"]}),
    "line": (sw.BoostRegressor, Y, {"booster": "linear"}),
    "dart": (sw.BoostRegressor, Y, {"booster": "dart", "n_parallel_trees": 2, "subsample": 0.7}),
    "targets": (sw.BoostRegressor, np.column_stack([1e6 + Y, -1e-50 * Y]), {}),
    "levels": (sw.BoostRegressor, Y, {"loss": "quantile", "quantile": [0.48, 0.5, 0.52]}),
    "offset": (sw.BoostRegressor, np.exp(Y / 4), {"loss": "gamma", "offset": "count"}),
    "squared log": (sw.BoostRegressor, np.exp(Y / 4), {"loss": "squared_log"}),
    "binary": (sw.BoostClassifier, np.median(Y) < Y, {}),
    "classes": (sw.BoostClassifier, LABELS, {"linear_leaves": True}),
    "labels": (sw.BoostClassifier, np.column_stack([Y > 3, Y > 5]), {}),
    "hinge": (sw.BoostClassifier, np.digitize(Y, [3, 5]), {"loss": "hinge"}),
}


@cache
def fitted(name):
    if name == "derived":
        return derived_model()
    kind, y, settings = MODELS[name]
    shape = {} if name == "line" else {"max_depth": 4}
    return kind(n_estimators=6, n_jobs=1, **shape, **settings).fit(FRAME, y)


def beside_thresholds(model, frame, dtype=np.float64):
    """For each split on a float column, rows that have its threshold and both neighbours."""
    schema, nodes = model.model_.schema, model.model_.ensemble.nodes
    parts = []
    for index in range(schema.n_columns):
        if schema.column(index).kind is ColumnKind.NUMBERS and frame.dtypes.iloc[index].kind == "f":
            at = nodes["threshold"][(nodes["left"] > 0) & (nodes["column"] == index)]
            at = np.unique(at[np.isfinite(at)]).astype(dtype)
            values = np.concatenate([np.nextafter(at, -np.inf), at, np.nextafter(at, np.inf)])
            values = np.append(values, np.array([0, np.nan, 1e30, -1e30], dtype)).repeat(8)
            rows = frame.sample(len(values), replace=True, random_state=index)
            parts.append(rows.assign(**{frame.columns[index]: values}))
    return pd.concat(parts, ignore_index=True)
