"""Results as a Markdown table, aligned so that it also reads well in a terminal, and as JSON."""

import json
from dataclasses import asdict

from benchmarks.row import Figure
from benchmarks.runner import RowResult, get_min_seconds

HEADER = ["Row", "Cohort", "ooc s", "Peer", "Peer s", "Figure", "Value", "Bar", "Result"]


def format_aligned_table(lines: list[list[str]]) -> str:
    """Format `lines` of cells, the first of which is the header, as a Markdown table with aligned columns."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    all_lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths, strict=True)) + " |" for line in all_lines)


def _format_figure_cells(figure: Figure) -> list[str]:
    cells = [figure.name, f"{figure.value:.4g}"]
    if figure.is_met is None:
        return [*cells, "", ""]
    threshold = f"<= {figure.maximum:.4g}" if figure.minimum is None else f">= {figure.minimum:.4g}"
    return [*cells, threshold, "met" if figure.is_met else "MISSED"]


def _format_result_lines(result: RowResult) -> list[list[str]]:
    row = result.row
    ooc_seconds, peer_seconds = (
        f"{get_min_seconds(runs):.2f}" if runs else "" for runs in (result.ooc_runs, result.peer_runs)
    )
    peer_name = row.peer.name if row.peer and peer_seconds else ""
    row_cells = [row.name, str(row.cohort), ooc_seconds, peer_name, peer_seconds]
    figures = [_format_figure_cells(figure) for figure in result.figures]
    if result.skip_reason or result.error:
        figures.append(["", "", "", "skipped" if result.skip_reason else "FAILED"])
    return [row_cells + figures[0], *([""] * len(row_cells) + cells for cells in figures[1:])]


def format_results(results: list[RowResult]) -> str:
    lines = [line for result in results for line in _format_result_lines(result)]
    reasons = [f"- {result.row.name}: {reason}" for result in results if (reason := result.skip_reason or result.error)]
    return "\n".join([format_aligned_table([HEADER, *lines]), "", *reasons]).rstrip()


def format_markdown(results: list[RowResult], machine_info: dict[str, str]) -> str:
    return f"{format_results(results)}\n\n{'; '.join(f'{name}: {value}' for name, value in machine_info.items())}.\n"


def _encode_figure(figure: Figure) -> dict[str, object]:
    return {
        "name": figure.name,
        "value": figure.value,
        "at_least": figure.minimum,
        "at_most": figure.maximum,
        "met": figure.is_met,
    }


def format_json(results: list[RowResult], machine_info: dict[str, str]) -> str:
    rows = [
        {
            "name": result.row.name,
            "cohort": asdict(result.row.cohort),
            "job": asdict(result.row.job),
            "peer": result.row.peer and asdict(result.row.peer),
            "runs": [asdict(run) for run in result.ooc_runs],
            "peer_runs": [asdict(run) for run in result.peer_runs],
            "figures": [_encode_figure(figure) for figure in result.figures],
            "skipped": result.skip_reason,
            "failed": result.error,
        }
        for result in results
    ]
    return json.dumps({"machine": machine_info, "rows": rows}, indent=1, default=float) + "\n"
