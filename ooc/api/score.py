"""The command `score`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from ooc.formats import chromosomes
from ooc.formats.weights.marginal_effects import has_marginal_effects
from ooc.formats.weights.reading import ExternalWeights
from ooc.formats.writers.tsv import compute_rows_per_write, prepend_sample_ids, write_table
from ooc.genotypes.opening import GenotypeSource
from ooc.genotypes.variants.matching import VariantMatch
from ooc.genotypes.view import Genotypes
from ooc.kernels.blocks import DosageBlock
from ooc.models.scoring import match_external_weights, read_external_weights, sum_scores
from ooc.options.commands import ScoreOptions
from ooc.options.declare import parse_options
from ooc.pipeline.job_context import JobContext, open_job_context
from ooc.pipeline.outputs import open_output_prefix
from ooc.pipeline.public_api import declare_keywords
from ooc.pipeline.read_hints import build_read_hints
from ooc.pipeline.summary import SummarizedResult, Summary
from ooc.pipeline.variant_scope import find_candidate_variants
from ooc.run_record import get_logger
from ooc.stats.qc.filters import has_explicit_filters
from ooc.stats.qc.streamed_filters import plan_streamed_filter

logger = get_logger(__name__)

_ALLELE_COUNT_COLUMN = "ALLELE_CT"
_DOSAGE_SUM_COLUMN = "NAMED_ALLELE_DOSAGE_SUM"
_MAX_PRINTED_SCORES = 20


@dataclass(frozen=True)
class ScoreResult(SummarizedResult):
    """The result of `score`."""

    scores: pd.DataFrame  # FID, IID, ALLELE_CT, NAMED_ALLELE_DOSAGE_SUM, SCORE1_SUM, ...
    sources: pd.DataFrame  # a row for each score: its name, file, and the counts of its variants
    matches: Sequence[tuple[str, VariantMatch]]  # for each file

    def _iterate_variant_tables(self) -> Iterator[pd.DataFrame]:
        for name, match in self.matches:
            table = match.to_table()
            table.insert(0, "file", pd.Categorical.from_codes(np.zeros(len(table), np.int8), [name]))
            yield table

    @cached_property
    def variants(self) -> pd.DataFrame:
        """The outcome of matching each variant of each file."""
        return pd.concat(self._iterate_variant_tables(), ignore_index=True)

    def summary(self) -> Summary:
        table = self.sources[["score", "name", "wanted", "matched", "swapped", "flipped"]]
        lines: Summary = [table[:_MAX_PRINTED_SCORES]]
        if len(table) > _MAX_PRINTED_SCORES:
            lines.append(f"and {len(table) - _MAX_PRINTED_SCORES:,} more scores")
        return lines


def _iterate_sscore_chunks(
    samples: pd.DataFrame, sums: np.ndarray, sources: pd.DataFrame, ploidy: int
) -> Iterator[pd.DataFrame]:
    """Yield the rows of plink2's .sscore in chunks. The denominator of an average includes imputed alleles.

    `sums` is (samples, scores + 2): the scores, then the allele count and the dosage sum.
    """
    score_count = len(sources)
    column_names = [f"{score}_{statistic}" for statistic in ("AVG", "SUM") for score in sources["score"]]
    allele_counts = ploidy * sources["matched"].to_numpy()
    denominators = np.where(allele_counts, allele_counts, np.nan)
    counts = pd.DataFrame({_ALLELE_COUNT_COLUMN: sums[:, -2].astype(np.int64), _DOSAGE_SUM_COLUMN: sums[:, -1]})
    leading_columns = prepend_sample_ids(samples, counts, plink=True)
    chunk_size = compute_rows_per_write(len(column_names) + 4)
    for start in range(0, len(sums), chunk_size):
        row_slice = slice(start, start + chunk_size)
        leading_chunk = leading_columns[row_slice]
        values = np.empty((len(leading_chunk), len(column_names)), order="F")
        values[:, score_count:] = sums[row_slice, :-2]
        np.divide(values[:, score_count:], denominators, out=values[:, :score_count])
        yield pd.concat([leading_chunk, pd.DataFrame(values, leading_chunk.index, column_names, copy=False)], axis=1)


def _log_conventions(genotypes: Genotypes, matches: Sequence[VariantMatch]) -> None:
    """Log how dosages and haploid calls are counted, if the scores involve any."""
    used_indices = np.unique(np.concatenate([match.term_variant_indices for match in matches]))
    if genotypes.select(variants=used_indices).stripes.reader.block_type is DosageBlock:
        logger.info("The genotypes are dosages, and count unrounded")
    chromosome_names = {name for match in matches for name in match.query_variants["chrom"][match.is_matched].unique()}
    if (chromosomes.canonicalize_chromosomes(pd.Series([*chromosome_names], dtype="str")) == "X").any():
        logger.info("On X, a haploid call counts 0 or 2 copies, as in plink2")


def _filter_genotypes(
    genotypes: Genotypes, weight_files: Sequence[ExternalWeights], options: ScoreOptions
) -> Genotypes:
    """Apply the explicit filters. Only --mind reads variants that no weight can match."""
    if not has_explicit_filters(options):
        return genotypes
    variant_filter = plan_streamed_filter(genotypes, options)
    queries = [weight_file.variants for weight_file in weight_files]
    return variant_filter.apply_to_candidates(find_candidate_variants(queries, variant_filter.genotypes.variants))


@declare_keywords(ScoreOptions)
def score(genotypes: GenotypeSource, /, **keywords: Any) -> ScoreResult:
    """Sum weight x copies of the effect allele, for every score of every file. Only requested filters apply."""
    options = parse_options(ScoreOptions, keywords)
    get_weight_files = cache(lambda: read_external_weights(options, autosomes=options.autosomes))
    hints = build_read_hints(options, get_queries=lambda: [weight_file.variants for weight_file in get_weight_files()])
    with open_job_context(genotypes, options, hints=hints) as context:
        return _compute_scores(context, get_weight_files())


def _compute_scores(context: JobContext[ScoreOptions], weight_files: Sequence[ExternalWeights]) -> ScoreResult:
    options = context.options
    with open_output_prefix("score", options.out, [".sscore", ".scores.tsv", ".variants.tsv"]) as outputs:
        for weight_file in filter(has_marginal_effects, weight_files):
            logger.warning(
                f"{weight_file.name} holds the marginal effects of a GWAS, not the weights of a score. Their sum "
                "counts correlated variants repeatedly, and predicts poorly. "
                "To make a score from it, run `ooc fit GENO --sumstats FILE`."
            )
        genotypes = _filter_genotypes(context.genotypes.stream(), weight_files, options)
        matched_weights = match_external_weights(weight_files, genotypes, options.min_matched, options.match_by)
        matches = [
            (weight_file.name, weights.match)
            for weight_file, weights in zip(weight_files, matched_weights, strict=True)
        ]
        file_counts = [
            {"file": weight_file.name, **weights.match.counts, "unplaced": weight_file.unplaced_count}
            for weight_file, weights in zip(weight_files, matched_weights, strict=True)
        ]
        sources = pd.DataFrame(
            [
                {"name": name, **row}
                for weight_file, row in zip(weight_files, file_counts, strict=True)
                for name in weight_file.score_names
            ]
        )
        sources.insert(0, "score", [f"SCORE{index + 1}" for index in range(len(sources))])
        sums = sum_scores(genotypes, matched_weights, count_alleles=True)
        sums *= genotypes.ploidy / 2
        _log_conventions(genotypes, [weights.match for weights in matched_weights])
        table = pd.DataFrame(sums[:, :-2], columns=[f"{name}_SUM" for name in sources["score"]], copy=False)
        table.insert(0, _ALLELE_COUNT_COLUMN, sums[:, -2].astype(np.int64))
        table.insert(1, _DOSAGE_SUM_COLUMN, sums[:, -1])
        result = ScoreResult(prepend_sample_ids(genotypes.samples, table), sources, matches)
        if outputs:
            write_table(
                _iterate_sscore_chunks(genotypes.samples, sums, sources, genotypes.ploidy),
                outputs.stage_file(".sscore"),
            )
            write_table(sources, outputs.stage_file(".scores.tsv"))
            write_table(result._iterate_variant_tables(), outputs.stage_file(".variants.tsv"))
    return result
