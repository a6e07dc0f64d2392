"""The part of a score that is a kernel regression on the training samples."""

from typing import NamedTuple

import msgspec
import numpy as np

from ooc.genotypes.variants.matching import VariantMatch
from ooc.genotypes.view import Genotypes
from ooc.models.variant_scaling import VariantScaling, read_dense
from ooc.run_record import get_logger
from ooc.stats.reliability.design import compute_squared_norms
from ooc.stats.reliability.exact import ProjectionRoot

logger = get_logger(__name__)

_CODES_PER_COPY = 120  # exact for ploidies up to 6, and for 8, 10 and 12
_MISSING_CODE = 255
_CHUNK_CELL_COUNT = 2**22
_BYTES_PER_PAIR = 40  # of a new and a training sample
_FACTORIZATION_BYTES_PER_PAIR = 40


def encode_copies(genotypes: Genotypes) -> np.ndarray:
    """Return the copies of ALT in `genotypes` as the uint8 (variants, samples) codes of `KernelTerm.copies`."""
    codes = genotypes.with_scaling(np.zeros(genotypes.n_variants), np.full(genotypes.n_variants, _CODES_PER_COPY))
    batches = genotypes.get_memory_budget().split_into_batches(genotypes.n_variants, 16 * genotypes.n_samples)
    return np.concatenate(
        [np.rint(read_dense(codes.select(variants=batch), _MISSING_CODE)).astype(np.uint8) for batch in batches]
    )


class KernelPrediction(NamedTuple):
    """Each array is (samples,). Variances are on the scale of the predictor's own score."""

    scores: np.ndarray
    reliabilities: np.ndarray
    genetic_variances: np.ndarray


class _TrainingCovariance(NamedTuple):
    root: ProjectionRoot
    kernel_means: np.ndarray  # (training samples,): each one's mean k with the training samples


class KernelTerm(msgspec.Struct, frozen=True, eq=False):
    """The score `factor` x (sum_i k(z, z_i) `coefficients`[i] - `mean_score`), over the training samples i.

    k(z, z') = sum_b `variances`[b] exp(-`bandwidths`[b] mean (z - z')^2) + `linear_variance` mean z z'. The means are
    over the matched variants, and z is 0 for a missing call, as in training.
    """

    scaling: VariantScaling
    copies: np.ndarray  # uint8 (variants, training samples): copies x 120, or 255 for a missing call
    coefficients: np.ndarray  # (training samples,)
    covariates: np.ndarray  # (training samples, columns)
    residual_variances: np.ndarray  # (training samples,)
    bandwidths: tuple[float, ...]
    variances: tuple[float, ...]
    linear_variance: float
    mean_score: float
    factor: float  # after rescaling and stacking
    link_scale: float  # the factor that the predictor has alone
    is_leading: bool  # it has the largest weight in the stack, so it gives the reliabilities

    def __post_init__(self) -> None:
        sample_count = len(self.coefficients)
        if (
            self.copies.shape != (len(self.scaling), sample_count)
            or not self.coefficients.shape == self.residual_variances.shape == self.covariates.shape[:-1]
            or len(self.bandwidths) != len(self.variances)
        ):
            raise ValueError("the arrays of a kernel differ in length")

    def _decode_training(self, indices: np.ndarray, samples: slice = slice(None)) -> np.ndarray:
        """Return the training `samples`' Z' as float32, at the variants `indices`."""
        codes = self.copies[indices, samples]
        values = codes * np.float32(1 / _CODES_PER_COPY) - self.scaling.center[indices, None]
        values *= self.scaling.scale[indices, None] * (codes != _MISSING_CODE)
        return values

    def _split_variants(self, indices: np.ndarray) -> list[np.ndarray]:
        return np.array_split(indices, 1 + len(indices) * len(self.coefficients) // _CHUNK_CELL_COUNT)

    def _evaluate(self, products: np.ndarray, row_squares: np.ndarray, column_squares: np.ndarray) -> np.ndarray:
        """Return k from the means of z z' (rows, columns), and of z^2 for the rows and for the columns."""
        distances = (row_squares[:, None] + column_squares - 2 * products).clip(min=0)
        kernel = self.linear_variance * products
        for bandwidth, variance in zip(self.bandwidths, self.variances, strict=True):
            kernel += variance * np.exp(-bandwidth * distances)
        return kernel

    def _factorize_training(self, indices: np.ndarray, work_bytes: int) -> _TrainingCovariance | None:
        """Factorize the training samples' covariance, from the variants `indices`; None if it exceeds `work_bytes`."""
        if _FACTORIZATION_BYTES_PER_PAIR * len(self.coefficients) ** 2 > work_bytes:
            logger.warning(
                f"Reliabilities are NA: a kernel of {len(self.coefficients):,} training samples needs a higher --memory"
            )
            return None
        products = np.zeros((len(self.coefficients),) * 2)
        for chunk in self._split_variants(indices):
            values = self._decode_training(chunk)
            products += values.T @ values
        products /= len(indices)
        covariance = self._evaluate(products, products.diagonal(), products.diagonal())
        kernel_means = covariance.mean(axis=0)
        covariance[np.diag_indices_from(covariance)] += self.residual_variances
        return _TrainingCovariance(ProjectionRoot(covariance, self.covariates), kernel_means)

    def predict(self, genotypes: Genotypes, match: VariantMatch, *, with_reliabilities: bool) -> KernelPrediction:
        """Score the samples of `genotypes`, given the `match` of the model's variants to `genotypes`.

        Reliabilities are of the deviation from the training samples' mean, since the intercept absorbs that mean.
        """
        view, indices = self.scaling.align_genotypes(genotypes, match)
        scores = np.zeros(view.n_samples)
        reliabilities, variances = np.full((2, view.n_samples), np.nan)
        if not len(indices):
            return KernelPrediction(scores, reliabilities, variances)
        squares = compute_squared_norms(view) / len(indices)
        chunks = map(self._decode_training, self._split_variants(indices))
        training_squares = np.sum([np.square(chunk).sum(axis=0, dtype=float) for chunk in chunks], 0) / len(indices)
        budget = view.get_memory_budget()
        training = self._factorize_training(indices, budget.work_bytes) if with_reliabilities else None
        training_count = len(self.coefficients)
        column_batches = budget.split_into_batches(training_count, 32 * len(indices), view.get_column_width())
        for samples in budget.split_into_batches(view.n_samples, _BYTES_PER_PAIR * training_count):
            batch = view.select(samples)
            products = np.hstack([batch.combine(self._decode_training(indices, part)) for part in column_batches])
            kernel = self._evaluate(products / len(indices), squares[samples], training_squares)
            scores[samples] = self.factor * (kernel @ self.coefficients - self.mean_score)
            if training:
                diagonal = sum(self.variances) + self.linear_variance * squares[samples]
                variances[samples] = (diagonal - 2 * kernel.mean(axis=1) + training.kernel_means.mean()).clip(min=0)
                explained = np.square(training.root.multiply((kernel - training.kernel_means).T)).sum(axis=0)
                reliabilities[samples] = explained / np.where(variances[samples] > 0, variances[samples], np.inf)
        return KernelPrediction(scores, reliabilities.clip(0, 1), variances)
