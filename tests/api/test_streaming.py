"""Single-pass jobs on files against the same jobs on a store, what they read and convert, --region and --min-info."""

import sys

import numpy as np
import pandas as pd
import pytest

import ooc
from ooc.formats.region_lists import read_region_list
from ooc.genotypes.file_source import FileRangeReader
from ooc.genotypes.store.reading import read_manifest
from tests.engine.processes import OOC_COMMAND, run_process
from tests.formats.genotypes.helpers import run_plink2
from tests.imputed_files import build_weights, compress_and_index, simulate_imputed_cohort, write_bgen, write_vcf

PROBE_LENGTH = 64  # variants that are read once more, to choose the length of a stripe


@pytest.fixture(scope="module")
def cohort():
    return simulate_imputed_cohort()


@pytest.fixture(scope="module")
def paths(cohort, tmp_path_factory):
    directory = tmp_path_factory.mktemp("imputed")
    paths = {"bgen": write_bgen(cohort, directory / "c.bgen"), "vcf": write_vcf(cohort, directory / "c.vcf")}
    ooc.convert(paths["bgen"], out=directory / "store")
    return paths | {"store": directory / "store"}


@pytest.fixture
def decoded_counts(monkeypatch, tmp_path):
    """Use stripes of 64 variants and an empty cache, and list the number of variants in each read of a file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ooc.genotypes.store.reading._MAX_STRIPE_LENGTH", 64)
    counts = []
    read_range = FileRangeReader.__call__

    def record_read(*arguments):
        block = read_range(*arguments)
        counts.append(block.n_variants)
        return block

    monkeypatch.setattr(FileRangeReader, "__call__", record_read)
    return counts


def count_converted_variants(directory):
    stores = [path for path in directory.rglob("store.zarr") if read_manifest(str(path))]
    return sum(ooc.open(path).n_variants for path in stores)


def get_phenotypes(cohort):
    return cohort.table.drop(columns="FID")


@pytest.mark.parametrize(
    ("file_format", "filters", "pass_count"),
    [
        ("bgen", {}, 1),
        ("vcf", {"maf": 0.05, "geno": 0.1, "min_info": 0.5, "hwe": 0.01}, 1),
        ("bgen", {"mind": 0.2, "maf": 0.05}, 2),
    ],
)
def test_gwas_streams_each_variant_once_and_equals_a_filtered_store(
    cohort, paths, decoded_counts, monkeypatch, tmp_path, file_format, filters, pass_count
):
    options = {"pheno": get_phenotypes(cohort), "trait": "y,disease", "covar": "age", "pcs": 0, "threads": 2}
    expected = ooc.gwas(ooc.convert(paths["store"], out="filtered", **filters).genotypes, out="expected", **options)
    monkeypatch.setattr("ooc.stats.association.genome_scan._MAX_SEGMENT_LENGTH", 128)
    actual = ooc.gwas(paths[file_format], out="actual", **options, **filters)
    assert sum(decoded_counts) == pass_count * len(cohort.variants) + PROBE_LENGTH
    assert not count_converted_variants(tmp_path)
    assert (len(actual["y"]) < len(cohort.variants)) == bool(filters)
    for trait, suffix in [("y", "linear"), ("disease", "logistic.hybrid")]:
        pd.testing.assert_frame_equal(actual[trait], expected[trait], rtol=1e-3, atol=1e-4)
        tables = (pd.read_csv(f"{prefix}.{trait}.glm.{suffix}", sep="\t") for prefix in ("actual", "expected"))
        pd.testing.assert_frame_equal(*tables, rtol=1e-3, atol=1e-4)


def test_gwas_refuses_filters_that_leave_no_variant(cohort, paths, decoded_counts):
    with pytest.raises(ooc.InputError, match=r"No variant .* passes the filters: .* too rare"):
        ooc.gwas(paths["bgen"], pheno=get_phenotypes(cohort), trait="y", pcs=0, maf=0.5, region="1:1-50000")


@pytest.mark.parametrize("pcs", [None, 2])
def test_gwas_converts_only_a_thinned_subset_for_pcs(cohort, paths, decoded_counts, monkeypatch, tmp_path, pcs):
    monkeypatch.setattr("ooc.pipeline.pc_adjustment._MIN_THINNED_VARIANTS", 100)
    options = {"pheno": get_phenotypes(cohort), "trait": "y", "region": "2:1-4000000", "pcs": pcs}
    actual = ooc.gwas(paths["bgen"], **options)
    assert actual.overview["PCs added"].item() > 0
    assert 0 < count_converted_variants(tmp_path) <= len(cohort.variants) // 3
    pd.testing.assert_frame_equal(actual["y"], ooc.gwas(paths["store"], **options)["y"], rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_gwas_streams_on_workers(cohort, paths, tmp_path):
    get_phenotypes(cohort).to_csv(tmp_path / "traits.tsv", sep="\t", index=False)
    arguments = ["--pheno", "traits.tsv", "--trait", "y", "--pcs", "0", "--maf", "0.05", "--set", "cluster.workers=2"]
    expected = ooc.gwas(paths["store"], pheno=tmp_path / "traits.tsv", trait="y", pcs=0, maf=0.05)["y"]
    for file_format in ("bgen", "vcf"):
        run_process(*OOC_COMMAND, "gwas", paths[file_format], *arguments, "--out", file_format, cwd=tmp_path)
        actual = pd.read_csv(tmp_path / f"{file_format}.y.glm.linear", sep="\t")
        np.testing.assert_allclose(actual["T_STAT"], expected["t"], atol=1e-3)
    assert not count_converted_variants(tmp_path)


@pytest.mark.parametrize(("filters", "pass_count"), [({"mind": 1}, 1), ({}, 2), ({"geno": 0.005, "min_info": 0.6}, 2)])
def test_qc_streams_and_equals_a_store(cohort, paths, decoded_counts, tmp_path, filters, pass_count):
    expected = ooc.qc(paths["store"], **filters)
    actual = ooc.qc(paths["bgen"], **filters)
    assert not count_converted_variants(tmp_path)
    if "geno" not in filters:  # only the few variants that fail --geno are read again
        assert sum(decoded_counts) < (pass_count + 0.25) * len(cohort.variants)
    pd.testing.assert_frame_equal(actual.variants, expected.variants)
    pd.testing.assert_frame_equal(actual.samples, expected.samples, rtol=1e-5, atol=1e-6)


def test_qc_corrects_streamed_sample_sums_for_a_relaxed_limit(decoded_counts, tmp_path):
    cohort = simulate_imputed_cohort()
    cohort.copies[np.random.default_rng(0).random(cohort.copies.shape) < 0.2] = np.nan
    actual = ooc.qc(write_bgen(cohort, tmp_path / "c.bgen"))
    expected = ooc.qc(cohort.open())
    assert (actual.variants["failed"] == ".").mean() > 0.8
    pd.testing.assert_frame_equal(actual.samples.iloc[:, 3:], expected.samples.iloc[:, 3:], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("file_format", ["bgen", "vcf"])
def test_score_reads_only_the_matched_variants(cohort, paths, decoded_counts, tmp_path, file_format):
    weights, expected = build_weights(cohort, np.arange(0, 600, 6))
    actual = ooc.score(paths[file_format], weights=weights).scores["SCORE1_SUM"]
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert sum(decoded_counts) == len(weights) + PROBE_LENGTH
    assert not count_converted_variants(tmp_path)


def test_score_filters_only_variants_that_weights_can_match(cohort, paths, decoded_counts):
    indices = np.arange(5, 600, 10)
    frequency = np.nanmean(cohort.copies[indices], axis=1) / 2
    is_common = np.minimum(frequency, 1 - frequency) >= 0.05
    weights, _ = build_weights(cohort, indices)
    expected = ooc.score(paths["store"], weights=weights[is_common]).scores["SCORE1_SUM"]
    actual = ooc.score(paths["bgen"], weights=weights, maf=0.05, min_matched=0.3)
    assert actual.sources["matched"].item() == is_common.sum() < len(indices)
    np.testing.assert_allclose(actual.scores["SCORE1_SUM"], expected, atol=1e-4)
    assert sum(decoded_counts) <= 3 * len(indices)


def test_predict_reads_only_the_variants_of_the_model(cohort, paths, decoded_counts, tmp_path):
    options = {"pheno": get_phenotypes(cohort), "trait": "y", "model": "gblup", "pcs": 0}
    ooc.fit(paths["store"], region="1:1-1500000", out="model", **options)
    expected = ooc.predict("model", paths["store"], uncertainty=False).predictions
    actual = ooc.predict("model", paths["bgen"], uncertainty=False)
    pd.testing.assert_frame_equal(actual.predictions, expected, rtol=1e-4, atol=1e-5)
    assert sum(decoded_counts) <= actual.match.is_matched.sum() + PROBE_LENGTH
    assert not count_converted_variants(tmp_path)


def test_reml_with_a_pedigree_converts_only_its_selection(cohort, paths, decoded_counts, tmp_path):
    phenotypes = get_phenotypes(cohort)[["IID", "y"]]
    pedigree = pd.DataFrame({"id": ["calf"], "sire": phenotypes["IID"][0], "dam": phenotypes["IID"][1]})
    phenotypes.loc[len(phenotypes)] = ["calf", 0.5]
    ooc.reml(paths["bgen"], pheno=phenotypes, trait="y", pedigree=pedigree, pcs=0, chr=2)
    assert count_converted_variants(tmp_path) == 300


@pytest.mark.parametrize("file_format", ["bgen", "vcf"])
def test_gwas_leaves_no_output_after_a_damaged_record(
    cohort, paths, decoded_counts, monkeypatch, tmp_path, file_format
):
    content = bytearray(paths[file_format].read_bytes())
    if file_format == "bgen":
        offset = content.index(b"rs500") + 60
        content[offset : offset + 8] = bytes(8)
    else:
        content[content.index(b"\n", content.index(b"rs500")) - 1] = ord("x")
    (tmp_path / f"damaged.{file_format}").write_bytes(content)
    monkeypatch.setattr("ooc.stats.association.genome_scan._MAX_SEGMENT_LENGTH", 128)
    with pytest.raises(ooc.InputError, match=rf"damaged\.{file_format}, (line|variant) 5[01]\d"):
        ooc.gwas(f"damaged.{file_format}", pheno=get_phenotypes(cohort), trait="y", pcs=0, out="result")
    assert sum(decoded_counts) > 256
    assert not list(tmp_path.glob("result*.glm*"))


def test_score_accepts_an_exclusion_list_outside_the_indexed_selection(cohort, paths, program, tmp_path):
    weights, expected = build_weights(cohort, np.arange(0, 60, 6))
    (tmp_path / "exclude.txt").write_text("rs400\nrs500\n")
    (tmp_path / "c.vcf").write_bytes(paths["vcf"].read_bytes())
    path = compress_and_index(program, tmp_path / "c.vcf", "tbi")
    for selection in ({}, {"chr": 1}):
        actual = ooc.score(path, weights=weights, exclude=tmp_path / "exclude.txt", **selection).scores["SCORE1_SUM"]
        np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_convert_caches_nothing_when_filtering_a_large_file(paths, decoded_counts, monkeypatch, tmp_path):
    monkeypatch.setattr(sys.modules["ooc.api.convert"], "_MAX_CACHED_BYTES", 1000)
    expected, actual = (
        ooc.convert(paths[name], maf=0.05, mind=0.2, out=f"from_{name}").genotypes for name in ("store", "bgen")
    )
    np.testing.assert_array_equal(actual.to_dask().compute(), expected.to_dask().compute())
    assert not count_converted_variants(tmp_path)


def test_pca_converts_only_its_selection_and_reuses_it(cohort, paths, decoded_counts, tmp_path):
    expected = ooc.pca(paths["store"], chr=2, pcs=2).scores[["PC1", "PC2"]]
    for _ in range(2):
        decoded_counts.clear()
        actual = ooc.pca(paths["bgen"], chr=2, pcs=2).scores[["PC1", "PC2"]]
        np.testing.assert_allclose(actual.abs(), expected.abs(), atol=1e-3)
        assert count_converted_variants(tmp_path) == 300
    assert not decoded_counts


def test_stream_joins_stripes_of_calls_and_of_dosages(cohort, paths, decoded_counts):
    indices = np.array([1, 50, 130, 599])
    block = ooc.open(paths["bgen"]).stream().stripes.take_variants(indices)
    np.testing.assert_allclose(block.decode(np.nan), cohort.copies[indices], atol=1e-4)


def test_fit_converts_a_stream_with_stripes_of_calls_and_of_dosages(cohort, paths, decoded_counts):
    stream = ooc.open(paths["bgen"]).stream()
    assert len({type(block) for block in stream.stripes}) == 2
    options = {"pheno": get_phenotypes(cohort), "trait": "y", "model": "lasso", "pcs": 0, "threads": 1}
    actual, expected = (
        ooc.fit(source, **options).predict(paths["store"]).predictions["genetic"] for source in (stream, paths["bgen"])
    )
    assert expected.std() > 0
    np.testing.assert_array_equal(actual, expected)


def test_stream_refuses_a_file_that_changed_after_opening(cohort, decoded_counts, tmp_path):
    genotypes = ooc.open(write_vcf(cohort, tmp_path / "c.vcf"))
    write_vcf(simulate_imputed_cohort(seed=1), tmp_path / "c.vcf")
    with pytest.raises(ooc.InputError, match="has changed since it was opened"):
        ooc.qc(genotypes)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("r.bed", "chr1\t19999\t40000\tgene a\n2\t3009999\t3010000\tb\n"),
        ("r.range", "1 20000 40000 a\n2 3010000 3010000 b\n"),
        ("r.csv", "name,chr,start,end\na,1,20000,40000\nb,2,3010000,3010000\n"),
        ("r.tsv", "chrom\tchromStart\tchromEnd\n1\t19999\t49999\n2\t3009999\t3010000\n"),
        ("r.txt", "chr1:20000-40000\n2:3010000\n"),
        (None, "chr1:20,000-40,000,2:3.01Mb-3.01Mb"),
        (None, ["1:20000-40000", "2:3010000"]),
        (None, pd.DataFrame({"chrom": [1, 2], "start": [20000, 3010000], "end": [40000, 3010000]})),
    ],
)
def test_region_selects_variants_with_each_convention(paths, tmp_path, file_name, content):
    if file_name:
        (tmp_path / file_name).write_text(content)
    result = ooc.qc(paths["store"], region=tmp_path / file_name if file_name else content, mind=1)
    assert result.variants["id"].tolist() == ["rs1", "rs2", "rs3", "rs300"]


@pytest.mark.parametrize("text", ["absent.bed", "1:500-100", "1:a-b", "1:1.5-7", "1:20.000-40.000"])
def test_read_region_list_rejects_invalid_text(text):
    with pytest.raises(ooc.InputError, match=r"neither a file nor a range|is not a region"):
        read_region_list(text)


def test_min_info_matches_plink2_mach_r2(cohort, paths, program, tmp_path):
    arguments = ["--vcf", paths["vcf"], "dosage=DS", "--freq", "cols=+machr2", "--out", tmp_path / "p"]
    run_plink2(program, *arguments)
    expected = pd.read_csv(tmp_path / "p.afreq", sep="\t")["MACH_R2"]
    variants = ooc.qc(paths["store"], min_info=0.5, qc=False).variants
    is_imputed = (cohort.copies % 1 > 0).any(axis=1)
    np.testing.assert_allclose(variants["info"][is_imputed], expected[is_imputed], atol=1e-3)
    assert (variants["info"][~is_imputed] == 1).all()
    np.testing.assert_array_equal(variants["failed"] == "info", is_imputed & (expected < 0.5))


@pytest.mark.parametrize("file_format", ["vcf", "bcf", "pgen"])
def test_min_info_prefers_the_files_own_field(program, tmp_path, file_format):
    cohort = simulate_imputed_cohort(variant_count=6)
    info = ["R2=0.3", "ER2=0.9;R2=0.29", "DR2=0.95", "INFO=1e-2", "ER2=0.1", "R2=."]
    path = write_vcf(cohort, tmp_path / "c.vcf", info)
    if file_format == "bcf":
        path = compress_and_index(program, path, "bcf")
    elif file_format == "pgen":
        run_plink2(program, "--vcf", path, "dosage=DS", "--make-pgen", "--out", tmp_path / "c")
        path = tmp_path / "c.pgen"
    ooc.convert(path, out=tmp_path / "store")
    for source in (path, tmp_path / "store"):
        passed = ooc.convert(source, min_info=0.3, out=tmp_path / "passed").genotypes
        assert passed.variants["id"].tolist() == ["rs0", "rs2", "rs4", "rs5"]
        table = ooc.gwas(source, pheno=get_phenotypes(cohort), trait="y", pcs=0, min_info=0.3)["y"]
        assert table["id"].tolist() == ["rs0", "rs2", "rs4", "rs5"]
