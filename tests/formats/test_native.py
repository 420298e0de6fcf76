"""A model file gives back the whole model, and anything else is refused clearly."""

import io
import json
import os
import pickle
import struct
from dataclasses import MISSING, fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import opened, saved_bytes, sealed, smooth, with_gaps

import slopewood as sw
from slopewood.estimators.base import with_model
from slopewood.fitted import FittedModel
from slopewood.formats import native
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import (
    ADAPTED_LEVELS,
    N_QUANTILES,
    BaselineHazard,
    Calibration,
    Conditional,
    Flow,
    Inference,
    Link,
    Model,
    TableModel,
)
from slopewood.model.schema import Column, ColumnKind, DerivedFeature, Operation, Schema
from slopewood.model.text import Substrings

X, Y = smooth(600, noise=0.3)
FRAME = pd.DataFrame(with_gaps(X), columns=list("abcd")).assign(
    kind=(4 * X[:, 0]).astype(int).astype(str), when=pd.to_datetime(X[:, 1] * 1e9, unit="s")
)
pytestmark = pytest.mark.filterwarnings("ignore:X holds categories unseen")
# NAME.npy has the margins that the release which saved NAME.slope gave for rows.parquet, and
# NAME.interval.npy its 80% intervals.
RELEASED = sorted(Path(__file__).with_name("released").glob("*/*.slope"))
ODDITIES = [None, True, -1, 0, 3, 2**70, 0.5, float("nan"), "", "x", [], [[]], {}, "DATES"]


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    model = sw.BoostClassifier(n_estimators=12, max_depth=3, linear_leaves=True)
    return saved_bytes(model.fit(FRAME, np.digitize(Y, [0, 2])), tmp_path_factory.mktemp("saved"))


def load_bytes(contents, folder):
    (folder / "other.slope").write_bytes(contents)
    return sw.load(folder / "other.slope")


@pytest.mark.parametrize(
    "y",
    [
        Y,
        Y > 1,
        np.digitize(Y, [0, 2]).astype(np.uint8),
        np.where(Y > 1, "é", "\0b"),
        np.where(Y > 1, "a", "b").astype(object),
        np.where(Y > 1, b"\xff", b"b"),
        (Y > 1).astype("M8[D]"),
    ],
    ids=lambda y: str(y.dtype),
)
def test_a_model_comes_back_whole(y, tmp_path):
    kind = sw.BoostRegressor if y is Y else sw.BoostClassifier
    model = kind(n_estimators=5, linear_leaves=True, max_depth=np.int64(3)).fit(FRAME, y)
    contents = saved_bytes(model, tmp_path)
    for copy in load_bytes(contents, tmp_path), pickle.loads(pickle.dumps(model)):
        assert (type(copy), copy.get_params()) == (kind, model.get_params())
        np.testing.assert_array_equal(copy.predict(FRAME), model.predict(FRAME), strict=True)
        assert saved_bytes(copy, tmp_path) == contents


