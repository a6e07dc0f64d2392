"""Gibbs iterations on one LD block, for any number of fits that share its Gram matrix G.

Fit f has the log likelihood s_f'(b - c_f) - k_f (b - c_f)'G(b - c_f) / 2 in the block's effects b. Here s_f is its
score vector at the center c_f, and k_f its Gram scale. A fit's chain depends on its own inputs and key only.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import xxhash

from ooc.kernels.blocks import as_float32
from ooc.kernels.simd.vectors import LANES
from ooc.kernels.solvers import gibbs
from ooc.kernels.solvers.gibbs_panel import PanelInputs, PanelOutputs, sample_panel
from ooc.stats.gibbs.prior import PriorEvidence, PriorValues, VariantFeatures
from ooc.stats.quantization import QuantizedMatrix


class GramBlock(NamedTuple):
    """A positive semidefinite matrix G, as 16-bit correlations and the square roots of its diagonal."""

    correlations: np.ndarray  # int16 (width, width), C-contiguous: see `kernels.solvers.gibbs`
    norms: np.ndarray  # float32 (variants,). A variant whose norm is 0 keeps the effect 0

    @staticmethod
    def allocate_correlations(variant_count: int) -> np.ndarray:
        """Return zeros with the shape and dtype of `correlations`."""
        return np.zeros((variant_count + -variant_count % LANES,) * 2, np.int16)

    @classmethod
    def from_matrix(cls, gram: np.ndarray) -> Self:
        """Quantise the symmetric `gram` (variants, variants)."""
        norms = np.sqrt(np.diagonal(gram).clip(min=0)).astype(np.float32)
        factors = np.divide(gibbs.CORRELATION_ONE**0.5, norms, out=np.zeros_like(norms), where=norms > 0)
        values = np.multiply(gram, np.outer(factors, factors), dtype=np.float32)
        np.clip(np.rint(values, out=values), -gibbs.CORRELATION_ONE, gibbs.CORRELATION_ONE, out=values)
        correlations = cls.allocate_correlations(len(gram))
        correlations[: len(gram), : len(gram)] = values
        return cls(correlations, norms)

    def to_matrix(self) -> np.ndarray:
        """Return G as float32 (variants, variants)."""
        factors = self.norms / np.float32(gibbs.CORRELATION_ONE**0.5)
        return self.correlations[: len(factors), : len(factors)] * np.outer(factors, factors)

    def multiply(self, columns: np.ndarray) -> np.ndarray:
        """Return G `columns` as float32 (variants, k), independently for each column. Zeros cost nothing."""
        width = len(self.correlations)
        out = np.empty(columns.shape, np.float32)
        for start in range(0, columns.shape[1], LANES):
            scaled = columns[:, start : start + LANES] * self.norms[:, None]
            residuals = np.zeros((scaled.shape[1], width + LANES), np.float32)
            gibbs.subtract_product(self.correlations, _to_panel(scaled, width), residuals)
            out[:, start : start + LANES] = residuals[:, : len(out)].T
        return out * -self.norms[:, None]

    def compute_quadratic_forms(self, columns: np.ndarray) -> np.ndarray:
        """Return v'Gv for each column v of `columns` (variants, k), independently of the other columns."""
        scaled = columns * self.norms[:, None]
        panels = (_to_panel(scaled[:, i : i + LANES], len(self.correlations)) for i in range(0, len(scaled.T), LANES))
        forms = [gibbs.compute_quadratic_forms(self.correlations, panel) for panel in panels]
        return np.concatenate(forms)[: columns.shape[1]]


class BlockLikelihood(NamedTuple):
    gram: GramBlock
    scores: np.ndarray  # (variants, fits)
    gram_scales: np.ndarray  # (fits,), positive
    is_usable: np.ndarray | None = None  # bool (variants, fits). Where it is False, the effect is 0
    centers: np.ndarray | None = None  # (variants, fits); by default 0


