"""The variance ratio g of a whole-genome fit, and the variance of scores, from random probes.

With V = I + g K and the fit's residual e, g is the root of the REML equation e'Ke / e'e = tr(V^-1 K) / tr(V^-1).
Without group c, combinations of the group's variants give the mean of x'V_c^-1 x / x'x, and random signs give
tr(V_c^-1) / n. Large families dominate a few directions of a probe, so a cohort with such families gets more probes.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ooc.genotypes.view import Genotypes
from ooc.stats.association.mixed.groups import LocoGroups
from ooc.stats.mixed_model.lanczos import Spectrum
from ooc.stats.mixed_model.relationship_operator import RelationshipOperator
from ooc.stats.mixed_model.reml import draw_probe
from ooc.stats.mixed_model.solver import (
    MAX_STEPS,
    LanczosSolver,
    MixedModelProblem,
    SolverColumn,
    SolverTask,
    warn_unconverged,
)

BASIS_SIZE = 6  # Lanczos vectors that are kept for reorthogonalization
_TOLERANCE = 0.07  # of the probes' residuals. Its square bounds the error of their quadratures
_TARGET_ERROR = 0.005  # the relative standard error of a chi-square that each kind of probe may add
_MIN_STEP_COUNT = 2  # a quadrature with one node cannot determine g
# For each kind of probe: the initial and the maximum product of samples and probes, and the limits on the probes.
_INITIAL_CELL_COUNT = 40_000
_MAX_CELL_COUNT = 1_000_000
_PROBE_COUNT_RANGE = (5, 96)
_PROBES_PER_PRODUCT = 16
_PROBE_BYTES_PER_SAMPLE = 80
_MAX_FRACTION_DIFFERENCE = 0.1  # a group is calibrated on probes that leave out about as many variants as it has
_RATIO_GRID = np.r_[0, np.geomspace(1e-4, 100, 200)]
_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Calibration(NamedTuple):
    """The results for one problem."""

    ratio: float  # g
    precisions: np.ndarray  # (groups, 2): the mean of x'V_c^-1 x / x'x for the variants, and for random signs


def _get_probe_count(cell_count: int, sample_count: int) -> int:
    return int(np.clip(cell_count // sample_count, *_PROBE_COUNT_RANGE))


def _pool_spectra(spectra: Sequence[Spectrum]) -> Spectrum:
    nodes, weights = zip(*spectra, strict=True)
    return Spectrum(np.concatenate(nodes), np.concatenate(weights) / len(spectra))


def _compute_precision(spectrum: Spectrum, ratio: float) -> float:
    return spectrum.weights @ (1 / (1 + ratio * spectrum.nodes))


def _estimate_ratio(trace: Spectrum, rayleigh_quotient: float) -> float:
    """Return the g at which tr(V^-1 K) / tr(V^-1), which decreases in g, equals `rayleigh_quotient`."""
    weights = trace.weights / (1 + np.outer(_RATIO_GRID, trace.nodes))
    return float(np.interp(-rayleigh_quotient, -(weights @ trace.nodes) / weights.sum(axis=1), _RATIO_GRID))


class _Probes[T](NamedTuple):
    """The probes of each kind: their columns, or their spectra."""

    whole: list[T]  # random signs, with every variant in K
    variant: list[T]  # combinations of a group's variants, with that group left out
    sign: list[T]  # random signs, with a group left out


def _estimate_probe_errors(spectra: _Probes[Spectrum], ratio: float, degrees_of_freedom: int) -> tuple[float, float]:
    """Return the relative standard errors of a chi-square if there were one whole probe, and one variant probe."""
    whole, variant, sign = map(_pool_spectra, spectra)
    unit_error = math.sqrt(2 / degrees_of_freedom)

    precisions = 1 / (1 + ratio * whole.nodes)
    quotient = np.average(whole.nodes, weights=whole.weights * precisions)
    deviations = (whole.nodes - quotient) * precisions / (whole.weights @ precisions)
    quotient_error = unit_error * math.sqrt(whole.weights @ deviations**2)
    variance_factors = [
        _compute_precision(variant, value) / _compute_precision(sign, value)
        for value in (ratio, _estimate_ratio(whole, quotient - quotient_error))
    ]

    deviations = 1 / (1 + ratio * variant.nodes) / _compute_precision(variant, ratio) - 1
    variant_error = unit_error * math.sqrt(variant.weights @ (variant.nodes * deviations**2))
    return abs(variance_factors[1] / variance_factors[0] - 1), variant_error


class _Calibrator:
    """Calibrates problems in shared passes. Those with the same samples and covariates share their probes."""

    def __init__(
        self, genotypes: Genotypes, groups: LocoGroups, problems: Sequence[MixedModelProblem], seed: int
    ) -> None:
        self._genotypes = genotypes
        self._labels = groups.model_labels
        self._fractions = groups.model_fractions
        self._problems = problems
        self._seed = seed
        self._masks = [groups.model_labels != group for group in range(groups.group_count)]
        # The first probes of this sequence are spread evenly over the variants, however many are used.
        quantiles = (0.5 + _GOLDEN_RATIO * np.arange(_PROBE_COUNT_RANGE[1])) % 1
        self._probe_groups = np.searchsorted(self._fractions.cumsum(), quantiles)
        self._variant_probes: dict[int, np.ndarray] = {}
        operator = RelationshipOperator(genotypes)
        self._solver = LanczosSolver(operator, BASIS_SIZE, "mixed-model probes", self._labels, problems, seed)

    def _draw_variant_probe(self, probe_index: int) -> np.ndarray:
        """Return the sum of the variants of the probe's group, with random signs."""
        batch_index, column_index = divmod(probe_index, _PROBES_PER_PRODUCT)
        if batch_index not in self._variant_probes:
            is_in_group = self._labels[:, None] == self._probe_groups.reshape(-1, _PROBES_PER_PRODUCT)[batch_index]
            generator = np.random.default_rng([self._seed, batch_index, *b"loco"])
            signs = 2 * generator.integers(2, size=is_in_group.shape, dtype=np.int8) - 1
            self._variant_probes = {batch_index: self._genotypes.combine(signs * is_in_group)}
        return self._variant_probes[batch_index][:, column_index]

    def _start_probes(self, problem: MixedModelProblem, *counts: int) -> _Probes[SolverColumn]:
        """Return the first `counts` probes of each kind."""
        first_index = [other.subspace_key for other in self._problems].index(problem.subspace_key)

        def start_column(kind: int, probe_index: int) -> SolverColumn:
            name = _Probes._fields[kind]
            stream_index = len(counts) * probe_index + kind
            create_vector = functools.partial(draw_probe, problem.subspace.sample_mask, self._seed, stream_index)
            if name == "variant":
                create_vector = functools.partial(self._draw_variant_probe, probe_index)
            process = self._solver.start_process((first_index, stream_index), problem.subspace, create_vector)
            mask = self._masks[-1 if name == "whole" else self._probe_groups[probe_index]]
            return SolverColumn(process, problem, is_probe=True, variant_mask=mask)

        return _Probes(*([start_column(kind, index) for index in range(count)] for kind, count in enumerate(counts)))

    def _solve_ratio(
        self, probes: _Probes[SolverColumn], rayleigh_quotient: float
    ) -> SolverTask[tuple[float, _Probes[Spectrum]]]:
        """Return g, and the spectra of `probes` after the first step at which they are accurate at that g."""
        columns = [*probes.whole, *probes.variant, *probes.sign]
        for step_count in range(_MIN_STEP_COUNT, MAX_STEPS):
            yield columns, step_count
            spectra = _Probes(*([column.lanczos.compute_spectrum(step_count) for column in kind] for kind in probes))
            ratio = _estimate_ratio(_pool_spectra(spectra.whole), rayleigh_quotient)
            errors = [column.lanczos.solve_shifted_system(ratio, step_count)[1] for column in columns]
            error = np.sqrt(np.mean(np.square(errors)))
            if error <= _TOLERANCE:
                break
        else:
            warn_unconverged(columns[0].problem.name, error, _TOLERANCE)
        return ratio, spectra

    def _compute_group_precision(self, spectra: Sequence[Spectrum], ratio: float, fraction: float) -> float:
        """Return the mean of x'V^-1 x / x'x without `fraction` of the variants, from the most similar of `spectra`."""
        differences = np.abs(self._fractions[self._probe_groups[: len(spectra)]] - fraction)
        indices = np.flatnonzero(differences <= differences.min() + _MAX_FRACTION_DIFFERENCE).tolist()
        return _compute_precision(_pool_spectra([spectra[index] for index in indices]), ratio * (1 - fraction))

    def _calibrate_problem(self, problem: MixedModelProblem, rayleigh_quotient: float) -> SolverTask[Calibration]:
        initial_count = _get_probe_count(_INITIAL_CELL_COUNT, self._genotypes.n_samples)
        max_count = _get_probe_count(_MAX_CELL_COUNT, self._genotypes.n_samples)
        probes = self._start_probes(problem, initial_count, initial_count, initial_count)
        ratio, spectra = yield from self._solve_ratio(probes, rayleigh_quotient)
        errors = np.array(_estimate_probe_errors(spectra, ratio, problem.subspace.degrees_of_freedom))
        whole_count, variant_count = ((errors / _TARGET_ERROR) ** 2).clip(initial_count, max_count).astype(int).tolist()
        probes = self._start_probes(problem, whole_count, variant_count, initial_count)
        ratio, spectra = yield from self._solve_ratio(probes, rayleigh_quotient)
        precisions = [
            [self._compute_group_precision(kind, ratio, fraction) for kind in (spectra.variant, spectra.sign)]
            for fraction in self._fractions
        ]
        return Calibration(ratio, np.array(precisions))

    def calibrate_problems(self, rayleigh_quotients: np.ndarray) -> list[Calibration]:
        tasks = map(self._calibrate_problem, self._problems, rayleigh_quotients, strict=True)
        return self._solver.run_tasks(list(tasks))


