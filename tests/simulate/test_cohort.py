import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.genotypes.store.reading import StoreLayout
from ooc.options.simulation import AncestrySimulationOptions
from ooc.study.chen2015 import _MODEL_NAMES, run_ancestry_simulation
from tests.cohorts import standardize_copies


def test_simulate_cohort_has_the_requested_parameters():
    traits = {"y": {"h2": 0.3, "causal": 0.1, "ancestry": 0}, "ill": {"prevalence": 0.1}}
    cohort = ooc.simulate_cohort(samples=601, variants=3001, populations=2, fst=0.05, missing=0.05, traits=traits)
    copies = cohort.genotypes.to_dask().compute().astype(float)
    table = cohort.table
    assert np.isnan(copies).mean() == pytest.approx(0.05, abs=0.002)
    first, second = (np.nanmean(copies[:, table["population"] == name], axis=1) / 2 for name in ("pop1", "pop2"))
    assert ((first - second) ** 2).sum() / (first + second - 2 * first * second).sum() == pytest.approx(0.05, abs=0.015)
    z = standardize_copies(copies[:, table["population"] == "pop1"])
    family = table["family"][table["population"] == "pop1"].to_numpy()
    is_sibling_pair = np.triu(family[:, None] == family, 1)
    assert (z @ z.T)[is_sibling_pair].mean() / (z**2).sum(axis=1).mean() == pytest.approx(0.5 * 0.95, abs=0.04)
    assert np.mean((z[:, 1:] * z[:, :-1]).mean(axis=0) ** 2) > 0.1
    assert table["ill"].mean() == pytest.approx(0.1, abs=0.005)
    assert table.groupby("population")["true_y"].var().mean() == pytest.approx(0.3, abs=0.02)
    imputed = np.where(np.isnan(copies), np.nanmean(copies, axis=1, keepdims=True), copies)
    assert np.corrcoef(cohort.effects["y"] @ imputed, table["true_y"])[0, 1] > 0.95


def test_simulate_cohort_with_full_inbreeding_is_homozygous():
    cohort = ooc.simulate_cohort(samples=50, variants=200, inbreeding=1, missing=0)
    assert set(np.unique(cohort.genotypes.to_dask().compute())) == {0, 2}


@pytest.mark.parametrize(("format", "name"), [("bed", "s.bed"), ("zarr", "s.zarr")])
def test_simulate_cohort_writes_the_returned_genotypes(tmp_path, format, name):
    cohort = ooc.simulate_cohort(samples=37, variants=130, out=tmp_path / "s", format=format)
    reopened = ooc.open(tmp_path / name, cache=tmp_path / "cache")
    np.testing.assert_array_equal(reopened.to_dask().compute(), cohort.genotypes.to_dask().compute())
    pd.testing.assert_frame_equal(reopened.variants, cohort.genotypes.variants)


# Chen et al.'s R2 for MODELS, each with the tolerance for a mean of 100 replicates.
TABLE_5 = {
    1_000: [(0.041, 0.008), (0.003, 0.0013), (0.042, 0.008)],
    5_000: [(0.041, 0.009), (0.014, 0.0022), (0.051, 0.008)],
    10_000: [(0.043, 0.008), (0.027, 0.0028), (0.064, 0.008)],
    50_000: [(0.045, 0.009), (0.111, 0.005), (0.139, 0.008)],
    100_000: [(0.044, 0.009), (0.182, 0.006), (0.201, 0.008)],
    500_000: [(0.042, 0.009), (0.38, 0.007), (0.384, 0.007)],
    1_000_000: [(0.042, 0.008), (0.439, 0.006), (0.44, 0.006)],
}


def is_close_to_table_5(r2, size, model, replicates):
    published_r2, tolerance = TABLE_5[size][_MODEL_NAMES.index(model)]
    return abs(r2 - published_r2) < tolerance * np.sqrt((1 + 100 / replicates) / 2)


def test_ancestry_simulation_matches_the_adjusted_column_at_a_twentieth_of_the_size():
    options = AncestrySimulationOptions(sizes=(500, 5000), variants=5000, validation=4000, replicates=28)
    for row in run_ancestry_simulation(options, 1).query("model == 'prs.adj'").itertuples():
        assert is_close_to_table_5(row.r2, 20 * row.training_samples, row.model, row.replicates), row


@pytest.mark.slow
def test_ancestry_simulation_matches_table_5_in_the_docs_and_the_paper():
    """Only the rows with up to 5,000 samples are simulated again."""
    page = (Path(__file__).parents[2] / "docs/simulation.md").read_text()
    results = run_ancestry_simulation(AncestrySimulationOptions(sizes=(1000, 5000)), 1)
    simulated_r2 = results.set_index(["training_samples", "model"])["r2"]
    for size in TABLE_5:
        replicates, *cells = re.search(rf"^\| {size:,} \| (.*) \|$", page, re.MULTILINE)[1].split(" | ")
        for model, cell in zip(_MODEL_NAMES, cells[::2], strict=True):
            documented_r2 = float(cell.split()[0])
            assert is_close_to_table_5(documented_r2, size, model, int(replicates))
            if size <= 5000:
                assert is_close_to_table_5(simulated_r2[size, model], size, model, 100)
                assert simulated_r2[size, model] == pytest.approx(documented_r2, abs=0.001)


def test_simulate_cohort_ld_decays_with_distance_and_ignores_block_boundaries():
    genotypes = ooc.simulate_cohort(
        samples=1500, variants=12_800, chromosomes=10, populations=1, related=0, missing=0
    ).genotypes
    copies = genotypes.to_dask().compute()
    standardized = (copies - copies.mean(axis=1, keepdims=True)) / copies.std(axis=1, keepdims=True).clip(1e-9)
    chromosome = genotypes.variants["chrom"].to_numpy()
    mean_r2 = {}
    for lag in (1, 4, 16, 70, 200):
        r2 = (standardized[:-lag] * standardized[lag:]).mean(axis=1) ** 2
        is_linked = chromosome[:-lag] == chromosome[lag:]
        mean_r2[lag] = r2[is_linked].mean()
        assert r2[~is_linked].mean() < 3 / 1500
        for block_length in (32, 64, 128) if lag in (4, 16) else ():
            crosses_boundary = np.arange(len(r2)) % block_length + lag >= block_length
            assert r2[is_linked & crosses_boundary].mean() == pytest.approx(mean_r2[lag], rel=0.2)
    assert mean_r2[1] > 1.5 * mean_r2[4] > 3 * mean_r2[16] > 6 * mean_r2[70] > 18 * mean_r2[200]


def test_simulate_cohort_genotypes_do_not_depend_on_the_stripe_length(monkeypatch):
    def read_copies():
        return ooc.simulate_cohort(samples=50, variants=1000, chromosomes=7, missing=0.02).genotypes.to_dask().compute()

    expected = read_copies()
    from_shape = StoreLayout.from_shape
    monkeypatch.setattr(StoreLayout, "from_shape", lambda *shape: replace(from_shape(*shape), stripe_length=64))
    np.testing.assert_array_equal(read_copies(), expected)
