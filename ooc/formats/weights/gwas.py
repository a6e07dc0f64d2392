"""GWAS summary statistics: any layout of weights that has test statistics, and z-scores without effects."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri_exp

from ooc.errors import InputError
from ooc.formats.weights.reading import ExternalWeights, read_weights
from ooc.options.sumstats import GwasSource
from ooc.run_record import get_logger

logger = get_logger(__name__)

_MAX_COMPARED_ROWS = 10_000
_MIN_COMPARED_ROWS = 20
_MAX_Z_RATIO_ERROR = 0.2  # of |beta / SE| over the z-score of the p-value, at the median
_MIN_CENSORED_Z = 2.8  # p is 0 after rounding to two decimals
_MAX_CENSORED_Z = 37.5  # p underflows float64
_MAX_ROUNDED_DECIMALS = 5
_MAX_IGNORED_ROUNDING = 0.01  # the error of an effect or its standard error, relative to the median standard error


def _convert_p_to_z(log10_p: np.ndarray) -> np.ndarray:
    """Return |z| of a two-sided test, NaN where `log10_p` is NaN or positive."""
    return -ndtri_exp(np.where(log10_p <= 0, log10_p, np.nan) * np.log(10) - np.log(2))


def _contradicts_p_values(z: np.ndarray, log10_p: np.ndarray) -> bool:
    """Return whether `z` is on another scale than the p-values, as when SE is not that of the effect column."""
    rows = np.flatnonzero(np.isfinite(z) & (log10_p < -1))
    rows = rows[:: max(1, len(rows) // _MAX_COMPARED_ROWS)]
    if len(rows) < _MIN_COMPARED_ROWS:
        return False
    return bool(abs(np.median(np.abs(z[rows]) / _convert_p_to_z(log10_p[rows])) - 1) > _MAX_Z_RATIO_ERROR)


def _find_rounding_error(values: np.ndarray) -> float:
    """Return half a unit of the last decimal to which all `values` are rounded, or 0 if they have many decimals."""
    values = values[:: max(1, len(values) // _MAX_COMPARED_ROWS)]
    for decimal_count in range(1, _MAX_ROUNDED_DECIMALS + 1):
        if not (np.abs(values - values.round(decimal_count)) > 1e-12).any():
            return 0.5 * 10.0**-decimal_count
    return 0.0


def _divide_by_standard_errors(file: ExternalWeights) -> np.ndarray:
    """Return beta / SE. If either is coarsely rounded, the p-value locates z within the rounding error."""
    effects = file.values[:, 0]
    standard_errors, log10_p = (file.variants[name].to_numpy() for name in ("se", "log10_p"))
    standard_errors = np.where(standard_errors > 0, standard_errors, np.nan)
    z = effects / standard_errors
    if np.isnan(z).all():
        return z
    effect_rounding = _find_rounding_error(np.exp(effects) if file.has_ratios else effects)
    error_rounding = _find_rounding_error(standard_errors)
    if max(effect_rounding, error_rounding) <= _MAX_IGNORED_ROUNDING * np.nanmedian(standard_errors):
        return z
    effect_margins = effect_rounding * (np.exp(-effects) if file.has_ratios else 1)
    magnitudes = _convert_p_to_z(log10_p).clip(
        (np.abs(effects) - effect_margins) / (standard_errors + error_rounding),
        (np.abs(effects) + effect_margins) / np.maximum(standard_errors - error_rounding, standard_errors / 2),
    )
    return np.where(np.isnan(magnitudes), z, np.sign(effects) * magnitudes)


def _compute_z_scores(file: ExternalWeights) -> np.ndarray:
    """Return each row's signed z-score: from its column, else beta / SE, else the p-value. NaN if none is given."""
    values = file.values[:, 0]
    if file.has_z_weights:
        if len(values) >= _MIN_COMPARED_ROWS and values.min() >= 0:
            raise InputError(f"{file.name}: no z-score is negative, so the file does not give the effects' signs.")
        return values
    z, log10_p = (file.variants[name].to_numpy() for name in ("z", "log10_p"))
    z = np.where(values == 0, z, np.abs(z) * np.sign(values))
    z = np.where(np.isnan(z), _divide_by_standard_errors(file), z)
    if _contradicts_p_values(z, log10_p):
        logger.warning(f"{file.name}: effects and standard errors contradict the p-values, which are used instead")
        z[:] = np.nan
    is_absent = np.isnan(z)
    z[is_absent] = np.sign(values[is_absent]) * _convert_p_to_z(log10_p[is_absent])
    return z


def read_gwas(source: GwasSource) -> ExternalWeights:
    """Read `source.table`, and keep the rows that have a test statistic.

    In the result, variants["z"] is finite and signed for the effect allele. variants["n"] is the effective sample size
    of a case-control GWAS that gives its counts, else the sample size, else NaN. `source.sample_size` overrides it.
    variants["is_z_censored"] marks the rows whose only statistic is p = 0. Their |z| is a lower bound.
    """
    file = read_weights(
        source.table,
        scale=source.layout.weight_scale,  # type: ignore[arg-type]
        columns=source.layout.weight_columns,
        effect_allele_column=source.layout.effect_allele_column,
        is_gwas=True,
    )
    if file.values.shape[1] > 1:
        raise InputError(
            f"{file.name} has {file.values.shape[1]} columns of effects, but --sumstats reads one GWAS per file. "
            "Name one with --weight-columns or, if they are the weights of scores, pass the file to --weights."
        )
    if file.has_joint_effects:
        raise InputError(
            f"{file.name} holds joint effects, as GCTB and COJO write them, not the marginal effects of a GWAS. "
            "Pass it to --weights, or give --sumstats the GWAS from which it was computed."
        )
    z = _compute_z_scores(file)
    is_censored = np.isnan(z) & file.variants["is_p_zero"].to_numpy()
    if is_censored.any():
        bound = min(np.abs(z[np.isfinite(z)]).max(initial=_MIN_CENSORED_Z), _MAX_CENSORED_Z)
        z[is_censored] = bound * np.sign(file.values[is_censored, 0])
    is_used = np.isfinite(z)
    if not is_used.any():
        raise InputError(
            f"{file.name} has no standard errors, z-scores or p-values, so it is not a GWAS. "
            "Pass the weights of a score to --weights."
        )
    effective_sizes = file.variants["effective_n"].to_numpy()
    sample_sizes = effective_sizes if (effective_sizes > 0).any() else file.variants["n"].to_numpy()
    sample_sizes = np.where(np.isfinite(sample_sizes) & (sample_sizes > 0), sample_sizes, np.nan)
    if source.sample_size is not None:
        is_known = ~np.isnan(sample_sizes)
        relative_sizes = sample_sizes / sample_sizes[is_known].max() if is_known.any() else 1.0
        sample_sizes = source.sample_size * np.where(is_known, relative_sizes, 1)
        effective_sizes = sample_sizes
    variants = file.variants.assign(z=z, n=sample_sizes, effective_n=effective_sizes, is_z_censored=is_censored)
    if is_used.all():
        return replace(file, variants=variants)
    logger.info(f"{file.name}: {(~is_used).sum():,} rows without a test statistic are left out")
    return replace(file, variants=variants[is_used].reset_index(drop=True), values=file.values[is_used])
