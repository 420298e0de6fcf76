"""The coverage, width and time of confidence intervals and bands, beside hessboost's.

    python benchmarks/confidence.py intervals [--rows 2000] [--seeds 5] [--peer]
    python benchmarks/confidence.py bands [--rows 2000] [--seeds 5] [--peer]

The targets are simulated, so their true means are known. Widths and errors are in standard
deviations of the true mean. Times are CPU seconds on one thread, for the fit and all the bounds.
"""

import argparse
import os
import time
from functools import partial

import numpy as np

import slopewood as sw

os.environ["RAYON_NUM_THREADS"] = "1"

N_TESTED = 1000


def friedman(X):
    waves = 10 * np.sin(np.pi * X[:, 0] * X[:, 1])
    return waves + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3] + 5 * X[:, 4]


# The number of features, the true mean, and the noise in standard deviations of that mean.
MEANS = {
    "sine, 1 feature": (1, lambda X: np.sin(6 * X[:, 0]), 0.5),
    "waves, 2": (2, lambda X: np.sin(4 * X[:, 0]) * np.cos(3 * X[:, 1]) + X[:, 1], 0.5),
    "quadratic, 3": (3, lambda X: 4 * X[:, 0] - X[:, 1] ** 2, 1.0),
    "bump, 5": (5, lambda X: np.exp(-2 * ((X - 0.5) ** 2).sum(axis=1)), 0.5),
    "Friedman, 5": (5, friedman, 0.2),
    "Friedman, 5, no noise": (5, friedman, 0.0),
    "Friedman, 20": (20, friedman, 0.2),
    "steps, 2": (2, lambda X: 1.0 * (X[:, 0] > 0.3) + (X[:, 1] > 0.6), 0.2),
    "fast sine, 1": (1, lambda X: np.sin(100 * X[:, 0]), 0.5),
    "oblique waves, 5": (5, lambda X: np.sin(6 * X.sum(axis=1)), 0.5),
}
SHAPES = [
    lambda x: np.sin(6 * x),
    lambda x: 4 * (x - 0.5) ** 2,
    lambda x: x,
    lambda x: 1.0 * (x > 0.3),
    lambda x: 0 * x,
]
# The loss, the scale of the shapes, and the correlation of the features.
ADDITIVE = {
    "low noise": ("squared", 4.0, 0.0),
    "high noise": ("squared", 0.5, 0.0),
    "correlation 0.7": ("squared", 1.0, 0.7),
    "correlation 0.95": ("squared", 1.0, 0.95),
    "Poisson, rare": ("poisson", 0.4, 0.0),
    "gamma": ("gamma", 0.4, 0.0),
    "binary": ("log", 1.0, 0.0),
}
# hessboost's documented settings for BRAT-D, and its BRAT-P, which has less bias.
PEER_SETTINGS = {
    "hessboost BRAT-D": ({"eta": 0.8, "boulevard_dropout": 0.5}, 200),
    "hessboost BRAT-P": ({"eta": 1.0, "num_parallel_tree": 8}, 50),
}


def our_intervals(X, y, tested):
    return sw.BoostRegressor(booster="boulevard", n_jobs=1).fit(X, y).confidence_interval(tested)


def peer_inference(kind, settings, n_rounds, X, y):
    """An honest refit to half of the rows. The other half also gives the noise."""
    import hessboost
    from hessboost import inference

    settings = {"subsample": 0.8, "min_child_weight": 5, "nthread": 1} | settings
    model = hessboost.train(settings, hessboost.DMatrix(X[::2], y[::2]), n_rounds)
    model = inference.honest_refit(model, X[1::2], y[1::2])
    landmarks = 1000 if len(X) > 16_000 else None
    return getattr(inference, kind).fit(
        model, X[1::2], holdout=X[::2], holdout_label=y[::2], landmarks=landmarks
    )


def peer_intervals(settings, n_rounds, X, y, tested):
    settings = {"booster": "boulevard", "max_depth": 4} | settings
    fitted = peer_inference("BoulevardInference", settings, n_rounds, X, y)
    return fitted.confidence_intervals(tested, alpha=0.05).T


