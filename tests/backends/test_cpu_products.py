"""The division of the CPU's products among the threads of one task."""

import tracemalloc

import numpy as np
import pytest

from ooc.backends import cpu_products
from ooc.backends.cpu import CpuBackend
from ooc.backends.partition import split_blocks_and_samples, split_variants
from ooc.engine.tasks import TaskContext, run_map_task
from ooc.genotypes.stripes import Stripes
from tests.cohorts import simulate_cohort, standardize_copies


@pytest.mark.parametrize("dosages", [False, True], ids=["calls", "dosages"])
def test_cpu_products_match_the_dense_matrix_and_are_equal_on_any_thread_count(monkeypatch, dosages):
    monkeypatch.setattr(cpu_products, "_MIN_CALLS_PER_THREAD", 1)
    monkeypatch.setattr("ooc.backends.partition._MIN_SLICE_SAMPLES", 50)
    monkeypatch.setattr(cpu_products, "_MIN_PART_VARIANTS", 200)
    monkeypatch.setattr(cpu_products.BLOCK_CACHE, "max_bytes", 10**8)
    dense = simulate_cohort(451, 8301, dosages=dosages)
    stripes = dense.open().standardised(np.nanmean(dense.copies, axis=1) / 2).stripes
    matrix = standardize_copies(dense.copies)
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(451, 19)).astype(np.float32)
    weights = rng.normal(size=(8301, 19)).astype(np.float32)
    weights[rng.random(8301) < np.linspace(0, 1.5, 8301)] = 0  # stripes with few, many and only zero rows
    variant_mask = rng.random((8301, 19)) < 0.5

    def compute_products(stripe_indices):
        backend = CpuBackend()
        product, gram_product = np.zeros((2, 451, 19))
        backend.add_product(stripe_indices, stripes, weights, product)
        backend.add_gram_product(stripe_indices, stripes, columns, variant_mask, gram_product)
        return backend.correlate(stripe_indices, stripes, columns), product, gram_product

    serial_products = compute_products(range(len(stripes)))
    dense_products = matrix.T @ columns, matrix @ weights, matrix @ (matrix.T @ columns * variant_mask)
    for actual, expected in zip(serial_products, dense_products, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())
    for thread_count in (2, 3, 7, 16):
        (products,) = run_map_task(compute_products, [range(len(stripes))], (), TaskContext(thread_count))
        for actual, expected in zip(products, serial_products, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-14 * np.abs(expected).max())


def test_correlate_reports_progress_within_a_task_and_holds_one_copy_of_its_result(monkeypatch):
    monkeypatch.setattr("ooc.genotypes.store.reading._MAX_STRIPE_LENGTH", 256)
    stripes = simulate_cohort(20, 8 * 256).open().stripes
    columns = np.ones((20, 400), np.float32)
    CpuBackend().correlate([0], stripes, columns)  # loads the kernels
    fractions = []
    task = TaskContext(2, on_progress=fractions.append)
    tracemalloc.start()
    try:
        (product,) = run_map_task(CpuBackend().correlate, [range(8)], (stripes, columns), task)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert fractions == [0.25, 0.5, 0.75, 1]
    assert peak_bytes < 1.6 * product.nbytes


def test_gram_product_reads_each_stripe_once_in_repeated_passes(monkeypatch):
    genotypes = simulate_cohort(40, 8300).open()
    read_variants = Stripes.read_variants
    reads = []
    monkeypatch.setattr(Stripes, "read_variants", lambda *arguments: reads.append(1) or read_variants(*arguments))
    with genotypes.use_engine():
        for _ in range(3):
            genotypes.compute_gram_product(np.ones((40, 1)))
    assert len(reads) == len(genotypes.stripes) > 1


def test_split_variants_covers_each_variant_once_in_parts_of_near_equal_length():
    rng = np.random.default_rng(1)
    for _ in range(200):
        variant_counts = rng.integers(1, 700, rng.integers(1, 9)).tolist()
        indices = np.split(np.arange(sum(variant_counts)), np.cumsum(variant_counts)[:-1])
        parts = [
            [indices[index][variants] for index, variants in part]
            for part in split_variants(variant_counts, int(rng.integers(1, 20)))
        ]
        assert np.concatenate([piece for part in parts for piece in part]).tolist() == list(range(sum(variant_counts)))
        assert np.ptp([sum(-(-len(piece) // 64) for piece in part) for part in parts]) <= 1


@pytest.mark.parametrize(("block_count", "sample_count"), [(12, 100_000), (5, 10_000), (1, 50_000), (16, 500)])
def test_split_blocks_and_samples_occupies_nearly_all_of_16_threads(block_count, sample_count):
    groups, sample_slices = split_blocks_and_samples([1280] * block_count, sample_count, 16)
    assert len(groups) * len(sample_slices) % 16 in (0, 15)
    assert block_count % len(groups) == 0
