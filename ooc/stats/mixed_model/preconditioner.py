"""An approximation M of V that is cheap to invert: each row's covariance between traits, and the large groups."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from ooc.stats.mixed_model.covariance import CovarianceModel, GroupOperator
from ooc.stats.mixed_model.equations import ComponentProblem

_MIN_GROUP_SIZE = 5  # mean rows per level; smaller groups barely affect the condition number
_MAX_COUPLED_LEVELS = 2000  # of all factors but the one with the most levels: their block of the factorization is dense
_MAX_EXACT_COUPLED_LEVELS = 500  # up to which a model of grouping factors alone includes the small groups too, so M = V


def _select_group_effects(model: CovarianceModel) -> dict[int, sparse.csr_array]:
    """Return the incidence matrices of the grouping factors that M includes, by component, in order of elimination."""
    incidences = {
        index: operator.incidence
        for index, operator in enumerate(model.operators)
        if isinstance(operator, GroupOperator)
    }
    coupled_level_count = sum(sorted(incidence.shape[1] for incidence in incidences.values())[:-1])
    if len(incidences) < len(model.effects) or coupled_level_count > _MAX_EXACT_COUPLED_LEVELS:
        incidences = {
            index: incidence
            for index, incidence in incidences.items()
            if incidence.shape[1] * _MIN_GROUP_SIZE <= model.row_count
        }
    selected: list[int] = []
    for index in sorted(incidences, key=lambda index: incidences[index].shape[1]):
        if sum(incidences[other].shape[1] for other in selected) <= _MAX_COUPLED_LEVELS:
            selected.append(index)
    return {index: incidences[index] for index in reversed(selected)}


class Preconditioner:
    """M for `problem` at `covariances`. `mean_diagonals` (components,) replace the operators that it leaves out."""

    def __init__(
        self, model: CovarianceModel, problem: ComponentProblem, covariances: np.ndarray, mean_diagonals: np.ndarray
    ) -> None:
        mask = problem.training_mask
        trait_count = mask.shape[1]
        groups = _select_group_effects(model) if trait_count == 1 else {}
        blocks = model.residual_diagonal[:, None, None] * covariances[-1]
        for index in set(range(len(model.effects))) - groups.keys():
            blocks += mean_diagonals[index] * covariances[index]
        blocks = problem.select_observed_blocks(blocks)
        self._inverse_blocks = mask[:, :, None] * (1 / blocks if trait_count == 1 else np.linalg.inv(blocks))
        self._group_factor = None
        if groups:  # M = D + Z Z', inverted by Woodbury's identity
            scaled = [incidence * np.sqrt(covariances[index, 0, 0]) for index, incidence in groups.items()]
            incidence = sparse.hstack(scaled, format="csr", dtype=float)
            self._weighted_incidence = sparse.diags_array(self._inverse_blocks[:, 0, 0]) @ incidence
            capacitance = incidence.T @ self._weighted_incidence + sparse.eye_array(incidence.shape[1])
            self._group_factor = splu(capacitance.tocsc(), permc_spec="NATURAL", diag_pivot_thresh=0)

    def solve(self, columns: np.ndarray) -> np.ndarray:
        """Return M^-1 `columns`, for `columns` (rows, traits, k)."""
        if columns.shape[1] > 1:
            return self._inverse_blocks @ columns
        solution = self._inverse_blocks * columns
        if self._group_factor is not None:
            level_values = self._group_factor.solve(self._weighted_incidence.T @ columns[:, 0])
            solution[:, 0] -= self._weighted_incidence @ level_values
        return solution
