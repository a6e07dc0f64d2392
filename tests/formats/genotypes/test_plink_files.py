import shutil

import numpy as np
import pandas as pd
import pgenlib
import pytest

from ooc.errors import InputError
from ooc.formats.genotypes import metadata
from ooc.formats.genotypes.detect import resolve_genotype_paths
from tests.cohorts import simulate_cohort
from tests.formats.genotypes.helpers import (
    DOSAGE_RESOLUTION,
    assert_genotypes_equal,
    format_calls_as_vcf,
    format_vcf,
    open_files,
    read_copies,
    run_plink2,
    simulate_calls,
)


def write_file_set(prefix, calls, chrom="1", sample_order=None, suffix=".bed"):
    """Write `calls` (variants, samples) as a .bed or .pgen with its .bim and .fam, and return its path."""
    sample_order = np.arange(calls.shape[1]) if sample_order is None else sample_order
    calls = np.nan_to_num(calls[:, sample_order], nan=3).astype(np.int8)
    prefix.with_suffix(".fam").write_text("".join(f"f {sample_index:03} 0 0 1 -9\n" for sample_index in sample_order))
    prefix.with_suffix(".bim").write_text(
        "".join(f"{chrom} v{variant_index} 0 {variant_index + 1} C A\n" for variant_index in range(len(calls)))
    )
    path = prefix.with_suffix(suffix)
    if suffix == ".pgen":
        with pgenlib.PgenWriter(bytes(path), calls.shape[1], len(calls), True) as writer:
            writer.append_biallelic_batch(np.ascontiguousarray(np.where(calls == 3, -9, calls)))
    else:
        bits = np.array([[1, 1], [0, 1], [0, 0], [1, 0]])[calls].reshape(len(calls), -1)
        path.write_bytes(b"\x6c\x1b\x01" + np.packbits(bits, axis=1, bitorder="little").tobytes())
    return path


@pytest.mark.parametrize("suffix", [".bed", ".pgen"])
@pytest.mark.parametrize(("variant_count", "sample_count"), [(9, 1), (300, 255), (300, 256), (300, 2003), (25, 66_001)])
def test_plink_readers_round_trip_calls(tmp_path, suffix, variant_count, sample_count):
    calls = simulate_calls(sample_count, variant_count, sample_count)
    assert_genotypes_equal(open_files(write_file_set(tmp_path / "a", calls, suffix=suffix)), calls)


def test_pgen_reader_reads_across_index_blocks(tmp_path):
    calls = np.tile(simulate_calls(1, 700, 41), (100, 1))
    file = open_files(write_file_set(tmp_path / "a", calls, suffix=".pgen"))
    assert_genotypes_equal(file, calls)
    np.testing.assert_array_equal(read_copies(file, 65_530, 65_540), calls[65_530:65_540])


def test_pgen_reader_reads_fixed_width_records(tmp_path, program):
    calls = simulate_calls(2, 50, 77)
    prefix = write_file_set(tmp_path / "a", calls).with_suffix("")
    run_plink2(program, "--bfile", prefix, "--make-pgen", "format=2", "--out", tmp_path / "b")
    assert (tmp_path / "b.pgen").read_bytes()[2] == 2
    assert_genotypes_equal(open_files(tmp_path / "b"), calls)


def test_pgen_reader_splits_phased_multiallelic_sites(tmp_path, program):
    rng = np.random.default_rng(3)
    records = []
    expected = []
    for alt_count in rng.integers(1, 4, 60):
        alleles = rng.integers(rng.integers(1, alt_count + 1) + 1, size=(90, 2))
        records.append(("1", ",".join("CGT"[:alt_count]), "GT", ["./.", *(f"{a}|{b}" for a, b in alleles[1:])]))
        expected += [[np.nan, *(alleles[1:] == alt).sum(axis=1)] for alt in range(1, alt_count + 1)]
    (tmp_path / "a.vcf").write_bytes(format_vcf(records))
    run_plink2(program, "--vcf", tmp_path / "a.vcf", "--make-pgen", "vzs", "--out", tmp_path / "b")
    assert_genotypes_equal(open_files(tmp_path / "b"), np.array(expected))
    pd.testing.assert_frame_equal(open_files(tmp_path / "b").variants, open_files(tmp_path / "a.vcf").variants)


