"""The products ZW and Z'V with dosages: decode a tile that fits the L1 cache, and multiply it by panels in registers.

`dosages` is uint16 (variants, samples), and `panel` is defined in `lookup`. A tile holds dosage - center in units of
1/16384 copy, and 0 for a missing call. The scale of each variant is applied to W or to the result instead.
`simd.dosage_groups` defines the interleaved quads in which panels are multiplied.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ooc.kernels.encoding.dosages import DOSAGE_MISSING, DOSAGE_ONE
from ooc.kernels.jit import kernel
from ooc.kernels.products.lookup import add_panel
from ooc.kernels.simd.dosage_groups import (
    GROUP_ROWS,
    QUAD,
    QUAD_FLOATS,
    deinterleave_quad,
    interleave_quad,
    load_centered,
    load_missing_bits,
    multiply_group,
)
from ooc.kernels.simd.vectors import LANES, allocate_aligned_zeros, load, popcount, splat, store

_TILE_SAMPLES = 192
_TILE_VARIANTS = 24
_STEP_DOSAGES = GROUP_ROWS * QUAD  # that one step of `multiply_group` consumes, and so must prefetch
_STRIP_VECTORS = 4608  # in the panels of all columns for a strip of samples, which stay in the L2 cache
_MAX_SEPARATE_SQUARES = 4  # with more columns, squares are cheaper as whole panels


@kernel
def _decode_tile(
    dosages: np.ndarray, centers: np.ndarray, first_variant: int, variant_count: int, start: int, tile: np.ndarray
) -> None:
    """Fill `variant_count` rows of `tile` with _TILE_SAMPLES samples from `start`. Those past the last sample are 0."""
    sample_count = min(_TILE_SAMPLES, dosages.shape[1] - start)
    for row in range(variant_count):
        center = centers[first_variant + row]
        source_offset = (first_variant + row) * dosages.shape[1] + start
        target_offset = row * _TILE_SAMPLES
        if sample_count == _TILE_SAMPLES:
            for sample in range(0, _TILE_SAMPLES, LANES):
                store(tile, target_offset + sample, load_centered(dosages, source_offset + sample, splat(center)))
            continue
        vector_stop = sample_count // LANES * LANES
        for sample in range(0, _TILE_SAMPLES, LANES):
            if sample < vector_stop:
                store(tile, target_offset + sample, load_centered(dosages, source_offset + sample, splat(center)))
            else:
                store(tile, target_offset + sample, splat(0.0))
        for sample in range(vector_stop, sample_count):
            dosage = dosages[first_variant + row, start + sample]
            tile[target_offset + sample] = 0 if dosage == DOSAGE_MISSING else np.float32(dosage) - center


@kernel
def _locate_next_tile(sample_count: int, first_variant: int, start: int, strip_start: int, strip_stop: int) -> int:
    """Return the offset in `dosages` of the tile after that at `first_variant` and the sample `start`."""
    if start + _TILE_SAMPLES < strip_stop:
        return first_variant * sample_count + start + _TILE_SAMPLES
    return (first_variant + _TILE_VARIANTS) * sample_count + strip_start


@kernel
def _list_prefetch_offsets(sample_count: int) -> np.ndarray:
    """Return, for each step of a tile's product, an offset in `dosages` from a tile's start. They cover the tile."""
    offsets = np.empty(_TILE_VARIANTS * _TILE_SAMPLES // _STEP_DOSAGES, np.int64)
    for step in range(len(offsets)):
        row, sample = divmod(step * _STEP_DOSAGES, _TILE_SAMPLES)
        offsets[step] = row * sample_count + sample
    return offsets


@kernel
def _count_vectors(column_count: int, panel: int) -> int:
    """Return the number of vectors in an interleaved quad of `panel` that hold any of `column_count` columns."""
    return min(QUAD, -(-(column_count - panel * LANES) // (LANES // QUAD)))


@kernel
def _find_missing_samples(dosages: np.ndarray, variant: int, start: int, stop: int, out: np.ndarray) -> int:
    """Write the samples in range(start, stop) that are missing at `variant` to `out`, and return their count."""
    count = 0
    vector_stop = stop - (stop - start) % LANES
    for sample in range(start, vector_stop, LANES):
        bits = load_missing_bits(dosages, variant * dosages.shape[1] + sample)
        while bits:
            out[count] = sample + popcount(np.uint64(~bits & (bits - 1)))
            bits &= bits - 1
            count += 1
    for sample in range(vector_stop, stop):
        if dosages[variant, sample] == DOSAGE_MISSING:
            out[count] = sample
            count += 1
    return count


@kernel
def _fill_panels(matrix: np.ndarray, start: int, panels: np.ndarray) -> None:
    """Copy the rows of `matrix` from `start` into `panels` (panels, rows * LANES), with zeros past the last row."""
    flat_matrix = matrix.reshape(-1)
    for panel_index in range(len(panels)):
        panel = panels[panel_index]
        column = panel_index * LANES
        for row in range(panel.size // LANES):
            offset = (start + row) * matrix.shape[1] + column
            if offset + LANES <= flat_matrix.size:  # lanes past the last column hold unused values
                store(panel, row * LANES, load(flat_matrix, offset))
            else:
                store(panel, row * LANES, splat(0.0))
                for lane in range(flat_matrix.size - offset):
                    panel[row * LANES + lane] = flat_matrix[offset + lane]


@kernel
def _repeat_weights(weights: np.ndarray, first_variant: int, variant_count: int, tile_weights: np.ndarray) -> None:
    """Fill each panel of `tile_weights` with an interleaved quad per variant, whose four samples have its `weights`."""
    for panel in range(len(weights)):
        for row in range(variant_count):
            weight = load(weights, panel * weights.shape[1] + (first_variant + row) * LANES)
            offset = panel * tile_weights.shape[1] + row * QUAD_FLOATS
            for sample in range(QUAD):
                store(tile_weights, offset + sample * LANES, weight)
            interleave_quad(tile_weights, offset)


@kernel
def _add_product(
    dosages: np.ndarray,
    centers: np.ndarray,
    weights: np.ndarray,
    first_sample: int,
    stop_sample: int,
    tile: np.ndarray,
    tile_weights: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the product with the panels `weights` to `out`. `sums` is zeroed panels for one strip of samples."""
    variant_count, sample_count = dosages.shape
    strip_length = sums.shape[1] // LANES
    prefetch_offsets = _list_prefetch_offsets(sample_count)
    for strip_start in range(first_sample, stop_sample, strip_length):
        strip_stop = min(strip_start + strip_length, stop_sample)
        for first_variant in range(0, variant_count, _TILE_VARIANTS):
            count = min(_TILE_VARIANTS, variant_count - first_variant)
            _repeat_weights(weights, first_variant, count, tile_weights)
            for start in range(strip_start, strip_stop, _TILE_SAMPLES):
                _decode_tile(dosages, centers, first_variant, count, start, tile)
                next_offset = _locate_next_tile(sample_count, first_variant, start, strip_start, strip_stop)
                for panel in range(len(weights)):
                    for group in range(-(-min(_TILE_SAMPLES, strip_stop - start) // _STEP_DOSAGES)):
                        sample = group * _STEP_DOSAGES
                        multiply_group(
                            (tile, sample),
                            (QUAD, _TILE_SAMPLES),
                            (tile_weights, panel * tile_weights.shape[1]),
                            count,
                            _count_vectors(out.shape[1], panel),
                            (sums, panel * sums.shape[1] + (start - strip_start + sample) * LANES),
                            (dosages, next_offset, prefetch_offsets, group * _TILE_VARIANTS),
                        )
        for offset in range(0, sums.size, QUAD_FLOATS):
            deinterleave_quad(sums, offset)
        for panel in range(len(weights)):
            add_panel(sums[panel], out, strip_start, strip_stop, panel * LANES)
        sums.fill(0)


@kernel
def _add_separate_squares(tile: np.ndarray, column: np.ndarray, start: int, sums: np.ndarray) -> None:
    """Add to a vector of `sums` for each row of `tile` the squares of that row times `column` from `start`."""
    for row in range(_TILE_VARIANTS):
        total = load(sums, row * LANES)
        for sample in range(0, _TILE_SAMPLES, LANES):
            value = load(tile, row * _TILE_SAMPLES + sample)
            total = total + value * value * load(column, start + sample)
        store(sums, row * LANES, total)


@kernel
def _add_missing_sums(dosages: np.ndarray, start: int, stop: int, panels: np.ndarray, out: np.ndarray) -> None:
    """Add to each variant's row of `out` the rows of `panels` at its missing samples in range(start, stop)."""
    missing_samples = np.empty(stop - start, np.int64)
    sums = np.empty(LANES, np.float32)
    for variant in range(len(dosages)):
        missing_count = _find_missing_samples(dosages, variant, start, stop, missing_samples)
        for panel in range(len(panels) if missing_count else 0):
            total = splat(0.0)
            for index in range(missing_count):
                total = total + load(panels, panel * panels.shape[1] + (missing_samples[index] - start) * LANES)
            store(sums, 0, total)
            add_panel(sums, out, variant, variant + 1, panel * LANES)


@kernel
def _add_quad_totals(sums: np.ndarray, out: np.ndarray, column: int) -> None:
    """Add to each row of `out`, from `column`, the sum over the samples of its interleaved quad in `sums`."""
    for row in range(len(out)):
        deinterleave_quad(sums, row * QUAD_FLOATS)
        total = splat(0.0)
        for sample in range(QUAD):
            total = total + load(sums, row * QUAD_FLOATS + sample * LANES)
        store(sums, row * LANES, total)
    add_panel(sums, out, 0, len(out), column)


@kernel
def _add_transposed_products(
    dosages: np.ndarray,
    centers: np.ndarray,
    columns: np.ndarray,
    separate_columns: np.ndarray,
    tile: np.ndarray,
    panels: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
    separate_squares: np.ndarray,
) -> None:
    """Add to out[0] the unscaled Z' `columns`; to out[1], if present, missing calls' sums; to out[2], those of squares.

    Add to `separate_squares` (variants, k) the sums of squares for `separate_columns` (k, padded samples).
    `panels` is (1 or 2, panels, strip): interleaved, and for out[1] also plain. `sums` is (1 or 2, panels, quads).
    """
    variant_count, sample_count = dosages.shape
    _, panel_count, panel_size = panels.shape
    strip_length = panel_size // LANES
    square_sums = np.empty((len(separate_columns), _TILE_VARIANTS * LANES), np.float32)
    prefetch_offsets = _list_prefetch_offsets(sample_count)
    for strip_start in range(0, sample_count, strip_length):
        strip_stop = min(strip_start + strip_length, sample_count)
        for layout in range(len(panels)):
            _fill_panels(columns, strip_start, panels[layout])
        for offset in range(0, panel_count * panel_size, QUAD_FLOATS):
            interleave_quad(panels, offset)
        for first_variant in range(0, variant_count, _TILE_VARIANTS):
            count = min(_TILE_VARIANTS, variant_count - first_variant)
            variants = slice(first_variant, first_variant + count)
            sums.fill(0)
            square_sums.fill(0)
            for start in range(strip_start, strip_stop, _TILE_SAMPLES):
                _decode_tile(dosages, centers, first_variant, count, start, tile)
                next_offset = _locate_next_tile(sample_count, first_variant, start, strip_start, strip_stop)
                for index in range(len(separate_columns)):
                    _add_separate_squares(tile, separate_columns[index], start, square_sums[index])
                for power in range(len(sums)):
                    if power:
                        for offset in range(0, count * _TILE_SAMPLES, LANES):
                            store(tile, offset, load(tile, offset) * load(tile, offset))
                    for panel in range(panel_count):
                        for row in range(0, count, GROUP_ROWS):
                            multiply_group(
                                (tile, row * _TILE_SAMPLES),
                                (_TILE_SAMPLES, QUAD),
                                (panels, panel * panel_size + (start - strip_start) * LANES),
                                -(-min(_TILE_SAMPLES, strip_stop - start) // QUAD),
                                _count_vectors(out.shape[2], panel),
                                (sums, (power * panel_count + panel) * sums.shape[2] + row * QUAD_FLOATS),
                                (dosages, next_offset, prefetch_offsets, row * _TILE_SAMPLES // _STEP_DOSAGES),
                            )
            if len(out) > 1:
                _add_missing_sums(dosages[variants], strip_start, strip_stop, panels[1], out[1][variants])
            for power in range(len(sums)):
                for panel in range(panel_count):
                    _add_quad_totals(sums[power, panel], out[2 * power][variants], panel * LANES)
            for index in range(len(separate_columns)):
                for row in range(count):
                    separate_squares[first_variant + row, index] += square_sums[
                        index, row * LANES : (row + 1) * LANES
                    ].sum()


@kernel
def add_missing_scores(dosages: np.ndarray, missing_scores: np.ndarray, out: np.ndarray) -> None:
    """Add row j of `missing_scores` (variants, columns) to row i of `out` wherever sample i is missing at variant j."""
    missing_samples = np.empty(dosages.shape[1], np.int64)
    for variant in range(len(dosages)):
        for index in range(_find_missing_samples(dosages, variant, 0, dosages.shape[1], missing_samples)):
            for column in range(out.shape[1]):
                out[missing_samples[index], column] += missing_scores[variant, column]


def _allocate_strip_panels(sample_count: int, column_count: int, layout_count: int) -> np.ndarray:
    """Allocate `layout_count` sets of panels of `column_count` columns, for a strip of samples in whole tiles."""
    panel_count = -(-column_count // LANES)
    max_tile_count = max(4, _STRIP_VECTORS // (_TILE_SAMPLES * max(1, panel_count)))
    tile_count = min(max_tile_count, max(1, -(-sample_count // _TILE_SAMPLES)))
    return allocate_aligned_zeros(layout_count, panel_count, tile_count * _TILE_SAMPLES * LANES)


def _prepare_operands(dosages: np.ndarray, center: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.require(dosages, np.uint16, ["C", "W"]), (center * DOSAGE_ONE).astype(np.float32)


def prepare_product(
    dosages: np.ndarray, center: np.ndarray, scale: np.ndarray, weights: np.ndarray
) -> Callable[[slice, np.ndarray], None]:
    """Return a function that adds the rows `samples` of Z `weights` (variants, columns) to those of `out`.

    `out` is C-contiguous float64 (samples, columns).
    """
    operands = _prepare_operands(dosages, center)
    weight_panels = allocate_aligned_zeros(-(-weights.shape[1] // LANES), len(weights) * LANES)
    _fill_panels(np.ascontiguousarray(weights * (scale / DOSAGE_ONE)[:, None], np.float32), 0, weight_panels)

    def add_rows(samples: slice, out: np.ndarray) -> None:
        (sums,) = _allocate_strip_panels(samples.stop - samples.start, weights.shape[1], 1)
        tile = allocate_aligned_zeros(_TILE_VARIANTS * _TILE_SAMPLES)
        tile_weights = allocate_aligned_zeros(len(sums), _TILE_VARIANTS * QUAD_FLOATS)
        _add_product(*operands, weight_panels, samples.start, samples.stop, tile, tile_weights, sums, out)

    return add_rows


def _sum_over_samples(
    dosages: np.ndarray, center: np.ndarray, columns: np.ndarray, moment_count: int, separate_indices: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return `out`, of length `moment_count`, and `separate_squares` from `_add_transposed_products`."""
    variant_count, sample_count = dosages.shape
    separate_columns = np.zeros((len(separate_indices), sample_count + _TILE_SAMPLES), np.float32)
    separate_columns[:, :sample_count] = columns[:, separate_indices].T
    out = np.zeros((moment_count, variant_count, columns.shape[1]))
    separate_squares = np.zeros((variant_count, len(separate_indices)))
    tile = allocate_aligned_zeros(_TILE_VARIANTS * _TILE_SAMPLES)
    panels = _allocate_strip_panels(sample_count, columns.shape[1], min(moment_count, 2))
    sums = allocate_aligned_zeros(max(1, moment_count - 1), panels.shape[1], _TILE_VARIANTS * QUAD_FLOATS)
    operands = _prepare_operands(dosages, center)
    _add_transposed_products(*operands, columns, separate_columns, tile, panels, sums, out, separate_squares)
    return out, separate_squares


def compute_transposed_product(
    dosages: np.ndarray, center: np.ndarray, scale: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return Z' `columns` as float64 (variants, columns), for C-contiguous float32 `columns` (samples, columns)."""
    (products,), _ = _sum_over_samples(dosages, center, columns, 1, [])
    return products * (scale / DOSAGE_ONE)[:, None]


def compute_moments(
    dosages: np.ndarray, center: np.ndarray, scale: np.ndarray, columns: np.ndarray, square_indices: Sequence[int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of `BlockMoments`. Only the columns `square_indices` of the squares are defined."""
    if len(square_indices) > _MAX_SEPARATE_SQUARES:
        (products, missing, squares), _ = _sum_over_samples(dosages, center, columns, 3, [])
    else:
        (products, missing), separate_squares = _sum_over_samples(dosages, center, columns, 2, square_indices)
        squares = np.zeros_like(products)
        squares[:, square_indices] = separate_squares
    unit_scale = (scale / DOSAGE_ONE)[:, None]
    return products * unit_scale, squares * unit_scale**2, missing
