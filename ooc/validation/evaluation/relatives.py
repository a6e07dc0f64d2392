"""How much of the accuracy comes from test samples that have a relative in their training set."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from ooc.engine.base import track_resumable_stage
from ooc.formats.writers.tsv import prepend_sample_ids
from ooc.genotypes.view import Genotypes
from ooc.options.relatives import MIN_RELATIONSHIP, RelativeOptions
from ooc.stats.relatedness.adjusted_relationships import AdjustedRelationships
from ooc.stats.relatedness.duplicates import find_duplicates
from ooc.validation.evaluation.metrics import Z_95, compute_two_sided_p, iterate_accuracies
from ooc.validation.evaluation.notes import Note, NoteTopic

WITH_RELATIVE = "with_relative"
WITHOUT_RELATIVE = "without_relative"
_MAX_AUTOMATIC_CHECK_COST = 3e11  # samples squared times variants: about half a second on one core
_MIN_GROUP_SIZE = 20  # samples needed to report a group's r
_SIGNIFICANCE_LEVEL = 0.05
_MAX_NAMED_DUPLICATES = 10  # sets of copies listed in a summary


def _compute_difference_p(with_relative: pd.Series, without_relative: pd.Series) -> float:
    """Return the p-value for equal r in two groups, tested on Fisher's z scale.

    The standard errors come from the groups' intervals, which already allow for folds that train on each other.
    """
    bounds = np.array([row[["r", "r_low"]] for row in (with_relative, without_relative)], float).clip(
        -1 + 1e-12, 1 - 1e-12
    )
    fisher_z, fisher_z_low = np.arctanh(bounds).T
    return compute_two_sided_p(
        abs(fisher_z[0] - fisher_z[1]) / max(np.linalg.norm(fisher_z - fisher_z_low) / Z_95, 1e-12)
    )


def _find_duplicate_sets(genotypes: Genotypes) -> list[list[str]]:
    """Find the sets of samples with the same genotypes, as lists of IIDs (FID/IID if IIDs repeat)."""
    with track_resumable_stage("Duplicates"):
        pairs = find_duplicates(genotypes)
    if not len(pairs.first):
        return []
    labels = connected_components(pairs.to_sparse_matrix(genotypes.n_samples), directed=False)[1]
    samples = prepend_sample_ids(genotypes.samples).astype(str)
    names = samples["IID"] if samples["IID"].is_unique else samples["FID"] + "/" + samples["IID"]
    is_duplicate = np.bincount(labels)[labels] > 1
    return [members.tolist() for _, members in names[is_duplicate].groupby(labels[is_duplicate])]


def _describe_duplicates(duplicates: list[list[str]]) -> list[Note]:
    """Return one sentence that names the first sets in `duplicates`, or none if it is empty."""
    if not duplicates:
        return []
    descriptions = [
        " = ".join(members if len(members) <= 4 else [*members[:3], f"{len(members) - 3:,} others"])
        for members in duplicates[:_MAX_NAMED_DUPLICATES]
    ]
    if len(duplicates) > len(descriptions):
        descriptions.append(f"and {len(duplicates) - len(descriptions):,} more sets")
    text = (
        f"Duplicates: {sum(map(len, duplicates)):,} samples have the same genotypes as another "
        f"({'; '.join(descriptions)}). "
        "Copies or identical twins in different folds inflate accuracy; --folds family keeps them together."
    )
    return [Note(text)]


@dataclass(frozen=True)
class RelativesCheck:
    """The relationships of test samples to their training sets, and the accuracy with and without a relative."""

    closest_relationships: pd.DataFrame  # FID, IID, trait, closest_relationship: a row for each row of the predictions
    accuracy: pd.DataFrame  # trait, model, group, n, r, r_low, r_high; r is NaN in a group of under 20
    threshold: float
    chance_level: float  # the relationship that unrelated pairs rarely reach
    families: np.ndarray  # integer family label of each row of the predictions; unique for a sample without relatives
    duplicates: list[list[str]]  # the IIDs of each set of samples with the same genotypes

    def build_notes(self) -> list[Note]:
        notes = [
            Note(self._describe_trait(rows), NoteTopic.RELATIVES, str(trait))
            for trait, rows in self.accuracy.groupby("trait", sort=False)
        ]
        if self.chance_level > self.threshold:
            text = (
                f"Chance alone gives relationships of up to about {self.chance_level:.2f} here, so not all who count "
                "as relatives need be family. Without --relative-threshold, only those above that level count."
            )
            notes.append(Note(text, NoteTopic.RELATIVES))
        return notes + _describe_duplicates(self.duplicates)

    def _describe_trait(self, rows: pd.DataFrame) -> str:
        """Compare accuracy with and without a relative. `rows` are one trait's rows of `accuracy`."""
        with_relative, without_relative = (
            rows[rows["group"] == group].set_index("model") for group in (WITH_RELATIVE, WITHOUT_RELATIVE)
        )
        related_count = int(with_relative["n"].iloc[0])
        unrelated_count = int(without_relative["n"].iloc[0])
        prefix = (
            f"{related_count:,} of {related_count + unrelated_count:,} test samples have a relative in their "
            f"training set (relationship {self.threshold:g} or more)"
        )
        if related_count < _MIN_GROUP_SIZE and related_count <= unrelated_count:
            return prefix + (", too few to compare." if related_count else ".")
        if unrelated_count < _MIN_GROUP_SIZE:
            return f"{prefix}, so this is accuracy among relatives. In unrelated samples it may be lower."
        differences = [
            f"{model} has r = {with_relative['r'][model]:.3f} with one and {without_relative['r'][model]:.3f} without"
            for model in with_relative.index
            if _compute_difference_p(with_relative.loc[model], without_relative.loc[model])
            < _SIGNIFICANCE_LEVEL / len(with_relative)
        ]
        if not differences:
            return f"{prefix}. Accuracy with and without one does not clearly differ."
        return f"{prefix}. Accuracy differs: {'; '.join(differences)}."


