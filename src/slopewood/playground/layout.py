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

# Inline, because an edited copy of the notebook has no style sheet beside it.
# Without isolation, the browser repaints the text whenever the stage changes.
_PAGE_STYLE = (
    "max-width: 100rem; margin: 0 auto; display: flex; flex-wrap: wrap; gap: 0 3rem; "
    "isolation: isolate"
)
_COLUMN_STYLE = "flex: 1 1 26rem; min-width: 0"
_TITLE_STYLE = """<style>
/* marimo's export needs the network, and has no Python to fit the trees. */
[data-testid=notebook-actions-dropdown] { display: none }
/* In the editor, a cell that scrolls would keep the bar with Play from staying in view. */
.output-area:has(marimo-anywidget) { overflow: visible !important }
/* On a phone, the map must fit on the first screen under the title. */
#gradient-boosting-one-tree-at-a-time { font-size: clamp(1.05rem, 4.4vw, 2rem); margin: 0 }
</style>"""


def title(text: str) -> mo.Html:
    """Markdown at the top of the page."""
    return mo.Html(_TITLE_STYLE + prose(text).text)


def prose(text: str) -> mo.Html:
    """Markdown across the page."""
    return _columns(text)


def section(text: str, *functions: Function) -> mo.Html:
    """Markdown beside the code it explains. The editor shows that code in separate cells."""
    if mo.app_meta().mode == "edit":
        return _columns(text)
    code = "\n\n\n".join(source_of(function) for function in functions)
    return _columns(text, f"&nbsp;\n\n```python\n{code}\n```")


def _columns(*texts: str) -> mo.Html:
    columns = "".join(f'<div style="{_COLUMN_STYLE}">{mo.md(text).text}</div>' for text in texts)
    return mo.Html(f'<div style="{_PAGE_STYLE}">{columns}</div>')
