"""Normalising text and finding substrings in it, in a way that C, SQL and ONNX can repeat.

Capital letters become small, and each run of spaces and punctuation becomes one space. A space is
added at each end, so the substring " cat " finds the word cat anywhere in a text.
"""

import string
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.jit import inline_jit, kernel, unsigned

SEPARATORS = " \t\n\r\u00a0\u3000" + string.punctuation + "¡¿«»‘’“”–—…、。，！？：；（）「」،؟।"
MAX_SUBSTRING_LENGTH = 40
CODE_POINT_BITS = 21
_CASED_CHARACTERS = 0x2200  # Latin, Greek, Cyrillic, Armenian and Georgian letters come before this
_BATCH_TEXTS = 256
_MULTIPLIER = 0x2545F4914F6CDD1D  # odd, so that multiplying mixes a key into the high bits


@cache
def _small_letters() -> dict[str, str]:
    """The capital letters that pair with exactly one small letter. Unicode keeps these stable."""
    pairs = ((capital, capital.lower()) for capital in map(chr, range(_CASED_CHARACTERS)))
    return {capital: small for capital, small in pairs if capital == small.upper() != small}


@cache
def _translation() -> dict[int, str]:
    return str.maketrans(_small_letters() | dict.fromkeys(SEPARATORS, " "))


def normalised(text: str) -> str:
    """A text in the form in which substrings are found."""
    return " ".join(["", *filter(None, text.translate(_translation()).split(" ")), ""])


def replacements(substrings: Iterable[str]) -> dict[str, str]:
    """What normalising does to each character, as far as it matters to some substrings."""
    letters = set("".join(substrings))
    capitals = {capital: small for capital, small in _small_letters().items() if small in letters}
    return dict(sorted((capitals | dict.fromkeys(SEPARATORS[1:], " ")).items()))


def code_points_of(texts: Sequence[str]) -> tuple[Array, Ints]:
    """The characters of all texts, and where each text starts and the last one ends."""
    encoded = "".join(texts).encode("utf-32-le", "surrogatepass")
    return np.frombuffer(encoded, np.uint32), np.array([0, *map(len, texts)], np.int64).cumsum()


class Trie(NamedTuple):
    """A prefix tree with Aho-Corasick links. The root is node 0, and edge `i` leads to `i + 1`."""

    edges: Ints  # each is its parent node, shifted by `CODE_POINT_BITS`, and its character
    ends: Ints  # by node: the position of the substring that ends there, or -1
    slots: Ints  # a hash table whose rows hold an edge and its node, or -1 twice
    links: Ints  # by node: that of its longest proper suffix
    matches: Ints  # by node: that of its longest suffix at which a substring ends, or 0


@inline_jit
def _slot_of(slots: Ints, edge: int) -> int:
    """Where an edge is, or would be put, by linear probing. The size is a power of two."""
    slot = edge * _MULTIPLIER >> 32 & len(slots) - 1
    while slots[unsigned(slot), 0] != edge and slots[unsigned(slot), 0] >= 0:
        slot = slot + 1 & len(slots) - 1
    return unsigned(slot)


@kernel
def _build_trie(trie: Trie, code_points: Array, starts: Ints, depths: Ints) -> int:
    """Add some substrings to an empty trie, and return the number of its edges."""
    n_edges = 0
    for substring in range(len(starts) - 1):
        node = 0
        for at in range(starts[substring], starts[substring + 1]):
            edge = node << CODE_POINT_BITS | code_points[at]
            slot = _slot_of(trie.slots, edge)
            if trie.slots[slot, 0] < 0:
                trie.edges[n_edges] = trie.slots[slot, 0] = edge
                n_edges = trie.slots[slot, 1] = n_edges + 1
                depths[n_edges] = depths[node] + 1
            node = trie.slots[slot, 1]
        trie.ends[node] = substring
    return n_edges


