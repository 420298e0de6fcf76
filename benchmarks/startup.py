"""The README's example in a new environment: its first run, later runs, and LightGBM's time.

    python benchmarks/startup.py                # installs with `pip install .`, and times that too
    python benchmarks/startup.py dist/NAME.whl  # installs a wheel

Times are for the whole process. CPU seconds, in brackets, vary less on a busy machine.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
LOAD = """
from sklearn.datasets import load_diabetes
table, y = load_diabetes(return_X_y=True)
"""
PLAIN = f"""{LOAD}
import slopewood as sw
model = sw.BoostRegressor(n_estimators=100).fit(table, y)
model.predict(table), model.explain(table), model.save("model.slope")
"""
LIGHTGBM = f"""{LOAD}
import lightgbm
model = lightgbm.LGBMRegressor(verbose=-1).fit(table, y)
model.predict(table), model.predict(table, pred_contrib=True)
model.booster_.save_model("model.txt")
"""


def timed(*command: object) -> tuple[float, float]:
    """A command's wall time and CPU time."""
    start, before = time.perf_counter(), os.times()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])


def show(label: str, wall: float, cpu: float) -> None:
    print(f"{label:45} {wall:6.2f} ({cpu:.2f})", flush=True)


def main(folder: Path, wheel: Path | None) -> None:
    os.chdir(folder)
    os.environ.pop("PYTHONPATH", None)
    os.environ["NUMBA_CACHE_DIR"] = str(folder / "cache")
    venv.create("venv", with_pip=True)
    python = folder / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
    install = python, "-m", "pip", "install", "-qq"
    without_kernels = "--config-settings", "kernels=none", ROOT
    timed(*install, *without_kernels, "lightgbm")
    again = *install, "--force-reinstall", "--no-deps"
    if not wheel:
        show("install without kernels, s", *timed(*again, *without_kernels))
    show("install, s", *timed(*again, wheel or ROOT))

    first, second = (timed(python, "-c", EXAMPLE) for _ in range(2))
    show("README's example, first run, s", *first)
    show("README's example, second run, s", *second)
    show("first run / second run", first[0] / second[0], first[1] / second[1])
    for label, script in ("100 trees, s", PLAIN), ("100 trees in LightGBM, s", LIGHTGBM):
        show(label, *min(timed(python, "-c", script) for _ in range(3)))
    print(f"Kernels compiled after the install: {len([*folder.glob('cache/*/*/*')])}")


if __name__ == "__main__":
    wheel = Path(sys.argv[1]).resolve() if sys.argv[1:] else None
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), wheel)
        os.chdir(ROOT)  # Windows cannot delete the working directory
