"""The parts of a training plan that depend on records or a pedigree: its models, and the folds of the records."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ooc.formats.samples.sample_ids import IS_GENOTYPED
from ooc.genotypes.pedigree_samples import get_genotyped_mask, has_pedigree
from ooc.genotypes.view import Genotypes
from ooc.options.commands import FitOptions, TrainingOptions
from ooc.phenotypes.design import Trait
from ooc.phenotypes.reading import PhenotypeData
from ooc.phenotypes.records import ALWAYS_TRAINS
from ooc.predictors.model_specs import MODELS, ModelSpec, build_model_specs
from ooc.predictors.record_effects import compute_record_offsets
from ooc.validation.evaluation.notes import Note, NoteTopic
from ooc.validation.training.baselines import Baselines


def resolve_record_specs(
    specs: Sequence[ModelSpec], genotypes: Genotypes, phenotypes: PhenotypeData, options: TrainingOptions
) -> list[ModelSpec]:
    """Return the `specs` for `phenotypes` with records. A pedigree also changes the default models."""
    from ooc.predictors.record_specs import adapt_specs, choose_pedigree_models  # slow to import

    records = phenotypes.records
    assert records is not None
    uses_pedigree = has_pedigree(genotypes)
    if uses_pedigree and not options.model and not (options.settings or {}).get(MODELS):
        genotyped_fraction = get_genotyped_mask(genotypes)[np.unique(records.sample_indices)].mean()
        names = choose_pedigree_models(specs, genotyped_fraction, isinstance(options, FitOptions))
        original_specs = {spec.name: spec for spec in specs if spec.predictor}
        specs = [original_specs.get(spec.name, spec) for spec in build_model_specs(names, options.settings)]
    return adapt_specs(specs, has_pedigree=uses_pedigree, has_plain_records=records.is_plain)


def assign_record_folds(
    trait: Trait, genotypes: Genotypes, labels: pd.Categorical, used_labels: pd.Index, seed: int
) -> Trait:
    """Give the records of `trait` the fold `labels` of their samples, as indices of `used_labels`.

    Ungenotyped animals without a fold always train. Samples of the genotype file without one are left out.
    """
    if trait.records is None:
        return trait
    fold_indices = labels.set_categories(used_labels).codes.astype(np.int64)
    is_used = fold_indices >= 0
    if has_pedigree(genotypes):
        is_used |= ~genotypes.samples[IS_GENOTYPED].to_numpy()
    fold_indices[fold_indices < 0] = ALWAYS_TRAINS
    return replace(trait, records=trait.records.assign_folds(fold_indices, is_used, genotypes.sample_indices, seed))


def subtract_record_offsets(predictions: pd.DataFrame, baselines: Baselines) -> None:
    """Remove each fold's record-level effects, in place, from the observed and predicted values of one trait."""
    trait = baselines.trait
    if not trait.has_record_effects:
        return
    offsets = np.zeros(len(trait.values))
    for fold, rows in enumerate(baselines.rows):
        if len(rows):
            offsets[rows] = compute_record_offsets(trait, (fold,))[rows]
    predictions.loc[:, "observed":] -= offsets[trait.is_observed, None]


def describe_records(phenotypes: PhenotypeData, has_ungenotyped: bool) -> list[Note]:
    """Return the summary's sentences on what is observed and what was checked, if there are records or a pedigree."""
    notes = []
    if phenotypes.records is not None and not phenotypes.records.is_plain:
        text = (
            "A sample's observed value is the weighted mean of its records, less any record-level covariates and "
            "random effects as estimated from its training set. Accuracy is measured against that mean, with each "
            "sample counted once, so it is higher than for a single record."
        )
        notes.append(Note(text))
    if has_ungenotyped:
        text = (
            "Relatives were not checked from the genotypes, which some animals lack. The model pedigree shows the "
            "accuracy that family alone gives, and group_metrics.tsv that of genotyped and ungenotyped animals."
        )
        notes.append(Note(text, NoteTopic.RELATIVES))
    return notes
