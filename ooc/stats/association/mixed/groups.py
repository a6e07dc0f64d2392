"""The groups of variants that a mixed model leaves out in turn: chromosomes, or segments where there are none."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ooc.formats import chromosomes
from ooc.genotypes.view import Genotypes
from ooc.run_record import get_logger

logger = get_logger(__name__)

_MAX_GROUP_COUNT = 32  # more chromosomes or scaffolds than this are merged
_SEGMENT_COUNT = 10
_MAX_LISTED_CHROMOSOMES = 5
_MAX_CHROMOSOME_FRACTION = 0.9  # of the model's variants: leaving out more would leave no usable model


class LocoGroups(NamedTuple):
    """Each variant's group. The last group has no variant of the model: its tests use the whole model."""

    model_labels: np.ndarray  # (model variants,)
    tested_labels: np.ndarray  # (tested variants,)
    group_count: int

    @property
    def model_fractions(self) -> np.ndarray:
        """(groups,): the fraction of the model's variants in each group."""
        return np.bincount(self.model_labels, minlength=self.group_count) / len(self.model_labels)

    @property
    def tested_groups(self) -> list[int]:
        return np.flatnonzero(np.bincount(self.tested_labels)).tolist()


def _get_chromosome_names(variants: pd.DataFrame) -> pd.Series:
    return chromosomes.canonicalize_chromosomes(variants["chrom"]).fillna("")


def _label_by_chromosome(model_names: pd.Series, tested_names: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels of the model's and the tested variants, with -1 for a chromosome that the model lacks."""
    codes, unique_names = pd.factorize(model_names)
    labels = np.arange(len(unique_names))
    if len(labels) > _MAX_GROUP_COUNT:
        counts = np.bincount(codes)
        labels = ((counts.cumsum() - counts / 2) * _MAX_GROUP_COUNT / len(codes)).astype(int)
    return labels[codes], np.append(labels, -1)[unique_names.get_indexer(tested_names)]


def _label_by_segment(model_coordinates: np.ndarray, tested_coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    boundaries = np.quantile(model_coordinates, np.arange(1, _SEGMENT_COUNT) / _SEGMENT_COUNT)
    return np.searchsorted(boundaries, model_coordinates), np.searchsorted(boundaries, tested_coordinates)


def _label_without_chromosomes(model: Genotypes, tested: Genotypes) -> tuple[np.ndarray, np.ndarray]:
    """Split the model's variants by position if they are on one chromosome, and otherwise in file order."""
    names = _get_chromosome_names(model.variants)
    positions = model.variants["pos"].to_numpy()
    if names.nunique() == 1 and len(np.unique(positions)) > len(positions) / 2:
        model_labels, tested_labels = _label_by_segment(positions, tested.variants["pos"].to_numpy())
        return model_labels, np.where(_get_chromosome_names(tested.variants) == names.iloc[0], tested_labels, -1)
    model_labels, tested_labels = _label_by_segment(model.variant_indices, tested.variant_indices)
    return model_labels, tested_labels if model.source is tested.source else np.full(tested.n_variants, -1)


def _fill_labels_by_id(
    model: Genotypes, model_labels: np.ndarray, tested: Genotypes, tested_labels: np.ndarray
) -> np.ndarray:
    """Replace each -1 in `tested_labels` by the label of the model's variant with that ID, if there is exactly one.

    The files may lack a map or name their chromosomes differently, and no variant may be tested against itself.
    If all such matches on a chromosome have one label, its other variants get that label too.
    """
    labels_by_id = pd.Series(model_labels, model.variants["id"])
    labels_by_id = labels_by_id[~labels_by_id.index.duplicated(keep=False)]
    is_unlabeled = tested_labels < 0
    variants = tested.variants[is_unlabeled]
    labels = variants["id"].map(labels_by_id)
    by_chromosome = labels.groupby(_get_chromosome_names(variants))
    chromosome_labels = by_chromosome.transform("first").where(by_chromosome.transform("nunique") == 1)
    tested_labels = tested_labels.copy()
    tested_labels[is_unlabeled] = labels.fillna(chromosome_labels).fillna(-1)
    return tested_labels


def _log_unlabeled_chromosomes(tested: Genotypes, tested_labels: np.ndarray) -> None:
    names = _get_chromosome_names(tested.variants[tested_labels < 0]).value_counts().index
    logger.info(
        f"{(tested_labels < 0).sum():,} variants are tested against the whole model, which has no variant on their "
        f"chromosomes: {', '.join(names[:_MAX_LISTED_CHROMOSOMES])}"
    )


def assign_loco_groups(model: Genotypes, tested: Genotypes) -> LocoGroups:
    """Group the variants of `model` and `tested`. At least two groups have variants of `model`."""
    model_names = _get_chromosome_names(model.variants)
    if model_names.value_counts().iloc[0] <= _MAX_CHROMOSOME_FRACTION * len(model_names):
        model_labels, tested_labels = _label_by_chromosome(model_names, _get_chromosome_names(tested.variants))
    else:
        logger.warning(
            f"The mixed model's variants have no map or are on one chromosome, so it leaves out {_SEGMENT_COUNT} "
            "segments in turn. Variants in LD with another segment lose power. "
            "Pass genome-wide variants with --model-genotypes."
        )
        model_labels, tested_labels = _label_without_chromosomes(model, tested)
    if tested_labels.min() < 0:
        tested_labels = _fill_labels_by_id(model, model_labels, tested, tested_labels)
    if tested_labels.min() < 0:
        _log_unlabeled_chromosomes(tested, tested_labels)
    used_labels, model_labels = np.unique(model_labels, return_inverse=True)
    tested_labels = pd.Index(used_labels).get_indexer(tested_labels) % (len(used_labels) + 1)
    return LocoGroups(model_labels.astype(np.int8), tested_labels.astype(np.int8), len(used_labels) + 1)
