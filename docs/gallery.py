"""Run the examples of plots.md, and save each one's figure as the picture that follows it."""

import io
import re
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).parent
EXAMPLE = re.compile(r"```python\n(.*?)```\s*(?:!\[.*?\]\((.*?)\))?", re.DOTALL)
N_COLOURS = 64


def main():
    plt.switch_backend("Agg")
    names = {}
    for code, picture in EXAMPLE.findall((DOCS / "plots.md").read_text(encoding="utf-8")):
        exec(code, names)
        if picture:
            drawn, path = io.BytesIO(), DOCS / picture
            plt.savefig(drawn, dpi=90)
            path.parent.mkdir(parents=True, exist_ok=True)
            image = Image.open(drawn).convert("RGB")
            image.quantize(N_COLOURS, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
        plt.close("all")


if __name__ == "__main__":
    main()
