"""The browser's code as one module, and a run as one page that needs no server."""

import base64
import re
from pathlib import Path

from slopewood.playground.layout import CREDITS

STATIC = Path(__file__).with_name("static")
IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";\n', re.MULTILINE)

OFFLINE_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>Gradient boosting, one tree at a time</title>
<style>
:root {{ color-scheme: light dark; font-family: system-ui, sans-serif; }}
body {{ max-width: 100rem; margin: 1rem auto; padding: 0 1rem; }}
{style}
</style>
<h1>Gradient boosting, one tree at a time</h1>
<main></main>
<p>{credits}</p>
<script type="module">
{module}
showSaved(document.querySelector("main"), "{saved}");
</script>
</html>
"""


def bundle() -> str:
    """Join the modules, each after those it imports, because anywidget loads a single one."""
    joined: dict[str, str] = {}

    def add(name: str) -> None:
        code = (STATIC / name).read_text(encoding="utf-8")
        for imported in IMPORT.findall(code):
            if imported not in joined:
                add(imported)
        joined[name] = IMPORT.sub("", code)

    add("index.js")
    return "\n".join(joined.values())


def style() -> str:
    """All the style sheets."""
    return "\n".join(path.read_text(encoding="utf-8") for path in sorted(STATIC.glob("*.css")))


def offline_page(packed: bytes) -> str:
    """The run goes in as base64, so none of the student's text is ever markup."""
    saved = base64.b64encode(packed).decode()
    return OFFLINE_PAGE.format(style=style(), credits=CREDITS, module=bundle(), saved=saved)
