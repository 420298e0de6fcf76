"""Flows, synthetic rows and imputation, beside hessboost and scikit-learn's IterativeImputer.

    python benchmarks/generative.py JOB [TABLE ...] [--rows N] [--seed N] [--methods NAME ...]

A job is flow, synthesis or imputation. A table is a Parquet file with a column named "target".
Without a table, the data is generated. Each is split 75/25, and times are CPU seconds on one
thread. Every setting is the default, except in "hessboost-small", which has 20 noise levels and
20 copies of each row in place of 50 and 100.
"""

import argparse
import os
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from families import generated, text_columns
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import IterativeImputer
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors

import slopewood as sw

os.environ["RAYON_NUM_THREADS"] = "1"  # hessboost's
MAX_TEST_ROWS = 1000
N_DRAWS = 100
HIDDEN_SHARE = 0.2


def timed(function, *args, **kwargs):
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def as_codes(table):
    codes = {name: table[name].cat.codes.replace(-1, np.nan) for name in text_columns(table)}
    return table.assign(**codes).astype(float)


def from_codes(cells, like):
    table = pd.DataFrame(cells.astype(float), like.index[: len(cells)], like.columns)
    for name in text_columns(like):
        table[name] = pd.Categorical.from_codes(table[name].astype(int), dtype=like[name].dtype)
    return table


def flow(train, test, method):
    X, y, new_X = train.drop(columns="target"), train["target"], test.drop(columns="target")
    new_y = test["target"].to_numpy(float)
    if not method.startswith("hessboost"):
        model = sw.BoostDistribution(distribution=method.replace("slopewood", "flow"), n_jobs=1)
        _, fitting = timed(model.fit, X, y)
        draws, sampling = timed(lambda: model.predict_distribution(new_X).sample(N_DRAWS))
    else:
        from hessboost.diffusion import DiffusionModel, DiffusionParams

        params = DiffusionParams.flow_matching() if method.endswith("flow") else DiffusionParams()
        model, fitting = timed(DiffusionModel.fit, params, X, y.to_numpy(float))
        draws, sampling = timed(lambda: model.sample(new_X, N_DRAWS)[:, :, 0])
    # The unbiased estimate of the CRPS from draws, for both libraries.
    half_gap = np.sort(draws) @ np.linspace(-1, 1, N_DRAWS) / N_DRAWS
    crps = np.mean(np.abs(draws - new_y[:, None]).mean(axis=1) - half_gap)
    return f"fit {fitting:6.2f} s  sample {sampling:6.2f} s  CRPS {crps:.5g}"


def fit_forest(table, method, preset):
    from hessboost.diffusion.forest import ForestModel, ForestParams

    cells = as_codes(table)
    kinds = {n: "continuous" if (cells[n].dropna() % 1).any() else "integer" for n in table}
    kinds |= dict.fromkeys(text_columns(table), "categorical")
    sizes = {"n_t": 20, "duplicate_k": 20} if method.endswith("small") else {}
    params = replace(getattr(ForestParams, preset)(), column_kinds=[*kinds.values()], **sizes)
    return ForestModel.fit(params, cells.to_numpy())


def detection_auc(synthetic, real):
    """How well a classifier tells the tables apart. 0.5 is not at all."""
    both = as_codes(pd.concat([synthetic, real])).astype(np.float32)  # hessboost gives float32
    is_real = np.arange(len(both)) >= len(synthetic)
    folds, judge = (
        StratifiedKFold(5, shuffle=True, random_state=0),
        HistGradientBoostingClassifier(),
    )
    return cross_val_score(judge, both, is_real, cv=folds, scoring="roc_auc").mean()


def share_closer(train, synthetic, real):
    """How often a synthetic row is nearer to a training row than a held-out row is. 0.5 is fair."""
    cells = pd.get_dummies(pd.concat([train, synthetic, real])).astype(float)
    scale = cells.std().where(cells.columns.isin(train.columns), 2**0.5).replace(0, 1)
    cells = ((cells - cells.mean()) / scale).fillna(0).to_numpy()
    search = NearestNeighbors(n_neighbors=1).fit(cells[: len(train)])
    ours, theirs = np.split(search.kneighbors(cells[len(train) :])[0][:, 0].round(5), 2)
    return np.mean(np.sign(theirs - ours[:, None]) + 1) / 2


