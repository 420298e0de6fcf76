"""The page's parts. Every text that passes through here is escaped."""

import base64
import io
import re
import warnings
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from slopewood.cli.mistakes import printable

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# The browser draws the text, so it needs no font of matplotlib's.
_SVG = {"svg.fonttype": "none", "svg.hashsalt": "slopewood"}
_NOT_XML = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def element(tag: str, text: str, attributes: str = "") -> str:
    """An element that holds text."""
    return f"<{tag}{attributes}>{escape(printable(text))}</{tag}>"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> str:
    """`align` has an l or an r for each column."""

    def row(tag: str, cells: Sequence[str]) -> str:
        pairs = zip(cells, align, strict=True)
        return f"<tr>{''.join(element(tag, cell, f' class={side}') for cell, side in pairs)}</tr>"

    body = "\n".join(row("td", cells) for cells in rows)
    return f'<div class="table"><table>{row("th", heads)}\n{body}</table></div>'


def picture(ax: Axes, description: str) -> str:
    """A plot as an image, in which nothing can run. Its figure is closed."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    drawn = io.BytesIO()
    with plt.style.context(_SVG), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(drawn, format="svg", metadata={"Date": None})
    plt.close(figure)
    source = base64.b64encode(_NOT_XML.sub(b"?", drawn.getvalue())).decode()
    return f'<img alt="{escape(printable(description))}" src="data:image/svg+xml;base64,{source}">'


def section(title: str, remarks: Sequence[str], parts: Sequence[str]) -> str:
    """Parts side by side, as far as they fit, under a heading and some sentences."""
    head = element("h2", title) + "".join(element("p", remark) for remark in remarks)
    return f'<section>{head}\n<div class="parts">{"".join(parts)}</div></section>'


def page(title: str, subtitle: str, sections: Iterable[str]) -> str:
    """The whole file."""
    style = files(__package__).joinpath("style.css").read_text("utf-8")
    lines = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"{element('title', title)}<style>{style}</style></head><body>",
        f"<header>{element('h1', title)}{element('p', subtitle)}</header>",
        *sections,
        "</body></html>\n",
    ]
    return "\n".join(lines)
