"""Check the reading of a weights file against the cohort: its ID column, effect allele, repeats and frequencies."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from ooc.errors import InputError
from ooc.formats.weights.reading import ExternalWeights, lacks_alleles
from ooc.genotypes.variants.index import VariantIndex
from ooc.genotypes.variants.matching import MatchStatus, VariantMatch, match_variants
from ooc.run_record import add_counts, get_logger

logger = get_logger(__name__)

_MIN_VARIANTS_TO_CHECK = 10
_MIN_VARIANTS_TO_INFER_LAYOUT = 20
_MIN_REF_FRACTION = 0.95
# Where genotypes call their major allele REF, as after PLINK 1.9, the genome's REF is still theirs at most variants.
_MIN_SUSPECT_REF_FRACTION = 0.6
_MIN_SUSPECT_REF_Z_SCORE = 3
_POPULATION_VARIANCE = 0.04  # of an allele's frequency between distant populations
_MAX_ALLELE_VARIANCE = 0.25
_MIN_Z_SCORE = 5
_MUNGE_SUMSTATS_AMBIGUITY = (
    "so A1 and A2 could each be the effect allele: MungeSumstats counts A2, most other programs A1. "
    "Name the one that the weights count with --effect-allele-column."
)


@dataclass(frozen=True, eq=False)
class FrequencyCheck:
    """A test that the cohort's frequencies q of the effect alleles do not fall as the file's frequencies f rise.

    A score with the weights f - mean(f) has the mean 2 sum((f - mean(f)) q) over the samples. One more column in the
    scoring pass therefore gives the slope of q on f: near 1 for the right allele, and near -1 for the other.
    """

    name: str
    headings: dict[str, str]  # see `ExternalWeights`
    contrast: np.ndarray  # f - mean(f) for each query variant; 0 where it is unmatched or f is not known
    mean_frequency: float
    needs_confirmation: bool  # see `ExternalWeights.is_effect_inferred`

    def verify_sums(self, sums: np.ndarray) -> None:
        """Apply `verify_mean` to `sums`, each sample's score with the weights `contrast`."""
        self.verify_mean(sums.mean(), len(sums))

    def verify_mean(self, mean_score: float, sample_count: float) -> None:
        """Raise InputError if `mean_score`, over `sample_count` samples, shows a slope near -1.

        With `needs_confirmation`, the slope must be significantly positive.
        """
        sum_of_squares = self.contrast @ self.contrast
        slope = mean_score / 2 / sum_of_squares
        standard_error = np.sqrt((_POPULATION_VARIANCE + _MAX_ALLELE_VARIANCE / (2 * sample_count)) / sum_of_squares)
        if self.needs_confirmation and slope < max(0.5, 2 * standard_error):
            raise InputError(
                f"{self.name} has the columns of MungeSumstats output, but {self.headings['frequency']} does not "
                f"confirm it (slope {slope:.2f}), {_MUNGE_SUMSTATS_AMBIGUITY}"
            )
        # Even a distant population has a slope of 0.5 or more.
        if slope > -0.5 or 0.5 - slope < _MIN_Z_SCORE * standard_error:
            return
        effect = self.headings.get("effect", "the effect allele")
        other = self.headings.get("other")
        remedy = f"If the weights count {other}, pass --effect-allele-column {other}. " if other else ""
        raise InputError(
            f"{self.name}: the allele frequencies in {self.headings['frequency']} contradict the genotypes: they are "
            f"anticorrelated with the frequencies of {effect} in these samples (slope {slope:.2f}), as if the effect "
            f"allele and the other allele were swapped. {remedy}If the weights count {effect}, correct or remove "
            f"the column {self.headings['frequency']}."
        )


def plan_frequency_check(file: ExternalWeights, match: VariantMatch) -> FrequencyCheck | None:
    """Return the check of the frequencies in `file`, or None if too few matched variants have one."""
    frequency = file.variants["frequency"].to_numpy()
    is_known = match.is_matched & ~np.isnan(frequency)
    if is_known.sum() < _MIN_VARIANTS_TO_CHECK or not np.ptp(frequency[is_known]):
        return None
    mean_frequency = float(frequency[is_known].mean())
    contrast = np.where(is_known, frequency - mean_frequency, 0)
    return FrequencyCheck(file.name, file.headings, contrast, mean_frequency, file.is_effect_inferred)


