"""Block readers that generate random genotypes on demand, inside the tasks."""

import functools
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import xxhash

from ooc.genotypes.store.reading import StoreLayout
from ooc.kernels.blocks import Block, CallBlock
from ooc.kernels.products.lookup import VARIANTS_PER_BLOCK, VARIANTS_PER_WORD
from ooc.kernels.random_genotypes import SEGMENT_LENGTH, add_mosaic_calls, draw_missing_calls, draw_unlinked_calls

FOUNDER_COUNT = 48
FREQUENCY_DIGITS = 8  # binary digits of an allele frequency
_LOOKUP_TABLE_LENGTH = 4096  # `add_mosaic_calls` indexes it with 12 bits
_ADJACENT_VARIANT_CORRELATION = 0.9
# A variant mixes two segments that drift independently, in proportions t and 1 - t: the mean of t^2 + (1 - t)^2.
_MIXED_SEGMENT_VARIANCE = 2 / 3


def _pack_codes(codes: np.ndarray) -> np.ndarray:
    """Pack the two-bit `codes` (variants, ...) into uint64 words (variants / 32, ...)."""
    codes_by_word = np.moveaxis(codes.astype(np.uint64).reshape(-1, VARIANTS_PER_WORD, *codes.shape[1:]), 1, -1)
    return np.bitwise_or.reduce(codes_by_word << np.arange(0, 64, 2, dtype=np.uint64), axis=-1)


def _build_block(words: np.ndarray, variant_count: int) -> Block:
    """Set the padding variants of `words` to code 0, and wrap it as an unscaled block."""
    is_real_variant = np.arange(VARIANTS_PER_BLOCK) <= (variant_count - 1) % VARIANTS_PER_BLOCK
    words[-2:] &= _pack_codes(np.where(is_real_variant, 3, 0))[:, None]
    return CallBlock.from_data(words, variant_count)


@dataclass(frozen=True, eq=False)
class _SimulatedReader:
    """The members of `BlockReader` that the simulators share. The genotypes are a function of the fields."""

    n_samples: int
    n_variants: int
    seed: int
    block_type: ClassVar[type[Block]] = CallBlock

    @property
    def key(self) -> str:
        digest = xxhash.xxh3_128(type(self).__name__.encode())
        for value in vars(self).values():
            digest.update(np.asarray(value).tobytes())
        return digest.hexdigest()

    @property
    def stripe_length(self) -> int:
        return self._layout.stripe_length

    @property
    def _layout(self) -> StoreLayout:
        return StoreLayout.from_shape(CallBlock, self.n_variants, self.n_samples)


def assign_chromosomes(variant_indices: np.ndarray, variant_count: int, chromosome_count: int) -> np.ndarray:
    """Return the chromosome index of each of `variant_indices`, for chromosomes of near-equal length."""
    return variant_indices * chromosome_count // variant_count


@functools.cache
def _build_smoothing_matrix() -> np.ndarray:
    """Return the matrix that maps white noise in two consecutive windows to an AR(1) process in the second."""
    lag = np.subtract.outer(np.arange(SEGMENT_LENGTH, 2 * SEGMENT_LENGTH), np.arange(2 * SEGMENT_LENGTH))
    return np.where(lag >= 0, _ADJACENT_VARIANT_CORRELATION ** np.abs(lag), 0)


class _WindowDraws(NamedTuple):
    """The random numbers of one window of SEGMENT_LENGTH variants, and of the segment that starts in it."""

    noise: np.ndarray  # (variants, founders), standard normal
    minor_allele_counts: np.ndarray  # (variants, 1), among the founders
    is_alt_major: np.ndarray  # (variants, 1)
    segment_keys: np.ndarray  # uint64 (2,)
    founder_lookup_table: np.ndarray  # (populations, _LOOKUP_TABLE_LENGTH)


