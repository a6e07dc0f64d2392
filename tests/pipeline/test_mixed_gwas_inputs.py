"""`gwas --mixed` on other files, other chromosomes and ragged traits, and on threads, workers and after a failure."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.engine.events import register_progress_callback
from ooc.pipeline import mixed_gwas
from ooc.stats.association.mixed import iterative
from ooc.stats.association.mixed.groups import assign_loco_groups
from tests.engine.processes import OOC_COMMAND, run_process
from tests.family_cohorts import simulate_family_cohort
from tests.imputed_files import write_bgen, write_vcf

OPTIONS = {"trait": "dense,common", "covar": "sex", "threads": 1}


@pytest.fixture(scope="module")
def cohort():
    """A cohort whose `dense` and `common` are missing in different samples."""
    cohort = simulate_family_cohort(240, 1200, chromosome_count=3)[0]
    indices = np.arange(240)
    table = cohort.table
    table = table.assign(dense=table["dense"].mask(indices % 10 == 0), common=table["common"].mask(indices % 7 == 0))
    return replace(cohort, table=table)


@pytest.fixture(scope="module")
def expected(cohort):
    return ooc.gwas(cohort.open(), pheno=cohort.table, mixed=True, **OPTIONS)


def assert_same_tests(actual, expected, variant_indices=slice(None)):
    for trait, table in actual.tables.items():
        columns = ["n", "beta", "se", "log10_p"]
        np.testing.assert_allclose(table[columns], expected[trait][columns].iloc[variant_indices], rtol=2e-3, atol=2e-3)


def select_variants(cohort, variant_indices):
    variants = cohort.variants.iloc[variant_indices].reset_index(drop=True)
    return replace(cohort, copies=cohort.copies[variant_indices].astype(float), variants=variants)


@pytest.mark.parametrize("write_file", [write_bgen, write_vcf])
def test_mixed_gwas_streams_a_file_against_the_model_of_an_array(cohort, expected, tmp_path, write_file):
    indices = np.arange(300, 500)
    tested = select_variants(cohort, indices)
    tested.variants["chrom"] = "chr" + tested.variants["chrom"]
    tested.variants["id"] = "imputed_" + tested.variants["id"]
    path = write_file(tested, tmp_path / f"tested.{write_file.__name__.removeprefix('write_')}")
    options = {"model_genotypes": cohort.write_bed(tmp_path / "array"), "cache": tmp_path / "cache", **OPTIONS}
    tested.variants["id"][::2].to_csv(tmp_path / "ids.txt", index=False, header=False)  # none is an ID of the array
    assert_same_tests(
        ooc.gwas(path, pheno=cohort.table.drop(columns="FID"), extract=tmp_path / "ids.txt", **options),
        expected,
        indices[::2],
    )
    assert not list((tmp_path / "cache").glob("tested*/store.zarr"))


def test_mixed_gwas_fits_the_whole_of_an_indexed_file_for_a_region(cohort, expected, tmp_path):
    path = write_bgen(select_variants(cohort, slice(None)), tmp_path / "cohort.bgen")
    actual = ooc.gwas(path, pheno=cohort.table.drop(columns="FID"), region="1:1-500000", cache=tmp_path, **OPTIONS)
    assert_same_tests(actual, expected, slice(50))


def test_mixed_gwas_finds_the_groups_of_renamed_chromosomes_by_variant_id(cohort, expected):
    tested = replace(cohort, variants=cohort.variants.assign(chrom="NC_00000" + cohort.variants["chrom"]))
    assert_same_tests(ooc.gwas(tested.open(), model_genotypes=cohort.open(), pheno=cohort.table, **OPTIONS), expected)


def test_mixed_gwas_tests_x_against_the_model_of_all_autosomes(cohort, expected):
    with_x = replace(cohort, variants=cohort.variants.replace({"chrom": {"3": "X"}}))
    actual = ooc.gwas(with_x.open(), pheno=cohort.table, chr="X", mixed=True, **OPTIONS | {"trait": "dense"})
    assert_same_tests(actual, expected, slice(800, None))


def test_assign_loco_groups_splits_one_chromosome_by_position(cohort):
    genotypes = replace(cohort, variants=cohort.variants.assign(chrom="1")).open()
    groups = assign_loco_groups(genotypes.select(variants=slice(None, None, 2)), genotypes)
    np.testing.assert_array_equal(groups.model_labels, np.arange(600) // 60)
    np.testing.assert_array_equal(groups.tested_labels[::2], groups.model_labels)
    assert (np.diff(groups.tested_labels) >= 0).all()


def test_mixed_gwas_thins_the_model_to_the_memory_budget(cohort, monkeypatch, caplog):
    monkeypatch.setattr(mixed_gwas, "get_max_model_variant_count", lambda budget: 500)
    actual = ooc.gwas(cohort.open(), pheno=cohort.table, mixed=True, trait="dense")
    assert "Using 1 in 3 variants for the mixed model" in caplog.text
    model_genotypes = select_variants(cohort, slice(None, None, 3)).open()
    assert_same_tests(
        actual, ooc.gwas(cohort.open(), model_genotypes=model_genotypes, pheno=cohort.table, trait="dense")
    )


@pytest.mark.slow
def test_mixed_gwas_on_the_mixture_ignores_threads_batches_and_an_interruption(cohort, monkeypatch, tmp_path):
    monkeypatch.setattr(mixed_gwas, "MAX_EXACT_SAMPLE_COUNT", 0)
    monkeypatch.setattr("ooc.genotypes.store.reading._MAX_STRIPE_LENGTH", 256)
    path = cohort.write_bed(tmp_path / "cohort")
    options = {"pheno": cohort.table, "mixed": True, "plots": False, "cache": tmp_path / "cache", **OPTIONS}
    expected = ooc.gwas(path, **options)

    def interrupt_scan(progress):
        if progress.stage == "GWAS":
            raise KeyboardInterrupt

    monkeypatch.setattr(iterative, "_COLUMN_BYTES_PER_SAMPLE", 500_000)  # a few columns in each batch
    options |= {"threads": 2, "memory": "1GB", "out": tmp_path / "study", "save_every": 0}
    with register_progress_callback(interrupt_scan), pytest.raises(KeyboardInterrupt):
        ooc.gwas(path, **options)
    monkeypatch.delattr(mixed_gwas, "solve_groups")
    assert_same_tests(ooc.gwas(path, **options), expected)


@pytest.mark.slow
@pytest.mark.parametrize("sample_count", [240, mixed_gwas.MAX_EXACT_SAMPLE_COUNT + 100])
def test_mixed_gwas_on_workers_matches_a_local_run(sample_count, tmp_path):
    cohort = simulate_family_cohort(sample_count, 1200, chromosome_count=3)[0]
    array_path = cohort.write_bed(tmp_path / "array")
    write_bgen(select_variants(cohort, slice(300, 500)), tmp_path / "tested.bgen")
    flags = [
        "--pheno",
        "array.pheno.tsv",
        "--trait",
        OPTIONS["trait"],
        "--covar",
        "sex",
        "--no-plots",
        "--out",
        "study",
    ]
    flags += ["--model-genotypes", array_path, "--set", "cluster.workers=2"]
    run_process(*OOC_COMMAND, "gwas", "tested.bgen", *flags, cwd=tmp_path)
    expected = ooc.gwas(array_path, pheno=tmp_path / "array.pheno.tsv", cache=tmp_path, **OPTIONS)
    for trait, suffix in [("dense", "linear"), ("common", "logistic.hybrid")]:
        actual = pd.read_csv(tmp_path / f"study.{trait}.glm.{suffix}", sep="\t")
        np.testing.assert_allclose(np.log10(actual["P"]), expected[trait]["log10_p"][300:500], atol=2e-3)
