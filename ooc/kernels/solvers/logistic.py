"""The sums for one Newton step of logistic regression, for many variants that share their covariates.

`compute_newton_sums` defines the symbols. Loops over samples are unrolled over two vectors, a and b, whose dependency
chains overlap.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from ooc.kernels.encoding.dosages import DOSAGE_MISSING, DOSAGE_ONE
from ooc.kernels.jit import kernel
from ooc.kernels.products.lookup import MISSING_CODE, VARIANTS_PER_WORD
from ooc.kernels.simd.vectors import LANES, allocate_aligned_zeros, intrinsic, load, splat, store

_SAMPLES_PER_TILE = 512  # a tile's covariates stay in the L1 cache for all variants
_VARIANTS_PER_CALL = 8 * VARIANTS_PER_WORD
# Element offsets in a tile: the model's offset term, y, and then one row per column of Q.
_OFFSET_START, _RESPONSE_START, _BASIS_START = (row * _SAMPLES_PER_TILE for row in range(3))
# Element offsets in the workspace: x, r and Wu for one tile, and then one vector per sum.
_VARIANT_START, _RESIDUAL_START, _WEIGHTED_START, _SUMS_START = (row * _SAMPLES_PER_TILE for row in range(4))


@intrinsic
def _expit(_: Any, logit: Any) -> Any:
    """Compute 1 / (1 + exp(-`logit`)) in each lane to float32 precision, with exp as a power of 2 times a series."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        float_vector = arguments[0].type
        int32_vector = ir.VectorType(ir.IntType(32), LANES)

        def build_constant(value: float) -> Any:
            return float_vector([float(np.float32(value))] * LANES)

        power = builder.fmul(arguments[0], build_constant(-1 / math.log(2)))
        for comparison, limit in [("<", build_constant(60)), (">", build_constant(-60))]:
            power = builder.select(builder.fcmp_ordered(comparison, power, limit), power, limit)
        function_type = ir.FunctionType(float_vector, [float_vector])
        rint = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.rint.v{LANES}f32")
        exponent = builder.call(rint, [power])
        fraction = builder.fsub(power, exponent)
        series = None
        for degree in range(6, -1, -1):
            coefficient = build_constant(math.log(2) ** degree / math.factorial(degree))
            series = coefficient if series is None else builder.fadd(builder.fmul(series, fraction), coefficient)
        exponent_bits = builder.shl(builder.fptosi(exponent, int32_vector), int32_vector([23] * LANES))
        inverse_odds = builder.bitcast(builder.add(builder.bitcast(series, int32_vector), exponent_bits), float_vector)
        return builder.fdiv(build_constant(1), builder.fadd(build_constant(1), inverse_odds))

    return logit(logit), emit_code


