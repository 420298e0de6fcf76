"""Linear models of a text's words, word pairs and parts of words: text scores and topics.

A score is a ridge regression of the target. Each training row gets the score of a regression that
was fitted without its fold, so trees learn how far to trust the scores of new texts. A topic is a
component of latent semantic analysis (LSA), and sees no target.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood.model.preprocessing import text_norm
from slopewood.model.text import MAX_SUBSTRING_LENGTH, Substrings

N_FOLDS = 5
_MIN_TEXTS = 2  # a substring that only one text has may identify a row, and teaches nothing
_MAX_CANDIDATES = 40_000
_VOCABULARY_CHARACTERS = 2_000_000  # candidates come from the first texts, up to this length
_FIRST_SYMBOL = "\u2190"  # from here on, as in Chinese or emoji, one character can be a word
# On seven real columns, the best penalty was always from 0.3 to 3, and counting whole words double
# raised R² by up to 0.02. Keeping only 8,192 substrings lowered it by at most 0.005.
_PENALTY = 1.5
_WORD_FACTOR = 2.0
_MAX_ITERATIONS, _TOLERANCE = 25, 1e-3
# Eight topics lowered the error on six real tables by 1.9%.
_N_TOPICS, _TOPIC_SUBSTRINGS = 8, 512
_SPARE_DIRECTIONS, _POWER_ITERATIONS = 4, 4
_WEIGHT_BITS = 12  # weights are rounded, so that their sum is exact in any order


def _pieces(word: str) -> set[str]:
    padded = f" {word} "
    sizes = (1, 2, 3) if max(word) >= _FIRST_SYMBOL else (3, 4)
    pieces = {padded[at : at + size] for size in sizes for at in range(len(padded) - size + 1)}
    # Parts of a number would tell the order of serial numbers, which says nothing of new rows.
    return {padded, *(piece for piece in pieces if piece.strip(" 0123456789"))}


def _candidates(texts: Sequence[str]) -> Substrings:
    """The commonest words, pairs of words and parts of words."""
    words, pairs, counts = Counter[str](), Counter[tuple[str, str]](), Counter[str]()
    n_read = np.searchsorted(np.cumsum([*map(len, texts)]), _VOCABULARY_CHARACTERS) + 1
    for text in texts[: int(n_read)]:
        listed = text[:_VOCABULARY_CHARACTERS].split(" ")[1:-1]
        words.update(set(listed))
        pairs.update(set(pairwise(listed)))
    for word, count in words.items():
        for piece in _pieces(word):
            counts[piece] += count
    counts.update({f" {a} {b} ": n for (a, b), n in pairs.items() if n >= _MIN_TEXTS})
    ranked = sorted(
        (-count, substring)
        for substring, count in counts.items()
        if count >= _MIN_TEXTS
        and len(substring) <= MAX_SUBSTRING_LENGTH
        and substring.isprintable()
    )
    return Substrings(substring for _, substring in ranked[:_MAX_CANDIDATES])


def _orthonormal(vectors: Array) -> Array:
    """Gram-Schmidt on the columns. BLAS would be faster, but its bits depend on its threads."""
    rows = np.array(vectors.T, np.float64, order="C")
    for index, row in enumerate(rows):
        size = np.sqrt(np.square(row).sum())
        row -= np.einsum("i,ij->j", np.einsum("ij,j->i", rows[:index], row), rows[:index])
        rest = np.sqrt(np.square(row).sum())
        row *= 1 / rest if rest > 1e-6 * size else 0.0
    return np.array(rows.T, np.float32, order="C")


class Score(NamedTuple):
    """One target's regression."""

    substrings: Substrings
    weights: Floats
    out_of_fold: Floats  # by row


