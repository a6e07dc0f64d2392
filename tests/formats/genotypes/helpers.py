"""Write and unpack genotype files for the reader tests, with no code in common with the readers."""

import gzip
import pickle
import struct
import subprocess
import zlib

import cyvcf2
import numpy as np

from ooc.formats.genotypes.detect import open_genotype_files

DOSAGE_RESOLUTION = 1 / 16384


def open_files(*paths):
    return open_genotype_files([str(path) for path in paths])


def read_copies(file, start=0, stop=None):
    """Return the variants in range(start, stop) of `file` as float copies of ALT, with NaN for missing."""
    rows = file.read_rows(start, len(file.variants) if stop is None else stop)
    if rows.dtype == np.uint16:
        return np.where(rows == 65535, np.nan, rows / 16384)
    bits = np.unpackbits(rows, axis=1, bitorder="little")
    return np.array([2, np.nan, 1, 0])[bits[:, ::2] + 2 * bits[:, 1::2]][:, : len(file.samples)]


def assert_genotypes_equal(file, expected, atol=0.0):
    """Assert that `file` holds `expected`, both as a whole and in random ranges read through a pickled reader."""
    np.testing.assert_allclose(read_copies(file), expected, rtol=0, atol=atol)
    file.read_rows = pickle.loads(pickle.dumps(file.read_rows))
    for start in np.random.default_rng(0).integers(len(expected), size=12).tolist():
        stop = min(start + 1 + start % 40, len(expected))
        np.testing.assert_allclose(read_copies(file, start, stop), expected[start:stop], rtol=0, atol=atol)


def simulate_calls(seed, variant_count, sample_count):
    """Return (variants, samples) calls: rare, common, mostly missing and in LD, to cover every .pgen record type."""
    rng = np.random.default_rng(seed)
    cumulative_probabilities = rng.dirichlet([0.15] * 4, variant_count).cumsum(axis=1)
    calls = np.array([0, 1, 2, np.nan])[
        (rng.random((variant_count, sample_count, 1)) > cumulative_probabilities[:, None, :3]).sum(axis=2)
    ]
    for row in np.flatnonzero(rng.random(variant_count) < 0.4):
        calls[row] = calls[row - 1] if row % 2 else 2 - calls[row - 1]
        calls[row, rng.integers(sample_count, size=1 + sample_count // 50)] = row % 3
    return calls


def compress_bgzf(data, block_bytes=60_000):
    blocks = []
    for chunk in [*(data[offset : offset + block_bytes] for offset in range(0, len(data), block_bytes)), b""]:
        body = zlib.compress(chunk, 1, wbits=-15)
        header = bytes.fromhex("1f8b08040000000000ff060042430200") + struct.pack("<H", len(body) + 25)
        blocks.append(header + body + struct.pack("<II", zlib.crc32(chunk), len(chunk)))
    return b"".join(blocks)


COMPRESSORS = {
    "plain": bytes,
    "bgzf": compress_bgzf,
    "gzip": lambda data: gzip.compress(data, 1),
    "members": lambda data: gzip.compress(data[:777], 1) + gzip.compress(data[777:], 1),
}


def format_vcf(records):
    """Return VCF text with one line per (chromosome, ALT, FORMAT, cells) in `records`, starting at line 8."""
    names = "\t".join(f"s{index}" for index in range(len(records[0][3])))
    lines = [
        "##fileformat=VCFv4.2",
        "##contig=<ID=1>",
        "##contig=<ID=X>",
        '##FORMAT=<ID=DP,Number=1,Type=Integer,Description="Depth, ID=GT">',
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="Call">',
        '##FORMAT=<ID=DS,Number=A,Type=Float,Description="Dosage">',
        f"#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\t{names}",
    ]
    for position, (chrom, alt, fields, cells) in enumerate(records, 1):
        lines.append("\t".join([chrom, str(position), f"v{position}", "A", alt, ".", ".", ".", fields, *cells]))
    return ("\n".join(lines) + "\n").encode()


def format_calls_as_vcf(calls):
    cells = np.array(["0/0", "0/1", "1/1", "./."], object)[np.nan_to_num(calls, nan=3).astype(int)]
    return format_vcf([("1", "C", "GT", row) for row in cells.tolist()])


def convert_to_bcf(vcf_path):
    reader = cyvcf2.VCF(vcf_path)
    writer = cyvcf2.Writer(vcf_path.with_suffix(".bcf"), reader, mode="wb")
    for record in reader:
        writer.write_record(record)
    writer.close()
    return vcf_path.with_suffix(".bcf")


def run_plink2(program, *arguments):
    command = [program("plink2"), "--threads", "1", "--memory", "640", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
