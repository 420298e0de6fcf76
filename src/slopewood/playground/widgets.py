"""The two views as widgets, for marimo and for Jupyter."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import anywidget
import traitlets

from slopewood.playground import page
from slopewood.playground.controls import InputError, Settings
from slopewood.playground.exercises import describe_exercises
from slopewood.playground.lesson import LineLesson, PlaneLesson
from slopewood.playground.line import LineRun
from slopewood.playground.packing import pack
from slopewood.playground.plane import PlaneRun, thumbnails
from slopewood.playground.settings import OWN_DATASET, LineSettings, PlaneSettings
from slopewood.playground.table import MOST_BYTES, Table, read_table

Message = Mapping[str, Any]
Reply = tuple[dict[str, Any], list[bytes]]


class _LessonWidget(anywidget.AnyWidget):
    """Answers the page's requests. Nothing is fitted until the page is up to say so."""

    _esm = page.bundle()
    _css = page.style()
    view: ClassVar[str]
    spec = traitlets.Dict().tag(sync=True)

    def __init__(self, start: Settings, use_url: bool, **extras: Any) -> None:
        controls = start.controls().items()
        super().__init__(
            spec={
                "view": self.view,
                "controls": {
                    name: {**each.form, "allowed": each.allowed} for name, each in controls
                },
                "start": start.texts(),
                "useUrl": use_url,
                **extras,
            }
        )
        self._start = start
        self.on_msg(self._receive)

    def _document(self, request: Message) -> dict[str, Any]:
        raise NotImplementedError

    def _open(self, link: Sequence[tuple[str, str]]) -> tuple[Settings, list[str]]:
        return self._start.with_texts(link)

    def _answer(self, request: Message, buffers: Sequence[bytes]) -> Reply:
        if request["kind"] == "open":
            settings, problems = self._open(request["link"])
            return {"settings": settings.texts(), "problems": problems}, []
        run = self._document(request)
        if request["kind"] == "export":
            spec = {**self.spec, "start": request["settings"], "useUrl": False}
            return {}, [page.offline_page(pack({"spec": spec, "run": run})).encode()]
        return {}, [pack(run)]

    def _receive(self, _widget: object, request: Message, buffers: Sequence[bytes]) -> None:
        try:
            content, attachments = self._answer(request, buffers)
        except InputError as error:
            content, attachments = {"error": str(error)}, []
        except Exception as error:
            # Most likely an edit to the lesson. The page must not be left waiting.
            logging.getLogger(__name__).exception("The lesson's code failed.")
            content, attachments = {"error": f"The lesson's code raised {error!r}."}, []
        self.send({"id": request["id"], **content}, attachments)


class Playground(_LessonWidget):
    """Boosting on two classes of points in the plane, with exercises.

    Parameters
    ----------
    lesson : PlaneLesson, optional
        The functions to run. By default, those of the installed notebook.
    use_url : bool
        Whether to read the settings from the page's address, and keep them there.
    **settings
        Where the controls start, under the names that a link uses.

    Examples
    --------
    >>> widget = Playground(dataset="spiral", depth=4, rotate_trees=True)
    """

    view = "plane"

    def __init__(
        self, *, lesson: PlaneLesson | None = None, use_url: bool = False, **settings: Any
    ) -> None:
        self._lesson = lesson or PlaneLesson.installed()
        self._table: Table | None = None
        super().__init__(
            PlaneSettings.from_values(settings),
            use_url,
            thumbnails=thumbnails(self._lesson),
            exercises=describe_exercises(),
            mostBytes=MOST_BYTES,
        )

    def _open(self, link: Sequence[tuple[str, str]]) -> tuple[Settings, list[str]]:
        settings, problems = super()._open(link)
        if isinstance(settings, PlaneSettings) and settings.dataset == OWN_DATASET:
            problems.append("A link cannot carry a CSV file. Load yours again.")
            settings = replace(settings, dataset=PlaneSettings.dataset)
        return settings, problems

    def _answer(self, request: Message, buffers: Sequence[bytes]) -> Reply:
        if request["kind"] == "table":
            self._table = read_table(b"".join(buffers))
            return {"names": self._table.names, "columns": self._table.first_choice()}, []
        return super()._answer(request, buffers)

    def _document(self, request: Message) -> dict[str, Any]:
        settings = PlaneSettings.from_texts(request["settings"])
        own = None
        if settings.dataset == OWN_DATASET:
            if self._table is None:
                raise InputError("Load a CSV file first.")
            own = self._table.select(*request["columns"])
        return PlaneRun(self._lesson, settings, own).document()


class LinePlayground(_LessonWidget):
    """Regression on one input, with constant and linear leaves side by side.

    It takes the same kinds of parameter as `Playground`.

    Examples
    --------
    >>> widget = LinePlayground(guard=False, stage=30)
    """

    view = "line"

    def __init__(
        self, *, lesson: LineLesson | None = None, use_url: bool = False, **settings: Any
    ) -> None:
        self._lesson = lesson or LineLesson.installed()
        super().__init__(LineSettings.from_values(settings), use_url)

    def _document(self, request: Message) -> dict[str, Any]:
        return LineRun(self._lesson, LineSettings.from_texts(request["settings"])).document()
