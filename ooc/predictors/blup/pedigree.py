"""BLUP from close relatives alone, as a pedigree would give it: small ancestry-adjusted relationships are set to 0."""

import logging
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import eigsh

from ooc.engine.base import track_resumable_stage
from ooc.engine.events import track_stage
from ooc.errors import InputError
from ooc.genotypes.view import Genotypes
from ooc.options.declare import NumberParser, declare_option, option_group
from ooc.phenotypes.design import compute_minimal_extrapolation_map
from ooc.predictors.blup.problems import build_blup_problems
from ooc.predictors.costs import MinimumMemory, PredictorCost, TrainingSize
from ooc.predictors.protocol import Fit, FitBatch, FitScore, Predictor, TuningStep
from ooc.run_record import get_logger
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from ooc.stats.mixed_model.reml import fit_mixed_models
from ooc.stats.mixed_model.reml_likelihood import MAX_H2
from ooc.stats.mixed_model.solver import PROBLEM_BYTES_PER_SAMPLE
from ooc.stats.regression import solve_normal_equations
from ooc.stats.relatedness.adjusted_relationships import AdjustedRelationships
from ooc.stats.relatedness.grm import SamplePairs

logger = get_logger(__name__)

_BYTES_PER_PAIR = 80  # while the matrix is assembled
_MAX_DENSE_SAMPLES = 200  # samples in a family whose eigenvalues are computed by a dense solver
_LARGE_FAMILY_PAIRS = 500_000
_MAX_EXCESS_SHIFT_FRACTION = 0.05  # by which a large family's diagonal shift may exceed the minimum
_MIN_RELATIONSHIP = 0.05  # the default threshold, unless unrelated pairs reach it by chance
_PROBE_COUNT = 7  # for REML's traces. They add a seventh to the variance of h2


def build_thresholded_grm(relatedness: AdjustedRelationships, threshold: float) -> sparse.csr_array:
    """Return the sparse float32 (samples, samples) relationship matrix without the pairs under `threshold`."""
    chunks = []
    pair_count = 0
    max_pair_count = relatedness.genotypes.get_memory_budget().work_bytes // _BYTES_PER_PAIR
    for pairs in relatedness.iterate_pairs(threshold):
        chunks.append(pairs)
        pair_count += len(pairs.value)
        if pair_count > max_pair_count:
            raise InputError(
                f"pedigree: over {max_pair_count:,} pairs have a relationship of {threshold:g} or more. "
                "Raise --memory or --set pedigree.threshold."
            )
    diagonal = sparse.diags_array(relatedness.diagonal.astype(np.float32))
    return SamplePairs.concatenate(chunks).to_sparse_matrix(relatedness.genotypes.n_samples) + diagonal


def _bound_min_eigenvalue(matrix: sparse.csr_array) -> float:
    """Return a lower bound on the minimum eigenvalue of the symmetric `matrix`."""
    if matrix.shape[0] <= _MAX_DENSE_SAMPLES:
        return float(np.linalg.eigvalsh(matrix.toarray().astype(float))[0])
    # ARPACK's tolerance is relative, which an eigenvalue of 0, as from a duplicate, would never meet.
    shifted = matrix.astype(float) - 10 * sparse.eye_array(matrix.shape[0])
    vector = np.random.default_rng(0).normal(size=matrix.shape[0])
    # In a large family the lowest eigenvalues are clustered, so each further digit takes many iterations.
    tolerances = (1e-2, 1e-3, 1e-4, 1e-5) if matrix.nnz > 2 * _LARGE_FAMILY_PAIRS else (1e-5,)
    for tolerance in tolerances:
        (eigenvalue,), vector = eigsh(shifted, 1, which="SA", v0=vector.ravel(), tol=tolerance)
        error = tolerance * abs(eigenvalue)
        if error <= _MAX_EXCESS_SHIFT_FRACTION * abs(eigenvalue + 10):
            break
    return float(eigenvalue + 10 - error)


def compute_diagonal_shifts(matrix: sparse.csr_array) -> np.ndarray:
    """Return for each sample the minimum increase of its family's diagonal that makes `matrix` positive semi-definite.

    Families are the connected components, so an indefinite one does not affect the others.
    """
    family_indices = connected_components(matrix, directed=False)[1]
    order = np.argsort(family_indices, kind="stable")
    offsets = np.r_[0, np.bincount(family_indices).cumsum()]
    block_diagonal = matrix[order][:, order]
    shifts = np.zeros(len(offsets) - 1)
    fails_gershgorin_test = matrix.sum(axis=1) > 2 * matrix.diagonal()
    for family in np.unique(family_indices[fails_gershgorin_test]):
        family_slice = slice(offsets[family], offsets[family + 1])
        shifts[family] = max(0.0, -_bound_min_eigenvalue(block_diagonal[family_slice, family_slice]))
    return shifts[family_indices]