def calibrate_scores(
    genotypes: Genotypes, groups: LocoGroups, problems: Sequence[MixedModelProblem], residuals: np.ndarray, seed: int
) -> list[Calibration]:
    """Calibrate each of `problems` on standardized `genotypes`. `residuals` (samples, problems) are their e."""
    rayleigh_quotients = np.mean(genotypes.correlate(residuals / np.linalg.norm(residuals, axis=0)) ** 2, axis=0)
    sample_count = genotypes.n_samples
    probe_count = 2 * _get_probe_count(_MAX_CELL_COUNT, sample_count) + _get_probe_count(
        _INITIAL_CELL_COUNT, sample_count
    )
    subspace_bytes = probe_count * (_PROBE_BYTES_PER_SAMPLE * sample_count + 2 * genotypes.n_variants)
    subspace_keys = list(dict.fromkeys(problem.subspace_key for problem in problems))
    calibrations: dict[int, Calibration] = {}
    for batch in genotypes.get_memory_budget().split_into_batches(len(subspace_keys), subspace_bytes):
        indices = [index for index, problem in enumerate(problems) if problem.subspace_key in subspace_keys[batch]]
        calibrator = _Calibrator(genotypes, groups, [problems[index] for index in indices], seed)
        calibrations.update(zip(indices, calibrator.calibrate_problems(rayleigh_quotients[indices]), strict=True))
    return [calibrations[index] for index in range(len(problems))]
