"""One regression per variant for many responses and training sets, from sums computed in one pass.

With x a variant, C the covariates and r the response's residual on them, all weighted and over the training samples,
beta = x'r / (x'x - x'C (C'C)^-1 C'x). Each of these sums is computed once per fold, and added over the folds of a
training set.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from ooc.backends.protocol import Backend
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.stats.regression import compute_whitening_matrix

# Fractions of x'x below which float32 sums cannot separate a variant from a constant, or from the covariates.
_CONSTANT_TOLERANCE = 1e-4
_COLLINEARITY_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Regression:
    """A response and its covariates. Regressions with the same `response` or `design` object share its sums."""

    response: np.ndarray  # (samples,), NaN where unused
    design: np.ndarray  # (samples, any); column 0 is the intercept
    columns: tuple[int, ...]  # indices of the `design` columns to adjust for, starting with 0
    held_out: tuple[int, ...] = ()  # indices of the excluded folds
    weights: np.ndarray | None = None  # inverse variances of the response; otherwise its variance is estimated


class MarginalEffects(NamedTuple):
    """Effects per unit of Z as float32 (variants, regressions); NaN for a constant or collinear variant."""

    beta: np.ndarray
    se: np.ndarray
    degrees_of_freedom: np.ndarray  # (regressions,), of beta / se; infinite with known variances


class _RegressionPlan(NamedTuple):
    """How to derive one regression's effects from the sums of a pass."""

    folds: tuple[int, ...]  # indices of the training folds
    columns: list[int]  # indices of pass columns: covariates, then the response. The first is the weight column
    transform: np.ndarray  # gives x'Q for an orthonormal basis Q of the covariates, then x'r
    total_weight: float
    residual_squares: float
    degrees_of_freedom: float


@dataclass
class _ScanPass:
    """The columns that one pass multiplies the genotypes by, and a plan for each of its regressions."""

    fold_samples: list[np.ndarray | None]  # sample indices of each fold; None means all samples
    columns: list[np.ndarray] = field(default_factory=list)
    column_indices: dict[Hashable, int] = field(default_factory=dict)
    # Maps the index of a response column to the index of its weight column and its mean in each fold.
    response_means: dict[int, tuple[int, np.ndarray]] = field(default_factory=dict)
    grams: dict[Hashable, np.ndarray] = field(default_factory=dict)
    plans: list[_RegressionPlan] = field(default_factory=list)
    regressions: list[Regression] = field(default_factory=list)  # keeps alive the arrays whose id() is in a key

    def add_regression(self, regression: Regression) -> None:
        self.regressions.append(regression)
        response = regression.response
        design = regression.design
        weight = ~np.isnan(response) * (1.0 if regression.weights is None else regression.weights)
        weight_key = np.packbits(weight > 0).tobytes() if regression.weights is None else id(regression.weights)
        columns = []
        for column in regression.columns:
            key = (weight_key, id(design), column)
            if key not in self.column_indices:
                self.column_indices[key] = len(self.columns)
                self.columns.append((weight * design[:, column]).astype(np.float32))
            columns.append(self.column_indices[key])
        response_key = (weight_key, id(design), "response", id(response))
        if response_key not in self.column_indices:
            self.column_indices[response_key] = len(self.columns)
            self._add_response(np.nan_to_num(response), weight, design, columns[0], response_key)
        columns.append(self.column_indices[response_key])

        folds = tuple(fold for fold in range(len(self.fold_samples)) if fold not in regression.held_out)
        self.plans.append(self._build_plan(regression, folds, columns, self.grams[response_key][list(folds)]))

    def _add_response(
        self, response: np.ndarray, weight: np.ndarray, design: np.ndarray, weight_column: int, key: Hashable
    ) -> None:
        """Append the weighted `response` as a column, and store its Gram matrix with `design` for each fold.

        Each fold is centered on its own mean, which preserves float32 precision and makes its rounding independent of
        the other folds.
        """
        centered = np.empty(len(response), np.float32)
        means = np.zeros(len(self.fold_samples))
        grams = []
        for fold, sample_indices in enumerate(self.fold_samples):
            rows = slice(None) if sample_indices is None else sample_indices
            means[fold] = weight[rows] @ response[rows] / max(weight[rows].sum(), 1e-300)
            augmented = np.column_stack([design[rows], response[rows] - means[fold]])
            centered[rows] = weight[rows] * augmented[:, -1]
            grams.append((augmented.T * weight[rows]) @ augmented)
        self.response_means[len(self.columns)] = (weight_column, means)
        self.columns.append(centered)
        self.grams[key] = np.array(grams)

    def _build_plan(
        self, regression: Regression, folds: tuple[int, ...], columns: list[int], grams: np.ndarray
    ) -> _RegressionPlan:
        covariate_indices = list(regression.columns)
        means = self.response_means[columns[-1]][1][list(folds)]
        fold_weights = grams[:, 0, 0]
        mean = fold_weights @ means / fold_weights.sum()
        gram = grams.sum(axis=0)
        moments = gram[covariate_indices, -1] + (means - mean) @ grams[:, covariate_indices, 0]
        whitening = compute_whitening_matrix(gram[np.ix_(covariate_indices, covariate_indices)])
        explained = whitening @ moments
        coefficients = whitening.T @ explained
        coefficients[0] += mean
        transform = np.block([[whitening, np.zeros((len(whitening), 1))], [-coefficients, 1.0]])
        residual_squares = gram[-1, -1] + fold_weights @ (means - mean) ** 2 - explained @ explained
        degrees_of_freedom = gram[0, 0] - len(whitening) - 1 if regression.weights is None else np.inf
        return _RegressionPlan(folds, columns, transform, gram[0, 0], residual_squares, degrees_of_freedom)


