"""Apply the extensions of a model to samples: the terms that are not weights, `score_sd` and `reliability`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ooc.engine.events import track_stage
from ooc.genotypes.variants.matching import VariantMatch
from ooc.genotypes.view import Genotypes
from ooc.models.extensions import EquationExtension, PosteriorDraws, ReliabilityForm
from ooc.models.model import Model
from ooc.models.sample_effects import SampleEffectsTerm, find_sample_rows
from ooc.models.sample_scores import SampleScores, pad_rows
from ooc.models.variant_scaling import AlignedGenotypes, VariantScaling
from ooc.run_record import get_logger
from ooc.stats.reliability.design import compute_squared_norms

logger = get_logger(__name__)

_MIN_RETAINED_VARIANCE = 0.5  # as a fraction: `stack_gain` is a noisy average over samples


class ExtendedScores(NamedTuple):
    """One equation's values for each sample, on the link scale. NaN marks an undefined value."""

    added_score: np.ndarray  # of the terms that are not weights
    error_variance: np.ndarray
    reliability: np.ndarray

    def replace_rows(self, mask: np.ndarray, replacement: ExtendedScores) -> ExtendedScores:
        """Return a copy with `replacement` in the rows of `mask`, which may append rows."""
        padded = ExtendedScores(*(pad_rows(array, len(mask)) for array in self))
        for array, values in zip(padded, replacement, strict=True):
            array[mask] = values
        return padded


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.divide(numerator, denominator, out=np.zeros(len(numerator)), where=denominator > 0)


class _Evaluator:
    """Evaluates extensions on `genotypes`, of which `match` and `call_rate` describe the observed part."""

    def __init__(self, genotypes: Genotypes, match: VariantMatch, call_rate: np.ndarray) -> None:
        self._genotypes = genotypes
        self._match = match
        self._call_rate = np.nan_to_num(call_rate)
        self._squared_norms: dict[tuple[bytes, ...], np.ndarray] = {}

    def _align(self, scaling: VariantScaling) -> tuple[AlignedGenotypes, np.ndarray, np.ndarray]:
        """Return the aligned genotypes, each sample's z'z, and the fraction of the variants at which it has a call."""
        aligned = scaling.align_genotypes(self._genotypes, self._match)
        key = scaling.rows.tobytes(), scaling.center.tobytes(), scaling.scale.tobytes()
        if key not in self._squared_norms:
            self._squared_norms[key] = compute_squared_norms(aligned.genotypes)
        return aligned, self._squared_norms[key], scaling.compute_matched_fraction(self._match) * self._call_rate

    def _evaluate_form(self, form: ReliabilityForm) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's reliability, and its genetic variance over all variants."""
        aligned, norms, observed_fraction = self._align(form.scaling)
        matched_fraction = form.scaling.compute_matched_fraction(self._match)
        tail_gain = form.tail_gain * matched_fraction  # like a training sample's value, it was fitted with all variants
        explained = tail_gain * norms
        for columns, projections in aligned.iterate_products(form.basis):
            explained += np.square(projections, out=projections) @ (form.gains[columns] - tail_gain)
        reliability = _divide(explained, norms).clip(0, 1)
        if lookup := form.training_reliabilities:
            values = lookup.find_values(self._genotypes, self._match)
            if values is None:
                logger.info("Some variants are unmatched, so any training sample gets the reliability of a new one")
            else:
                reliability = np.where(np.isnan(values), reliability, values * matched_fraction)
        genetic_variance = form.genetic_variance * _divide(norms, observed_fraction * len(form.scaling))
        return reliability, genetic_variance

    def _evaluate_posterior(self, posterior: PosteriorDraws) -> tuple[np.ndarray, np.ndarray]:
        """Return each sample's posterior variance and genetic variance, extrapolated from its calls to all variants."""
        aligned, norms, observed_fraction = self._align(posterior.scaling)
        squares = np.zeros(len(norms))
        for _, deviations in aligned.iterate_products(posterior.deviations):
            squares += np.einsum("sk,sk->s", deviations, deviations)
        mean_squares = _divide(norms, observed_fraction * len(posterior.scaling))
        return (
            _divide(squares, observed_fraction * posterior.deviations.column_count),
            (posterior.genetic_variance or np.nan) * mean_squares,
        )

    def evaluate_uncertainty(self, extension: EquationExtension, lost_variance: np.ndarray) -> ExtendedScores:
        """Return the uncertainty of the weights of `extension`.

        `lost_variance` is the variance of their score over the variants at which each sample has no call.
        """
        added_score, variance, reliability = _create_undefined_scores(self._genotypes.n_samples)
        if (posterior := extension.posterior) and posterior.deviations.column_count:
            variance, genetic_variance = self._evaluate_posterior(posterior)
            variance = np.maximum(variance - extension.stack_gain, _MIN_RETAINED_VARIANCE * variance) + lost_variance
            reliability = (1 - variance / np.where(genetic_variance > 0, genetic_variance, np.nan)).clip(0, 1)
            variance += posterior.unmodeled_fraction * np.nan_to_num(genetic_variance)
        if form := extension.private_reliability or extension.reliability:
            blup_reliability, genetic_variance = self._evaluate_form(form)
            # What the stack gains over its GBLUP is lost in proportion to the variants without a call.
            observed_fraction = form.scaling.compute_matched_fraction(self._match) * self._call_rate
            error_fraction = (1 - blup_reliability) * (1 - (1 - extension.error_ratio) * observed_fraction)
            # `error_ratio` is too small if the heritability is underestimated, so the draws' variance bounds the error.
            sampled_fraction = _divide(np.nan_to_num(variance), genetic_variance)
            error_fraction = sampled_fraction.clip(error_fraction, 1 - blup_reliability)
            variance = np.where(np.isnan(variance), error_fraction * genetic_variance, variance)
            if len(form.scaling) or np.isnan(reliability).all():
                reliability = 1 - error_fraction
        return ExtendedScores(added_score, variance, reliability)

    def evaluate_terms(
        self, extension: EquationExtension, scores: ExtendedScores, with_uncertainty: bool
    ) -> ExtendedScores:
        """Add the kernels and tables of `extension` to `scores`. The leading one replaces the uncertainty."""
        added_score, error_variance, reliability = scores
        for kernel in extension.kernels:
            is_leading = kernel.is_leading and with_uncertainty
            prediction = kernel.predict(self._genotypes, self._match, with_reliabilities=is_leading)
            added_score = added_score + prediction.scores
            if is_leading:
                reliability = prediction.reliabilities * kernel.scaling.compute_matched_fraction(self._match)
                error_variance = (1 - reliability) * prediction.genetic_variances * kernel.link_scale**2
        for term in extension.sample_effects:
            rows = find_sample_rows(term.samples, self._genotypes.samples)
            is_listed = rows >= 0
            added_score = added_score + np.where(is_listed, term.factor * term.residual_values[rows], 0)
            if term.is_leading and with_uncertainty:
                # An animal that was genotyped after training has evidence that the table lacks.
                marker_reliability = np.where(is_listed & term.was_genotyped[rows], 0, np.nan_to_num(reliability))
                reliability = np.maximum(np.where(is_listed, term.reliabilities[rows], 0), marker_reliability)
                genetic_variance = np.where(is_listed, term.genetic_variances[rows], term.genetic_variances.mean())
                error_variance = (1 - reliability) * genetic_variance * term.link_scale**2
        return ExtendedScores(added_score, error_variance, reliability)


