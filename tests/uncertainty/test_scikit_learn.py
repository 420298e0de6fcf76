"""The default `BoostDistribution`, which stops early and corrects its scale, is an estimator."""

from sklearn.utils.estimator_checks import parametrize_with_checks

import slopewood as sw

REASON = "weights are scaled to average 1, so penalties and holdouts differ from repeated rows"
EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{kind}_data": REASON for kind in ("dense", "sparse")
}


@parametrize_with_checks(
    [sw.BoostDistribution()], expected_failed_checks=lambda _: EXPECTED_FAILURES
)
def test_estimator_checks(estimator, check):
    check(estimator)
