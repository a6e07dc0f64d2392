"""Complete eigendecompositions of the matrix A of `design.py`, for a cohort with few samples or few variants."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from ooc.genotypes.view import Genotypes
from ooc.stats.quantization import QuantizedMatrix
from ooc.stats.regression import orthonormalize_columns
from ooc.stats.relatedness.grm import compute_grm_matrix
from ooc.stats.reliability.design import TrainingDesign, decompose_symmetric

_COLUMNS_PER_PASS = 256


class Spectrum(NamedTuple):
    """Orthonormal eigenvectors in the space of the variants, by descending eigenvalue."""

    basis: QuantizedMatrix  # (variants, rank)
    eigenvalues: np.ndarray  # (rank,)


def _build_basis(genotypes: Genotypes, coefficients: np.ndarray) -> QuantizedMatrix:
    """Return Z' `coefficients`, for `coefficients` (samples, rank), without holding it as floats."""
    starts = range(0, max(coefficients.shape[1], 1), _COLUMNS_PER_PASS)
    return QuantizedMatrix.concatenate_columns(
        [
            QuantizedMatrix.from_values(genotypes.correlate(coefficients[:, start : start + _COLUMNS_PER_PASS]))
            for start in starts
        ]
    )


def decompose_design(design: TrainingDesign) -> Spectrum:
    """Return the eigendecomposition of B'B, through the smaller of B'B and B B'."""
    genotypes = design.genotypes
    variant_count = genotypes.n_variants
    if genotypes.n_samples <= variant_count:
        gram = design.whiten(design.whiten(compute_grm_matrix(genotypes)).T) * variant_count
        eigenvalues, eigenvectors = decompose_symmetric(gram)
        coefficients = design.whiten_transposed(eigenvectors) / np.sqrt(eigenvalues)
        return Spectrum(_build_basis(genotypes, coefficients), eigenvalues)
    gram = np.empty((variant_count, variant_count), np.float32)
    bytes_per_column = 48 * genotypes.n_samples
    for columns in genotypes.get_memory_budget().split_into_batches(variant_count, bytes_per_column):
        unit_vectors = np.eye(variant_count, columns.stop - columns.start, -columns.start)
        gram[:, columns] = design.multiply_transposed(design.multiply(unit_vectors))
    eigenvalues, eigenvectors = decompose_symmetric(gram)
    return Spectrum(QuantizedMatrix.from_values(eigenvectors), eigenvalues)


class ProjectionRoot:
    """T with T'T = P = V^-1 - V^-1 X (X' V^-1 X)^+ X' V^-1, for V = `covariance`, which is overwritten."""

    def __init__(self, covariance: np.ndarray, covariates: np.ndarray) -> None:
        self._cholesky = cholesky(covariance.T, lower=True, overwrite_a=True, check_finite=False)
        self._covariate_basis = orthonormalize_columns(self._solve_cholesky(covariates))

    def _solve_cholesky(self, columns: np.ndarray) -> np.ndarray:
        return solve_triangular(self._cholesky, columns, lower=True, check_finite=False)

    def multiply(self, columns: np.ndarray) -> np.ndarray:
        """Return T `columns`, for `columns` (records, k)."""
        whitened = self._solve_cholesky(columns)
        return whitened - self._covariate_basis @ (self._covariate_basis.T @ whitened)


def decompose_multitrait(
    genotypes: Genotypes,
    train_masks: np.ndarray,
    covariates: np.ndarray,
    covariances: tuple[np.ndarray, np.ndarray],
    trait_index: int,
) -> Spectrum:
    """Return the eigendecomposition of A for one trait of a multi-trait GBLUP. Its eigenvalues are the gains.

    `train_masks` is (samples, traits), and `covariances` holds the genetic and the residual (traits, traits) matrix.
    """
    genetic, residual = covariances
    sample_indices, trait_indices = np.nonzero(train_masks)
    relationships = compute_grm_matrix(genotypes).astype(float)
    trait_pairs = np.ix_(trait_indices, trait_indices)
    covariance = relationships[np.ix_(sample_indices, sample_indices)]
    covariance *= genetic[trait_pairs]
    first, second = np.nonzero(sample_indices[:, None] == sample_indices)
    covariance[first, second] += residual[trait_indices[first], trait_indices[second]]
    record_covariates = np.hstack(
        [covariates[sample_indices] * (trait_indices == index)[:, None] for index in range(len(genetic))]
    )
    # A sample's genetic value has the covariances `loadings` Z z / m with the records.
    loadings = np.zeros((len(sample_indices), genotypes.n_samples))
    loadings[np.arange(len(sample_indices)), sample_indices] = genetic[trait_index, trait_indices]
    whitened = ProjectionRoot(covariance, record_covariates).multiply(loadings)
    precisions, directions = decompose_symmetric(whitened.T @ whitened / genetic[trait_index, trait_index])
    root = directions * np.sqrt(precisions)
    gains, eigenvectors = decompose_symmetric(root.T @ relationships @ root)
    coefficients = root @ eigenvectors / np.sqrt(gains * genotypes.n_variants)
    return Spectrum(_build_basis(genotypes, coefficients), gains)
