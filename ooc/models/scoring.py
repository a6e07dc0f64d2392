"""The one scoring path: sums of weight x copies of the effect allele, for many scores in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ooc.backends.protocol import Backend
from ooc.engine.events import track_stage
from ooc.errors import InputError
from ooc.formats.weights.reading import ExternalWeights, Inheritance, read_weights
from ooc.genotypes.stripes import Stripes
from ooc.genotypes.variants.index import VariantIndex
from ooc.genotypes.variants.matching import VariantMatch
from ooc.genotypes.view import Genotypes
from ooc.kernels.simd.vectors import LANES
from ooc.models.non_additive import sum_non_additive
from ooc.models.weight_checks import FrequencyCheck, match_weights, plan_frequency_check
from ooc.options import scoring
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

_TASK_VARIANTS = 2048  # float32 sums of this many keep six digits
_TASK_BYTES = 2**26


@dataclass(frozen=True, eq=False)
class MatchedWeights:
    """Weights on matched variants. A missing call counts twice `frequency`, or the cohort's where that is NaN."""

    match: VariantMatch
    weights: np.ndarray  # (query variants, scores), per copy of the effect allele
    frequency: np.ndarray  # (query variants,)
    inheritance: np.ndarray | None = None  # `Inheritance` of each query variant; None if all are additive
    frequency_check: FrequencyCheck | None = None  # what `sum_scores` verifies in the same pass

    @property
    def column_count(self) -> int:
        return self.weights.shape[1]

    @property
    def is_additive(self) -> bool:
        """Whether no matched variant is dominant or recessive."""
        return self.inheritance is None or not self.inheritance[self.match.is_matched].any()

    @property
    def mean_scores(self) -> np.ndarray:
        """Each score's mean in samples whose effect alleles have `frequency`."""
        return (2 * self.frequency * self.match.is_matched) @ self.weights

    def select_columns(self, start: int, stop: int) -> Self:
        """Return the columns from `start` to `stop`, both clipped to the valid range."""
        return replace(self, weights=self.weights[:, max(start, 0) : max(stop, 0)])

    def drop_non_additive(self) -> Self:
        """Return a copy with a weight of 0 for each dominant or recessive variant."""
        if self.inheritance is None:
            return self
        return replace(self, weights=self.weights * (self.inheritance == Inheritance.ADDITIVE)[:, None])

    def fill_table(self, table: np.ndarray, variant_indices: np.ndarray) -> np.ndarray:
        """Fill `table`, as `_add_stripes` reads it, for the cohort's `variant_indices`. Return the constants."""
        is_unknown = np.isnan(self.frequency)
        frequency = np.where(is_unknown, self.match.offset / 2, self.frequency)
        constant = np.empty(self.column_count)
        for start in range(0, self.column_count, LANES):  # a few columns at a time keep the float64 copies small
            columns = slice(start, start + LANES)
            cohort_weights = self.match.compute_cohort_weights(self.weights[:, columns], frequency)
            rows = (
                slice(None)
                if len(cohort_weights.variant_indices) == len(variant_indices)
                else np.searchsorted(variant_indices, cohort_weights.variant_indices)
            )
            table[0, rows, columns] = cohort_weights.per_alt
            constant[columns] = cohort_weights.constant
            if is_unknown.all():
                table[2, rows, columns] = table[0, rows, columns]
                continue
            table[1, rows, columns] = cohort_weights.if_missing
            if is_unknown.any():
                unknown_weights = self.weights[:, columns] * is_unknown[:, None]
                table[2, rows, columns] = self.match.compute_cohort_weights(unknown_weights, frequency).per_alt
        return constant


