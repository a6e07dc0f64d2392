"""The exact x'P_c x of a block's variants, for models that share the eigenvectors of one pool of samples."""

from collections.abc import Sequence

import numpy as np

from ooc.kernels.blocks import Block, as_float32
from ooc.stats.association.mixed.null_model import MixedNullModel, SamplePool


def compute_exact_forms(block: Block, group: int, pool: SamplePool, models: Sequence[MixedNullModel]) -> np.ndarray:
    """Return x'P_c x as (traits of all `models`, variants), for c = `group`.

    `block` has the samples of `pool`, is centered on their means, and is small enough to decode. It is rotated once for
    all `models`, as P_c ignores the samples that a model lacks. A missing call takes the mean of the model's samples.
    """
    eigenvectors = pool.eigenvectors[group]
    observed_masks = np.array([np.isin(pool.sample_indices, model.sample_indices) for model in models])
    values = block.decode(np.nan)
    is_missing = np.isnan(values)
    values[is_missing] = 0
    rotated = pool_rotated = values @ eigenvectors
    if needs_shifts := len(models) > 1 and is_missing.any():
        weights = as_float32(observed_masks.T)
        mean_shifts = values @ weights / np.maximum(as_float32(~is_missing) @ weights, 1)  # (variants, models)
        rotated_indicators = as_float32(is_missing) @ eigenvectors
    forms = []
    for model_index, (model, is_observed) in enumerate(zip(models, observed_masks, strict=True)):
        if needs_shifts:
            rotated = pool_rotated + mean_shifts[:, [model_index]] * rotated_indicators
        squares = np.square(rotated)
        missing_rows = eigenvectors[~is_observed]
        for fit in (trait.fits[group] for trait in model.traits):
            forms.append(squares @ fit.precisions)
            if fit.missing_factor is not None:
                forms[-1] -= np.square(rotated @ (missing_rows * fit.precisions).T @ fit.missing_factor).sum(axis=1)
    return np.array(forms)
