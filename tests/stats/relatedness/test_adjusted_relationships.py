"""Relationships free of population structure, against simulated pedigrees and real breeding panels."""

import numpy as np
import pytest

import ooc
from ooc.options.groups import FilterOptions
from ooc.stats.pca import ancestry_axes
from ooc.stats.qc.filters import apply_qc_filters
from ooc.stats.relatedness import adjusted_relationships, tiles
from ooc.stats.relatedness.adjusted_relationships import AdjustedRelationships, find_related_pairs
from ooc.stats.relatedness.duplicates import find_duplicates
from ooc.stats.relatedness.grm import SamplePairs
from tests.cohorts import simulate_cohort
from tests.families import compute_dense_grm, simulate_sibships
from tests.populations import build_cohort, draw_children, draw_frequencies, draw_haplotypes, draw_populations

VARIANT_COUNT = 3000


def draw_admixed(rng):
    fractions = rng.beta(0.7, 1.5, 300)
    return draw_haplotypes(rng, draw_frequencies(rng, VARIANT_COUNT, 2, 0.15), np.c_[fractions, 1 - fractions])


def draw_first_generation_crosses(rng):
    """KING gives two unrelated crosses a kinship of Fst / 2."""
    haplotypes = draw_populations(rng, [180, 180], VARIANT_COUNT, 0.2)
    crosses = draw_children(rng, haplotypes, np.arange(60), np.arange(300, 360))
    return np.concatenate([haplotypes[:, :, 60:300], crosses], axis=2)


STRUCTURES = {
    "minority": lambda rng: draw_populations(rng, [240, 60], VARIANT_COUNT),
    "small population": lambda rng: draw_populations(rng, [290, 10], VARIANT_COUNT, 0.2),
    "breeds": lambda rng: draw_populations(rng, [20] * 15, VARIANT_COUNT, 0.3),
    "many breeds": lambda rng: draw_populations(rng, [10] * 30, VARIANT_COUNT, 0.15),
    "admixed": draw_admixed,
    "crosses": draw_first_generation_crosses,
}


def standardize_cohort(dense):
    return apply_qc_filters(dense.open(), FilterOptions())


def get_pair_set(pairs):
    return set(zip(pairs.first.tolist(), pairs.second.tolist(), strict=True))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_find_related_pairs_finds_exactly_the_relatives_in_a_structured_cohort(structure):
    rng = np.random.default_rng(0)
    founders = STRUCTURES[structure](rng)
    mothers = np.array([0, 2, 4, 296, 298])
    fathers = np.array([1, 3, 295, 297, 299])
    haplotypes = np.concatenate([founders, draw_children(rng, founders, mothers, fathers)], axis=2)
    pairs = find_related_pairs(standardize_cohort(build_cohort(haplotypes)), None)
    expected = {(300 + child, parent) for parents in (mothers, fathers) for child, parent in enumerate(parents)}
    assert get_pair_set(pairs) == expected
    assert 0.177 < np.median(pairs.value) < 0.27  # first degree; estimating a small population's mean lowers it


@pytest.mark.parametrize(
    ("family_count", "family_size", "compares_all_pairs"), [(20, 2, False), (1, 12, True), (4, 70, True)]
)
def test_find_ancestry_axes_compares_all_pairs_only_if_families_have_pcs(
    monkeypatch, family_count, family_size, compares_all_pairs
):
    rng = np.random.default_rng(0)
    founders = draw_populations(rng, [240, 60], 800, 0.2)
    mothers = np.repeat(2 * np.arange(family_count), family_size)
    haplotypes = np.concatenate([founders, draw_children(rng, founders, mothers, mothers + 1)], axis=2)
    genotypes = standardize_cohort(build_cohort(haplotypes))
    compared_counts = []
    find_close_relatives = ancestry_axes.find_close_relatives
    monkeypatch.setattr(ancestry_axes, "_MAX_UNSCREENED_SAMPLES", 100)
    monkeypatch.setattr(ancestry_axes, "_SCREENED_SAMPLES", 80)
    monkeypatch.setattr(
        ancestry_axes,
        "find_close_relatives",
        lambda subset: compared_counts.append(subset.n_samples) or find_close_relatives(subset),
    )
    (axis,) = ancestry_axes.find_ancestry_axes(genotypes).T
    assert (genotypes.n_samples in compared_counts) == compares_all_pairs
    is_minority = np.isin(np.arange(genotypes.n_samples), range(240, 300))
    assert abs(np.corrcoef(axis, is_minority)[0, 1]) > 0.98


