"""What the playground should show, worked out without its loop."""

import contextlib
import io

import numpy as np
from scipy.special import expit
from sklearn.metrics import log_loss

import slopewood as sw
from slopewood.playground import notebook, upload
from slopewood.playground.lesson import PlaneLesson, PlaneRun
from slopewood.playground.settings import PlaneSettings

LESSON = PlaneLesson.of(notebook)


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
    """Margins at the settings' stage. Trees with random draws are fitted one by one."""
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


def library_losses(selection=None, **values):
    """Training and validation loss, by scikit-learn's formula."""
    settings = PlaneSettings(**values)
    train, valid = PlaneRun(LESSON, settings, selection).points()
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


def customers(n_rows):
    """Columns as in a table of telephone customers, sorted by class. Two of them predict it."""
    rng = np.random.default_rng(0)
    tenure, charges = rng.integers(1, 73, n_rows), rng.uniform(20, 120, n_rows).round(2)
    churn = rng.random(n_rows) < expit(charges / 20 - tenure / 10)
    columns = {
        "female": rng.integers(2, size=n_rows),
        "senior": (churn ^ (rng.random(n_rows) < 0.2)).astype(int),
        "distance": rng.normal(50, 9, n_rows).round(1),
        "tenure": tenure,
        "plan": rng.choice(["One year", "Monthly", "Two year"], n_rows),
        "charges": charges,
        "churn": np.where(churn, "Yes", "No"),
        "paperless": rng.integers(2, size=n_rows),
    }
    order = np.argsort(churn, kind="stable")
    numbers = {"customer": 1000 + 7 * np.arange(n_rows)}
    return numbers | {name: values[order] for name, values in columns.items()}


def selected(content, columns=None, name="mine.csv"):
    """Three columns of a file: by default, those that the page would start with."""
    file = upload.File(name, content)
    return upload.select(file, *(columns or upload.suggest_columns(file)[1]))


def as_csv(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows).encode()
