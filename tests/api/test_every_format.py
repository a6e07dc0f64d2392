"""Cross-validation gives the same predictions for one cohort in every genotype format."""

import dask.array
import numpy as np
import pandas as pd
import pytest
import zarr

import ooc
from tests.cohorts import simulate_cohort
from tests.formats.genotypes.helpers import run_plink2
from tests.models.helpers import select_subset

pytestmark = pytest.mark.slow

CALLS = simulate_cohort(150, 200, fold_count=3)
DOSAGES = simulate_cohort(150, 200, fold_count=3, dosages=True)
MODELS = ["prs", "gblup"]
# The file that plink2 writes, by its flags.
CALL_FORMATS = {
    "--make-bed --maj-ref force": "o.bed",
    "--make-pgen vzs": "o.pgen",
    "--export vcf id-paste=iid": "o.vcf",
    "--export vcf bgz id-paste=iid": "o.vcf.gz",
    "--export bcf id-paste=iid": "o.bcf",
    "--export bgen-1.1": "o.bgen",
    "--export bgen-1.3 ref-first": "o.bgen",
}
DOSAGE_FORMATS = {
    "--make-pgen": "o.pgen",
    "--export vcf bgz id-paste=iid vcf-dosage=DS": "o.vcf.gz",
    "--export vcf vcf-dosage=GP": "o.vcf",
    "--export bcf id-paste=iid vcf-dosage=DS-force": "o.bcf",
    "--export bgen-1.2 bits=16": "o.bgen",
}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compute_cv_predictions(genotypes, dense):
    options = {"trait": "y", "covar": "sex", "pcs": 1, "folds": dense.folds, "model": MODELS, "threads": 1}
    predictions = ooc.cross_validate(genotypes, pheno=dense.table, **options).predictions.drop(columns="FID")
    return predictions.assign(IID=predictions["IID"].str.rpartition("_")[2])  # by default plink2 writes FID_IID


@pytest.fixture(scope="module")
def expected():
    return {
        "calls": compute_cv_predictions(CALLS.open(), CALLS),
        "dosages": compute_cv_predictions(DOSAGES.open(), DOSAGES),
    }


def assert_predictions_equal(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=2e-3)  # the solvers' tolerance


@pytest.mark.parametrize("flags", CALL_FORMATS)
def test_cv_reads_calls_in_every_format(program, expected, flags):
    CALLS.write_bed("c")
    run_plink2(program, "--bfile", "c", *flags.split(), "--out", "o")
    assert_predictions_equal(compute_cv_predictions(CALL_FORMATS[flags], CALLS), expected["calls"])


@pytest.mark.parametrize("flags", DOSAGE_FORMATS)
def test_cv_reads_dosages_in_every_format(program, expected, flags):
    CALLS.write_bed("c")
    table = DOSAGES.variants[["id", "alt", "ref", "chrom", "pos"]].join(pd.DataFrame(DOSAGES.copies))
    table.to_csv("d.txt", sep="\t", index=False, header=False, na_rep="NA")
    import_modifiers = ["noheader", "format=1", "ref-last", "skip2=2", "chr-col-num=4", "pos-col-num=5"]
    run_plink2(program, "--import-dosage", "d.txt", *import_modifiers, "--psam", "c.fam", *flags.split(), "--out", "o")
    assert_predictions_equal(compute_cv_predictions(DOSAGE_FORMATS[flags], DOSAGES), expected["dosages"])


def test_cv_reads_per_chromosome_files_and_their_store(expected):
    files = [select_subset(CALLS, variants=slice(start, start + 100)).write_bed(f"chr{start}") for start in (0, 100)]
    assert_predictions_equal(compute_cv_predictions(files, CALLS), expected["calls"])
    ooc.convert(files, out="store")
    assert_predictions_equal(compute_cv_predictions("store", CALLS), expected["calls"])


def test_cv_reads_a_dask_array(expected):
    array = dask.array.from_array(DOSAGES.copies, chunks=(70, 60))
    genotypes = ooc.open(array, samples=DOSAGES.samples, variants=DOSAGES.variants)
    assert_predictions_equal(compute_cv_predictions(genotypes, DOSAGES), expected["dosages"])


def test_cv_reads_vcf_zarr(expected):
    copies = CALLS.copies[..., None]
    variants = CALLS.variants
    root = zarr.open_group("c.vcz", mode="w", zarr_format=2)
    root.attrs["vcf_zarr_version"] = "0.4"
    for name, values in {
        "call_genotype": np.where(np.isnan(copies), -1, copies > [1, 0]).astype(np.int8),
        "sample_id": CALLS.samples["IID"].to_numpy(str),
        "contig_id": np.array(["1", "2"]),
        "variant_contig": variants["chrom"].to_numpy(int) - 1,
        "variant_position": variants["pos"].to_numpy(),
        "variant_allele": variants[["ref", "alt"]].to_numpy(str),
    }.items():
        root.create_array(name, data=values)
    assert_predictions_equal(compute_cv_predictions("c.vcz", CALLS), expected["calls"])