def on_cells(edges, lower, upper, x):
    cells = np.searchsorted(edges, x, "right")
    return lower[cells], upper[cells]


def our_bands(X, y, tested, loss, pairs):
    kind = sw.AdditiveClassifier if loss == "log" else sw.AdditiveRegressor
    shapes = {s.name: s for s in kind(loss=loss, pairs=pairs, n_jobs=1).fit(X, y).shapes()}
    found = (shapes[f"x{j}"] for j in range(X.shape[1]))
    bounds = [
        on_cells(s.axes[0].edges, s.lower, s.upper, x) for s, x in zip(found, tested.T, strict=True)
    ]
    return np.hstack(bounds)


def peer_bands(X, y, tested):
    settings = {"booster": "ebm", "ebm_boulevard": True, "eta": 1.0, "max_depth": 4}
    fitted = peer_inference("EbmInference", settings, 100, X, y)
    found = (fitted.term_bands(j, alpha=0.05) for j in range(X.shape[1]))
    bounds = [
        on_cells(b.shape.axes[0].edges, b.lower, b.upper, x)
        for b, x in zip(found, tested.T, strict=True)
    ]
    return np.hstack(bounds)


def mean_sample(case, n_rows, rng):
    n_features, mean, noise = case
    X, tested = rng.random((n_rows, n_features)), rng.random((N_TESTED, n_features))
    truth = mean(tested)
    return X, mean(X) + noise * truth.std() * rng.normal(size=n_rows), tested, truth


def additive_sample(case, n_rows, rng):
    from scipy.special import expit, ndtr

    loss, scale, correlation = case
    shared, own = np.split(rng.normal(size=(n_rows + N_TESTED, 1 + len(SHAPES))), [1], axis=1)
    X = ndtr(np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * own)
    terms = scale * np.array([shape(x) for shape, x in zip(SHAPES, X.T, strict=True)])
    terms -= terms[:, :n_rows].mean(axis=1, keepdims=True)
    margin = terms[:, :n_rows].sum(axis=0)
    draw = {
        "squared": lambda: rng.normal(margin),
        "poisson": lambda: rng.poisson(0.2 * np.exp(margin)),
        "gamma": lambda: rng.gamma(2, np.exp(margin)),
        "log": lambda: rng.random(n_rows) < expit(margin),
    }
    return X[:n_rows], draw[loss](), X[n_rows:], terms[:, n_rows:].ravel()


def report(title, method, samples):
    rows = []
    for X, y, tested, truth in samples:
        start = time.process_time()
        lower, upper = method(X, y, tested)
        seconds = time.process_time() - start
        is_covered = (lower <= truth) & (truth <= upper)
        error = np.sqrt(np.mean(((lower + upper) / 2 - truth) ** 2))
        rows.append([is_covered.mean(), np.mean(upper - lower), error, seconds])
    coverage, width, error, _ = np.mean(rows, axis=0)
    unit, seconds = samples[0][3].std(), np.median(rows, axis=0)[3]
    print(
        f"{title:45} coverage {coverage:6.1%}  width {width / unit:5.2f}  "
        f"error {error / unit:5.3f}  time {seconds:6.3f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["intervals", "bands"])
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    parser.add_argument("--peer", action="store_true", help="also run hessboost")
    args = parser.parse_args()
    is_bands = args.what == "bands"
    cases, draw = (ADDITIVE, additive_sample) if is_bands else (MEANS, mean_sample)
    for name, case in cases.items():
        if args.only not in name:
            continue
        seeds = range(args.first_seed, args.first_seed + args.seeds)
        samples = [draw(case, args.rows, np.random.default_rng(seed)) for seed in seeds]
        if is_bands:
            ours = partial(our_bands, loss=case[0])
            methods = {"default": partial(ours, pairs="auto"), "pairs=0": partial(ours, pairs=0)}
            peers = {"hessboost": peer_bands} if case[0] == "squared" else {}
        else:
            methods = {"slopewood": our_intervals}
            peers = {k: partial(peer_intervals, *v) for k, v in PEER_SETTINGS.items()}
        for label, method in (methods | (peers if args.peer else {})).items():
            report(f"{name}: {label}", method, samples)


if __name__ == "__main__":
    main()