def test_pgen_reader_mixes_dosages_calls_and_multiallelic_sites(tmp_path, program):
    (tmp_path / "a.vcf").write_bytes(
        format_vcf(
            [
                ("1", "C", "GT", ["0/0", "0/1", "./."]),
                ("1", "G", "GT", ["0/1", "1/1", "./."]),
                ("1", "C", "GT:DS", ["0/0:0.3", "1/1:1.95", "./.:."]),
            ]
        )
    )
    run_plink2(program, "--vcf", tmp_path / "a.vcf", "dosage=DS", "--make-pgen", "--out", tmp_path / "b")
    pvar = tmp_path / "b.pvar"  # plink2 cannot import dosages with multi-allelic sites
    pvar.write_text(pvar.read_text().replace("A\tG", "A\tG,T"))
    file = open_files(tmp_path / "b")
    assert_genotypes_equal(
        file, np.array([[0, 1, np.nan], [1, 2, np.nan], [0, 0, np.nan], [0.3, 1.95, np.nan]]), DOSAGE_RESOLUTION
    )
    assert file.read_rows(0, 3).dtype == np.uint8


def test_bed_reader_keeps_unmapped_variants_of_the_mouse_data(mouse):
    file = open_files(mouse / "mouse")
    assert (len(file.samples), len(file.variants), (file.variants["pos"] == -9).sum()) == (1940, 12226, 1926)


def test_bed_reader_parses_irregular_tables(tmp_path):
    path = write_file_set(tmp_path / "a", simulate_calls(4, 2, 3))
    (tmp_path / "a.bim").write_bytes(b"\xef\xbb\xbfchr1  a\t0 1e+05 0 A \r\n\r\n 01 NA 0.5 -9 T .")
    (tmp_path / "a.fam").write_text("x 012 0 0 1 NA\nx 12 0 0 F 1\nx NA 0 0 -9 2\n\n")
    file = open_files(path)
    assert file.variants.to_numpy().tolist() == [
        ["chr1", 100000, "a", "A", ".", 0],
        ["01", -9, "NA", ".", "T", 0.5],
    ]
    assert file.samples.to_numpy().tolist() == [["x", "012", 1], ["x", "12", 2], ["x", "NA", 0]]


@pytest.mark.parametrize("read_characters", [7, 1 << 24])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bim", b"1 a 0 1 C A\n\n1 b 0 2 C\n", r"a\.bim, line 3: 5 columns where 6"),
        ("a.bim", b"1 a 0 1 C A\n1 b 0 2.5 C A\n", r"a\.bim, line 2: the position '2\.5'"),
        ("a.bim", b"1 a 0 1 C A\n", r"a\.bed has 5 bytes where 3 samples x 1 variants need 4"),
        ("a.bim", b"#CHROM POS ID REF\n", "no ALT column"),
        ("a.bim", b"", "lists no variants"),
        ("a.fam", b"f a 0 0 1 1\nf b 0 0 1 1\nf a 0 0 1 1\n", "samples 1 and 3 are both named 'f a'"),
        ("a.fam", b"f a 0 0 1 1\nf b c 0 0 1 1\nf d 0 0 1 1\n", r"a\.fam, line 2: 7 columns"),
        ("a.fam", b"f \xe9 0 0 1 1\n", "not UTF-8"),
        ("a.bed", b"\x6c\x1b\x00ab", "sample-major"),
        ("a.bed", b"chr1\t1\t2\n", r"not a PLINK \.bed"),
    ],
)
def test_bed_reader_rejects_invalid_files(tmp_path, monkeypatch, read_characters, name, content, message):
    monkeypatch.setattr(metadata, "_READ_CHARACTERS", read_characters)
    path = write_file_set(tmp_path / "a", simulate_calls(4, 2, 3))
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_files(path)


