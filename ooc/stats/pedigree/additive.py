"""The numerator relationship matrix A of a pedigree and its inverse, as products in linear time."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ooc.formats.samples.pedigree_file import reorder_parents
from ooc.kernels import pedigree as kernels
from ooc.stats.mixed_model.covariance import CovarianceOperator

_TOLERANCE = 1e-6  # of a conjugate-gradient residual, relative to the first
_MAX_STEPS = 500


def compute_inbreeding(parents: np.ndarray) -> np.ndarray:
    """Return each animal's inbreeding coefficient. `parents` is int32 (animals, 2), with parents before offspring."""
    # Each animal is grouped under its parent with more offspring, which minimizes the number of groups.
    offspring_counts = np.bincount(parents.ravel() + 1, minlength=len(parents) + 1)[parents + 1]
    ranked_parents = np.where(offspring_counts[:, :1] >= offspring_counts[:, 1:], parents, parents[:, ::-1])
    offspring = np.flatnonzero((parents >= 0).all(axis=1))
    sires = ranked_parents[offspring, 0]
    offsets = np.r_[0, np.bincount(sires, minlength=len(parents)).cumsum()]
    return kernels.compute_inbreeding(
        np.ascontiguousarray(ranked_parents), offspring[np.argsort(sires, kind="stable")], offsets
    )


def find_ancestors(parents: np.ndarray, animal_indices: np.ndarray) -> np.ndarray:
    """Return the mask of `animal_indices` and of all their ancestors."""
    is_ancestor = np.zeros(len(parents), bool)
    while len(animal_indices):
        is_ancestor[animal_indices] = True
        candidates = np.unique(parents[animal_indices])
        animal_indices = candidates[(candidates >= 0) & ~is_ancestor[candidates]]
    return is_ancestor


def _as_columns(values: np.ndarray) -> np.ndarray:
    """Return a C-contiguous float64 copy of `values`, which the kernels may overwrite."""
    return np.array(values, float, order="C")


