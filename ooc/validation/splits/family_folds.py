"""Folds that keep all members of a family together."""

import numpy as np
import pandas as pd

from ooc.errors import InputError
from ooc.genotypes.view import Genotypes
from ooc.options.relatives import RelativeOptions
from ooc.phenotypes.reading import LabelTable
from ooc.run_record import add_counts, get_logger
from ooc.stats.relatedness.adjusted_relationships import find_related_pairs
from ooc.stats.relatedness.families import find_families
from ooc.validation.splits.folds import MIN_FOLD_COUNT

logger = get_logger(__name__)


def _log_families(families: np.ndarray, source: str) -> None:
    sizes = np.bincount(families)
    family_count = int((sizes > 1).sum())
    member_count = int(sizes[sizes > 1].sum())
    if not family_count:
        logger.warning(f"Families {source}: no two samples share one")
        return
    logger.info(
        f"Families {source}: {family_count:,}, with {member_count:,} of {len(families):,} samples; "
        f"the largest has {sizes.max():,}"
    )
    add_counts({"families": family_count, "samples_in_families": member_count})


def read_families(column: str, table: LabelTable, samples: pd.DataFrame) -> np.ndarray:
    """Return an integer family label for each of `samples`, from `column` of `table` or from the FIDs.

    A sample without a label, or with PLINK's placeholder FID of 0, gets a label of its own.
    """
    if column.upper() in ("FID", "#FID") and column not in table.columns:
        labels = pd.Categorical(samples["FID"].mask(samples["FID"].isin(["", "0"])))
    else:
        labels = table.read_labels(column)
    if labels.isna().all():
        raise InputError(f"--families {column}: no sample has a family. Without it, they are found from the genotypes.")
    families = np.where(labels.isna(), len(labels.categories) + np.arange(len(labels)), labels.codes)
    _log_families(families, f"by {column}")
    return families


def infer_families(genotypes: Genotypes, options: RelativeOptions) -> np.ndarray:
    """Return an integer family label for each sample, from the connected components of the related pairs.

    A component too large to leave `MIN_FOLD_COUNT` folds is split where kinship is weakest.
    """
    pairs = find_related_pairs(genotypes, options.family_cutoff)
    sample_count = genotypes.n_samples
    families = find_families(
        pairs.to_sparse_matrix(sample_count),
        sample_count // MIN_FOLD_COUNT,
        max(2, sample_count // options.family_folds),
    )
    _log_families(families, "from the genotypes")
    cut_kinships = pairs.value[families[pairs.first] != families[pairs.second]]
    if len(cut_kinships):
        logger.warning(
            f"Relatives join too many samples to keep in one fold, so they are parted where kinship is weakest. "
            f"{len(cut_kinships):,} of {len(pairs.value):,} related pairs are in two families, with kinship up to "
            f"{cut_kinships.max():.3f}. --relatives shows what that leaves."
        )
        add_counts({"related_pairs_parted": len(cut_kinships)})
    return families


def assign_family_folds(
    fold_count: int, families: np.ndarray, seed: int, cases: np.ndarray | None = None
) -> pd.Categorical:
    """Assign whole families to at most `fold_count` folds, balancing their numbers of cases and of samples.

    Families are taken in descending order of cases, then of size. One with cases goes to the fold with the fewest
    cases, and any other to the smallest fold. A sample whose label in `families` is -1 gets no fold.
    """
    has_family = families >= 0
    family_indices = pd.factorize(families[has_family])[0]
    sample_count = len(family_indices)
    sizes = np.bincount(family_indices)
    case_counts = np.bincount(family_indices, np.zeros(sample_count) if cases is None else cases[has_family])
    order = np.random.default_rng(seed).permutation(len(sizes))
    order = order[np.lexsort((-sizes[order], -case_counts[order]))]

    fold_by_family = np.empty(len(sizes), int)
    fold_sizes = np.zeros(fold_count)
    fold_case_counts = np.zeros(fold_count)
    for family, size, case_count in zip(
        order.tolist(), sizes[order].tolist(), case_counts[order].tolist(), strict=True
    ):
        fold = (fold_sizes + sample_count * fold_case_counts if case_count else fold_sizes).argmin()
        fold_by_family[family] = fold
        fold_sizes[fold] += size
        fold_case_counts[fold] += case_count

    codes = np.full(len(families), -1)
    codes[has_family] = fold_by_family[family_indices]
    return pd.Categorical.from_codes(codes, [str(fold + 1) for fold in range(fold_count)]).remove_unused_categories()
