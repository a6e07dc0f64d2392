"""Write a small imputed cohort in each format, with htslib's tools and the bgen library instead of ooc."""

import subprocess

import bgen
import numpy as np

from tests.cohorts import simulate_cohort


def simulate_imputed_cohort(sample_count=120, variant_count=600, seed=0):
    """Return a `DenseCohort` on two chromosomes with dosages in steps of 1/255 of a copy, of varying quality.

    Its first 100 variants are hard calls. Some variants are rare or often missing, and sample 3 is mostly missing.
    """
    cohort = simulate_cohort(sample_count, variant_count, seed)
    rng = np.random.default_rng(seed)
    copies = cohort.copies
    copies[5::20] *= rng.random(copies[5::20].shape) < 0.03
    mean = np.nanmean(copies, axis=1, keepdims=True)
    shrinkage = np.where(np.arange(variant_count) < 100, 1, rng.uniform(0.4, 1, variant_count))[:, None]
    copies[:] = np.round((shrinkage * copies + (1 - shrinkage) * mean) * 255) / 255
    copies[7::30, : sample_count // 4] = np.nan
    copies[rng.random(variant_count) < 0.6, 3] = np.nan
    return cohort


def write_bgen(cohort, path):
    """Write `cohort` as an 8-bit BGEN with a .bgi index, and return `path`."""
    with bgen.BgenWriter(
        path, len(cohort.samples), samples=cohort.samples["IID"].tolist(), compression="zlib"
    ) as writer:
        for variant, copies in zip(cohort.variants.itertuples(), cohort.copies, strict=True):
            probabilities = np.column_stack([(1 - copies).clip(0), 1 - np.abs(copies - 1), (copies - 1).clip(0)])
            writer.add_variant(
                variant.id,
                variant.id,
                variant.chrom,
                variant.pos,
                [variant.ref, variant.alt],
                probabilities,
                bit_depth=8,
            )
    return path


def write_vcf(cohort, path, info=None):
    """Write `cohort` as VCF text with DS, and with `info` as each record's INFO. Return `path`."""
    lines = [
        "##fileformat=VCFv4.2",
        *(f"##contig=<ID={name}>" for name in cohort.variants["chrom"].unique()),
        *(f'##INFO=<ID={key},Number=.,Type=Float,Description="">' for key in ("INFO", "R2", "DR2", "ER2")),
        '##FORMAT=<ID=DS,Number=A,Type=Float,Description="">',
        "\t".join(["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT", *cohort.samples["IID"]]),
    ]
    for index, (variant, copies) in enumerate(zip(cohort.variants.itertuples(), cohort.copies, strict=True)):
        site = [variant.chrom, str(variant.pos), variant.id, variant.ref, variant.alt, ".", "."]
        cells = ["." if np.isnan(value) else f"{value:.7g}" for value in copies]
        lines.append("\t".join([*site, info[index] if info else ".", "DS", *cells]))
    path.write_text("\n".join(lines) + "\n")
    return path


def compress_and_index(program, vcf_path, kind):
    """Return the path of an indexed copy of `vcf_path`. `kind` is "tbi" or "csi" for bgzip, or "bcf"."""
    path = vcf_path.with_suffix(".bcf" if kind == "bcf" else ".vcf.gz")
    bcftools = program("bcftools")
    subprocess.run([bcftools, "view", "-Ob" if kind == "bcf" else "-Oz", "-o", path, vcf_path], check=True)
    subprocess.run([bcftools, "index", "-f", "-t" if kind == "tbi" else "-c", path], check=True)
    return path


def build_weights(cohort, variant_indices):
    """Return a table of weights on ALT at `variant_indices`, and the scores that they give with mean imputation."""
    variants = cohort.variants.iloc[variant_indices]
    weights = variants.rename(
        columns={
            "chrom": "chr_name",
            "pos": "chr_position",
            "id": "rsID",
            "alt": "effect_allele",
            "ref": "other_allele",
        }
    ).assign(effect_weight=np.random.default_rng(1).normal(size=len(variants)))
    copies = cohort.copies[variant_indices]
    imputed = np.where(np.isnan(copies), np.nanmean(copies, axis=1, keepdims=True), copies)
    return weights, weights["effect_weight"].to_numpy() @ imputed
