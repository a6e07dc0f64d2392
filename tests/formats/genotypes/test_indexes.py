"""Reading through .bgi, .tbi and .csi: less is read, and an index that does not fit changes no result."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import ooc
from ooc.formats.genotypes.bgen import index as bgen_index
from ooc.formats.genotypes.genotype_rows import read_selected_rows
from ooc.formats.genotypes.imputation_quality import parse_quality
from ooc.formats.genotypes.vcf.bgzf import BgzfStream
from tests.formats.genotypes.helpers import COMPRESSORS, format_vcf, open_files, read_copies, run_plink2
from tests.imputed_files import build_weights, compress_and_index, simulate_imputed_cohort, write_bgen, write_vcf

SCORED_INDICES = np.array([0, 3, 700, 701, 1199])
INDEX_KINDS = ["tbi", "csi", "bcf"]


@pytest.fixture(scope="module")
def cohort():
    return simulate_imputed_cohort(600, 1200)


@pytest.fixture(scope="module")
def vcf_path(cohort, tmp_path_factory):
    return write_vcf(cohort, tmp_path_factory.mktemp("vcf") / "c.vcf")


@pytest.fixture(autouse=True)
def isolate_cache(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def assert_scores_are_right(path, cohort, **changes):
    weights, expected = build_weights(cohort, SCORED_INDICES)
    np.testing.assert_allclose(
        ooc.score(path, weights=weights.assign(**changes)).scores["SCORE1_SUM"], expected, atol=1e-3
    )


def swap_alleles(cohort, index):
    """Return `cohort` with the names of the alleles of variant `index` exchanged, which changes no record's size."""
    variants = cohort.variants.copy()
    variants.loc[index, ["ref", "alt"]] = variants.loc[index, ["alt", "ref"]].to_numpy()
    return replace(cohort, variants=variants)


def test_bgen_reader_lists_variants_from_the_index(cohort, tmp_path, monkeypatch):
    variants = cohort.variants.assign(id=cohort.variants["id"].mask(cohort.variants.index == 9, "."))
    path = write_bgen(replace(cohort, variants=variants), tmp_path / "c.bgen")
    monkeypatch.setattr(bgen_index, "_MAX_VERIFIED_SITES", 10)
    monkeypatch.setattr(bgen_index, "_ROWS_PER_QUERY", 500)
    monkeypatch.setattr(bgen_index, "_scan_records", lambda *_: pytest.fail("the file was scanned"))
    pd.testing.assert_frame_equal(open_files(path).variants, variants)
    assert_scores_are_right(path, cohort)


@pytest.mark.parametrize("fault", ["other file", "other alleles", "older", "garbage"])
def test_bgen_reader_scans_the_file_if_its_index_does_not_fit(cohort, tmp_path, caplog, fault):
    path = write_bgen(cohort, tmp_path / "c.bgen")
    index_path = tmp_path / "c.bgen.bgi"
    if fault == "older":
        os.utime(index_path, (0, 0))
    elif fault == "garbage":
        index_path.write_text("not a database")
    else:
        other = simulate_imputed_cohort(600, 1200, seed=1) if fault == "other file" else swap_alleles(cohort, 700)
        shutil.copy(f"{write_bgen(other, tmp_path / 'other.bgen')}.bgi", index_path)
    assert_scores_are_right(path, cohort)
    assert "c.bgen.bgi is not used" in caplog.text


def test_bgen_reader_verifies_each_record_that_it_reads(cohort, tmp_path, monkeypatch):
    path = write_bgen(cohort, tmp_path / "c.bgen")
    shutil.copy(f"{write_bgen(swap_alleles(cohort, 700), tmp_path / 'other.bgen')}.bgi", f"{path}.bgi")
    monkeypatch.setattr(bgen_index, "_MAX_VERIFIED_SITES", 2)
    with pytest.raises(ooc.InputError, match="variant 701 is not the variant that was listed"):
        assert_scores_are_right(path, cohort)


