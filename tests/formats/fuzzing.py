"""Load damaged model files under a cap on memory and time.

cd tests && python -m formats.fuzzing ROUNDS SEED FILE...
"""

import json
import re
import resource
import signal
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from samples import opened, sealed

import slopewood as sw

SPARE_BYTES = 2**30
SECONDS = 5  # of processor time, for each file
WORDS = [b"", b"0", b"1", b"-1", b"2", b"3", b"7", b"0.5", b"99", b"1e308", b"1e999", b"-1e999"]
WORDS += [b"999999", b"2147483647", b"-2147483648", b"4294967295", b"9" * 30, b"NaN", b"nan", b"x"]
VALUES = [None, True, -1, 0, 1, 3, 2**31 - 1, 2**62, 0.5, float("inf"), "", "x", "999999", "-1"]
VALUES += [[], [[]], [0], [-1, 2**31 - 1], {}, {"": 0}]


def flip_bytes(contents, rng):
    changed = np.frombuffer(contents, np.uint8).copy()
    changed[rng.integers(len(changed), size=2)] = rng.choice([*b"\0\1\2\x7f\x80\xff[{#$L \n"], 2)
    return changed.tobytes()


def cut_or_repeat(contents, rng):
    first, second = rng.integers(len(contents), size=2)
    return contents[:first] + contents[second:] * (rng.random() < 0.8)


def swap_number(contents, rng):
    found = list(re.finditer(rb"-?\d[\d.eE+-]*", contents))
    first, stop = found[rng.integers(len(found))].span()
    return contents[:first] + WORDS[rng.integers(len(WORDS))] + contents[stop:]


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def swap_value(contents, rng):
    document = json.loads(contents)
    found = list(places(document))
    holder, key = found[rng.integers(len(found))]
    holder[key] = VALUES[rng.integers(len(VALUES))]
    return json.dumps(document).encode()


def damaged(contents, suffix, rng):
    def change(part, *ways):
        return ways[rng.integers(len(ways))](part, rng)

    if suffix == ".json":
        return change(contents, flip_bytes, cut_or_repeat, swap_number, swap_number, swap_value)
    if suffix == ".ubj":
        return change(contents, flip_bytes, flip_bytes, cut_or_repeat, swap_number)
    if suffix == ".txt":
        return change(contents, flip_bytes, cut_or_repeat, swap_number, swap_number)
    # The checksum is renewed, or it would refuse every file.
    header, body = opened(contents)
    if rng.random() < 0.5:
        header = change(header, flip_bytes, swap_number, swap_value, swap_value)
    else:
        body = flip_bytes(body, rng)
    return sealed(contents, header, body)


def outcome(path, rows):
    """A model that loads must be safe to use, by each route. Any other error escapes."""
    try:
        model = sw.load(path)
    except sw.ModelFileError:
        return "refused"
    try:
        together = model.predict_margin(rows)
        np.testing.assert_array_equal(model.predict_margin(rows[:2]), together[:2])
        model.predict_one(rows.iloc[0].to_dict())
    except (sw.DataError, sw.ColumnTypeError):
        return "for other columns"
    return "loaded"


def main(n_rounds, seed, *paths):
    warnings.simplefilter("error")
    warnings.filterwarnings(
        "ignore", "X holds categories|.*optional section|(overflow|invalid value) encountered"
    )
    rng, counts = np.random.default_rng(int(seed)), Counter()
    rows = pd.read_parquet(Path(paths[0]).with_name("rows.parquet"))
    for path in paths:
        assert outcome(path, rows) == "loaded"  # which also compiles
    cap = psutil.Process().memory_info().vms + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    with tempfile.TemporaryDirectory() as folder:
        for path in map(Path, paths):
            contents = path.read_bytes()
            for _ in range(int(n_rounds)):
                Path(folder, "model").write_bytes(damaged(contents, path.suffix, rng))
                signal.setitimer(signal.ITIMER_PROF, SECONDS)  # which ends the process
                counts[f"{path.name} {outcome(Path(folder, 'model'), rows)}"] += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
