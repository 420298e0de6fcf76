"""Exports compute text features, and read dates from strings, as the model does."""

import numpy as np
import pandas as pd
import pytest
from samples import DATE_SPELLINGS, moments, reviews

import slopewood as sw

everywhere = pytest.mark.parametrize(
    "format", ["onnx", "c", "sql", "sqlite", "duckdb", "postgresql"]
)
ODD_TEXTS = [
    None,
    "?!",
    "GREAT",
    "'); DROP TABLE input; --",
    "100% :name \\ <> ?",
    "Плохо 猫😀",
    "a" * 300,
]


@everywhere
def test_text_features_are_exact(format, verify):
    (X, y), (new, _) = reviews(300), reviews(30, 1)
    X.loc[:20, "review"] += " 猫😀 100% it's"
    new.loc[: len(ODD_TEXTS) - 1, "review"] = ODD_TEXTS
    model = sw.BoostRegressor(n_estimators=10, text_features="review", linear_leaves=True).fit(X, y)
    assert verify(model, format, new) < 1e-6


@everywhere
def test_every_spelling_of_a_date_is_read(format, verify):
    # Each column mixes the spellings that can share one, and the line depends on all of them.
    columns = {
        "day first": [s for s in DATE_SPELLINGS if "%z" not in s and not s.startswith("%m/%d")],
        "month first": ["%m/%d/%Y %I:%M %p", "%m-%d-%y"],
        "zoned": [
            *(s for s in DATE_SPELLINGS if "%z" in s),
            "%Y-%m-%d %H:%M-03:30",
            "%Y-%m-%dT%H:%MZ",
        ],
    }
    times = moments(90, True)
    X = pd.DataFrame(
        {
            name: [*(t.strftime(ways[i % len(ways)]) for i, t in enumerate(times)), None, "NA"]
            for name, ways in columns.items()
        }
    )
    y = [*(time.timestamp() for time in times), 0, 0]
    model = sw.BoostRegressor(booster="linear", n_estimators=3).fit(X, y)
    assert len(np.unique(model.model_.ensemble.terms["column"])) == 3
    # A second is about 1e-9 of the predictions' standard deviation.
    assert verify(model, format, X) < 1e-12
    assert verify(model, format, X[-2:]) < 1e-12
