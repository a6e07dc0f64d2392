"""KING kinship against its dense formula and plink2, and the unrelated sets and families derived from it."""

import subprocess

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import ooc
from ooc.backends.cpu import CpuBackend
from ooc.options.groups import FilterOptions
from ooc.stats.qc.filters import apply_qc_filters
from ooc.stats.relatedness import tiles
from ooc.stats.relatedness.adjusted_relationships import find_related_pairs
from ooc.stats.relatedness.families import find_families, select_unrelated_samples
from ooc.stats.relatedness.kinship import CohortHeterozygosity, _find_candidate_pairs
from tests.cohorts import simulate_cohort
from tests.families import simulate_sibships

UNFILTERED_OPTIONS = {"qc": False, "threads": 1}


def compute_dense_kinship(copies):
    """Evaluate equation 11 of Manichaikul et al. for all pairs, given `copies` (variants, samples)."""
    ref, het, alt = (np.equal(copies, count).T.astype(float) for count in range(3))
    het_counts = het @ (ref + het + alt).T
    min_het_counts = np.minimum(het_counts, het_counts.T)
    with np.errstate(divide="ignore", invalid="ignore"):
        return (
            (het @ het.T - 2 * (ref @ alt.T + alt @ ref.T)) / (2 * min_het_counts)
            + 0.5
            - (het_counts + het_counts.T) / (4 * min_het_counts)
        )


def parse_sample_indices(pairs):
    return tuple(pairs[column].astype(str).str[1:].astype(int).to_numpy() for column in ("IID1", "IID2"))


def assert_same_pairs(pairs, copies, cutoff):
    expected = compute_dense_kinship(copies)
    expected_indices = np.nonzero(np.tril(expected >= cutoff - 1e-12, -1))
    np.testing.assert_array_equal(parse_sample_indices(pairs), expected_indices)
    np.testing.assert_allclose(pairs["KINSHIP"], expected[expected_indices], atol=1e-12)


@pytest.mark.parametrize("cutoff", [-0.05, 0.0, 0.044, 0.25])
@pytest.mark.parametrize("singleton_count", [3, 5, 271])
def test_kinship_finds_every_pair_at_any_missing_rate(monkeypatch, singleton_count, cutoff):
    monkeypatch.setattr(tiles, "_MAX_COLUMNS", 128)
    dense = simulate_sibships(20, 3, singleton_count, 777)
    rng = np.random.default_rng(1)
    dense.copies[rng.random(dense.copies.shape) < rng.choice([0, 0.05, 0.6], dense.copies.shape[1])] = np.nan
    dense.copies[dense.copies[:, 0] == 1, 1] = np.nan  # the worst case for the bound
    dense.copies[dense.copies[:, 2] == 1, 2] = 0  # no heterozygous call, so kinship is undefined
    assert_same_pairs(ooc.kinship(dense.open(), cutoff=cutoff, **UNFILTERED_OPTIONS).pairs, dense.copies, cutoff)


@pytest.mark.parametrize("missing_rate", [0.08, 0.5])
def test_find_candidate_pairs_excludes_unrelated_pairs_despite_missing_calls(missing_rate):
    genotypes = simulate_sibships(10, 2, 80, 20_000, missing_rate=missing_rate).open()
    tile = tiles.Tile(slice(0, 100), slice(0, 100))
    heterozygosity = CohortHeterozygosity.from_genotypes(genotypes)
    rows, _ = _find_candidate_pairs(tile, genotypes.stripes, CpuBackend(), heterozygosity, 0.044)
    assert len(rows) in range(10, 15)


def test_kinship_treats_near_integer_dosages_as_calls():
    dense = simulate_cohort(70, 600, dosages=True)
    calls = np.where(np.abs(dense.copies - dense.copies.round()) <= 0.1, dense.copies.round(), np.nan)
    assert_same_pairs(ooc.kinship(dense.open(), cutoff=0.01, **UNFILTERED_OPTIONS).pairs, calls, 0.01)


def impute_dosages(dense, uncertain_count):
    """Replace the first `uncertain_count` variants with their posterior means given noisy measurements."""
    copies = dense.copies[:uncertain_count]
    rng = np.random.default_rng(1)
    p = copies.mean(axis=1, keepdims=True) / 2
    codes = np.arange(3)[:, None, None]
    measurement = copies + rng.normal(size=copies.shape) * 0.7
    posterior = np.stack([(1 - p) ** 2, 2 * p * (1 - p), p**2]) * np.exp(-((measurement - codes) ** 2) / (2 * 0.7**2))
    copies[:] = (posterior * codes).sum(axis=0) / posterior.sum(axis=0)
    return dense


def shrink_dosages(dense, uncertain_count):
    """Shrink some dosages of the first `uncertain_count` variants toward their mean."""
    copies = dense.copies[:uncertain_count]
    shrinkage = (np.random.default_rng(1).random(copies.shape) - 0.6).clip(min=0)
    copies += shrinkage * (copies.mean(axis=1)[:, None] - copies)
    return dense


@pytest.mark.parametrize("add_uncertainty", [impute_dosages, shrink_dosages])
def test_kinship_is_not_inflated_by_uncertain_dosages(add_uncertainty):
    genotypes = add_uncertainty(simulate_sibships(10, 2, 80, 30_000, missing_rate=0), 20_000).open()
    assert len(ooc.kinship(genotypes, threads=1).pairs) == 10
    assert len(find_related_pairs(apply_qc_filters(genotypes, FilterOptions()), 0.044).value) == 10