@pytest.fixture(scope="module")
def full_model():
    """A model in which no field has its default everywhere."""
    model = (
        sw.BoostRegressor(n_estimators=3, linear_leaves=True, intervals=True).fit(FRAME, Y).model_
    )
    derived = (
        DerivedFeature(Operation.MEAN, (4,), np.array([1, 3]), np.array([0.5, 2]), 0.25, 1),
        DerivedFeature(
            Operation.RATIO, (0, 1, 0), min_divisor=0.5, abs_divisor=True, inner=Operation.SUM
        ),
        DerivedFeature(Operation.MASKED, (0,), masked=(np.inf, np.inf)),
        DerivedFeature(
            Operation.TEXT_SCORE,
            (6,),
            values=np.ones(2),
            substrings=Substrings([" a", "bc"]),
            deciles=np.arange(9.0),
        ),
    )
    schema = replace(
        model.schema,
        n_columns=8,
        names=(*FRAME, "id", "written"),
        encoded={
            **model.schema.encoded,
            6: Column(ColumnKind.CATEGORIES, is_text=False),
            7: Column(ColumnKind.DATES, date_order="dmy"),
        },
        derived=derived,
        unused_columns=frozenset([0]),
        offset=0,
        exposure=1,
        needs_dense=True,
        rounds_integers=True,
    )
    ensemble = replace(
        model.ensemble, baseline=np.array([1.0, 2, 3]), round_starts=np.array([0, 3])
    )
    (band,) = model.calibration.bands
    band = replace(band, adapted=ADAPTED_LEVELS)
    width = replace(band.width, limits=np.array([0.0, 9]), trees=band.width.trees.sliced(0, 1))
    bands = (replace(band, width=width),)
    by_leaf = np.arange(np.count_nonzero(ensemble.nodes["left"] == 0), dtype=float)
    constant = Ensemble.of(np.ones(1))
    flow = Flow(constant, np.array([0]), np.arange(float(N_QUANTILES)), 0.0)
    regressor = Model(Schema(1), Ensemble.of(np.ones(2)), flow=flow)
    classifier = Model(Schema(1), constant, np.arange(2))
    conditional = Conditional(2, np.array([np.nan]), classifier, regressor, np.arange(2.0), 0.1)
    return Model(
        schema=schema,
        ensemble=ensemble,
        classes=np.array(["a", "b", "c"]),
        needs_start_margin=True,
        link=Link.SOFTMAX,
        n_levels=3,
        distribution="normal",
        table_model=TableModel((conditional,), True, np.empty(0), {"library": "numpy"}),
        calibration=Calibration(ensemble, bands, True, {4: bands}, time_column=0),
        baseline_hazard=BaselineHazard(ensemble, np.array([1.0, 2]), np.array([-1.0, 0])),
        roles={"target": ("y",)},
        reading={"decimal": ","},
        inference=Inference(ensemble, ensemble, by_leaf / 2, by_leaf, 7),
    )


def plain(value, changed):
    """A model as nested lists. `changed` notes, by field, whether any value was not the default."""
    if is_dataclass(value):
        for field in fields(value):
            default = field.default if field.default_factory is MISSING else field.default_factory()
            differs = repr(getattr(value, field.name)) != repr(default)
            changed[type(value), field.name] = changed.get((type(value), field.name)) or differs
        return [plain(getattr(value, field.name), changed) for field in fields(value)]
    if isinstance(value, dict):
        return plain(tuple(value.items()), changed)
    if isinstance(value, tuple):
        return [plain(item, changed) for item in value]
    return repr((value.dtype, value.tolist())) if isinstance(value, np.ndarray) else repr(value)


def test_every_field_of_a_model_is_saved(full_model):
    changed = {}
    copy, description = native.parse(io.BytesIO(native.to_bytes(full_model, {"a": [1]})))
    assert (plain(copy, {}), description) == (plain(full_model, changed), {"a": [1]})
    # A new field fails here until `full_model` sets it.
    assert [field for field, differs in changed.items() if not differs] == []


def test_a_model_carries_no_entries_of_features_that_it_lacks(tmp_path):
    model = sw.BoostRegressor(n_estimators=2).fit(X, Y)
    header = json.loads(opened(saved_bytes(model, tmp_path))[0])
    assert ([*header["required"]], [*header["optional"]]) == (["columns", "trees"], ["profile"])
    assert header["required"]["columns"] == {"count": 4}
    assert not {"categories", "terms", "ranges"} & {*header["required"]["trees"]}


def edited(contents, path, value):
    """The file with one entry of its header set."""
    header, body = opened(contents)
    holder = document = json.loads(header)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return sealed(contents, json.dumps(document).encode(), body)


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        (["required", "text"], {"words": [0, 1]}, "section 'text'"),
        (["models"], {}, "entry 'models'"),
        (["required", "trees", "scale"], 2.0, "entry 'required.trees.scale'"),
        (["required", "columns", "encoded", 0, "format"], "%d", "entry '.*encoded.format'"),
        (["required", "columns", "encoded", 0, "kind"], "TEXT", "kind 'TEXT'"),
        (["required", "outputs", "link"], "PROBIT", "link 'PROBIT'"),
        (["required", "derived"], {"features": [{"operation": "WORDS"}]}, "operation 'WORDS'"),
        (["estimator", "class"], "BoostDiffusion", "estimator 'BoostDiffusion'"),
        (["estimator", "params", "max_watts"], 1000, "parameter 'max_watts'"),
        (["estimator", "params", "eta"], 0.1, "parameter 'eta'"),
        (["estimator", "params", "booster"], "forest", "booster 'forest'"),
    ],
)
def test_what_a_later_release_needs_is_refused_by_name(path, value, named, contents, tmp_path):
    with pytest.raises(sw.ModelFileError, match=f"{named}.*Upgrade slopewood"):
        load_bytes(edited(contents, path, value), tmp_path)