def _choose_id_column(file: ExternalWeights, index: VariantIndex) -> ExternalWeights:
    """Return `file` with its second ID column in use, if the cohort has more of those IDs."""
    if "alternate_id" not in file.variants:
        return file
    rows = np.arange(0, len(file.variants), max(1, len(file.variants) // 10_000))
    id_hits, alternate_hits = (len(index.find_by_id(file.variants[name], rows)[0]) for name in ("id", "alternate_id"))
    is_row_number = file.variants["alternate_id"].iloc[rows].str.isdecimal().all()
    if alternate_hits <= 2 * id_hits or is_row_number:
        return file
    logger.info(f"{file.name}: using its second ID column, whose IDs the genotypes have")
    return replace(file, variants=file.variants.assign(id=file.variants["alternate_id"]))


def _follows_munge_sumstats(file: ExternalWeights, match: VariantMatch) -> bool:
    """Return whether A1 is the cohort's REF throughout, as in MungeSumstats output, whose weights count A2.

    Raise InputError if A1 is REF more often than by chance, and no frequencies can confirm either reading.
    """
    is_ref = match.is_swapped[match.is_exact]
    if not file.may_count_other_allele or not len(is_ref):
        return False
    ref_fraction = is_ref.mean()
    z_score = (2 * ref_fraction - 1) * np.sqrt(len(is_ref))
    if ref_fraction < _MIN_SUSPECT_REF_FRACTION or z_score < _MIN_SUSPECT_REF_Z_SCORE:
        return False
    summary = (
        f"{file.name} has the columns of MungeSumstats output, and A1 is the genotypes' REF in {ref_fraction:.0%} of "
        "the matched variants"
    )
    if len(is_ref) < _MIN_VARIANTS_TO_INFER_LAYOUT or plan_frequency_check(file, match) is None:
        raise InputError(f"{summary}, {_MUNGE_SUMSTATS_AMBIGUITY}")
    if ref_fraction < _MIN_REF_FRACTION:
        return False  # the frequency check refuses the file if FRQ is that of A2
    logger.warning(f"{summary}, so A2 is the effect allele. --effect-allele-column A1 overrides that.")
    return True


def _swap_alleles(file: ExternalWeights) -> ExternalWeights:
    """Return `file` with the roles of its two allele columns exchanged."""
    variants = file.variants.assign(effect=file.variants["other"], other=file.variants["effect"])
    headings = file.headings | {"effect": file.headings["other"], "other": file.headings["effect"]}
    return replace(file, variants=variants, headings=headings, is_effect_inferred=True)


def _exclude_repeats(file: ExternalWeights, match: VariantMatch, index: VariantIndex) -> VariantMatch:
    """Count rows that matched one variant once if their weights agree, and not at all if they differ.

    Rows agree if they give one allele the same weights, or the two alleles opposite ones. Other weights for the two
    alleles are per-allele weights, and both count.
    """
    rows = np.flatnonzero(match.is_matched)
    rows = rows[np.bincount(match.variant_indices[rows])[match.variant_indices[rows]] > 1]
    if not len(rows):
        return match
    query = match.query_variants.iloc[rows]
    is_exact = match.is_exact[rows]
    is_swapped = match.is_swapped[rows]
    effect = query["effect"].to_numpy()
    other = query["other"].to_numpy()
    identity = pd.DataFrame(
        {
            "variant": match.variant_indices[rows],
            "pos": np.where(is_exact, 0, query["pos"]),
            "ref": np.where(is_exact, "", np.where(is_swapped, effect, other)),
            "alt": np.where(is_exact, "", np.where(is_swapped, other, effect)),
            "probe": np.where(index.is_repeated[match.variant_indices[rows]], query["id"], ""),
            "inheritance": query["inheritance"].to_numpy() if "inheritance" in query else 0,
        }
    )
    variant_keys = identity.groupby(list(identity), sort=False).ngroup().to_numpy()

    def find_first_rows(keys: np.ndarray) -> np.ndarray:
        _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return first_indices[inverse]

    values = file.values[rows]
    allele_keys = 2 * variant_keys + is_swapped
    first_of_allele = find_first_rows(allele_keys)
    first_of_variant = find_first_rows(variant_keys)
    is_conflict = np.isin(allele_keys, allele_keys[(values != values[first_of_allele]).any(axis=1)])
    is_mirror = (is_swapped != is_swapped[first_of_variant]) & (identity["inheritance"] == 0).to_numpy()
    is_mirror &= np.isclose(values, -values[first_of_variant], rtol=1e-6, atol=0).all(axis=1)
    is_repeat = ~is_conflict & ((first_of_allele != np.arange(len(rows))) | is_mirror)
    if is_repeat.any():
        logger.info(
            f"{file.name}: {is_repeat.sum():,} rows repeat the variant and weights of an earlier row, and count once"
        )
        add_counts({f"{Path(file.name).name}.repeated": int(is_repeat.sum())})
    if is_conflict.any():
        example = query[is_conflict].iloc[0]
        logger.warning(
            f"{file.name}: {is_conflict.sum():,} rows give one variant different weights and are left out, such as "
            f"{example['id']} at {example['chrom']}:{example['pos']}"
        )
        add_counts({f"{Path(file.name).name}.weights_conflict": int(is_conflict.sum())})
    if is_conflict.sum() == match.is_matched.sum():
        raise InputError(f"{file.name} has no usable weights: every matched variant is listed with different weights.")
    return match.exclude_rows(rows[is_repeat], MatchStatus.REPEATED).exclude_rows(
        rows[is_conflict], MatchStatus.WEIGHTS_CONFLICT
    )


def match_weights(
    file: ExternalWeights, index: VariantIndex, min_matched: float, match_by: str, expects_unmatched: bool = False
) -> tuple[ExternalWeights, VariantMatch]:
    """Match `file` to a cohort. Return the file as the cohort shows that it must be read, and its match.

    With `expects_unmatched`, unmatched variants are logged without a warning.
    """

    def match_file(weights: ExternalWeights) -> VariantMatch:
        return match_variants(
            weights.variants,
            index,
            name=file.name,
            build=file.build,
            min_matched=min_matched,
            match_by=match_by,
            expects_unmatched=expects_unmatched,
        )

    if lacks_alleles(pa.array(file.variants["effect"])) and (index.alt.any() or index.ref.any()):
        raise InputError(
            f"{file.name} does not say which allele its weights count, and the genotypes name theirs. "
            "Add a column effect_allele, or name the column that has it with --effect-allele-column."
        )
    file = _choose_id_column(file, index)
    match = match_file(file)
    if _follows_munge_sumstats(file, match):
        file = _swap_alleles(file)
        match = match_file(file)
    return file, _exclude_repeats(file, match, index)