@dataclass(frozen=True, eq=False)
class MosaicReader(_SimulatedReader):
    """Genotypes with LD, families and population structure.

    Each chromosome is a mosaic of FOUNDER_COUNT founder haplotypes, in segments whose breakpoints differ between
    parents, so that LD depends on distance alone. The founders' frequencies drift between populations to give `fst`.
    """

    family: np.ndarray  # (samples,) family indices
    population: np.ndarray  # (samples,) population indices
    fst: float
    inbreeding: float  # the probability that a sample's two haplotypes in a segment are identical
    missing_rate: float
    chromosome_count: int = 1

    def _draw_window(self, chromosome: int, window_index: int) -> _WindowDraws:
        """Draw the window `window_index` of `chromosome`. Windows are numbered across chromosomes, from -1."""
        rng = np.random.default_rng([self.seed, 3, window_index + 1, chromosome])
        noise = rng.standard_normal((SEGMENT_LENGTH, FOUNDER_COUNT))
        minor_allele_counts = np.ceil(FOUNDER_COUNT / 2 * rng.beta(1.0, 1.3, (SEGMENT_LENGTH, 1)))
        is_alt_major = rng.random((SEGMENT_LENGTH, 1)) < 0.3
        segment_keys = rng.integers(2**64, size=2, dtype=np.uint64)
        segment_fst = np.clip(self.fst / _MIXED_SEGMENT_VARIANCE, 1e-9, 0.99)
        concentration = (1 / segment_fst - 1) / FOUNDER_COUNT
        frequencies = rng.dirichlet(np.full(FOUNDER_COUNT, concentration), self._population_count)
        quantiles = (np.arange(_LOOKUP_TABLE_LENGTH) + 0.5) / _LOOKUP_TABLE_LENGTH
        lookup_table = np.array([np.searchsorted(row.cumsum(), quantiles) for row in frequencies], np.uint8)
        return _WindowDraws(noise, minor_allele_counts, is_alt_major, segment_keys, lookup_table)

    @property
    def _population_count(self) -> int:
        return int(self.population.max()) + 1

    def _add_chromosome(self, chromosome: int, variants: range, sample_info: np.ndarray, words: np.ndarray) -> None:
        """Add the calls of `variants`, all on `chromosome`, to `words`, whose first row has the first of them."""
        breakpoint_key = np.random.default_rng([self.seed, 4, chromosome]).integers(2**64, dtype=np.uint64)
        first_word = variants.start // VARIANTS_PER_WORD
        first_window = variants.start // SEGMENT_LENGTH
        previous = self._draw_window(chromosome, first_window - 1)
        for window_start in range(first_window * SEGMENT_LENGTH, variants.stop, SEGMENT_LENGTH):
            current = self._draw_window(chromosome, window_start // SEGMENT_LENGTH)
            latent = _build_smoothing_matrix() @ np.concatenate([previous.noise, current.noise])
            alleles = (latent.argsort(axis=1).argsort(axis=1) < current.minor_allele_counts) ^ current.is_alt_major
            alleles[: max(0, variants.start - window_start)] = False
            alleles[variants.stop - window_start :] = False
            word_offset = window_start // VARIANTS_PER_WORD - first_word
            skipped_word_count = max(0, -word_offset)
            window_words = words[max(0, word_offset) : word_offset + SEGMENT_LENGTH // VARIANTS_PER_WORD]
            add_mosaic_calls(
                breakpoint_key,
                np.stack([previous.segment_keys, current.segment_keys]),
                _pack_codes(alleles)[skipped_word_count:][: len(window_words)].T.copy(),
                np.stack([previous.founder_lookup_table, current.founder_lookup_table]),
                sample_info,
                self.inbreeding,
                skipped_word_count * VARIANTS_PER_WORD,
                window_words,
            )
            previous = current

    def read_stripe(self, index: int, samples: np.ndarray | None) -> Block:
        sample_indices = np.arange(self.n_samples) if samples is None else samples.astype(np.int64)
        sample_info = np.column_stack([sample_indices, self.family[sample_indices], self.population[sample_indices]])
        sample_info = sample_info.astype(np.int64)
        start, stop = self._layout.get_variant_range(index)
        words = CallBlock.allocate_data(stop - start, len(sample_indices))
        chromosomes = assign_chromosomes(np.arange(start, stop), self.n_variants, self.chromosome_count)
        for chromosome, offset, length in zip(
            *np.unique(chromosomes, return_index=True, return_counts=True), strict=True
        ):
            variants = range(start + offset, start + offset + length)
            self._add_chromosome(chromosome, variants, sample_info, words[offset // VARIANTS_PER_WORD :])
        if self.missing_rate:
            for word_index, word_row in enumerate(words, start // VARIANTS_PER_WORD):
                key = np.random.SeedSequence([self.seed, 5, word_index]).generate_state(1, np.uint64)[0]
                draw_missing_calls(key, sample_indices, self.missing_rate, word_row)
        return _build_block(words, stop - start)


@dataclass(frozen=True, eq=False)
class TwoPopulationReader(_SimulatedReader):
    """Independent variants, at frequency 1/2 in the first half of the samples and `numerators` / 256 in the second."""

    numerators: np.ndarray  # (variants,) integers below 256

    def read_stripe(self, index: int, samples: np.ndarray | None) -> Block:
        start, stop = self._layout.get_variant_range(index)
        words = CallBlock.allocate_data(stop - start, self.n_samples)
        first_size = self.n_samples // 2
        numerators = np.pad(self.numerators[start:stop], (0, -(stop - start) % VARIANTS_PER_BLOCK))
        digits = _pack_codes(3 * ((numerators[:, None] >> np.arange(FREQUENCY_DIGITS)) & 1))
        one_half_digits = ~np.zeros(1, np.uint64)
        keys = np.random.default_rng([self.seed, 3, start]).integers(2**64, size=len(words), dtype=np.uint64)
        for key, word_row, word_digits in zip(keys, words, digits, strict=True):
            draw_unlinked_calls(key, one_half_digits, 0, word_row[:first_size])
            draw_unlinked_calls(key, np.ascontiguousarray(word_digits), first_size, word_row[first_size:])
        block = _build_block(words, stop - start)
        return block if samples is None else block.take_samples(samples)
