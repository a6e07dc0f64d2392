"""Conversion from the observed 0/1 scale to the liability scale, corrected for case ascertainment.

K is the prevalence, P the fraction of cases in the sample, t the threshold that a standard normal exceeds with
probability K, and z the density at t. Heritability follows Lee et al. 2011, and R2 Lee et al. 2012.
"""

import math

from scipy.special import ndtri


def _compute_threshold_and_density(prevalence: float) -> tuple[float, float]:
    threshold = -float(ndtri(prevalence))
    return threshold, math.exp(-(threshold**2) / 2) / math.sqrt(2 * math.pi)


def compute_liability_factor(prevalence: float, case_fraction: float) -> float:
    """Return C = K^2 (1 - K)^2 / (z^2 P (1 - P)), the multiplier of an observed-scale h2 and its standard error."""
    _, density = _compute_threshold_and_density(prevalence)
    return (prevalence * (1 - prevalence) / density) ** 2 / (case_fraction * (1 - case_fraction))


def compute_liability_r2(r2: float, prevalence: float, case_fraction: float) -> float:
    """Return C R2 / (1 + C theta R2), where theta = d (d - t) and d = (z / K) (P - K) / (1 - K).

    A negative out-of-sample R2 stays negative, and is only multiplied by C. The result is at most 1.
    """
    threshold, density = _compute_threshold_and_density(prevalence)
    shift = density / prevalence * (case_fraction - prevalence) / (1 - prevalence)
    scaled = compute_liability_factor(prevalence, case_fraction) * r2
    if scaled <= 0:
        return scaled
    return scaled / max(1 + scaled * shift * (shift - threshold), scaled)
