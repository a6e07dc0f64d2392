"""Time the GPU's products at 16 columns, with their transfers: gpu_products.py STORE. Prints `name<tab>value` lines."""

import sys
from functools import partial

import numpy as np
from passes import draw_matrix, measure_min_seconds, print_figure

import ooc
from ooc.engine.memory.allocator import tune_allocator
from ooc.engine.session import open_session
from ooc.options.resources import ResourceOptions

COLUMN_COUNT = 16


def main() -> None:
    tune_allocator()  # as the command line does
    genotypes = ooc.open(sys.argv[1])
    genotypes = genotypes.standardised(np.full(genotypes.n_variants, 0.3))
    products = {
        "Z'V": partial(genotypes.correlate, draw_matrix(genotypes.n_samples, COLUMN_COUNT)),
        "ZW": partial(genotypes.combine, draw_matrix(genotypes.n_variants, COLUMN_COUNT)),
    }
    expected = {name: compute_product() for name, compute_product in products.items()}
    with open_session(ResourceOptions(device="gpu")):
        for name, compute_product in products.items():
            error = np.linalg.norm(compute_product() - expected[name]) / np.linalg.norm(expected[name])
            seconds = measure_min_seconds(compute_product, warm_up_count=1, run_count=5)
            print_figure(f"{name}, 10^12 calls/s", genotypes.n_samples * genotypes.n_variants / seconds / 1e12)
            print_figure(f"{name}, relative difference from the CPU", error)


if __name__ == "__main__":
    main()