def _create_undefined_scores(sample_count: int) -> ExtendedScores:
    return ExtendedScores(np.zeros(sample_count), np.full(sample_count, np.nan), np.full(sample_count, np.nan))


def iterate_extended_scores(
    model: Model, genotypes: Genotypes, match: VariantMatch, scores: SampleScores, *, with_uncertainty: bool = True
) -> Iterator[ExtendedScores]:
    """Yield the values of each equation of `model` for `genotypes`. `scores` is from `compute_sample_scores`."""
    evaluator = _Evaluator(genotypes, match, scores.call_rate)
    for index, extension in enumerate(model.get_extensions()):
        extended = _create_undefined_scores(genotypes.n_samples)
        if with_uncertainty and (extension.reliability or extension.posterior):
            with track_stage("Uncertainty"):
                extended = evaluator.evaluate_uncertainty(extension, scores.lost_variance[:, index])
        yield evaluator.evaluate_terms(extension, extended, with_uncertainty)


def list_ungenotyped_samples(model: Model, genotyped_samples: pd.DataFrame) -> pd.DataFrame:
    """Return the FID and IID of the animals that `model` predicts by ID, except `genotyped_samples`."""
    tables = [term.samples for extension in model.get_extensions() for term in extension.sample_effects]
    if not tables:
        return genotyped_samples[["FID", "IID"]].iloc[:0]
    samples = pd.concat(tables).drop_duplicates(ignore_index=True)
    return samples[find_sample_rows(genotyped_samples, samples) < 0].reset_index(drop=True)


def _look_up_values(term: SampleEffectsTerm, values: np.ndarray, samples: pd.DataFrame) -> np.ndarray:
    return np.append(values, np.nan)[find_sample_rows(term.samples, samples)]


def predict_ungenotyped_samples(extension: EquationExtension, samples: pd.DataFrame) -> ExtendedScores:
    """Return the values of the tables of `extension` for `samples` (FID, IID), which have no genotypes.

    The other members of a stack cannot score these samples, so the table with the largest factor does so alone.
    """
    if not extension.sample_effects:
        return _create_undefined_scores(len(samples))._replace(added_score=np.full(len(samples), np.nan))
    term = max(extension.sample_effects, key=lambda term: term.factor)
    reliability = _look_up_values(term, term.reliabilities, samples)
    error_variance = (1 - reliability) * _look_up_values(term, term.genetic_variances, samples) * term.link_scale**2
    return ExtendedScores(term.link_scale * _look_up_values(term, term.values, samples), error_variance, reliability)
