"""Matrix-free mixed-model equations: preconditioned conjugate gradients, with traces from random probes.

The right-hand sides of all problems are columns of the same products, and each has its own convergence test.
"""

from collections.abc import Sequence

import numpy as np

from ooc.engine.driver_threads import map_on_driver
from ooc.stats.mixed_model import solver as solver_module
from ooc.stats.mixed_model.average_information import LikelihoodDerivatives, compute_working_variates, pack_gradient
from ooc.stats.mixed_model.covariance import CovarianceModel, CovarianceOperator
from ooc.stats.mixed_model.equations import ComponentProblem, MixedModelEquations
from ooc.stats.mixed_model.preconditioner import Preconditioner
from ooc.stats.mixed_model.reml import TOLERANCE, draw_probe
from ooc.stats.regression import solve_normal_equations

# Relative residuals. The information only sets the step length, and its error is quadratic in the residual.
_GRADIENT_TOLERANCE = 2e-3
_INFORMATION_TOLERANCE = 0.05
# The information is reused until a covariance changes by this fraction of itself plus a negligible part of the total.
_MAX_INFORMATION_DRIFT = 0.15
_NEGLIGIBLE_FRACTION = 0.01
_VECTORS_PER_COLUMN = 9


def estimate_iterative_bytes(row_count: int, trait_count: int, column_count: int) -> int:
    """Estimate the work memory of a problem with `column_count` right-hand sides."""
    return 8 * row_count * trait_count * (_VECTORS_PER_COLUMN * column_count + trait_count + 4)