class _SparseOperator(RelationshipOperator):
    """A relationship operator backed by an explicit sparse matrix."""

    def __init__(self, genotypes: Genotypes, matrix: sparse.csr_array) -> None:
        super().__init__(genotypes)
        self._sparse_matrix = matrix

    @property
    def matrix_bytes(self) -> int:
        return self._sparse_matrix.data.nbytes + self._sparse_matrix.indices.nbytes

    def multiply(self, columns: np.ndarray, allowed: np.ndarray | None = None) -> np.ndarray:
        return self._sparse_matrix @ columns

    def compute_mean_diagonals(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        diagonal = self._sparse_matrix.diagonal()
        return np.array([diagonal[mask].mean(dtype=float) for mask in masks])


def _restrict_to_relatives(score: FitScore, fit: Fit, has_relative: np.ndarray) -> FitScore:
    """Residualise `score` on the fit's covariates, and set it to 0 for the test samples outside `has_relative`.

    BLUP would move such a sample from the least-squares fixed effects to the GLS ones. The change is tiny, but it
    cancels some of the baseline's noise, and r is scale-invariant: it reached 0.18 with no relatives at all.
    """
    design = fit.trait.design.matrix
    columns = list(fit.covariate_indices)
    train_design = design[fit.candidate_mask]
    gram = train_design.T @ train_design[:, columns]
    observed_covariates = design[fit.trait.is_observed][:, columns]
    coefficients = solve_normal_equations(gram[columns], score.moments[columns])
    coefficients = (
        compute_minimal_extrapolation_map(gram[columns], observed_covariates.T @ observed_covariates) @ coefficients
    )
    held_out = score.held_out - design[fit.test_indices][:, columns] @ coefficients
    return FitScore(held_out * has_relative, score.moments - gram @ coefficients, score.variant_count)


@option_group
class Pedigree(Predictor):
    """The mixed model of `gblup` on the thresholded matrix, with REML in every training set."""

    description: ClassVar[str] = "Best linear unbiased prediction from close relatives only"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=1, product_count=30, step_count=1)
    is_iterative: ClassVar[bool] = True
    is_portable: ClassVar[bool] = False  # no weights per variant give its predictions

    threshold: float | None = declare_option(
        None,
        f"relationships under this are set to 0; by default {_MIN_RELATIONSHIP}, or more if chance reaches that",
        NumberParser(0, 2),
    )
    h2: float | None = declare_option(
        None, "heritability; by default, each training set's REML estimate", NumberParser(0, MAX_H2)
    )

    @property
    def is_calibrated(self) -> bool:
        return True

    def estimate_memory(self, size: TrainingSize) -> MinimumMemory:
        return MinimumMemory(batch_bytes=size.fit_count * PROBLEM_BYTES_PER_SAMPLE * size.sample_count)

    def _build_operator(self, genotypes: Genotypes) -> RelationshipOperator:
        relatedness = AdjustedRelationships.from_genotypes(genotypes)
        threshold = relatedness.resolve_threshold(self.threshold, _MIN_RELATIONSHIP)
        with track_resumable_stage("Close relationships"):
            matrix = build_thresholded_grm(relatedness, threshold)
        shifts = compute_diagonal_shifts(matrix)
        pair_count = sparse.tril(matrix, -1).nnz
        logger.log(
            logging.INFO if pair_count else logging.WARNING,
            f"pedigree: {pair_count:,} pairs have a relationship of {threshold:g} or more",
        )
        if shifts.max() > 1e-3:
            logger.info(
                f"pedigree: the thresholded matrix is indefinite, so the diagonal of {np.count_nonzero(shifts):,} "
                f"samples is raised, by up to {shifts.max():.3g}"
            )
        if shifts.max() > 1:
            logger.warning(
                f"pedigree: a sample has {2 * pair_count / len(shifts):,.0f} relatives on average, and they form no "
                "pedigree. Unrelated pairs may exceed the threshold by chance: raise --set pedigree.threshold."
            )
        return _SparseOperator(genotypes, matrix + sparse.diags_array(shifts.astype(np.float32)))

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        relationships = self._build_operator(batch.genotypes)
        threshold_label = "chance" if self.threshold is None else self.threshold
        stage_name = f"Pedigree BLUP above {threshold_label}"  # the only checkpoint key of the matrix
        for sub_batch in batch.split_by_memory(PROBLEM_BYTES_PER_SAMPLE * batch.genotypes.n_samples):
            problems = build_blup_problems(sub_batch.fits, "pedigree")
            with track_stage(stage_name):
                probe_counts = [_PROBE_COUNT if self.h2 is None else 0] * len(problems)
                results = fit_mixed_models(relationships, problems, probe_counts, batch.seed, stage_name, self.h2)
            scores = {}
            for fit, problem, (_, output) in zip(sub_batch.fits, problems, results, strict=True):
                has_relative = relationships.multiply(fit.train_mask.astype(np.float32))[fit.test_indices] > 0
                scores[fit] = _restrict_to_relatives(
                    problem.extract_score(output, batch.genotypes.n_variants), fit, has_relative
                )
            yield TuningStep({"h2": "reml" if self.h2 is None else self.h2}, scores, None)
