"""Draw images/elo.png from the table of ratings in defaults.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent
ROW = re.compile(r"^\| (.+?) \| (\d{4}) \| ([\d,.]+) \|$", re.MULTILINE)
OURS, OTHERS = "#1f6fb2", "#555555"
# Labels that would run into a neighbour, or off the chart, go to the left of their points.
ON_THE_LEFT = ("RealMLP", "AutoGluon", "CatBoost, 200", "LightGBM, 200", "TabPrep")


def main():
    rows = ROW.findall((DOCS / "defaults.md").read_text(encoding="utf-8"))
    points = [
        (name.replace("`", ""), float(seconds.replace(",", "")), int(elo))
        for name, elo, seconds in rows
    ]
    figure, axes = plt.subplots(figsize=(8, 4.8), layout="constrained")
    ours = sorted(point[1:] for point in points if point[0].startswith("slopewood"))
    axes.plot(*zip(*ours, strict=True), color=OURS)
    for name, seconds, elo in points:
        colour = OURS if name.startswith("slopewood") else OTHERS
        axes.plot(seconds, elo, "o", color=colour)
        offset = (6, 6 if name.startswith("TabPrep") else -10)
        if is_left := name.startswith(ON_THE_LEFT):
            offset = (-offset[0], offset[1])
        side = "right" if is_left else "left"
        placement = {"xytext": offset, "textcoords": "offset points", "ha": side}
        axes.annotate(name, (seconds, elo), color=colour, fontsize=9, **placement)
    axes.set(xscale="log", xlabel="Median seconds to fit 1,000 rows", ylabel="Elo")
    axes.set_title("21 of TabArena's tables: our own run beside the published results", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "elo.png", dpi=100)


if __name__ == "__main__":
    main()
