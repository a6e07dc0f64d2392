"""Genotypes whose samples are animals of a pedigree, followed by animals that have records but no genotypes."""

import dataclasses
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ooc.formats.samples.pedigree_file import Pedigree
from ooc.formats.samples.sample_ids import IS_GENOTYPED
from ooc.genotypes.source import BlockReader, BlockSource, SelectionReader
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import Block


@dataclass(frozen=True)
class _PaddedReader:
    """A `BlockReader` that gives missing calls to the samples from `genotyped_count` up to `sample_count`."""

    reader: BlockReader
    genotyped_count: int
    sample_count: int

    @property
    def key(self) -> str:
        return f"{self.reader.key}-padded-{self.sample_count}"

    @property
    def block_type(self) -> type[Block]:
        return self.reader.block_type

    @property
    def stripe_length(self) -> int:
        return self.reader.stripe_length

    def read_stripe(self, stripe_index: int, sample_indices: np.ndarray | None) -> Block:
        sample_indices = np.arange(self.sample_count) if sample_indices is None else sample_indices
        is_genotyped = sample_indices < self.genotyped_count
        block = self.reader.read_stripe(stripe_index, None).take_samples(sample_indices * is_genotyped)
        block.data[:, ~is_genotyped] = np.iinfo(block.data.dtype).max
        return block


@dataclass(eq=False, kw_only=True)
class PedigreeSource(BlockSource):
    """The samples of `genotyped_source` at the same indices, and then the ungenotyped animals."""

    genotyped_source: BlockSource
    pedigree: Pedigree
    animal_indices: np.ndarray  # (samples,): each one's index in `pedigree`; -1 only for an unselected sample
    is_genotyped: np.ndarray  # (samples,); false too where the calls failed the filters

    def select_reader(self, variant_indices: np.ndarray, is_streamed: bool) -> SelectionReader:
        """Pad the reader that `genotyped_source` selects, so that no other variants are converted."""
        selection = self.genotyped_source.select_reader(variant_indices, is_streamed)
        reader = _PaddedReader(selection.reader, len(self.genotyped_source.samples), len(self.samples))
        return selection._replace(reader=reader)


def attach_pedigree(
    genotypes: Genotypes, pedigree: Pedigree, animal_indices: np.ndarray, ungenotyped: pd.DataFrame
) -> Genotypes:
    """Append the samples `ungenotyped` (FID, IID) to `genotypes`. `animal_indices` covers the source's, then those."""
    source = genotypes.source
    genotyped_count = len(source.samples)
    samples = pd.concat([source.samples, ungenotyped.assign(sex=0)], ignore_index=True)
    samples = samples.astype(source.samples.dtypes[["FID", "IID", "sex"]].to_dict())
    samples[IS_GENOTYPED] = np.arange(len(samples)) < genotyped_count
    fields = {field.name: getattr(source, field.name) for field in dataclasses.fields(BlockSource)}
    fields["samples"] = samples
    fields["open_reader"] = lambda: _PaddedReader(source.reader, genotyped_count, len(samples))
    fields["is_genotyped"] = samples[IS_GENOTYPED].to_numpy()
    return replace(
        genotypes,
        source=PedigreeSource(**fields, genotyped_source=source, pedigree=pedigree, animal_indices=animal_indices),
        sample_indices=np.r_[genotypes.sample_indices, genotyped_count : len(samples)],
    )


def has_pedigree(genotypes: Genotypes) -> bool:
    return isinstance(genotypes.source, PedigreeSource)


def get_pedigree_source(genotypes: Genotypes) -> PedigreeSource:
    assert isinstance(genotypes.source, PedigreeSource), "the genotypes have no pedigree"
    return genotypes.source


def get_genotyped_mask(genotypes: Genotypes) -> np.ndarray:
    """Return the mask of the samples that have genotypes: all of them, without a pedigree."""
    if not isinstance(genotypes.source, PedigreeSource):
        return np.ones(genotypes.n_samples, bool)
    return genotypes.source.is_genotyped[genotypes.sample_indices]


def select_genotyped(genotypes: Genotypes) -> Genotypes:
    """Return the samples that have genotypes, as a view of the source without a pedigree."""
    if not isinstance(genotypes.source, PedigreeSource):
        return genotypes
    sample_indices = genotypes.sample_indices[get_genotyped_mask(genotypes)]
    return replace(genotypes, source=genotypes.source.genotyped_source, sample_indices=sample_indices)