class TextMatrix:
    """The TF-IDF matrix of some distinct, normalised texts, which are in random order."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._substrings = substrings = _candidates(texts)
        found, starts = zip(*substrings.find_in(texts), strict=True)
        sizes = np.concatenate([*map(np.diff, starts)])
        norms = text_norm(np.array([*map(len, texts)], np.float32))
        cells = (
            (1 / norms).repeat(sizes),
            np.concatenate(found),
            np.cumsum([0, *sizes], dtype=np.int32),
        )
        self._matrix = sparse.csr_array(cells, shape=(len(texts), len(substrings)))
        self._n_texts = sum(np.bincount(batch, minlength=len(substrings)) for batch in found)
        # The scales are TF-IDF's inverse document frequencies.
        scales = np.log(len(texts) / np.maximum(self._n_texts, 1)) + 1
        scales *= [_WORD_FACTOR if text[0] == text[-1] == " " else 1 for text in substrings]
        scales *= self._n_texts >= _MIN_TEXTS
        mean_square = np.mean(self._matrix @ (scales**2).astype(np.float32) / norms)
        self._scales = (scales / np.sqrt(mean_square or 1.0)).astype(np.float32)[:, None]

    def _solve(self, scales: Array, masses: Array, totals: Array, start: Array) -> Array:
        """Conjugate gradients, for one regression in each column of `masses` and `totals`."""
        matrix, solution = self._matrix, start.copy()

        def times(direction: Array) -> Array:
            fitted = masses * (matrix @ (scales * direction))
            return scales * (matrix.T @ fitted) + _PENALTY * direction

        def dots(first: Array, second: Array) -> Array:
            return np.einsum("ij,ij->j", first, second) + np.finfo(np.float32).tiny

        residual = scales * (matrix.T @ totals)
        enough = _TOLERANCE**2 * dots(residual, residual)
        residual -= times(solution)
        direction, size = residual, dots(residual, residual)
        for _ in range(_MAX_ITERATIONS):
            if (size <= enough).all():
                break
            product = times(direction)
            step = size / dots(direction, product)
            solution += step * direction
            residual = residual - step * product
            size, earlier = dots(residual, residual), size
            direction = residual + size / earlier * direction
        return solution

    def scores(
        self, texts: Ints, targets: Floats, weight: Floats, folds: Ints, max_substrings: int
    ) -> Iterator[Score]:
        """Fit each of `targets`, shaped (targets, rows). `texts` says which text each row has."""
        weight = weight / weight.mean()

        def without_each_fold(amounts: Floats) -> Array:
            """Sums by text: without each fold, and then of all rows."""
            size = self._matrix.shape[0] * (N_FOLDS + 1)
            sums = np.bincount(texts * (N_FOLDS + 1) + folds, amounts, size)
            by_fold = sums.reshape(-1, N_FOLDS + 1)
            return (by_fold.sum(axis=1, keepdims=True) - by_fold).astype(np.float32)

        masses = without_each_fold(weight)
        for target in targets:
            centred = target - np.average(target, weights=weight)
            unit = np.abs(centred).max() or 1.0
            totals, scales = without_each_fold(weight * centred / unit), self._scales
            solution = self._solve(
                scales, masses, totals, np.zeros((len(scales), N_FOLDS + 1), "f4")
            )
            if len(scales) > max_substrings:
                # Each fold chooses its own substrings, or the choice would leak the targets.
                effects = np.abs(scales * solution) * np.sqrt(self._n_texts)[:, None]
                ranks = np.argsort(np.argsort(-effects, axis=0, kind="stable"), axis=0)
                is_kept = ranks < max_substrings
                scales = scales * is_kept
                solution = self._solve(scales, masses, totals, solution * is_kept)
            weights = scales * solution
            out_of_fold = (self._matrix @ weights)[texts, folds].astype(np.float64) * unit
            yield Score(*self._rounded(weights[:, N_FOLDS].astype(np.float64) * unit), out_of_fold)

    def topics(
        self, masses: Array, rng: np.random.Generator
    ) -> Iterator[tuple[Substrings, Floats]]:
        """The leading singular vectors, by subspace iteration, for texts of some total weights."""
        matrix, scales = self._matrix, self._scales
        roots = np.sqrt(masses / masses.mean()).astype(np.float32)[:, None]
        basis = rng.standard_normal((len(scales), 1 + _N_TOPICS + _SPARE_DIRECTIONS), np.float32)
        for _ in range(_POWER_ITERATIONS):
            basis = _orthonormal(scales * (matrix.T @ (roots**2 * (matrix @ (scales * basis)))))
        projected = (roots * (matrix @ (scales * basis))).astype(np.float64)
        variances, rotation = np.linalg.eigh(np.einsum("ij,ik->jk", projected, projected))
        # The first component is little more than the mean text.
        for component in range(-2, -2 - _N_TOPICS, -1):
            if variances[component] > 1e-6 * variances[-1]:
                weights = scales[:, 0] * np.einsum("ij,j->i", basis, rotation[:, component])
                effects = np.abs(weights) * np.sqrt(self._n_texts)
                weights[np.argsort(-effects, kind="stable")[_TOPIC_SUBSTRINGS:]] = 0.0
                yield self._rounded(weights * np.sign(weights[effects.argmax()]))

    def _rounded(self, weights: Floats) -> tuple[Substrings, Floats]:
        step = 2.0 ** (np.frexp(np.abs(weights).max(initial=0))[1] - _WEIGHT_BITS)
        weights = np.round(weights / step) * step
        kept = np.flatnonzero(weights)
        return Substrings(self._substrings[index] for index in kept), weights[kept]
