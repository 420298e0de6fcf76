"""The time and test loss of `update`, beside a refit and hessboost's update.

    python benchmarks/updates.py [--rows N] [--change SHARE] [--rounds N|auto] [--peer]

Half of the changed rows are added, and half removed. The table has 20 columns, and is generated.
Trees have depth 6 and a learning rate of 0.1. Times are CPU seconds on one thread. The loss is the
mean squared error or the log loss, on 100,000 other rows.
"""

import argparse
import time
from functools import partial

import numpy as np
from sklearn.metrics import log_loss, mean_squared_error

import slopewood as sw

N_TEST_ROWS = 100_000


def generated(n_rows, task, seed):
    """Friedman's first function. Values are rounded, as hessboost refuses any beyond its bins."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n_rows, 20)).round(3).astype(np.float32)
    y = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + X[:, 3:5] @ [10, 5]
    y += rng.normal(size=n_rows)
    return X, y if task == "regression" else (y > 14).astype(float)


def timed(function, *args, **kwargs):
    start = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - start


def ours(task, rounds, X, y, new_X, new_y, n_removed):
    """Yield each method's name, seconds and predicting function."""
    kind = sw.BoostRegressor if task == "regression" else sw.BoostClassifier
    make = partial(kind, n_estimators=rounds, n_jobs=1, verbose=False)

    def predict(X):
        return getattr(model, "predict_proba", model.predict)(X)

    model = make()
    joined = np.concatenate([X[n_removed:], new_X]), np.append(y[n_removed:], new_y)
    yield "slopewood refit", timed(model.fit, *joined), predict
    for mode in (True, "exact") if rounds != "auto" else (True,):
        model = make(updatable=mode)
        yield f"slopewood fit, updatable={mode}", timed(model.fit, X, y), predict
        seconds = timed(model.update, add=(new_X, new_y), remove=(X[:n_removed], y[:n_removed]))
        how = "in place" if "updated" in model.recipe_ else "by a refit"
        yield f"slopewood update, {how}", seconds, predict


def peers(task, rounds, X, y, new_X, new_y, n_removed):
    import hessboost
    from hessboost.online import OnlineModel

    objective = "reg:squarederror" if task == "regression" else "binary:logistic"
    params = {"objective": objective, "max_depth": 6, "eta": 0.1, "nthread": 1}
    start = time.process_time()
    online = OnlineModel.train(params, hessboost.DMatrix(X, y), rounds)
    yield "hessboost fit", time.process_time() - start, online.model.predict
    seconds = timed(online.update, hessboost.DMatrix(new_X, new_y), np.arange(n_removed))
    yield "hessboost update", seconds, online.model.predict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--change", type=float, default=0.01, help="the share of rows to change")
    parser.add_argument("--rounds", default=100, type=lambda x: x if x == "auto" else int(x))
    parser.add_argument("--peer", action="store_true", help="run hessboost too")
    args = parser.parse_args()
    if args.peer and args.rounds == "auto":
        parser.error("hessboost needs a number of rounds")
    n_half = round(args.rows * args.change / 2)
    for task, loss in ("regression", mean_squared_error), ("classification", log_loss):
        list(ours(task, 20, *generated(3000, task, 3), *generated(9, task, 4), 9))  # loads the code
        rows = *generated(args.rows, task, 0), *generated(n_half, task, 1), n_half
        test_X, test_y = generated(N_TEST_ROWS, task, 2)
        for library in (ours, peers) if args.peer else (ours,):
            for name, seconds, predict in library(task, args.rounds, *rows):
                print(
                    f"{task:16}{name:34}{seconds:7.3f} s  loss {loss(test_y, predict(test_X)):.5f}"
                )


if __name__ == "__main__":
    main()
