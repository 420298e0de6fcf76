"""The lecture's two views as widgets for Jupyter."""

from typing import Any

from slopewood.playground import notebook
from slopewood.playground.lesson import LineLesson, PlaneLesson
from slopewood.playground.page import LinePage, PageWidget, PlanePage


class Playground(PageWidget):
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

    def __init__(
        self, *, lesson: PlaneLesson | None = None, use_url: bool = False, **settings: Any
    ) -> None:
        super().__init__(PlanePage(lesson or PlaneLesson.of(notebook), **settings), use_url)


class LinePlayground(PageWidget):
    """Regression on one input, with constant and linear leaves side by side.

    It takes the same kinds of parameter as `Playground`.

    Examples
    --------
    >>> widget = LinePlayground(guard=False, stage=30)
    """

    def __init__(
        self, *, lesson: LineLesson | None = None, use_url: bool = False, **settings: Any
    ) -> None:
        super().__init__(LinePage(lesson or LineLesson.of(notebook), **settings), use_url)