def test_a_parameter_out_of_range_is_corrupt(contents, tmp_path):
    with pytest.raises(sw.ModelFileError, match=r"corrupt.*max_depth"):
        load_bytes(edited(contents, ["estimator", "params", "max_depth"], -1), tmp_path)


def test_an_unknown_optional_section_is_skipped_with_its_arrays(contents, tmp_path):
    header, body = opened(contents)
    longer = sealed(contents, header, body + bytes(16))
    with pytest.warns(UserWarning, match="optional section 'state'") as caught:
        model = load_bytes(
            edited(longer, ["optional", "state"], {"rows": [len(body), 2]}), tmp_path
        )
    assert caught[0].filename == __file__
    assert saved_bytes(model, tmp_path) == contents


def test_a_small_file_cannot_demand_much_memory(contents, tmp_path):
    header, body = opened(contents)
    zeros = [len(body), 64 * len(header + body)]  # a single byte stands for any number of zeros
    features = [{"operation": "SUM", "sources": [0, 1], "keys": zeros}] * 3
    longer = sealed(contents, header, body + bytes(1))
    with pytest.raises(sw.ModelFileError, match="bad sizes"):
        load_bytes(edited(longer, ["required", "derived"], {"features": features}), tmp_path)


def test_the_most_repetitive_model_still_loads(full_model):
    trees = np.zeros(30_000, int)
    ensemble = full_model.ensemble.regrouped(trees, np.arange(len(trees)) // len(trees))
    ensemble = replace(ensemble, terms=ensemble.terms[:0], categories=ensemble.categories[:0])
    ensemble.nodes[[name for name in ensemble.nodes.dtype.names if name != "left"]] = 0
    contents = native.to_bytes(Model(Schema(1), ensemble), {})
    assert contents.endswith(bytes(100))
    assert native.parse(io.BytesIO(contents))[0].ensemble.n_trees == len(trees)


@pytest.mark.parametrize("linear_leaves", [False, True])
def test_a_file_is_at_most_half_the_size_of_its_arrays(linear_leaves, tmp_path):
    model = sw.BoostClassifier(n_estimators=40, linear_leaves=linear_leaves).fit(FRAME, Y > 1)
    ensemble = model.model_.ensemble
    assert (
        len(saved_bytes(model, tmp_path)) < (74 * len(ensemble.nodes) + ensemble.terms.nbytes) / 2
    )


def test_a_users_loss_is_not_saved_but_its_model_is(tmp_path):
    model = sw.BoostRegressor(n_estimators=3, loss=lambda y, margin: (margin - y, 1)).fit(X, Y)
    copy = load_bytes(saved_bytes(model, tmp_path), tmp_path)
    np.testing.assert_array_equal(copy.predict(X), model.predict(X))
    with pytest.raises(ValueError, match="not saved"):
        copy.fit(X, Y)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    before = saved_bytes(sw.BoostRegressor(n_estimators=1).fit(X, Y), tmp_path)

    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"model\.slope"):
        sw.BoostRegressor(n_estimators=2).fit(X, Y).save(tmp_path / "model.slope")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_foreign_and_newer_files_are_named_as_such(contents, tmp_path):
    for foreign in b"", pickle.dumps(print):
        with pytest.raises(sw.ModelFileError, match="not a slopewood model"):
            load_bytes(foreign, tmp_path)
    with pytest.raises(sw.ModelFileError, match=r"version 99.*Upgrade"):
        load_bytes(contents[:8] + struct.pack("<I", 99) + contents[12:], tmp_path)


