import gc
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import bgen
import numpy as np
import pytest

from ooc.errors import InputError
from tests.formats.genotypes.helpers import (
    DOSAGE_RESOLUTION,
    assert_genotypes_equal,
    format_calls_as_vcf,
    open_files,
    read_copies,
    run_plink2,
    simulate_calls,
)


def encode_string(value, length_format="<H"):
    return struct.pack(length_format, len(value)) + value.encode()


def write_bgen(path, alleles, ploidies, phased, values, sample_ids=None):
    """Write a BGEN 1.2 file with one variant, whose probabilities are the 8-bit `values`."""
    sample_count = len(ploidies)
    counts = [ploidy & 63 for ploidy in ploidies]
    block = struct.pack("<IHBB", sample_count, len(alleles), min(counts), max(counts))
    block += bytes([*ploidies, phased, 8, *values])
    data = struct.pack("<I", len(block)) + zlib.compress(block)
    record = encode_string("var") + encode_string(".") + encode_string("01") + struct.pack("<IH", 7, len(alleles))
    record += b"".join(encode_string(allele, "<I") for allele in alleles) + struct.pack("<I", len(data)) + data
    sample_block = b"".join(map(encode_string, sample_ids or []))
    if sample_block:
        sample_block = struct.pack("<II", 8 + len(sample_block), sample_count) + sample_block
    flags = 1 | 2 << 2 | bool(sample_block) << 31
    path.write_bytes(
        struct.pack("<IIII4sI", 20 + len(sample_block), 20, 1, sample_count, b"bgen", flags) + sample_block + record
    )
    return path


@pytest.mark.parametrize("compression", [None, "zlib", "zstd"])
@pytest.mark.parametrize(("bits", "phased"), [(8, False), (8, True), (16, False), (16, True), (3, False), (23, True)])
def test_bgen_reader_matches_the_bgen_library(tmp_path, compression, bits, phased):
    rng = np.random.default_rng(bits)
    path = tmp_path / "a.bgen"
    with bgen.BgenWriter(path, 37, samples=[f"s{index}" for index in range(37)], compression=compression) as writer:
        for index in range(20):
            probabilities = rng.dirichlet([1, 1], (37, 2)).reshape(37, 4) if phased else rng.dirichlet([1, 1, 1], 37)
            probabilities[index] = np.nan
            writer.add_variant(
                f"v{index}", f"rs{index}", "1", index + 1, ["A", "CT"], probabilities, phased=phased, bit_depth=bits
            )
    with bgen.BgenReader(path) as reader:
        expected = np.array([variant.alt_dosage for variant in reader])
    file = open_files(path)
    assert_genotypes_equal(file, expected, DOSAGE_RESOLUTION)
    assert file.variants.iloc[1].tolist() == ["1", 2, "rs1", "A", "CT"]


@pytest.mark.parametrize("version", ["bgen-1.1", "bgen-1.2", "bgen-1.3"])
def test_bgen_reader_packs_hard_calls_from_plink2(tmp_path, program, version):
    calls = simulate_calls(1, 150, 33)
    (tmp_path / "a.vcf").write_bytes(format_calls_as_vcf(calls))
    run_plink2(program, "--vcf", tmp_path / "a.vcf", "--export", version, "ref-first", "--out", tmp_path / "b")
    file = open_files(tmp_path / "b.bgen")
    assert_genotypes_equal(file, calls)
    assert file.read_rows(0, 150).dtype == np.uint8


@pytest.mark.parametrize(
    ("phased", "values", "expected"),
    [
        # AA AC CC AG CG (GG), then A C (G) for the haploid sample
        (0, [0, 51, 0, 0, 102, 0, 51, 0, 0, 0, 0, 0], [[0.6, 0.4, np.nan], [1.2, 1.6, np.nan]]),
        (1, [255, 0, 51, 51, 0, 51, 0, 0, 0, 0], [[0.2, 0.4, np.nan], [0.6, 1.6, np.nan]]),
    ],
)
def test_bgen_reader_decodes_multiallelic_and_haploid_calls(tmp_path, phased, values, expected):
    file = open_files(write_bgen(tmp_path / "a.bgen", "ACG", [2, 1, 130], phased, values, "xyz"))
    assert_genotypes_equal(file, np.array(expected), DOSAGE_RESOLUTION)
    assert file.variants.to_numpy().tolist() == [["01", 7, "var", "A", "C"], ["01", 7, "var", "A", "G"]]


def test_bgen_reader_finds_and_validates_sample_files(tmp_path):
    path = write_bgen(tmp_path / "a.bgen", "AC", [2, 2], 0, [0] * 4)
    with pytest.raises(InputError, match=r"no sample IDs.*a\.sample"):
        open_files(path)
    (tmp_path / "all.sample").write_text("ID missing sex\n0 0 D\n01 0 male\n02 0 NA\n")
    assert open_files(path, tmp_path / "all.sample").samples.to_numpy().tolist() == [["", "01", 1], ["", "02", 0]]
    (tmp_path / "a.sample").write_text("ID_1 ID_2 missing\n0 0 0\nf a 0\n")
    with pytest.raises(InputError, match=r"holds 2 samples, but .*a\.sample lists 1"):
        open_files(path)
    (tmp_path / "a.sample").write_text("ID_1 ID_2 missing\nf a 0\nf b 0\n")
    with pytest.raises(InputError, match="column types"):
        open_files(path)


def test_bgen_reader_rejects_invalid_files(tmp_path):
    with pytest.raises(InputError, match="variant 1 is polyploid"):
        read_copies(open_files(write_bgen(tmp_path / "a.bgen", "AC", [3], 0, [0] * 3, "x")))
    path = write_bgen(tmp_path / "a.bgen", "AC", [2, 2], 0, [0] * 4, "xy")
    content = path.read_bytes()
    for data, message in [
        *((content[:size], "truncated") for size in range(len(content))),
        (content + b"more", "goes on after"),
        (content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
        (b"x" * 100, "not a BGEN"),
    ]:
        path.write_bytes(data)
        with pytest.raises(InputError, match=message):
            read_copies(open_files(path))


@pytest.mark.parametrize("is_index_damaged", [False, True])
def test_bgen_reader_holds_no_handle_between_reads(tmp_path, monkeypatch, is_index_damaged):
    path = tmp_path / "a.bgen"
    with bgen.BgenWriter(path, 1, samples=["s"]) as writer:
        for position in (1, 2):
            writer.add_variant("v", "rs", "1", position, ["A", "C"], np.array([[0.0, 1.0, 0.0]]))
    assert (tmp_path / "a.bgen.bgi").exists()
    if is_index_damaged:
        (tmp_path / "a.bgen.bgi").write_text("not a database")
    ignored_errors = []
    monkeypatch.setattr("sys.unraisablehook", ignored_errors.append)
    file = open_files(path)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(read_copies, file, 0, 1).result().tolist() == [[1]]
        del file  # frees the other thread's open reader on this one, as a Dask worker does
        gc.collect()
    assert not ignored_errors
