"""Seeded data, and ways to look inside a fitted model."""

import datetime as dt
import os
import struct
import subprocess
import sys
import textwrap
import zlib

import numpy as np
import pandas as pd


def smooth(n_rows=1000, n_columns=4, seed=0, noise=0.0):
    """Columns in [-1, 1], and an easy target of the first three."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n_rows, n_columns))
    y = 2 * X[:, 0] + 1.5 * (X[:, 1] > 0) + X[:, 2] ** 2
    return X, y + noise * rng.normal(size=n_rows)


def mixed(n_rows=600, seed=0):
    """A frame of numbers with gaps, dates and categories, and a target that uses them all."""
    rng = np.random.default_rng(seed)
    size, depth = rng.uniform(-1, 1, (2, n_rows))
    day, colour, shop = rng.integers([[900], [3], [40]], size=(3, n_rows))
    table = pd.DataFrame(
        {
            "size": size,
            "depth": with_gaps(depth, seed=seed + 99),
            "date": np.datetime64("2020-01-01") + day,
            "colour": np.array(["red", "green", "blue"])[colour],
            "shop": [f"shop {code}" for code in shop],
        }
    )
    signal = 2 * size + depth**2 + day / 900 + (colour == 1) + np.sin(shop) / 2
    return table, signal + 0.2 * rng.normal(size=n_rows)


def with_gaps(X, share=0.15, seed=0):
    return np.where(np.random.default_rng(seed).random(X.shape) < share, np.nan, X)


def relative_error(predicted, target):
    """RMSE over the target's standard deviation: 1 is a constant prediction."""
    return np.sqrt(np.mean(((predicted - target) / np.std(target)) ** 2))


def nodes_of(node):
    yield node
    if not node.is_leaf:
        yield from nodes_of(node.left)
        yield from nodes_of(node.right)


def leaves_of(node):
    return [found for found in nodes_of(node) if found.is_leaf]


def trees_of(model):
    return [model.tree(index) for index in range(model.model_.ensemble.n_trees)]


def saved_bytes(model, folder):
    model.save(folder / "model.slope")
    return (folder / "model.slope").read_bytes()


def opened(contents):
    """A model file's header and body, decompressed."""
    stop = 32 + struct.unpack_from("<Q", contents, 16)[0]
    parts = contents[32:stop], contents[stop:]
    return [zlib.decompress(part, -15) if contents[8] > 1 else part for part in parts]


def sealed(contents, *parts):
    """The file with another header and body, and a checksum that suits them."""
    header, body = (zlib.compress(part, 0, -15) if contents[8] > 1 else part for part in parts)
    sizes = struct.pack("<IQQ", zlib.crc32(header + body), len(header), len(body))
    return contents[:12] + sizes + header + body


def run_python(code, cwd=None, **environment):
    """Run a script in a new process, and return what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def rmse(predicted, target):
    return float(np.sqrt(np.mean((np.asarray(predicted) - np.asarray(target)) ** 2)))


def daily_rows(seed, shock=1.5):
    """Ten rows a day share that day's shock. Gives the table, target, true mean and the past."""
    rng = np.random.default_rng(seed)
    day = np.arange(5000) // 10
    table = pd.DataFrame(rng.normal(size=(5000, 2)), columns=["a", "b"])
    table["date"] = pd.Timestamp("2021-01-01") + pd.to_timedelta(day, "D")
    mean = (table["a"] + 0.5 * table["b"]).to_numpy()
    return table, mean + rng.normal(0, shock, 500)[day] + rng.normal(0, 0.5, 5000), mean, day < 400


def customers(n_customers, n_rows_each, draw_effects):
    """Training rows, further rows of the same customers, and rows of new customers."""
    rng = np.random.default_rng(0)
    effects = draw_effects(rng, n_customers + 2000)

    def rows_of(ids):
        table = pd.DataFrame({"x": rng.normal(size=len(ids)), "customer": [f"c{i}" for i in ids]})
        return table, table["x"].to_numpy() + effects[ids] + rng.normal(0, 0.3, len(ids))

    known = np.arange(n_customers)
    return [
        *map(
            rows_of,
            (known.repeat(n_rows_each), np.resize(known, 2000), n_customers + np.arange(2000)),
        )
    ]


DATE_SPELLINGS = [
    "%Y-%m-%d",
    "%Y/%m/%d %H:%M",
    "%Y-%m-%dT%H:%M:%S.%f",
    "%Y-%m-%dT%H:%M:%S%z",
    "%Y-%m-%d %H:%M:%S.%f %z",
    "%Y年%m月%d日",
    "%d.%m.%Y %H:%M:%S",
    "%d/%m/%y",
    "%m/%d/%Y %I:%M %p",
    "%d-%b-%y",
    "%d%b%Y",
    "%B %d, %Y %I:%M:%S %p",
    "%a, %d %b %Y %H:%M:%S %z",
    "%Y-%m",
    "%m/%Y",
    "%b %Y",
]


def moments(n_rows, is_zoned):
    """Random times from 1969 to 2048, perhaps each in a random zone."""
    rng = np.random.default_rng(0)
    found = []
    for microseconds in rng.integers(-(10**13), 25 * 10**14, n_rows).tolist():
        zone = dt.timezone(dt.timedelta(minutes=15 * int(rng.integers(-48, 48))))
        start = dt.datetime(1970, 1, 1, tzinfo=zone if is_zoned else None)
        found.append(start + dt.timedelta(microseconds=microseconds))
    return found


GOOD, BAD = ["great", "Lovely", "ОТЛИЧНО", "très bon"], ["awful", "Broken", "плохо", "décevant"]


def reviews(n_rows, seed=0):
    """A table whose target is the balance of good and bad words in `review`, plus `price`."""
    rng = np.random.default_rng(seed)
    fillers = ["".join(word) for word in np.random.default_rng(9).choice([*"aeiklmnot"], (80, 5))]
    counts = rng.integers(3, size=(n_rows, 2))
    texts = []
    for n_good, n_bad in counts:
        words = [*rng.choice(GOOD, n_good, False), *rng.choice(BAD, n_bad, False)]
        words += [*rng.choice(fillers, rng.integers(2, 7))]
        texts.append("".join(w + rng.choice([" ", ", ", "!\r\n"]) for w in rng.permutation(words)))
    table = pd.DataFrame({"review": texts, "price": rng.normal(size=n_rows)})
    signal = counts[:, 0] - counts[:, 1] + 0.5 * table["price"].to_numpy()
    return table, signal + 0.2 * rng.normal(size=n_rows)


def panel(n_shops=20, n_weeks=150):
    """Weekly rows of shops that each have a trend. Gives the table, target, mean and the past."""
    rng = np.random.default_rng(0)
    week, shop = np.divmod(np.arange(n_shops * n_weeks), n_shops)
    dates = pd.date_range("2020", periods=n_weeks, freq="7D")[week]
    table = pd.DataFrame({"date": dates, "shop": shop.astype(str), "x": rng.normal(size=len(week))})
    level, slope = rng.normal(0, [[2], [5]], (2, n_shops))
    mean = level[shop] + slope[shop] * week / n_weeks + table["x"].to_numpy()
    return table, mean + rng.normal(0, 0.3, len(week)), mean, week < 0.82 * n_weeks