def describe_skipped_check() -> str:
    """Return the summary's sentence for a cohort for which `check_relatives` returns None."""
    return (
        "Relatives were not checked: in a cohort this large, comparing all pairs takes time. "
        "They can inflate accuracy; --relatives checks."
    )


def describe_unchecked_cohort(genotypes: Genotypes) -> list[Note]:
    """Return the summary's sentences for a cohort too large for `check_relatives`. Duplicates are still named."""
    return [Note(describe_skipped_check(), NoteTopic.RELATIVES), *_describe_duplicates(_find_duplicate_sets(genotypes))]


def _compute_group_accuracy(table: pd.DataFrame, model: str, external_models: Collection[str]) -> dict[str, float]:
    if len(table) < _MIN_GROUP_SIZE:
        return {"n": len(table), "r": np.nan, "r_low": np.nan, "r_high": np.nan}
    _, accuracy = next(iterate_accuracies(table, [model], external_models, True))
    interval = accuracy.compute_interval()
    return {"n": len(table), "r": accuracy.r, "r_low": interval["r_low"], "r_high": interval["r_high"]}


def _tabulate_accuracy_by_group(
    predictions: pd.DataFrame, has_relative: np.ndarray, models: Sequence[str], external_models: Collection[str]
) -> pd.DataFrame:
    rows = []
    for trait, trait_rows in predictions.groupby("trait", sort=False, observed=True).indices.items():
        groups = {
            WITH_RELATIVE: predictions.iloc[trait_rows[has_relative[trait_rows]]],
            WITHOUT_RELATIVE: predictions.iloc[trait_rows[~has_relative[trait_rows]]],
        }
        rows += [
            {"trait": trait, "model": model, "group": group, **_compute_group_accuracy(table, model, external_models)}
            for model in models
            for group, table in groups.items()
        ]
    return pd.DataFrame(rows)


def check_relatives(
    genotypes: Genotypes,
    predictions: pd.DataFrame,
    models: Sequence[str],
    options: RelativeOptions,
    *,
    external_models: Collection[str] = (),
    untested: pd.DataFrame | None = None,
) -> RelativesCheck | None:
    """Find each test sample's closest relative in its training set, and compare accuracy with and without one.

    Returns None if the check was not requested and its cost exceeds `_MAX_AUTOMATIC_CHECK_COST`.

    `genotypes` are filtered and standardized. A sample's training set consists of the samples with the same trait in
    other folds and in `untested` (FID, IID, trait). `external_models` were trained on other data.
    """

    def is_too_costly(sample_count: int) -> bool:
        return not options.relatives and sample_count**2 * genotypes.n_variants > _MAX_AUTOMATIC_CHECK_COST

    if is_too_costly(predictions["IID"].nunique()):  # a lower bound, which saves matching the IDs
        return None
    rows = pd.concat([predictions[["FID", "IID", "trait", "fold"]], untested])
    ids = pd.MultiIndex.from_frame(prepend_sample_ids(genotypes.samples))
    used_samples, sample_indices = np.unique(
        ids.get_indexer(pd.MultiIndex.from_frame(rows[["FID", "IID"]])), return_inverse=True
    )
    if used_samples[0] < 0:
        raise ValueError("`predictions` or `untested` has samples that are not in `genotypes`.")
    if is_too_costly(len(used_samples)):
        return None
    trait_indices, traits = pd.factorize(rows["trait"])
    folds = np.full((len(traits), len(used_samples)), -1, np.int32)
    folds[trait_indices, sample_indices] = pd.factorize(rows["fold"], use_na_sentinel=False)[0]
    splits, split_by_trait = np.unique(folds, axis=0, return_inverse=True)
    genotypes = genotypes.select(used_samples)
    relatedness = AdjustedRelationships.from_genotypes(genotypes)
    threshold = relatedness.resolve_threshold(options.relative_threshold, MIN_RELATIONSHIP)
    with track_resumable_stage("Relatives"):
        closest_by_split, families = relatedness.find_closest_relatives(splits)
    relationships = closest_by_split[split_by_trait[trait_indices], sample_indices][: len(predictions)].astype(float)
    return RelativesCheck(
        predictions[["FID", "IID", "trait"]].assign(closest_relationship=relationships),
        _tabulate_accuracy_by_group(predictions, relationships >= threshold, models, external_models),
        threshold,
        relatedness.chance_level,
        families[sample_indices[: len(predictions)]],
        _find_duplicate_sets(genotypes),
    )