def _scan_block(
    block: Block,
    backend: Backend,
    fold_samples: list[np.ndarray | None],
    matrices: list[np.ndarray],
    response_means: dict[int, tuple[int, np.ndarray]],
    plans: list[_RegressionPlan],
    impute: bool,
) -> np.ndarray:
    """Return float32 (2 or 4, variants, regressions): beta, se and, with `impute`, two more statistics.

    Those are the mean copies of ALT and the total weight, over the regression's samples that have a call. Missing calls
    are 0 in Z. With `impute`, Z is instead the copies of ALT, and a missing call counts that mean.
    """
    overall_mean = np.zeros(block.n_variants)
    if impute:
        block = block.center_on_means()
        overall_mean = block.center
    weight_columns = sorted({plan.columns[0] for plan in plans})
    column_count = matrices[0].shape[1]
    # Per fold: the products, the missing sums (of all columns only with `impute`), and the weight columns' squares.
    missing_columns = list(range(column_count)) if impute else weight_columns
    sums = np.empty((len(fold_samples), column_count + len(missing_columns) + len(weight_columns), block.n_variants))
    for fold, (sample_indices, matrix) in enumerate(zip(fold_samples, matrices, strict=True)):
        fold_block = block if sample_indices is None else block.take_samples(sample_indices)
        products, squares, missing = backend.compute_moments(fold_block, matrix, weight_columns)
        np.concatenate([products.T, missing.T[missing_columns], squares.T[weight_columns]], out=sums[fold])
        for response_column, (weight_column, fold_means) in response_means.items():
            sums[fold, response_column] += fold_means[fold] * sums[fold, weight_column]
            if impute:
                sums[fold, column_count + response_column] += (
                    fold_means[fold] * sums[fold, column_count + weight_column]
                )

    out = np.empty((4 if impute else 2, len(plans), block.n_variants), np.float32)
    totals = sums[0]
    summed_folds = None
    for index in sorted(range(len(plans)), key=lambda index: plans[index].folds):
        plan = plans[index]
        if len(fold_samples) > 1 and plan.folds != summed_folds:
            summed_folds = plan.folds
            totals = np.tensordot(np.isin(range(len(fold_samples)), plan.folds) * 1.0, sums, 1)
        products = totals[plan.columns]
        weight_column = plan.columns[0]
        squares = totals[column_count + len(missing_columns) + weight_columns.index(weight_column)]
        missing = totals[column_count + missing_columns.index(weight_column)]
        with np.errstate(divide="ignore", invalid="ignore"):
            mean_shift = products[0] / (plan.total_weight - missing)
            has_variance = squares - mean_shift * products[0] > _CONSTANT_TOLERANCE * squares
            if impute:
                products += mean_shift * totals[column_count + np.array(plan.columns)]
                squares = squares + mean_shift**2 * missing
                out[2, index] = overall_mean + mean_shift
                out[3, index] = plan.total_weight - missing
            rotated = plan.transform @ products
            information = squares - np.einsum("cv,cv->v", rotated[:-1], rotated[:-1])
            information[~(has_variance & (information > _COLLINEARITY_TOLERANCE * squares))] = np.nan
            out[0, index] = beta = rotated[-1] / information
            variance: np.ndarray | int = 1  # inverse-variance weights fix the scale
            if np.isfinite(plan.degrees_of_freedom):
                residual_squares = plan.residual_squares - beta * rotated[-1]
                variance = residual_squares.clip(min=1e-12 * plan.residual_squares) / plan.degrees_of_freedom
            out[1, index] = np.sqrt(variance / information)
    return out.transpose(0, 2, 1)


