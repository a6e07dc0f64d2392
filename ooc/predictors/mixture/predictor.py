"""Bayesian regression on all variants, with a mixture-of-normals prior that each fit learns for itself."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, cast

import numpy as np

from ooc.engine.checkpoints.storage import load_or_compute_result
from ooc.engine.events import track_stage
from ooc.engine.memory.budget import MemoryBudget
from ooc.engine.session import get_memory_budget
from ooc.genotypes.annotations.reading import Annotations, read_annotations
from ooc.genotypes.view import Genotypes
from ooc.kernels.simd.vectors import LANES
from ooc.options.annotations import AnnotationOptions
from ooc.options.declare import IntegerParser, ListParser, NumberParser, declare_option, option_group
from ooc.phenotypes.design import PCS_TERM
from ooc.predictors.constant_variants import find_constant_variants
from ooc.predictors.costs import MinimumMemory, PredictorCost, TrainingSize
from ooc.predictors.enrichments import report_enrichments
from ooc.predictors.mixture.initialization import estimate_heritabilities
from ooc.predictors.mixture.problem import build_problem, estimate_problem_bytes
from ooc.predictors.mixture.scheduling import MixtureGroup, estimate_panel_bytes, solve_groups
from ooc.predictors.mixture.solutions import DRAW_COUNT, MixtureSolution
from ooc.predictors.mixture.solver import MixtureLane, MixtureSettings
from ooc.predictors.protocol import Fit, FitBatch, Predictor, TuningStep
from ooc.predictors.score_components import WeightPosterior
from ooc.predictors.trait_samples import FitGroup, group_by_training_samples, select_samples
from ooc.predictors.variant_weights import VariantWeights
from ooc.run_record import add_counts, get_logger
from ooc.stats.quantization import QuantizedMatrix

logger = get_logger(__name__)


def _get_weights(genotypes: Genotypes, solutions: Mapping[Fit, MixtureSolution], fit: Fit) -> VariantWeights:
    solution = solutions[fit]
    weights = VariantWeights(solution.weights)
    if solution.inclusion_probabilities is None or solution.deviations is None:
        return weights
    trait_genotypes = genotypes.select(fit.trait.is_observed)
    deviations = QuantizedMatrix.from_values(solution.deviations, axis=1)
    return weights.attach_components(
        WeightPosterior(trait_genotypes, solution.inclusion_probabilities, deviations, solution.genetic_variance)
    )


def _report_priors(solutions: Mapping[Fit, MixtureSolution], names: Sequence[str], alpha: float | None) -> None:
    """Report what each trait's outer fits, which hold out the fewest folds, learned. `names` are the annotations'."""
    for (trait, covariate_indices), adjacent_fits in itertools.groupby(
        solutions, lambda fit: (fit.trait, fit.covariate_indices)
    ):
        fits = list(adjacent_fits)
        min_held_out_count = min(len(fit.held_out_folds) for fit in fits)
        outer_solutions = [solutions[fit] for fit in fits if len(fit.held_out_folds) == min_held_out_count]
        is_adjusted = covariate_indices != trait.design.get_column_indices()
        model = (
            "mixture"
            if is_adjusted or all(column.term != PCS_TERM for column in trait.design.columns)
            else "mixture.unadj"
        )
        if alpha is None:
            logger.info(
                "%s, %s: alpha %.2f", trait.name, model, np.mean([solution.alpha for solution in outer_solutions])
            )
        report_enrichments(model, trait.name, names, [solution.enrichments for solution in outer_solutions])


@option_group
class Mixture(AnnotationOptions, Predictor):
    """Effects that are 0, or come from one of several normal distributions."""

    components: int = declare_option(6, "components of the prior, the first at 0; 1 is ridge", IntegerParser(1))
    alpha: Sequence[float] = declare_option(
        (),
        "a variant's variance per copy is its heterozygosity to this power; by default, each fit learns it",
        ListParser(NumberParser(-2, 1), max_length=16),
    )
    h2: float | None = declare_option(
        None, "heritability; by default, each fit's REML estimate", NumberParser(0, 1, inclusive=False)
    )
    tolerance: float = declare_option(
        0.01, "relative change of the fitted values at which a fit stops", NumberParser(0, 1, inclusive=False)
    )
    max_sweeps: int = declare_option(200, "maximum sweeps over the variants", IntegerParser(1))

    description: ClassVar[str] = "Bayesian mixture of small and large effects"
    cost: ClassVar[PredictorCost] = PredictorCost(pass_count=30, product_count=90, step_count=1)
    is_iterative: ClassVar[bool] = True
    can_pool_samples: ClassVar[bool] = True  # it selects each trait's samples itself, to solve the traits in parallel
    stack_priority: ClassVar[float] = 5
    is_adaptive: ClassVar[bool] = True

    @property
    def _annotation_sources(self) -> Sequence[object]:
        return cast("Sequence[object]", self.annotations)  # the option's parser returns a tuple

    def _get_comparison_key(self) -> tuple[object, ...]:
        """Return the settings, with tables of annotations represented by their `id`: they cannot be compared."""
        sources = tuple(source if isinstance(source, str) else id(source) for source in self._annotation_sources)
        return sources, self.components, tuple(self.alpha), self.h2, self.tolerance, self.max_sweeps

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mixture) and self._get_comparison_key() == other._get_comparison_key()

    def __hash__(self) -> int:
        return hash(self._get_comparison_key())

    @property
    def is_calibrated(self) -> bool:
        return len(self.alpha) <= 1

    @property
    def _alphas(self) -> Sequence[float | None]:
        return self.alpha or [None]

    def _read_annotations(self, genotypes: Genotypes) -> Annotations:
        """Return the annotations of the variants of `genotypes`. The files are read once for each source."""
        if not len(self._annotation_sources):
            return Annotations((), np.zeros((genotypes.n_variants, 0), np.float32))
        source = genotypes.source
        if id(source.variants) not in self._annotation_cache:
            annotations = read_annotations(self._annotation_sources, source.variants)
            self._annotation_cache[id(source.variants)] = source.variants, annotations
        _, annotations = self._annotation_cache[id(source.variants)]
        return Annotations(annotations.names, annotations.values[genotypes.variant_indices])

    @functools.cached_property
    def _annotation_cache(self) -> dict[int, tuple[object, Annotations]]:
        """By the `id` of a table of variants: that table, which keeps its `id` unique, and its annotations."""
        return {}

    def check_inputs(self, genotypes: Genotypes) -> None:
        self._read_annotations(genotypes)

    def _get_bytes_per_fit(
        self,
        sample_count: int,
        variant_count: int,
        column_count: int,
        fit_count: int,
        budget: MemoryBudget,
        *,
        needs_draws: bool,
    ) -> float:
        """Return the bytes of a fit's weights, plus its part of what the `fit_count` fits of a trait share."""
        design_bytes = 16 * sample_count * (column_count + 3)  # copied by `select_samples` and `build_problem`
        draw_bytes = 4 * DRAW_COUNT * len(self._alphas) * variant_count if needs_draws else 0
        shared_bytes = estimate_problem_bytes(variant_count, budget) + design_bytes + draw_bytes
        return 8 * len(self._alphas) * variant_count + shared_bytes / fit_count

    def estimate_memory(self, size: TrainingSize) -> MinimumMemory:
        panel_bytes = estimate_panel_bytes(size.observed_count, size.variant_count)
        fit_bytes = self._get_bytes_per_fit(
            size.sample_count,
            size.variant_count,
            size.design_column_count,
            size.fit_count,
            get_memory_budget(),
            needs_draws=size.needs_weights,
        )
        return MinimumMemory(work_bytes=panel_bytes, batch_bytes=size.fit_count * fit_bytes + panel_bytes)

    def iterate_steps(self, batch: FitBatch) -> Iterator[TuningStep]:
        genotypes = batch.genotypes
        annotations = self._read_annotations(genotypes)
        settings = MixtureSettings(self.components, self.tolerance, self.max_sweeps, batch.seed)
        fit_count = min(len(list(fits)) for _, fits in itertools.groupby(batch.fits, lambda fit: fit.trait))
        column_count = batch.fits[0].trait.design.matrix.shape[1]
        needs_draws = any(not fit.held_out_folds for fit in batch.fits)
        fit_bytes = self._get_bytes_per_fit(
            genotypes.n_samples,
            genotypes.n_variants,
            column_count,
            fit_count,
            genotypes.get_memory_budget(),
            needs_draws=needs_draws,
        )
        for sub_batch in batch.split_by_memory(fit_bytes):
            groups = group_by_training_samples(sub_batch.fits)
            for group in groups:
                group.fits.sort(key=lambda fit: fit.is_inner)  # a panel of only inner fits finishes sooner
            dependencies = genotypes.stripes, groups, annotations.values, settings, self.alpha, self.h2
            solve = functools.partial(self._solve_groups, genotypes, groups, annotations.values, settings)
            all_solutions = load_or_compute_result("mixture", dependencies, solve)
            fits = [fit for group in groups for fit in group.fits]
            tolerances = [settings.adapt_to_fit(fit).tolerance for fit in fits for _ in self._alphas]
            self._log_convergence(all_solutions, tolerances)
            for alpha_index, alpha in enumerate(self._alphas):
                solutions = dict(zip(fits, all_solutions[alpha_index :: len(self._alphas)], strict=True))
                _report_priors({fit: solutions[fit] for fit in sub_batch.fits}, annotations.names, alpha)
                scores = {}
                for batch_slice in genotypes.get_memory_budget().split_into_batches(
                    len(fits), 32 * genotypes.n_samples + 8 * genotypes.n_variants, LANES
                ):
                    values = genotypes.combine(np.column_stack([solutions[fit].weights for fit in fits[batch_slice]]))
                    for fit, column in zip(fits[batch_slice], values.T, strict=True):
                        scores[fit] = fit.summarize_score(column, int(np.count_nonzero(solutions[fit].weights)))
                setting = {"alpha": "learned" if alpha is None else alpha}
                yield TuningStep(setting, scores, functools.partial(_get_weights, genotypes, solutions))

    def _solve_groups(
        self, genotypes: Genotypes, groups: Sequence[FitGroup], annotations: np.ndarray, settings: MixtureSettings
    ) -> list[MixtureSolution]:
        """Return a solution for each fit in `groups` and each alpha, with alpha varying fastest."""
        with track_stage("Starting the mixture"):
            selections = [select_samples(genotypes, *group) for group in groups]
            # REML may use all the work memory, so it runs before any Gram matrix is held.
            all_lanes = [self._build_lanes(*selection, settings.seed) for selection in selections]
            prepared_groups = []
            for (group_genotypes, fits), lanes in zip(selections, all_lanes, strict=True):
                # The axes double the prior variance along themselves, which ridge must not have.
                problem = build_problem(
                    group_genotypes, fits[0].covariates, annotations, settings.seed, use_axes=not settings.is_ridge
                )
                prepared_groups.append(MixtureGroup(group_genotypes, problem, lanes))
        with track_stage("Fitting the mixture"):
            return solve_groups(prepared_groups, settings)

    def _build_lanes(self, genotypes: Genotypes, fits: Sequence[Fit], seed: int) -> list[MixtureLane]:
        """Return a lane for each of `fits` and each alpha, with alpha varying fastest."""
        h2 = [self.h2] * len(fits) if self.h2 else estimate_heritabilities(genotypes, fits, seed)
        constant_variants = find_constant_variants(genotypes, fits)
        return [
            MixtureLane(fit, heritability, alpha, constant_variants[fit])
            for fit, heritability in zip(fits, h2, strict=True)
            for alpha in self._alphas
        ]

    def _log_convergence(self, solutions: Sequence[MixtureSolution], tolerances: Sequence[float]) -> None:
        pass_counts = [solution.pass_count for solution in solutions]
        logger.info(f"mixture: sweeps for a fit: {np.median(pass_counts):.0f} typically, {max(pass_counts)} at most")
        unconverged_changes = [
            solution.relative_change
            for solution, tolerance in zip(solutions, tolerances, strict=True)
            if not solution.relative_change <= tolerance
        ]
        if unconverged_changes:
            logger.warning(
                f"mixture: {len(unconverged_changes)} of {len(solutions)} fits did not converge in "
                f"{self.max_sweeps} sweeps: their fitted values still changed by up to {max(unconverged_changes):.2g}. "
                "Raise mixture.max_sweeps."
            )
            add_counts({"mixture fits not converged": len(unconverged_changes)})