def test_iterate_line_chunks_rejects_an_overlong_line(tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "_READ_CHARACTERS", 4)
    monkeypatch.setattr(metadata, "MAX_TABLE_LINE_LENGTH", 8)
    with pytest.raises(InputError, match="line 1: more than 8 characters"):
        open_files(write_file_set(tmp_path / "a", simulate_calls(4, 2, 3)))


def test_pgen_reader_rejects_truncated_or_mismatched_files(tmp_path):
    path = write_file_set(tmp_path / "a", simulate_calls(5, 30, 50), suffix=".pgen")
    content = path.read_bytes()
    for size in (5, 25, len(content) - 1):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"a\.pgen.* truncated"):
            open_files(path)
    path.write_bytes(content)
    write_file_set(tmp_path / "a", simulate_calls(5, 30, 49))
    with pytest.raises(InputError, match=r"holds 50 samples, but .*a\.fam lists 49"):
        open_files(path)


def test_resolve_genotype_paths_accepts_prefixes_and_sidecar_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file_set(tmp_path / "a", simulate_calls(6, 2, 3))
    expected = tuple(str(tmp_path / name) for name in ("a.bed", "a.bim", "a.fam"))
    assert resolve_genotype_paths(["a"]) == resolve_genotype_paths(["a.fam", "a.bed", "a.bim"]) == expected
    shutil.copy("a.bed", "a.pgen")
    with pytest.raises(InputError, match=r"could mean .*a\.bed or .*a\.pgen"):
        resolve_genotype_paths(["a"])
    (tmp_path / "a.fam").unlink()
    with pytest.raises(InputError, match=r"needs .*a\.fam"):
        resolve_genotype_paths(["a.bed"])
    with pytest.raises(InputError, match="b does not exist"):
        resolve_genotype_paths(["b"])


def test_concatenate_files_accepts_any_order_of_files_and_samples(tmp_path):
    calls = simulate_calls(7, 60, 21)
    shuffled = np.random.default_rng(7).permutation(21)
    paths = [
        write_file_set(tmp_path / "c", calls[45:], "X"),
        write_file_set(tmp_path / "b", calls[20:45], "10", shuffled, ".pgen"),
        write_file_set(tmp_path / "a", calls[:20], "2"),
    ]
    assert_genotypes_equal(open_files(*paths), calls)


def test_concatenate_files_rejects_different_samples_and_duplicate_variants(tmp_path):
    calls = simulate_calls(8, 5, 9)
    first = write_file_set(tmp_path / "a", calls)
    with pytest.raises(InputError, match="must hold the same samples, but 1 are in only one"):
        open_files(first, write_file_set(tmp_path / "b", calls[:, :8], "2"))
    with pytest.raises(InputError, match="both hold the variant v0"):
        open_files(first, write_file_set(tmp_path / "b", calls, "chr1"))


def test_pgen_reader_reads_a_vcf_converted_by_plink2(tmp_path, program):
    calls = simulate_calls(9, 200, 501)
    (tmp_path / "a.vcf").write_bytes(format_calls_as_vcf(calls))
    run_plink2(program, "--vcf", tmp_path / "a.vcf", "--make-pgen", "--out", tmp_path / "b")
    assert_genotypes_equal(open_files(tmp_path / "b"), calls)


@pytest.mark.parametrize("deleted_count", [1, 2, 3])
def test_bed_reader_detects_deleted_fam_lines_when_the_file_size_matches(tmp_path, deleted_count):
    bed = simulate_cohort(20, 30).write_bed(tmp_path / "c")
    fam = tmp_path / "c.fam"
    fam.write_text("".join(fam.read_text().splitlines(keepends=True)[deleted_count:]))
    with pytest.raises(InputError, match=f"more than the {20 - deleted_count} samples in c.fam"):
        open_files(bed)
