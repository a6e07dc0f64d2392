"""Test whether a GWAS included the samples of a cohort, from its z-scores and the cohort's genotypes alone.

A sample i of a GWAS of N samples adds Z_ij y_i / sqrt(N) to the z-score of every variant j. So any score made from the
z-scores contains y_i, on every chromosome, and scores from unlinked segments of the genome correlate across the
samples that the GWAS included. Across other samples they are independent, whatever the trait's architecture.

Each segment gets two scores. The signal score predicts the GWAS's trait. The noise score weights the directions of
small LD eigenvalues, where z-scores are mostly sampling noise. Assortative mating and the sampling of cases correlate
the true effects of segments, and therefore barely affect the noise scores. Population structure is regressed out. The
statistic is the sum, over pairs of unlinked segments, of the covariance of one's noise score with the other's signal.
"""

import operator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ooc.formats import chromosomes
from ooc.genotypes.view import Genotypes
from ooc.stats.pca.krylov import compute_components

_MIN_SAMPLES = 50
# The test uses a random subset of a larger cohort. Its power grows with the variants too, so more need fewer samples.
_SUBSET_SIZE_RANGE = (2000, 6000)
_SUBSET_GENOTYPES = 10**9
_MIN_VARIANTS = 200
_SEGMENT_COUNT = 40  # at most, in addition to one per chromosome
_MIN_SEGMENT_VARIANTS = 50
_MIN_SEGMENT_GAP = 1_000_000  # base pairs between the segments of a pair, if there is only one chromosome
_MIN_PAIRS = 20
_BLOCK_VARIANTS = 128  # whose LD matrix is decomposed
_BLOCKS_PER_READ = 8
_PC_COUNT = 10
_MAX_PC_VARIANTS = 10_000
_NOISE_RIDGE = 0.1  # added to LD eigenvalues: smaller ones differ between the cohort and the GWAS
_SIGNAL_RIDGE = 2.0
_MIN_Z = 4.0  # one-sided p = 3e-5
_MIN_SUSPECTED_Z = 2.33  # one-sided p = 0.01
_MIN_FRACTION = 0.1  # a smaller estimate can come from residual structure or from the sampling of cases


class OverlapEstimate(NamedTuple):
    """The estimated fraction of a cohort's samples that a GWAS included. Both fields are NaN if it is not testable."""

    fraction: float = np.nan
    standard_error: float = np.nan

    @property
    def z(self) -> float:
        return self.fraction / self.standard_error

    @property
    def is_detected(self) -> bool:
        return bool(self.z > _MIN_Z and self.fraction > _MIN_FRACTION)

    @property
    def is_suspected(self) -> bool:
        return bool(self.z > _MIN_SUSPECTED_Z and self.fraction > _MIN_FRACTION)


def _assign_segments(variants: pd.DataFrame) -> list[np.ndarray]:
    """Split each chromosome into segments of near-equal size. Return each segment's variant indices in map order."""
    segment_size = max(_MIN_SEGMENT_VARIANTS, len(variants) / _SEGMENT_COUNT)
    positions = variants["pos"].to_numpy()
    return [
        segment
        for indices in variants.groupby("chrom", sort=False, observed=True).indices.values()
        for segment in np.array_split(
            indices[np.argsort(positions[indices], kind="stable")], max(1, round(len(indices) / segment_size))
        )
    ]


def _find_unlinked_pairs(variants: pd.DataFrame, segments: list[np.ndarray]) -> np.ndarray:
    """Return the (segments, segments) mask of the pairs on different chromosomes or, with only one, far apart."""
    first_variants = variants.iloc[[segment[0] for segment in segments]]
    codes = pd.factorize(first_variants["chrom"])[0]
    if codes.any():
        return codes[:, None] != codes
    ends = variants["pos"].to_numpy()[[segment[-1] for segment in segments]]
    is_distant = np.triu(first_variants["pos"].to_numpy() - ends[:, None] > _MIN_SEGMENT_GAP, 2)
    return is_distant | is_distant.T


