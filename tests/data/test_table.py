"""Every kind of table gives the result of a clean one."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from samples import relative_error, smooth
from scipy import sparse

import slopewood as sw


def quick(**settings):
    return sw.BoostRegressor(
        **{"n_estimators": 30, "learning_rate": 0.3, "max_depth": 4} | settings
    )


def fitted_values(X, y, **settings):
    return quick(**settings).fit(X, y).predict(X)


def mixed(n_rows=600):
    rng = np.random.default_rng(0)
    gap = rng.random((6, n_rows)) < 0.1
    frame = pd.DataFrame(
        {
            "number": np.where(gap[0], np.nan, rng.normal(size=n_rows)),
            "count": pd.Series(rng.integers(9, size=n_rows), dtype="Int64").mask(gap[1]),
            "flag": pd.Series(rng.random(n_rows) < 0.5, dtype="boolean").mask(gap[2]),
            "text": pd.Series(rng.choice(["a", "b", "é", ""], n_rows)).mask(gap[3]),
            "when": pd.Series(pd.to_datetime(rng.integers(2e4, size=n_rows), unit="D")).mask(
                gap[4]
            ),
            "wait": pd.Series(pd.to_timedelta(rng.integers(99, size=n_rows), unit="s")).mask(
                gap[5]
            ),
        }
    )
    signals = [
        frame["number"] > 0,
        frame["count"] > 4,
        frame["flag"],
        frame["text"] == "é",
        frame["when"] > "2000-01-01",
        frame["wait"].isna(),
    ]
    return frame, sum(signal.fillna(False).to_numpy(float) for signal in signals)


FRAMES = {
    "polars": pl.from_pandas,
    "polars categories": lambda f: pl.from_pandas(f).cast({"text": pl.Categorical}),
    "polars dates": lambda f: pl.from_pandas(f).cast({"when": pl.Date}),
    "arrow": pa.Table.from_pandas,
    "arrow batch": pa.RecordBatch.from_pandas,
    "arrow dictionary": lambda f: pa.Table.from_pandas(f.astype({"text": "category"})),
    "arrow-backed pandas": lambda f: f.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda f: f.astype(object),
    "other units": lambda f: f.astype({"when": "M8[ns]", "wait": "m8[ms]"}),
    "other category order": lambda f: f.astype(
        {"text": pd.CategoricalDtype(["z", "é", "", "b", "a"])}
    ),
    "reordered columns": lambda f: f[f.columns[::-1]],
    "shuffled index": lambda f: f.set_axis(np.random.default_rng(0).permutation(len(f))),
}


@pytest.mark.parametrize("convert", FRAMES.values(), ids=FRAMES)
@pytest.mark.parametrize("linear_leaves", [False, True])
def test_any_frame_can_train_or_be_predicted(convert, linear_leaves):
    frame, y = mixed()
    model = quick(linear_leaves=linear_leaves).fit(frame, y)
    assert relative_error(model.predict(frame), y) < 0.1
    np.testing.assert_array_equal(model.predict(convert(frame)), model.predict(frame))
    assert relative_error(model.fit(convert(frame), y).predict(frame), y) < 0.1


def unaligned(X):
    raw = np.empty(X.nbytes + 1, np.uint8)[1:].view(X.dtype).reshape(X.shape)
    raw[:] = X
    return raw


ARRAYS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "reversed": lambda X: X[::-1].copy()[::-1],
    "read-only": lambda X: np.broadcast_to(X, X.shape),
    "unaligned": unaligned,
    "big-endian": lambda X: X.astype(">f8"),
    "lists": np.ndarray.tolist,
    "masked": np.ma.array,
    **{kind: lambda X, kind=kind: X.astype(kind) for kind in ("f2", "f4", "g", "i1", "u8", "O")},
    **{
        kind: getattr(sparse, kind)
        for kind in ("csr_array", "csc_matrix", "coo_array", "dok_array")
    },
}


@pytest.mark.parametrize("convert", ARRAYS.values(), ids=ARRAYS)
def test_any_array_gives_the_same_model(convert):
    X, y = smooth(300)
    X = np.maximum(np.round(20 * X), 0)
    np.testing.assert_array_equal(fitted_values(convert(X), y), fitted_values(X, y))


def test_a_huge_sparse_table_is_never_made_dense():
    rows = np.arange(50_000)
    X = sparse.csr_array((np.ones(len(rows)), (rows, rows % 7 * 10**6)), (len(rows), 10**7))
    assert relative_error(fitted_values(X, rows % 7), rows % 7) < 0.01


@pytest.mark.parametrize(
    "column",
    [
        2**62 + np.arange(200),
        np.uint64(2**64 - 300) + np.arange(200, dtype=np.uint64),
        1 + np.arange(200) * 2.0**-52,
        np.arange(200) * 1e-320,
        np.datetime64("2026-01-01", "ns") + np.arange(200),
        [dt.date(2020, 1, 1) + dt.timedelta(days) for days in range(200)],
        [Decimal(cents) / 100 for cents in range(200)],
    ],
    ids=["int64", "uint64", "float64", "subnormal", "nanoseconds", "dates", "decimals"],
)
def test_close_values_stay_distinct(column):
    y = np.arange(200) >= 77
    np.testing.assert_allclose(fitted_values(pd.DataFrame({"x": column}), y), y, atol=1e-3)


@pytest.mark.parametrize("unit", [1, 2**100])
def test_128_bit_integers_are_numbers(unit):
    numbers, y = [None, *range(1, 200)], np.arange(200) % 50
    wide = pl.DataFrame({"x": [n and n * unit for n in numbers]}, {"x": pl.Int128})
    expected = fitted_values(pl.DataFrame({"x": numbers}), y)
    np.testing.assert_array_equal(fitted_values(wide, y), expected)


def test_a_ragged_target_is_named():
    with pytest.raises(sw.DataError, match="the rows of y differ in length"):
        quick().fit([[1.0], [2.0]], [[1, 2], [3]])


def test_time_zones_name_the_same_instant():
    when = pd.Series(pd.date_range("2020-01-01", periods=200, freq="h", tz="UTC"))
    model = quick().fit(when.to_frame("t"), np.arange(200))
    elsewhere = when.dt.tz_convert("Asia/Tokyo").to_frame("t")
    np.testing.assert_array_equal(model.predict(elsewhere), model.predict(when.to_frame("t")))
    with pytest.raises(TypeError, match="'t' held dates with a time zone"):
        model.predict(when.dt.tz_localize(None).to_frame("t"))


@pytest.mark.parametrize("linear_leaves", [False, True])
def test_infinities_are_values_of_their_own(linear_leaves):
    x = np.resize([-np.inf, -1e308, 0, 1e308, np.inf, np.nan], 600)[:, None]
    y = np.resize([5.0, 1, 4, 2, 6, 3], 600)
    np.testing.assert_allclose(fitted_values(x, y, linear_leaves=linear_leaves), y, atol=0.01)


def test_empty_and_constant_columns_change_nothing():
    X, y = smooth()
    frame = pd.DataFrame(X).assign(empty=None, constant=1.0)
    model = quick().fit(frame, y)
    np.testing.assert_array_equal(model.predict(frame.assign(empty="now")), fitted_values(X, y))


def test_a_table_with_nothing_to_split_predicts_the_mean():
    np.testing.assert_allclose(fitted_values(np.ones((4, 2)), [1, 2, 3, 6]), 3)
    np.testing.assert_allclose(sw.BoostRegressor().fit([[1.0]], [7]).predict([[0.0]]), 7)


def test_an_unseen_category_goes_with_most_rows():
    frame = pd.DataFrame({"kind": ["common"] * 90 + ["rare"] * 10})
    model = quick().fit(frame, frame["kind"] == "rare")
    np.testing.assert_allclose(model.predict(pd.DataFrame({"kind": ["new", None]})), 0, atol=0.01)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, pa.table])
def test_equally_common_new_categories_are_named_in_order_of_appearance(convert):
    model = quick().fit(pd.DataFrame({"kind": ["old", "older"] * 10}), np.arange(20) % 2)
    report = model.check(convert({"kind": list("qwertyuiopasdfgh")}))
    assert "'q', 'w', 'e', 'r', 't' and 11 more" in str(report)


def test_a_thousand_categories_are_learned():
    rng = np.random.default_rng(0)
    codes = rng.integers(1000, size=20_000)
    y = rng.normal(size=1000)[codes]
    assert relative_error(fitted_values(pd.DataFrame({"id": codes.astype(str)}), y), y) < 0.15


def test_any_column_name_works_and_extra_columns_are_skipped():
    X, y = smooth()
    frame = pd.DataFrame(X, columns=["a[<b>]", 'say "x",', "", "名前\n"]).assign(column_names=1.0)
    model = quick().fit(frame, y)
    assert list(model.feature_names_in_) == list(frame.columns)
    np.testing.assert_array_equal(
        model.predict(frame.assign(extra=[[1]] * len(y))), model.predict(frame.to_numpy())
    )


@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e-12, 0), (1e200, 0), (1, 1e12)])
def test_the_targets_unit_and_origin_do_not_matter(scale, offset):
    X, y = smooth()
    moved = fitted_values(X, y * scale + offset, n_estimators=5, max_depth=2)
    plain = fitted_values(X, y, n_estimators=5, max_depth=2)
    np.testing.assert_allclose((moved - offset) / scale, plain, atol=1e-12 + offset * 1e-15)


def test_one_wild_target_does_not_hide_the_others():
    X, y = smooth()
    X[0, 3], y[0] = 9, 1e9
    predicted = fitted_values(X, y, n_estimators=100, reg_lambda=0, splits="exact")
    assert relative_error(predicted[1:], y[1:]) < 0.05


@pytest.mark.parametrize(
    "labels", [["no", "yes"], [True, False], [-1, 1], [0.5, 2.5], ["b", "c", "a"], [10**15, 3, -7]]
)
def test_labels_come_back_as_they_went_in(labels):
    x = np.arange(90)
    y = np.array(labels)[x * len(labels) // 90]
    model = sw.BoostClassifier(n_estimators=20).fit(x[:, None], y)
    assert model.predict(x[:, None]).dtype == y.dtype
    np.testing.assert_array_equal(model.predict(x[:, None]), y)
    assert model.classes_.tolist() == sorted(labels)


def test_rows_of_weight_zero_have_no_effect():
    frame, y = mixed()
    kept = np.arange(len(y)) % 3 > 0
    spoilt = frame.assign(number=frame["number"].where(kept, 1e9))
    weighted = quick().fit(spoilt, np.where(kept, y, -1e9), kept)
    np.testing.assert_allclose(
        weighted.predict(frame), quick().fit(frame[kept], y[kept]).predict(frame)
    )


@pytest.mark.parametrize("scale", [2.0**-600, 2.0**600])
def test_only_the_ratios_of_weights_matter(scale):
    X, y = smooth()
    weight = np.random.default_rng(0).exponential(size=len(y))
    scaled, plain = (quick().fit(X, y, w).predict(X) for w in (weight * scale, weight))
    np.testing.assert_array_equal(scaled, plain)


def test_weights_act_as_repeats_in_bins_too():
    X, y = smooth(500)
    repeats = np.where(X[:, 0] > 0.5, 7, 1)
    model = quick(n_estimators=3, max_depth=2, reg_lambda=0, min_child_weight=0, max_bins=16)
    repeated = model.fit(X.repeat(repeats, 0), y.repeat(repeats)).predict(X)
    np.testing.assert_allclose(model.fit(X, y, repeats).predict(X), repeated)


def test_very_uneven_weights_still_let_light_rows_split():
    X, y = smooth()
    weight = np.where(np.arange(len(y)) == 0, 1e7, 1.0)
    model = quick(reg_lambda=0, min_child_weight=0).fit(X, y, weight)
    assert relative_error(model.predict(X), y) < 0.05


@pytest.mark.parametrize("declared", [[1], 1, [False, True]])
def test_declared_codes_give_the_model_of_a_categorical_type(declared):
    rng = np.random.default_rng(0)
    codes = np.where(rng.random(300) < 0.1, np.nan, rng.integers(-1, 12, 300))
    X, y = np.column_stack([rng.normal(size=300), codes]), np.nan_to_num(np.sin(7 * codes))
    typed = pd.DataFrame(X).astype({1: "category"})
    expected = sw.BoostRegressor(n_estimators=5, max_depth=1).fit(typed, y).predict(typed)
    model = sw.BoostRegressor(n_estimators=5, max_depth=1, categorical_features=declared).fit(X, y)
    np.testing.assert_array_equal(model.predict(X), expected)
    np.testing.assert_array_equal([model.predict(row[None])[0] for row in X], expected)


def test_only_dense_numbers_and_strings_can_be_declared_categorical():
    model, dates = (
        sw.BoostRegressor(categorical_features=[0]),
        pd.date_range("2024-01-01", periods=9),
    )
    for X, problem in (sparse.eye_array(9), "dense"), (pd.DataFrame({"a": dates}), "holds dates"):
        with pytest.raises(sw.ParameterError, match=f"categorical_features .*{problem}"):
            model.fit(X, np.arange(9))
