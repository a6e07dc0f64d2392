"""Reliabilities of all animals of a pedigree: 1 - prediction error variance / the animal's genetic variance.

Small evaluations are exact. Large ones simulate data from the fitted model and predict them, which is unbiased but
noisy, and shrink the result toward a regression on reliabilities propagated through the pedigree, which has no noise.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ooc.engine.session import get_memory_budget
from ooc.kernels.pedigree import propagate_information
from ooc.run_record import get_logger
from ooc.stats.mixed_model.covariance import CovarianceModel, GroupOperator, build_incidence_matrix
from ooc.stats.mixed_model.equation_plan import select_exact_method
from ooc.stats.mixed_model.equations import ComponentProblem
from ooc.stats.mixed_model.iterative_equations import estimate_iterative_bytes
from ooc.stats.mixed_model.variance_components import multiply_projection
from ooc.stats.pedigree.additive import AdditiveRelationships
from ooc.stats.pedigree.single_step import SingleStepRelationships, split_columns

logger = get_logger(__name__)

type AnimalRelationships = AdditiveRelationships | SingleStepRelationships

_MAX_EXACT_RECORDS = 5000
_MAX_EXACT_VALUES = 3e8  # animals times (records + genotyped animals)
_SIMULATED_VALUES = 4e6  # animals times draws
_DRAW_COUNT_RANGE = (16, 128)
_GENOMIC_PRECISIONS = (1.0, 4.0)  # trial values of what a genotype adds to an animal's own information
_SIMULATION_TOLERANCE = 5e-3  # relative residual of a simulated data set's solution
_SWEEP_COUNT = 4
_MIN_CLASS_SIZE = 20  # animals that share a regression
_DRAW_STREAM = 0x9ED16


class AnimalReliabilities(NamedTuple):
    reliabilities: np.ndarray  # (animals,)
    relationship_diagonal: np.ndarray  # (animals,): each one's genetic variance, in units of the additive variance


@dataclass(frozen=True, eq=False)
class AnimalEvaluation:
    """A fitted model whose first effect is the breeding value, and whose other effects are `GroupOperator`s."""

    relationships: AnimalRelationships
    animal_indices: np.ndarray  # (records,)
    model: CovarianceModel
    problem: ComponentProblem
    variances: np.ndarray  # of the effects, and last of the residual
    own_precisions: np.ndarray  # (animals,): approximately 1 / the error variance of each animal's mean record

    @property
    def _additive(self) -> AdditiveRelationships:
        relationships = self.relationships
        return relationships if isinstance(relationships, AdditiveRelationships) else relationships.additive

    @property
    def _genotyped_indices(self) -> np.ndarray:
        return getattr(self.relationships, "genotyped_indices", np.empty(0, int))

    def _predict_animals(self, coefficients: np.ndarray) -> np.ndarray:
        """Return H Z' `coefficients` (records, k)."""
        incidence = build_incidence_matrix(self.animal_indices, self.relationships.row_count)
        return self.relationships.multiply(incidence.T @ coefficients)

    def compute_exact_reliabilities(self) -> AnimalReliabilities:
        """Compute vg diag(H Z' P Z H) / diag(H), with two products for each record."""
        relationships = self.relationships
        identity = np.eye(len(self.animal_indices))
        projection = multiply_projection(self.model, self.problem, self.variances, identity, "exact")
        explained = np.zeros(relationships.row_count)
        for block in split_columns(len(identity), relationships.row_count):
            explained += np.einsum(
                "ij,ij->i", self._predict_animals(identity[:, block]), self._predict_animals(projection[:, block])
            )
        is_additive = isinstance(relationships, AdditiveRelationships)
        diagonal = self._additive.diagonal if is_additive else relationships.compute_diagonal()  # type: ignore[union-attr]
        return AnimalReliabilities((self.variances[0] * explained / diagonal).clip(0, 1), diagonal)

    def _simulate_records(self, breeding_values: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Return (records, draws) responses for `breeding_values` (animals, draws), with the other effects drawn."""
        draw_count = breeding_values.shape[1]
        responses = generator.standard_normal((self.model.row_count, draw_count))
        responses *= np.sqrt(self.variances[-1] * self.model.residual_diagonal)[:, None]
        responses += breeding_values[self.animal_indices]
        for operator, variance in zip(list(self.model.effects.values())[1:], self.variances[1:-1], strict=True):
            assert isinstance(operator, GroupOperator)
            level_count = operator.incidence.shape[1]
            responses += operator.incidence @ generator.normal(0, np.sqrt(variance), (level_count, draw_count))
        return responses

    def _simulate_reliabilities(self, draw_count: int, seed: int) -> np.ndarray:
        """Return the ratio of each animal's sums of squares over the draws: predictions to predictions plus errors."""
        animal_count = self.relationships.row_count
        prediction_squares = np.zeros(animal_count)
        error_squares = np.zeros(animal_count)
        column_bytes = estimate_iterative_bytes(self.model.row_count, 1, 1)
        for index, block in enumerate(split_columns(draw_count, animal_count)):
            generator = np.random.default_rng([seed, _DRAW_STREAM, index])
            values = self.relationships.draw_values(generator, block.stop - block.start)
            values *= np.sqrt(self.variances[0])
            responses = self._simulate_records(values, generator)
            for batch in get_memory_budget().split_into_batches(values.shape[1], column_bytes):
                coefficients = multiply_projection(
                    self.model, self.problem, self.variances, responses[:, batch], tolerance=_SIMULATION_TOLERANCE
                )
                predictions = self._predict_animals(self.variances[0] * coefficients)
                prediction_squares += np.einsum("ij,ij->i", predictions, predictions)
                predictions -= values[:, batch]
                error_squares += np.einsum("ij,ij->i", predictions, predictions)
        return prediction_squares / (prediction_squares + error_squares)

    def _propagate_reliabilities(self, is_genotyped: np.ndarray) -> np.ndarray:
        """Return (animals, k) approximations from the pedigree, without and with information from genotypes."""
        additive = self._additive

        def compute_variances(precisions: np.ndarray) -> np.ndarray:
            return propagate_information(additive.parents, additive.mendelian_variances, precisions, _SWEEP_COUNT)

        prior_variances = compute_variances(np.zeros(additive.row_count))
        genomic_precisions = (0.0, *_GENOMIC_PRECISIONS) if is_genotyped.any() else (0.0,)
        return np.column_stack(
            [
                1 - compute_variances(self.variances[0] * self.own_precisions + extra * is_genotyped) / prior_variances
                for extra in genomic_precisions
            ]
        )

    def approximate_reliabilities(self, seed: int, draw_count: int | None = None) -> AnimalReliabilities:
        """Estimate the reliabilities from `draw_count` simulated data sets, by default fewer for more animals."""
        animal_count = self.relationships.row_count
        draw_count = draw_count or 16 * (int(np.clip(_SIMULATED_VALUES / animal_count, *_DRAW_COUNT_RANGE)) // 16)
        logger.info(f"{self.problem.name}: reliabilities are approximated from {draw_count} simulated data sets")
        simulated = self._simulate_reliabilities(draw_count, seed)
        simulated -= 2 * simulated * (1 - simulated) * (1 - 2 * simulated) / draw_count  # the bias of a ratio
        is_genotyped = np.zeros(animal_count, bool)
        is_genotyped[self._genotyped_indices] = True
        propagated = self._propagate_reliabilities(is_genotyped)
        classes = 2 * is_genotyped + (self.own_precisions > 0)
        reliabilities = simulated.copy()
        for label in np.flatnonzero(np.bincount(classes) >= _MIN_CLASS_SIZE):
            mask = classes == label
            reliabilities[mask] = _shrink_to_regression(simulated[mask], propagated[mask], draw_count)
        # No record bears on an animal without a path to a recorded or genotyped one.
        reliabilities[propagated[:, -1] <= 0] = 0
        return AnimalReliabilities(reliabilities.clip(0, 1), self._additive.diagonal)

    def compute_reliabilities(self, seed: int) -> AnimalReliabilities:
        """Return exact reliabilities if the evaluation is small, and otherwise approximate ones."""
        record_count = len(self.animal_indices)
        is_small = (
            record_count <= _MAX_EXACT_RECORDS
            and self.relationships.row_count * (record_count + len(self._genotyped_indices)) <= _MAX_EXACT_VALUES
            and select_exact_method(self.model, self.problem).work_bytes + 32 * record_count**2
            <= get_memory_budget().work_bytes
        )
        return self.compute_exact_reliabilities() if is_small else self.approximate_reliabilities(seed)


def _shrink_to_regression(simulated: np.ndarray, propagated: np.ndarray, draw_count: int) -> np.ndarray:
    """Shrink `simulated` (animals,) toward its regression on `propagated` (animals, k), by its fraction of noise."""
    design = np.column_stack([np.ones(len(simulated)), propagated, propagated[:, 0] ** 2])
    fitted = (design @ np.linalg.lstsq(design, simulated, rcond=1e-6)[0]).clip(0, 1)
    # A ratio of independent sums of squares has the standard deviation 2 r (1 - r) / sqrt(draws), to first order.
    scales = (fitted * (1 - fitted)).clip(min=0.01)
    noise_variance = 4 / (draw_count + 2)
    total_variance = float(np.mean(((simulated - fitted) / scales) ** 2))
    return fitted + (1 - noise_variance / max(total_variance, noise_variance)) * (simulated - fitted)
