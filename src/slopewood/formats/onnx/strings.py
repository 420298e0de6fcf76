"""Looking into strings in ONNX. Only onnxruntime's own Tokenizer can split one into characters."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.formats.onnx.graph import DOUBLE, RUNTIME, Tensor, look_up
from slopewood.model.date_strings import MARKS, N_RUNS, DigitRun
from slopewood.model.text import SEPARATORS, Substrings

_SEPARATOR_RUN = "[" + "".join(f"\\x{{{ord(character):x}}}" for character in SEPARATORS) + "]+"


def _text(text: str) -> Any:
    return np.array(text, object)


class OnnxStrings:
    """The operations on one input of strings."""

    def __init__(self, given: Tensor, replacements: Mapping[str, str]) -> None:
        self._given, self._graph, self._replacements = given, given.target, replacements

    def _joined(self, *parts: Tensor | str) -> Tensor:
        first, *others = (_text(part) if isinstance(part, str) else part for part in parts)
        for other in others:
            first = self._graph.add("StringConcat", first, other)
        return first

    def _tokens(self, strings: Tensor, pattern: str) -> Tensor:
        """The matches of a regular expression (rows, matches), padded with empty strings."""
        options: dict[str, Any] = {"mark": 0, "mincharnum": 1, "pad_value": ""}
        return self._graph.add("Tokenizer", strings, domain=RUNTIME, tokenexp=pattern, **options)

    def _matches(self, tokens: Tensor, pattern: str) -> Tensor:
        return self._graph.add("RegexFullMatch", tokens, pattern=pattern)

    @cached_property
    def _characters(self) -> Tensor:
        return self._tokens(self._joined(" ", self._given, " "), f"{_SEPARATOR_RUN}|(?s:.)")

    @cached_property
    def _is_space(self) -> Tensor:
        return self._matches(self._characters, _SEPARATOR_RUN)

    @cached_property
    def length(self) -> Tensor:
        """The length of each normalised text."""
        is_character = look_up(self._characters, np.array([""], object), [0.0], 1.0)
        return self._graph.add("ReduceSum", is_character, [1], keepdims=0)

    def substring_sum(self, substrings: Substrings, weights: Floats) -> Tensor:
        """The substrings are n-grams of code points, which TfIdfVectorizer finds."""
        graph, letters = self._graph, sorted(set("".join(substrings)))
        small = {letter: letter for letter in letters} | {**self._replacements}
        codes = look_up(
            self._characters, np.array([*small], object), [*map(ord, small.values())], 0
        )
        order = sorted(range(len(substrings)), key=lambda position: len(substrings[position]))
        lengths = np.array([*map(len, substrings)])
        is_found = graph.add(
            "TfIdfVectorizer",
            graph.add("Where", self._is_space, ord(" "), codes),
            mode="IDF",
            min_gram_length=1,
            max_gram_length=int(lengths.max()),
            max_skip_count=0,
            pool_int64s=[ord(letter) for position in order for letter in substrings[position]],
            ngram_counts=[int(lengths[lengths <= n].sum()) for n in range(lengths.max())],
            ngram_indexes=order,
        )
        return graph.add("MatMul", is_found.cast(DOUBLE), weights[:, None]).reshaped(-1)

    def digit_runs(self) -> list[DigitRun]:
        """The first runs of digits in each string."""
        graph = self._graph
        # The tokenizer gives no columns if no string has a match, so a first run is added.
        strings = self._joined("0 ", self._given)
        digits = self._tokens(strings, "[0-9]+")
        marked = self._tokens(strings, f"[{re.escape(MARKS)}]?[0-9]+")
        values = self._joined("0", digits).cast(DOUBLE)
        limits = self._joined("1", digits).cast(DOUBLE) - values
        marks: Any = 0.0
        for number, mark in enumerate(MARKS, 1):
            is_marked = self._matches(marked, f"{re.escape(mark)}.*")
            marks = graph.add("Where", is_marked, float(number), marks)
        padded = [
            graph.add("Pad", field, [0, 0, 0, N_RUNS], absent)
            for field, absent in zip((values, limits, marks), (0.0, 1.0, 0.0), strict=True)
        ]
        return [
            DigitRun(*(graph.add("Gather", field, run + 1, axis=1) for field in padded))
            for run in range(N_RUNS)
        ]
