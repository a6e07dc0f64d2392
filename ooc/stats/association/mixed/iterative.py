"""Leave each group out of one whole-genome fit, without refitting.

Let w be the fit's weights, e = y - Zw its residual, and V_c = I + g K_c the covariance without group c, where
g = vg / ve. For GBLUP, exactly,

    V_c^-1 y = e + V_c^-1 Z_c w_c

The second term is small, so a few Lanczos steps solve it well enough. Any other posterior mean w is the GBLUP of a
normal prior with some non-zero means, so the same identity applies. Its g is that of the variance which those means
leave: see `calibration`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import as_float32
from ooc.stats.association.mixed.calibration import BASIS_SIZE, Calibration, calibrate_scores
from ooc.stats.association.mixed.groups import LocoGroups
from ooc.stats.association.mixed.null_model import LocoFit
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from ooc.stats.mixed_model.solver import LanczosSolver, MixedModelProblem, SolverColumn, SolverTask, solve_column

_TOLERANCE = 0.04  # of a solution's residual, relative to |e|. Its square bounds the mean error of a chi-square
_MIN_RATIO = 1e-6  # the solver returns the solution times g
_COLUMN_BYTES_PER_SAMPLE = 160  # the Lanczos vectors of about 15 steps, the buffers of a pass, and the results


@dataclass(frozen=True, eq=False)
class LocoProblem(MixedModelProblem):
    """A response with its whole-genome fit. The output is the solution itself."""

    weights: np.ndarray  # (variants,)

    @property
    def output_size(self) -> int:
        return len(self.response)

    def compute_output(self, vector: np.ndarray, product: np.ndarray) -> np.ndarray:
        return vector


def _combine_by_group(genotypes: Genotypes, groups: LocoGroups, weights: np.ndarray) -> list[np.ndarray]:
    """Return Z_c W_c as float32 (samples, k) for each group c, for W = `weights` (variants, k), in one pass."""
    products = []
    for group in range(groups.group_count - 1):
        mask = groups.model_labels == group
        products.append(as_float32(genotypes.select(variants=mask).combine(weights[mask])))
    return [*products, np.zeros_like(products[0])]


def _solve_group(
    column: SolverColumn, residual: np.ndarray, calibration: Calibration, group: int, fraction: float
) -> SolverTask[LocoFit]:
    """Return the fit without `group`, which has `fraction` of the variants. `column` starts from its Z_c w_c."""
    ratio = max(calibration.ratio * (1 - fraction), _MIN_RATIO)
    tolerance = _TOLERANCE * float(np.linalg.norm(residual)) / (column.lanczos.start_norm or 1)
    solution = yield from solve_column(column, ratio, tolerance)
    values = (residual + solution.output / ratio)[column.problem.observed_mask]
    precisions = calibration.precisions[group]
    variance = values @ values / column.problem.subspace.degrees_of_freedom / precisions[1]
    return LocoFit(as_float32(values), float(variance), precisions)


def leave_groups_out(
    genotypes: Genotypes, groups: LocoGroups, problems: Sequence[LocoProblem], seed: int
) -> list[dict[int, LocoFit]]:
    """Return, for each of `problems` on standardized `genotypes`, its fit without each tested group."""
    group_scores = _combine_by_group(genotypes, groups, np.column_stack([problem.weights for problem in problems]))
    residuals = -sum(group_scores, np.zeros((genotypes.n_samples, len(problems))))
    for index, problem in enumerate(problems):
        residuals[:, index] = problem.subspace.project(problem.response + residuals[:, index])
    calibrations = calibrate_scores(genotypes, groups, problems, residuals, seed)
    fractions = groups.model_fractions
    masks = {group: groups.model_labels != group for group in groups.tested_groups}

    def start_task(solver: LanczosSolver, index: int, group: int) -> SolverTask[LocoFit]:
        problem = problems[index]
        process = solver.start_process((index, group), problem.subspace, lambda: group_scores[group][:, index])
        column = SolverColumn(process, problem, variant_mask=masks[group])
        return _solve_group(column, residuals[:, index], calibrations[index], group, fractions[group])

    keys = [(index, group) for index in range(len(problems)) for group in masks]
    column_bytes = _COLUMN_BYTES_PER_SAMPLE * genotypes.n_samples + 2 * genotypes.n_variants
    all_fits: list[dict[int, LocoFit]] = [{} for _ in problems]
    operator = RelationshipOperator(genotypes)
    for batch in genotypes.get_memory_budget().split_into_batches(len(keys), column_bytes, operator.column_width):
        solver = LanczosSolver(operator, BASIS_SIZE, "mixed-model GWAS", groups.model_labels, problems, keys[batch])
        fits = solver.run_tasks([start_task(solver, *key) for key in keys[batch]])
        for (index, group), fit in zip(keys[batch], fits, strict=True):
            all_fits[index][group] = fit
    return all_fits
