"""The test statistics and sample sizes in a table of weights or GWAS results."""

import re

import numpy as np
import pyarrow.compute as pc

from ooc.formats.text.cells import parse_numbers
from ooc.formats.text.table_reader import Table


def read_statistics(table: Table, roles: dict[str, int], beta: np.ndarray) -> dict[str, np.ndarray]:
    """Return log10_p, se, z and n for each row, NaN where the file gives none."""

    def read_column(role: str) -> np.ndarray:
        return table.parse_column(roles[role]).values if role in roles else np.full(len(beta), np.nan)

    se = read_column("se")
    sample_size = read_column("n") if "n" in roles else read_column("n_cases") + read_column("n_controls")
    return {"log10_p": _read_log10_p(table, roles, beta, se), "se": se, "z": read_column("z"), "n": sample_size}


def read_effective_sample_size(table: Table, roles: dict[str, int], row_count: int) -> np.ndarray:
    """Return 4 / (1 / cases + 1 / controls) for each row of a case-control GWAS, NaN where the file gives none."""
    if "effective_n" in roles:
        return table.parse_column(roles["effective_n"]).values
    if "half_effective_n" in roles:
        return 2 * table.parse_column(roles["half_effective_n"]).values
    counts = {role: table.parse_column(roles[role]).values for role in ("n", "n_cases", "n_controls") if role in roles}
    # The daner layout has the counts in its headings, as in FRQ_A_1000 and FRQ_U_2000.
    heading_counts = dict(re.findall(r"\bFRQ_([AU])_([0-9]{1,15})\b", " ".join(table.columns)))
    if "n_cases" in counts and len(counts) > 1:
        case_counts = counts["n_cases"]
        control_counts = counts["n_controls"] if "n_controls" in counts else counts["n"] - case_counts
    elif len(heading_counts) == 2:
        case_counts, control_counts = (np.full(row_count, float(heading_counts[group])) for group in "AU")
    else:
        return np.full(row_count, np.nan)
    is_valid = (case_counts > 0) & (control_counts > 0)
    return 4 * case_counts * control_counts / np.where(is_valid, case_counts + control_counts, np.nan)


def _read_log10_p(table: Table, roles: dict[str, int], beta: np.ndarray, se: np.ndarray) -> np.ndarray:
    """Return log10 p from the text, however small, or from beta / SE where the text is 0 or no number."""
    log_p = np.full(len(beta), np.nan)
    if "minus_log10_p" in roles:
        log_p = -np.abs(table.parse_column(roles["minus_log10_p"]).values)
    elif "p" in roles:
        p = table.parse_column(roles["p"]).values
        np.log10(p, out=log_p, where=p >= 1e-300)
        if (is_underflow := p < 1e-300).any():
            groups = pc.extract_regex(
                table.read_text(roles["p"]).filter(is_underflow), "(?P<digits>.*)[eE](?P<power>.*)"
            )
            mantissa, exponent = (parse_numbers(group.fill_null("")).values for group in groups.flatten())
            log_p[is_underflow] = np.log10(np.where(mantissa > 0, mantissa, np.nan)) + exponent
    if "se" in roles and (needs_wald_test := np.isnan(log_p) & ~np.isnan(beta)).any():
        from scipy.special import log_ndtr

        z = np.abs(beta[needs_wald_test]) / np.where(se > 0, se, np.nan)[needs_wald_test]
        log_p[needs_wald_test] = (np.log(2) + log_ndtr(-z)) / np.log(10)
    return log_p
