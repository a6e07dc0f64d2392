"""Time single passes over a store: passes.py MEASUREMENT STORE. Prints `name<tab>value` lines."""

import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import psutil

import ooc
from ooc.backends.block_cache import BLOCK_CACHE
from ooc.engine.session import open_session
from ooc.genotypes.view import Genotypes
from ooc.options.resources import ClusterOptions, ResourceOptions

MEMORY_BYTES = 8 * 10**9  # enough to cache 2 GB of genotypes
ONE_THREAD = ResourceOptions(threads=1, memory=MEMORY_BYTES)
WARM_UP_PASSES = 3  # blocks are cached from the third pass
IDLE_SECONDS = 10


def print_figure(name: str, value: float) -> None:
    print(f"{name}\t{value:.6g}")


def measure_min_seconds(
    run_pass: Callable[[], object], warm_up_count: int = WARM_UP_PASSES, run_count: int = 3
) -> float:
    seconds = []
    for _ in range(warm_up_count + run_count):
        start = time.perf_counter()
        run_pass()
        seconds.append(time.perf_counter() - start)
    return min(seconds[warm_up_count:])


def draw_matrix(row_count: int, column_count: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((row_count, column_count), np.float32)


def build_gram_pass(genotypes: Genotypes, column_count: int) -> Callable[[], object]:
    return partial(genotypes.compute_gram_product, draw_matrix(genotypes.n_samples, column_count))


def time_uncached_pass(genotypes: Genotypes, column_count: int) -> float:
    run_pass = build_gram_pass(genotypes, column_count)
    return measure_min_seconds(lambda: (BLOCK_CACHE.clear(), run_pass()), warm_up_count=0)


def measure_products(genotypes: Genotypes) -> None:
    with open_session(ONE_THREAD):
        starts = [(stripe, start) for stripe in genotypes.stripes for start in range(0, stripe.n_variants, 64)]
        blocks = [
            stripe.take_variants(np.arange(start, min(start + 64, stripe.n_variants))) for stripe, start in starts
        ]
        del starts
        for column_count in (1, 8, 32, 128):
            columns = draw_matrix(genotypes.n_samples, column_count)
            weights = draw_matrix(genotypes.n_variants, column_count)
            print_figure(f"X'V at {column_count}, s", measure_min_seconds(partial(genotypes.correlate, columns)))
            print_figure(
                f"XW at {column_count}, s", measure_min_seconds(partial(genotypes.combine, weights), warm_up_count=0)
            )
            for name, seconds in time_block_products(blocks, columns, weights).items():
                print_figure(f"{name} at {column_count} by 64 variants, s", seconds)


def time_block_products(blocks: list, columns: np.ndarray, weights: np.ndarray) -> dict[str, float]:
    out = np.zeros(columns.shape)
    return {
        "X'V": measure_min_seconds(lambda: [block.correlate(columns) for block in blocks], 0, 2),
        "XW": measure_min_seconds(lambda: [block.combine(weights[: block.n_variants], out) for block in blocks], 0, 2),
    }


def measure_tenfold_scaling(genotypes: Genotypes) -> None:
    with open_session(ONE_THREAD):
        full_seconds = time_uncached_pass(genotypes, 16)
        print_figure("pass, s", full_seconds)
        for axis, length in [("samples", genotypes.n_samples), ("variants", genotypes.n_variants)]:
            tenth = ooc.convert(genotypes.select(**{axis: slice(length // 10)}), out=axis).genotypes
            print_figure(f"cost of 10x {axis}", full_seconds / time_uncached_pass(tenth, 16))


def measure_streaming(genotypes: Genotypes) -> None:
    with open_session(ONE_THREAD):
        uncached_seconds = time_uncached_pass(genotypes, 32)
        print_figure("streamed, s", uncached_seconds)
        measure_min_seconds(build_gram_pass(genotypes, 1), run_count=1)
        cached_seconds = measure_min_seconds(build_gram_pass(genotypes, 32), warm_up_count=0)
        print_figure("resident, s", cached_seconds)
        print_figure("streamed over resident", uncached_seconds / cached_seconds)


def measure_workers(genotypes: Genotypes) -> None:
    configurations = {
        "one worker": ResourceOptions(cluster=ClusterOptions(workers=1, memory=MEMORY_BYTES)),
        "two workers": ResourceOptions(cluster=ClusterOptions(workers=2, memory=MEMORY_BYTES)),
        "two threads": ResourceOptions(threads=2, memory=MEMORY_BYTES),
    }
    seconds = {}
    for name, resources in configurations.items():
        with open_session(resources):
            seconds[name] = measure_min_seconds(build_gram_pass(genotypes, 32))
        print_figure(f"{name}, s", seconds[name])
    print_figure("speed-up of two workers", seconds["one worker"] / seconds["two workers"])
    print_figure("two workers over two threads", seconds["two workers"] / seconds["two threads"])


def get_io_bytes(processes: list[psutil.Process]) -> np.ndarray:
    """Return the bytes (sent, received) by each of `processes`. Linux counts TLS traffic as writes and reads."""
    return np.array(
        [(counts.write_chars, counts.read_chars) for counts in (process.io_counters() for process in processes)]
    )


def measure_traffic(genotypes: Genotypes, pass_count: int = 3) -> None:
    """Measure network traffic per pass. Driver-to-scheduler messages count as both sent and received by the driver."""
    run_pass = build_gram_pass(genotypes, 16)
    for worker_count in sorted({min(worker_count, max(2, len(genotypes.stripes))) for worker_count in (2, 8, 32)}):
        with open_session(
            ResourceOptions(cluster=ClusterOptions(workers=worker_count, memory=10**9), worker_wait=600)
        ) as engine:
            run_pass()
            engine.client.wait_for_workers(worker_count)
            run_pass()
            start = time.process_time()
            time.sleep(IDLE_SECONDS)
            idle_cpu_fraction = (time.process_time() - start) / IDLE_SECONDS  # Dask's heartbeats and monitors
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            initial_bytes = get_io_bytes(processes)
            start = time.process_time()
            wall_start = time.perf_counter()
            for _ in range(pass_count):
                run_pass()
            cpu_seconds = time.process_time() - start
            seconds = time.perf_counter() - wall_start
            sent, received = (get_io_bytes(processes) - initial_bytes).T / pass_count / 1e6
        print_figure(f"{worker_count} workers: driver CPU s, each idle second", idle_cpu_fraction)
        print_figure(f"{worker_count} workers: pass, s", seconds / pass_count)
        print_figure(f"{worker_count} workers: driver CPU s", cpu_seconds / pass_count)
        print_figure(f"{worker_count} workers: MB from the driver", sent[0])
        print_figure(f"{worker_count} workers: MB to the driver", received[0])
        print_figure(f"{worker_count} workers: MB from the busiest", sent[1:].max())
        print_figure(f"{worker_count} workers: MB in all", sent.sum())


if __name__ == "__main__":
    measurements = {
        "products": measure_products,
        "tenfold": measure_tenfold_scaling,
        "streaming": measure_streaming,
        "workers": measure_workers,
        "traffic": measure_traffic,
    }
    source_genotypes = ooc.open(sys.argv[2])
    measurements[sys.argv[1]](source_genotypes.standardised(np.full(source_genotypes.n_variants, 0.3)))
