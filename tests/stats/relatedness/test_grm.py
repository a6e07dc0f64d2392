"""The genomic relationship matrix against dense products, PLINK and GEMMA."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import Client, LocalCluster

import ooc
from ooc.errors import InputError
from ooc.options.groups import FilterOptions
from ooc.stats.qc.filters import apply_qc_filters
from ooc.stats.relatedness import grm, tiles
from tests.cohorts import simulate_cohort, standardize_copies
from tests.families import compute_dense_grm, simulate_sibships

UNFILTERED_OPTIONS = {"qc": False, "threads": 1}
ROUNDING_TOLERANCE = 5e-6  # of float32 sums


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_MAX_ROWS", 128)
    monkeypatch.setattr(tiles, "_MAX_COLUMNS", 256)


def select_polymorphic(copies):
    return copies[np.nanmax(copies, axis=1) > np.nanmin(copies, axis=1)]


def compute_pairwise_grm(copies):
    z = standardize_copies(copies)
    is_called = np.isfinite(copies).astype(float)
    counts = is_called.T @ is_called
    return z @ z.T / np.maximum(counts, 1), counts


def read_triangle(path, sample_count):
    matrix = np.zeros((sample_count, sample_count))
    matrix[np.tril_indices(sample_count)] = np.fromfile(path, "<f4")
    return matrix + np.tril(matrix, -1).T


@pytest.mark.parametrize(("dosages", "missing_rate"), [(False, 0.05), (False, 0.01), (True, 0.05)])
@pytest.mark.parametrize("sample_count", [15, 17, 129, 401])
def test_grm_files_match_a_dense_product_at_any_size(tmp_path, small_tiles, sample_count, dosages, missing_rate):
    dense = simulate_cohort(sample_count, 333, missing_rate=missing_rate, dosages=dosages)
    dense = replace(
        dense, copies=select_polymorphic(dense.copies), variants=dense.variants[: len(select_polymorphic(dense.copies))]
    )
    expected, counts = compute_pairwise_grm(dense.copies)
    ooc.grm(dense.open(), out=tmp_path / "k", **UNFILTERED_OPTIONS)
    np.testing.assert_allclose(read_triangle(tmp_path / "k.grm.bin", sample_count), expected, atol=ROUNDING_TOLERANCE)
    np.testing.assert_array_equal(read_triangle(tmp_path / "k.grm.N.bin", sample_count), counts)
    assert (tmp_path / "k.grm.id").read_text().splitlines() == [f"f{i}\ti{i}" for i in range(sample_count)]


def test_grm_is_symmetric_and_equal_in_zarr_and_in_memory(tmp_path, small_tiles):
    dense = simulate_cohort(300, 9000)  # several blocks of variants
    matrix = ooc.grm(dense.open(), **UNFILTERED_OPTIONS).matrix
    np.testing.assert_allclose(matrix, compute_pairwise_grm(dense.copies)[0], atol=ROUNDING_TOLERANCE)
    np.testing.assert_array_equal(matrix, matrix.T)
    ooc.grm(dense.open(), out=tmp_path / "k", format="zarr", **UNFILTERED_OPTIONS)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "k.grm.zarr")[:], matrix)


def test_grm_matches_the_mouse_references(mouse, tmp_path):
    for bed, corner in [("mouse", "grm_corner"), ("reference/gaps", "gaps_grm_pairwise_corner")]:
        options = {} if bed == "mouse" else {"qc": False}
        matrix = ooc.grm(mouse / f"{bed}.bed", cache=tmp_path, threads=1, **options).matrix
        np.testing.assert_allclose(matrix[:50, :50], np.loadtxt(mouse / "reference" / f"{corner}.tsv"), atol=1e-5)
    incomplete = apply_qc_filters(ooc.open(mouse / "reference/gaps.bed", cache=tmp_path), FilterOptions(qc=False))
    expected = np.loadtxt(mouse / "reference/gaps_grm_meanimpute_corner.tsv")
    np.testing.assert_allclose(grm.compute_grm_matrix(incomplete)[:50, :50], expected, atol=1e-5)


def test_grm_files_match_plink2_and_are_readable_by_plink(tmp_path, program):
    dense = simulate_sibships(10, 2, 50, 2000)
    ooc.grm(dense.write_bed(tmp_path / "c"), out=tmp_path / "k", **UNFILTERED_OPTIONS)
    ooc_prefix = tmp_path / "k"
    plink_prefix = tmp_path / "p"
    command = [program("plink2"), "--threads", "1", "--bfile", tmp_path / "c", "--make-grm-bin", "--out", plink_prefix]
    subprocess.run(command, check=True, capture_output=True)
    for suffix in (".grm.bin", ".grm.N.bin"):
        np.testing.assert_allclose(
            *(np.fromfile(f"{prefix}{suffix}", "<f4") for prefix in (ooc_prefix, plink_prefix)), atol=1e-5
        )
    assert (tmp_path / "k.grm.id").read_text() == (tmp_path / "p.grm.id").read_text()
    command = [program("plink1.9"), "--grm-bin", ooc_prefix, "--rel-cutoff", "0.25", "--out", plink_prefix]
    subprocess.run(command, check=True, capture_output=True)
    retained_ids = pd.read_csv(tmp_path / "p.grm.id", sep=r"\s+", header=None)[1]
    assert sorted(dense.table.set_index("IID").loc[retained_ids, "family"]) == sorted(set(dense.table["family"]))


def test_grm_gives_the_reml_variances_in_gemma(tmp_path, program):
    dense = simulate_cohort(200, 400, missing_rate=0)
    bed = dense.write_bed(tmp_path / "c")
    ooc.grm(bed, out=tmp_path / "k", **UNFILTERED_OPTIONS)
    np.savetxt(tmp_path / "k.txt", read_triangle(tmp_path / "k.grm.bin", 200))  # GEMMA takes only text
    np.savetxt(tmp_path / "y.txt", dense.table["y"])
    arguments = ["-bfile", "c", "-p", "y.txt", "-k", "k.txt", "-lmm", "1", "-o", "g"]
    subprocess.run([program("gemma"), *arguments], cwd=tmp_path, check=True, capture_output=True)
    log_text = (tmp_path / "output/g.log.txt").read_text()
    vg, ve = (float(re.search(rf"# {name} estimate in the null model = (\S+)", log_text)[1]) for name in ("vg", "ve"))
    actual = ooc.reml(bed, pheno=dense.table, trait="y", pcs=0, **UNFILTERED_OPTIONS)["y"]
    assert (actual["vg"], actual["ve"]) == pytest.approx((vg, ve), rel=1e-3)


def test_grm_handles_inbred_lines_duplicates_and_disjoint_calls(caplog):
    dense = simulate_cohort(60, 400, missing_rate=0)
    dense.copies[:] = 2 * (dense.copies > 0.5 + (np.nanmean(dense.copies, axis=1, keepdims=True) > 1))
    dense.copies[:, 1] = dense.copies[:, 0]
    dense.copies[:200, 2] = dense.copies[200:, 3] = np.nan
    result = ooc.grm(dense.open(), **UNFILTERED_OPTIONS)
    np.testing.assert_allclose(
        result.matrix, compute_pairwise_grm(select_polymorphic(dense.copies))[0], atol=ROUNDING_TOLERANCE
    )
    assert result.mean_diagonal == pytest.approx(2, abs=0.02)
    assert result.matrix[2, 3] == 0
    assert "1 pairs have no variant called in both" in caplog.text


def test_grm_logs_and_checks_disk_space_before_writing(tmp_path, monkeypatch, caplog):
    genotypes = simulate_cohort(300, 100).open()
    with caplog.at_level("INFO", "ooc"):
        ooc.grm(genotypes, out=tmp_path / "k", **UNFILTERED_OPTIONS)
    assert "Disk needed for the matrix of 300 samples" in caplog.text
    usage = shutil.disk_usage(tmp_path)._replace(free=4 * 300 * 301 - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="matrix of 300 samples needs"):
        ooc.grm(genotypes, out=tmp_path / "full" / "k", **UNFILTERED_OPTIONS)
    assert not (tmp_path / "full").exists()


def test_grm_diagonal_and_sampled_pairs(small_tiles):
    dense = simulate_sibships(60, 3, 120, 1000)
    genotypes = apply_qc_filters(dense.open(), FilterOptions(qc=False))
    expected = compute_dense_grm(dense.copies)
    np.testing.assert_allclose(grm.compute_diagonal(genotypes), expected.diagonal(), atol=ROUNDING_TOLERANCE)
    lower_triangle = expected[np.tril_indices(300, -1)]
    np.testing.assert_allclose(grm.sample_relationships(genotypes, 1), lower_triangle, atol=ROUNDING_TOLERANCE)
    sampled = grm.sample_relationships(genotypes, 1, max_sample_count=100)
    assert len(sampled) == 100 * 99 // 2
    assert np.median(np.abs(sampled)) == pytest.approx(np.median(np.abs(lower_triangle)), rel=0.1)


@pytest.mark.slow
def test_grm_and_kinship_are_equal_on_threads_and_on_a_cluster(small_tiles):
    dense = simulate_sibships(60, 3, 120, 1000)

    def compute_results(threads):
        genotypes = dense.open()
        options = {"qc": False, "threads": threads}
        return ooc.grm(genotypes, **options).matrix, ooc.kinship(genotypes, cutoff=0.1, **options).pairs

    results = [compute_results(1), compute_results(2)]
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **addresses) as cluster, Client(cluster) as client:
        results.append(compute_results(None))
        assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 5
    for matrix, pairs in results[1:]:
        np.testing.assert_array_equal(matrix, results[0][0])
        pd.testing.assert_frame_equal(pairs, results[0][1])


@pytest.mark.slow
def test_grm_writes_a_matrix_larger_than_memory(tmp_path):
    sample_count = 15_000
    dense = simulate_cohort(sample_count, 128)
    bed = dense.write_bed(tmp_path / "c")
    with pytest.raises(InputError, match="no room"):
        ooc.grm(bed, memory="600MB", cache=tmp_path / "cache")
    script = "import ooc, sys; ooc.grm(sys.argv[1], out=sys.argv[2], memory='600MB', threads=2, qc=False)"
    print_peak_memory = "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    command = [sys.executable, "-c", script + print_peak_memory, bed, tmp_path / "k"]
    assert 1024 * int(subprocess.run(command, check=True, capture_output=True).stdout) < 600e6
    written = np.memmap(tmp_path / "k.grm.bin", "<f4", "r")
    assert len(written) == sample_count * (sample_count + 1) // 2
    z = standardize_copies(dense.copies)
    is_called = np.isfinite(dense.copies).T.astype(float)
    for row in [0, 5000, 12_345, sample_count - 1]:
        expected = z[: row + 1] @ z[row] / (is_called[: row + 1] @ is_called[row])
        np.testing.assert_allclose(written[row * (row + 1) // 2 :][: row + 1], expected, atol=ROUNDING_TOLERANCE)
    for path in tmp_path.glob("k.grm.*"):
        path.unlink()