def _multiply_blocks(operator: CovarianceOperator, blocks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return C times each of `blocks` (rows, traits, k), with one product."""
    columns = [block.reshape(len(block), -1) for block in blocks]
    product = operator.multiply(columns[0] if len(columns) == 1 else np.hstack(columns))
    parts = np.split(product, np.cumsum([part.shape[1] for part in columns])[:-1], axis=1)
    return [part.reshape(block.shape) for part, block in zip(parts, blocks, strict=True)]


def _compute_inner_products(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.einsum("itk,itk->k", left, right)


class _ConjugateGradients:
    """The iteration for one problem's right-hand sides `columns` (rows, traits, k). It drops converged columns."""

    def __init__(
        self, problem: ComponentProblem, preconditioner: Preconditioner, columns: np.ndarray, tolerance: float
    ) -> None:
        self.problem = problem
        self._preconditioner = preconditioner
        self._residual = problem.project(columns)
        self._initial_squares = _compute_inner_products(self._residual, preconditioner.solve(self._residual))
        self._tolerance = tolerance
        self._squares = np.full(columns.shape[2], np.inf)
        self.active_indices = np.arange(columns.shape[2])
        self.solution = np.zeros(columns.shape)
        self.direction = np.zeros(columns.shape)

    def start(self, guess: np.ndarray | None = None, product: np.ndarray | None = None) -> None:
        """Choose the first direction, from 0 or from a `guess` of the solution with `product` = V `guess`."""
        if guess is not None and product is not None:
            curvatures = _compute_inner_products(guess, product)
            lengths = _compute_inner_products(guess, self._residual) / np.where(curvatures > 0, curvatures, 1)
            self.solution += lengths * guess
            self._residual -= lengths * self.problem.project(product)
        self._update_direction()

    def advance(self, product: np.ndarray) -> None:
        """Perform one step, given `product` = V `self.direction`."""
        lengths = self._squares / _compute_inner_products(self.direction, product)
        self.solution[:, :, self.active_indices] += lengths * self.direction
        self._residual -= lengths * self.problem.project(product)
        self._update_direction()

    def _update_direction(self) -> None:
        preconditioned = self.problem.project(self._preconditioner.solve(self._residual))
        squares = _compute_inner_products(self._residual, preconditioned)
        self.direction *= squares / self._squares
        self.direction += preconditioned
        is_active = squares > self._tolerance**2 * self._initial_squares[self.active_indices]
        self._squares = squares[is_active]
        if not is_active.all():
            self.active_indices = self.active_indices[is_active]
            self.direction = self.direction.compress(is_active, axis=2)
            self._residual = self._residual.compress(is_active, axis=2)

    def warn_unconverged(self) -> None:
        residuals = np.sqrt(self._squares / self._initial_squares[self.active_indices])
        solver_module.warn_unconverged(self.problem.name, residuals.max(), self._tolerance)


class IterativeEquations(MixedModelEquations):
    """Needs only products with the operators. Each evaluation starts from the solutions of the previous one.

    `mean_diagonals` is (problems, components). Each problem draws its number of `probe_counts` from `seed`.
    """

    def __init__(
        self,
        model: CovarianceModel,
        problems: Sequence[ComponentProblem],
        mean_diagonals: np.ndarray,
        probe_counts: Sequence[int],
        seed: int,
    ) -> None:
        super().__init__(model, problems)
        self._mean_diagonals = mean_diagonals
        self._probe_counts = probe_counts
        self._seed = seed
        self._solutions: dict[int, np.ndarray] = {}  # P times the response and the probes
        self._information: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # the covariances, and its value there

    def _multiply_covariance(self, covariances: Sequence[np.ndarray], blocks: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return V times each of `blocks` (rows, traits, k), at its `covariances`."""
        totals = [np.zeros(block.shape) for block in blocks]

        def add_term(term: tuple[np.ndarray, np.ndarray, np.ndarray]) -> None:
            total, covariance, product = term
            total += covariance @ product if len(covariance) > 1 else covariance * product

        for component_index, operator in enumerate(self.model.operators):
            indices = [index for index, values in enumerate(covariances) if values[component_index].any()]
            products = _multiply_blocks(operator, [blocks[index] for index in indices]) if indices else []
            terms = [
                (totals[index], covariances[index][component_index], product)
                for index, product in zip(indices, products, strict=True)
            ]
            map_on_driver(add_term, terms, blocks[0].size)
        return totals

    def multiply_projection(
        self,
        indices: Sequence[int],
        covariances: Sequence[np.ndarray],
        columns: Sequence[np.ndarray],
        tolerance: float,
        guesses: Sequence[np.ndarray] | None = None,
    ) -> list[np.ndarray]:
        """Return P `columns` for each problem, to the relative residual `tolerance`, starting from `guesses`."""
        guess_products = self._multiply_covariance(covariances, guesses) if guesses else []

        def start_iteration(position: int) -> _ConjugateGradients:
            index = indices[position]
            problem = self.problems[index]
            preconditioner = Preconditioner(self.model, problem, covariances[position], self._mean_diagonals[index])
            iteration = _ConjugateGradients(problem, preconditioner, columns[position], tolerance)
            if guesses:
                iteration.start(guesses[position], guess_products[position])
            else:
                iteration.start()
            return iteration

        iterations = map_on_driver(start_iteration, range(len(indices)), columns[0].size)
        guess_products.clear()
        for _ in range(solver_module.MAX_STEPS):
            active = [index for index, iteration in enumerate(iterations) if len(iteration.active_indices)]
            if not active:
                break
            products = self._multiply_covariance(
                [covariances[index] for index in active], [iterations[index].direction for index in active]
            )
            steps = [(iterations[index], product) for index, product in zip(active, products, strict=True)]
            map_on_driver(lambda step: step[0].advance(step[1]), steps, products[0].size)
        for iteration in iterations:
            if len(iteration.active_indices):
                iteration.warn_unconverged()
        return [iteration.solution for iteration in iterations]

    def compute_coefficients(self, indices: Sequence[int], covariances: Sequence[np.ndarray]) -> list[np.ndarray]:
        responses = [self.problems[index].compute_residuals()[:, :, None] for index in indices]
        guesses = [self._solutions[index][:, :, :1] for index in indices] if self._solutions else None
        return [
            solution[:, :, 0]
            for solution in self.multiply_projection(indices, covariances, responses, TOLERANCE, guesses)
        ]

    def _build_columns(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the problem's response and probes L s (rows, traits, 1 + probes), and the dual probes L^-T s.

        s are random signs and L L' is like the residual covariance, so that the error of the traces grows neither with
        differences in scale nor with correlations between the traits.
        """
        problem = self.problems[index]
        mask = problem.training_mask
        signs = np.stack(
            [
                draw_probe(mask.ravel(), self._seed, probe_index).reshape(mask.shape)
                for probe_index in range(self._probe_counts[index])
            ],
            axis=2,
        )
        blocks = self.model.residual_diagonal[:, None, None] * problem.phenotypic_covariance
        if mask.shape[1] == 1:
            probes = signs * np.sqrt(blocks)
            dual_probes = probes / blocks
        else:
            factors = np.linalg.cholesky(problem.select_observed_blocks(blocks))
            probes = factors @ signs
            dual_probes = np.linalg.solve(factors.mT, signs)
        return np.concatenate([problem.compute_residuals()[:, :, None], probes], axis=2), dual_probes

    def compute_derivatives(
        self, indices: Sequence[int], covariances: Sequence[np.ndarray]
    ) -> list[LikelihoodDerivatives]:
        columns, dual_probes = zip(*map(self._build_columns, indices), strict=True)
        guesses = [self._solutions[index] for index in indices] if self._solutions else None
        solutions = self.multiply_projection(indices, covariances, columns, _GRADIENT_TOLERANCE, guesses)
        self._solutions.update(zip(indices, solutions, strict=True))
        # For a probe z and its dual w, tr(P D) is about w' D P z.
        gradients: list[list[np.ndarray]] = [[] for _ in indices]
        products: list[list[np.ndarray]] = [[] for _ in indices]
        for operator in self.model.operators:
            for position, product in enumerate(_multiply_blocks(operator, solutions)):
                probes = dual_probes[position]
                traces = np.tensordot(probes, product[:, :, 1:], ((0, 2), (0, 2))) / probes.shape[2]
                gradients[position].append(solutions[position][:, :, 0].T @ product[:, :, 0] - traces)
                products[position].append(product[:, :, 0].astype(float))
        stale = [
            position
            for position, index in enumerate(indices)
            if self._is_information_stale(index, covariances[position])
        ]
        if stale:
            self._update_information(
                [indices[position] for position in stale],
                [covariances[position] for position in stale],
                [compute_working_variates(np.array(products[position])) for position in stale],
            )
        return [
            LikelihoodDerivatives(pack_gradient(np.array(gradient)) / 2, self._information[index][1])
            for index, gradient in zip(indices, gradients, strict=True)
        ]

    def _is_information_stale(self, index: int, covariances: np.ndarray) -> bool:
        """Return whether any of the problem's `covariances` has changed much since its information was computed."""
        if index not in self._information:
            return True
        previous = self._information[index][0]
        total = np.tensordot(self._mean_diagonals[index], previous, 1)
        references = previous + _NEGLIGIBLE_FRACTION * total / self._mean_diagonals[index][:, None, None]
        changes = np.linalg.eigvals(np.linalg.solve(references, covariances - previous))
        return bool(np.abs(changes).max() > _MAX_INFORMATION_DRIFT)

    def _update_information(
        self, indices: Sequence[int], covariances: Sequence[np.ndarray], variates: Sequence[np.ndarray]
    ) -> None:
        """Store F'X (X'VX)^+ X'F / 2 for the working `variates` F: its error is quadratic in that of X = P F."""
        solutions = self.multiply_projection(indices, covariances, variates, _INFORMATION_TOLERANCE)
        products = self._multiply_covariance(covariances, solutions)
        for position, index in enumerate(indices):
            cross = np.tensordot(solutions[position], variates[position], ((0, 1), (0, 1)))
            gram = np.tensordot(solutions[position], products[position], ((0, 1), (0, 1)))
            information = cross.T @ solve_normal_equations((gram + gram.T) / 2, cross) / 2
            self._information[index] = covariances[position], information
