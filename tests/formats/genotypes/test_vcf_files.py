import gzip
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr

from ooc.errors import InputError
from ooc.formats.genotypes.vcf import text as vcf
from tests.formats.genotypes.helpers import (
    COMPRESSORS,
    DOSAGE_RESOLUTION,
    assert_genotypes_equal,
    compress_bgzf,
    convert_to_bcf,
    format_calls_as_vcf,
    format_vcf,
    open_files,
    read_copies,
    simulate_calls,
)

NAN = np.nan
ELEVEN_ALTS = ",".join("C" * length for length in range(1, 12))
RECORDS = [
    (("1", "C", "GT", ["0|1", "./1", "0/.", "1/1"]), [[1, NAN, NAN, 2]]),
    (("1", "C,G", "GT", ["1/2", "2/2", "0/1", "."]), [[1, 0, 1, NAN], [1, 2, 0, NAN]]),
    (("1", ".", "GT", ["0/0", "0/0", "./.", "0/0"]), [[0, 0, NAN, 0]]),
    (("1", "C", "GT:DP:DS", ["0/1:7:0.75", "1/1:3:.", "0/1", ".:.:1.5"]), [[0.75, 2, 1, 1.5]]),
    (("1", "C", "DS", ["1e-02", ".", "2.0004", "0.123456789012"]), [[0.01, NAN, 2, 0.1234568]]),
    (
        ("1", "C,G", "GT:DS", ["0/1:1,0.25", "2/2:.", "./.:.,.", "0/0:0,0"]),
        [[1, 0, NAN, 0], [0.25, 2, NAN, 0]],
    ),
    (("1", ELEVEN_ALTS, "GT", ["11/11", "0/0", "0/11", "0/0"]), [[0] * 4] * 10 + [[2, 0, 1, 0]]),
    (("X", "C", "GT", ["0", "1", "0/1", "."]), [[0, 2, 1, NAN]]),
    (("X", "C", "GT", ["0", "1", "1", "."]), [[0, 2, 2, NAN]]),
    (("X", "C", "GT:DS", ["0:0.1", ".:0.5", "./.:0.5", "1:1"]), [[0.2, 1, 0.5, 2]]),
]
TEXT = format_vcf([record for record, _ in RECORDS])
EXPECTED = np.concatenate([rows for _, rows in RECORDS])


def write_file(path, data):
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    "text",
    [TEXT, TEXT.replace(b"\n", b"\r\n"), TEXT[:-1], TEXT.replace(b"\n", b"\n\n"), b"\xef\xbb\xbf" + TEXT],
    ids=["clean", "crlf", "no last newline", "blank lines", "bom"],
)
def test_vcf_reader_decodes_every_cell_type(tmp_path, text):
    file = open_files(write_file(tmp_path / "a.vcf", text))
    assert_genotypes_equal(file, EXPECTED, DOSAGE_RESOLUTION)
    assert file.variants["alt"].tolist()[:4] == ["C", "C", "G", "."]
    assert file.read_rows(0, 4).dtype == np.uint8
    assert [path.name for path in tmp_path.iterdir()] == ["a.vcf"]


@pytest.mark.parametrize("compressed", [True, False])
def test_bcf_reader_matches_the_vcf_reader(tmp_path, compressed):
    path = convert_to_bcf(write_file(tmp_path / "a.vcf", TEXT))
    if not compressed:
        write_file(path, gzip.decompress(path.read_bytes()))
    assert_genotypes_equal(open_files(path), EXPECTED, DOSAGE_RESOLUTION)
    pd.testing.assert_frame_equal(open_files(path).variants, open_files(tmp_path / "a.vcf").variants)


@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_vcf_reader_reads_ranges_from_several_threads(tmp_path, monkeypatch, compressor):
    monkeypatch.setattr(vcf, "_MAX_CHUNK_BYTES", 50_000)
    calls = simulate_calls(1, 600, 403)
    file = open_files(write_file(tmp_path / "a.vcf.gz", COMPRESSORS[compressor](format_calls_as_vcf(calls))))
    assert_genotypes_equal(file, calls)
    with ThreadPoolExecutor(3) as pool:
        chunks = list(pool.map(lambda start: read_copies(file, start, start + 50), range(550, -1, -50)))
    np.testing.assert_array_equal(np.concatenate(chunks[::-1]), calls)


