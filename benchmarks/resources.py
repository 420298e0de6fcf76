"""Memory, growth with the rows, and the delay of Ctrl-C. Linux only.

python benchmarks/resources.py
"""

import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

TABLE = """
    import re, signal, threading, time
    from pathlib import Path
    import numpy as np, slopewood as sw
    X = np.random.default_rng(0).standard_normal(({n_rows}, {n_columns}), np.float32)
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] > 0
    model = sw.BoostClassifier(n_estimators=30).fit(X[:5000], y[:5000])
"""
FIT = """
    def kilobytes(name):
        return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
    Path("/proc/self/clear_refs").write_text("5")
    before, times = kilobytes("VmRSS"), []
    for _ in range(3):
        start = time.perf_counter()
        model.fit(X, y)
        times.append(time.perf_counter() - start)
    print(min(times), 1024 * (kilobytes("VmHWM") - before))
"""
INTERRUPT = """
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    delays = []
    for wait in 0.05, 0.15, 0.3, 0.6, 1.1:
        threading.Timer(wait, signal.raise_signal, [signal.SIGINT]).start()
        start = time.perf_counter()
        try:
            model.set_params(n_estimators=10**6).fit(X, y)
        except KeyboardInterrupt:
            delays.append(time.perf_counter() - start - wait)
    print(max(delays))
"""


def run(folder: Path, name: str, code: str) -> list[float]:
    """The numbers that a script prints."""
    script = folder / f"{name}.py"
    script.write_text(textwrap.dedent(code))
    printed = subprocess.check_output([sys.executable, script])
    return [float(word) for word in printed.split()]


def main(folder: Path) -> None:
    for n_rows, n_columns in (400_000, 28), (4_000_000, 28), (4_000_000, 4), (200_000, 500):
        table = TABLE.format(n_rows=n_rows, n_columns=n_columns)
        seconds, added = run(folder, "fit", table + FIT)
        (delay,) = run(folder, "interrupt", table + INTERRUPT)
        print(
            f"{n_rows:>9,} x {n_columns:<3}  30 trees {seconds:.3f} s  adds {added / 1e6:.0f} MB "
            f"(bound {n_rows * (2.5 * n_columns + 64) / 1e6:.0f})  Ctrl-C {delay:.2f} s"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
