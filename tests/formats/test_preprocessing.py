"""Every preprocessing step gives what pandas or exact arithmetic gives, on every target."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest

import slopewood as sw
from slopewood.data.encoding import encode
from slopewood.data.readers import from_array
from slopewood.data.transforms import derive
from slopewood.estimators.base import with_model
from slopewood.fitted import FittedModel
from slopewood.model import preprocessing
from slopewood.model.ensemble import NO_CATEGORIES, NODE, TERM, Ensemble, Tree
from slopewood.model.preprocessing import Transform
from slopewood.model.schema import (
    KEY_BITS,
    TEXT_OPERATIONS,
    Column,
    ColumnKind,
    DerivedFeature,
    Operation,
    Schema,
)
from slopewood.model.text import Substrings
from slopewood.predict import single_row

pytestmark = pytest.mark.filterwarnings("ignore:X holds categories unseen")
RUNTIMES = ["onnx", "c", "sqlite", "duckdb", "postgresql"]
RNG = np.random.default_rng(0)
SPECIAL = [0.0, 0.25, -3.0, np.inf, -np.inf, np.nan]
N_ROWS = 200
FRAME = pd.DataFrame(
    {
        "a": np.append(np.repeat(SPECIAL, 6), RNG.normal(size=N_ROWS - 36)),
        "b": np.append(np.tile(SPECIAL, 6), RNG.normal(size=N_ROWS - 36)),
        "kind": RNG.choice(np.array(["x", "y", "new", None]), N_ROWS),
        "when": pd.Series(RNG.integers(-(5 * 10**15), 5 * 10**15, N_ROWS).astype("M8[us]")).shift(),
    }
)
SCHEMA = Schema(
    4,
    tuple(FRAME),
    {2: Column(ColumnKind.CATEGORIES, ("x", "y")), 3: Column(ColumnKind.DATES, origin=-(10**9))},
)
A, B, WHEN = FRAME["a"], FRAME["b"], FRAME["when"].dt
LOOKUP = {"sources": (2,), "keys": np.arange(3), "values": np.array([5.0, 6, 7]), "default": 8.0}
LOOKED_UP = FRAME["kind"].map({"x": 6, "y": 7, "new": 8}).fillna(5)
TEXT = {"sources": (2,), "deciles": np.zeros(9)}
SCORE = TEXT | {"substrings": Substrings([" x ", "e", "ew "]), "values": np.array([2.0, 3, -7])}
SCORED = FRAME["kind"].map({"x": 2 / 11**0.5, "y": 0.0, "new": -4 / 13**0.5}).fillna(0)
# For each operation: the feature's settings, and its values. A new operation needs an entry.
CASES = {
    Operation.MEAN: (LOOKUP, LOOKED_UP),
    Operation.COUNT: (LOOKUP, LOOKED_UP),
    Operation.RANK: (LOOKUP, LOOKED_UP),
    Operation.DIFFERENCE: ({"sources": (0, 1)}, A - B),
    Operation.SUM: ({"sources": (0, 1)}, A + B),
    Operation.PRODUCT: ({"sources": (0, 1)}, A * B),
    Operation.RATIO: (
        {"sources": (0, 1), "min_divisor": 0.5, "abs_divisor": True},
        A / B.abs().clip(lower=0.5),
    ),
    Operation.HOUR: ({"sources": (3,)}, (FRAME["when"] - WHEN.floor("D")) / pd.Timedelta("1h")),
    Operation.WEEKDAY: ({"sources": (3,)}, WHEN.day_of_week),
    Operation.DAY: ({"sources": (3,)}, WHEN.day),
    Operation.DAY_OF_YEAR: ({"sources": (3,)}, WHEN.day_of_year),
    Operation.HOLIDAY: (
        # The Mondays of March.
        {"sources": (3,), "keys": np.arange(1, 32) << KEY_BITS | 1, "values": np.arange(1.0, 32)},
        WHEN.day.where((WHEN.month == 3) & (WHEN.day_of_week == 0), 0),
    ),
    Operation.MASKED: ({"sources": (0,), "masked": (-3.0, 0.25)}, A.mask(A.between(-3, 0.25))),
    Operation.TEXT_LENGTH: (TEXT, FRAME["kind"].str.len() + 2),
    Operation.TEXT_SCORE: (SCORE, SCORED),
    Operation.TEXT_TOPIC: (SCORE, SCORED),
}
NESTED = [
    (
        DerivedFeature(Operation.RATIO, (0, 1, 1), min_divisor=0.5, inner=Operation.DIFFERENCE),
        (A - B) / B.clip(lower=0.5),
    ),
    (DerivedFeature(Operation.DIFFERENCE, (0, 1, 0), inner=Operation.PRODUCT), A * B - A),
]
LIMIT, IF_MISSING = 1000.0, -2000.0


def probe(feature, schema=SCHEMA):
    """A model that predicts one derived feature, clipped to a limit."""
    leaf, term = np.zeros(1, NODE), np.zeros(1, TERM)
    leaf["value"], leaf["size"] = IF_MISSING, 1
    term[0] = 1.0, 0.0, -LIMIT, LIMIT, schema.n_columns
    ensemble = Ensemble.of(np.zeros(1), [[Tree(leaf, NO_CATEGORIES, term)]])
    return with_model(
        sw.BoostRegressor(), FittedModel(replace(schema, derived=(feature,)), ensemble)
    )


def assert_computes(model, values, target, verify):
    predicted = model.predict(FRAME)
    np.testing.assert_allclose(predicted, values.clip(-LIMIT, LIMIT).fillna(IF_MISSING), atol=1e-9)
    if target == "record":
        np.testing.assert_array_equal(
            [*map(model.predict_one, FRAME.to_dict("records"))], predicted
        )
    else:
        assert verify(model, target, FRAME) < 1e-12


@pytest.mark.parametrize("target", ["record", *RUNTIMES])
@pytest.mark.parametrize("operation", Operation)
def test_every_operation_runs_on_every_target(operation, target, verify):
    settings, values = CASES[operation]
    assert_computes(probe(DerivedFeature(operation, **settings)), values, target, verify)


@pytest.mark.parametrize("target", ["record", *RUNTIMES])
@pytest.mark.parametrize(("feature", "values"), NESTED)
def test_arithmetic_on_three_columns_runs_on_every_target(feature, values, target, verify):
    assert_computes(probe(feature), values, target, verify)


@pytest.mark.parametrize(
    "feature",
    [DerivedFeature(op, **CASES[op][0]) for op in Operation if op not in TEXT_OPERATIONS]
    + [feature for feature, _ in NESTED],
)
def test_every_operations_partials_match_finite_differences(feature):
    transform = Transform.of(feature, SCHEMA)
    sources = np.random.default_rng(1).uniform(0.3, 1.9, (len(feature.sources), 50))
    sources *= 1 if transform.takes_codes else np.resize([1, -5], 50)
    for step, partial in zip(1e-6 * np.eye(len(sources)), transform.partials(sources), strict=True):
        up, down = (derive(feature, SCHEMA, sources + s * step[:, None]) for s in (1, -1))
        is_present = ~np.isnan(up)
        np.testing.assert_allclose(((up - down) / 2e-6 - partial)[is_present], 0, atol=1e-5)


@pytest.mark.parametrize("operation", Operation)
def test_every_operation_is_recoded_or_refused_when_its_sources_change(operation):
    moved = Column(ColumnKind.NUMBERS, origin=7)
    categories = Column(ColumnKind.CATEGORIES, ("new", "y", "x"))
    other = replace(SCHEMA, encoded={0: moved, 2: categories, 3: Column(ColumnKind.DATES)})
    feature = DerivedFeature(operation, **CASES[operation][0])
    transform = Transform.of(feature, SCHEMA)
    if 0 in feature.sources:
        with pytest.raises(sw.ParameterError, match="column 'a' from different origins"):
            transform.recoded(other)
    else:
        found = probe(transform.recoded(other), other).predict(FRAME)
        np.testing.assert_allclose(found, probe(feature).predict(FRAME), atol=1e-9)


@pytest.fixture
def define(monkeypatch):
    """Give an operation a new definition, for one test."""
    monkeypatch.setattr(preprocessing, "_TRANSFORMS", {})

    def run(formula):
        class New(Transform, operations=[Operation.SUM]):
            n_sources = 2

            def compute(self, ops, sources):
                return formula(*sources)

            def partials(self, sources):
                return [0.0, 0.0]

        return probe(DerivedFeature(Operation.SUM, (0, 1)))

    return run


@pytest.mark.parametrize("target", ["record", *RUNTIMES])
def test_one_definition_is_enough_for_every_target(target, define, verify):
    model = define(lambda a, b: np.where(a > b, 2 - np.abs(a), -7 / (b * 3)))
    assert_computes(model, (2 - A.abs()).where(A > B, -7 / (B * 3)), target, verify)


def run_on(model, target, folder):
    if target == "arrays":
        model.predict(FRAME)
    elif target == "record":
        model.predict_one(FRAME.iloc[50].to_dict())
    else:
        model.export(folder / "model", target)


@pytest.mark.parametrize("target", ["arrays", "record", *RUNTIMES])
def test_an_operation_without_a_definition_is_an_error(target, define, tmp_path):
    with pytest.raises(NotImplementedError, match=r"no Transform defines.*DIFFERENCE"):
        run_on(probe(DerivedFeature(Operation.DIFFERENCE, (0, 1))), target, tmp_path)


@pytest.mark.parametrize("target", ["record", *RUNTIMES])
@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        (np.arctan2, NotImplementedError, "no primitive 'arctan2'"),
        (np.add.outer, NotImplementedError, "no primitive 'add.outer'"),
        (max, TypeError, "cannot branch"),
    ],
)
def test_what_a_target_cannot_do_is_an_error(formula, error, message, target, define, tmp_path):
    with pytest.raises(error, match=message):
        run_on(define(formula), target, tmp_path)


def test_another_model_compiles_no_further_kernel(define):
    record = FRAME.iloc[50].to_dict()
    define(np.add).predict_one(record)
    before = len(single_row._add_trees.signatures)
    define(lambda a, b: np.floor(a) * b).predict_one(record)
    assert len(single_row._add_trees.signatures) == before


@pytest.mark.parametrize("origin", [0, 1_700_000_000, -(2**53), 2**60 + 1, 1 - 2**63])
@pytest.mark.parametrize(("unit", "per_unit"), [("s", 1), ("ms", 1e3), ("us", 1e6), ("ns", 1e9)])
def test_an_origin_is_subtracted_before_any_rounding(unit, per_unit, origin):
    per_unit = int(per_unit)
    near = [origin * per_unit + step for step in (1, 2 * per_unit + 1, 10**13 + 7)]
    ticks = [tick for tick in (*near, 1 - 2**63, -1, 2**63 - 1) if abs(tick) < 2**63]
    values = from_array(np.array(ticks, f"M8[{unit}]"), "when")
    found = encode(values, Column(ColumnKind.DATES, origin=origin), "when")
    exact = [float(Fraction(tick, per_unit) - origin) for tick in ticks]
    np.testing.assert_allclose(found, exact, rtol=2**-52, atol=2**-53)
