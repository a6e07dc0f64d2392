import os
import subprocess
import sys

import llvmlite.binding
import numpy as np
import pytest

from ooc.kernels.blocks import CallBlock, DosageBlock
from ooc.kernels.simd.barrier import create_barrier
from ooc.kernels.simd.variant_rows import allocate_rows, compute_row_scaling, fill_rows
from ooc.kernels.solvers.descent import (
    CovariateProjection,
    DescentState,
    VariantState,
    run_coordinate_descent,
    subtract_product,
)


@pytest.mark.parametrize("sample_count", [1, 2048, 4400])
def test_fill_rows_interleaves_the_calls_of_the_selected_variants(sample_count):
    codes = np.random.default_rng(1).integers(4, size=(128, sample_count), dtype=np.uint64)
    words = (codes.reshape(4, 32, -1) << np.arange(0, 64, 2, dtype=np.uint64)[:, None]).sum(axis=1)
    variant_indices = np.array([0, 15, 16, 31, *range(64, 97)])
    rows = allocate_rows(CallBlock, len(variant_indices), sample_count)

    fill_rows(CallBlock.from_data(words, 128), variant_indices, rows)

    actual = (rows.reshape(len(rows), -1, 1, 16) >> np.arange(0, 32, 2)[:, None] & 3).reshape(len(rows), -1)
    np.testing.assert_array_equal(actual[:, :sample_count], codes[variant_indices])
    assert not actual[:, sample_count:].any()


@pytest.mark.parametrize("is_uniform", [True, False])
@pytest.mark.parametrize("dosages", [False, True])
def test_run_coordinate_descent_reaches_the_weighted_ridge_solution(dosages, is_uniform):
    rng = np.random.default_rng(1)
    sample_count = 300  # the second segment is padded
    codes = rng.integers(4, size=(5, sample_count))
    words = CallBlock.allocate_data(5, sample_count)
    words[0] = (codes << np.arange(0, 10, 2)[:, None]).sum(axis=0)
    block = CallBlock.from_data(words, 5)
    block = DosageBlock.from_calls(block) if dosages else block
    rows = allocate_rows(type(block), 5, sample_count)
    fill_rows(block, np.arange(5), rows)
    center, scale = rng.uniform(0.5, 1.5, size=(2, 5))
    scaling = compute_row_scaling(rows, center, scale)
    z = np.where(codes.T == 3, 0, (codes.T - center) * scale)
    y = rng.normal(size=sample_count)
    train_mask = rng.random(sample_count) < 0.8
    state = DescentState.from_training_mask(train_mask, 0, 0.1, 1e-6, is_uniform=is_uniform)
    sample_weights = train_mask / train_mask.sum()
    if not is_uniform:
        sample_weights *= rng.random(sample_count)
        state.sample_weights[:sample_count] = sample_weights
    variants = VariantState(rng.normal(size=5), *np.full((2, 5), np.nan, np.float32), np.empty((5, 0), np.float32))
    projection = CovariateProjection(np.empty((0, 512), np.float32), np.empty((0, 0)), np.empty(0))
    state.residuals[:sample_count] = y

    subtract_product(state, rows, scaling, np.arange(5), variants.weights, 0, 1)
    for seed in range(30):
        stripe_ranges = np.array([[3, 5, seed], [0, 3, seed]])
        run_coordinate_descent(
            state,
            variants,
            projection,
            np.ones(5, bool),
            1e-7,
            stripe_ranges,
            np.arange(5),
            rows,
            scaling,
            create_barrier(1),
            0,
            1,
        )

    weighted_z = z.T * sample_weights
    expected = np.linalg.solve(weighted_z @ z + 0.1 * np.eye(5), weighted_z @ y)
    np.testing.assert_allclose(variants.weights, expected, atol=1e-5)
    np.testing.assert_allclose(state.residuals[:sample_count], y - z @ expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("cpu_name", ["generic", "haswell"])
def test_run_coordinate_descent_is_correct_without_avx512(cpu_name):
    if cpu_name == "haswell" and not llvmlite.binding.get_host_cpu_features().get("avx2"):
        pytest.skip("The processor lacks AVX2.")
    node_id = f"{__file__}::{test_run_coordinate_descent_reaches_the_weighted_ridge_solution.__name__}"
    features = "+avx,+avx2,+fma" if cpu_name == "haswell" else ""
    subprocess.run(
        [sys.executable, "-m", "pytest", f"{node_id}[False-True]", f"{node_id}[False-False]"],
        env=os.environ | {"NUMBA_CPU_NAME": cpu_name, "NUMBA_CPU_FEATURES": features},
        check=True,
    )
