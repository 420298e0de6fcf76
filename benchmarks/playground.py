"""Time the playground in Chromium: one scrub step, and a changed control.

Usage: python benchmarks/playground.py
"""

import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "playground"))
from driver import View, launched, serving

SCRUB_TARGET_MS = 16
N_SCRUB_STEPS = 300
N_CHANGES = 20
DEEP = "depth=6&trees=150"
CASES = [
    ("Defaults", "", 250),
    ("Depth 6, 150 trees", DEEP, 1000),
    ("The same, rotated trees on the spiral", f"{DEEP}&rotate_trees=on&dataset=spiral", 1000),
    ("Depth 6, 150 trees, both kinds of leaf", f"{DEEP}&leaves=both", 1000),
]

# A message posted during a frame is handled once that frame is laid out and painted.
HELPERS = """
const nextFrame = () => new Promise(requestAnimationFrame);
const painted = () => new Promise((resolve) => {
  const channel = new MessageChannel();
  channel.port1.onmessage = resolve;
  channel.port2.postMessage(null);
});
const move = (input, value) => {
  input.value = value;
  input.dispatchEvent(new Event("input"));
};
"""
SCRUB = """
const times = [];
for (let i = 0; i < count; i++) {
  await nextFrame();
  const start = performance.now();
  move(input, i % (Number(input.max) + 1));
  await painted();
  times.push(performance.now() - start);
}
return times;
"""
CHANGE = """
const root = input.closest(".slopewood");
const times = [];
for (let i = 0; i < count; i++) {
  await new Promise((resolve) => setTimeout(resolve, 200));
  const start = performance.now();
  move(input, (i + 1) % (Number(input.max) + 1));
  do await nextFrame(); while (root.dataset.state === "busy");
  if (root.dataset.state !== "ready") throw new Error("The run failed.");
  await painted();
  times.push(performance.now() - start);
}
return times;
"""


def measure(slider, body, count):
    return slider.evaluate(f"async (input, count) => {{ {HELPERS} {body} }}", count)


def report(case, action, times, target):
    """Print one row. The 95th percentile is what must meet the target."""
    high = statistics.quantiles(times, n=20, method="inclusive")[-1]
    figures = " | ".join(f"{ms:.1f}" for ms in (statistics.median(times), high, max(times)))
    print(f"| {case} | {action} | {figures} | {target} | {'yes' if high <= target else 'NO'} |")
    return high <= target


def run_case(page, case, target):
    view = View(page).wait()
    View(page, "line").wait()
    calls = []
    page.on("request", lambda request: "/api/" in request.url and calls.append(request.url))
    scrubs = measure(view.stage, SCRUB, N_SCRUB_STEPS)
    n_calls = len(calls)
    changes = measure(view.input("rotation"), CHANGE, N_CHANGES)
    return [
        n_calls == 0,
        report(case, f"scrub step ({n_calls} calls to Python)", scrubs, SCRUB_TARGET_MS),
        report(case, "changed control", changes, target),
    ]


def main():
    met = []
    with serving() as port, launched("chromium") as browser:
        print(f"Chromium {browser.version}, headless, 1440 × 2200, times in ms\n")
        print("| Settings | Action | Median | 95th percentile | Slowest | Target | Met |")
        print("|---|---|---|---|---|---|---|")
        for case, query, target in CASES:
            # Tall enough to hold every picture, because what is off screen is not painted.
            page = browser.new_page(viewport={"width": 1440, "height": 2200})
            page.goto(f"http://127.0.0.1:{port}/?{query}")
            met += run_case(page, case, target)
            page.close()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
