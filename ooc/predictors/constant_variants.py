"""The variants that are constant among the calls of each training set, which must get weight 0.

A missing call is 0 in Z, the mean of the whole cohort. A variant that is constant in training therefore still varies
there with its missingness, and a model would fit that pattern and apply it to the genotypes of other samples.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block
from ooc.kernels.variation import find_constant_indices
from ooc.predictors.protocol import Fit


def _scan_block(block: Block, packed_masks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return, for each bit-packed sample mask, the indices of the variants of `block` that are constant in it."""
    masks = (np.unpackbits(packed, count=block.n_samples).view(bool) for packed in packed_masks)
    return [find_constant_indices(block, mask) for mask in masks]


def find_constant_variants_in_masks(genotypes: Genotypes, masks: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Return for each sample mask the ascending indices of its constant variants, from one pass without arithmetic."""
    keys = [np.packbits(mask).tobytes() for mask in masks]
    distinct_keys = list(dict.fromkeys(keys))
    by_stripe = genotypes.map_stripes(_scan_block, [np.frombuffer(key, np.uint8) for key in distinct_keys])
    indices = {
        key: np.concatenate(
            [
                local_indices + offset
                for local_indices, offset in zip(stripe_results, genotypes.stripes.offsets, strict=False)
            ]
        )
        for key, stripe_results in zip(distinct_keys, zip(*by_stripe, strict=True), strict=True)
    }
    return [indices[key] for key in keys]


def find_constant_variants(genotypes: Genotypes, fits: Sequence[Fit]) -> dict[Fit, np.ndarray]:
    """Return for each of `fits` the indices of the variants that are constant in its training rows."""
    return dict(zip(fits, find_constant_variants_in_masks(genotypes, (fit.train_mask for fit in fits)), strict=True))
