"""Recognise training samples by a hash of their genotypes. IDs could be renamed, or reused by another cohort."""

import hashlib
from typing import Self

import msgspec
import numpy as np

from ooc.genotypes.variants.matching import VariantMatch
from ooc.genotypes.view import Genotypes
from ooc.models.variant_scaling import VariantScaling, read_dense

_KEY_VARIANT_COUNT = 192
_LEVELS_PER_COPY = 6  # dosages are rounded to this precision
_MISSING_COPIES = -1.0
_BYTES_PER_CALL = 16


def _hash_samples(genotypes: Genotypes, order: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each sample's copies, which are Z of `genotypes`, with the variants in `order`."""
    digests = []
    bytes_per_sample = _BYTES_PER_CALL * genotypes.n_variants
    for samples in genotypes.get_memory_budget().split_into_batches(genotypes.n_samples, bytes_per_sample):
        copies = read_dense(genotypes.select(samples), _MISSING_COPIES)[order]
        # The shift keeps the usual dosages, such as 0.25, off the rounding boundaries.
        codes = np.ascontiguousarray(np.floor(copies.T * _LEVELS_PER_COPY + 0.37), np.int8)
        digests += [hashlib.blake2b(row, digest_size=8).digest() for row in codes]
    return np.frombuffer(b"".join(digests), "<u8")


class TrainingLookup(msgspec.Struct, frozen=True, eq=False):
    """A value for each training sample, by the hash of its copies at the variants of `scaling`."""

    scaling: VariantScaling
    hashes: np.ndarray  # ascending
    values: np.ndarray

    def __post_init__(self) -> None:
        if not len(self.hashes) or not self.hashes.shape == self.values.shape == (len(self.hashes),):
            raise ValueError("hashes and values must be vectors of equal length")

    @classmethod
    def from_genotypes(cls, genotypes: Genotypes, values: np.ndarray) -> Self:
        """Index `values` (samples,) by the most heterozygous variant of each of many parts of the genome."""
        heterozygosity = genotypes.center * (2 - genotypes.center)
        parts = np.array_split(np.arange(genotypes.n_variants), min(_KEY_VARIANT_COUNT, genotypes.n_variants))
        indices = np.array([part[heterozygosity[part].argmax()] for part in parts])
        copies = genotypes.select(variants=indices).with_scaling(np.zeros(len(parts)), np.ones(len(parts)))
        hashes = _hash_samples(copies, np.arange(len(parts)))
        order = np.argsort(hashes, kind="stable")
        return cls(VariantScaling.from_genotypes(copies), hashes[order], values[order].astype(np.float32))

    def find_values(self, genotypes: Genotypes, match: VariantMatch) -> np.ndarray | None:
        """Return each sample's value, or NaN if it was not in training. None if a variant of the hash is unmatched."""
        aligned = self.scaling.align_genotypes(genotypes, match)
        if len(aligned.indices) < len(self.scaling):
            return None
        hashes = _hash_samples(aligned.genotypes, np.argsort(aligned.indices))
        indices = np.searchsorted(self.hashes, hashes).clip(max=len(self.hashes) - 1)
        return np.where(self.hashes[indices] == hashes, self.values[indices], np.nan)
