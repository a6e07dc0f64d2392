"""Pruning against PLINK's, and against dense correlations."""

import subprocess

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.kernels.blocks import CallBlock
from ooc.kernels.products.linkage import build_bit_planes, compute_called_r2
from ooc.options.groups import LdWindowOptions
from ooc.stats.ld import pruning
from ooc.stats.ld.pruning import build_ld_graph, prune_variants
from tests.cohorts import encode_bed_rows, simulate_cohort


@pytest.mark.parametrize(("missing_rate", "window", "r2"), [(0, 500, 0.2), (0.1, 60, 0.1), (0.01, 700, 0.03)])
def test_prune_variants_matches_plink(program, tmp_path, missing_rate, window, r2):
    dense = simulate_cohort(301, 9000, missing_rate=missing_rate)
    dense.variants["pos"] = np.random.default_rng(1).geometric(1e-4, 9000).cumsum()
    genotypes = ooc.open(dense.write_bed(tmp_path / "c"), cache=tmp_path)
    assert len(genotypes.stripes) > 2
    flags = f"--bfile c --indep-pairwise {window}kb 1 {r2} --threads 1 --out c"
    subprocess.run([program("plink1.9"), *flags.split()], cwd=tmp_path, check=True, capture_output=True)
    retained = dense.variants["id"][prune_variants(genotypes, LdWindowOptions(window_kb=window, r2=r2))]
    assert retained.tolist() == (tmp_path / "c.prune.in").read_text().split()


@pytest.mark.parametrize(("window", "expected_count"), [(1, 2), (1.001, 1)])
def test_prune_variants_applies_the_window_with_base_pair_precision(window, expected_count):
    dense = simulate_cohort(200, 2)
    dense.copies[1] = dense.copies[0]
    dense.variants["chrom"] = "1"
    dense.variants["pos"] = [1, 1002]
    assert len(prune_variants(dense.open(), LdWindowOptions(window_kb=window))) == expected_count


def test_prune_variants_detects_a_duplicate_despite_missing_calls():
    dense = simulate_cohort(200, 2, missing_rate=0)
    dense.copies[1] = dense.copies[0]
    dense.variants["chrom"] = "1"
    dense.copies[0, :30] = dense.copies[1, -30:] = np.nan
    assert len(prune_variants(dense.open(), LdWindowOptions(r2=0.99))) == 1


@pytest.mark.parametrize("map_type", ["mapped", "shuffled", "unmapped"])
def test_prune_variants_leaves_no_linked_pair_in_a_long_window_regardless_of_stripes(map_type):
    dense = simulate_cohort(100, 9000)
    rng = np.random.default_rng(2)
    if map_type == "unmapped":
        dense.variants["pos"] *= 0
    elif map_type == "shuffled":
        dense.variants["pos"] = rng.permutation(dense.variants["pos"])
    windows = LdWindowOptions(window_kb=20_000, r2=0.1)
    second_half = np.arange(4500, 9000)
    retained = np.intersect1d(prune_variants(dense.open(), windows), second_half)
    subset = ooc.open(dense.copies[second_half], samples=dense.samples, variants=dense.variants.iloc[second_half])
    np.testing.assert_array_equal(retained, second_half[prune_variants(subset, windows)])
    position = dense.variants["pos"].to_numpy()[retained] if map_type != "unmapped" else 5000 * retained
    is_in_window = np.abs(np.subtract.outer(position, position)) <= 20_000_000
    assert 0.09 < np.triu(pd.DataFrame(dense.copies[retained].T).corr() ** 2 * is_in_window, 1).max() <= 0.1 + 1e-9


def list_links(genotypes, windows):
    """Return the graph's links as a set of pairs of variant IDs."""
    starts, stops, predecessors = build_ld_graph(genotypes, windows)
    ids = genotypes.variants["id"].to_numpy()
    return {
        (ids[index], ids[other]) for index in range(len(ids)) for other in predecessors[starts[index] : stops[index]]
    }


