"""Hard calls from every type of .pgen record, in files that pgenlib writes."""

import contextlib
import struct

import numpy as np
import pgenlib
import pytest

from ooc.errors import InputError
from ooc.formats.genotypes import pgen
from ooc.kernels.encoding.packing import unpack_dosages


def simulate_calls(sample_count, rng):
    """Return int8 (variants, samples) calls, with 3 for missing, for which pgenlib chooses each type of record."""

    def perturb(row):
        return np.where(rng.random(sample_count) < 0.02, rng.integers(4, size=sample_count), row)

    rows = []
    for categories in [(0, 1, 2), (0,), (2,), (3,), (0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3), (0, 1, 2)]:
        base = perturb(rng.choice(categories, sample_count))
        rows += [base, perturb(base), perturb(np.array([2, 1, 0, 3])[base]), base]
    return np.array(rows, np.int8)


def write_and_open(directory, calls):
    variant_count, sample_count = calls.shape
    with pgenlib.PgenWriter(bytes(directory / "a.pgen"), sample_count, variant_count) as writer:
        writer.append_biallelic_batch(np.where(calls == 3, -9, calls))
    (directory / "a.psam").write_text("#IID\n" + "".join(f"s{index}\n" for index in range(sample_count)))
    variant_lines = (f"1\t{index + 1}\tv{index}\tA\tG\n" for index in range(variant_count))
    (directory / "a.pvar").write_text("#CHROM\tPOS\tID\tREF\tALT\n" + "".join(variant_lines))
    return pgen.open_file(*(str(directory / f"a.{suffix}") for suffix in ("pgen", "pvar", "psam"))).read_rows


def read_calls(reader, variant_indices):
    return unpack_dosages(reader.read_variants(variant_indices), reader.sample_count) >> 14


@pytest.mark.parametrize("sample_count", [255, 256, 257, 65_536, 70_003])  # around each width of a sample index
def test_read_variants_decodes_every_record_type(tmp_path, monkeypatch, sample_count):
    monkeypatch.setattr(pgen, "_READ_BYTES", 300)
    calls = simulate_calls(sample_count, np.random.default_rng(0))
    reader = write_and_open(tmp_path, calls)
    with (tmp_path / "a.pgen").open("rb") as file:
        assert set(reader.read_index_block(file, 0)[0]) == {0, 1, 2, 3, 4, 6, 7}
    for indices in (np.arange(len(calls)), np.arange(2, len(calls), 3)):  # the second skips bases
        np.testing.assert_array_equal(read_calls(reader, indices), calls[indices])


def test_read_variants_crosses_index_blocks(tmp_path):
    calls = np.tile(simulate_calls(101, np.random.default_rng(1)), (1500, 1))
    indices = np.r_[3, 65_530:65_545, len(calls) - 1]
    np.testing.assert_array_equal(read_calls(write_and_open(tmp_path, calls), indices), calls[indices])


def test_read_variants_decodes_the_empty_record_type_like_pgenlib(tmp_path):
    calls = np.array([[0] * 7, [2, 0, 1, 0, 0, 1, 0]], np.int8)
    reader = write_and_open(tmp_path, calls)
    with (tmp_path / "a.pgen").open("r+b") as file:
        file.seek(12)  # past the header: the first record's offset, types 5 and 0, their lengths, and the second record
        file.write(struct.pack("<Q5B", 23, 0x05, 0, 2, 0x12, 0x04))
    expected = np.empty_like(calls)
    with pgenlib.PgenReader(bytes(tmp_path / "a.pgen")) as library_reader:
        library_reader.read_range(0, 2, expected)
    np.testing.assert_array_equal(expected, calls)
    np.testing.assert_array_equal(read_calls(reader, np.arange(2)), expected)


def test_read_variants_reports_damaged_records(tmp_path):
    rng = np.random.default_rng(2)
    calls = simulate_calls(300, rng)
    reader = write_and_open(tmp_path, calls)
    content = np.fromfile(tmp_path / "a.pgen", np.uint8)
    for _ in range(100):  # some changes give other valid records
        np.where(rng.random(len(content)) < 0.003, 255, content).tofile(tmp_path / "a.pgen")
        with contextlib.suppress(InputError):
            reader(0, len(calls))
    content[-400:] = 255
    content.tofile(tmp_path / "a.pgen")
    with pytest.raises(InputError, match=r"variant \d+ cannot be read"):
        reader(0, len(calls))
