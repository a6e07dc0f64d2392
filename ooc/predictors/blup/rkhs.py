"""Reproducing-kernel regression: the mixed model with Gaussian kernels of the genomic distances between samples."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
from scipy.special import softmax

from ooc.engine.events import track_stage
from ooc.errors import InputError
from ooc.genotypes.view import Genotypes
from ooc.options.declare import ListParser, NumberParser, declare_option, option_group
from ooc.options.heritability import EXACT, MATRIX_FREE, EstimationOptions
from ooc.predictors.blup.problems import build_blup_problems
from ooc.predictors.costs import MinimumMemory, PredictorCost, TrainingSize
from ooc.predictors.protocol import Fit, FitBatch, Predictor, TuningStep
from ooc.predictors.score_components import KernelFit
from ooc.predictors.variant_weights import VariantWeights
from ooc.run_record import get_logger
from ooc.stats.mixed_model.covariance import EXACT_BYTES_PER_PAIR, CovarianceModel, limit_blas_threads
from ooc.stats.mixed_model.equations import ComponentProblem
from ooc.stats.mixed_model.gaussian_kernel import GaussianKernel, build_gaussian_kernels, estimate_kernel_bytes
from ooc.stats.mixed_model.reml import RemlEstimate, fit_mixed_models, is_exact
from ooc.stats.mixed_model.solver import PROBLEM_BYTES_PER_SAMPLE, MixedModelProblem, estimate_work_bytes
from ooc.stats.mixed_model.variance_components import ComponentFit, solve_mixed_models

logger = get_logger(__name__)

MAX_SAMPLES = 20_000  # with the trait: time and memory are quadratic in them
_MAX_EXACT_SAMPLES = 400
# For REML's traces. Inner fits only set a scale or stacking weights, which their error barely affects.
_PROBE_COUNT = 7
_INNER_PROBE_COUNT = 2
# Kernels are weighted by this power of their likelihood. Under 1, it allows for none of them being the true model.
_LIKELIHOOD_POWER = 1 / 3
_NEGLIGIBLE_WEIGHT = 1e-3  # subtracted from all weights, so that a kernel without support costs no products
_BYTES_PER_SAMPLE = 2 * PROBLEM_BYTES_PER_SAMPLE  # of a fit


def _check_sample_count(sample_count: int) -> None:
    if sample_count > MAX_SAMPLES:
        raise InputError(
            f"rkhs takes at most {MAX_SAMPLES:,} samples with the trait, not {sample_count:,}: it stores a kernel "
            "value for every pair. Use gblup or mixture, or select samples with --keep."
        )


def _average_variances(estimates: Sequence[RemlEstimate]) -> np.ndarray:
    """Return the variances of each kernel and the residual in the weighted average of the one-kernel `estimates`."""
    weights = softmax([-_LIKELIHOOD_POWER * estimate.deviance / 2 for estimate in estimates])
    weights = np.maximum(weights - _NEGLIGIBLE_WEIGHT, 0)
    weights /= weights.sum()
    residual_variance = weights @ [estimate.residual_variance for estimate in estimates]
    # A constant response has no variance, and any positive value gives it a score of 0.
    return np.r_[weights * [estimate.genetic_variance for estimate in estimates], residual_variance or 1.0]


@option_group
class Rkhs(EstimationOptions, Predictor):
    """y = X b + g + e, where cov(g) is a sum of kernels exp(-h d2 / mean d2) of the squared distances d2 in Z.

    REML fits each kernel alone, and the fitted covariances are averaged with weights from their likelihoods.
    """

    description: ClassVar[str] = "Regression on Gaussian kernels of the genomic distance, which includes epistasis"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=1, product_count=30, step_count=1)
    is_iterative: ClassVar[bool] = True
    is_private: ClassVar[bool] = True
    stack_priority: ClassVar[float] = 5
    is_adaptive: ClassVar[bool] = True

    bandwidths: Sequence[float] = declare_option(
        (0.25, 1.0, 2.5), "values of h in the kernel exp(-h d2 / mean d2)", ListParser(NumberParser(0.01, 100))
    )

    @property
    def is_calibrated(self) -> bool:
        return True

    def check_inputs(self, genotypes: Genotypes) -> None:
        if not self.bandwidths:
            raise InputError("rkhs.bandwidths needs at least one value.")

    def estimate_memory(self, size: TrainingSize) -> MinimumMemory:
        _check_sample_count(size.observed_count)
        work_bytes = estimate_work_bytes(size.observed_count, 0, self.probes or _PROBE_COUNT)
        work_bytes += estimate_kernel_bytes(size.observed_count, len(self.bandwidths))
        if self.method == EXACT:
            work_bytes += EXACT_BYTES_PER_PAIR * size.observed_count**2
        return MinimumMemory(work_bytes, size.fit_count * _BYTES_PER_SAMPLE * size.observed_count)

    def _count_probes(self, fit: Fit) -> int:
        if is_exact(self.method, len(fit.trait.values), _MAX_EXACT_SAMPLES):
            return 0
        return self.probes or (_INNER_PROBE_COUNT if fit.is_inner else _PROBE_COUNT)

    def _fit_models(self, batch: FitBatch, kernels: Sequence[GaussianKernel]) -> list[ComponentFit]:
        """Estimate the variances of each fit in `batch`, and solve its model."""
        problems = [
            MixedModelProblem(problem.name, problem.response, problem.covariates, problem.observed_mask)
            for problem in build_blup_problems(batch.fits, "rkhs")
        ]
        probe_counts = [self._count_probes(fit) for fit in batch.fits]
        reserved_bytes = sum(kernel.matrix_bytes for kernel in kernels[1:])
        results = [
            fit_mixed_models(kernel, problems, probe_counts, batch.seed, "RKHS", None, reserved_bytes)
            for kernel in kernels
        ]
        variances = [
            _average_variances([estimate for estimate, _ in fit_results]) for fit_results in zip(*results, strict=True)
        ]
        model = CovarianceModel({f"kernel {index}": kernel for index, kernel in enumerate(kernels)})
        equations = [ComponentProblem(problem.name, problem.response, problem.covariates) for problem in problems]
        return solve_mixed_models(model, equations, variances, MATRIX_FREE)

    def _log_variances(self, solutions: dict[Fit, ComponentFit], kernels: Sequence[GaussianKernel]) -> None:
        diagonals = np.array([*(kernel.matrix[0, 0] for kernel in kernels), 1])
        for trait in dict.fromkeys(fit.trait for fit in solutions):
            variances = diagonals * [solution.variances for fit, solution in solutions.items() if fit.trait is trait]
            fractions = (variances / variances.sum(axis=1, keepdims=True)).mean(axis=0)
            terms = [f"{fraction:.3f} at h = {h:g}" for h, fraction in zip(self.bandwidths, fractions, strict=False)]
            logger.info(f"rkhs of {trait.name}: the kernels' fractions of variance are {', '.join(terms)}")

    def _build_step(self, batch: FitBatch, kernels: Sequence[GaussianKernel]) -> TuningStep:
        genotypes = batch.genotypes
        solutions = dict(zip(batch.fits, self._fit_models(batch, kernels), strict=True))
        self._log_variances(solutions, kernels)
        values = np.zeros((genotypes.n_samples, len(solutions)))
        for index, kernel in enumerate(kernels):
            values += kernel.multiply(
                np.column_stack([solution.compute_effect_weights(index) for solution in solutions.values()])
            )
        scores = {
            fit: fit.summarize_score(column, genotypes.n_variants if column.any() else 0)
            for fit, column in zip(solutions, values.T, strict=True)
        }

        def build_weights(fit: Fit) -> VariantWeights:
            *variances, residual_variance = solutions[fit].variances.tolist()
            component = KernelFit(
                genotypes,
                fit.train_mask,
                fit.covariates,
                solutions[fit].coefficients,
                tuple(kernel.decay_rate for kernel in kernels),
                tuple(variances),
                residual_variance,
                mean_score=float(values[fit.train_mask, list(solutions).index(fit)].mean()),
            )
            return VariantWeights(np.zeros(genotypes.n_variants)).attach_components(component)

        return TuningStep({"bandwidth": "reml"}, scores, build_weights)

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        sample_count = batch.genotypes.n_samples
        _check_sample_count(sample_count)
        with track_stage("Gaussian kernels"):
            kernels = build_gaussian_kernels(batch.genotypes, self.bandwidths)
        for sub_batch in batch.split_by_memory(_BYTES_PER_SAMPLE * sample_count):
            with track_stage("RKHS"), limit_blas_threads(sample_count):
                step = self._build_step(sub_batch, kernels)
            yield step
