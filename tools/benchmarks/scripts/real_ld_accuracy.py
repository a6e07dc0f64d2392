"""Print the accuracy of ooc and MegaPRS on a GWAS with real LD. Run it in an empty directory.

The 379 Europeans of Debian's bolt-lmm-example are the LD reference. The GWAS's and the target samples are mosaics of
them, on chromosomes 20 to 22. Accuracy is r with the true genetic value.
"""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
from sumstats_methods import build_megaprs, fit_megaprs, run_command

import ooc

ARCHIVE_PATH = "/usr/share/doc/bolt-lmm/examples/examples.tar.xz"
GWAS_SIZE = 15_000
TARGET_SIZE = 3_000
MEAN_SEGMENT_BASE_PAIRS = 2_000_000
HERITABILITY = 0.4
CAUSAL_FRACTIONS = {"sparse": 0.002, "mixed": 0.02, "dense": 0.5}


def read_reference() -> tuple[pd.DataFrame, np.ndarray]:
    """Write reference.bed. Return its .bim table and the copies of A1, uint8 (variants, samples)."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(filter="data")
    filters = "--chr 20-22 --maf 0.02 --geno 0"
    run_command(*f"plink2 --bfile EUR_subset {filters} --threads 1 --silent --make-bed --out reference".split())
    variants = pd.read_csv("reference.bim", sep="\t", names=["chrom", "id", "cm", "pos", "a1", "a2"])
    packed = np.fromfile("reference.bed", np.uint8, offset=3).reshape(len(variants), -1, 1)
    codes = (packed >> np.arange(0, 8, 2, dtype=np.uint8) & 3).reshape(len(variants), -1)
    sample_count = len(Path("reference.fam").read_text().splitlines())
    return variants, np.array([2, 0, 1, 0], np.uint8)[codes[:, :sample_count]]


def draw_mosaics(variants: pd.DataFrame, copies: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the copies of GWAS_SIZE + TARGET_SIZE samples, which are mosaics of the samples of `copies`."""
    mosaics = np.empty((len(variants), GWAS_SIZE + TARGET_SIZE), np.uint8)
    source_indices = np.zeros(mosaics.shape[1], int)
    distances = variants.groupby("chrom")["pos"].diff().fillna(np.inf)
    for row, distance in enumerate(distances):
        switch_count = rng.binomial(len(source_indices), -np.expm1(-distance / MEAN_SEGMENT_BASE_PAIRS))
        switching_indices = rng.choice(len(source_indices), switch_count, replace=False)
        source_indices[switching_indices] = rng.integers(copies.shape[1], size=switch_count)
        mosaics[row] = copies[row, source_indices]
    return mosaics


def write_gwas(path: Path, variants: pd.DataFrame, copies: np.ndarray, trait: np.ndarray) -> None:
    """Write the regression of `trait` on each row of `copies`, in GWAS-SSF."""
    trait = (trait - trait.mean()).astype(np.float32)
    means = copies.mean(axis=1)
    squares = np.einsum("vs,vs->v", copies, copies, dtype=np.int32) - len(trait) * means**2
    beta = np.einsum("vs,s->v", copies, trait) / squares
    headings = {"chrom": "chromosome", "pos": "base_pair_location", "a1": "effect_allele", "a2": "other_allele"}
    table = variants[list(headings)].rename(columns=headings)
    standard_errors = np.sqrt((trait @ trait / squares - beta**2) / (len(trait) - 2))
    table = table.assign(beta=beta, standard_error=standard_errors, effect_allele_frequency=means / 2)
    table.assign(rsid=variants["id"], n=len(trait)).to_csv(path, sep="\t", index=False)


def main() -> None:
    rng = np.random.default_rng(1)
    variants, reference_copies = read_reference()
    copies = draw_mosaics(variants, reference_copies, rng)
    build_megaprs(Path("reference.bed"), Path())
    for trait_name, causal_fraction in CAUSAL_FRACTIONS.items():
        effects = rng.standard_normal(len(variants), np.float32) * (rng.random(len(variants)) < causal_fraction)
        values = np.einsum("v,vs->s", effects, copies)
        noise = rng.normal(0, values.std() * (1 / HERITABILITY - 1) ** 0.5, GWAS_SIZE)
        gwas_path = Path(f"{trait_name}.tsv")
        write_gwas(gwas_path, variants, copies[:, :GWAS_SIZE], values[:GWAS_SIZE] + noise)
        fit_megaprs(Path(), gwas_path, "--MCMC-solve", "YES")  # LDAK asks for it when the reference matches this well
        ooc.fit("reference.bed", sumstats=gwas_path, export="ooc.tsv", export_format="plink2", threads=1, cache="cache")
        for method, weights_path in (("ooc", "ooc.tsv"), ("MegaPRS", "weights.tsv")):
            table = pd.read_csv(weights_path, sep="\t", index_col=0).reindex(variants["id"])
            signs = np.where(table.iloc[:, 0].to_numpy() == variants["a1"].to_numpy(), 1, -1)
            scores = np.einsum("v,vs->s", np.nan_to_num(signs * table.iloc[:, 1]), copies[:, GWAS_SIZE:])
            print(f"accuracy {trait_name} {method} {np.corrcoef(scores, values[GWAS_SIZE:])[0, 1]:.4f}")


if __name__ == "__main__":
    main()