def _compute_structure_basis(genotypes: Genotypes, seed: int) -> np.ndarray:
    """Return an orthonormal float32 basis (samples, columns) of the intercept and the leading PCs."""
    stride = -(-genotypes.n_variants // _MAX_PC_VARIANTS)
    thinned = genotypes.select(variants=slice(None, None, stride))
    pcs = compute_components(thinned, min(_PC_COUNT, genotypes.n_samples // 10), seed, "PCs for the overlap test")
    return np.linalg.qr(np.column_stack([np.ones(genotypes.n_samples), pcs.scores]))[0].astype(np.float32)


def _score_block(rows: np.ndarray, z: np.ndarray, sample_size: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the noise and signal scores (2, samples) of one block, and their slopes (2,) on an included sample's y.

    `rows` (variants, samples) has mean 0 and variance 1, and `z` is (2, variants). A score's weights are V diag(w) V'z,
    where the block's LD matrix is V diag(eigenvalues) V'. It has the slope sum(w eigenvalues) / sqrt(`sample_size`)
    from sampling noise, and a slope proportional to sum(w eigenvalues^2) from polygenic effects.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(rows @ rows.T / rows.shape[1])
    eigenvalues = eigenvalues.clip(min=0)
    rotated_z = z @ eigenvectors
    signal_weights = 1 / (eigenvalues + _SIGNAL_RIDGE)
    noise_weights = signal_weights / (eigenvalues + _NOISE_RIDGE)
    # Cancel the polygenic slope, as far as the LD allows without losing over half of the slope from noise.
    noise_weights -= signal_weights * min(
        (noise_weights @ eigenvalues**2) / (signal_weights @ eigenvalues**2),
        (noise_weights @ eigenvalues) / (signal_weights @ eigenvalues) / 2,
    )
    # Downweight a block whose score varies more than noise alone would make it: it has large effects, or errors.
    variance_ratio = (noise_weights * rotated_z[0]) ** 2 @ eigenvalues / (noise_weights**2 @ eigenvalues**2)
    noise_weights /= max(1, variance_ratio)
    weights = (np.array([noise_weights, signal_weights]) * rotated_z) @ eigenvectors.T
    slopes = np.array([noise_weights @ eigenvalues, signal_weights @ rotated_z[1] ** 2]) / np.sqrt(sample_size)
    return weights.astype(np.float32) @ rows, slopes


def _score_segment(
    genotypes: Genotypes, segment: np.ndarray, z: np.ndarray, sample_sizes: np.ndarray, basis: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Sum `_score_block` over the variant indices `segment`, after regressing the genotypes on `basis`."""
    scores = np.zeros((2, genotypes.n_samples))
    slopes = np.zeros(2)
    read_size = _BLOCK_VARIANTS * _BLOCKS_PER_READ
    for indices in np.split(segment, range(read_size, len(segment), read_size)):
        file_indices, file_order = np.unique(indices, return_inverse=True)
        stripes = genotypes.select(variants=file_indices).map_stripes(operator.methodcaller("decode"))
        rows = np.concatenate(stripes, dtype=np.float32)[file_order]
        rows -= (rows @ basis) @ basis.T
        deviations = np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
        rows /= deviations.clip(min=1e-3)[:, None]
        varying = np.flatnonzero(deviations > 1e-3)
        for start in range(0, len(varying), _BLOCK_VARIANTS):
            block = varying[start : start + _BLOCK_VARIANTS]
            block_scores, block_slopes = _score_block(
                rows[block], z[:, indices[block]], sample_sizes[indices[block]].mean()
            )
            scores += block_scores
            slopes += block_slopes
    return scores, slopes


def _estimate_fraction(scores: np.ndarray, slopes: np.ndarray, is_unlinked: np.ndarray) -> OverlapEstimate:
    """Estimate the fraction from `scores` (segments, 2, samples) and `slopes` (segments, 2) of the unlinked pairs.

    The variance is the larger of two estimates: from the samples, and from the pairs, which allows for relatives.
    """
    noise_scores, signal_scores = scores.transpose(1, 0, 2)
    sample_count = scores.shape[2]
    expected = np.outer(slopes[:, 0], slopes[:, 1]) * is_unlinked  # the covariances at a fraction of 1
    if expected.sum() <= 0:
        return OverlapEstimate()
    covariances = noise_scores @ signal_scores.T / sample_count * is_unlinked
    fraction = covariances.sum() / expected.sum()
    residuals = covariances - fraction * expected
    sample_terms = (noise_scores * (is_unlinked @ signal_scores)).sum(axis=0)
    variance = max(sample_terms.var() / sample_count, ((residuals + residuals.T) ** 2).sum() / 2)
    return OverlapEstimate(float(fraction), float(np.sqrt(variance) / expected.sum()))


def estimate_overlap(genotypes: Genotypes, z: np.ndarray, sample_sizes: np.ndarray, seed: int) -> OverlapEstimate:
    """Estimate the fraction of the samples of standardized `genotypes` that a GWAS included.

    `z` (variants,) has the GWAS's z-scores for ALT, NaN where it lacks a variant; `sample_sizes` has their n.
    """
    is_used = ~np.isnan(z) & np.asarray(chromosomes.is_mapped(genotypes.variants))
    if genotypes.n_samples < _MIN_SAMPLES or is_used.sum() < _MIN_VARIANTS:
        return OverlapEstimate()
    subset_size = np.clip(_SUBSET_GENOTYPES // is_used.sum(), *_SUBSET_SIZE_RANGE)
    sample_indices = np.sort(np.random.default_rng(seed).permutation(genotypes.n_samples)[:subset_size])
    genotypes = genotypes.select(sample_indices, is_used)
    segments = _assign_segments(genotypes.variants)
    is_unlinked = _find_unlinked_pairs(genotypes.variants, segments)
    if is_unlinked.sum() < _MIN_PAIRS:
        return OverlapEstimate()
    basis = _compute_structure_basis(genotypes, seed)
    # The PCs have error, so a stratified GWAS's scores would correlate through the ancestry that the PCs miss.
    # The noise scores' z is adjusted in each segment: one regression for all would make the segments dependent.
    loadings = genotypes.correlate(basis)[:, 1:]
    z = np.tile(z[is_used], (2, 1))
    for segment in segments:
        z[0, segment] -= loadings[segment] @ np.linalg.lstsq(loadings[segment], z[0, segment])[0]
    sample_sizes = sample_sizes[is_used]
    results = [_score_segment(genotypes, segment, z, sample_sizes, basis) for segment in segments]
    scores, slopes = map(np.array, zip(*results, strict=True))
    return _estimate_fraction(scores, slopes, is_unlinked)
