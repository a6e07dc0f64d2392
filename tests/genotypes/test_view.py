"""Test selections and products over stores with various chunk shapes."""

import numpy as np
import pytest
import zarr

import ooc
from ooc.engine.session import open_session
from ooc.genotypes.store.reading import StoreLayout
from ooc.options.resources import ResourceOptions
from tests.cohorts import simulate_cohort, standardize_copies


@pytest.fixture(params=[(64, 17), (128, 50), (448, 101)], ids=str)
def chunking(request, monkeypatch):
    monkeypatch.setattr(StoreLayout, "from_shape", classmethod(lambda cls, *shape: cls(*shape, *request.param)))


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize("dosages", [False, True])
@pytest.mark.parametrize(("selected_fraction", "thread_count"), [(1, 1), (0.9, 3), (0.1, 2)])
def test_genotypes_products_match_dense_products_for_a_selection(dosages, selected_fraction, thread_count):
    cohort = simulate_cohort(101, 401, missing_rate=0.2, dosages=dosages)
    rng = np.random.default_rng(0)
    sample_indices = rng.permutation(101)[: round(101 * selected_fraction)]
    variant_indices = np.flatnonzero(rng.random(401) < selected_fraction)
    z = standardize_copies(cohort.copies)[np.ix_(sample_indices, variant_indices)]
    columns = rng.normal(size=(len(sample_indices), 19))
    weights = rng.normal(size=(len(variant_indices), 3))
    with open_session(ResourceOptions(threads=thread_count)):
        genotypes = (
            cohort.open().standardised(np.nanmean(cohort.copies, axis=1) / 2).select(sample_indices, variant_indices)
        )
        for _ in range(3):  # uncached, filling the block cache, cached
            np.testing.assert_allclose(genotypes.correlate(columns), z.T @ columns, atol=1e-4)
        np.testing.assert_allclose(genotypes.combine(weights), z @ weights, atol=1e-4)
        np.testing.assert_allclose(genotypes.compute_gram_product(columns), z @ (z.T @ columns), atol=2e-3)
        np.testing.assert_allclose(
            genotypes.stripes.take_variants(np.arange(0, len(variant_indices), 7)).decode(), z.T[::7], atol=1e-5
        )
    assert genotypes.samples["IID"].tolist() == cohort.samples["IID"][sample_indices].tolist()


@pytest.mark.usefixtures("chunking")
def test_convert_writes_a_store_that_zarr_and_dask_read(tmp_path):
    cohort = simulate_cohort(101, 401)
    ooc.convert(cohort.write_bed(tmp_path / "in"), out=tmp_path / "store")
    np.testing.assert_array_equal(ooc.open(tmp_path / "store").to_dask().compute(), cohort.copies)
    group = zarr.open_group(tmp_path / "store", mode="r")
    codes = (group["calls"][:][:, None] >> np.arange(0, 64, 2, dtype=np.uint64)[:, None]) & 3
    np.testing.assert_array_equal(codes.reshape(-1, 101)[:401], np.nan_to_num(cohort.copies, nan=3))
    assert group["variants/id"][:].tolist() == cohort.variants["id"].tolist()


@pytest.mark.usefixtures("chunking")
def test_write_store_switches_to_dosages_on_a_fraction_in_the_last_stripe():
    cohort = simulate_cohort(101, 401)
    cohort.copies[-1, 3] = 0.25
    np.testing.assert_array_equal(cohort.open().to_dask().compute(), cohort.copies)


def test_open_reuses_a_conversion_until_the_files_change(tmp_path):
    bed = simulate_cohort(30, 40).write_bed(tmp_path / "in")

    def read_copies_and_mtime():
        copies = ooc.open(bed, cache=tmp_path / "cache").to_dask().compute()
        return copies, next((tmp_path / "cache").glob("*/store.zarr/calls/c/0/0")).stat().st_mtime_ns

    assert read_copies_and_mtime()[1] == read_copies_and_mtime()[1]
    other_cohort = simulate_cohort(30, 40, seed=1)
    other_cohort.write_bed(tmp_path / "in")
    np.testing.assert_array_equal(read_copies_and_mtime()[0], other_cohort.copies)


def test_convert_applies_lists_and_filters_only_when_given(tmp_path):
    cohort = simulate_cohort(60, 100)
    cohort.copies[5] = 0
    assert ooc.convert(cohort.open(), out=tmp_path / "all").genotypes.n_variants == 100
    ooc.convert(cohort.open(), out=tmp_path / "some", keep=cohort.samples[:40], maf=0.2)
    frequency = np.nanmean(cohort.copies[:, :40], axis=1) / 2
    expected = cohort.copies[np.minimum(frequency, 1 - frequency) >= 0.2 - 1e-9, :40]
    np.testing.assert_array_equal(ooc.open(tmp_path / "some").to_dask().compute(), expected)


def test_correlate_rejects_a_matrix_with_the_wrong_row_count():
    with pytest.raises(ValueError, match="30 rows"):
        simulate_cohort(30, 40).open().correlate(np.ones((29, 1)))
