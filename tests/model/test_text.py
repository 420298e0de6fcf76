"""Substrings are found exactly where Python's `in` finds them."""

import numpy as np

from slopewood.model.text import Substrings, normalised


def test_normalising_folds_case_and_punctuation():
    assert normalised("Très BON,\r\n  l'ÉTÉ!… Да") == " très bon l été да "
    assert normalised("?!") == normalised("") == " "


def test_the_substrings_of_random_texts_match_brute_force():
    rng, letters = np.random.default_rng(0), [*"ab c猫😀\ud800"]
    texts = ["".join(rng.choice(letters, rng.integers(30))) for _ in range(600)]
    substrings = Substrings({"".join(rng.choice(letters, rng.integers(1, 5))) for _ in range(300)})
    weights = rng.integers(-99, 99, (len(substrings), 2)).astype(float)
    expected = [weights[[substring in text for substring in substrings]].sum(0) for text in texts]
    np.testing.assert_array_equal(substrings.sums(texts, weights), expected)