@dataclass(frozen=True, eq=False)
class AlleleCounts:
    """Two columns: the alleles called, and the copies of the effect alleles among them.

    An allele that several files name counts once.
    """

    matches: Sequence[VariantMatch]
    start: int = 0
    stop: int = 2

    @property
    def column_count(self) -> int:
        return self.stop - self.start

    def select_columns(self, start: int, stop: int) -> Self:
        return replace(self, start=min(max(start, 0), 2), stop=min(max(stop, 0), 2))

    def fill_table(self, table: np.ndarray, variant_indices: np.ndarray) -> np.ndarray:
        """Fill `table` and return the constants, as `MatchedWeights.fill_table` does."""
        is_counted = np.zeros((2, len(self.matches[0].cohort_variants)), bool)  # as ALT, and as REF
        counts = np.zeros((3, len(variant_indices), 2))
        constant = np.zeros(2)
        for match in self.matches:
            rows = np.flatnonzero(match.is_matched)
            allele_indices = match.is_swapped[rows].astype(int), match.variant_indices[rows]
            allele_weights = np.zeros(len(match.status))
            allele_weights[rows] = ~is_counted[allele_indices]
            is_counted[allele_indices] = True
            cohort_weights = match.compute_cohort_weights(allele_weights, np.zeros(len(allele_weights)))
            table_rows = np.searchsorted(variant_indices, cohort_weights.variant_indices)
            counts[0, table_rows, 1] += cohort_weights.per_alt
            counts[1, table_rows, 1] += cohort_weights.if_missing
            constant[1] += cohort_weights.constant
        site_counts = self._count_sites(is_counted.any(axis=0))[variant_indices]
        counts[1, :, 0] = -2.0 * site_counts
        constant[0] = 2 * site_counts.sum()
        table[:] = counts[..., self.start : self.stop]
        return constant[self.start : self.stop]

    def _count_sites(self, is_named: np.ndarray) -> np.ndarray:
        """Return the number of matched positions in each cohort row: `is_named`, except in gVCF reference blocks."""
        cohort = self.matches[0].cohort_variants
        if "end" not in cohort:
            return is_named
        is_block = cohort["end"].to_numpy() > 0
        sites = []
        for match in self.matches:
            rows = np.flatnonzero(match.is_matched & is_block[match.variant_indices])
            sites.append(
                np.column_stack([match.variant_indices[rows], match.query_variants["pos"].to_numpy(np.int64)[rows]])
            )
        blocks = np.unique(np.concatenate(sites), axis=0)[:, 0]
        return np.where(is_block, np.bincount(blocks, minlength=len(cohort)), is_named)


def _add_stripes(item: tuple[range, np.ndarray], out: np.ndarray, stripes: Stripes, backend: Backend) -> None:
    """Add to `out` the scores of `item`, which holds a range of stripe indices and the table of their variants.

    The table is (3, variants, columns): the weight per copy of ALT; the value of a missing call; and its additional
    value per copy of the cohort's mean.
    """
    stripe_range, table = item
    first_variant = stripes.offsets[stripe_range[0]]
    block_terms = []
    for index in stripe_range:
        block = stripes[index]
        variant_slice = stripes.get_variant_slice(index)
        per_alt, if_missing, per_mean = table[
            :, variant_slice.start - first_variant : variant_slice.stop - first_variant
        ]
        if per_mean.any():
            call_counts, copy_sums, _ = block.compute_allele_sums().T
            mean = np.divide(copy_sums, call_counts, out=np.ones(len(call_counts)), where=call_counts > 0)
            if_missing = if_missing + per_mean * mean[:, None].astype(np.float32)
        block_terms.append((block, per_alt, if_missing))
    backend.add_scores(block_terms, out)


def _run_scoring_pass(
    genotypes: Genotypes, column_groups: Sequence[MatchedWeights | AlleleCounts], variant_indices: np.ndarray
) -> np.ndarray:
    """Return float64 (samples, the columns of `column_groups`), from one pass over `genotypes`.

    `genotypes` is already restricted to the cohort's `variant_indices`.
    """
    column_offsets = np.cumsum([0, *(group.column_count for group in column_groups)])
    table = np.zeros((3, len(variant_indices), column_offsets[-1]), np.float32)
    constants = [
        group.fill_table(table[..., column_offsets[index] : column_offsets[index + 1]], variant_indices)
        for index, group in enumerate(column_groups)
    ]
    stripes = genotypes.stripes
    # With few columns the sums are cheap to traverse, so each stripe is processed while it is in the CPU cache.
    max_stripe_count = min(
        _TASK_VARIANTS // stripes.reader.stripe_length, _TASK_BYTES * len(stripes) // max(stripes.nbytes, 1)
    )
    stripes_per_task = max(1, max_stripe_count) if column_offsets[-1] > LANES else 1
    stripe_ranges = [
        range(start, min(start + stripes_per_task, len(stripes))) for start in range(0, len(stripes), stripes_per_task)
    ]
    items = [
        (stripe_range, table[:, stripes.offsets[stripe_range.start] : stripes.offsets[stripe_range.stop]])
        for stripe_range in stripe_ranges
    ]
    with genotypes.use_engine() as engine:
        sums = engine.sum(
            _add_stripes,
            items,
            (genotypes.n_samples, int(column_offsets[-1])),
            stripes,
            engine.backend,
            size=genotypes.pass_size,
        )
    sums += np.concatenate(constants)
    return sums


