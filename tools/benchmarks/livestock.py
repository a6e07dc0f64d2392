"""A simulated livestock population with a pedigree, records, and genotypes for a twentieth of the animals."""

from pathlib import Path

import numpy as np
import pandas as pd
import pgenlib

ANIMALS_PER_GENOTYPED = 20
_GENERATION_COUNT = 10
_OFFSPRING_PER_SIRE = 200
_RECORDS_PER_GROUP = 100
_CHROMOSOME_COUNT = 20
_QTL_BYTE_COUNT = 8  # per chromosome; each packs 8 causal variants
_HERITABILITY = 0.3
_UNKNOWN_DAM_RATE = 0.05


def _draw_parents(rng: np.random.Generator, generation_size: int) -> np.ndarray:
    """Return (generations - 1, generation_size, 2) sires and dams, as indices within the previous generation."""
    shape = _GENERATION_COUNT - 1, generation_size
    sire_count = max(5, generation_size // _OFFSPRING_PER_SIRE)
    return np.stack(
        [rng.integers(sire_count, size=shape), rng.integers(generation_size // 2, generation_size, shape)], 2
    )


def _drop_chromosome(
    rng: np.random.Generator, parents: np.ndarray, is_genotyped: np.ndarray, variant_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Drop one chromosome through the pedigree, with one crossover per meiosis, on haplotypes packed 8 to a byte.

    Returns the int8 (variants, genotyped animals) copies, and each animal's genetic value.
    """
    generation_size = parents.shape[1]
    byte_count = -(-variant_count // 8)
    founders = np.packbits(rng.random((200, 8 * byte_count)) < rng.uniform(0.1, 0.9, 8 * byte_count), axis=1)
    haplotypes = founders[rng.integers(len(founders), size=(2, generation_size))]
    qtl_bytes = rng.integers(byte_count, size=_QTL_BYTE_COUNT)
    byte_effects = rng.normal(size=(_QTL_BYTE_COUNT, 8)) @ np.unpackbits(np.arange(256, dtype=np.uint8)[None], axis=0)
    copies = []
    values = []
    for generation in range(_GENERATION_COUNT):
        if generation:
            gametes = []
            for parent_indices in parents[generation - 1].T:
                strands = rng.integers(2, size=generation_size)
                is_before_crossover = np.arange(byte_count) < rng.integers(byte_count + 1, size=(generation_size, 1))
                first = haplotypes[strands, parent_indices]
                gametes.append(np.where(is_before_crossover, first, haplotypes[1 - strands, parent_indices]))
            haplotypes = np.stack(gametes)
        values.append(byte_effects[np.arange(_QTL_BYTE_COUNT), haplotypes[:, :, qtl_bytes]].sum(axis=(0, 2)))
        alleles = np.unpackbits(haplotypes[:, is_genotyped[generation]], axis=2, count=variant_count)
        copies.append((alleles[0] + alleles[1]).view(np.int8))
    return np.ascontiguousarray(np.concatenate(copies).T), np.concatenate(values)


def write_livestock(prefix: Path, genotyped_count: int, variant_count: int) -> None:
    """Write PREFIX.pgen and its tables, .pedigree.tsv, .records.tsv (IID, group, y) and .truth.tsv.

    Half of the animals before the last generation have a record. The last three generations supply the genotypes.
    """
    rng = np.random.default_rng(1)
    generation_size = genotyped_count * ANIMALS_PER_GENOTYPED // _GENERATION_COUNT
    animal_count = generation_size * _GENERATION_COUNT
    parents = _draw_parents(rng, generation_size)
    is_genotyped = np.zeros(animal_count, bool)
    is_genotyped[-1 - rng.choice(3 * generation_size, genotyped_count, replace=False)] = True
    ids = np.arange(1, animal_count + 1)
    chromosomes = np.arange(variant_count) * _CHROMOSOME_COUNT // variant_count + 1
    values = np.zeros(animal_count)
    pgen_path = prefix.parent / "livestock.pgen"
    with pgenlib.PgenWriter(bytes(pgen_path), genotyped_count, variant_count, False) as writer:
        for chromosome_size in np.unique(chromosomes, return_counts=True)[1]:
            copies, chromosome_values = _drop_chromosome(
                rng, parents, is_genotyped.reshape(_GENERATION_COUNT, -1), chromosome_size
            )
            writer.append_biallelic_batch(copies)
            values += chromosome_values
    values = (values - values.mean()) * np.sqrt(_HERITABILITY) / values.std()

    def write_table(suffix: str, columns: dict[str, object], *, header: bool = True) -> None:
        pd.DataFrame(columns).to_csv(f"{prefix}{suffix}", sep="\t", index=False, header=header, float_format="%.4f")

    positions = 10_000 * np.arange(1, variant_count + 1)
    write_table(
        ".pvar",
        {
            "#CHROM": chromosomes,
            "POS": positions,
            "ID": [f"v{position}" for position in positions],
            "REF": "A",
            "ALT": "G",
        },
    )
    write_table(".psam", {"#IID": ids[is_genotyped]})
    pgen_path.replace(f"{prefix}.pgen")
    parent_ids = np.zeros((animal_count, 2), int)
    offsets = generation_size * np.arange(_GENERATION_COUNT - 1)[:, None, None]
    parent_ids[generation_size:] = (1 + parents + offsets).reshape(-1, 2)
    parent_ids[rng.random(animal_count) < _UNKNOWN_DAM_RATE, 1] = 0
    write_table(".pedigree.tsv", {"animal": ids, "sire": parent_ids[:, 0], "dam": parent_ids[:, 1]})
    recorded = np.flatnonzero(rng.random(animal_count - generation_size) < 0.5)
    groups = np.arange(len(recorded)) // _RECORDS_PER_GROUP
    noise = rng.normal(0, np.sqrt(0.2), groups[-1] + 1)[groups] + rng.normal(0, np.sqrt(0.5), len(recorded))
    write_table(".records.tsv", {"IID": ids[recorded], "group": groups, "y": values[recorded] + noise})
    write_table(".truth.tsv", {"IID": ids, "value": values, "genotyped": is_genotyped.astype(int)})