@pytest.mark.parametrize("population_sizes", [[1488, 12], [1500]])
def test_find_related_pairs_finds_no_pairs_if_ld_produces_the_leading_pcs(population_sizes):
    rng = np.random.default_rng(0)
    haplotypes = draw_populations(rng, population_sizes, 2400, 0.15)
    copy_counts = np.where(np.arange(2400) % 120, 1, 25)  # 20 blocks of complete LD, whose PCs precede the population's
    pairs = find_related_pairs(standardize_cohort(build_cohort(haplotypes.repeat(copy_counts, 1))), None)
    assert not len(pairs.value)


def test_find_related_pairs_distinguishes_inbred_populations_from_replicated_lines():
    lines = draw_populations(np.random.default_rng(0), [160, 40], VARIANT_COUNT)[[0, 0]]
    pairs = find_related_pairs(standardize_cohort(build_cohort(lines[:, :, [*range(200), 0, 199]])), None)
    assert get_pair_set(pairs) == {(200, 0), (201, 199)}
    np.testing.assert_allclose(pairs.value, 0.5, atol=0.02)


@pytest.mark.parametrize("family_count", [3, 10])
def test_find_related_pairs_keeps_families_of_inbred_lines(family_count):
    rng = np.random.default_rng(0)
    family = np.arange(150) % family_count
    hybrids = draw_populations(rng, [family_count], VARIANT_COUNT)
    lines = draw_children(rng, hybrids, family, family)[[0, 0]]
    pairs = find_related_pairs(standardize_cohort(build_cohort(lines)), None)
    expected = np.nonzero(np.tril(family[:, None] == family, -1))
    assert get_pair_set(pairs) == get_pair_set(SamplePairs(*expected, None))


@pytest.mark.parametrize("variant_count", [3, 10, 100, 300, 1000])
def test_find_related_pairs_finds_no_chance_pairs_with_few_variants(variant_count):
    assert not len(find_related_pairs(standardize_cohort(simulate_cohort(400, variant_count)), None).value)


def test_find_related_pairs_uses_king_in_a_large_cohort(monkeypatch):
    monkeypatch.setattr(adjusted_relationships, "_MIN_KING_SAMPLES", 100)
    monkeypatch.setattr(adjusted_relationships, "_MIN_KING_VARIANTS", 100)
    genotypes = simulate_sibships(10, 2, 80, 10_000).open()
    pairs = find_related_pairs(apply_qc_filters(genotypes, FilterOptions()), None)
    assert len(pairs.value) == 10
    np.testing.assert_allclose(np.sort(pairs.value), np.sort(ooc.kinship(genotypes).pairs["KINSHIP"]))


def test_adjusted_relationships_equal_the_grm_without_structure(monkeypatch):
    monkeypatch.setattr(tiles, "_MAX_COLUMNS", 128)
    dense = simulate_sibships(60, 3, 120, 1000)
    matrix = AdjustedRelationships.from_genotypes(apply_qc_filters(dense.open(), FilterOptions(qc=False)))
    pairs = SamplePairs.concatenate(matrix.iterate_pairs(0.25))
    actual = pairs.to_sparse_matrix(300).toarray() + np.diag(matrix.diagonal)
    expected = compute_dense_grm(dense.copies)
    np.testing.assert_allclose(actual, expected * (expected >= 0.25), atol=1e-5)


def test_find_related_pairs_in_one_population_of_a_standardized_cohort():
    genotypes = standardize_cohort(build_cohort(STRUCTURES["minority"](np.random.default_rng(0))))
    assert not len(find_related_pairs(genotypes.select(slice(240, 300)), None).value)


@pytest.mark.parametrize("is_inbred", [False, True])
def test_find_duplicates_tolerates_errors_and_missing_calls_and_ignores_sibs(is_inbred):
    rng = np.random.default_rng(0)
    dense = simulate_sibships(30, 3, 110, VARIANT_COUNT, missing_rate=0)
    if is_inbred:
        dense.copies[:] = 2 * rng.binomial(1, dense.copies / 2)
    dense.copies[:, 190:] = dense.copies[:, :10]
    is_error = rng.random(dense.copies.shape) < 0.01
    dense.copies[is_error] = 2 - dense.copies[is_error]
    dense.copies[rng.random(dense.copies.shape) < 0.03] = np.nan
    pairs = find_duplicates(apply_qc_filters(dense.open(), FilterOptions(qc=False)))
    assert get_pair_set(pairs) == {(190 + index, index) for index in range(10)}