def sum_scores(genotypes: Genotypes, scores: Sequence[MatchedWeights], *, count_alleles: bool = False) -> np.ndarray:
    """Return float64 (samples, all the columns of `scores`), then those of `AlleleCounts` with `count_alleles`.

    The matches are to `genotypes.variants`, and only matched variants are read: once, if the sums fit the budget.
    Dominant and recessive variants are read again. A `frequency_check` that fails raises InputError.
    """
    column_groups: list[MatchedWeights | AlleleCounts] = [group.drop_non_additive() for group in scores]
    if count_alleles:
        column_groups.append(AlleleCounts([group.match for group in scores]))
    column_count = sum(group.column_count for group in column_groups)
    checks = [(group.match, group.frequency_check) for group in scores if group.frequency_check]
    for match, check in checks:
        column_groups.append(
            MatchedWeights(match, check.contrast[:, None], np.full(len(check.contrast), check.mean_frequency))
        )
    sums = _sum_column_groups(genotypes, column_groups, [group.match for group in scores])
    for column, (_, check) in enumerate(checks, column_count):
        check.verify_sums(sums[:, column])
    first_column = 0
    for group in scores:
        if group.inheritance is not None and not group.is_additive:
            columns = slice(first_column, first_column + group.column_count)
            sums[:, columns] += sum_non_additive(
                genotypes, group.match, group.weights, group.frequency, group.inheritance
            )
        first_column += group.column_count
    return sums[:, :column_count]


def _sum_column_groups(
    genotypes: Genotypes, column_groups: Sequence[MatchedWeights | AlleleCounts], matches: Sequence[VariantMatch]
) -> np.ndarray:
    """Return float64 (samples, the columns of `column_groups`), reading only the variants of `matches`."""
    column_offsets = np.cumsum([0, *(group.column_count for group in column_groups)]).tolist()
    is_used = np.zeros(genotypes.n_variants, bool)
    for match in matches:
        is_used[match.term_variant_indices] = True
    variant_indices = np.flatnonzero(is_used)
    if not len(variant_indices):
        return np.zeros((genotypes.n_samples, column_offsets[-1]))
    genotypes = genotypes.stream().select(variants=variant_indices)
    _ = genotypes.stripes  # convert first, as a stage of its own
    with genotypes.use_engine() as engine, track_stage("Scoring"):
        bytes_per_column = 8 * genotypes.n_samples * (engine.budget.thread_count + 1) + 36 * len(variant_indices)
        batch_slices = engine.budget.split_into_batches(
            column_offsets[-1], bytes_per_column, engine.backend.column_width
        )
        out = np.empty((genotypes.n_samples, column_offsets[-1]), order="F")
        for batch_slice in batch_slices:
            batch_groups = [
                group.select_columns(batch_slice.start - offset, batch_slice.stop - offset)
                for group, offset in zip(column_groups, column_offsets, strict=False)
            ]
            sums = _run_scoring_pass(
                genotypes, [group for group in batch_groups if group.column_count], variant_indices
            )
            if len(batch_slices) == 1:
                return sums
            out[:, batch_slice] = sums
    return out


def read_external_weights(
    options: scoring.WeightOptions, flag: str = "--weights FILE", autosomes: int | None = None
) -> list[ExternalWeights]:
    """Read each file of `options.weights`. `flag` names that option in the error raised if there is none."""
    sources = scoring.parse_tables(options.weights)
    if not sources:
        raise InputError(f"Give the weights to score with, as {flag}.")
    return [
        read_weights(
            source,
            scale=options.weight_scale,  # type: ignore[arg-type]
            columns=options.weight_columns,
            effect_allele_column=options.effect_allele_column,
            autosomes=autosomes,
        )
        for source in sources
    ]


def match_external_weights(
    files: Sequence[ExternalWeights], genotypes: Genotypes, min_matched: float, match_by: str = "auto"
) -> list[MatchedWeights]:
    """Match each of `files`, and log how missing calls will be filled. This reads no genotypes."""
    index = VariantIndex(genotypes.variants)
    matched_files = []
    for original_file in files:
        file, match = match_weights(original_file, index, min_matched, match_by)
        frequency = file.variants["frequency"].to_numpy()
        if unknown_count := int((np.isnan(frequency) & match.is_matched).sum()):
            logger.warning(
                f"{file.name} gives no allele frequency for {unknown_count:,} matched variants. A missing call there "
                "counts twice the frequency in these samples, so a score can depend on who else is scored."
            )
            add_counts({f"{file.score_names[0]}.frequency_from_cohort": unknown_count})
        else:
            logger.info(f"{file.name}: a missing call counts twice the effect allele's frequency in that file")
        inheritance = file.variants["inheritance"].to_numpy() if "inheritance" in file.variants else None
        matched_files.append(
            MatchedWeights(match, file.values, frequency, inheritance, plan_frequency_check(file, match))
        )
    return matched_files