@pytest.mark.parametrize("batch_size", [None, 1500])
def test_prune_and_graph_give_the_sorted_result_on_a_shuffled_map(batch_size, monkeypatch):
    if batch_size:
        monkeypatch.setattr(pruning, "_get_batch_size", lambda _: batch_size)
    dense = simulate_cohort(100, 9000)
    order = np.random.default_rng(3).permutation(9000)
    in_order = dense.open()
    shuffled = ooc.open(dense.copies[order], samples=dense.samples, variants=dense.variants.iloc[order])
    assert len(shuffled.stripes) > 2
    np.testing.assert_array_equal(
        np.sort(order[prune_variants(shuffled, LdWindowOptions())]), prune_variants(in_order, LdWindowOptions())
    )
    assert list_links(shuffled, LdWindowOptions()) == list_links(in_order, LdWindowOptions())


def test_ld_windows_of_a_shuffled_map_have_bounded_length():
    """Check that the window length in variants is bounded, which makes the time of pruning linear."""
    dense = simulate_cohort(10, 4000)
    dense.variants["pos"] = np.random.default_rng(4).permutation(dense.variants["pos"])
    end_indices = pruning.LdWindows.from_genotypes(dense.open(), LdWindowOptions(window_kb=100)).window_end_indices
    assert (end_indices - np.arange(4000)).max() <= 10


@pytest.mark.parametrize(("sample_count", "missing_rate"), [(5, 0), (6, 0.5), (67, 0.5), (2100, 0.02)])
def test_called_r2_uses_the_samples_with_both_calls(sample_count, missing_rate):
    copies = simulate_cohort(sample_count, 25, missing_rate=missing_rate, causal_fraction=1).copies
    variants = list(zip(*build_bit_planes(CallBlock.from_bed_rows(encode_bed_rows(copies), sample_count)), strict=True))
    actual = [[compute_called_r2(*first, *second, sample_count)[0] for first in variants] for second in variants]
    np.testing.assert_allclose(actual, pd.DataFrame(copies.T).corr().fillna(0) ** 2, atol=1e-9)


@pytest.mark.parametrize("r2", [0.05, 0.2])
def test_build_ld_graph_finds_every_link_of_a_cohort_large_enough_for_sketches(r2):
    rng = np.random.default_rng(0)
    sample_count = 33_000
    haplotypes = np.empty((60, 2, sample_count), np.int8)
    for index, frequency in enumerate(np.repeat([0.002, 0.01, 0.3], 20)):
        new_alleles = rng.random((2, sample_count)) < frequency
        is_copied = rng.random((2, sample_count)) < (0.85 if index % 20 else 0)
        haplotypes[index] = np.where(is_copied, haplotypes[index - 1], new_alleles)
    copies = haplotypes.sum(axis=1)
    variants = pd.DataFrame({"chrom": "1", "pos": np.arange(1, 61), "id": np.arange(60), "ref": "A", "alt": "G"})
    graph = build_ld_graph(ooc.open(copies, variants=variants), LdWindowOptions(r2=r2))
    expected = np.tril(np.corrcoef(copies) ** 2 > r2, -1)
    assert 100 < expected.sum() < 500
    for variant, (start, stop) in enumerate(zip(graph.starts, graph.stops, strict=True)):
        np.testing.assert_array_equal(graph.predecessors[start:stop], np.flatnonzero(expected[variant]))


@pytest.mark.parametrize(("minority", "frequency"), [(slice(33_000, None), 0.1), (slice(64, 256), 0.008)])
def test_build_ld_graph_finds_a_link_caused_by_a_population_of_adjacent_samples(minority, frequency):
    frequencies = np.full(40_000, frequency)
    frequencies[minority] = 1
    copies = np.random.default_rng(0).binomial(2, frequencies, (2, len(frequencies))).astype(np.int8)
    assert np.corrcoef(copies)[0, 1] ** 2 > 0.25
    variants = pd.DataFrame({"chrom": "1", "pos": [1, 2], "id": ["a", "b"], "ref": "A", "alt": "G"})
    graph = build_ld_graph(ooc.open(copies, variants=variants), LdWindowOptions(r2=0.2))
    assert graph.predecessors.tolist() == [0]
