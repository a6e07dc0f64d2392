"""Write a large indexed BGEN cheaply, by repeating a few thousand genotype blocks under new IDs and positions."""

import sqlite3
import struct
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd

DISTINCT_BLOCK_COUNT = 2000
WEIGHT_COUNT = 1000
_CHROMOSOME_COUNT = 22
_INDEX_SCHEMA = """CREATE TABLE Variant (
    chromosome TEXT NOT NULL, position INT NOT NULL, rsid TEXT NOT NULL, number_of_alleles INT NOT NULL,
    allele1 TEXT NOT NULL, allele2 TEXT NULL, file_start_position INT NOT NULL, size_in_bytes INT NOT NULL,
    PRIMARY KEY (chromosome, position, rsid, allele1, allele2, file_start_position)) WITHOUT ROWID"""


def _simulate_block(sample_count: int, rng: np.random.Generator) -> bytes:
    """Return a zlib block of 8-bit probabilities. Frequencies are log-uniform, and 2% to 20% of calls are uncertain."""
    frequency = 10 ** rng.uniform(-2.5, np.log10(0.5))
    probabilities = 255 * np.eye(3, dtype=np.int64)[rng.binomial(2, frequency, sample_count)]
    uncertain = np.flatnonzero(rng.random(sample_count) < rng.uniform(0.02, 0.2))
    calls = probabilities[uncertain].argmax(axis=1)
    doubt = (255 * rng.beta(0.5, 6, len(uncertain))).astype(np.int64)
    probabilities[uncertain, calls] -= doubt
    probabilities[uncertain, np.array([1, 0, 1])[calls]] += doubt
    data = struct.pack("<IHBB", sample_count, 2, 2, 2) + b"\2" * sample_count + b"\0\10"
    data += probabilities[:, :2].astype(np.uint8).tobytes()
    compressed = zlib.compress(data)
    return struct.pack("<II", len(compressed) + 4, len(data)) + compressed


def _encode_strings(*values: str) -> bytes:
    return b"".join(struct.pack("<H", len(value)) + value.encode() for value in values)


def write_imputed_cohort(prefix: Path, sample_count: int, variant_count: int) -> None:
    """Write PREFIX.bgen with its .bgen.bgi and .sample, PREFIX.pheno.tsv, and weights in PREFIX.weights.tsv."""
    rng = np.random.default_rng(1)
    blocks = [_simulate_block(sample_count, rng) for _ in range(min(DISTINCT_BLOCK_COUNT, variant_count))]
    rows = []
    with Path(f"{prefix}.bgen").open("wb") as file:
        offset = file.write(struct.pack("<IIII4sI", 20, 20, variant_count, sample_count, b"bgen", 1 | 2 << 2))
        for index in range(variant_count):
            chrom = str(1 + index * _CHROMOSOME_COUNT // variant_count)
            position = 100 * (index + 1)
            header = _encode_strings("", f"rs{index}", chrom) + struct.pack("<IHI1sI1s", position, 2, 1, b"A", 1, b"G")
            record_bytes = file.write(header) + file.write(blocks[index % len(blocks)])
            rows.append((chrom, position, f"rs{index}", 2, "A", "G", offset, record_bytes))
            offset += record_bytes
    with closing(sqlite3.connect(f"{prefix}.bgen.bgi")) as index_database, index_database:
        index_database.execute(_INDEX_SCHEMA)
        index_database.executemany("INSERT INTO Variant VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)

    sample_ids = [f"s{index}" for index in range(sample_count)]
    sample_lines = ["ID_1 ID_2 missing", "0 0 0", *(f"{sample_id} {sample_id} 0" for sample_id in sample_ids)]
    Path(f"{prefix}.sample").write_text("\n".join(sample_lines) + "\n")
    columns = {name: rng.standard_normal(sample_count) for name in ("y", "c1", "c2", "c3", "c4")}
    phenotypes = pd.DataFrame({"FID": sample_ids, "IID": sample_ids, **columns})
    phenotypes.to_csv(f"{prefix}.pheno.tsv", sep="\t", index=False, float_format="%.5g")
    scored_indices = np.sort(rng.choice(variant_count, min(WEIGHT_COUNT, variant_count), replace=False))
    weights = pd.DataFrame([rows[index][:3] for index in scored_indices], columns=["chr_name", "chr_position", "rsID"])
    weights = weights.assign(effect_allele="G", other_allele="A", effect_weight=rng.normal(0, 0.01, len(weights)))
    weights.to_csv(f"{prefix}.weights.tsv", sep="\t", index=False, float_format="%.5g")
