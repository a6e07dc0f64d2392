"""What a final fit adds to its weights: their uncertainty, and the parts of its score that are not weights.

A predictor creates a component in `TuningStep.get_weights`, which only `fit` calls. Its values are on the scale of the
predictor's own score. Each `genotypes` field is the view that the predictor used, with its samples, variants and
scaling Z, so a component stays valid when a wrapper has selected samples or variants.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ooc.genotypes.view import Genotypes
from ooc.stats.quantization import QuantizedMatrix


@dataclass(frozen=True, eq=False)
class WeightPosterior:
    """The posterior distribution of the weights w of the score Z w."""

    genotypes: Genotypes
    inclusion_probabilities: np.ndarray  # (variants,): of an effect beyond any polygenic background
    # (variants, draws): joint draws of w minus its posterior mean, per unit of Z, including any polygenic background.
    deviations: QuantizedMatrix  # with a step per row
    genetic_variance: float | None = None  # posterior mean of var(Z w) over the samples of `genotypes`


@dataclass(frozen=True, eq=False)
class MixedModelFit:
    """The model y = X b + g + e with cov(g) = `genetic_variance` Z Z' / m, from which reliabilities follow."""

    genotypes: Genotypes  # with the m variants of the random effect
    train_mask: np.ndarray  # (samples,)
    covariates: np.ndarray  # X, (samples, columns), including the intercept; may be collinear
    genetic_variance: float
    residual_variance: float | np.ndarray  # or (samples,), where records are weighted or averaged


@dataclass(frozen=True, eq=False)
class MultitraitFit:
    """A GBLUP of several traits, with cov(g) = `genetic_covariance` (x) Z Z' / m and independent samples' residuals."""

    genotypes: Genotypes
    train_masks: np.ndarray  # (samples, traits): the records in training
    covariates: np.ndarray  # (samples, columns); each trait has its own coefficients
    genetic_covariance: np.ndarray  # (traits, traits)
    residual_covariance: np.ndarray  # (traits, traits)
    trait_index: int  # of the trait that the score predicts


@dataclass(frozen=True, eq=False)
class KernelFit:
    """The score sum_i k(z, z_i) `coefficients`[i], which is added to that of the weights.

    k(z, z') = sum_b `variances`[b] exp(-`bandwidths`[b] |z - z'|^2 / m) + `linear_variance` z . z' / m is the
    covariance of the genetic values, where z is a row of Z, with 0 for a missing call.
    """

    genotypes: Genotypes
    train_mask: np.ndarray  # (samples,)
    covariates: np.ndarray  # (samples, columns)
    coefficients: np.ndarray  # (samples,): V^-1 (y - X b), with 0 outside `train_mask`
    bandwidths: tuple[float, ...]
    variances: tuple[float, ...]
    residual_variance: float | np.ndarray  # or (samples,)
    linear_variance: float = 0.0
    mean_score: float = 0.0  # over `train_mask`; the saved model moves it to the intercept


@dataclass(frozen=True, eq=False)
class SampleEffects:
    """Scores by sample ID, from a pedigree or single-step model. The arrays have a value for each row of `samples`."""

    samples: pd.DataFrame  # FID and IID of every animal, as in the genotypes where it has any
    values: np.ndarray  # the whole score, used for an animal that `predict` has no genotypes for
    # Added to Z w for an animal that `predict` has genotypes for. Equal to `values` if there are no weights.
    residual_values: np.ndarray
    reliabilities: np.ndarray  # 1 - PEV / the animal's genetic variance
    genetic_variances: np.ndarray  # before any data, such as (1 + inbreeding) x the additive variance


type ScoreComponent = WeightPosterior | MixedModelFit | MultitraitFit | KernelFit | SampleEffects
