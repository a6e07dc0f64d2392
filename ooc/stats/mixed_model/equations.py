"""The problems of a `CovarianceModel`, and the interface of the methods that solve their equations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ooc.errors import InputError
from ooc.stats.mixed_model.average_information import LikelihoodDerivatives, compute_working_variates, pack_gradient
from ooc.stats.mixed_model.covariance import CovarianceModel
from ooc.stats.mixed_model.lanczos import Subspace

_MIN_CORRELATION_EIGENVALUE = 0.01


@dataclass(frozen=True, eq=False)
class ComponentProblem:
    """The response of one training set. Each trait has its own effects of the `covariates`."""

    name: str  # for messages
    response: np.ndarray  # (rows,) or (rows, traits), NaN where missing or held out
    covariates: np.ndarray  # (rows, columns), with the intercept; they may be collinear

    @property
    def responses(self) -> np.ndarray:
        """`response` as (rows, traits)."""
        return self.response.reshape(len(self.response), -1)

    @cached_property
    def training_mask(self) -> np.ndarray:
        """Mask (rows, traits) of the values in training."""
        return ~np.isnan(self.responses)

    @cached_property
    def subspaces(self) -> list[Subspace]:
        """For each trait, the vectors on its training rows that are orthogonal to the covariates."""
        subspaces = [Subspace(np.ascontiguousarray(mask), self.covariates) for mask in self.training_mask.T]
        smallest = min(subspaces, key=lambda subspace: subspace.degrees_of_freedom)
        if smallest.degrees_of_freedom < 2:
            raise InputError(
                f"{self.name} has {smallest.sample_mask.sum():,} samples: "
                f"too few for {self.covariates.shape[1]} fixed effects."
            )
        return subspaces

    def project(self, columns: np.ndarray) -> np.ndarray:
        """Return the least-squares residuals of `columns` (rows, traits, k) on the covariates, 0 outside training."""
        projected = np.empty(columns.shape)
        for trait_index, subspace in enumerate(self.subspaces):
            projected[:, trait_index] = subspace.project(columns[:, trait_index])
        return projected

    def compute_residuals(self) -> np.ndarray:
        """Return the projected response, (rows, traits)."""
        return self.project(self.responses[:, :, None])[:, :, 0]

    @cached_property
    def phenotypic_covariance(self) -> np.ndarray:
        """A positive definite (traits, traits) covariance of the residuals, from the rows that have each pair."""
        residuals = self.compute_residuals()
        squares = residuals.T**2 @ self.training_mask  # of one trait, over the rows that also have the other
        norms = np.sqrt(squares * squares.T)
        pair_counts = self.training_mask.T @ self.training_mask.astype(float)
        correlations = residuals.T @ residuals / np.where(norms > 0, norms, 1) * (1 - 1 / pair_counts.clip(min=1))
        np.fill_diagonal(correlations, 1)
        # Pairwise correlations need not be consistent. The more they conflict, the more they are shrunk.
        shift = _MIN_CORRELATION_EIGENVALUE + 3 * max(0, -np.linalg.eigvalsh(correlations)[0])
        correlations = (correlations + shift * np.eye(len(correlations))) / (1 + shift)
        variances = squares.diagonal() / [subspace.degrees_of_freedom for subspace in self.subspaces]
        deviations = np.sqrt(np.where(variances > 0, variances, 1))
        return correlations * np.outer(deviations, deviations)

    def select_observed_blocks(self, blocks: np.ndarray) -> np.ndarray:
        """Return `blocks` (rows, traits, traits) with the identity's entries for the values outside training."""
        mask = self.training_mask
        return np.where(mask[:, :, None] & mask[:, None, :], blocks, np.eye(mask.shape[1]))


class MixedModelEquations(ABC):
    """Computes products with P = V^-1 - V^-1 X (X' V^-1 X)^-1 X' V^-1 on the training values of each of `problems`.

    The methods take the problems' indices and, for each, its covariances (components, traits, traits). A problem's
    result does not depend on the other problems.
    """

    def __init__(self, model: CovarianceModel, problems: Sequence[ComponentProblem]) -> None:
        self.model = model
        self.problems = problems

    @abstractmethod
    def multiply_projection(
        self, indices: Sequence[int], covariances: Sequence[np.ndarray], columns: Sequence[np.ndarray], tolerance: float
    ) -> list[np.ndarray]:
        """Return P times each problem's `columns` (rows, traits, k), to the relative residual `tolerance` or less."""

    @abstractmethod
    def compute_derivatives(
        self, indices: Sequence[int], covariances: Sequence[np.ndarray]
    ) -> list[LikelihoodDerivatives]:
        """Return the derivatives of each problem's restricted log-likelihood."""

    @abstractmethod
    def compute_coefficients(self, indices: Sequence[int], covariances: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return each problem's P y, (rows, traits)."""


class ExactEquations(MixedModelEquations):
    """The equations of a single `problem`, solved by a factorization."""

    def __init__(self, model: CovarianceModel, problem: ComponentProblem) -> None:
        super().__init__(model, [problem])
        self.problem = problem

    @abstractmethod
    def project_columns(self, covariances: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return P `columns` (rows, traits, k) at `covariances`."""

    @abstractmethod
    def differentiate_likelihood(self, covariances: np.ndarray) -> LikelihoodDerivatives:
        """Return the derivatives at `covariances`."""

    def multiply_projection(
        self, indices: Sequence[int], covariances: Sequence[np.ndarray], columns: Sequence[np.ndarray], tolerance: float
    ) -> list[np.ndarray]:
        return list(map(self.project_columns, covariances, columns, strict=True))

    def compute_derivatives(
        self, indices: Sequence[int], covariances: Sequence[np.ndarray]
    ) -> list[LikelihoodDerivatives]:
        return list(map(self.differentiate_likelihood, covariances))

    def compute_coefficients(self, indices: Sequence[int], covariances: Sequence[np.ndarray]) -> list[np.ndarray]:
        response = self.problem.compute_residuals()[:, :, None]
        return [self.project_columns(values, response)[:, :, 0] for values in covariances]


def assemble_derivatives(
    coefficients: np.ndarray,
    products: np.ndarray,
    traces: np.ndarray,
    multiply_projection: Callable[[np.ndarray], np.ndarray],
) -> LikelihoodDerivatives:
    """Return the derivatives from `coefficients` a = P y, `products` C_k a, and `traces` tr(P_ab C_k)."""
    variates = compute_working_variates(products)
    information = np.tensordot(variates, multiply_projection(variates), ((0, 1), (0, 1)))
    return LikelihoodDerivatives(pack_gradient(coefficients.T @ products - traces) / 2, information / 2)
