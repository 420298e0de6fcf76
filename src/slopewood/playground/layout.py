"""How the notebook sets its text and code on the page."""

import marimo as mo

from slopewood.playground.source import Function, source_of

CREDITS = (
    "This lecture follows two others: Alex Rogozhnikov's "
    '<a href="https://arogozhnikov.github.io/2016/07/05/gradient_boosting_playground.html">'
    "Gradient Boosting Interactive Playground</a>, for the rotations and the hard data sets, and "
    'the Pluto lecture on <a href="https://github.com/xiaodaigh/JLBoost.jl">JLBoost.jl</a>, for '
    "the stage slider and the points sized by gradient. Every tree here was grown by slopewood."
)

# Inline, because a student's copy of the notebook has no style sheet beside it.
# Isolation spares the text a repaint at every step of a scrub.
PAGE = (
    "max-width: 100rem; margin: 0 auto; display: flex; flex-wrap: wrap; gap: 0 3rem; "
    "isolation: isolate"
)
COLUMN = "flex: 1 1 26rem; min-width: 0"
# marimo's own export needs the network, and has no Python to fit the trees.
HIDE_EXPORT_MENU = "<style>[data-testid=notebook-actions-dropdown] { display: none }</style>"


def title(text: str) -> mo.Html:
    """Markdown at the top of the page."""
    return mo.Html(HIDE_EXPORT_MENU + prose(text).text)


def prose(text: str) -> mo.Html:
    """Markdown across the page."""
    return _columns(text)


def section(text: str, *functions: Function) -> mo.Html:
    """Markdown beside the code it explains. The editor shows that code in cells of its own."""
    if mo.app_meta().mode == "edit":
        return _columns(text)
    code = "\n\n\n".join(source_of(function) for function in functions)
    return _columns(text, f"&nbsp;\n\n```python\n{code}\n```")


def _columns(*texts: str) -> mo.Html:
    columns = "".join(f'<div style="{COLUMN}">{mo.md(text).text}</div>' for text in texts)
    return mo.Html(f'<div style="{PAGE}">{columns}</div>')
