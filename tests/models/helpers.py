"""Genotypes and weight tables in other cohorts' conventions, derived from a dense cohort."""

from dataclasses import replace

import numpy as np
import pandas as pd

PGS_NAMES = {"id": "rsID", "chrom": "chr_name", "pos": "chr_position", "alt": "effect_allele", "ref": "other_allele"}


def read_output_table(path):
    return pd.read_csv(path, sep="\t", comment=None, dtype={"IID": str})


def select_subset(dense, samples=slice(None), variants=slice(None)):
    def select_rows(frame, indices):
        return frame.iloc[indices].reset_index(drop=True)

    return replace(
        dense,
        copies=dense.copies[variants][:, samples],
        samples=select_rows(dense.samples, samples),
        variants=select_rows(dense.variants, variants),
        table=select_rows(dense.table, samples),
    )


def recode_variants(dense, seed=0):
    """Return the same genotypes shuffled, with `chr` names, no IDs, and alleles swapped or on the other strand."""
    rng = np.random.default_rng(seed)
    shuffled = select_subset(dense, variants=rng.permutation(len(dense.variants)))
    sites = shuffled.variants
    is_swapped, is_flipped = rng.random((2, len(dense.variants))) < 0.4
    sites.loc[is_swapped, ["ref", "alt"]] = sites.loc[is_swapped, ["alt", "ref"]].to_numpy()
    sites.loc[is_flipped, ["ref", "alt"]] = sites.loc[is_flipped, ["ref", "alt"]].map(
        dict(zip("ACGT", "TGCA", strict=True)).get
    )
    sites = sites.assign(chrom="chr" + sites["chrom"], id=".")
    return replace(shuffled, copies=np.where(is_swapped[:, None], 2 - shuffled.copies, shuffled.copies), variants=sites)


def isolate_sample(dense, sample, unseen):
    """Return one `sample` as a chip's export gives it: an allele that it does not carry is written as `unseen`."""
    subset = select_subset(dense, [sample])
    copies = subset.copies[:, 0]
    sites = subset.variants
    sites = sites.assign(ref=sites["ref"].where(copies < 2, unseen), alt=sites["alt"].where(copies > 0, unseen))
    return replace(subset, variants=sites)


def build_weights_table(dense, weights, **columns):
    return dense.variants.rename(columns=PGS_NAMES).assign(effect_weight=weights, **columns)


def impute_missing(copies, mean=None):
    mean = np.nanmean(copies, axis=1) if mean is None else mean
    return np.where(np.isnan(copies), mean[:, None], copies)
