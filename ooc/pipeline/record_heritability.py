"""`reml` on records or with a pedigree: the variance of each effect of the record-level mixed model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ooc.engine.events import track_stage
from ooc.genotypes.pedigree_samples import get_genotyped_mask, has_pedigree, select_genotyped
from ooc.genotypes.view import Genotypes
from ooc.options.commands import RemlOptions
from ooc.options.heritability import AUTO, EXACT, MATRIX_FREE
from ooc.phenotypes.design import Trait
from ooc.phenotypes.reading import PhenotypeData
from ooc.phenotypes.records import TraitRecords
from ooc.pipeline.heritability import build_liability_columns, correlate_traits, find_used_samples
from ooc.pipeline.pc_adjustment import prepare_adjusted_cohort
from ooc.pipeline.pedigree_cohort import restore_ungenotyped
from ooc.predictors.blup.animal_model import MAX_EXACT_FINAL_RECORDS, RecordModel, SampleRelationships
from ooc.predictors.blup.record_covariance import PERMANENT_EFFECT, RANDOM_PREFIX
from ooc.predictors.record_effects import compute_record_offsets
from ooc.run_record import get_logger
from ooc.stats.mixed_model.covariance import RecordOperator
from ooc.stats.mixed_model.equations import ComponentProblem
from ooc.stats.mixed_model.lanczos import Subspace
from ooc.stats.mixed_model.variance_components import ComponentFit, fit_variance_components

logger = get_logger(__name__)

_MAX_PROBE_COUNT = 31
_MIN_PROBE_COUNT = 3
_PROBE_RECORDS = 1_000_000  # probes times records: with more records the standard error is small anyway
_BOUNDARY_FRACTION = 1e-4  # of the total variance
_CONFOUNDING_TOLERANCE = 1e-5  # relative residual of a random effect on the fixed effects


def _prepare_cohort(
    genotypes: Genotypes, phenotypes: PhenotypeData, options: RemlOptions
) -> tuple[Genotypes, PhenotypeData]:
    """Filter the genotyped samples and add PCs. With a pedigree, whose leading PCs are families, by default none."""
    if not has_pedigree(genotypes):
        return prepare_adjusted_cohort(genotypes, phenotypes, options, standard_filters=True)
    options = replace(options, pcs=0) if options.pcs is None else options
    genotyped_phenotypes = phenotypes.select_rows(np.flatnonzero(get_genotyped_mask(genotypes)))
    filtered = prepare_adjusted_cohort(
        select_genotyped(genotypes), genotyped_phenotypes, options, standard_filters=True
    )
    return restore_ungenotyped(genotypes, phenotypes, *filtered)


def _drop_confounded_effects(trait_records: TraitRecords) -> TraitRecords:
    """Return `trait_records` without the random effects that the fixed effects span: REML cannot see their variance."""
    records = trait_records.records
    design = trait_records.build_fixed_design(trait_records.sample_design)
    subspace = Subspace(np.ones(len(design), bool), design)
    groups = {}
    for term, levels in records.groups.items():
        # If random values of the levels are in the span, then with probability 1 all values are.
        values = np.random.default_rng(0).standard_normal(levels.max() + 1)[levels]
        if np.linalg.norm(subspace.project(values)) > _CONFOUNDING_TOLERANCE * np.linalg.norm(values):
            groups[term] = levels
        else:
            logger.warning(
                f"{trait_records.trait_name}: --random {term} is left out, because the mean and the covariates "
                "already fit each of its levels"
            )
    return replace(trait_records, records=replace(records, groups=groups))


def _fit_trait(trait: Trait, record_model: RecordModel, options: RemlOptions) -> ComponentFit:
    records = record_model.trait_records
    problem = ComponentProblem(trait.name, records.values, records.build_fixed_design(trait.design.matrix))
    method = options.method
    if method == AUTO:
        method = EXACT if record_model.is_small(MAX_EXACT_FINAL_RECORDS) else MATRIX_FREE
    default_probe_count = int(np.clip(_PROBE_RECORDS // len(records.values), _MIN_PROBE_COUNT, _MAX_PROBE_COUNT))
    probe_count = options.probes or default_probe_count
    return fit_variance_components(record_model.model, [problem], options.seed, "REML", method, probe_count)[0]


def _compute_fraction(variances: np.ndarray, covariance: np.ndarray, is_included: np.ndarray) -> tuple[float, float]:
    """Return the fraction of sum(`variances`) in the mask `is_included`, and its standard error by the delta method."""
    fraction = variances[is_included].sum() / variances.sum()
    gradient = (is_included - fraction) / variances.sum()
    return float(fraction), float(np.sqrt(max(gradient @ covariance @ gradient, 0)))


def _build_row(trait: Trait, record_model: RecordModel, estimate: ComponentFit) -> dict[str, Any]:
    """Return the row of .reml.tsv for `trait`. h2 is the genetic fraction of the variance of a record of weight 1."""
    names = [*record_model.model.effects, "residual"]
    record_count = record_model.model.row_count
    scales = np.ones(len(names))
    scales[0] = record_model.compute_genetic_scale(np.ones(record_count, bool))
    variances = estimate.variances * scales
    covariance = estimate.compute_sampling_covariance() * np.outer(scales, scales)
    is_genetic = np.arange(len(names)) == 0
    h2, se = _compute_fraction(variances, covariance, is_genetic)
    row = {
        "trait": trait.name,
        "n": int(trait.is_observed.sum()),
        "h2": h2,
        "se": se,
        "mc_error": se / np.sqrt(estimate.probe_count + 1) if estimate.probe_count else 0.0,
        "vg": estimate.variances[0],
        "ve": estimate.variances[-1],
        "h2_unscaled": estimate.variances[0] / estimate.variances.sum(),
        "mean_diagonal": scales[0],
        "method": MATRIX_FREE if estimate.probe_count else EXACT,
        "probes": estimate.probe_count,
        "steps": estimate.iteration_count,
        "records": record_count,
    }
    for index, name in enumerate(names[1:-1], 1):
        row[f"v_{name.removeprefix(RANDOM_PREFIX)}"] = variances[index]
        row[f"se_v_{name.removeprefix(RANDOM_PREFIX)}"] = np.sqrt(covariance[index, index])
    if PERMANENT_EFFECT in names:
        is_repeated = is_genetic | (np.array(names) == PERMANENT_EFFECT)
        row["repeatability"], row["se_repeatability"] = _compute_fraction(variances, covariance, is_repeated)
    notes = [] if estimate.converged else ["REML did not converge"]
    notes += [
        f"the {name.removeprefix(RANDOM_PREFIX)} variance is at its lower limit, where standard errors are only a guide"
        for name, variance in zip(names, variances, strict=True)
        if variance < _BOUNDARY_FRACTION * variances.sum()
    ]
    if notes:
        logger.warning(f"{trait.name}: {'. '.join(notes)}")
    return row | {"note": ". ".join(notes) or None}


def _correlate_adjusted_means(
    traits: Sequence[Trait], relationships: SampleRelationships, options: RemlOptions
) -> pd.DataFrame | None:
    """Return the genetic correlations of the samples' adjusted means, given the genetic covariance of the samples."""
    means = [replace(trait, values=trait.values - compute_record_offsets(trait, ()), records=None) for trait in traits]
    operator = RecordOperator(relationships.operator, relationships.level_indices[find_used_samples(traits)])
    return correlate_traits(means, operator, options)


def estimate_record_heritability(
    genotypes: Genotypes,
    phenotypes: PhenotypeData,
    options: RemlOptions,
    prevalences: Mapping[str, float | None],
    *,
    with_correlations: bool = False,
) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """Return the tables of `estimate_heritability`, with the genetic covariance G or, given a pedigree, H."""
    genotypes, phenotypes = _prepare_cohort(genotypes, phenotypes, options)
    traits = phenotypes.build_traits()
    relationships = SampleRelationships.from_genotypes(genotypes, True, len(traits))
    rows = []
    with track_stage("REML"):
        for trait in traits:
            assert trait.records is not None
            record_model = RecordModel(_drop_confounded_effects(trait.records), relationships)
            row = _build_row(trait, record_model, _fit_trait(trait, record_model, options))
            rows.append(row | build_liability_columns(trait, row["h2"], row["se"], prevalences.get(trait.name)))
    table = pd.DataFrame(rows)
    has_pairs = with_correlations and len(traits) > 1
    correlations = _correlate_adjusted_means(traits, relationships, options) if has_pairs else None
    return table[[*table.columns.drop("note"), "note"]], correlations
