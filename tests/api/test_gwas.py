"""Default PCs in `gwas` and `reml`, lambda GC, plots, OBS_CT and memory, against simulated truth and plink2."""

import pickle
import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ooc
from ooc.report.charts.gwas import compute_genome_layout
from ooc.report.charts.svg import draw_points
from tests.cohorts import DenseCohort, encode_bed_rows, simulate_cohort, standardize_copies


@pytest.fixture(scope="module")
def stratified():
    """Two populations, and a trait `env` that differs between them and has no causal variant."""
    rng = np.random.default_rng(7)
    sample_count = 400
    variant_count = 1000
    population = (np.arange(sample_count) < sample_count // 5).astype(int)
    frequency = (rng.uniform(0.2, 0.8, (variant_count, 1)) + rng.normal(0, 0.15, (variant_count, 2))).clip(0.05, 0.95)
    copies = rng.binomial(2, frequency[:, population]).astype(float)
    samples = pd.DataFrame({"FID": "f", "IID": [f"s{index}" for index in range(sample_count)], "sex": 2})
    indices = np.arange(variant_count)
    variants = pd.DataFrame({"chrom": (1 + indices // 250).astype(str), "pos": 10_000 * (indices + 1)})
    variants = variants.assign(id=[f"rs{index}" for index in indices], ref="A", alt="G")
    table = samples.assign(
        fold=1,
        env=3 * population + rng.normal(size=sample_count),
        noise=rng.normal(size=sample_count),
        axis=np.linalg.svd(standardize_copies(copies), full_matrices=False)[0][:, 0],
    )
    return DenseCohort(copies, samples, variants, table)


def run_gwas(dense, genotypes=None, **options):
    return ooc.gwas(genotypes or dense.open(), **{"pheno": dense.table, "trait": "env"} | options)


def get_overview(result):
    return result.summary()[0].iloc[0]


def open_first_chromosome(dense):
    variants = dense.variants[:250].copy()
    variants.loc[::5, "pos"] = 0  # as in a partial map
    return ooc.open(dense.copies[:250], samples=dense.samples, variants=variants)


def test_gwas_adjusts_for_pcs_by_default(stratified):
    unadjusted = run_gwas(stratified, pcs=0)
    assert get_overview(unadjusted)["p <= 5e-8"] > 50
    expected_lambda = np.median(stats.chi2.isf(10 ** unadjusted["env"]["log10_p"], 1)) / stats.chi2.median(1)
    assert unadjusted.lambda_gc["env"] == pytest.approx(expected_lambda, rel=1e-4)
    adjusted = run_gwas(stratified)
    assert get_overview(adjusted)[["PCs added", "p <= 5e-8"]].tolist() == [10, 0]
    assert adjusted.lambda_gc["env"] == pytest.approx(1, abs=0.2)


def test_reml_adjusts_for_pcs_by_default(stratified):
    options = {"pheno": stratified.table, "trait": "env"}
    unadjusted = ooc.reml(stratified.open(), pcs=0, **options)["env"]
    adjusted = ooc.reml(stratified.open(), **options)["env"]
    assert unadjusted["h2"] > 3 * unadjusted["se"]
    assert adjusted["h2"] < 2 * adjusted["se"]


@pytest.mark.parametrize(
    ("column", "name", "expected_count"),
    [
        ("noise", "PC1", 0),
        ("noise", "genetic_pc_2", 0),
        ("noise", "22009-0.1", 0),
        ("axis", "V3", 0),
        ("noise", "V3", 10),
        ("noise", "expression_PC1", 10),
        ("noise", "pcv", 10),
    ],
)
def test_gwas_adds_no_pcs_to_covariates_that_are_pcs(stratified, column, name, expected_count):
    result = run_gwas(stratified, pheno=stratified.table.rename(columns={column: name}), covar=name)
    assert get_overview(result)["PCs added"] == expected_count


@pytest.mark.parametrize("command", [ooc.gwas, ooc.reml])
@pytest.mark.parametrize("covariates", [(), "noise"])
def test_default_pcs_are_refused_for_one_chromosome(stratified, command, covariates):
    with pytest.raises(ooc.InputError, match=r"single chromosome.*pcs=PREFIX\.eigenvec.*pcs=0"):
        command(open_first_chromosome(stratified), pheno=stratified.table, trait="env", covar=covariates)


@pytest.mark.parametrize("choice", [{"pcs": 0}, {"pcs": 2}, {"covar": "axis"}])
def test_gwas_accepts_one_chromosome_with_a_choice_of_pcs(stratified, choice):
    result = run_gwas(stratified, open_first_chromosome(stratified), **choice)
    assert get_overview(result)["PCs added"] == choice.get("pcs", 0)


@pytest.mark.parametrize("unmapped", [{"chrom": "0"}, {"chrom": "1", "pos": 0}])
def test_gwas_computes_pcs_without_a_map(stratified, unmapped):
    genotypes = ooc.open(stratified.copies, samples=stratified.samples, variants=stratified.variants.assign(**unmapped))
    assert get_overview(run_gwas(stratified, genotypes))[["PCs added", "p <= 5e-8"]].tolist() == [10, 0]


def test_gwas_of_some_variants_uses_genome_wide_pcs(stratified):
    expected = run_gwas(stratified)["env"]["beta"]
    np.testing.assert_allclose(run_gwas(stratified, chr=2)["env"]["beta"], expected[250:500], atol=1e-5)
    extracted = run_gwas(stratified, extract=stratified.variants["id"][::100])
    np.testing.assert_allclose(extracted["env"]["beta"], expected[::100], atol=1e-5)


def test_gwas_counts_called_samples_as_plink2_does(program, tmp_path):
    dense = simulate_cohort(150, 40, missing_rate=0.2)
    dense.table.loc[:20, "y"] = np.nan
    dense.table["disease"] += 1
    bed = dense.write_bed(tmp_path / "c")
    table = tmp_path / "c.pheno.tsv"
    ooc.gwas(bed, pheno=table, trait="y,disease", pcs=0, out=tmp_path / "ooc")
    flags = ["--pheno", table, "--pheno-name", "y,disease", "--glm", "allow-no-covars", "--memory", "640"]
    subprocess.run([program("plink2"), "--bfile", tmp_path / "c", *flags, "--out", tmp_path / "plink"], check=True)
    for suffix in ("y.glm.linear", "disease.glm.logistic.hybrid"):
        actual, expected = (pd.read_csv(tmp_path / f"{name}.{suffix}", sep="\t") for name in ("ooc", "plink"))
        assert actual["OBS_CT"].tolist() == expected["OBS_CT"].tolist()


def parse_points(svg_text):
    return np.array(re.findall(r"M(\d+) (\d+)h0", svg_text), int)


def test_gwas_plots_show_each_traits_peak_under_its_literal_name(stratified, tmp_path):
    names = ["<b>& 身高", "second"]
    peak_indices = [125, 875]
    traits = {
        name: stratified.copies[index] + stratified.table["noise"]
        for name, index in zip(names, peak_indices, strict=True)
    }
    run_gwas(stratified, pheno=stratified.table.assign(**traits), trait=names, pcs=0, out=tmp_path / "g")
    assert len(list(tmp_path.glob("g.*.qq.svg"))) == 2
    for path, name, peak_index in zip(sorted(tmp_path.glob("g.*.manhattan.svg")), names, peak_indices, strict=True):
        assert name in ElementTree.parse(path).getroot().itertext()
        points = parse_points(path.read_text())
        x = (points[:, 0] - points[:, 0].min()) / np.ptp(points[:, 0])
        assert x[points[:, 1].argmin()] == pytest.approx(peak_index / 1000, abs=0.01)


def test_gwas_without_plots_removes_stale_ones(stratified, tmp_path):
    for plots, expected_count in [(True, 2), (False, 0)]:
        run_gwas(stratified, pcs=0, plots=plots, out=tmp_path / "g")
        assert len(list(tmp_path.glob("*.svg"))) == expected_count


def test_draw_points_merges_overlapping_points_and_keeps_isolated_ones():
    rng = np.random.default_rng(0)
    x = 1000 * rng.random(200_000)
    y = 6 * np.r_[50, 40, rng.exponential(0.43, len(x) - 2)]
    points = parse_points(draw_points(x, y, "blue"))
    assert {300, 240} <= set(points[:, 1])
    assert len(points) < 20_000


def test_genome_layout_orders_chromosomes_and_spreads_unmapped_variants():
    variants = pd.DataFrame({"chrom": ["X", "X", "10", "10", "2", "2", "0", "0"], "pos": [1, 9, 9, 1, 1, 9, 0, 0]})
    x, _, labels = compute_genome_layout(variants)
    assert list(labels) == ["0", "2", "10", "X"]
    assert (np.diff(np.r_[0, x[[6, 7, 4, 5, 3, 2, 0, 1]], 1]) > 0).all()


def test_gwas_tables_are_the_same_from_disk(monkeypatch, tmp_path):
    dense = simulate_cohort(100, 50)
    options = {"pheno": dense.table, "trait": "disease,y,age", "pcs": 0}
    expected = ooc.gwas(dense.open(), **options)
    monkeypatch.setattr("ooc.api.gwas._RETAINED_FRACTION", 0)
    result = ooc.gwas(dense.open(), **options)
    for actual in (result, pickle.loads(pickle.dumps(result))):
        assert list(actual.tables) == ["disease", "y", "age"]
        for name, table in actual.tables.items():
            pd.testing.assert_frame_equal(table, expected[name])


@pytest.mark.slow
def test_gwas_of_many_traits_stays_within_the_memory_limit(tmp_path):
    dense = simulate_cohort(200, 1000)
    variant_count = 200_000
    dense.table = dense.table.join(pd.DataFrame(np.random.default_rng(0).normal(size=(200, 24))).add_prefix("t"))
    bed = dense.write_bed(tmp_path / "c")
    (tmp_path / "c.bed").write_bytes(
        b"\x6c\x1b\x01" + encode_bed_rows(dense.copies).tobytes() * (variant_count // 1000)
    )
    lines = (f"{1 + index // 10_000} rs{index} 0 {index + 1} G A\n" for index in range(variant_count))
    (tmp_path / "c.bim").write_text("".join(lines))
    script = (
        "import sys; from ooc.cli.main import run_cli; assert run_cli(sys.argv[1:]) == 0;"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    command = [sys.executable, "-c", script, "gwas", bed, "--pheno", "c.pheno.tsv", "--pcs", "0", "--out", "g"]
    subprocess.run([*command, "--trait", "t0"], cwd=tmp_path, check=True, capture_output=True)  # compiles the kernels
    command += ["--trait", ",".join(f"t{index}" for index in range(24)), "--memory", "600MB"]
    output = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert 1024 * int(output.split()[-1]) < 600e6


@pytest.mark.parametrize("chromosome", ["1", "X"])
def test_gwas_accepts_tiny_input_on_one_chromosome(stratified, chromosome):
    variants = stratified.variants[:40].assign(chrom=chromosome)
    genotypes = ooc.open(stratified.copies[:40, :60], samples=stratified.samples[:60], variants=variants)
    result = run_gwas(stratified, genotypes)
    assert get_overview(result)["PCs added"] == 0
    expected = [stats.linregress(copies[:60], stratified.table["env"][:60]).slope for copies in stratified.copies[:40]]
    np.testing.assert_allclose(result["env"]["beta"], expected, atol=1e-4)


def test_gwas_thins_dense_variants_for_default_pcs(stratified, monkeypatch, caplog):
    monkeypatch.setattr("ooc.pipeline.pc_adjustment._MIN_THINNED_VARIANTS", 500)
    with caplog.at_level("INFO", logger="ooc"):
        overview = get_overview(run_gwas(stratified))
    assert "Using 1 in 2 variants" in caplog.text
    assert overview["variants tested"] == 1000
    assert overview["p <= 5e-8"] == 0
