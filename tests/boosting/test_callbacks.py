"""What a callback is told about the fit that it is seeing."""

import pytest
from samples import smooth

import slopewood as sw

X, Y = smooth(150, noise=0.3)


def fits_seen(eval_set=None, **settings):
    """The model, and each fit's `is_trial`, candidate and fold."""
    rounds = []
    model = sw.BoostRegressor(callbacks=rounds.append, **settings).fit(X, Y, eval_set=eval_set)
    return model, [(seen.is_trial, seen.candidate, seen.fold) for seen in rounds if not seen.index]


def test_each_candidate_is_tried_on_each_fold_and_the_chosen_are_refitted():
    model, fits = fits_seen()
    members = model.recipe_["members"]
    trials = [fit[1:] for fit in fits if fit[0] and fit[1] is not None]
    folds = range(max(fold for _, fold in trials) + 1)
    assert len(members) > 1 < len(folds)
    assert sorted(trials) == [(i, fold) for i in range(len(members)) for fold in folds]
    refits = [(False, i, None) for i, member in enumerate(members) if member["weight"]]
    assert sorted(fit for fit in fits if not fit[0]) == refits


def test_the_pilots_come_first_and_say_so():
    rounds = []
    sw.BoostRegressor(callbacks=lambda seen: rounds.append(seen) or seen.candidate == 0).fit(
        *smooth(300)
    )
    assert [*dict.fromkeys((seen.is_pilot, seen.candidate) for seen in rounds)][:2] == [
        (True, None),
        (False, 0),
    ]


def test_candidates_that_are_scored_on_an_eval_set_are_trials_without_a_fold():
    model, fits = fits_seen(smooth(100, seed=1))
    tried = [fit for fit in fits if fit[1] is not None]
    assert tried == [(True, i, None) for i in range(len(model.recipe_["members"]))]


@pytest.mark.parametrize(
    ("eval_set", "expected"),
    [(None, [(True, None, 0), (False, None, None)]), ((X, Y), [(False, None, None)])],
)
def test_a_plain_fit_has_no_candidate(eval_set, expected):
    assert fits_seen(eval_set, n_estimators=9, early_stopping_rounds=3)[1] == expected
