"""What the playground should show, worked out apart from its own loop."""

import contextlib
import io

import numpy as np
from scipy.special import expit
from sklearn.metrics import log_loss

import slopewood as sw
from slopewood.playground.lesson import PlaneLesson
from slopewood.playground.plane import PlaneRun
from slopewood.playground.settings import PlaneSettings

LESSON = PlaneLesson.installed()


def lecture_model(settings, **overrides):
    """The lecture's ensemble as one ordinary fit."""

    def logistic(y, margin):
        # Not `expit`: equal gains are common, and a last bit can decide between them.
        p = LESSON.sigmoid(margin)
        return p - y, p * (1 - p) if settings.newton else np.ones_like(p)

    parameters = {
        "loss": logistic,
        "n_estimators": settings.trees,
        "max_depth": settings.depth,
        "learning_rate": settings.learning_rate,
        "linear_leaves": settings.leaves == "linear",
        "splits": "exact",
        "reg_lambda": 1e-6,
        "min_child_weight": 1,
        "min_samples_leaf": 1,
        "verbose": False,
    }
    return sw.BoostRegressor(**{**parameters, **overrides})


def library_margins(settings, X, y, at):
    """Margins at the settings' stage. Trees with draws of their own are fitted one by one."""
    if settings.stage == 0:
        return np.zeros(len(at))
    if settings.subsample == 1 and not settings.rotate_trees:
        return lecture_model(settings, n_estimators=settings.stage).fit(X, y).predict_margin(at)
    rng = np.random.default_rng([settings.seed, 2])
    points = np.vstack([X, at]) @ [1, 1j]
    margins = np.zeros(len(points))
    for _ in range(settings.stage):
        turned = points * np.exp(1j * rng.uniform(0, 2 * np.pi) * settings.rotate_trees)
        turned = np.column_stack([turned.real, turned.imag])
        draws = {"subsample": settings.subsample, "random_state": int(rng.integers(2**31))}
        tree = lecture_model(settings, n_estimators=1, **draws)
        tree.fit(turned[: len(X)], y, start_margin=margins[: len(X)])
        margins = tree.predict_margin(turned, start_margin=margins)
    return margins[len(X) :]


def library_losses(own=None, **values):
    """Training and validation loss, by scikit-learn's formula."""
    settings = PlaneSettings(**values)
    train, valid = PlaneRun(LESSON, settings, own).points()
    return [log_loss(y, expit(library_margins(settings, *train, X))) for X, y in (train, valid)]


def printed_numbers(script):
    """Run a copied script, and read the number that ends each line of its output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(script, {})
    return [float(line.split()[-1]) for line in output.getvalue().splitlines()]


def flowers(names=("length", "width", "kind"), classes=("daisy", "rose"), n_rows=90):
    """A small table as rows of text, header first."""
    rng = np.random.default_rng(0)
    X = rng.uniform([1, -20], [9, 20], size=(n_rows, 2)).round(2)
    return [list(names), *([str(a), str(b), classes[int(4 * a + b > 20)]] for a, b in X)]


def as_csv(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows).encode()
