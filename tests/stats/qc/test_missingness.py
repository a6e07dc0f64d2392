"""The default limit on a variant's missing rate."""

import numpy as np

from ooc.stats.qc.missingness import choose_variant_limit


def test_choose_variant_limit_relaxes_only_where_the_standard_limit_is_a_typical_rate():
    sequenced_rates = np.linspace(0.02, 0.15, 1000)
    merged_array_rates = np.r_[np.full(600, 0.01), np.full(400, 0.12)]
    assert choose_variant_limit(sequenced_rates) == 0.5
    assert choose_variant_limit(merged_array_rates) == 0.1
