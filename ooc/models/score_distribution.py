"""The distribution of a score in new samples, given their PCs."""

from typing import Annotated

import msgspec
import numpy as np


class ScoreDistribution(msgspec.Struct, frozen=True):
    """The variance of a score around its regression on the PCs, which `Model.pc_effects` gives.

    log variance = log_variance + clip(log_variance_slopes . PCs, *log_variance_bounds). The bounds span the training
    cohort, so that the variance is not extrapolated.
    """

    log_variance: float
    log_variance_slopes: tuple[float, ...]
    log_variance_bounds: tuple[float, float]
    covariance_fraction: Annotated[float, msgspec.Meta(ge=0, le=1)]  # of the variance: from correlated variants

    def compute_variance(
        self, pcs: np.ndarray, observed_fraction: np.ndarray, neighbor_fraction: np.ndarray
    ) -> np.ndarray:
        """Return the (samples,) variance of the score over each sample's observed variants.

        `pcs` is (samples, PCs). `observed_fraction` is the observed part of the sum of weight^2 x 2p(1 - p).
        `neighbor_fraction` is the probability that the neighbor of an observed variant is observed too: a covariance
        term needs both.
        """
        log_ratio = np.clip(pcs @ np.array(self.log_variance_slopes), *self.log_variance_bounds)
        retained_fraction = observed_fraction * (1 - self.covariance_fraction * (1 - neighbor_fraction))
        return np.exp(self.log_variance + log_ratio) * retained_fraction