class AdditiveRelationships(CovarianceOperator):
    """A = (I - P)^-1 D (I - P)^-T, for `parents` (animals, 2) and their `inbreeding` (animals,)."""

    def __init__(self, parents: np.ndarray, inbreeding: np.ndarray) -> None:
        self.parents = np.ascontiguousarray(parents, np.int32)
        self.inbreeding = inbreeding
        parent_variances = np.append(1 + inbreeding, 0)[self.parents]
        self.mendelian_variances = (1 - parent_variances.sum(axis=1) / 4).clip(min=kernels.MIN_MENDELIAN_VARIANCE)
        self._halves = np.full(len(parents), 0.5)

    @property
    def row_count(self) -> int:
        return len(self.parents)

    @property
    def identity(self) -> object:
        return self.parents

    @cached_property
    def diagonal(self) -> np.ndarray:
        return 1 + self.inbreeding

    def select_animals(self, order: np.ndarray) -> AdditiveRelationships:
        """Return A of the animals `order`, which include their parents at earlier positions."""
        return AdditiveRelationships(reorder_parents(self.parents, order), self.inbreeding[order])

    def add_to_parents(self, values: np.ndarray, start: int = 0) -> None:
        """Add half of each row of `values` from `start` on to the rows of its parents, youngest first."""
        kernels.add_to_parents(values, self.parents, self._halves, start)

    def add_from_parents(self, values: np.ndarray, start: int = 0) -> None:
        """Add its parents' average to each row of `values` from `start` on, oldest first."""
        kernels.add_from_parents(values, self.parents, self._halves, start)

    def multiply(self, columns: np.ndarray) -> np.ndarray:
        product = _as_columns(columns)
        self.add_to_parents(product)
        product *= self.mendelian_variances[:, None]
        self.add_from_parents(product)
        return product

    def multiply_inverse(self, columns: np.ndarray) -> np.ndarray:
        """Return A^-1 `columns`, for `columns` (animals, k)."""
        return kernels.multiply_precision(np.ascontiguousarray(columns, float), self.parents, self.mendelian_variances)

    def compute_mean_diagonals(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        return np.array([self.diagonal[mask].mean() for mask in masks])

    def draw_values(self, generator: np.random.Generator, draw_count: int) -> np.ndarray:
        """Draw (animals, `draw_count`) breeding values with covariance A."""
        values = generator.standard_normal((self.row_count, draw_count))
        values *= np.sqrt(self.mendelian_variances)[:, None]
        self.add_from_parents(values)
        return values


class ConditionalRelationships:
    """The distribution of all breeding values, given those of the animals `known_indices`.

    With 1 for the unknown animals and 2 for the known, the mean is T u2 with T = [-(A^11)^-1 A^12; I], and the
    covariance is (A^11)^-1, where A^ij is a block of the sparse A^-1. Only the known animals' ancestors need an
    iterative solution: they come first in `ordered`, and the recursion of A extends it to the others.
    """

    def __init__(self, relationships: AdditiveRelationships, known_indices: np.ndarray) -> None:
        is_ancestor = find_ancestors(relationships.parents, known_indices)
        self.order = np.argsort(~is_ancestor, kind="stable")  # the original index of each animal of `ordered`
        self.positions = np.argsort(self.order)  # the inverse permutation
        self.ordered = relationships.select_animals(self.order)
        self.ancestors = relationships.select_animals(np.flatnonzero(is_ancestor))
        self.known_positions = self.positions[known_indices]
        is_known = np.zeros(self.ancestors.row_count, bool)
        is_known[self.known_positions] = True
        variances = self.ancestors.mendelian_variances
        self._conditional_variances = kernels.eliminate_offspring(self.ancestors.parents, variances, is_known)
        self._parent_coefficients = self._conditional_variances / variances / 2

    def _precondition(self, residual: np.ndarray) -> np.ndarray:
        """Return an approximation of (A^11)^-1 `residual`, with 0 for the known animals."""
        solution = residual.copy()
        kernels.add_to_parents(solution, self.ancestors.parents, self._parent_coefficients, 0)
        solution *= self._conditional_variances[:, None]
        kernels.add_from_parents(solution, self.ancestors.parents, self._parent_coefficients, 0)
        return solution

    def solve_unknown_block(self, columns: np.ndarray) -> np.ndarray:
        """Return (A^11)^-1 `columns` (ancestors, k), with 0 for the known animals, whose rows are ignored.

        Each column of this inner conjugate-gradient iteration stops on its own, so it does not depend on the others.
        """
        residual = _as_columns(columns)
        solution = np.zeros(residual.shape)
        direction = self._precondition(residual)
        squares = np.einsum("ij,ij->j", residual, direction)
        limits = _TOLERANCE**2 * squares
        for _ in range(_MAX_STEPS):
            if not (is_active := squares > limits).any():
                return solution
            product = self.ancestors.multiply_inverse(direction)
            curvatures = np.einsum("ij,ij->j", direction, product)
            lengths = np.divide(squares, curvatures, out=np.zeros(len(squares)), where=is_active)
            kernels.add_scaled_columns(solution, lengths, direction)
            kernels.add_scaled_columns(residual, -lengths, product)
            preconditioned = self._precondition(residual)
            next_squares = np.einsum("ij,ij->j", residual, preconditioned)
            ratios = np.divide(next_squares, squares, out=np.zeros(len(squares)), where=is_active)
            kernels.add_scaled_columns(preconditioned, ratios, direction)
            direction = preconditioned
            squares = next_squares
        raise ArithmeticError(f"The equations of the ungenotyped ancestors did not converge in {_MAX_STEPS} steps.")

    def predict_ancestors(self, known_values: np.ndarray) -> np.ndarray:
        """Return T `known_values` (known animals, k) for the ancestors, in the order of `ancestors`."""
        values = np.zeros((self.ancestors.row_count, known_values.shape[1]))
        values[self.known_positions] = known_values
        values -= self.solve_unknown_block(self.ancestors.multiply_inverse(values))
        return values

    def predict_animals(self, known_values: np.ndarray) -> np.ndarray:
        """Return T `known_values` (known animals, k) for all animals, in their original order."""
        values = np.zeros((len(self.order), known_values.shape[1]))
        values[: self.ancestors.row_count] = self.predict_ancestors(known_values)
        self.ordered.add_from_parents(values, self.ancestors.row_count)
        return values[self.positions]

    def regress_on_known(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return T' `columns` and (A^11)^-1 `columns`, for `columns` (ancestors, k)."""
        solution = self.solve_unknown_block(columns)
        known = self.known_positions
        return columns[known] - self.ancestors.multiply_inverse(solution)[known], solution
