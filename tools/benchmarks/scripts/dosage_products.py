"""Compare passes over dosages and over calls: dosage_products.py BED BGEN. Prints `name<tab>value` lines."""

import sys
from functools import partial

import numpy as np
from passes import ONE_THREAD, WARM_UP_PASSES, draw_matrix, measure_min_seconds, print_figure

import ooc
from ooc.engine.session import open_session

COLUMN_COUNT = 16
ROUND_COUNT = 30  # the passes alternate, so that they meet the same load on a shared host


def measure_ratios(*paths: str) -> None:
    """Time both products on the cached genotypes of `paths`: calls, then dosages of the same shape."""
    sources = [ooc.open(path, cache="cache") for path in paths]
    cohorts = [genotypes.standardised(np.full(genotypes.n_variants, 0.3)) for genotypes in sources]
    columns = draw_matrix(cohorts[0].n_samples, COLUMN_COUNT)
    weights = draw_matrix(cohorts[0].n_variants, COLUMN_COUNT)
    passes = [partial(genotypes.correlate, columns) for genotypes in cohorts]
    passes += [partial(genotypes.combine, weights) for genotypes in cohorts]
    with open_session(ONE_THREAD):
        rounds = [[measure_min_seconds(run_pass, 0, 1) for run_pass in passes] for _ in range(ROUND_COUNT)]
    transposed_seconds, product_seconds = np.median(rounds[WARM_UP_PASSES:], axis=0).reshape(2, 2)
    for name, (call_seconds, dosage_seconds) in [
        ("Z'V", transposed_seconds),
        ("ZW", product_seconds),
        ("both", transposed_seconds + product_seconds),
    ]:
        print_figure(f"{name} on dosages, s", dosage_seconds)
        print_figure(f"{name}, dosages over calls", dosage_seconds / call_seconds)


if __name__ == "__main__":
    measure_ratios(*sys.argv[1:])