def test_kinship_rejects_all_uncertain_variants_and_families_use_the_grm():
    genotypes = shrink_dosages(simulate_sibships(10, 2, 80, 20_000, missing_rate=0), 20_000).open()
    assert len(ooc.kinship(genotypes, **UNFILTERED_OPTIONS).pairs) > 1000
    with pytest.raises(ooc.InputError, match="too uncertain for KING"):
        ooc.kinship(genotypes, threads=1)
    assert len(find_related_pairs(apply_qc_filters(genotypes, FilterOptions()), 0.044).value) == 10


@pytest.mark.parametrize("cutoff", [0.044, -1])
def test_kinship_table_matches_plink2(tmp_path, program, cutoff):
    bed = simulate_sibships(20, 3, 70, 1500, missing_rate=0.03).write_bed(tmp_path / "c")
    ooc.kinship(bed, out=tmp_path / "ooc", cutoff=cutoff, **UNFILTERED_OPTIONS)
    flags = ["--threads", "1", "--make-king-table", "--king-table-filter", str(cutoff), "--out", tmp_path / "plink"]
    subprocess.run([program("plink2"), "--bfile", tmp_path / "c", *flags], check=True, capture_output=True)
    actual = pd.read_csv(tmp_path / "ooc.kin0", sep="\t")
    expected = pd.read_csv(tmp_path / "plink.kin0", sep="\t")
    assert len(actual) > 60
    pd.testing.assert_frame_equal(actual, expected, atol=1e-6)  # plink2 prints six digits


def test_kinship_flags_duplicates_and_retains_one_sample_per_family(tmp_path, caplog):
    dense = simulate_sibships(15, 3, 40, 6000)
    first, second = np.flatnonzero(~dense.table["family"].duplicated(keep=False))[:2]
    dense.copies[:, second] = dense.copies[:, first]
    dense.table.loc[second, "family"] = dense.table["family"][first]
    result = ooc.kinship(dense.open(), out=tmp_path / "k", threads=1)
    assert result.pairs["degree"].value_counts().loc[["first", "duplicate"]].tolist() == [45, 1]
    assert "1 pairs are duplicates" in caplog.text
    assert parse_sample_indices(pd.read_csv(tmp_path / "k.duplicates.kin0", sep="\t")) == (second, first)
    retained_ids = pd.read_csv(tmp_path / "k.unrelated.id", sep="\t")["IID"]
    assert sorted(dense.table.set_index("IID").loc[retained_ids, "family"]) == sorted(set(dense.table["family"]))
    unrelated_result = ooc.kinship(dense.open(), keep=tmp_path / "k.unrelated.id", out=tmp_path / "none", threads=1)
    assert unrelated_result.pairs.empty
    assert (tmp_path / "none.kin0").read_text().startswith("#FID1\tIID1")


def test_kinship_labels_every_pair_at_the_default_cutoff_as_related():
    pairs = ooc.kinship(simulate_sibships(0, 2, 300, 1000).open(), **UNFILTERED_OPTIONS).pairs
    assert pairs["KINSHIP"].between(0.044, 0.0441).any()
    assert "unrelated" not in set(pairs["degree"])


def test_kinship_warns_about_inbred_lines(caplog):
    dense = simulate_cohort(40, 300)
    dense.copies[dense.copies == 1] = 2
    assert ooc.kinship(dense.open(), threads=1).pairs.empty
    assert "KING misses relatives" in caplog.text


def build_graph(edges, sample_count):
    first, second, value = zip(*edges, strict=True)
    one_direction = sparse.csr_array((value, (first, second)), shape=(sample_count, sample_count))
    return one_direction + one_direction.T


@pytest.mark.parametrize("seed", range(5))
def test_select_unrelated_samples_returns_a_maximal_independent_set(seed):
    lower = np.tril(np.random.default_rng(seed).random((80, 80)) < 0.02 * (1 + seed), -1)
    adjacency = lower | lower.T
    is_selected = select_unrelated_samples(sparse.csr_array(adjacency))
    assert not adjacency[np.ix_(is_selected, is_selected)].any()
    assert adjacency[np.ix_(~is_selected, is_selected)].any(axis=1).all()


def test_select_unrelated_samples_matches_the_minimum_degree_heuristic():
    lower = np.tril(np.random.default_rng(1).random((1200, 1200)) < 0.01, -1)
    adjacency = lower | lower.T
    is_undecided = np.ones(1200, bool)
    expected = np.zeros(1200, bool)
    while is_undecided.any():
        sample = np.where(is_undecided, adjacency[:, is_undecided].sum(axis=1), np.inf).argmin()
        expected[sample] = True
        is_undecided[sample] = False
        is_undecided[adjacency[sample]] = False
    np.testing.assert_array_equal(select_unrelated_samples(sparse.csr_array(adjacency)), expected)


def test_select_unrelated_samples_prefers_both_parents_to_their_child():
    assert select_unrelated_samples(build_graph([(0, 1, 1), (0, 2, 1)], 4)).tolist() == [False, True, True, True]


def test_find_families_splits_a_large_component_at_weak_edges():
    strong_edges = [(3 * f + a, 3 * f + b, 0.25) for f in range(10) for a, b in [(0, 1), (0, 2), (1, 2)]]
    graph = build_graph(strong_edges + [(3 * f + 2, 3 * f + 3, 0.05) for f in range(9)], 30)
    assert len(set(find_families(graph, 30, 6))) == 1
    family = find_families(graph, 10, 6)
    assert (family.reshape(10, 3) == family[::3, None]).all()
    assert np.bincount(family).max() == 6
