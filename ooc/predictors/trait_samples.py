"""Fitting each trait on its own samples, so that the other traits of a run cannot change its result.

A batch has a row for every sample with any of the traits. Rows that lack a trait have no weight in its fits, but they
would still enter statistics of the genotypes, such as LD, and change the order of float32 sums. An iterative solver
amplifies that rounding up to its tolerance, which is enough for tuning to select another penalty.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ooc.errors import InputError
from ooc.genotypes.pedigree_samples import get_genotyped_mask, has_pedigree, select_genotyped
from ooc.genotypes.view import Genotypes
from ooc.predictors.protocol import Fit, FitBatch, FitScore, Folds, Predictor, TuningStep
from ooc.predictors.variant_weights import VariantWeights


def group_by_samples(fits: Sequence[Fit]) -> list[list[Fit]]:
    """Group the `fits` whose traits have the same design and are observed in the same samples."""
    groups: dict[tuple[int, bytes], list[Fit]] = {}
    for trait, trait_fits in itertools.groupby(fits, lambda fit: fit.trait):
        groups.setdefault((id(trait.design), np.packbits(trait.is_observed).tobytes()), []).extend(trait_fits)
    return list(groups.values())


class FitGroup(NamedTuple):
    """Fits with the same design and covariates, which train on the same samples between them."""

    fits: list[Fit]
    sample_mask: np.ndarray


def group_by_training_samples(fits: Sequence[Fit]) -> list[FitGroup]:
    """Group `fits` by what their LD depends on. Samples that only test a trait, as with --test, are left out of it."""
    groups: dict[tuple[int, tuple[int, ...], bytes], FitGroup] = {}
    for (trait, covariate_indices), adjacent_fits in itertools.groupby(
        fits, lambda fit: (fit.trait, fit.covariate_indices)
    ):
        trait_fits = list(adjacent_fits)
        mask = functools.reduce(np.logical_or, (fit.candidate_mask for fit in trait_fits))
        key = id(trait.design), covariate_indices, np.packbits(mask).tobytes()
        groups.setdefault(key, FitGroup([], mask)).fits.extend(trait_fits)
    return list(groups.values())


def select_samples(genotypes: Genotypes, fits: Sequence[Fit], mask: np.ndarray) -> tuple[Genotypes, Sequence[Fit]]:
    """Restrict `genotypes` and `fits`, which share one design, to the samples in `mask`."""
    if mask.all():
        return genotypes, fits
    design = fits[0].trait.design.select_rows(mask)
    folds = Folds.from_fold_indices(fits[0].folds.fold_indices[mask], fits[0].folds.labels)
    traits = {trait: replace(trait, values=trait.values[mask], design=design) for trait in {fit.trait for fit in fits}}
    return genotypes.select(mask), [replace(fit, trait=traits[fit.trait], folds=folds) for fit in fits]


def _expand_score(score: FitScore, is_observed: np.ndarray) -> FitScore:
    """Insert 0 into `score.held_out` for the held-out rows where `is_observed` is false."""
    held_out = np.zeros(len(is_observed), score.held_out.dtype)
    held_out[is_observed] = score.held_out
    return score._replace(held_out=held_out)


def _get_weights(
    get_weights: Callable[[Fit], VariantWeights], subset_fits: Mapping[Fit, Fit], fit: Fit
) -> VariantWeights:
    return get_weights(subset_fits[fit])


def _run_on_samples(
    iterate_steps: Callable[[FitBatch], Iterator[TuningStep]], batch: FitBatch, is_observed: np.ndarray
) -> Iterator[TuningStep]:
    """Yield the steps of `batch` restricted to the samples in the mask `is_observed`. The others get a score of 0."""
    if is_observed.all():
        yield from iterate_steps(batch)
        return
    genotypes, fits = select_samples(batch.genotypes, batch.fits, is_observed)
    subset_fits = dict(zip(batch.fits, fits, strict=True))
    original_fits = dict(zip(fits, batch.fits, strict=True))

    def is_path_active(fit: Fit, path: Hashable) -> bool:
        return batch.is_path_active(original_fits[fit], path)

    for step in iterate_steps(replace(batch, genotypes=genotypes, fits=fits, is_path_active=is_path_active)):
        scores = {
            original_fits[fit]: _expand_score(score, is_observed[original_fits[fit].test_indices])
            for fit, score in step.scores.items()
        }
        get_weights = step.get_weights and functools.partial(_get_weights, step.get_weights, subset_fits)
        yield step._replace(scores=scores, get_weights=get_weights)


def _run_on_genotyped(predictor: Predictor, batch: FitBatch) -> Iterator[TuningStep]:
    """Run `predictor` without the pedigree, on a `batch` of genotyped samples."""
    for fit in batch.fits:
        if (training_count := int(fit.candidate_mask.sum())) < len(fit.covariate_indices) + 2:
            raise InputError(
                f"{fit.trait.name}: a training set has {training_count} genotyped samples with a record, too few for a "
                "model without the pedigree. Use --model gblup,pedigree."
            )
    return run_on_trait_samples(predictor, replace(batch, genotypes=select_genotyped(batch.genotypes)))


def run_on_trait_samples(predictor: Predictor, batch: FitBatch) -> Iterator[TuningStep]:
    """Yield the steps of `predictor`, restricting each trait to its observed samples unless `can_pool_samples`."""
    if has_pedigree(batch.genotypes) and not predictor.unwrap().uses_ungenotyped:
        iterate_steps = functools.partial(_run_on_genotyped, predictor)
        yield from _run_on_samples(iterate_steps, batch, get_genotyped_mask(batch.genotypes))
        return
    if predictor.can_pool_samples or predictor.unwrap().is_multitrait:
        yield from predictor.iterate_steps(batch)
        return
    for fits in group_by_samples(batch.fits):
        yield from _run_on_samples(predictor.iterate_steps, replace(batch, fits=fits), fits[0].trait.is_observed)
