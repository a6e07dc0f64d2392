"""Write one score's weights as a file that other programs read."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from ooc.formats.writers.tsv import write_table

_VARIANT_COLUMNS = ["chrom", "pos", "id", "effect", "other"]
_PGS_CATALOG_COLUMNS = {
    "id": "rsID",
    "chrom": "chr_name",
    "pos": "chr_position",
    "effect": "effect_allele",
    "other": "other_allele",
    "weight": "effect_weight",
    "frequency": "allelefrequency_effect",
}
# The values of `genome_build` that the PGS Catalog's tools accept.
_PGS_CATALOG_BUILDS = ("GRCh38", "hg38", "GRCh37", "hg19", "NCBI36", "hg18", "NCBI35", "hg17")


def _merge_duplicate_variants(variants: pd.DataFrame, weights: np.ndarray) -> pd.DataFrame:
    """Return `variants` with a `weight` column. Rows with equal coordinates, ID and alleles sum their weights."""
    table = variants.assign(pos=variants["pos"].clip(lower=0), weight=weights)
    if table.duplicated(_VARIANT_COLUMNS).any():
        table["weight"] = table.groupby(_VARIANT_COLUMNS, sort=False)["weight"].transform("sum")
        table = table.drop_duplicates(_VARIANT_COLUMNS)
    return table


def write_pgs_catalog(
    path: str | Path,
    variants: pd.DataFrame,
    weights: np.ndarray,
    *,
    name: str,
    trait: str,
    build: str | None = None,
) -> None:
    """Write a PGS Catalog scoring file, version 2.

    `variants` has the columns chrom, pos, id, effect, other and frequency. `weights` are per copy of the effect
    allele. A `build` that the Catalog does not define is written as `reported_build`, with `genome_build=NR`.
    """
    table = _merge_duplicate_variants(variants, weights)
    # Letter case and a patch release, as in GRCh38.p14, do not change the coordinates.
    assembly = re.sub(r"\.p\d+$", "", (build or "").casefold())
    catalog_build = next((known for known in _PGS_CATALOG_BUILDS if known.casefold() == assembly), None)
    fields = {
        "format_version": "2.0",
        "pgs_id": re.sub(r"[^\w.+-]", "_", name),  # the Catalog's tools use it in file names
        "pgs_name": name,
        "trait_reported": trait,
        "genome_build": catalog_build or "NR",
        "variants_number": str(len(table)),
        "weight_type": "beta",
    }
    if build and not catalog_build:
        fields["reported_build"] = build
    # A header line holds exactly one "=".
    header_lines = [f"#{key}={' '.join(value.replace('=', ' ').split())}" for key, value in fields.items()]
    write_table(
        table[list(_PGS_CATALOG_COLUMNS)].rename(columns=_PGS_CATALOG_COLUMNS),
        path,
        preamble=["###PGS CATALOG SCORING FILE", *header_lines],
        missing="",
    )


def write_plink2_score(path: str | Path, variants: pd.DataFrame, weights: np.ndarray) -> None:
    """Write one table for both `plink2 --score PATH header` and `--read-freq PATH`.

    `variants` and `weights` are as for `write_pgs_catalog`. plink2 matches on ID, so a variant without one is named
    `chrom:pos:other:effect`, as by `--set-missing-var-ids '@:#:$r:$a'`.
    """
    table = _merge_duplicate_variants(variants, weights)
    lacks_id = table["id"].isin(["", "."])
    unnamed = table[lacks_id]
    coordinate_ids = unnamed["chrom"].str.cat(
        [unnamed["pos"].astype("str"), unnamed["other"], unnamed["effect"]], sep=":"
    )
    columns = {
        "#ID": table["id"].mask(lacks_id, coordinate_ids),
        "A1": table["effect"],
        "BETA": table["weight"],
        "REF": table["other"],
        "ALT": table["effect"],
        "ALT_FREQS": table["frequency"],
    }
    write_table(pd.DataFrame(columns), path)