def build_sample_tiles(offset: np.ndarray, response: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Arrange `offset` and `response` (samples,) and `basis` (samples, covariates) for `compute_newton_sums`.

    Returns float32 (tiles, 2 + covariates, _SAMPLES_PER_TILE). Padding samples are 0 and add nothing to any sum.
    """
    columns = np.pad(np.column_stack([offset, response, basis]), [(0, -len(offset) % _SAMPLES_PER_TILE), (0, 0)])
    tiles = allocate_aligned_zeros(len(columns) // _SAMPLES_PER_TILE, columns.shape[1], _SAMPLES_PER_TILE)
    tiles[:] = columns.reshape(-1, _SAMPLES_PER_TILE, columns.shape[1]).transpose(0, 2, 1)
    return tiles


@kernel
def _decode_variant(data: np.ndarray, variant: int, start: int, center: np.float32, out: np.ndarray) -> None:
    """Write x of `variant`, for the tile of samples from `start`, to the beginning of `out`."""
    if data.itemsize == 8:  # packed calls
        row = data[variant // VARIANTS_PER_WORD, start : start + _SAMPLES_PER_TILE]
        shift = np.uint64(2 * (variant % VARIANTS_PER_WORD))
        for sample in range(row.size):
            code = np.int32(np.uint64(row[sample]) >> shift & np.uint64(3))
            out[sample] = np.float32(0) if code == MISSING_CODE else np.float32(code) - center
    else:
        row = data[variant, start : start + _SAMPLES_PER_TILE]
        for sample in range(row.size):
            value = np.float32(row[sample]) * np.float32(1 / DOSAGE_ONE) - center
            out[sample] = np.float32(0) if row[sample] == DOSAGE_MISSING else value
    out[row.size : _SAMPLES_PER_TILE] = 0


@kernel
def _compute_variant_sums(tile: np.ndarray, effects: np.ndarray, projection: np.ndarray, workspace: np.ndarray) -> None:
    """From the x in `workspace`, store r, Wu and the sums u'r and u'Wu there, for one variant and one `tile`."""
    beta = splat(effects[projection.size])
    one = splat(1.0)
    score = information = splat(0.0)
    for sample_a in range(0, _SAMPLES_PER_TILE, 2 * LANES):
        sample_b = sample_a + LANES
        u_a = load(workspace, _VARIANT_START + sample_a)  # equal to x until the covariates are subtracted
        u_b = load(workspace, _VARIANT_START + sample_b)
        logit_a = load(tile, _OFFSET_START + sample_a) + beta * u_a
        logit_b = load(tile, _OFFSET_START + sample_b) + beta * u_b
        for covariate in range(projection.size):
            q_a = load(tile, _BASIS_START + covariate * _SAMPLES_PER_TILE + sample_a)
            q_b = load(tile, _BASIS_START + covariate * _SAMPLES_PER_TILE + sample_b)
            effect = splat(effects[covariate])
            coefficient = splat(projection[covariate])
            logit_a = logit_a + effect * q_a
            logit_b = logit_b + effect * q_b
            u_a = u_a - coefficient * q_a
            u_b = u_b - coefficient * q_b
        mu_a = _expit(logit_a)
        mu_b = _expit(logit_b)
        residual_a = load(tile, _RESPONSE_START + sample_a) - mu_a
        residual_b = load(tile, _RESPONSE_START + sample_b) - mu_b
        weighted_u_a = mu_a * (one - mu_a) * u_a
        weighted_u_b = mu_b * (one - mu_b) * u_b
        store(workspace, _RESIDUAL_START + sample_a, residual_a)
        store(workspace, _RESIDUAL_START + sample_b, residual_b)
        store(workspace, _WEIGHTED_START + sample_a, weighted_u_a)
        store(workspace, _WEIGHTED_START + sample_b, weighted_u_b)
        score = score + residual_a * u_a + residual_b * u_b
        information = information + weighted_u_a * u_a + weighted_u_b * u_b
    store(workspace, _SUMS_START + 2 * projection.size * LANES, score)
    store(workspace, _SUMS_START + (2 * projection.size + 1) * LANES, information)


@kernel
def _compute_covariate_sums(tile: np.ndarray, covariate: int, workspace: np.ndarray) -> None:
    """From the r and Wu in `workspace`, store q'r and q'Wu there, for the column q = Q[:, covariate] of `tile`."""
    score_a = score_b = information_a = information_b = splat(0.0)
    for sample_a in range(0, _SAMPLES_PER_TILE, 2 * LANES):
        sample_b = sample_a + LANES
        q_a = load(tile, _BASIS_START + covariate * _SAMPLES_PER_TILE + sample_a)
        q_b = load(tile, _BASIS_START + covariate * _SAMPLES_PER_TILE + sample_b)
        score_a = score_a + q_a * load(workspace, _RESIDUAL_START + sample_a)
        score_b = score_b + q_b * load(workspace, _RESIDUAL_START + sample_b)
        information_a = information_a + q_a * load(workspace, _WEIGHTED_START + sample_a)
        information_b = information_b + q_b * load(workspace, _WEIGHTED_START + sample_b)
    store(workspace, _SUMS_START + 2 * covariate * LANES, score_a + score_b)
    store(workspace, _SUMS_START + (2 * covariate + 1) * LANES, information_a + information_b)


@kernel
def _add_newton_sums(
    data: np.ndarray,
    variant_indices: np.ndarray,
    center: np.ndarray,
    tiles: np.ndarray,
    effects: np.ndarray,
    projection: np.ndarray,
    workspace: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add each lane's partial sums to `out`, float32 (variants, 2 * (covariates + 1), LANES)."""
    for tile_index in range(len(tiles)):
        tile = tiles[tile_index]
        for row in range(len(variant_indices)):
            _decode_variant(data, variant_indices[row], tile_index * _SAMPLES_PER_TILE, center[row], workspace)
            _compute_variant_sums(tile, effects[row], projection[row], workspace)
            for covariate in range(projection.shape[1]):
                _compute_covariate_sums(tile, covariate, workspace)
            for sum_index in range(out.shape[1]):
                offset = (row * out.shape[1] + sum_index) * LANES
                store(out, offset, load(out, offset) + load(workspace, _SUMS_START + sum_index * LANES))


def compute_newton_sums(
    data: np.ndarray,
    variant_indices: np.ndarray,
    center: np.ndarray,
    tiles: np.ndarray,
    effects: np.ndarray,
    projection: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Compute [Q u]'r and [Q u]'Wu for `variant_indices` of a block's `data`, each float64 (variants, covariates + 1).

    With x = copies of ALT - center (0 where missing), and Q the basis and y the response of `tiles`:

        mu = expit(offset + [Q x] effects),  r = y - mu,  W = diag(mu (1 - mu)),  u = x - Q projection.

    center     : (variants,).
    effects    : (variants, covariates + 1).
    projection : (variants, covariates).
    """
    sum_count = 2 * effects.shape[1]
    workspace = allocate_aligned_zeros(_SUMS_START + sum_count * LANES)
    sums = np.empty((len(variant_indices), sum_count))
    for start in range(0, len(variant_indices), _VARIANTS_PER_CALL):
        rows = slice(start, start + _VARIANTS_PER_CALL)
        row_center, row_effects, row_projection = (
            np.array(array[rows], np.float32, order="C") for array in (center, effects, projection)
        )
        lane_sums = allocate_aligned_zeros(len(row_center), sum_count, LANES)
        _add_newton_sums(
            data, variant_indices[rows], row_center, tiles, row_effects, row_projection, workspace, lane_sums
        )
        sums[rows] = lane_sums @ np.ones(LANES)
    return sums[:, 0::2], sums[:, 1::2]
