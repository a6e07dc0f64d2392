"""Approximate the matrix A of `design.py` by its leading eigenvectors V, and one gain for all other directions.

    z'A z = sum of gain x (V'z)^2 + tail gain x (z'z - |V'z|^2)

A training sample's own record also informs the part of its genotypes outside V, so it gets a separate value. Both
corrections are fitted to the exact reliabilities of a few calibration samples, half of which are withheld from B and
stand for new samples.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ooc.stats.quantization import QuantizedMatrix
from ooc.stats.regression import orthonormalize_columns
from ooc.stats.reliability.design import TrainingDesign, compute_squared_norms, decompose_symmetric

_CALIBRATION_COUNT = 8  # withheld samples, and as many others: together one panel of a product
_MIN_SAMPLES_PER_WITHHELD = 20
# A row of V for a rarer variant would describe the few samples that carry it.
_MIN_MINOR_ALLELE_COUNT = 20
_TOLERANCE = 5e-4  # of a step's change in a calibration sample's reliability
_MAX_STEP_COUNT = 40
_TAIL_GAIN_GRID = np.linspace(-1, 0.999, 2000)
_RANDOM_STREAM = 0x7E11AB


class Approximation(NamedTuple):
    """The parameters of the approximation for one penalty and rank."""

    gains: np.ndarray  # (rank,)
    tail_gain: float
    training_reliabilities: np.ndarray  # (samples,)
    new_error: float  # the mean of (z'z - z'A z) / variants in new samples


def _add_own_record(variances: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return the error `variances` that remain after a record with the residual variance `penalties`."""
    return variances * penalties / (variances + penalties)


class LowRankSpectrum:
    """At most `rank` leading eigenvectors of B'B, from a randomized subspace iteration of five passes."""

    def __init__(self, design: TrainingDesign, rank: int) -> None:
        genotypes = design.genotypes
        sample_count = genotypes.n_samples
        rng = np.random.default_rng(_RANDOM_STREAM)
        withheld_count = min(_CALIBRATION_COUNT, -(-sample_count // _MIN_SAMPLES_PER_WITHHELD))
        self._calibration_indices = rng.choice(sample_count, 2 * withheld_count, replace=False)
        self._withheld_indices, self._retained_indices = np.split(self._calibration_indices, 2)
        self._record_weights = design.record_weights
        record_weights = design.record_weights.copy()
        record_weights[self._withheld_indices] = 0
        self._design = design = replace(design, record_weights=record_weights)

        basis = design.multiply_gram(rng.standard_normal((sample_count, rank), np.float32))
        basis = design.multiply_transposed(orthonormalize_columns(basis)).astype(np.float32)
        basis[np.minimum(genotypes.center, 2 - genotypes.center) * sample_count < _MIN_MINOR_ALLELE_COUNT] = 0
        squares, axes = decompose_symmetric(basis.T @ basis)
        orthonormalizer = axes / np.sqrt(squares, dtype=np.float32)
        projections = genotypes.combine(basis).astype(np.float32) @ orthonormalizer
        whitened = design.whiten(projections)
        self._eigenvalues, rotation = decompose_symmetric(whitened.T @ whitened)
        self.basis = QuantizedMatrix.from_values(basis @ (orthonormalizer @ rotation))
        self._projections = projections @ rotation
        self._squared_norms = compute_squared_norms(genotypes)

    def _solve_calibration_samples(self, penalty: float) -> np.ndarray:
        """Return z'A z of the calibration samples, by conjugate gradients preconditioned with the leading spectrum."""
        design = self._design
        left_vectors = design.whiten(self._projections) / np.sqrt(self._eigenvalues)
        tail_norms = self._squared_norms - np.einsum("sk,sk->s", self._projections, self._projections)
        tail_eigenvalue = min(np.mean(tail_norms.clip(min=0) * design.record_weights), *self._eigenvalues[-1:], np.inf)
        reductions = 1 - (tail_eigenvalue + penalty) / (self._eigenvalues + penalty)

        indicators = np.zeros((design.genotypes.n_samples, len(self._calibration_indices)))
        indicators[self._calibration_indices, np.arange(indicators.shape[1])] = 1
        residual = design.whiten(design.genotypes.compute_gram_product(indicators))
        direction = np.zeros_like(residual)
        squares = np.full(residual.shape[1], np.inf)
        explained = np.zeros(residual.shape[1])
        for _ in range(_MAX_STEP_COUNT):
            preconditioned = residual - left_vectors @ (reductions[:, None] * (left_vectors.T @ residual))
            next_squares = np.einsum("sk,sk->k", residual, preconditioned).clip(min=np.finfo(float).tiny)
            direction = preconditioned + direction * (next_squares / squares)
            squares = next_squares
            product = design.multiply_gram(direction) + penalty * direction
            curvatures = np.einsum("sk,sk->k", direction, product)
            lengths = np.divide(squares, curvatures, out=np.zeros(len(squares)), where=curvatures > 0)
            residual -= lengths * product
            explained += lengths * squares
            if (lengths * squares <= _TOLERANCE * self._squared_norms[self._calibration_indices]).all():
                break
        return explained

    def approximate(self, penalty: float, ranks: tuple[int, ...]) -> list[Approximation]:
        """Return the approximation at `penalty` from the first k eigenvectors, for each k in `ranks`."""
        withheld_explained, retained_explained = np.split(self._solve_calibration_samples(penalty), 2)
        withheld = self._withheld_indices
        retained = self._retained_indices
        norms = self._squared_norms
        record_penalties = penalty / self._record_weights
        new_reliability = withheld_explained.sum() / (norms[withheld].sum() or np.inf)
        new_error = float((1 - new_reliability) * norms.mean() / self._design.genotypes.n_variants)
        approximations = []
        for rank in ranks:
            gains = self._eigenvalues[:rank] / (self._eigenvalues[:rank] + penalty)
            squares = np.square(self._projections[:, :rank])
            leading = squares @ gains
            tail = (norms - squares.sum(axis=1)).clip(min=0)
            tail_gain = (withheld_explained - leading[withheld]).sum() / (tail[withheld].sum() or np.inf)

            # A training sample's tail is explained by other samples' records, at a fitted gain, and by its own.
            errors = _add_own_record(np.outer(1 - _TAIL_GAIN_GRID, tail[retained]), record_penalties[retained])
            misfits = (leading[retained] + tail[retained] - errors - retained_explained).sum(axis=1)
            training_gain = _TAIL_GAIN_GRID[np.abs(misfits).argmin()]
            explained = leading + tail - _add_own_record((1 - training_gain) * tail, record_penalties)
            explained[withheld] = norms[withheld] - _add_own_record(
                (norms[withheld] - withheld_explained).clip(min=0), record_penalties[withheld]
            )
            reliabilities = np.divide(explained, norms, out=np.zeros(len(norms)), where=norms > 0)
            approximations.append(
                Approximation(gains, float(np.clip(tail_gain, 0, 1)), reliabilities.clip(0, 1), new_error)
            )
        return approximations
