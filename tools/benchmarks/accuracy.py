"""Accuracy checks on the output files of benchmark jobs. They share no code with ooc."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.cohorts import MISSING, iterate_calls, read_table
from benchmarks.row import Check, Figure, JobOutputs

MIN_MAF = 0.01


def read_printed_figures(directory: Path) -> dict[str, float]:
    lines = re.findall(r"^(.+)\t(\S+)$", (directory / "stdout").read_text(), re.MULTILINE)
    return {name: float(value) for name, value in lines}


def _read_r_by_model(directory: Path) -> pd.Series:
    return read_table(directory / "out/metrics.tsv").set_index("model")["r"]


def check_printed_figures(minimum: dict[str, float] | None = None, maximum: dict[str, float] | None = None) -> Check:
    """Build a check of a script's `name<tab>value` lines. Every name in `minimum` or `maximum` must be printed."""
    minimum = minimum or {}
    maximum = maximum or {}

    def check_outputs(outputs: JobOutputs) -> list[Figure]:
        values = read_printed_figures(outputs.ooc_directory)
        return [Figure(name, values[name], minimum.get(name), maximum.get(name)) for name in values | minimum | maximum]

    return check_outputs


def check_r_against_peer(*models: str, margin: float) -> Check:
    """Build a check that the r of each of `models` is at least the r that the peer printed, minus `margin`."""

    def check_outputs(outputs: JobOutputs) -> list[Figure]:
        r = _read_r_by_model(outputs.ooc_directory)
        peer_r = read_printed_figures(outputs.peer_directory) if outputs.peer_directory else None
        return [Figure(f"r, {model}", r[model], peer_r[model] - margin if peer_r else None) for model in models]

    return check_outputs


def check_mixture_and_stack(min_r: float) -> Check:
    """Build a check that both models reach `min_r`, and that the stack is within 0.01 of its best member."""

    def check_outputs(outputs: JobOutputs) -> list[Figure]:
        r = _read_r_by_model(outputs.ooc_directory)
        return [
            Figure("r, mixture", r["mixture"], min_r),
            Figure("r, stack", r["stack"], min_r),
            Figure("stack less its best member", r["stack"] - r.drop("stack").max(), -0.01),
        ]

    return check_outputs


def compare_captured_variance(outputs: JobOutputs) -> list[Figure]:
    """Compute |ZQ|^2 for an orthonormal basis Q of ooc's PCs, as a fraction of the same for the peer's PCs."""
    if not outputs.peer_directory:
        return []
    bases = [
        np.linalg.qr(read_table(directory / "out.eigenvec").filter(regex=r"^PC\d").to_numpy()).Q
        for directory in (outputs.ooc_directory, outputs.peer_directory)
    ]
    captured_variances = np.zeros(2)
    for block in iterate_calls(outputs.cohort_prefix):
        is_called = block != MISSING
        frequency = block.mean(1, where=is_called, keepdims=True) / 2
        is_common = np.minimum(frequency, 1 - frequency)[:, 0] >= MIN_MAF
        z = ((block - 2 * frequency) * is_called)[is_common] / np.sqrt(2 * frequency * (1 - frequency))[is_common]
        captured_variances += [np.square(z @ basis).sum() for basis in bases]
    return [Figure("share of the peer's variance", captured_variances[0] / captured_variances[1], 0.999)]


def compare_associations(outputs: JobOutputs) -> list[Figure]:
    """Correlate the log p-values. They differ slightly: ooc imputes missing calls where plink2 drops the sample."""
    if not outputs.peer_directory:
        return []
    actual, expected = (
        np.log10(read_table(file).set_index("ID")["P"].clip(lower=1e-300))
        for directory in (outputs.ooc_directory, outputs.peer_directory)
        for file in directory.glob("out.*.glm.*")
    )
    return [Figure("correlation of log p", actual.corr(expected), 0.99)]


def compare_grm(outputs: JobOutputs) -> list[Figure]:
    if not outputs.peer_directory:
        return []
    actual, expected = (
        np.fromfile(directory / "out.grm.bin", np.float32)
        for directory in (outputs.ooc_directory, outputs.peer_directory)
    )
    return [Figure("largest difference", np.abs(actual - expected).max(), maximum=1e-5)]


def compare_related_pairs(outputs: JobOutputs) -> list[Figure]:
    def read_pairs(directory: Path) -> set[frozenset[str]]:
        return set(map(frozenset, read_table(directory / "out.kin0")[["IID1", "IID2"]].to_numpy()))

    actual = read_pairs(outputs.ooc_directory)
    figures = [Figure("pairs", len(actual))]
    if outputs.peer_directory:
        figures.append(Figure("pairs missed", len(read_pairs(outputs.peer_directory) - actual), maximum=0))
    return figures


def compare_h2(outputs: JobOutputs) -> list[Figure]:
    """Compare h2 with BOLT-LMM's. Both have Monte Carlo error, so they may differ by up to one standard error."""
    actual = read_table(outputs.ooc_directory / "out.reml.tsv").iloc[0]
    figures = [Figure("h2", actual["h2"]), Figure("SE", actual["se"])]
    if outputs.peer_directory:
        h2, se = re.findall(r"h2g \(1,1\): (\S+) \((\S+)\)", (outputs.peer_directory / "stdout").read_text())[-1]
        figures.append(Figure("distance from the peer's h2", abs(actual["h2"] - float(h2)), maximum=float(se)))
    return figures


def compare_scores(outputs: JobOutputs) -> list[Figure]:
    """Compare the score sums. plink2 prints six digits, which limits the agreement."""
    if not outputs.peer_directory:
        return []
    actual, expected = (
        read_table(directory / "out.sscore").filter(regex=r"^SCORE\d+_SUM$").to_numpy()
        for directory in (outputs.ooc_directory, outputs.peer_directory)
    )
    return [
        Figure("largest relative difference", np.abs(actual - expected).max() / np.abs(expected).max(), maximum=1e-4)
    ]
