"""The representation of annotations while they are read, and the description of variants in error messages."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

MAX_CATEGORY_COUNT = 50  # a text column with more distinct values holds identifiers, such as gene names

# By annotation name: float32 (variants,), NaN where the file gives no value.
type AnnotationColumns = dict[str, np.ndarray]


def get_file_stem(path: str) -> str:
    """Return the name of the file `path` without its compression suffix and its format suffix."""
    return Path(re.sub(r"\.(gz|bgz|zst|bz2|xz)$", "", path)).stem


def format_example_variant(variants: pd.DataFrame) -> str:
    """Return the ID and the locus of the first of `variants`, omitting those that it lacks."""
    first = variants.iloc[0]
    locus = f"{first['chrom']}:{first['pos']:.0f}" if first.get("pos", 0) > 0 else ""
    return " at ".join(filter(None, [first.get("id", ""), locus]))