def synthesize(train, test, method):
    if method == "slopewood":
        model, fitting = timed(sw.BoostSynthesizer(n_jobs=1).fit, train)
        return *timed(model.sample, len(test)), fitting
    model, fitting = timed(fit_forest, train, method, "forest_flow")
    return *timed(lambda: from_codes(model.sample(len(test)).values, test)), fitting


def synthesis(train, test, method):
    rows, sampling, fitting = synthesize(train, test, method)
    rows = rows.astype(dict.fromkeys(text_columns(test), object)).astype(test.dtypes)
    auc, closer = detection_auc(rows, test), share_closer(train, rows, test)
    return f"fit {fitting:6.2f} s  sample {sampling:6.2f} s  AUC {auc:.3f}  closer {closer:.3f}"


def impute(table, method):
    if method == "slopewood":
        return sw.BoostImputer(n_jobs=1).fit_transform(table)
    names = text_columns(table)
    if method == "iterative":
        dummies = pd.get_dummies(table, prefix_sep="=", dtype=float)
        groups = {name: [f"{name}={c}" for c in table[name].cat.categories] for name in names}
        for name, group in groups.items():
            dummies.loc[table[name].isna(), group] = np.nan
        filled = IterativeImputer().set_output(transform="pandas").fit_transform(dummies)
        codes = {name: filled[group].to_numpy().argmax(axis=1) for name, group in groups.items()}
        return from_codes(filled.assign(**codes)[table.columns].to_numpy(), table)
    # hessboost only draws, so it gets the mean or the mode of ten completions.
    model = fit_forest(table, method, "forest_diffusion")
    draws = model.impute(as_codes(table).to_numpy(), n_imputations=10)
    modes = (draws[:, None] == draws).sum(axis=0).argmax(axis=0, keepdims=True)
    is_text = table.columns.isin(names)
    return from_codes(
        np.where(is_text, np.take_along_axis(draws, modes, 0)[0], draws.mean(0)), table
    )


def imputation(train, _, method):
    is_hidden = train.notna() & (np.random.default_rng(0).random(train.shape) < HIDDEN_SHARE)
    filled, seconds = timed(impute, train.mask(is_hidden), method)
    errors, names = (as_codes(filled) - as_codes(train)).where(is_hidden), text_columns(train)
    rmse = ((errors**2).mean() ** 0.5 / as_codes(train).std()).drop(names).mean()
    wrong = errors[names].abs().clip(upper=1).mean().mean()
    return f"{seconds:6.2f} s  RMSE {rmse:.3f} deviations  wrong categories {wrong:.1%}"


def split(table, max_rows, seed):
    table = table.sample(frac=1, random_state=seed)
    n_train = min(len(table) * 3 // 4, max_rows)
    table = table[: n_train + MAX_TEST_ROWS].reset_index(drop=True)
    table = table.astype(dict.fromkeys(text_columns(table), object))
    table = table.astype(dict.fromkeys(text_columns(table), "category"))
    return table[:n_train], table[n_train:]


def main():
    jobs = {job.__name__: job for job in (flow, synthesis, imputation)}
    methods = "slopewood", "normal", "hessboost", "hessboost-flow", "hessboost-small", "iterative"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("tables", nargs="*", type=Path)
    parser.add_argument("--rows", type=int, default=2000, help="the most training rows")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the split")
    parser.add_argument("--methods", nargs="+", choices=methods, default=["slopewood"])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    tables = {path.stem: pd.read_parquet(path) for path in args.tables}
    if "slopewood" in args.methods:  # loads the compiled code
        jobs[args.job](*split(generated(400).iloc[:, -4:], 300, 0), "slopewood")
    for name, table in (tables or {"generated": generated(2 * args.rows)}).items():
        train, test = split(table, args.rows, args.seed)
        for method in args.methods:
            result = jobs[args.job](train, test, method)
            print(f"{name:20}{len(train):>6} rows  {method:16}{result}", flush=True)


if __name__ == "__main__":
    main()
