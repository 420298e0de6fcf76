"""Text scores and topics, against scikit-learn's ridge regression and NumPy's SVD."""

import numpy as np
from samples import reviews
from sklearn.linear_model import Ridge

from slopewood.data.text_scores import _PENALTY, N_FOLDS, TextMatrix
from slopewood.model.text import normalised

TABLE, Y = reviews(150)
TEXTS = [*map(normalised, TABLE["review"])]
ROWS, NORMS = np.arange(len(Y)), np.sqrt(np.array([*map(len, TEXTS)]) + 8)


def dense(matrix):
    has = np.array([[substring in text for substring in matrix._substrings] for text in TEXTS])
    return has * matrix._scales.T / NORMS[:, None]


def test_scores_are_ridge_regressions_with_and_without_each_fold():
    matrix, weight = TextMatrix(TEXTS), np.tile([0.5, 1.5], len(Y) // 2)
    (score,) = matrix.scores(ROWS, Y[None], weight, ROWS % N_FOLDS, 10**6)
    X, centred = dense(matrix), Y - np.average(Y, weights=weight)

    def ridge(rows):
        return Ridge(_PENALTY, fit_intercept=False).fit(X[rows], centred[rows], weight[rows])

    found = score.substrings.sums(TEXTS, score.weights) / NORMS
    np.testing.assert_allclose(found, ridge(ROWS).predict(X), atol=0.01)
    for fold in range(N_FOLDS):
        is_out = fold == ROWS % N_FOLDS
        expected = ridge(~is_out).predict(X[is_out])
        np.testing.assert_allclose(score.out_of_fold[is_out], expected, atol=0.01)


def test_a_rows_target_cannot_change_its_score_through_the_choice_of_substrings():
    matrix, swapped = TextMatrix(TEXTS), Y.copy()
    swapped[::N_FOLDS] = Y[::N_FOLDS][::-1]
    one, other = matrix.scores(ROWS, np.array([Y, swapped]), np.ones(len(Y)), ROWS % N_FOLDS, 30)
    assert len(one.substrings) == 30
    np.testing.assert_allclose(one.out_of_fold[::N_FOLDS], other.out_of_fold[::N_FOLDS], atol=0.01)


def test_topics_lie_among_the_leading_singular_vectors():
    matrix = TextMatrix(TEXTS)
    leading = np.linalg.svd(dense(matrix), full_matrices=False)[0][:, :16]
    topics = [*matrix.topics(np.ones(len(Y)), np.random.default_rng(0))]
    assert len(topics) == 8
    for substrings, weights in topics:
        values = substrings.sums(TEXTS, weights) / NORMS
        assert np.linalg.norm(values @ leading) > 0.9 * np.linalg.norm(values)
