"""Moving an ensemble's leaves to where they would be if some training rows were different.

A leaf's value follows from its sums of gradients and Hessians, which the model stores. Two back
ends boost side by side: one runs the old trees on the old rows, and one the new trees on the new
rows. The difference between their sums is added to the stored ones. The rows that stay differ only
by their margins, and little, so a sample of them estimates their part well.
"""

from dataclasses import dataclass, replace

import numpy as np

from slopewood._runtime.arrays import Floats, Records
from slopewood.backends.cpu.backend import CpuBackend
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.loop import History, Schedule, boost
from slopewood.boosting.trainer import FitContext, Trainer
from slopewood.config.resolve import Config
from slopewood.losses.base import Labels
from slopewood.model.ensemble import Ensemble, Tree, copy_records
from slopewood.predict.predictor import Predictor
from slopewood.tree.leaf_values import set_steps
from slopewood.tree.split_gain import SplitParams

# The sums of a leaf that loses most of its rows are mostly error, and must not give a long step.
_MIN_HESSIAN_SHARE = 0.25


@dataclass(frozen=True)
class _LeafUpdater:
    """A learner whose round is one old tree for each output. Splits and slopes stay."""

    before: CpuBackend
    after: CpuBackend
    ensemble: Ensemble
    params: SplitParams

    def learn(self, round_: int, rate: float) -> list[Tree]:
        self.before.compute_gradients(round_)
        n_outputs, trees = self.ensemble.n_outputs, []
        for output in range(n_outputs):
            old = self.ensemble.tree(round_ * n_outputs + output)
            before, after = (self._sums(side, old, output) for side in (self.before, self.after))
            trees.append(old._replace(nodes=self._moved(old, before, after)))
            self.before.add_tree(old, output)
            self.after.add_tree(trees[-1], output)
        return trees

    def _sums(self, backend: CpuBackend, tree: Tree, output: int) -> Records:
        nodes = copy_records(tree.nodes)
        backend.follow(nodes, tree.categories, output)
        backend.leaf_sums(nodes, output)
        return nodes

    def _moved(self, tree: Tree, before: Records, after: Records) -> Records:
        old, new = copy_records(tree.nodes), copy_records(tree.nodes)
        is_leaf, stored = old["left"] == 0, old["hess_sum"]
        # The first ratio allows for subsampling and the scale of the weights. The second keeps a
        # small leaf stable if the sample happens to hold too many of its rows.
        with np.errstate(divide="ignore", invalid="ignore"):
            overall = stored[is_leaf].sum() / before["hess_sum"][is_leaf].sum()
            share = np.fmin(overall, stored / before["hess_sum"])
        for name in "grad_sum", "hess_sum":
            new[name] += share * (after[name] - before[name])
        new["hess_sum"] = np.maximum(new["hess_sum"], _MIN_HESSIAN_SHARE * stored)
        n_rows = old["n_rows"] + after["n_rows"] - before["n_rows"]
        new["n_rows"] = np.maximum(n_rows, old["n_rows"] > 0)
        set_steps(old, self.params, False, 1.0)
        set_steps(new, self.params, False, 1.0)
        # A value need not be a plain Newton step, as in a blend, so only the change is applied.
        change = tree.rate * (new["value"] - old["value"])
        new["value"] = tree.nodes["value"] + change
        new["intercept"] += change * (is_leaf & (new["size"] > 0))
        new["gain"] = np.maximum(tree.nodes["gain"] + (new["gain"] - old["gain"]), 0.0)
        return new


def update_leaves(
    context: FitContext,
    dataset: Dataset,
    before: Labels,
    after: Labels,
    config: Config,
    ensemble: Ensemble,
) -> tuple[Ensemble, Floats, Floats]:
    """The ensemble for the rows as `after` weighs them, given that it was fitted as `before` does.

    Also return the rows' margins under the old and the new ensemble.
    """
    is_line = ensemble.is_line
    start, trees = dataset.starting_margins(ensemble), ensemble.only(~is_line)
    if is_line.any():
        Predictor(ensemble.only(is_line)).add_to(start, dataset.table, context.thread_pool.size)
    trainer = Trainer(context, [dataset], Config.of(booster="linear"))  # which bins no column
    old, new = (trainer.follower(side, start.copy(), trees) for side in (before, after))
    params = SplitParams(float(config.reg_lambda), float(config.reg_alpha), 0.0, 0.0, 0.0)
    learner, history = _LeafUpdater(old, new, trees, params), History(trees.sliced(0, 0))
    n_rounds = trees.n_trees // trees.n_outputs
    boost(new, [learner], Schedule(lambda _: 1.0), [], history, n_rounds, None)
    nodes = copy_records(ensemble.nodes)
    nodes[~is_line.repeat(np.diff(ensemble.starts[:, 0]))] = history.ensemble(n_rounds).nodes
    return replace(ensemble, nodes=nodes), old.margin, new.margin
