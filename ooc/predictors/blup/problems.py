"""Convert fits to mixed-model problems, and solutions to scores and weights, for `gblup`, `ridge` and `pedigree`."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ooc.genotypes.view import Genotypes
from ooc.predictors.costs import TrainingSize
from ooc.predictors.protocol import Fit, FitScore
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from ooc.stats.mixed_model.reml import TOLERANCE
from ooc.stats.mixed_model.solver import LanczosSolver, MixedModelProblem, plan_batches, solve_column


@dataclass(frozen=True, eq=False)
class BlupProblem(MixedModelProblem):
    """A problem whose output holds all that validation needs of the score K x, so scoring takes no further pass.

    The output for a solution x has four sections: K x at `test_indices`; design' K x over `candidate_mask`;
    covariates' K x over the training rows; and x itself if `keeps_solution`.
    """

    test_indices: np.ndarray
    candidate_mask: np.ndarray
    design: np.ndarray
    keeps_solution: bool  # x itself, which the weights need

    @property
    def _section_sizes(self) -> list[int]:
        return [
            len(self.test_indices),
            self.design.shape[1],
            self.covariates.shape[1],
            len(self.observed_mask) if self.keeps_solution else 0,
        ]

    @property
    def output_size(self) -> int:
        return sum(self._section_sizes)

    def compute_output(self, vector: np.ndarray, product: np.ndarray) -> np.ndarray:
        design_moments = np.dot(product * self.candidate_mask, self.design)
        covariate_moments = np.dot(product * self.subspace.sample_mask, self.covariates)
        return np.concatenate(
            [product[self.test_indices], design_moments, covariate_moments, vector[: self._section_sizes[-1]]]
        )

    def _split_sections(self, output: np.ndarray) -> list[np.ndarray]:
        return np.split(output, np.cumsum(self._section_sizes)[:-1])

    def extract_score(self, output: np.ndarray, variant_count: int) -> FitScore:
        held_out, moments, _, _ = self._split_sections(output)
        return FitScore(held_out.copy(), moments.copy(), variant_count)

    def compute_residual_moments(self, output: np.ndarray) -> np.ndarray:
        """Return X'(y - K x) over the training rows. Least squares on y - K x gives the GLS fixed effects."""
        return np.nan_to_num(self.response) @ self.covariates - self._split_sections(output)[2]

    def get_solution(self, output: np.ndarray) -> np.ndarray:
        """Return x (samples,) from `output`. It is empty unless `keeps_solution`."""
        return self._split_sections(output)[3]

    def compute_weights(
        self, genotypes: Genotypes, output: np.ndarray, variance_ratio: float, allowed_mask: np.ndarray | None = None
    ) -> np.ndarray:
        """Return Z'x / m, in one pass. A problem that has not kept x is solved again at `variance_ratio`."""
        if not self.keeps_solution:
            relationships = RelationshipOperator(genotypes)
            problem = replace(self, keeps_solution=True)
            solver = LanczosSolver(
                relationships, plan_batches(relationships, [problem], [0])[1], "Weights", problem, allowed_mask
            )
            (solution,) = solver.run_tasks(
                [solve_column(solver.start_response_column(0, problem, allowed_mask), variance_ratio, TOLERANCE)]
            )
            return problem.compute_weights(genotypes, solution.output, variance_ratio, allowed_mask)
        weights = genotypes.correlate(self.get_solution(output)[:, None])[:, 0]
        return weights / len(weights) if allowed_mask is None else weights * allowed_mask / allowed_mask.sum()


def format_fit_name(model_name: str, fit: Fit) -> str:
    """Return `model_name` with the held-out folds of `fit`, for messages."""
    fold_labels = " and ".join(fit.folds.labels[fold] for fold in fit.held_out_folds)
    return f"{model_name} without fold {fold_labels}" if fold_labels else model_name


def build_blup_problems(
    fits: Sequence[Fit], model_name: str, fixed_columns: np.ndarray | None = None, keep_solutions: Collection[Fit] = ()
) -> list[BlupProblem]:
    """Build a problem for each of the `fits`. `fixed_columns` (samples, columns) are appended to the covariates.

    The solution x is kept for fits without held-out folds, and for those in `keep_solutions`.
    """
    covariates_by_key: dict[Hashable, np.ndarray] = {}
    problems = []
    for fit in fits:
        design = fit.trait.design
        if (design, fit.covariate_indices) not in covariates_by_key:
            covariates_by_key[design, fit.covariate_indices] = (
                fit.covariates if fixed_columns is None else np.hstack([fit.covariates, fixed_columns])
            )
        name = format_fit_name(f"{model_name} of {fit.trait.name}", fit)
        base_fields = name, fit.response, covariates_by_key[design, fit.covariate_indices], fit.trait.is_observed
        keeps_solution = not fit.held_out_folds or fit in keep_solutions
        problems.append(BlupProblem(*base_fields, fit.test_indices, fit.candidate_mask, design.matrix, keeps_solution))
    return problems


def estimate_output_size(size: TrainingSize) -> int:
    """Return the largest `BlupProblem.output_size` of fits of this `size`."""
    row_count = size.sample_count if size.needs_weights else 2 * size.max_fold_size
    return row_count + 2 * size.design_column_count


class BlupSolution(NamedTuple):
    """A solved problem. Variant indices and masks refer to the genotypes of its relationship matrix."""

    problem: BlupProblem
    output: np.ndarray
    variance_ratio: float  # vg / ve
    variant_count: int  # m in K = Z Z' / m
    # Indices of the variants in K that are constant in training. If there are any, `problem` keeps its solution.
    constant_variants: np.ndarray
    allowed_mask: np.ndarray | None = None  # mask of the variants in K; None for all

    def compute_weights(self, genotypes: Genotypes) -> np.ndarray:
        """Return the weights per unit of Z, with 0 for `constant_variants`."""
        weights = self.problem.compute_weights(genotypes, self.output, self.variance_ratio, self.allowed_mask)
        weights[self.constant_variants] = 0
        return weights


def compute_scores(genotypes: Genotypes, solutions: Mapping[Fit, BlupSolution]) -> dict[Fit, FitScore]:
    """Return each fit's score K x, less the contribution of its constant variants, which alone are read again."""
    scores = {
        fit: solution.problem.extract_score(solution.output, solution.variant_count if solution.variance_ratio else 0)
        for fit, solution in solutions.items()
    }
    affected_fits = [
        fit for fit, solution in solutions.items() if solution.variance_ratio and len(solution.constant_variants)
    ]
    bytes_per_fit = 32 * (genotypes.n_samples + genotypes.n_variants)
    for batch_slice in genotypes.get_memory_budget().split_into_batches(
        len(affected_fits), bytes_per_fit, genotypes.get_column_width()
    ):
        batch_solutions = {fit: solutions[fit] for fit in affected_fits[batch_slice]}
        variant_indices = np.unique(
            np.concatenate([solution.constant_variants for solution in batch_solutions.values()])
        )
        subset = genotypes.select(variants=variant_indices)
        vectors = [solution.problem.get_solution(solution.output) for solution in batch_solutions.values()]
        weights = subset.correlate(np.column_stack(vectors))
        for column, solution in zip(weights.T, batch_solutions.values(), strict=True):
            column *= np.isin(variant_indices, solution.constant_variants) / solution.variant_count
        for (fit, solution), values in zip(batch_solutions.items(), subset.combine(weights).T, strict=True):
            scores[fit] = scores[fit].add_score(fit.summarize_score(-values, -len(solution.constant_variants)))
    return scores