class BlockSample(NamedTuple):
    """The result of some iterations. Arrays are float32 (variants, fits)."""

    effects: np.ndarray  # the last draw, from which the chains continue
    means: np.ndarray
    inclusion_probabilities: np.ndarray
    evidence: PriorEvidence
    draws: np.ndarray  # (draws, variants, fits)

    def quantize_deviations(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the draws less their means as int8 codes (fits, variants, draws) and steps (fits, variants, 1)."""
        draw_count, variant_count, fit_count = self.draws.shape
        # Reductions are faster along the leading axis.
        quantized = QuantizedMatrix.from_values((self.draws - self.means).reshape(draw_count, -1), axis=0)
        codes = quantized.codes.reshape(draw_count, variant_count, fit_count)
        return codes.T, quantized.steps.reshape(1, variant_count, fit_count).T


def _to_panel(columns: np.ndarray, row_count: int) -> np.ndarray:
    """Return `columns`, of which there are at most 16, padded with zeros to float32 (row_count, 16)."""
    panel = np.zeros((row_count, LANES), np.float32)
    panel[: len(columns), : columns.shape[1]] = columns
    return panel


def _build_panel_prior(priors: Sequence[PriorValues], features: VariantFeatures) -> gibbs.PanelPrior:
    variances, odds, exponents, log_enrichments = (np.array(field).T for field in zip(*priors, strict=True))
    return gibbs.PanelPrior(
        _to_panel(variances, len(variances)),
        _to_panel(odds, len(odds)),
        _to_panel(exponents[None], 1)[0],
        _to_panel(log_enrichments / np.log(2), len(log_enrichments)),
        as_float32(features.log_heterozygosity),
        as_float32(features.annotations),
    )


def derive_keys(seeds: Sequence[int], *indices: int) -> np.ndarray:
    """Return a uint32 key for each of the fits' `seeds`, specific to `indices`, such as those of a pass and a block."""
    offset = xxhash.xxh3_64_intdigest(np.array(indices, np.uint64).tobytes())
    return np.array([xxhash.xxh32_intdigest((int(seed) ^ offset).to_bytes(16)) for seed in seeds], np.uint32)


def sample_block(
    likelihood: BlockLikelihood,
    features: VariantFeatures,
    priors: Sequence[PriorValues],
    effects: np.ndarray,
    keys: np.ndarray,
    iteration_count: int,
    burn_in_count: int = 0,
    *,
    draw_count: int = 0,
    relocation_interval: int = 1,
    is_deterministic: bool = False,
) -> BlockSample:
    """Continue the chains from `effects` (variants, fits): `burn_in_count` iterations, then `iteration_count` averaged.

    `features` are the block's. `priors` and the uint32 `keys` have one entry per fit; each call needs new keys.
    `draw_count` draws are returned, evenly spaced over the averaged iterations.
    Large effects make Metropolis moves to variants in LD once in `relocation_interval` iterations.
    `is_deterministic` replaces each draw by its mean, which converges to the posterior mean if the prior is one normal.
    """
    shape = effects.shape
    inputs = PanelInputs(
        np.require(likelihood.gram.correlations, np.int16, ["C", "W"]),
        as_float32(likelihood.gram.norms),
        as_float32(likelihood.gram_scales),
        as_float32(likelihood.scores),
        np.zeros(shape, np.float32) if likelihood.centers is None else as_float32(likelihood.centers),
        np.ones(shape, bool) if likelihood.is_usable is None else np.require(likelihood.is_usable, bool, ["C", "W"]),
        as_float32(effects),
        keys,
    )
    out = PanelOutputs._make([*np.empty((3, *shape), np.float32), np.empty((draw_count, *shape), np.float32)])
    window_gradients = []
    for start in range(0, len(priors), LANES):
        panel_priors = priors[start : start + LANES]
        prior = _build_panel_prior(panel_priors, features)
        gradients = sample_panel(
            inputs, prior, start, burn_in_count, iteration_count, relocation_interval, is_deterministic, out
        )
        window_gradients.append(gradients.T[: len(panel_priors)])
    gradients = np.ascontiguousarray(np.concatenate(window_gradients), float)  # (fits, parameters, windows)
    evidence = PriorEvidence(gradients.sum(axis=2), gradients @ gradients.mT, gradients.shape[2])
    return BlockSample(out.effects, out.means, out.inclusion_probabilities, evidence, out.draws)
