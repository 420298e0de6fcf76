"""An ensemble's nodes as one list, in which positions no longer count from each tree's start."""

from dataclasses import replace

import numpy as np

from slopewood.arrays import Floats, Ints, Records
from slopewood.model.ensemble import Ensemble, Tree, copy_records


def tree_of_nodes(ensemble: Ensemble) -> Ints:
    """The tree that each node belongs to."""
    return np.repeat(np.arange(ensemble.n_trees), np.diff(ensemble.starts[:, 0]))


def by_output(ensemble: Ensemble) -> Ints:
    """The first output's trees in order, then the second's, and so on."""
    return np.arange(ensemble.n_trees).reshape(-1, ensemble.n_outputs).T.ravel()


def flat_nodes(ensemble: Ensemble) -> Records:
    """A copy of the nodes whose `left` and `first` count from the ensemble's start."""
    nodes = copy_records(ensemble.nodes)
    starts = ensemble.starts[tree_of_nodes(ensemble)]
    is_test = nodes["left"] > 0
    nodes["left"] += np.where(is_test, starts[:, 0], 0)
    nodes["first"] += np.where(is_test, starts[:, 1], starts[:, 2])
    return nodes


def tree_columns(ensemble: Ensemble) -> list[int]:
    """The columns, own and derived, that tests and slopes read."""
    tested = ensemble.nodes["column"][ensemble.nodes["left"] > 0]
    return np.union1d(tested, ensemble.terms["column"]).tolist()


def narrowed(ensemble: Ensemble, columns: list[int]) -> Ensemble:
    """A copy for a table of only some sorted columns, which include all that it reads."""
    nodes, terms = copy_records(ensemble.nodes), copy_records(ensemble.terms)
    nodes["column"] = np.where(nodes["left"] > 0, np.searchsorted(columns, nodes["column"]), 0)
    terms["column"] = np.searchsorted(columns, terms["column"])
    return replace(ensemble, nodes=nodes, terms=terms)


def linear_intercepts(leaves: Records) -> Floats:
    """What each leaf's terms are added to, if one without terms counts as linear too."""
    return np.where(leaves["size"] > 0, leaves["intercept"], leaves["value"])


def padded_terms(leaves: Records, terms: Records, zeros_column: int) -> Records:
    """Some leaves' terms as (leaves, most terms), filled up with ones that add nothing."""
    is_real = np.arange(leaves["size"].max()) < leaves["size"][:, None]
    padded = np.zeros(is_real.shape, terms.dtype)
    padded["column"] = zeros_column
    padded[is_real] = terms
    return padded


def with_merged_lines(ensemble: Ensemble) -> Ensemble:
    """The same margins, with all rounds' lines summed into a first round."""
    is_line = ensemble.is_line
    if ensemble.n_trees == ensemble.n_outputs or not is_line.any():
        return ensemble
    lines, trees = ensemble.only(is_line), []
    outputs = np.arange(lines.n_trees) % lines.n_outputs
    for output in range(lines.n_outputs):
        own = lines.only(outputs == output)
        if own.n_trees == 1:  # merging would sort its terms, and so change the sum's last bit
            trees.append(own.tree(0))
            continue
        node, shapes = copy_records(own.nodes[:1]), copy_records(own.terms)
        shapes["slope"] = 0.0
        distinct, inverse = np.unique(shapes.view(f"V{shapes.itemsize}"), return_inverse=True)
        terms = distinct.view(shapes.dtype)
        terms["slope"] = np.bincount(inverse, own.terms["slope"], len(terms))
        node["value"] = node["intercept"] = own.nodes["value"].sum()
        node["size"] = len(terms)
        trees.append(Tree(node, own.categories, terms))
    return Ensemble.of(np.zeros(lines.n_outputs), [trees]).followed_by(ensemble.only(~is_line))