def _iterate_passes(
    regressions: Sequence[Regression], fold_samples: list[np.ndarray | None], max_column_count: int
) -> Iterator[_ScanPass]:
    """Group `regressions` into passes, starting a new one when the current one has `max_column_count` columns."""
    scan_pass = _ScanPass(fold_samples)
    for regression in regressions:
        if len(scan_pass.columns) >= max_column_count:
            yield scan_pass
            scan_pass = _ScanPass(fold_samples)
        scan_pass.add_regression(regression)
    yield scan_pass


def get_backend(genotypes: Genotypes) -> Backend:
    """Return the back end of the engine of `genotypes`."""
    with genotypes.use_engine() as engine:
        return engine.backend


def _compute_max_column_count(genotypes: Genotypes, fold_count: int, work_bytes: float) -> int:
    """Return the number of columns of one pass that fit in `work_bytes`."""
    thread_count = genotypes.get_memory_budget().thread_count
    column_bytes = (
        8 * genotypes.n_samples + 8 * (fold_count + 6) * genotypes.stripes.reader.stripe_length * thread_count
    )
    return max(16, int(work_bytes // column_bytes))


def iterate_imputing_scans(
    genotypes: Genotypes, regressions: Sequence[Regression], work_bytes: float
) -> Iterator[tuple[Callable[[Block], np.ndarray], list[float]]]:
    """Split `regressions` into consecutive groups that fit in `work_bytes`, for callers that run the pass themselves.

    Yield each group's `_scan_block` with `impute`, as a function of the block alone, and its degrees of freedom.
    """
    for scan_pass in _iterate_passes(regressions, [None], _compute_max_column_count(genotypes, 1, work_bytes)):
        scan_block = partial(
            _scan_block,
            backend=get_backend(genotypes),
            fold_samples=[None],
            matrices=[np.column_stack(scan_pass.columns)],
            response_means=scan_pass.response_means,
            plans=scan_pass.plans,
            impute=True,
        )
        yield scan_block, [plan.degrees_of_freedom for plan in scan_pass.plans]


def scan_variants(
    genotypes: Genotypes, regressions: Sequence[Regression], fold_indices: np.ndarray | None = None
) -> MarginalEffects:
    """Estimate the marginal effect of each variant in each of `regressions`. Missing calls are 0 in Z.

    `fold_indices` (samples,) has each sample's fold, from 0.
    """
    fold_samples: list[np.ndarray | None] = [None]
    if fold_indices is not None and any(regression.held_out for regression in regressions):
        fold_samples = [np.flatnonzero(fold_indices == fold_index) for fold_index in range(fold_indices.max() + 1)]
    max_column_count = _compute_max_column_count(genotypes, len(fold_samples), genotypes.get_memory_budget().work_bytes)
    out = np.empty((2, genotypes.n_variants, len(regressions)), np.float32)
    degrees_of_freedom: list[float] = []
    for scan_pass in _iterate_passes(regressions, fold_samples, max_column_count):
        matrices = [
            np.column_stack([column if indices is None else column[indices] for column in scan_pass.columns])
            for indices in fold_samples
        ]
        blocks = genotypes.map_stripes(
            _scan_block,
            get_backend(genotypes),
            fold_samples,
            matrices,
            scan_pass.response_means,
            scan_pass.plans,
            False,
        )
        start = len(degrees_of_freedom)
        np.concatenate(blocks, axis=1, out=out[:, :, start : start + len(scan_pass.plans)])
        degrees_of_freedom += [regression_plan.degrees_of_freedom for regression_plan in scan_pass.plans]
    return MarginalEffects(out[0], out[1], np.array(degrees_of_freedom))
