import json
import os
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from samples import saved_bytes, smooth, with_gaps

import slopewood as sw

X, Y = smooth(600, noise=0.3)
FRAME = pd.DataFrame(with_gaps(X), columns=list("abcd")).assign(
    kind=(4 * X[:, 0]).astype(int).astype(str), when=pd.to_datetime(X[:, 1] * 1e9, unit="s")
)
PREFIX = 32


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    model = sw.BoostClassifier(n_estimators=12, max_depth=3, linear_leaves=True)
    return saved_bytes(model.fit(FRAME, np.digitize(Y, [0, 2])), tmp_path_factory.mktemp("saved"))


def load_bytes(contents, folder):
    (folder / "other.slope").write_bytes(contents)
    return sw.load(folder / "other.slope")


def sealed(contents, header, body):
    sizes = struct.pack("<IQQ", zlib.crc32(header + body), len(header), len(body))
    return contents[:12] + sizes + header + body


def opened(contents):
    stop = PREFIX + struct.unpack_from("<Q", contents, 16)[0]
    return contents[PREFIX:stop], contents[stop:]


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


def is_refused(contents, folder):
    """Otherwise the model must be safe to use."""
    try:
        model = load_bytes(contents, folder)
    except sw.ModelFileError:
        return True
    try:
        np.testing.assert_array_equal(
            model.predict_margin(FRAME)[:2], model.predict_margin(FRAME[:2])
        )
    except (sw.DataError, sw.ColumnTypeError):
        return True
    return False


def test_fuzzed_trees_with_a_valid_checksum_are_refused_or_safe(contents, tmp_path):
    rng, (header, body) = np.random.default_rng(0), opened(contents)
    n_refused = 0
    for _ in range(600):
        changed = np.frombuffer(body, np.uint8).copy()
        changed[rng.integers(len(body), size=2)] = rng.choice([0, 1, 2, 7, 127, 128, 255], 2)
        n_refused += is_refused(sealed(contents, header, changed.tobytes()), tmp_path)
    assert 100 < n_refused < 600


def places(value):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def test_fuzzed_headers_with_a_valid_checksum_are_refused_or_safe(contents, tmp_path):
    rng, (header, body) = np.random.default_rng(0), opened(contents)
    oddities = [None, True, -1, 0, 3, 2**70, 0.5, float("nan"), "", "x", [], [[]], {}, "DATES"]
    n_refused = 0
    for _ in range(600):
        description = json.loads(header)
        found = list(places(description))
        holder, key = found[rng.integers(len(found))]
        holder[key] = oddities[rng.integers(len(oddities))]
        n_refused += is_refused(sealed(contents, json.dumps(description).encode(), body), tmp_path)
    assert 300 < n_refused < 600


# NAME.npy has the margins that the release which saved NAME.slope gave for rows.parquet, and
# NAME.interval.npy its 80% intervals.
RELEASED = sorted(Path(__file__).with_name("released").glob("*/*.slope"))


@pytest.mark.filterwarnings("ignore:X holds categories unseen")
@pytest.mark.parametrize("path", RELEASED, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_model_predicts_as_it_did_and_can_be_saved_again(path, tmp_path):
    rows, model = pd.read_parquet(path.with_name("rows.parquet")), sw.load(path)
    for copy in model, load_bytes(saved_bytes(model, tmp_path), tmp_path):
        expected = np.load(path.with_suffix(".npy"))
        np.testing.assert_allclose(copy.predict_margin(rows), expected, 1e-12, 1e-12)
        if (intervals := path.with_suffix(".interval.npy")).exists():
            found = copy.predict_interval(rows, level=0.8)
            np.testing.assert_allclose(found, np.load(intervals), 1e-12, 1e-12)