@pytest.mark.parametrize("kind", INDEX_KINDS)
def test_vcf_reader_decompresses_only_what_an_indexed_job_needs(cohort, vcf_path, program, monkeypatch, kind):
    path = compress_and_index(program, shutil.copy(vcf_path, vcf_path.with_name(f"{kind}.vcf")), kind)
    block_offsets = set()
    load_block = BgzfStream._load_block
    monkeypatch.setattr(
        BgzfStream, "_load_block", lambda *arguments: block_offsets.add(arguments[1]) or load_block(*arguments)
    )
    expected = ooc.qc(path, qc=False).variants
    block_count = len(block_offsets)
    block_offsets.clear()
    actual = ooc.qc(path, qc=False, region="chr2:7010000-7200000").variants
    pd.testing.assert_frame_equal(actual, expected[700:720].reset_index(drop=True))
    assert len(block_offsets) < block_count / 3
    block_offsets.clear()
    assert_scores_are_right(path, cohort)
    assert len(block_offsets) < block_count / 2
    pd.testing.assert_frame_equal(ooc.qc(path, qc=False, chr=2).variants, expected[600:].reset_index(drop=True))


def test_score_scans_an_indexed_vcf_when_weights_match_by_id(cohort, vcf_path, program):
    path = compress_and_index(program, vcf_path, "tbi")
    assert_scores_are_right(path, cohort, chr_position=[77, 78, 79, 80, 81])
    assert_scores_are_right(path, cohort, chr_position=np.nan, chr_name=np.nan)


def test_indexed_vcf_is_not_cached_as_the_whole_file(vcf_path, program):
    path = compress_and_index(program, vcf_path, "tbi")
    ooc.pca(path, chr=1, pcs=1)
    assert ooc.open(path).n_variants == 1200


@pytest.mark.parametrize("kind", INDEX_KINDS)
@pytest.mark.parametrize("fault", ["fewer variants", "other positions", "garbage"])
def test_vcf_reader_scans_the_file_if_its_index_does_not_fit(cohort, vcf_path, program, tmp_path, kind, fault):
    path = compress_and_index(program, shutil.copy(vcf_path, tmp_path / "c.vcf"), kind)
    suffix = ".tbi" if kind == "tbi" else ".csi"
    lines = vcf_path.read_text().splitlines(keepends=True)
    if fault == "other positions":
        lines = [line.replace("0000\trs", "5000\trs") for line in lines]
    (tmp_path / "other.vcf").write_text("".join(lines[:-600] if fault == "fewer variants" else lines))
    index_path = shutil.copy(
        f"{compress_and_index(program, tmp_path / 'other.vcf', kind)}{suffix}", path.with_name(path.name + suffix)
    )
    if fault == "garbage":
        index_path.write_bytes(index_path.read_bytes()[:60])
    assert_scores_are_right(path, cohort)
    assert ooc.qc(path, qc=False, chr=2).passed.variants["id"].iloc[-1] == "rs1199"


@pytest.mark.parametrize("file_format", [*COMPRESSORS, "pgen", "bed", "two files"])
def test_read_selected_rows_equals_rows_of_the_whole_file(program, tmp_path, file_format):
    rng = np.random.default_rng(0)
    calls = np.array(["0/0", "0/1", "1/1", "./.", "1/2", "2/2"])
    records = [
        ("1", "C,G", "GT", rng.choice(calls, 9))
        if index % 4 == 1 and file_format != "bed"
        else ("1", "C", "GT", rng.choice(calls[:4], 9))
        for index in range(60)
    ]
    paths = [tmp_path / "a.vcf"]
    paths[0].write_bytes(COMPRESSORS.get(file_format, bytes)(format_vcf(records)))
    if file_format in ("pgen", "bed"):
        run_plink2(program, "--vcf", paths[0], f"--make-{file_format}", "--out", tmp_path / "a")
        paths = [tmp_path / f"a.{file_format}"]
    elif file_format == "two files":
        paths.append(tmp_path / "b.vcf")
        paths[1].write_bytes(format_vcf([("2", *record[1:]) for record in records]))
    file = open_files(*paths)
    expected = read_copies(file)
    for _ in range(5):
        indices = np.flatnonzero(rng.random(len(expected)) < 0.3)
        rows = read_selected_rows(file.read_rows, indices, 9)
        np.testing.assert_array_equal(
            read_copies(replace(file, read_rows=lambda *_, rows=rows: rows)), expected[indices]
        )


def test_parse_quality_gives_each_alt_its_value():
    actual = parse_quality(pa.chunked_array([["0.5,0.25", "0.75", None, "x"]]), np.array([2, 2, 1, 1]))
    np.testing.assert_array_equal(actual, [0.5, 0.25, 0.75, 0.75, np.nan, np.nan])
