"""An LD reference of any size with coalescent LD, and GWAS of ten traits on its variants.

A few coalescent segments of 5 Mb are tiled along 22 chromosomes, with the samples shuffled in each tile. Each tile has
its own effects b, and its z-scores are drawn from N(sqrt(n) R b, R), where R is the LD of 4,000 other samples.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

TRAIT_COUNT = 10
SEGMENT_COUNT = 4
SEGMENT_SIZE = 1500  # variants
SEGMENT_BASE_PAIRS = 5_000_000
_POPULATION_SIZE = 4000
_CHROMOSOME_COUNT = 22
_HERITABILITY = 0.4
_CAUSAL_FRACTION = 0.02
_GWAS_SAMPLES_PER_VARIANT = 0.5
_COPIES_BY_CODE = np.array([2, 0, 1, 0], np.uint8)
_CODES_BY_COPIES = np.array([3, 2, 0], np.uint8)


def _read_copies(prefix: str, sample_count: int) -> np.ndarray:
    """Return uint8 (segments, variants, samples) copies of A1 from the .bed fileset `prefix`."""
    packed = np.fromfile(f"{prefix}.bed", np.uint8, offset=3).reshape(SEGMENT_COUNT, SEGMENT_SIZE, -1, 1)
    codes = packed >> np.arange(0, 8, 2, dtype=np.uint8) & 3
    return _COPIES_BY_CODE[codes.reshape(SEGMENT_COUNT, SEGMENT_SIZE, -1)[..., :sample_count]]


def _pack_copies(copies: np.ndarray) -> bytes:
    codes = np.pad(_CODES_BY_COPIES[copies], ((0, 0), (0, -copies.shape[1] % 4)))
    return (codes[:, 0::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6).tobytes()


def _write_reference(prefix: Path, variants: pd.DataFrame, copies: np.ndarray) -> None:
    rng = np.random.default_rng(1)
    sample_count = copies.shape[2]
    with Path(f"{prefix}.bed").open("wb") as file:
        file.write(b"\x6c\x1b\x01")
        for tile_index, start in enumerate(range(0, len(variants), SEGMENT_SIZE)):
            tile = copies[tile_index % SEGMENT_COUNT, : len(variants) - start]
            file.write(_pack_copies(tile.take(rng.permutation(sample_count), axis=1)))
    variants.to_csv(f"{prefix}.bim", sep="\t", header=False, index=False)
    Path(f"{prefix}.fam").write_text("".join(f"r{index} r{index} 0 0 0 -9\n" for index in range(sample_count)))


def _tile_variants(segment_variants: pd.DataFrame, variant_count: int) -> pd.DataFrame:
    """Return the .bim table of `variant_count` tiled variants, with a genetic map of 1 cM per Mb."""
    tile_indices = np.arange(variant_count) // SEGMENT_SIZE
    tiles_per_chromosome = tile_indices[-1] // _CHROMOSOME_COUNT + 1
    variants = segment_variants.iloc[np.arange(variant_count) % len(segment_variants)].reset_index(drop=True)
    positions = variants["pos"] + tile_indices % tiles_per_chromosome * SEGMENT_BASE_PAIRS
    ids = "rs" + (variants.index + 1).astype(str)
    return variants.assign(chrom=tile_indices // tiles_per_chromosome + 1, id=ids, cm=positions / 1e6, pos=positions)


def write_tiled_gwas(prefix: Path, sample_count: int, variant_count: int, generator_path: Path) -> None:
    """Write PREFIX.bed, .bim, .fam, PREFIX.t1.tsv to .t10.tsv in GWAS-SSF, and the truth of t1 in PREFIX.truth.npz.

    `generator_path` is make_coalescent_cohort.py, which runs in the interpreter of the peers.
    """
    segments = str(prefix.parent / "segments")
    sizes = {"chromosomes": SEGMENT_COUNT, "eur": _POPULATION_SIZE, "other": 1, "reference": sample_count, "gwas": 100}
    flags = [f"--{name}={size}" for name, size in sizes.items()]
    subprocess.run([sys.executable, generator_path, segments, *flags], check=True)
    segment_variants = pd.read_csv(f"{segments}.bim", sep="\t", names=["chrom", "id", "cm", "pos", "a1", "a2"])
    variants = _tile_variants(segment_variants, variant_count)
    _write_reference(prefix, variants, _read_copies(f"{segments}.reference", sample_count))

    population = _read_copies(segments, _POPULATION_SIZE + 2)[..., 2:].astype(np.float32)
    frequency = population.mean(axis=2).clip(0.002, 1.998) / 2
    deviations = np.sqrt(2 * frequency * (1 - frequency))
    rows = (population - population.mean(axis=2, keepdims=True)) / (deviations[..., None] * _POPULATION_SIZE**0.5)
    gwas_size = round(_GWAS_SAMPLES_PER_VARIANT * variant_count)
    repeat_count = -(-variant_count // (SEGMENT_COUNT * SEGMENT_SIZE))
    shape = (SEGMENT_COUNT, SEGMENT_SIZE, repeat_count)
    rng = np.random.default_rng(2)

    def flatten(values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, shape).transpose(2, 0, 1).reshape(-1)[:variant_count]

    standard_errors = flatten(1 / (deviations[..., None] * gwas_size**0.5))
    for trait_index in range(TRAIT_COUNT):
        effects = rng.standard_normal(shape, np.float32) * (rng.random(shape) < _CAUSAL_FRACTION)
        effects *= deviations[..., None] ** 0.6
        effects *= (_HERITABILITY / np.sum(flatten(effects) ** 2)) ** 0.5
        noise = rng.standard_normal((SEGMENT_COUNT, _POPULATION_SIZE, repeat_count), np.float32)
        z = flatten(rows @ (gwas_size**0.5 * rows.mT @ effects + noise))
        table = {
            "chromosome": variants["chrom"],
            "base_pair_location": variants["pos"],
            "effect_allele": variants["a1"],
            "other_allele": variants["a2"],
            "beta": (z * standard_errors).astype(np.float32),
            "standard_error": standard_errors.astype(np.float32),
            "effect_allele_frequency": flatten(frequency[..., None]),
            "rsid": variants["id"],
            "n": np.full(variant_count, gwas_size),
        }
        write_options = csv.WriteOptions(delimiter="\t", quoting_style="none", quoting_header="none")
        csv.write_csv(pa.table(table), f"{prefix}.t{trait_index + 1}.tsv", write_options)
        if trait_index == 0:
            np.savez(
                f"{prefix}.truth.npz", correlations=rows @ rows.mT, deviations=deviations, effects=flatten(effects)
            )


def compute_accuracy(prefix: Path, weights: pd.DataFrame) -> float:
    """Return r with the genetic value of t1, in the GWAS's population. `weights` has the columns ID, allele, weight."""
    variants = pd.read_csv(f"{prefix}.bim", sep="\t", usecols=[1, 4], names=["id", "a1"], index_col="id")
    aligned = weights.set_axis(["id", "allele", "weight"], axis=1).set_index("id").reindex(variants.index)
    per_copy = np.nan_to_num(aligned["weight"] * np.where(aligned["allele"] == variants["a1"], 1, -1))
    with np.load(f"{prefix}.truth.npz") as truth:
        padding = (0, -len(variants) % (SEGMENT_COUNT * SEGMENT_SIZE))
        estimates, effects = (
            np.pad(values, padding).reshape(-1, SEGMENT_COUNT, SEGMENT_SIZE).transpose(1, 2, 0)
            for values in (per_copy, truth["effects"])
        )
        estimates = estimates * truth["deviations"][..., None]
        correlations = truth["correlations"]
    products = correlations @ estimates
    return float(
        np.sum(products * effects) / (np.sum(products * estimates) * np.sum(correlations @ effects * effects)) ** 0.5
    )


def build_ld(method: str, reference_path: Path, ld_directory: Path) -> None:
    """Build the LD of `method`, a name in scripts/sumstats_methods.py, from the .bed file `reference_path`."""
    script_path = Path(__file__).with_name("scripts") / "sumstats_methods.py"
    # VIPRS is installed in an environment of its own.
    python = Path(shutil.which("viprs_fit")).resolve().with_name("python") if method == "viprs" else sys.executable
    subprocess.run([python, script_path, method, ld_directory, "--reference", reference_path], check=True)
