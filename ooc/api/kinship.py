"""The command `kinship`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from ooc.engine.base import track_resumable_stage
from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import DIPLOID
from ooc.formats.writers.tsv import prepend_sample_ids, write_table
from ooc.genotypes.view import Genotypes
from ooc.options import commands
from ooc.pipeline.job_context import JobContext, define_job
from ooc.pipeline.outputs import open_output_prefix
from ooc.pipeline.summary import SummarizedResult, Summary
from ooc.run_record import add_counts, get_logger
from ooc.stats.qc.filters import apply_qc_filters
from ooc.stats.relatedness.families import select_unrelated_samples
from ooc.stats.relatedness.grm import SamplePairs
from ooc.stats.relatedness.kinship import (
    DEGREE_LIMITS,
    DEGREES,
    CohortHeterozygosity,
    KinshipPairs,
    iterate_related_pairs,
    select_well_called_variants,
)

logger = get_logger(__name__)

_BYTES_PER_PAIR = 160  # a row of the table, with its copies and its edge in the graph
_MIN_RELIABLE_VARIANT_COUNT = 5000  # with fewer variants, many unrelated pairs reach third-degree kinship by chance


@dataclass(frozen=True)
class KinshipResult(SummarizedResult):
    """The result of `kinship`."""

    pairs: pd.DataFrame  # plink2's columns, then `degree`: duplicate, first, second, third or unrelated
    unrelated: pd.DataFrame  # FID and IID of a maximal set of samples that contains no related pair
    n_samples: int
    cutoff: float

    @property
    def duplicates(self) -> pd.DataFrame:
        """The pairs that are duplicate samples or identical twins."""
        return self.pairs[self.pairs["degree"] == "duplicate"]

    def summary(self) -> Summary:
        lines: Summary = [f"{len(self.pairs):,} pairs have kinship {self.cutoff:g} or more"]
        if len(self.pairs):
            degree_counts = self.pairs["degree"].value_counts(sort=False)[::-1]
            lines.append(degree_counts[degree_counts > 0].reset_index(name="pairs"))
        lines.append(f"{len(self.unrelated):,} of {self.n_samples:,} samples form an unrelated set")
        return lines


def _find_related_pairs(genotypes: Genotypes, cutoff: float) -> KinshipPairs:
    """Return the pairs whose kinship is at least `cutoff`, in plink2's order."""
    heterozygosity = CohortHeterozygosity.from_genotypes(genotypes)
    if heterozygosity.is_inbred:
        logger.warning(
            f"Heterozygous calls are {heterozygosity.inbreeding:.0%} fewer than expected. KING misses relatives and "
            "duplicates among inbred samples: use `ooc grm` for those."
        )
    elif homozygous_sample_count := int((heterozygosity.heterozygous_counts == 0).sum()):
        logger.warning(
            f"{homozygous_sample_count:,} samples have no heterozygous call, so no kinship. They count as unrelated."
        )
    if genotypes.n_variants < _MIN_RELIABLE_VARIANT_COUNT:
        logger.warning(f"With only {genotypes.n_variants:,} variants, distant relatives cannot be told from chance")
    max_pair_count = genotypes.get_memory_budget().work_bytes // _BYTES_PER_PAIR
    pair_count = 0
    pair_batches = []
    for pair_batch in iterate_related_pairs(genotypes, heterozygosity, cutoff):
        pair_batches.append(pair_batch)
        pair_count += len(pair_batch.first)
        if pair_count > max_pair_count:
            raise InputError(
                f"Over {max_pair_count:,} pairs have kinship {cutoff:g} or more. Raise --cutoff or --memory."
            )
    pairs = KinshipPairs(*map(np.concatenate, zip(*pair_batches, strict=True)))
    order = np.argsort(pairs.first, kind="stable")
    return KinshipPairs(*(array[order] for array in pairs))


def _build_pair_table(pairs: KinshipPairs, samples: pd.DataFrame) -> pd.DataFrame:
    """Return `KinshipResult.pairs` for `pairs`, whose indices refer to the rows of `samples`."""
    sample_ids = prepend_sample_ids(samples).astype("category")
    id_columns = {
        f"{column}{number}": sample_ids[column].array[sample_indices]
        for number, sample_indices in [(1, pairs.first), (2, pairs.second)]
        for column in sample_ids
    }
    return pd.DataFrame(
        {
            **id_columns,
            "NSNP": pairs.called_count,
            "HETHET": pairs.both_heterozygous_count / pairs.called_count,
            "IBS0": pairs.opposite_homozygous_count / pairs.called_count,
            "KINSHIP": pairs.kinship,
            "degree": pd.Categorical.from_codes(np.searchsorted(DEGREE_LIMITS, pairs.kinship), DEGREES),
        }
    )


def _write_kin0(pairs: pd.DataFrame, has_fids: bool, path: Path) -> None:
    table = pairs.drop(columns=["degree"] if has_fids else ["degree", "FID1", "FID2"])
    write_table(table.rename(columns={table.columns[0]: f"#{table.columns[0]}"}), path)


@define_job(commands.KinshipOptions)
def kinship(context: JobContext[commands.KinshipOptions]) -> KinshipResult:
    """Find the pairs whose KING-robust kinship is at least `cutoff`, the duplicates, and an unrelated set."""
    options = context.options
    if (ploidy := context.genotypes.ploidy) > DIPLOID:
        raise InputError(
            f"KING needs diploid calls, but {context.genotypes.source.name} has ploidy {ploidy}. Use `ooc grm`."
        )
    with open_output_prefix("kinship", options.out, [".kin0", ".duplicates.kin0", ".unrelated.id"]) as outputs:
        genotypes = apply_qc_filters(context.genotypes, options)
        with track_resumable_stage("Kinship"):
            well_called_genotypes = select_well_called_variants(genotypes) if options.qc else genotypes
            if well_called_genotypes is None:
                raise InputError(
                    f"The dosages in {genotypes.source.name} are too uncertain for KING: unrelated samples would "
                    "look related. Give the genotyped variants, or use `ooc grm`. --no-qc proceeds as plink2 does."
                )
            pairs = _find_related_pairs(well_called_genotypes, options.cutoff)
        samples = genotypes.samples
        edges = SamplePairs(pairs.first, pairs.second, np.ones(len(pairs.first), bool))
        is_unrelated = select_unrelated_samples(edges.to_sparse_matrix(len(samples)))
        result = KinshipResult(
            _build_pair_table(pairs, samples), prepend_sample_ids(samples[is_unrelated]), len(samples), options.cutoff
        )
        if duplicate_count := len(result.duplicates):
            example = result.duplicates.iloc[0]
            logger.warning(
                f"{duplicate_count:,} pairs are duplicates or identical twins, "
                f"such as {example['IID1']} and {example['IID2']}"
            )
            add_counts({"duplicate_pairs": duplicate_count})
        if outputs:
            sample_ids = prepend_sample_ids(samples, plink=True)
            _write_kin0(result.pairs, "#FID" in sample_ids, outputs.stage_file(".kin0"))
            _write_kin0(result.duplicates, "#FID" in sample_ids, outputs.stage_file(".duplicates.kin0"))
            write_table(sample_ids[is_unrelated], outputs.stage_file(".unrelated.id"))
    return result
