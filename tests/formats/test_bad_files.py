"""A damaged or oversized model file gives a clear error, quickly."""

import json
import subprocess
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from samples import smooth, with_gaps

import slopewood as sw
from slopewood.formats.files import parse_json
from slopewood.formats.xgboost import ubjson

X, Y = smooth(2000, noise=0.2)
FRAME = pd.DataFrame(with_gaps(X[:, :3]), columns=list("abc")).assign(
    kind=pd.Categorical((3 * X[:, 0]).astype(int).astype(str))
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, classes = tmp_path_factory.mktemp("files"), np.digitize(Y, [0, 2])
    FRAME.to_parquet(folder / "rows.parquet")
    shape = {"n_estimators": 4, "max_depth": 2, "n_jobs": 1}
    native = sw.BoostClassifier(**shape, linear_leaves=True, target_statistics=["kind"])
    native.fit(FRAME, classes).save(folder / "native.slope")
    sw.BoostRegressor(**shape, intervals=True).fit(FRAME, Y).save(folder / "intervals.slope")
    peer = xgboost.XGBClassifier(**shape, enable_categorical=True, colsample_bynode=0.5)
    peer.fit(FRAME, classes).save_model(folder / "xgboost.json")
    peer.save_model(folder / "xgboost.ubj")
    peer = lightgbm.LGBMClassifier(**shape, linear_tree=True, colsample_bytree=0.5, verbose=-1)
    peer.fit(FRAME, classes).booster_.save_model(folder / "lightgbm.txt")
    return folder


def load_bytes(contents, tmp_path):
    (tmp_path / "model").write_bytes(contents)
    return sw.load(tmp_path / "model")


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_fuzzed_files_are_refused_or_safe(folder):
    names = "native.slope", "intervals.slope", "xgboost.json", "xgboost.ubj", "lightgbm.txt"
    command = [
        sys.executable,
        "-m",
        "formats.fuzzing",
        "100",
        "0",
        *(folder / name for name in names),
    ]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert all(counts[f"{name} {end}"] >= 5 for name in names for end in ("refused", "loaded"))


@pytest.mark.parametrize("name", ["xgboost.json", "xgboost.ubj", "lightgbm.txt"])
def test_a_truncated_file_is_refused(name, folder, tmp_path):
    contents = (folder / name).read_bytes().rstrip()
    for size in [*range(1, len(contents), 97), *range(len(contents) - 90, len(contents))]:
        with pytest.raises(sw.ModelFileError):
            # After its trees, LightGBM's file may rightly end at a line's end.
            load_bytes(contents[:size].rstrip(b"\n"), tmp_path)


HUGE = b"L" + (2**62).to_bytes(8)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b'{"a":' + b"[" * 10**6, "32 levels of nesting"),
        (b"{i\1a" + b"[" * 10**6, "32 levels of nesting"),
        (b'{"' + b'\\"' * 10**6, "corrupt"),
        (b"{i\1a[$d#" + HUGE, "truncated"),
        (b"{i\1a[$Z#" + HUGE, "corrupt"),
        (b"{i\1a[#" + HUGE, "truncated"),
        (b"tree\n" + b"\nTree=" * (10**6 + 1) + b"\nend of trees\n", "1,000,000 trees"),
        (b'{"name": "tree", "tree_info": []}', "not a model that XGBoost's save_model wrote"),
        (b"binf\0\0\0?", "XGBoost's JSON or UBJSON, or LightGBM's text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_are_named(contents, message, tmp_path):
    with pytest.raises(sw.ModelFileError, match=message):
        load_bytes(contents, tmp_path)


def test_a_file_over_the_size_limit_is_not_read(tmp_path):
    with (tmp_path / "model").open("wb") as file:
        file.write(b"tree\n")
        file.truncate(2**30 + 1)
    with pytest.raises(sw.ModelFileError, match="1,073,741,824 bytes"):
        sw.load(tmp_path / "model")


@pytest.mark.parametrize("children", [[0, 0], [1, 1], [2, 1], [1, -1], [1, 99]])
def test_a_loop_or_a_shared_child_is_refused(children, folder, tmp_path):
    document = json.loads((folder / "xgboost.json").read_text())
    tree = document["learner"]["gradient_booster"]["model"]["trees"][0]
    tree["left_children"][1], tree["right_children"][1] = children
    with pytest.raises(sw.ModelFileError, match="corrupt"):
        load_bytes(json.dumps(document).encode(), tmp_path)


def test_brackets_in_text_are_not_nesting():
    assert parse_json(json.dumps(['\\"' + "[" * 99]).encode()) == ['\\"' + "[" * 99]


def test_plain_ubjson_containers_are_read():
    contents = b"{U\1a[i\xffI\1\0D?\xe0\0\0\0\0\0\0TZ]U\1b{#U\1U\2\xc3\xa9SU\1x}"
    assert ubjson.loads(contents) == {"a": [-1, 256, 0.5, True, None], "b": {"é": "x"}}
