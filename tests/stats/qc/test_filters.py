"""Missing-call filters, sample checks, sex chromosomes and --chr, against simulated truth and PLINK."""

import logging
import subprocess

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.formats.chromosomes import match_chromosomes
from ooc.genotypes.view import Genotypes
from ooc.options.groups import FilterOptions
from ooc.stats.qc.filters import apply_qc_filters
from tests.cohorts import DenseCohort

SAMPLE_COUNT = 200
VARIANTS_PER_CHROMOSOME = 100


def simulate_cohort(chromosome_names, inbreeding=0.0, male_count=SAMPLE_COUNT // 2, x_name=None):
    """Simulate independent variants. A sample is autozygous for a whole chromosome with probability `inbreeding`."""
    rng = np.random.default_rng(3)
    sex = np.where(np.arange(SAMPLE_COUNT) < male_count, 1, 2)
    blocks = []
    for name in chromosome_names:
        frequency = rng.uniform(0.1, 0.9, (VARIANTS_PER_CHROMOSOME, 1))
        first, second = rng.random((2, VARIANTS_PER_CHROMOSOME, SAMPLE_COUNT)) < frequency
        is_homozygous = (rng.random(SAMPLE_COUNT) < inbreeding) | ((sex == 1) & (name == x_name))
        blocks.append(first.astype(float) + np.where(is_homozygous, first, second))
    copies = np.vstack(blocks)
    sample_ids = [f"s{index}" for index in range(SAMPLE_COUNT)]
    samples = pd.DataFrame({"FID": sample_ids, "IID": sample_ids, "sex": sex})
    variants = pd.DataFrame({"chrom": np.repeat(chromosome_names, VARIANTS_PER_CHROMOSOME).astype(str)})
    variants = variants.assign(
        pos=3_000_000 + 10_000 * variants.index, id=[f"rs{index}" for index in variants.index], ref="A", alt="G"
    )
    return DenseCohort(copies, samples, variants, samples.assign(fold=1, y=rng.normal(size=SAMPLE_COUNT)))


def remove_calls(cohort, rate, variants=slice(None), samples=slice(None)):
    calls = cohort.copies[variants, samples]
    calls[np.random.default_rng(4).random(calls.shape) < rate] = np.nan


def get_failed_indices(table):
    return np.flatnonzero(table["failed"] != ".").tolist()


def run_plink(executable, cohort, directory, suffix, *flags):
    cohort.write_bed(directory / "cohort")
    command = [executable, "--bfile", directory / "cohort", "--memory", "640", "--threads", "1", *flags]
    subprocess.run([*command, "--out", directory / "plink"], check=True, capture_output=True)
    return pd.read_csv(directory / f"plink.{suffix}", sep=r"\s+")


@pytest.mark.parametrize("limits", [{}, {"geno": 0.1, "mind": 0.1}])
def test_qc_judges_samples_on_well_called_variants(limits):
    cohort = simulate_cohort([1, 2])
    remove_calls(cohort, 0.8, variants=slice(60))
    remove_calls(cohort, 0.4, samples=slice(3))
    result = ooc.qc(cohort.open(), **limits)
    assert get_failed_indices(result.variants) == list(range(60))
    assert get_failed_indices(result.samples) == [0, 1, 2]
    np.testing.assert_allclose(result.samples["missing_rate"], np.isnan(cohort.copies).mean(axis=0))
    np.testing.assert_allclose(result.samples["filtered_missing_rate"], np.isnan(cohort.copies[60:]).mean(axis=0))
    np.testing.assert_allclose(result.variants["alt_freq"], np.nanmean(cohort.copies[:, 3:], axis=1) / 2)


@pytest.mark.parametrize(("affected_count", "rate"), [(60, 0.25), (200, 0.15), (200, 0.4), (50, 0.8)])
def test_qc_keeps_a_sparsely_called_cohort_by_default(affected_count, rate):
    cohort = simulate_cohort([1, 2])
    remove_calls(cohort, rate, samples=slice(affected_count))
    passed = ooc.qc(cohort.open()).passed
    assert passed.n_samples >= 0.9 * SAMPLE_COUNT
    assert passed.n_variants >= 0.8 * len(cohort.copies)


def test_qc_applies_an_explicit_sample_limit_exactly():
    cohort = simulate_cohort([1, 2])
    remove_calls(cohort, 0.25, samples=slice(60))
    assert get_failed_indices(ooc.qc(cohort.open(), mind=0.1).samples) == list(range(60))


@pytest.mark.parametrize(("failed_count", "rate"), [(18, 0.9), (60, 1.0)])
def test_qc_does_not_lose_variants_to_failed_samples(failed_count, rate):
    cohort = simulate_cohort([1, 2])
    remove_calls(cohort, 0.02)
    remove_calls(cohort, rate, samples=slice(failed_count))
    result = ooc.qc(cohort.open())
    assert get_failed_indices(result.samples) == list(range(failed_count))
    assert get_failed_indices(result.variants) == []


def test_qc_keeps_every_wheat_line(shared, tmp_path):
    assert ooc.qc(shared / "data/breeding/wheat_htp/wheat_htp.bed", cache=tmp_path).passed.n_samples == 776


@pytest.mark.parametrize("rate", [0, 0.01])
def test_apply_qc_filters_takes_one_pass_if_no_sample_fails(monkeypatch, rate):
    cohort = simulate_cohort([1, 2])
    remove_calls(cohort, rate)
    passes = []
    for name in ("map_stripes", "sum_stripes", "map_and_sum_stripes"):

        def record_pass(*arguments, method=getattr(Genotypes, name), **keywords):  # noqa: B008
            passes.append(method)
            return method(*arguments, **keywords)

        monkeypatch.setattr(Genotypes, name, record_pass)
    apply_qc_filters(cohort.open(), FilterOptions())
    assert len(passes) == 1


def test_heterozygosity_check_matches_plink2(program, tmp_path):
    cohort = simulate_cohort([1, 2, 3, "X"], x_name="X")
    cohort.copies[:150, 7] = 1  # contamination
    remove_calls(cohort, 0.02)
    expected = run_plink(program("plink2"), cohort, tmp_path, "het", "--het")
    result = ooc.qc(cohort.open())
    np.testing.assert_allclose(result.samples["inbreeding_f"], expected["F"], atol=1e-5)
    np.testing.assert_allclose(result.samples["het_rate"], 1 - expected["O(HOM)"] / expected["OBS_CT"], atol=1e-6)
    assert np.flatnonzero(result.samples["het_outlier"]).tolist() == [7]
    assert "Heterozygosity outliers: 1 (s7)" in result.summary()[2]


def test_sex_check_matches_plink(program, tmp_path):
    cohort = simulate_cohort([1, "X", "X", "X"], x_name="X")
    cohort.samples.loc[[0, 1, 199], "sex"] = [2, 0, 1]
    remove_calls(cohort, 0.02)
    expected = run_plink(program("plink1.9"), cohort, tmp_path, "sexcheck", "--check-sex")
    samples = ooc.qc(cohort.open()).samples
    np.testing.assert_allclose(samples["x_inbreeding_f"], expected["F"], atol=1e-3)
    np.testing.assert_array_equal(samples["inferred_sex"], expected["SNPSEX"])
    assert np.flatnonzero(samples["sex_mismatch"]).tolist() == [0, 199]


def test_sex_check_does_not_call_inbred_females_male():
    samples = ooc.qc(simulate_cohort([1, "X"], inbreeding=1, x_name="X").open()).samples
    assert not samples["sex_mismatch"].any()


def test_qc_reads_females_as_hemizygous_on_z():
    cohort = simulate_cohort([1, "Z"], x_name="Z")
    cohort.samples["sex"] = 3 - cohort.samples["sex"]
    result = ooc.qc(cohort.open())
    assert result.variants["hwe_p"].min() > 1e-4
    assert (result.samples["inferred_sex"] == result.samples["sex"]).mean() > 0.9


@pytest.mark.parametrize(("x_name", "male_count"), [("X", 100), (23, 100), ("X", 0), ("X", 200)])
def test_hardy_weinberg_on_x_matches_plink2(program, tmp_path, x_name, male_count):
    cohort = simulate_cohort([1, x_name], x_name=x_name, male_count=male_count)
    cohort.copies[100, 100:] = 1  # an excess of heterozygotes
    cohort.copies[101, :100] = 2  # different frequencies in the sexes
    cohort.copies[102, :5] = 1  # heterozygous males
    if male_count:  # without males, plink2 counts samples of unknown sex as females
        cohort.samples.loc[[10, 11, 150], "sex"] = 0
    remove_calls(cohort, 0.01)
    expected = run_plink(program("plink2"), cohort, tmp_path, "hardy.x", "--hardy")
    actual = ooc.qc(cohort.open(), chr="1,X", hwe=1e-6).variants[100:]
    np.testing.assert_allclose(actual["hwe_p"], expected["P"], rtol=1e-4)
    np.testing.assert_array_equal(actual["failed"] == "hwe", expected["P"] < 1e-6)


def test_hardy_weinberg_is_not_tested_without_known_ploidy():
    cohort = simulate_cohort([1, "X", "Y", "MT"], x_name="X")
    cohort.samples["sex"] = 0
    assert ooc.qc(cohort.open()).variants["hwe_p"].isna().tolist() == [False] * 100 + [True] * 300


@pytest.mark.parametrize("recorded_sex", [0, 1, 2])
@pytest.mark.parametrize("inbreeding", [0, 0.3, 0.95, 1])
def test_qc_keeps_autosomes_23_to_26(inbreeding, recorded_sex):
    cohort = simulate_cohort(range(20, 27), inbreeding)
    cohort.samples["sex"] = recorded_sex
    assert "chromosome" not in set(ooc.qc(cohort.open()).variants["failed"])


@pytest.mark.parametrize("evidence", ["recorded males", "unrecorded males", "uncalled Y", "haploid MT"])
def test_qc_drops_23_to_26_on_evidence(evidence):
    cohort = simulate_cohort(range(20, 27), x_name=23, male_count=30 if "males" in evidence else 0)
    if evidence == "unrecorded males":
        cohort.samples["sex"] = 0
    elif evidence == "uncalled Y":
        cohort.copies[400:500] = np.nan
    elif evidence == "haploid MT":
        cohort.copies[600:] = 2 * (cohort.copies[600:] > 1)
    assert (ooc.qc(cohort.open()).variants["failed"] == "chromosome").tolist() == [False] * 300 + [True] * 400


@pytest.mark.parametrize(
    ("names", "patterns", "expected"),
    [
        ("chr1 chr2 chr10 chrX chrY 0", "1-2,X", "chr1 chr2 chrX"),
        ("1 22 23 24 26", "chr1-chr22,x,MT", "1 22 23 26"),
        ("1 X PAR1 PAR2", "23,XY", "X PAR1 PAR2"),
        ("1 23 26 X MT", "1-26", "1 23 26"),
        ("1 23 X", "X", "X"),
        ("1 23 29", "1,X", "1"),
        ("0 1A 2L scaffold-7", "0,1a,scaffold-7", "0 1A scaffold-7"),
    ],
)
def test_match_chromosomes(names, patterns, expected):
    names = pd.Series(names.split())
    assert " ".join(names[match_chromosomes(names, patterns.split(","))[0]]) == expected


def test_chr_option_selects_chromosomes_and_includes_x(caplog):
    genotypes = simulate_cohort([1, 2, "X", "Y"], x_name="X").open()
    for value, expected in [(None, ["1", "2"]), ("1-22,X", ["1", "2", "X"]), (2, ["2"]), ([1, "X"], ["1", "X"])]:
        assert ooc.qc(genotypes, chr=value).passed.variants["chrom"].unique().tolist() == expected
    with caplog.at_level(logging.WARNING):
        ooc.qc(genotypes, chr="1,MT")
    assert "--chr MT matches no chromosome" in caplog.text
    with pytest.raises(ooc.InputError, match=r"chr=.5-9. matches no chromosome .*1, 2, X, Y"):
        ooc.qc(genotypes, chr="5-9")
