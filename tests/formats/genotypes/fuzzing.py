"""Read mutated genotype files: `python -m tests.formats.genotypes.fuzzing DIRECTORY FIRST_SEED STOP_SEED [FORMAT ...]`.

It runs in a separate process, since a failure may be a segfault. Each file must be read or raise InputError.
"""

import faulthandler
import gzip
import logging
import random
import re
import sys
from collections import Counter
from pathlib import Path

import bgen
import numpy as np

from ooc.errors import InputError
from tests.formats.genotypes.helpers import convert_to_bcf, format_vcf, open_files, read_copies

HANG_TIMEOUT = 60
TOKENS = [
    *(
        b"\t",
        b"\n",
        b"\r",
        b":",
        b",",
        b"/",
        b"|",
        b".",
        b"",
        b"\0",
        b"\xff",
        b"#",
        b" ",
        b"-1",
        b"99999999999",
        b"1e999",
    ),
    *(b"GT", b"DS", b"GP", b"DP", b"END=", b"<NON_REF>", b"A/G", b"1/", b"0/0/0", b"nan", b"DS:GT", b"String", b"Flag"),
]
RECORDS = [
    ("1", "C", "GT", ["0|1", "./1", "1/1"]),
    ("1", "C,G", "GT:DS", ["1/2:1,1", "2/2:.", "0/1:0.9,0"]),
    ("1", "<NON_REF>", "GT:DP", ["0/0:3", "0/0:0", "./."]),
    ("1", "C", "DS", ["0.5", ".", "2"]),
    ("X", "C", "GT:DP:DS", ["0:7:0.1", "1/1:3:2", "0/1:1:1"]),
]


def build_originals(directory):
    """Return the bytes of a valid file of each format, uncompressed so that mutations reach the parser."""
    end_declaration = b'##INFO=<ID=END,Number=1,Type=Integer,Description="">\n#CHROM'
    text = format_vcf(RECORDS).replace(b"#CHROM", end_declaration).replace(b"REF>\t.\t.\t.", b"REF>\t.\t.\tEND=3")
    (directory / "original.vcf").write_bytes(text)
    rng = np.random.default_rng(0)
    with bgen.BgenWriter(directory / "original.bgen", 3, samples=list("abc"), compression=None) as writer:
        writer.add_variant("v1", "rs1", "1", 1, ["A", "C"], rng.dirichlet([1] * 3, 3))
        writer.add_variant("v2", "rs2", "1", 2, ["A", "C", "G"], rng.dirichlet([1] * 6, 3), bit_depth=11)
        writer.add_variant("v3", "rs3", "X", 3, ["A", "C"], rng.dirichlet([1] * 2, (3, 2)).reshape(3, 4), phased=True)
    return {
        "vcf": text,
        "bcf": gzip.decompress(convert_to_bcf(directory / "original.vcf").read_bytes()),
        "bgen": (directory / "original.bgen").read_bytes(),
    }


def mutate_bytes(original, rng, is_text):
    """Return `original` with one to three random edits, most of them after the header."""
    data = bytearray(original)
    body_start = max(0, original.find(b"#CHROM"))
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(body_start if rng.random() < 0.8 and body_start < len(data) else 0, max(1, len(data)))
        choice = rng.random()
        if choice < 0.05:
            del data[start:]
        elif is_text and choice < 0.5:
            word = re.match(rb"[\w.]*", bytes(data[start:]))
            data[start : start + word.end()] = rng.choice(TOKENS)
        elif is_text or choice < 0.1:
            data[start : start + rng.randrange(3)] = rng.choice(TOKENS)
        else:
            data[start : start + 1] = [rng.choice([0, 1, 2, 3, 0x11, 0x7F, 0x80, 0xFF, rng.randrange(256)])]
    return data


def read_mutated_file(directory, suffix, original, seed):
    """Return "read" or "refused" for mutation `seed` of `original`."""
    path = directory / f"mutated.{suffix}"
    path.write_bytes(mutate_bytes(original, random.Random(seed), is_text=suffix == "vcf"))
    try:
        dosages = read_copies(open_files(path))
    except InputError as error:
        assert path.name in str(error)
        return "refused"
    assert not (dosages > 2).any()
    return "read"


def main(directory, first_seed, stop_seed, *suffixes):
    faulthandler.enable()
    logging.disable(logging.WARNING)
    originals = build_originals(Path(directory))
    for suffix in suffixes or originals:
        outcomes = Counter()
        for seed in range(int(first_seed), int(stop_seed)):
            print(suffix, seed, file=sys.stderr, flush=True)
            faulthandler.dump_traceback_later(HANG_TIMEOUT, exit=True)
            outcomes[read_mutated_file(Path(directory), suffix, originals[suffix], seed)] += 1
        print(suffix, outcomes["read"], outcomes["refused"])


if __name__ == "__main__":
    main(*sys.argv[1:])
