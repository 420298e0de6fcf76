"""What linear leaves gain: under monotone constraints, in a forecast, and in time to a given loss.

    python benchmarks/linear.py

The last part needs hessboost.
"""

import numpy as np
import pandas as pd
from shapes import CASES, best_time
from sklearn.metrics import log_loss, root_mean_squared_error

import slopewood as sw

# Each target of three columns in [0, 1], and how many of those are constrained to rise.
MONOTONE = {
    "A sum of three curves": (lambda a, b, c: np.exp(a) + 2 * np.sqrt(b) + np.tanh(4 * c - 2), 3),
    "One curve, beside a free interaction": (
        lambda a, b, c: np.exp(1.5 * a) + np.sin(3 * b) * c,
        1,
    ),
    "exp(a + b)": (lambda a, b, c: np.exp(a + b), 2),
    "a · b · c": (lambda a, b, c: 8 * a * b * c, 3),
}
QUICK = {"linear_leaves": True, "learning_rate": 0.5, "growth": "symmetric", "max_depth": 4}


def monotone():
    rng = np.random.default_rng(0)
    X, new = rng.random((4000, 3)), rng.random((20_000, 3))
    for name, (target, n_rising) in MONOTONE.items():
        y, ratios = target(*X.T) + 0.2 * rng.normal(size=len(X)), []
        for depth in 3, 6:
            settings = {
                "max_depth": depth,
                "monotone_constraints": dict.fromkeys(range(n_rising), 1),
            }
            models = [
                sw.BoostRegressor(n_estimators=100, linear_leaves=is_linear, **settings)
                for is_linear in (True, False)
            ]
            errors = [
                np.linalg.norm(model.fit(X, y).predict(new) - target(*new.T)) for model in models
            ]
            ratios.append(f"{errors[0] / errors[1]:.2f}")
        print(f"| {name} | {' | '.join(ratios)} |")


def forecast():
    table, days = pd.DataFrame({"date": pd.date_range("1990-01-01", periods=2000)}), np.arange(2000)
    table["season"] = table["date"].dt.day_of_year
    y = days / 100 + np.sin(days / 58.13) + np.random.default_rng(0).normal(0, 0.1, len(days))
    models = (
        sw.BoostRegressor(n_estimators=100, extrapolate="date", linear_leaves=True),
        sw.BoostRegressor(n_estimators=100),
    )
    errors = [
        np.linalg.norm(model.fit(table[:1600], y[:1600]).predict(table[1600:]) - y[1600:])
        for model in models
    ]
    print(f"forecast error over that of constant leaves: {errors[0] / errors[1]:.3f}")


def time_to_match_peer(name, X, y, new, new_y):
    """Find the fewest trees that match the loss of hessboost's 500, and time both fits."""
    import hessboost.sklearn

    has_classes = y.dtype == bool
    kind, method = ("Classifier", "predict_proba") if has_classes else ("Regressor", "predict")
    loss = log_loss if has_classes else root_mean_squared_error
    peer = getattr(hessboost.sklearn, f"Hessboost{kind}")(
        n_estimators=500, learning_rate=0.1, max_depth=6, tree_method="hist"
    )
    theirs = best_time(lambda: peer.fit(X, y), 1)
    peer_loss = loss(new_y, getattr(peer, method)(new))
    model = getattr(sw, f"Boost{kind}")(n_estimators=100, **QUICK).fit(X, y)
    losses = np.array(
        [loss(new_y, predicted) for predicted in getattr(model, f"staged_{method}")(new)]
    )
    if losses.min() > peer_loss:
        print(f"{name}: {peer_loss:.4f} is not reached; the best is {losses.min():.4f}")
        return
    model.set_params(n_estimators=int(np.argmax(losses <= peer_loss)) + 1)
    ours = best_time(lambda: model.fit(X, y), 2)
    print(f"{name}: {model.n_estimators} trees, {ours:.2f} s; hessboost {theirs:.2f} s")


if __name__ == "__main__":
    monotone()
    forecast()
    for name in "medium", "tall":
        case, rng = CASES[name], np.random.default_rng(0)
        X, y = case.make(case.n_rows + 100_000, case.n_columns, rng)
        y = y + 0.5 * rng.standard_normal(len(y))
        y = y > np.median(y) if case.n_classes else y
        time_to_match_peer(
            name, X[: case.n_rows], y[: case.n_rows], X[case.n_rows :], y[case.n_rows :]
        )