@pytest.mark.parametrize(
    ("fields", "alt", "cells", "message"),
    [
        ("GT", "C", ["0/0", "0/0"], "line 9: the number of columns"),
        ("GT", "C", ["0/0"] * 4, "line 9: the number of columns"),
        ("GT", "C", ["0/0", "0/2", "0/0"], "line 9, sample 2: GT names an allele"),
        ("GT", "C", ["0/0", "A/A", "0/0"], "line 9: a GT is not a call"),
        ("GT", "C", ["0/0", "0/0", "0/"], "line 9: a GT is not a call"),
        ("GT", "C", ["0/0/1/1", "0/0", "0/0"], "sample 1: the call has more than two alleles"),
        ("DP", "C", ["1", "2", "3"], "neither GT nor DS"),
        ("DS:GT", "C", ["1", "2", "0"], "GT is not first"),
        ("DS", "C", ["1", "2.5", "0"], "sample 2: DS is outside"),
        ("GT:DS", "C", ["1:2", "0:0", "0:0"], "sample 1: DS is outside"),
        ("DS", "C", ["1", "high", "0"], "DS is not a number"),
        ("DS", "C,G", ["1", "1", "0"], "one value for each ALT"),
        ("GT", ",".join("C" * 255), ["0/0"] * 3, "line 9: more than 255 alleles"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_vcf_reader_rejects_invalid_records(tmp_path, fields, alt, cells, message):
    valid_record = ("1", "C", "GT", ["0/0"] * 3)
    with pytest.raises(InputError, match=message):
        read_copies(
            open_files(
                write_file(tmp_path / "a.vcf", format_vcf([valid_record, ("1", alt, fields, cells), valid_record]))
            )
        )


@pytest.mark.parametrize("file_format", ["plain", "gzip", "bgzf", "bcf"])
def test_vcf_readers_reject_truncated_files_on_opening(tmp_path, file_format):
    path = write_file(tmp_path / "a.vcf", format_calls_as_vcf(simulate_calls(2, 50, 100)))
    if file_format == "bcf":
        path = convert_to_bcf(path)
    else:
        write_file(path, COMPRESSORS[file_format](path.read_bytes()))
    content = path.read_bytes()
    for size in (len(content) - 28, len(content) // 2, 30):
        with pytest.raises(InputError, match=r"a\.[vb]cf.*(truncated|cut short)"):
            open_files(write_file(path, content[:size]))


@pytest.mark.parametrize("compressor", ["gzip", "bgzf"])
def test_vcf_reader_rejects_a_flipped_bit(tmp_path, compressor):
    data = bytearray(COMPRESSORS[compressor](format_calls_as_vcf(simulate_calls(2, 50, 100))))
    data[len(data) // 2] ^= 4
    with pytest.raises(InputError, match=r"a\.vcf\.gz"):
        open_files(write_file(tmp_path / "a.vcf.gz", data))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "empty"),
        (b"hello\n", "not a VCF"),
        (b"#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\n", "no samples"),
        (TEXT[: TEXT.index(b"1\t1\tv1")], "no variants"),
        (TEXT.replace(b"\t", b" "), "tab-separated"),
        (TEXT.replace(b"s1", b"s0"), "both named 's0'"),
        (TEXT + TEXT, "line 18"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_vcf_reader_rejects_invalid_headers(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        open_files(write_file(tmp_path / "a.vcf.gz", compress_bgzf(text)))


def test_vcf_reader_rejects_an_overlong_line(tmp_path, monkeypatch):
    monkeypatch.setattr(vcf, "MAX_RECORD_BYTES", 200)
    with pytest.raises(InputError, match="line 7: more than 200 bytes"):
        open_files(write_file(tmp_path / "a.vcf", format_calls_as_vcf(np.zeros((1, 100)))))


def write_zarr(path, zarr_format):
    group = zarr.open_group(path, mode="w-", zarr_format=zarr_format)
    calls = [[[0, 1], [-1, 1], [1, 1]], [[1, 2], [2, 2], [0, 0]], [[1, -2], [0, -2], [0, 1]]]
    ds_values = np.full((3, 3, 2), NAN, np.float32)
    ds_values[2, :, 0] = 0.75, NAN, 0.75
    for name, values in {"call_genotype": np.array(calls, np.int8), "call_DS": ds_values}.items():
        options = {"chunks": (2, 2, 2), "fill_value": None, "config": {"write_empty_chunks": True}}
        group.create_array(name, data=values, **options)
    group["variant_position"], group["variant_contig"] = np.array([5, 6, 7]), np.array([0, 0, 1])
    alleles = [["A", "C", ""], ["A", "C", "G"], ["A", "T", ""]]
    for name, values in {
        "sample_id": list("abc"),
        "contig_id": ["1", "X"],
        "variant_allele": alleles,
    }.items():
        group.create_array(name, shape=np.shape(values), dtype=str)[:] = values
    return path


@pytest.mark.parametrize(("zarr_format", "scheme"), [(2, ""), (3, "file://")])
def test_vcf_zarr_reads_calls_and_dosages(tmp_path, zarr_format, scheme):
    file = open_files(f"{scheme}{write_zarr(tmp_path / 'a.vcz', zarr_format)}")
    assert_genotypes_equal(file, np.array([[1, NAN, 2], [1, 0, 0], [1, 2, 0], [1.5, 0, 0.75]]))
    assert file.variants.iloc[2:].to_numpy().tolist() == [["1", 6, ".", "A", "G"], ["X", 7, ".", "A", "T"]]


def test_vcf_zarr_rejects_an_absent_chunk(tmp_path):
    (write_zarr(tmp_path / "a.vcz", 2) / "call_genotype" / "0.1.0").unlink()
    with pytest.raises(InputError, match="1 of the 4 chunks of call_genotype are absent"):
        open_files(tmp_path / "a.vcz")


def format_vcf_with_field(field, records):
    """Return VCF text of `records` whose header declares `field` instead of DS."""
    return format_vcf(records).replace(b"ID=DS,Number=A", b"ID=%b,Number=." % field.encode())


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("convert", [lambda path: path, convert_to_bcf], ids=["vcf", "bcf"])
@pytest.mark.parametrize(
    ("fields", "cells", "expected"),
    [
        ("HDS", ["0.25,0.5", "0.75", ".", "0,0"], [0.75, 1.5, NAN, 0]),
        ("GP", ["0.25,0.5,0.25", "0.25,0.75", ".", "0,0,0"], [1, 1.5, NAN, NAN]),
        ("GT:GP", ["0/0:0.6,0.3,0.1", "1:0,0.5,0.5", "0/1:.", "./.:0.33,0.33,0.33"], [0.5, 1.5, 1, 1]),
        ("GT:GP", ["0/0:0,30,90", "0/1:12,0.3,40", "1/1:50,3,3", "./.:5,5,5"], [0, 1, 2, NAN]),
    ],
    ids=["minimac4", "qctool", "with calls", "phred"],
)
def test_vcf_readers_decode_hds_and_gp(tmp_path, convert, fields, cells, expected):
    text = format_vcf_with_field(fields.removeprefix("GT:"), [("X", "C", fields, cells)])
    assert_genotypes_equal(
        open_files(convert(write_file(tmp_path / "a.vcf", text))), np.array([expected]), DOSAGE_RESOLUTION
    )


@pytest.mark.parametrize(
    ("alt", "cell", "message"), [("C", "0,30,90", "not hold probabilities"), ("C,G", "1,0,0,0,0,0", "one ALT only")]
)
def test_vcf_reader_rejects_unusable_gp_without_gt(tmp_path, alt, cell, message):
    with pytest.raises(InputError, match=f"line 8.*{message}"):
        open_files(write_file(tmp_path / "a.vcf", format_vcf_with_field("GP", [("1", alt, "GP", [cell])])))


def test_vcf_zarr_decodes_probabilities(tmp_path):
    group = zarr.open_group(write_zarr(tmp_path / "a.vcz", 3))
    del group["call_DS"]
    probabilities = np.full((3, 3, 6), NAN, np.float32)
    probabilities[2, 0, :2] = 0.25, 0.75
    probabilities[2, 2, :3] = 0.25, 0.75, 0
    group["call_GP"] = probabilities
    assert_genotypes_equal(
        open_files(tmp_path / "a.vcz"), np.array([[1, NAN, 2], [1, 0, 0], [1, 2, 0], [1.5, 0, 0.75]])
    )


@pytest.mark.parametrize(
    ("fields", "alt", "cells", "expected"),
    [
        ("GT", "C", ["|0|1", "/1/1", "|1", "/./."], [[1, 2, 2, NAN]]),
        ("GT:DS", "C", ["0/0:0.25", "|0|1:0.75", "/1:0.5", "1|1"], [[0.25, 0.75, 1, 2]]),
        ("GT:DS:DP", "C", ["0/1::3", "1/1:", "0/0:0.5:", "1/1:1.5:3"], [[1, 2, 0.5, 1.5]]),
        ("GT:DS", "C,G", ["0/2:1", "1/2:2", "./.:1", "0/0:0.5,0.25"], [[0, 1, NAN, 0.5], [1, 1, NAN, 0.25]]),
        ("GT:DS", "C,<NON_REF>", ["0/1:0.9", "1/1:2", "0/0:0", "0/0:."], [[1, 2, 0, 0], [0, 0, 0, 0]]),
    ],
    ids=["leading phase", "leading phase with DS", "empty values", "too few DS", "one DS for two ALTs"],
)
def test_vcf_reader_decodes_irregular_cells(tmp_path, fields, alt, cells, expected):
    assert_genotypes_equal(
        open_files(write_file(tmp_path / "a.vcf", format_vcf([("1", alt, fields, cells)]))), np.array(expected)
    )


@pytest.mark.parametrize("cell", ["A/G", "1/", "/", "0//1", "-1/0", "0.5", "65537/0"])
def test_vcf_reader_rejects_invalid_gt_in_the_first_record_of_a_contig(tmp_path, cell):
    records = [("1", "C", "GT", ["0/0"] * 2), ("7", "C", "GT", ["0/0", cell]), ("7", "C", "GT", ["0/0"] * 2)]
    with pytest.raises(InputError, match=r"line 9\b.*GT"):
        read_copies(open_files(write_file(tmp_path / "a.vcf", format_vcf(records))))


@pytest.mark.parametrize(("fields", "cell"), [("GT", "0/1"), ("GT:DS", "0/1:1")])
def test_vcf_reader_rejects_every_truncation_within_the_last_cell(tmp_path, fields, cell):
    text = format_vcf([("X", "C", fields, [cell] * 3)] * 2)
    for removed_bytes in range(2, len(cell) + 3):
        with pytest.raises(InputError, match="line 9"):
            open_files(write_file(tmp_path / "a.vcf", text[:-removed_bytes]))


@pytest.mark.parametrize("convert", [lambda path: path, convert_to_bcf], ids=["vcf", "bcf"])
def test_vcf_readers_accept_header_keys_in_any_order(tmp_path, convert):
    declaration = rb'Description="not \",ID=DS",Number=G,Type=Float,ID=GP'
    text = format_vcf([("1", "C", "GT:GP", ["0/0:0.5,0.5,0"])])
    text = text.replace(b'ID=DS,Number=A,Type=Float,Description="Dosage"', declaration)
    assert_genotypes_equal(open_files(convert(write_file(tmp_path / "a.vcf", text))), np.array([[0.5]]))


def test_bcf_reader_accepts_vcf_text(tmp_path):
    assert_genotypes_equal(open_files(write_file(tmp_path / "a.bcf", TEXT)), EXPECTED, DOSAGE_RESOLUTION)


def write_sparse_zarr(path, calls, **arrays):
    """Write as bio2zarr does: format 2 and no fill value, yet without the chunks that hold only zeros."""
    group = zarr.open_group(path, mode="w-", zarr_format=2, attributes={"source": "bio2zarr-0.2.1"})
    for name, values in {"call_genotype": calls, "call_genotype_mask": calls < 0, **arrays}.items():
        group.create_array(name, data=values, chunks=(1, *values.shape[1:]), fill_value=None)
    group["variant_position"] = np.arange(1, len(calls) + 1)
    group["variant_contig"] = np.zeros(len(calls), int)
    for name, values in {"sample_id": ["a", "b"], "contig_id": ["1"], "variant_allele": [["A", "C"]] * 3}.items():
        group.create_array(name, shape=np.shape(values), dtype=str)[:] = values
    return path


SPARSE_CALLS = np.array([[[0, 1], [-1, -1]], [[0, 0], [0, 0]], [[1, 1], [0, 1]]], np.int8)
INTEGER_DS = np.array([[-1, -2], [0, 0], [1, -1]], np.int8)


def test_vcf_zarr_reads_omitted_zero_chunks_and_integer_sentinels(tmp_path):
    path = write_sparse_zarr(tmp_path / "a.vcz", SPARSE_CALLS, call_DS=INTEGER_DS)
    assert not (path / "call_genotype" / "1.0.0").exists()
    assert_genotypes_equal(open_files(path), np.array([[1, NAN], [0, 0], [1, 1]]))


@pytest.mark.parametrize("chunk", ["call_genotype/0.0.0", "call_DS/2.0", "variant_allele/0.0"])
def test_vcf_zarr_rejects_an_absent_chunk_that_cannot_be_zeros(tmp_path, chunk):
    path = write_sparse_zarr(tmp_path / "a.vcz", SPARSE_CALLS, call_DS=INTEGER_DS)
    (path / chunk).unlink()
    with pytest.raises(InputError, match=f"{chunk.partition('/')[0]} .*absent"):
        read_copies(open_files(path))


@pytest.mark.parametrize(("root", "base"), [("a.vcz", "."), (".", "a.vcz")], ids=["flat", "nested"])
def test_vcf_zarr_reads_a_zip_archive(tmp_path, root, base):
    expected = read_copies(open_files(write_sparse_zarr(tmp_path / "a.vcz", SPARSE_CALLS)))
    archive = Path(shutil.make_archive(tmp_path / "b.vcz", "zip", tmp_path / root, base))
    assert_genotypes_equal(open_files(archive), expected)
    with pytest.raises(InputError, match=r"b\.vcz\.zip is truncated"):
        open_files(write_file(archive, archive.read_bytes()[:-100]))
