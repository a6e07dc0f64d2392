"""Adapt model specs to records and to a pedigree, where `gblup` and `pedigree` become record-level mixed models."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from ooc.errors import InputError
from ooc.phenotypes.design import PCS_TERM
from ooc.predictors.blup.animal_model import PedigreeBlup, RecordGblup, SingleStepGblup
from ooc.predictors.blup.gblup import Gblup
from ooc.predictors.blup.pedigree import Pedigree
from ooc.predictors.model_specs import ANCESTRY, STACK, ModelSpec
from ooc.predictors.protocol import Predictor
from ooc.predictors.wrappers import PerTraitPredictor, PredictorWrapper
from ooc.run_record import get_logger

logger = get_logger(__name__)

_MIN_GENOTYPED_FRACTION = 0.9  # of the phenotyped samples, for models without the pedigree to stay in the default set


def _replace_predictor(predictor: Predictor, has_pedigree: bool) -> Predictor:
    """Return the record-level form of `predictor`, or of the one that it wraps, if it has one."""
    if isinstance(predictor, PerTraitPredictor):
        by_trait = tuple(
            (trait, _replace_predictor(inner, has_pedigree)) for trait, inner in predictor.trait_predictors
        )
        return replace(predictor, inner=by_trait[0][1], trait_predictors=by_trait)
    if isinstance(predictor, PredictorWrapper):
        return replace(predictor, inner=_replace_predictor(predictor.inner, has_pedigree))
    if type(predictor) is Gblup and predictor.fixed and has_pedigree:
        raise InputError("gblup.fixed cannot be used with --pedigree: ungenotyped animals have no calls to fit.")
    if type(predictor) is Gblup and not predictor.fixed:
        return (SingleStepGblup if has_pedigree else RecordGblup)(predictor.h2, predictor.method, predictor.probes)
    if isinstance(predictor, Pedigree) and has_pedigree:
        if predictor.threshold is not None:
            raise InputError("pedigree.threshold applies to relationships from genotypes. Omit it, or --pedigree.")
        return PedigreeBlup(predictor.h2)
    return predictor


def choose_pedigree_models(specs: Sequence[ModelSpec], genotyped_fraction: float, is_final: bool) -> list[str]:
    """Return the default models with a pedigree, given the default `specs` without one. `is_final` is set by `fit`."""
    if is_final and not any(spec.is_external for spec in specs):
        return ["gblup"]
    other_names = [
        spec.name
        for spec in specs
        if spec.predictor and (spec.is_external or genotyped_fraction >= _MIN_GENOTYPED_FRACTION)
    ]
    return list(dict.fromkeys([ANCESTRY, "pedigree", "gblup", *other_names, STACK]))


def adapt_specs(specs: Sequence[ModelSpec], *, has_pedigree: bool, has_plain_records: bool) -> list[ModelSpec]:
    """Return `specs` with record-level mixed models, and say which other models see less of the data.

    `has_plain_records` means one record for each sample, without weights or random effects.
    """
    replace_predictor = functools.cache(functools.partial(_replace_predictor, has_pedigree=has_pedigree))
    adapted_specs = []
    sample_level_names = []
    for spec in specs:
        predictor = spec.predictor and replace_predictor(spec.predictor)
        adapted = replace(spec, predictor=predictor)
        if predictor and not isinstance(predictor.unwrap(), RecordGblup):
            sample_level_names.append(spec.name)
        elif has_pedigree and spec.name in ("gblup", "pedigree") and spec.added_terms == (PCS_TERM,):
            # In a pedigree the leading PCs are families, whose differences are part of the breeding values.
            adapted = replace(adapted, adjusted_terms=(), added_terms=())
        adapted_specs.append(adapted)
    if sample_level_names and not has_plain_records:
        logger.warning(
            f"{', '.join(sample_level_names)}: trained on each sample's weighted and adjusted mean, with equal weight "
            "for every sample. gblup is fitted to the records themselves."
        )
    if sample_level_names and has_pedigree:
        logger.warning(
            f"{', '.join(sample_level_names)}: trained on the genotyped samples, without the pedigree. "
            "Ungenotyped animals get a score of 0."
        )
    return adapted_specs
