"""Time ooc against peer programs, and compare each figure with its threshold (the Bar column).

Each job is a whole process, run from an empty conversion cache on inputs in the page cache, after a
warm-up on a small cohort. Short jobs are repeated and the fastest run counts. Peak memory is resident
memory summed over all processes. The exit status is 1 if a row fails or misses a threshold.

Peers are plink2, ldak, bolt, viprs_fit and Rscript (with BGLR and bigsnpr) on PATH, bio2zarr in this Python, and adelie
in the one that OOC_PEER_PYTHON names.
Cohorts come from tools/make_cohort.py in the shared directory: ../shared, or OOC_SHARED. Their other
formats are generated with plink2 and tabix.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import platformdirs

from benchmarks import machine, report
from benchmarks.cohorts import SHARED_DIRECTORY
from benchmarks.measure import restrict_to_avx2
from benchmarks.row import BenchmarkRow
from benchmarks.rows import DEFAULT_GROUPS, GROUPS
from benchmarks.runner import SMALL, BenchmarkRunner, RowResult


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_argument = parser.add_argument
    add_argument(
        "names", nargs="*", default=DEFAULT_GROUPS, help=f"rows, groups or `all` (default: {' '.join(DEFAULT_GROUPS)})"
    )
    add_argument("--list", action="store_true", help="show the rows and roughly how long each takes")
    add_argument("--no-peers", action="store_true", help="run only ooc")
    add_argument("--no-warm-up", action="store_true", help="skip the warm-up, when the kernels are compiled")
    add_argument("--avx2", action="store_true", help="restrict numba, NumPy and BLAS to AVX2, in ooc and its peers")
    add_argument("--small", action="store_true", help=f"try the jobs on {SMALL}, where the thresholds do not apply")
    add_argument(
        "--repeat-seconds",
        type=float,
        default=30,
        help="repeat a job while it fits in this time (default: 30)",
    )
    data = os.environ.get("OOC_BENCH_DATA", platformdirs.user_cache_dir("ooc-bench"))
    add_argument("--data", type=Path, default=data, help=f"where cohorts are kept (OOC_BENCH_DATA; now {data})")
    add_argument("--markdown", type=Path, metavar="FILE", help="also write the table here")
    add_argument("--json", type=Path, metavar="FILE", help="write every run and figure here")
    return parser


def _select_rows(names: list[str], parser: argparse.ArgumentParser) -> list[BenchmarkRow]:
    all_rows = [row for rows in GROUPS.values() for row in rows]
    rows_by_name = {"all": all_rows} | GROUPS | {row.name: [row] for row in all_rows}
    if unknown_names := [name for name in names if name not in rows_by_name]:
        parser.error(f"no row or group is called {', '.join(unknown_names)}; --list shows them")
    return list(dict.fromkeys(row for name in names for row in rows_by_name[name]))


def _format_row_list() -> str:
    lines = [
        [group, row.name, str(row.cohort), row.peer.name if row.peer else "", f"{row.estimated_minutes:g}"]
        for group, rows in GROUPS.items()
        for row in rows
    ]
    return report.format_aligned_table([["Group", "Row", "Cohort", "Peer", "Minutes"], *lines])


def main() -> int:
    parser = _build_parser()
    options = parser.parse_args()
    if options.list:
        print(_format_row_list())
        return 0
    rows = _select_rows(options.names, parser)
    if not SHARED_DIRECTORY.is_dir():
        parser.error(f"the shared directory is not at {SHARED_DIRECTORY}; set OOC_SHARED")
    if options.avx2:
        if not machine.has_avx2():
            parser.error("--avx2 requires a processor with AVX2")
        restrict_to_avx2()
    data_directory = options.data.resolve()
    machine_info = machine.describe_machine()
    results: list[RowResult] = []
    data_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=data_directory, prefix="work-") as work_directory:
        runner = BenchmarkRunner(
            data_directory,
            Path(work_directory),
            include_peers=not options.no_peers,
            warm_up=not (options.no_warm_up or options.small),
            repeat_seconds=0 if options.small else options.repeat_seconds,
        )
        for row in rows:
            print(f"Running {row.name}", file=sys.stderr)
            results.append(runner.run_row(replace(row, cohort=SMALL) if options.small else row))
            if len(rows) > 1:
                print(report.format_results(results[-1:]), file=sys.stderr)
            # Written after every row, so that an interrupted run keeps what it measured.
            for path, format_report in [(options.markdown, report.format_markdown), (options.json, report.format_json)]:
                if path:
                    path.write_text(format_report(results, machine_info))
    print(report.format_markdown(results, machine_info), end="")
    has_missed_threshold = any(figure.is_met is False for result in results for figure in result.figures)
    return int(any(result.error for result in results) or (has_missed_threshold and not options.small))
