"""The saddlepoint tail and Firth's estimate against closed forms."""

import numpy as np
import pytest
from scipy import special, stats

from ooc.stats.association.mixed.null_model import CaseModel
from ooc.stats.association.mixed.saddlepoint import compute_correction_factors

SAMPLE_COUNT = 20_000


def correct_score(case_fraction, carrier_count, carrier_case_count, z=None):
    """Return the corrected two-sided p and log odds ratio of a variant, for its score statistic or for `z`."""
    status = (np.arange(SAMPLE_COUNT) < case_fraction * SAMPLE_COUNT).astype(float)
    variant = np.zeros(SAMPLE_COUNT)
    variant[:carrier_case_count] = 1
    variant[SAMPLE_COUNT - carrier_count + carrier_case_count :] = 1
    variant -= variant.mean()
    case_model = CaseModel.from_status(status, np.ones((SAMPLE_COUNT, 1)))
    deviation = np.sqrt(variant**2 @ case_model.weights)
    z = z or variant @ case_model.residuals / deviation
    z_factors, effect_factors = compute_correction_factors(variant[None], np.array([z]), case_model)
    return 2 * special.ndtr(-abs(z) * z_factors[0]), z / deviation * effect_factors[0]


@pytest.mark.parametrize(("carrier_count", "case_count"), [(1, 1), (5, 2), (30, 4), (200, 12)])
def test_compute_correction_factors_gives_the_exact_tail_at_one_percent_cases(carrier_count, case_count):
    p, log_odds_ratio = correct_score(0.01, carrier_count, case_count)
    # A continuous approximation to a discrete tail estimates the mid-p value.
    mid_p = stats.hypergeom.sf([case_count - 1, case_count], SAMPLE_COUNT, 200, carrier_count).mean()
    assert mid_p / 4 < p < 4 * mid_p  # the normal approximation is wrong by a factor of over a million
    expected = special.logit((case_count + 0.5) / (carrier_count + 1)) - special.logit(0.01)
    assert log_odds_ratio == pytest.approx(expected, rel=0.05)


def test_compute_correction_factors_bounds_a_score_that_the_carriers_cannot_attain():
    p, log_odds_ratio = correct_score(0.25, 1, 1, z=2.1)
    assert p > 0.03
    assert 0 < log_odds_ratio < 5
