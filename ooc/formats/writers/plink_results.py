"""Write results in plink2's file formats."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ooc.formats.writers.tsv import format_floats, prepend_sample_ids, write_table

_ROWS_PER_WRITE = 16_384  # bounds the formatted text, which is outside the memory budget, to a few megabytes


def _format_p_values(log10_p: pd.Series) -> pd.Series:
    """Return p-values as floats, or as text if any would underflow float64, so that none is written as 0."""
    p_values = 10**log10_p
    may_underflow = log10_p < -300
    if not may_underflow.any():
        return p_values
    text = pd.Series(pd.array(format_floats(p_values.to_numpy()), "str"), log10_p.index)
    exponent_text = log10_p[may_underflow].map(lambda exponent: f"{10 ** (exponent % 1):.5f}e{exponent // 1:.0f}")
    return text.mask(may_underflow, exponent_text).astype("str")


def _get_variant_columns(variants: pd.DataFrame) -> dict[str, pd.Series]:
    return {
        "#CHROM": variants["chrom"],
        **{name.upper(): variants[name] for name in ("pos", "id", "ref", "alt")},
    }


def _build_constant_column(text: str, length: int) -> pd.Categorical:
    return pd.Categorical.from_codes(np.zeros(length, np.int8), [text])


def _write_glm(
    result: pd.DataFrame, fit_columns: dict[str, Any], statistic_columns: dict[str, pd.Series], path: Path, append: bool
) -> None:
    """Write or `append` `result` as a .glm file, with `fit_columns` before TEST and `statistic_columns` before P."""
    error_codes = result["beta"].isna().astype(np.int8) + np.logical_not(result.get("converged", True))
    columns = {
        **_get_variant_columns(result),
        "PROVISIONAL_REF?": _build_constant_column("Y", len(result)),
        "A1": result["alt"],
        "OMITTED": result["ref"],
        "A1_FREQ": result["alt_freq"],
        **fit_columns,
        "TEST": _build_constant_column("ADD", len(result)),
        "OBS_CT": result["n"],
        **statistic_columns,
        "P": _format_p_values(result["log10_p"]),
        "ERRCODE": pd.Categorical.from_codes(error_codes, [".", "CONST_ALLELE_OR_COLLINEAR", "FIRTH_CONVERGE_FAIL"]),
    }
    table = pd.DataFrame(columns, copy=False)
    write_table(
        (table[start : start + _ROWS_PER_WRITE] for start in range(0, len(table), _ROWS_PER_WRITE)), path, append=append
    )


def write_glm_linear(result: pd.DataFrame, path: Path, *, append: bool = False) -> None:
    _write_glm(result, {}, {"BETA": result["beta"], "SE": result["se"], "T_STAT": result["t"]}, path, append)


def write_glm_logistic(result: pd.DataFrame, path: Path, *, append: bool = False) -> None:
    fit_columns = {"FIRTH?": pd.Categorical.from_codes(result["firth"].astype(np.int8), ["N", "Y"])}
    _write_glm(
        result,
        fit_columns,
        {"OR": np.exp(result["beta"]), "LOG(OR)_SE": result["se"], "Z_STAT": result["z"]},
        path,
        append,
    )


def write_eigenvec(samples: pd.DataFrame, scores: pd.DataFrame, path: Path) -> None:
    write_table(prepend_sample_ids(samples, scores, plink=True), path)
