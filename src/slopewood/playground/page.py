"""The Python side of the two pages: what each tells the browser, and its replies to requests.

A request holds everything that its reply depends on, the student's file included. It can therefore
be repeated after a lost connection, and a restarted server can answer it.
"""

import base64
import json
import logging
import re
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import anywidget
import numpy as np
import traitlets

from slopewood.playground import upload
from slopewood.playground.exercises import describe_exercises
from slopewood.playground.layout import CREDITS
from slopewood.playground.lesson import LineLesson, LineRun, PlaneLesson, PlaneRun, thumbnails
from slopewood.playground.settings import (
    FILE_DATASET,
    InputError,
    LineSettings,
    PlaneSettings,
    Settings,
)

Request = Mapping[str, Any]
Document = dict[str, Any]

_STATIC = Path(__file__).with_name("static")
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";\n', re.MULTILINE)

_SAVED_PAGE = """<!doctype html>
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


def _bundle() -> str:
    """Join the modules, each after those it imports, because anywidget loads a single one."""
    joined: dict[str, str] = {}

    def add(name: str) -> None:
        code = (_STATIC / name).read_text(encoding="utf-8")
        for imported in _IMPORT.findall(code):
            if imported not in joined:
                add(imported)
        joined[name] = _IMPORT.sub("", code)

    add("index.js")
    return "\n".join(joined.values())


def _style() -> str:
    """All the style sheets."""
    return "\n".join(path.read_text(encoding="utf-8") for path in sorted(_STATIC.glob("*.css")))


def _pack(document: Document, compression: int = 1) -> bytes:
    """Encode a document for `unpack` in static/connection.js.

    Inside the zlib stream are the length of the JSON in four bytes, the JSON, and the arrays that
    it points to. Arrays of uint8 stay bytes, and all other arrays become float32.
    """
    arrays: list[bytes] = []

    def set_aside(array: np.ndarray) -> Document:
        is_bytes = array.dtype == np.uint8
        start = sum(map(len, arrays))
        is_delta = is_bytes and array.ndim == 2 and compression > 0
        if is_delta:
            # A map differs little from the one before it, so the differences compress better.
            array = np.diff(array, axis=0, prepend=np.uint8(0))
        arrays.append(array.astype("u1" if is_bytes else "<f4", copy=False).tobytes())
        kind = "uint8" if is_bytes else "float32"
        return {"$array": kind, "start": start, "shape": array.shape, "isDelta": is_delta}

    text = json.dumps(document, default=set_aside, allow_nan=False, separators=(",", ":")).encode()
    return zlib.compress(b"".join([struct.pack("<I", len(text)), text, *arrays]), compression)


class Page:
    """One lesson's page. `start` holds the settings that a link does not give."""

    view: ClassVar[str]

    def __init__(self, start: Settings) -> None:
        self._start = start

    def spec(self) -> Document:
        """What the browser needs to build the page. Nothing is fitted until the page asks."""
        controls = self._start.controls().items()
        forms = {name: {**control.form, "allowed": control.allowed} for name, control in controls}
        return {
            "view": self.view,
            "controls": forms,
            "start": self._start.texts(),
        }

    def answer(self, request: Request, compression: int = 1) -> bytes:
        """The packed reply. An error is a reply too, so that the page is never left waiting."""
        try:
            return _pack(self._reply(request), compression)
        except InputError as error:
            return _pack({"error": str(error), "choices": error.choices})
        except Exception as error:
            logging.getLogger(__name__).exception("The lesson's code failed.")
            return _pack({"error": f"The lesson's code raised {error!r}.", "choices": []})

    def _reply(self, request: Request) -> Document:
        if request["kind"] == "open":
            settings, problems = self._start.with_texts(request["link"])
            return {"settings": settings.texts(), "problems": problems}
        run = self._run(request)
        return {"html": self._saved_page(run)} if request["kind"] == "export" else run

    def _run(self, request: Request) -> Document:
        raise NotImplementedError

    def _saved_page(self, run: Document) -> str:
        """The run goes in as base64, so none of the student's text is ever markup."""
        # The page cannot refit, so a lock could only take away the stage slider.
        spec = {**self.spec(), "start": {**run["settings"], "lock": ""}}
        saved = base64.b64encode(_pack({"spec": spec, "run": run})).decode()
        return _SAVED_PAGE.format(style=_style(), credits=CREDITS, module=_bundle(), saved=saved)


class PlanePage(Page):
    """Two classes of points on a plane. The keywords are the starting settings."""

    view = "plane"

    def __init__(self, lesson: PlaneLesson, **settings: Any) -> None:
        super().__init__(PlaneSettings.from_values(settings))
        self._lesson = lesson

    def spec(self) -> Document:
        return {
            **super().spec(),
            "thumbnails": thumbnails(self._lesson),
            "exercises": describe_exercises(),
            "maxBytes": upload.MAX_BYTES,
        }

    def _reply(self, request: Request) -> Document:
        if request["kind"] == "table":
            names, columns = upload.suggest_columns(upload.File.from_json(request["file"]))
            return {"names": names, "columns": columns}
        return super()._reply(request)

    def _run(self, request: Request) -> Document:
        settings = PlaneSettings.from_texts(request["settings"])
        selection = None
        if settings.dataset == FILE_DATASET:
            file = request["file"]
            selection = upload.select(upload.File.from_json(file), *file["columns"])
        return PlaneRun(self._lesson, settings, selection).document()


class LinePage(Page):
    """Regression on one input. The keywords are the starting settings."""

    view = "line"

    def __init__(self, lesson: LineLesson, **settings: Any) -> None:
        super().__init__(LineSettings.from_values(settings))
        self._lesson = lesson

    def _run(self, request: Request) -> Document:
        return LineRun(self._lesson, LineSettings.from_texts(request["settings"])).document()


class PageWidget(anywidget.AnyWidget):
    """A page in a notebook. With `use_url`, it keeps its settings in the browser's address."""

    _esm = _bundle()
    _css = _style()
    spec = traitlets.Dict().tag(sync=True)

    def __init__(self, page: Page, use_url: bool) -> None:
        super().__init__(spec={**page.spec(), "useUrl": use_url})
        self._page = page
        self.on_msg(self._receive)

    def _receive(self, _widget: object, request: Request, _buffers: object) -> None:
        self.send({"id": request["id"]}, [self._page.answer(request)])
