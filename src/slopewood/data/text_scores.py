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

from slopewood._runtime.arrays import Array, Floats, Ints, aligned_zeros
from slopewood._runtime.jit import kernel, signed
from slopewood._runtime.simd import load, store
from slopewood.model.preprocessing import text_norm
from slopewood.model.text import MAX_SUBSTRING_LENGTH, Substrings

N_FOLDS = 5
_MIN_TEXTS = 2  # a substring that only one text has may identify a row, and teaches nothing
_MAX_CANDIDATES = 40_000  # their positions fit in 16 bits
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
_LANES = 8  # columns that are multiplied at once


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


@kernel
def _multiply(
    found: Array, starts: Ints, is_transposed: bool, by_substring: Array, by_text: Array
) -> None:
    """Multiply one matrix of `_LANES` columns by that of the texts' substrings, into the other."""
    for text in range(len(by_text)):
        total = load(by_text, text * _LANES, _LANES)
        if is_transposed:
            for substring in found[starts[text] : starts[text + 1]]:
                at = signed(substring) * _LANES
                store(by_substring, at, load(by_substring, at, _LANES) + total)
        else:
            for substring in found[starts[text] : starts[text + 1]]:
                total += load(by_substring, signed(substring) * _LANES, _LANES)
            store(by_text, text * _LANES, total)


class _SparseMatrix:
    """Which substrings each text has, over its norm. SciPy's products take 3 times as long."""

    def __init__(self, substrings: Substrings, texts: Sequence[str]) -> None:
        self.n_texts = np.zeros(len(substrings), np.int64)  # by substring
        batches, sizes = [], [np.zeros(1, np.int64)]
        for found, starts in substrings.find_in(texts):
            self.n_texts += np.bincount(found, minlength=len(substrings))
            batches.append(found.astype(np.uint16))
            sizes.append(np.diff(starts))
        self._found, self._starts = np.concatenate(batches), np.concatenate(sizes).cumsum()
        self.norms = text_norm(np.array([*map(len, texts)], np.float32))[:, None]

    def _product(self, columns: Array, n_rows: int, is_transposed: bool) -> Array:
        parts = []
        for first in range(0, columns.shape[1], _LANES):
            part = columns[:, first : first + _LANES]
            given, result = (aligned_zeros((n, _LANES), np.float32) for n in (len(part), n_rows))
            given[:, : part.shape[1]] = part
            matrices = (result, given) if is_transposed else (given, result)
            _multiply(self._found, self._starts, is_transposed, *matrices)
            parts.append(result[:, : part.shape[1]])
        return np.hstack(parts)

    def times(self, by_substring: Array) -> Array:
        return self._product(by_substring, len(self.norms), False) / self.norms

    def transposed_times(self, by_text: Array) -> Array:
        return self._product(by_text / self.norms, len(self.n_texts), True)


class Score(NamedTuple):
    """One target's regression."""

    substrings: Substrings
    weights: Floats
    out_of_fold: Floats  # by row


class TextMatrix:
    """The TF-IDF matrix of some distinct, normalised texts, which are in random order."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._substrings = substrings = _candidates(texts)
        self._matrix = matrix = _SparseMatrix(substrings, texts)
        self._n_texts = matrix.n_texts
        # The scales are TF-IDF's inverse document frequencies.
        scales = np.log(len(texts) / np.maximum(self._n_texts, 1)) + 1
        scales *= [_WORD_FACTOR if text[0] == text[-1] == " " else 1 for text in substrings]
        scales *= self._n_texts >= _MIN_TEXTS
        mean_square = np.mean(matrix.times(scales[:, None] ** 2) / matrix.norms)
        self._scales = (scales / np.sqrt(mean_square or 1.0)).astype(np.float32)[:, None]

    def _solve(self, scales: Array, masses: Array, totals: Array, start: Array) -> Array:
        """Conjugate gradients, for one regression in each column of `masses` and `totals`."""
        matrix, solution = self._matrix, start.copy()

        def times(direction: Array) -> Array:
            fitted = masses * matrix.times(scales * direction)
            return scales * matrix.transposed_times(fitted) + _PENALTY * direction

        def dots(first: Array, second: Array) -> Array:
            return np.einsum("ij,ij->j", first, second) + np.finfo(np.float32).tiny

        residual = scales * matrix.transposed_times(totals)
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
            size = len(self._matrix.norms) * (N_FOLDS + 1)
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
            out_of_fold = self._matrix.times(weights)[texts, folds].astype(np.float64) * unit
            yield Score(*self._rounded(weights[:, N_FOLDS].astype(np.float64) * unit), out_of_fold)

    def topics(
        self, masses: Array, rng: np.random.Generator
    ) -> Iterator[tuple[Substrings, Floats]]:
        """The leading singular vectors, by subspace iteration, for texts of some total weights."""
        matrix, scales = self._matrix, self._scales
        roots = np.sqrt(masses / masses.mean()).astype(np.float32)[:, None]
        basis = rng.standard_normal((len(scales), 1 + _N_TOPICS + _SPARE_DIRECTIONS), np.float32)
        for _ in range(_POWER_ITERATIONS):
            by_text = roots**2 * matrix.times(scales * basis)
            basis = _orthonormal(scales * matrix.transposed_times(by_text))
        projected = (roots * matrix.times(scales * basis)).astype(np.float64)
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
