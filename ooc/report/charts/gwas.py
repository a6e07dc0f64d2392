"""Manhattan and QQ plots."""

from pathlib import Path

import numpy as np
import pandas as pd

from ooc.formats import chromosomes
from ooc.report.charts import svg
from ooc.report.charts.svg import AxisScale
from ooc.stats.association.gwas import GENOME_WIDE_LOG10_P

_MANHATTAN_WIDTH = 1100
_LEFT_MARGIN = 56
_RIGHT_MARGIN = 16
_PLOT_TOP = 32
_PLOT_BOTTOM = 360
_HEIGHT = _PLOT_BOTTOM + 44
_MIN_LABELED_WIDTH = 0.01  # of the x axis
_AXIS_PADDING = 1.08
_POINT_COLORS = ("#1f4e79", "#7fa6c9")
_REFERENCE_COLOR = "#b5482a"


def compute_genome_layout(variants: pd.DataFrame) -> tuple[np.ndarray, np.ndarray, dict[str, float]]:
    """Return each variant's x from 0 to 1, the rank of its chromosome, and the x of each label, by chromosome.

    A chromosome without positions is laid out in file order, at the mean spacing of the others. Elsewhere, a
    variant without a position is drawn at that of the variant before it.
    """
    names = sorted(variants["chrom"].unique(), key=chromosomes.get_chromosome_sort_key)
    ranks = pd.Index(names).get_indexer(variants["chrom"])
    positions = variants["pos"].where(variants["pos"] > 0).groupby(ranks)
    spans = (positions.max() - positions.min()).to_numpy(float)
    counts = positions.size().to_numpy()
    has_positions = spans > 0
    spacing = spans[has_positions].sum() / counts[has_positions].sum() if has_positions.any() else 1.0
    map_offsets = np.nan_to_num(positions.ffill().to_numpy(float) - positions.min().to_numpy(float)[ranks])
    offsets = np.where(has_positions[ranks], map_offsets, spacing * positions.cumcount().to_numpy())
    widths = np.where(has_positions, spans, spacing * (counts - 1)) + spacing
    starts = np.cumsum(widths) - widths
    total_width = widths.sum()
    labels = {
        name: (start + width / 2) / total_width
        for name, start, width in zip(names, starts, widths, strict=True)
        if width >= _MIN_LABELED_WIDTH * total_width
    }
    return (starts[ranks] + offsets + spacing / 2) / total_width, ranks, labels


def _write_svg(path: Path, title: str, elements: list[str], width: int) -> None:
    heading = svg.draw_text(width / 2, 20, title, "middle", max_width=width - 20)
    path.write_text(svg.build_document(_HEIGHT, title, [heading, *elements], width) + "\n", encoding="utf-8")


class GwasPlotter:
    """Draws the plots of any number of traits at the same `variants`."""

    def __init__(self, variants: pd.DataFrame) -> None:
        self._x, ranks, self._chromosome_labels = compute_genome_layout(variants)
        self._color_indices = ranks % len(_POINT_COLORS)

    def write_manhattan(self, log10_p: np.ndarray, title: str, path: Path) -> None:
        """Write an SVG of `log10_p` (variants,) along the genome. Variants with NaN are left out."""
        is_tested = np.isfinite(log10_p)
        y_max = _AXIS_PADDING * -log10_p[is_tested].min(initial=GENOME_WIDE_LOG10_P)
        x_scale = AxisScale(0, 1, _LEFT_MARGIN, _MANHATTAN_WIDTH - _RIGHT_MARGIN, log=False)
        y_scale = AxisScale(0, y_max, _PLOT_BOTTOM, _PLOT_TOP, log=False)
        elements = svg.draw_y_axis(y_scale, x_scale.start, x_scale.stop, "-log10 p")
        for color_index, color in enumerate(_POINT_COLORS):
            is_drawn = is_tested & (self._color_indices == color_index)
            elements.append(svg.draw_points(x_scale(self._x[is_drawn]), y_scale(-log10_p[is_drawn]), color))
        threshold_y = float(y_scale(-GENOME_WIDE_LOG10_P))
        elements.append(svg.draw_line([x_scale.start, x_scale.stop], [threshold_y] * 2, _REFERENCE_COLOR, dash="6 3"))
        for name, x in self._chromosome_labels.items():
            label = name.removeprefix("chr")
            elements.append(
                svg.draw_text(
                    float(x_scale(x)), _PLOT_BOTTOM + 16, label, "middle", max_width=60, attributes='font-size="10"'
                )
            )
        elements.append(svg.draw_text(float(x_scale(0.5)), _PLOT_BOTTOM + 36, "Chromosome", "middle"))
        _write_svg(path, title, elements, _MANHATTAN_WIDTH)

    def write_qq(self, log10_p: np.ndarray, title: str, path: Path) -> None:
        """Write an SVG of the sorted `log10_p` against uniform quantiles. Variants with NaN are left out."""
        observed = -np.sort(log10_p[np.isfinite(log10_p)])
        expected = -np.log10((np.arange(len(observed)) + 0.5) / max(len(observed), 1))
        x_max = _AXIS_PADDING * expected.max(initial=1)
        y_max = max(x_max, _AXIS_PADDING * observed.max(initial=0))
        x_scale = AxisScale(0, x_max, _LEFT_MARGIN, svg.WIDTH - _RIGHT_MARGIN, log=False)
        y_scale = AxisScale(0, y_max, _PLOT_BOTTOM, _PLOT_TOP, log=False)
        diagonal = np.array([0, x_max])
        elements = [
            *svg.draw_x_axis(x_scale, _PLOT_TOP, _PLOT_BOTTOM, "Expected -log10 p"),
            *svg.draw_y_axis(y_scale, x_scale.start, x_scale.stop, "Observed -log10 p"),
            svg.draw_line(x_scale(diagonal), y_scale(diagonal), _REFERENCE_COLOR),
            svg.draw_points(x_scale(expected), y_scale(observed), _POINT_COLORS[0]),
        ]
        _write_svg(path, title, elements, svg.WIDTH)
