"""Time the command line's start-up, and `predict` against copying the same file. Linux only.

python benchmarks/cli.py [ROWS]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

# Peak memory is read from /proc, because a child's ru_maxrss starts at its parent's value.
MEASURED = """
import re, sys
{}
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""
COMMAND = "from slopewood.cli import main; assert main(sys.argv[1:]) == 0"
COPY = """
import time, polars as pl
start = time.perf_counter()
options = dict(separator=";", decimal_comma=True) if "german" in sys.argv[1] else {}
pl.read_csv(sys.argv[1], try_parse_dates=True, **options).write_csv("copy.csv", **options)
print(time.perf_counter() - start)
"""


def run(code: str, arguments: str, folder: Path, repeats: int = 3) -> tuple[float, list[str]]:
    """The shortest wall time of a new process, and the words that it printed."""
    command = [sys.executable, "-c", MEASURED.format(code), *arguments.split()]
    runs = []
    for _ in range(repeats):
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        runs.append((time.perf_counter() - start, done.stdout.split()))
    return min(runs)


def make_table(n_rows: int, is_mixed: bool) -> pl.DataFrame:
    rng = np.random.default_rng(0)
    columns = {f"x{j}": rng.normal(size=n_rows).round(5) for j in range(8 if is_mixed else 20)}
    y = np.sin(columns["x0"]) + columns["x1"] * columns["x2"]
    table = pl.DataFrame({"id": np.arange(n_rows), **columns, "y": y.round(5)})
    if not is_mixed:
        return table
    return table.with_columns(
        pl.when(pl.col("id") % 11 > 0).then("x3"),
        city=pl.Series(["Oslo", "Zürich", "Rome, Italy"]).gather(rng.integers(3, size=n_rows)),
        shop=pl.Series(rng.integers(200, size=n_rows)).cast(pl.String).str.zfill(4),
        sold=pl.Series(rng.integers(19_000, 20_000, n_rows)).cast(pl.Date),
    )


def main(folder: Path, n_rows: int) -> None:
    for arguments in ("--help", "predict --help", "fit --help"):
        print(f"slopewood {arguments}: {run(COMMAND, arguments, folder, 7)[0]:.2f} s")
    for name in ("numbers", "mixed", "german"):
        table = make_table(n_rows, name != "numbers")
        options = {"separator": ";", "decimal_comma": True} if name == "german" else {}
        table.write_csv(folder / f"{name}.csv", **options)
        table.head(2000).write_csv(folder / "small.csv", **options)
        table.head(20_000).write_csv(folder / "train.csv", **options)
        fit = "fit train.csv --target y --drop id -o m.slope --n-estimators 100 --holdout 0"
        run(COMMAND, fit, folder, 1)
        predict = "predict m.slope {}.csv -o out.csv --keep id"
        start_up = run(COMMAND, predict.format("small"), folder)[0]
        seconds, (kilobytes,) = run(COMMAND, predict.format(name), folder)
        copy = float(run(COPY, f"{name}.csv", folder)[1][0])
        print(
            f"{name:8}{(folder / f'{name}.csv').stat().st_size / 1e6:5.0f} MB: start-up "
            f"{start_up:.2f} s, then {seconds - start_up:.2f} s; polars reads and writes it in "
            f"{copy:.2f} s ({(seconds - start_up) / copy:.1f}x); peak {int(kilobytes) / 1e3:.0f} MB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