def test_any_truncation_or_flipped_bit_is_refused(contents, tmp_path):
    for size in [*range(1, 40), *range(40, len(contents), 311)]:
        with pytest.raises(sw.ModelFileError, match="truncated"):
            load_bytes(contents[:size], tmp_path)
        flipped = bytearray(contents)
        flipped[size] ^= 1 << size % 8
        with pytest.raises(sw.ModelFileError):
            load_bytes(flipped, tmp_path)


def is_refused(contents, folder, rows=FRAME):
    """Otherwise the model must be safe to use."""
    try:
        model = load_bytes(contents, folder)
    except sw.ModelFileError:
        return True
    try:
        np.testing.assert_array_equal(
            model.predict_margin(rows)[:2], model.predict_margin(rows[:2])
        )
    except (sw.DataError, sw.ColumnTypeError):
        return True
    return False


def test_fuzzed_trees_with_a_valid_checksum_are_refused_or_safe(contents, tmp_path):
    rng, (header, body) = np.random.default_rng(0), opened(contents)
    n_refused = 0
    for _ in range(600):
        changed = np.frombuffer(body, np.uint8).copy()
        changed[rng.integers(len(body), size=4)] = rng.choice([0, 1, 2, 7, 127, 128, 255], 4)
        n_refused += is_refused(sealed(contents, header, changed.tobytes()), tmp_path)
    assert 100 < n_refused < 600


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def n_fuzzed_headers_refused(contents, folder, rows, n_tries):
    rng, (header, body) = np.random.default_rng(0), opened(contents)
    n_refused = 0
    for _ in range(n_tries):
        description = json.loads(header)
        found = list(places(description))
        holder, key = found[rng.integers(len(found))]
        holder[key] = ODDITIES[rng.integers(len(ODDITIES))]
        changed = sealed(contents, json.dumps(description).encode(), body)
        n_refused += is_refused(changed, folder, rows)
    return n_refused


def test_fuzzed_headers_with_a_valid_checksum_are_refused_or_safe(contents, tmp_path):
    assert 300 < n_fuzzed_headers_refused(contents, tmp_path, FRAME, 600) < 600


@pytest.mark.parametrize("name", ["default", "intervals"])
def test_fuzzed_headers_of_version_1_are_refused_or_safe(name, tmp_path):
    path = Path(__file__).with_name("released") / "v1" / f"{name}.slope"
    rows = pd.read_parquet(path.with_name("rows.parquet"))
    assert 100 < n_fuzzed_headers_refused(path.read_bytes(), tmp_path, rows, 300) < 300


def test_any_entry_of_any_section_may_be_absent_or_odd(full_model):
    full_model = replace(full_model, needs_start_margin=False)
    contents = native.to_bytes(full_model, {})
    header, body = opened(contents)
    rows = FRAME.dropna().assign(b=2.0, id="a bc", written="31.01.2024")[:3]
    n_refused = n_tried = 0
    for place in range(len([*places(json.loads(header))])):
        for value in MISSING, *ODDITIES:
            document = json.loads(header)
            holder, key = [*places(document)][place]
            holder[key] = value
            if value is MISSING:
                del holder[key]
            n_tried += 1
            try:
                model, _ = native.parse(
                    io.BytesIO(sealed(contents, json.dumps(document).encode(), body))
                )
                with_model(
                    sw.BoostRegressor(), FittedModel.of(model, "the model", 0.5, {})
                ).predict_margin(rows)
            except (sw.ModelFileError, sw.DataError, sw.ColumnTypeError):
                n_refused += 1
    assert 0.8 * n_tried < n_refused < n_tried


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_model_predicts_as_it_did_and_can_be_saved_again(path, tmp_path):
    rows, model = pd.read_parquet(path.with_name("rows.parquet")), sw.load(path)
    for copy in model, load_bytes(saved_bytes(model, tmp_path), tmp_path):
        expected = np.load(path.with_suffix(".npy"))
        np.testing.assert_allclose(copy.predict_margin(rows), expected, 1e-12, 1e-12)
        if (intervals := path.with_suffix(".interval.npy")).exists():
            found = copy.predict_interval(rows, level=0.8)
            np.testing.assert_allclose(found, np.load(intervals), 1e-12, 1e-12)
