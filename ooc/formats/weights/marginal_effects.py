"""Tell the marginal effects of a GWAS from the joint weights of a score."""

import numpy as np

from ooc.formats.weights.reading import ExternalWeights

_MIN_ROWS = 100
_MAX_COMPARED_ROWS = 20_000
# Bands of log10 p that few true effects reach: |z| from 0.05 to 0.4, and from 0.7 to 1.4.
_WEAK_BAND = (np.log10(0.69), np.log10(0.96))
_MODERATE_BAND = (np.log10(0.16), np.log10(0.48))
_MIN_BAND_FRACTION = 0.08  # of the rows; null variants put about 0.3 in each band
_MAX_STANDARD_ERROR_RATIO = 1.5


def has_marginal_effects(file: ExternalWeights) -> bool:
    """Return whether `file` is a GWAS: its variants are not selected by significance, and each weight is z x SE.

    A list of significant variants fails the first condition. Joint weights beside a GWAS's p-values, and posterior
    means beside their standard deviations, fail one of the two.
    """
    if file.has_joint_effects or len(file.values) < _MIN_ROWS or file.values.shape[1] > 1:
        return False
    rows = slice(None, None, max(1, len(file.values) // _MAX_COMPARED_ROWS))
    log10_p = file.variants["log10_p"].to_numpy()[rows]
    stated_z = np.abs(file.variants["z"].to_numpy()[rows])
    if np.isnan(log10_p).all() and np.isnan(stated_z).all():
        return False
    from scipy import special  # not needed for plain weights

    log10_p = np.where(np.isnan(log10_p), np.log10(special.erfc(stated_z / np.sqrt(2)).clip(min=1e-300)), log10_p)
    implied_errors = []
    for low, high in (_WEAK_BAND, _MODERATE_BAND):
        is_in_band = (log10_p > low) & (log10_p < high)
        if is_in_band.mean() < _MIN_BAND_FRACTION:
            return False
        z = -special.ndtri(10 ** log10_p[is_in_band] / 2)
        implied_errors.append(np.median(np.abs(file.values[rows, 0][is_in_band]) / z))
    return bool(max(implied_errors) < _MAX_STANDARD_ERROR_RATIO * min(implied_errors))