@inline_jit
def _next_node(trie: Trie, node: int, character: int) -> int:
    """The node of the longest suffix of a node's string and one more character."""
    while True:
        child = trie.slots[_slot_of(trie.slots, node << CODE_POINT_BITS | character), 1]
        if child >= 0 or not node:
            return max(child, 0)
        node = trie.links[unsigned(node)]


@kernel
def _link_trie(trie: Trie, by_depth: Ints) -> None:
    for node in by_depth[1:]:
        parent, character = divmod(trie.edges[node - 1], 1 << CODE_POINT_BITS)
        link = trie.links[node] = _next_node(trie, trie.links[parent], character) if parent else 0
        trie.matches[node] = node if trie.ends[node] >= 0 else trie.matches[link]


@kernel
def _find_substrings(
    trie: Trie, code_points: Array, starts: Ints, last_text: Array, found: Array, stops: Ints
) -> None:
    """List each text's substrings in `found`, once each, and the end of each list in `stops`."""
    n_found = 0
    for text in range(len(stops)):
        node, last_text[0] = 0, text
        for at in range(unsigned(starts[text]), unsigned(starts[text + 1])):
            node = _next_node(trie, node, code_points[at])
            match = unsigned(trie.matches[unsigned(node)])
            # If a substring has been listed, so have all its suffixes.
            while last_text[match] != text:
                last_text[match] = text
                found[unsigned(n_found)] = trie.ends[match]
                n_found += 1
                match = unsigned(trie.matches[unsigned(trie.links[match])])
        stops[text] = n_found


@kernel
def _sum_weights(found: Array, starts: Ints, weights: Floats, totals: Floats) -> None:
    for text in range(len(totals)):
        for score in range(weights.shape[1]):
            total = 0.0
            for substring in found[starts[text] : starts[text + 1]]:
                total += weights[unsigned(substring), score]
            totals[text, score] = total


class Substrings(tuple[str, ...]):
    """Distinct substrings, which are found in time linear in a text's length."""

    def __getstate__(self) -> None:
        """A pickle leaves out the trie."""

    @cached_property
    def trie(self) -> Trie:
        """Their prefix tree."""
        code_points, starts = code_points_of(self)
        n_edges = len(code_points)
        for _ in range(2):  # the first pass finds the size that lets the second fit the cache
            slots = np.full((2 << n_edges.bit_length(), 2), -1)
            links, matches, depths = np.zeros((3, n_edges + 1), np.int64)
            edges, ends = np.empty(n_edges, np.int64), np.full(n_edges + 1, -1)
            trie = Trie(edges, ends, slots, links, matches)
            n_edges = _build_trie(trie, code_points, starts, depths)
        _link_trie(trie, np.argsort(depths))
        return trie

    def find_in(self, texts: Iterable[str]) -> Iterator[tuple[NDArray[np.int32], Ints]]:
        """Search normalised texts, a batch at a time, so that memory stays bounded.

        Each result is the `indices` and `indptr` of a sparse matrix of texts by substrings.
        """
        texts = iter(texts)
        while batch := [*islice(texts, _BATCH_TEXTS)]:
            found = np.empty(len(batch) * len(self), np.int32)
            starts = np.zeros(len(batch) + 1, np.int64)
            last_text = np.full(len(self.trie.ends), -1, np.int16)
            _find_substrings(self.trie, *code_points_of(batch), last_text, found, starts[1:])
            yield found[: starts[-1]].copy(), starts

    def sums(self, texts: Iterable[str], weights: Floats) -> Floats:
        """For each normalised text, the total of its substrings' weights, or rows of weights."""
        matrix = weights[:, None] if weights.ndim == 1 else weights
        totals = [np.empty((0, matrix.shape[1]))]
        for found, starts in self.find_in(texts):
            totals.append(np.empty((len(starts) - 1, matrix.shape[1])))
            _sum_weights(found, starts, matrix, totals[-1])
        return np.concatenate(totals).reshape(-1, *weights.shape[1:])
