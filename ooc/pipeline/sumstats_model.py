"""Build a model from GWAS summary statistics and reference genotypes, without phenotypes."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.genotypes.annotations.reading import read_annotations
from ooc.genotypes.view import Genotypes
from ooc.models.equation import Equation
from ooc.models.extensions import EquationExtension
from ooc.models.model import Model
from ooc.options.commands import FitOptions
from ooc.options.sumstats import GwasSource
from ooc.pipeline.job_context import plan_memory
from ooc.pipeline.model_extensions import convert_posterior
from ooc.pipeline.population_structure import PopulationStructure, build_panel_structure, open_panel
from ooc.pipeline.score_calibration import assign_segments, estimate_score_distribution
from ooc.predictors.sumstats.estimation import estimate_weights
from ooc.run_record import get_job_record
from ooc.stats.qc.filters import apply_qc_filters
from ooc.stats.regression import solve_normal_equations

_MODEL_NAME = "sumstats"
_MAX_PC_VARIANTS = 30_000  # PCs only calibrate `z`, for which an evenly spaced subset suffices
_FILE_SUFFIXES = re.compile(r"(\.(b?gz|zst|bz2|xz|zip|tsv|csv|txt|vcf|xlsx|sumstats|regenie|fastGWA))+$")
_PHENOTYPE_OPTIONS = ("covar", "covar_file", "trim", "prevalence", "random", "record_weights", "pedigree")


def _is_set(value: object) -> bool:
    return value is not None and not (isinstance(value, tuple) and not value)


def check_sumstats_options(options: FitOptions) -> None:
    """Raise InputError if `options`, which have no phenotypes, ask for something that needs them."""
    other_models = [name for name in options.model if name.partition(".")[0] != _MODEL_NAME]
    if other_models or _is_set(options.weights):
        name = other_models[0] if other_models else "external"
        raise InputError(f"The model {name} needs --pheno. Without phenotypes, only {_MODEL_NAME} can be fitted.")
    if option_name := next((name for name in _PHENOTYPE_OPTIONS if _is_set(getattr(options, name))), None):
        raise InputError(f"--{option_name.replace('_', '-')} has no effect without --pheno.")
    if not isinstance(options.pcs, int):
        raise InputError("Without --pheno, --pcs must be a number.")
    if options.trait and len(options.trait) != len(options.list_gwas_sources()):
        raise InputError("Without --pheno, --trait names the scores. Give one name for each file of --sumstats.")


def _name_traits(options: FitOptions) -> list[str]:
    """Return the name of each GWAS's equation: from --trait, or else its file's name without suffixes."""
    if options.trait:
        return list(options.trait)

    def get_stem(source: GwasSource) -> str:
        is_file = isinstance(source.table, str | Path)
        return (is_file and _FILE_SUFFIXES.sub("", Path(source.table).name)) or "gwas"

    stems = [get_stem(source) for source in options.list_gwas_sources()]
    counts = Counter(stems)
    return [f"{stem}_{index + 1}" if counts[stem] > 1 else stem for index, stem in enumerate(stems)]


def _compute_pcs(cohort: Genotypes, options: FitOptions) -> tuple[np.ndarray, np.ndarray]:
    """Return PCs with variance 1, (samples, PCs), and their loadings per copy of ALT, float32 (variants, PCs)."""
    assert isinstance(options.pcs, int)
    panel = open_panel(options)
    if isinstance(panel, Genotypes):
        panel = build_panel_structure(panel, cohort, options).pc_loadings
    variant_indices = np.arange(0, cohort.n_variants, 1 if panel else -(-cohort.n_variants // _MAX_PC_VARIANTS))
    pc_count = options.pcs if panel else min(options.pcs, cohort.n_samples // 10, len(variant_indices) // 10)
    loadings = np.zeros((cohort.n_variants, pc_count), np.float32)
    if not pc_count:
        return np.empty((cohort.n_samples, 0)), loadings
    structure = PopulationStructure(cohort.select(variants=variant_indices), options, pc_count, options.seed, panel)
    pcs = structure.scores.to_numpy(float)
    deviations = np.where(pcs.std(axis=0) > 0, pcs.std(axis=0), 1)
    linear_pcs = structure.linear_pcs
    loadings[variant_indices[linear_pcs.variant_indices]] = linear_pcs.per_alt / deviations
    return (pcs - pcs.mean(axis=0)) / deviations, loadings


def _expand_to_source(cohort: Genotypes, values: np.ndarray) -> np.ndarray:
    """Return `values` (variants of `cohort`, columns) with a row of zeros for each other variant of its source."""
    expanded = np.zeros((len(cohort.source.variants), values.shape[1]), values.dtype, order="F")
    expanded[cohort.variant_indices] = values
    return expanded


def _build_variant_table(cohort: Genotypes) -> pd.DataFrame:
    """Return `Model.variants` with a row for each variant of the source of `cohort`."""
    frequency = np.full(len(cohort.source.variants), np.nan)
    frequency[cohort.variant_indices] = cohort.center / 2
    variants = cohort.source.variants[["chrom", "pos", "id", "alt", "ref"]].assign(frequency=frequency)
    return variants.rename(columns={"alt": "effect", "ref": "other"})


def fit_sumstats_model(genotypes: Genotypes, options: FitOptions) -> Model:
    """Return a model with an equation for each GWAS of `options`, on the variants of `genotypes` that pass the filters.

    A score has the units of its GWAS's effects. `z` compares a sample with those of `genotypes`.
    """
    plan_memory(genotypes, options)
    cohort = apply_qc_filters(genotypes, options)
    annotations = read_annotations(options.annotations, cohort.variants)
    all_weights = estimate_weights(options.list_gwas_sources(), cohort, cohort, annotations, options.seed)

    pcs, pc_loadings = _compute_pcs(cohort, options)
    centered = cohort.with_scaling(cohort.center, np.ones(cohort.n_variants))
    pc_effects = np.zeros_like(pc_loadings)
    if pcs.shape[1]:
        pc_effects[:] = solve_normal_equations(pcs.T @ pcs, centered.correlate(pcs).T).T
    segments = assign_segments(cohort.variants)
    score_weights = np.empty((cohort.n_variants, len(all_weights)), order="F")
    equations = []
    for column, trait_name, weights in zip(score_weights.T, _name_traits(options), all_weights, strict=True):
        column[:] = weights.standardized * cohort.scale
        mean_weights = pc_loadings @ (column @ pc_effects)
        equations.append(
            Equation(
                intercept=0.0,
                slopes={},
                categories={},
                trait=trait_name,
                model=_MODEL_NAME,
                binary=False,
                samples=round(weights.sample_size),
                pc_slopes=(0.0,) * pcs.shape[1],
                distribution=estimate_score_distribution(centered, segments, column, mean_weights, pcs, []),
            )
        )
    return Model(
        _build_variant_table(cohort),
        _expand_to_source(cohort, score_weights),
        _expand_to_source(cohort, pc_loadings),
        _expand_to_source(cohort, pc_effects),
        tuple(equations),
        options.build,
        ploidy=cohort.ploidy,
        input_paths=frozenset(get_job_record().input_paths),
        extensions=tuple(
            EquationExtension(posterior=convert_posterior(weights.build_posterior())) for weights in all_weights
        ),
    ).drop_unused_variants()
