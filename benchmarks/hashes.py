"""Prove that a change leaves every model as it was.

    python benchmarks/hashes.py before.json    # records the hashes, if the file does not exist
    python benchmarks/hashes.py before.json    # after the change: lists those that differ

Each hash covers a model's trees and what its methods return. The bits may differ between
processors and library versions, so both runs belong on one machine.
"""

import hashlib
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import slopewood as sw

N_ROWS = 1500
RNG = np.random.default_rng(0)
NUMBERS = RNG.normal(size=(N_ROWS, 5))
SHOP = RNG.integers(40, size=N_ROWS)
TABLE = pd.DataFrame(NUMBERS, columns=[*"abcde"]).assign(
    e=np.where(RNG.random(N_ROWS) < 0.1, np.nan, NUMBERS[:, 4]),
    shop=SHOP.astype(str),
    kind=RNG.choice(["x", "y", "z"], N_ROWS),
    born=pd.to_datetime(RNG.integers(10**9, size=N_ROWS), unit="s"),
    years=RNG.uniform(0.1, 1, N_ROWS),
)
Y = (
    NUMBERS[:, 0] * NUMBERS[:, 1]
    + np.sin(2 * NUMBERS[:, 2])
    + NUMBERS[:, 3]
    + RNG.normal(size=40)[SHOP]
    + (TABLE["kind"] == "x").to_numpy()
    + RNG.normal(0, 0.3, N_ROWS)
)
CLASSES, COUNTS = np.digitize(Y, [-1, 1]), RNG.poisson(np.exp(Y / 3))
TIMES = np.c_[np.exp(Y / 2), RNG.random(N_ROWS) < 0.7]
GROUPS, WEIGHTS = np.arange(N_ROWS) // 15, RNG.integers(4, size=N_ROWS)
DATED = TABLE.assign(born=pd.date_range("2020-01-01", periods=N_ROWS))
COPIED = np.r_[:1000, :500]
TAILED = Y + RNG.lognormal(0, 2.5, N_ROWS)


def case(kind=sw.BoostRegressor, X=TABLE, y=Y, fit=None, n_estimators=15, **settings):
    return lambda: (kind(n_estimators=n_estimators, **settings).fit(X, y, **fit or {}), X)


CASES = {
    "depthwise": case(),
    "leafwise": case(growth="leafwise", min_samples_leaf=5, reg_alpha=0.5, path_smooth=2),
    "symmetric": case(growth="symmetric", max_bins=600),
    "float32": case(X=NUMBERS.astype(np.float32)),
    "sparse": case(X=sparse.csr_array(NUMBERS * (NUMBERS > 0.5)), linear_leaves=True),
    "linear leaves": case(linear_leaves=True, extrapolate="d", fit={"sample_weight": WEIGHTS}),
    "monotone": case(monotone_constraints={"d": 1}, linear_leaves=True),
    "interactions": case(interaction_constraints=[["a", "b"], ["c", "shop"]], max_delta_step=1),
    "exact": case(splits="exact"),
    "approx": case(sw.BoostClassifier, y=Y > 0, splits="approx"),
    "sampled": case(subsample=0.6, colsample=0.7, colsample_bynode=0.7, extra_trees=True),
    "gradient sampling": case(subsample=0.4, sampling="gradient"),
    "forest": case(n_parallel_trees=3, subsample=0.7, sampling="group", fit={"group": GROUPS}),
    "dart": case(booster="dart", drop_rate=0.3),
    "linear booster": case(booster="linear"),
    "early stopping": case(n_estimators=200, early_stopping_rounds=5, target_statistics=True),
    "eval set": case(early_stopping_rounds=3, fit={"eval_set": (TABLE[:300], Y[:300])}),
    "quantiles": case(loss="quantile", quantile=[0.1, 0.9], intervals=True),
    "huber": case(loss="huber"),
    "tweedie": case(y=COUNTS, loss="tweedie", exposure="years"),
    "custom loss": case(loss=lambda y, margin: (margin - y, np.ones_like(y))),
    "two targets": case(y=np.c_[Y, COUNTS], vector_leaves=True),
    "classes": case(sw.BoostClassifier, y=CLASSES, class_weight="balanced", intervals=True),
    "ranker": case(sw.BoostRanker, y=CLASSES, fit={"group": GROUPS}),
    "cox": case(sw.BoostSurvival, y=TIMES),
    "aft": case(sw.BoostSurvival, y=TIMES, loss="aft"),
    "default": case(n_estimators="auto"),
    "default classes": case(sw.BoostClassifier, y=CLASSES, n_estimators="auto"),
    "default intervals": case(n_estimators="auto", effort="fast", intervals=True),
    "default dated": case(X=DATED, n_estimators="auto", max_depth=4),
    "default copies": case(X=TABLE.iloc[COPIED], y=Y[COPIED], n_estimators="auto", effort="fast"),
    "default heavy tail": case(y=TAILED, n_estimators="auto", effort="fast"),
    "default poisson": case(y=COUNTS, n_estimators="auto", effort="fast", loss="poisson"),
    "distribution": case(sw.BoostDistribution, n_estimators="auto"),
    "plain distribution": case(sw.BoostDistribution, y=COUNTS, distribution="negative_binomial"),
    "additive": case(sw.AdditiveRegressor, n_estimators="auto", pairs=2),
    "additive classes": case(sw.AdditiveClassifier, y=Y > 0, pairs=1),
    "refreshed": lambda: (case()()[0].refresh(TABLE[:700], Y[:700]), TABLE),
    "warm start": lambda: (
        case(warm_start=True)()[0].set_params(n_estimators=25).fit(TABLE, Y),
        TABLE,
    ),
}


def results(model, X):
    """Everything that the hash covers, through public methods alone."""
    rows = X[:200]
    if isinstance(rows, pd.DataFrame):
        rows = rows.assign(shop=rows["shop"].mask(np.arange(200) < 20, "new"))
    yield from (model.predict_margin(rows), model.predict_margin(rows[:1]))
    yield from (model.explain(rows[:5]).values, model.feature_importances_)
    yield from (np.array(list(scores.values())) for scores in model.evals_result_)
    if getattr(model, "intervals", False):
        predict = getattr(model, "predict_interval", None) or model.predict_set
        yield np.asarray(predict(rows))
    nodes = [model.tree(index) for index in range(model.apply(rows[:1]).size)]
    while nodes:
        node = nodes.pop()
        facts = node.column, node.threshold, node.value, node.hess_sum, node.n_rows, node.gain
        yield np.array(repr([*facts, node.intercept, [term.slope for term in node.slopes]]))
        nodes += [] if node.is_leaf else [node.left, node.right]


def digest(model, X):
    return hashlib.sha256(b"".join(part.tobytes() for part in results(model, X))).hexdigest()[:16]


def main(path):
    warnings.simplefilter("ignore")
    hashes = {name: digest(*fit()) for name, fit in CASES.items()}
    if not path.exists():
        path.write_text(json.dumps(hashes, indent=1))
        print(f"Recorded {len(hashes)} hashes in {path}.")
        return 0
    recorded = json.loads(path.read_text())
    changed = [name for name in hashes if hashes[name] != recorded.get(name)]
    print(f"{len(hashes) - len(changed)} of {len(hashes)} are unchanged.", *changed, sep="\n")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
