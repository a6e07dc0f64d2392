"""The imputation quality in the INFO column of VCF and .pvar, which becomes the variant table's column `info`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

QUALITY_KEYS = ("INFO", "R2", "DR2")  # of IMPUTE and GLIMPSE; Minimac; and Beagle
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def extract_quality_text(info: pa.Array) -> pa.Array | None:
    """Return the value of the first of `QUALITY_KEYS` in each INFO string, or null. Return None if none has one."""
    matches = pc.extract_regex(info, rf"(?:^|;)(?:{'|'.join(QUALITY_KEYS)})=(?P<value>[^;]*)")
    return None if matches.null_count == len(matches) else pc.struct_field(matches, "value").cast(pa.large_string())


def parse_quality(text: pa.ChunkedArray, alt_counts: np.ndarray) -> np.ndarray:
    """Return a float32 for each ALT of sites with `alt_counts`, from their `text`. It is NaN if not a number.

    A site has a value for each ALT, or else its first value serves for all.
    """
    lists = pc.split_pattern(text.fill_null(""), ",").combine_chunks()
    cells = lists.flatten()
    values = pc.if_else(pc.match_substring_regex(cells, _NUMBER), cells, "nan").cast(pa.float32()).to_numpy()
    value_counts = pc.list_value_length(lists).to_numpy()
    site_indices = np.repeat(np.arange(len(alt_counts)), alt_counts)
    alt_indices = np.arange(len(site_indices)) - (alt_counts.cumsum() - alt_counts)[site_indices]
    has_value_per_alt = (value_counts == alt_counts)[site_indices]
    return values[(value_counts.cumsum() - value_counts)[site_indices] + alt_indices * has_value_per_alt]
