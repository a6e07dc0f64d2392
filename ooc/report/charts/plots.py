"""The four plot types of a report. The size of each SVG is bounded, whatever the number of data points."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ooc.report.charts import svg
from ooc.report.charts.svg import COLORS, DASHES, MUTED_COLOR, WIDTH, AxisScale
from ooc.report.elements import Figure

# Each series' x and y by name. In a line plot, the lower and upper bounds of y may follow.
PlotSeries = Mapping[Any, tuple[ArrayLike, ...]]
_ROW_HEIGHT = 26
_CONTINUATION_ROW_HEIGHT = 15
_PLOT_HEIGHT = 240
_X_AXIS_HEIGHT = 44
_MAX_LABEL_WIDTH = 170
_LEFT_MARGIN = 68
MAX_SCATTER_POINTS = 1200
_MAX_LINE_POINTS = 150
_MAX_MARKED_POINTS = 25


def _draw_dot(x: float, y: float, color: str) -> str:
    return f'<circle cx="{x:.1f}" cy="{y}" r="4.5" fill="{color}"/>'


def draw_interval_plot(
    name: str,
    caption: str,
    labels: Iterable[Any],
    values: ArrayLike,
    low: ArrayLike | None = None,
    high: ArrayLike | None = None,
    axis_title: str = "r",
    color_indices: Iterable[int] | None = None,
    legend_labels: Mapping[int, str] | None = None,
) -> Figure:
    """Draw a row for each of `labels`, from the top down, with a dot at `values` and a line from `low` to `high`.

    A row with an empty label is grouped with the row above. `color_indices` gives each row's index into `COLORS`, and
    `legend_labels` names those indices.
    """
    names = [str(label) for label in labels]
    estimates = np.asarray(values, float)
    bounds = np.array([estimates if low is None else low, estimates if high is None else high], float)
    label_width = min(max(map(svg.estimate_text_width, names), default=0), _MAX_LABEL_WIDTH)
    scale = AxisScale.from_values(np.r_[0, estimates, bounds.ravel()], label_width + 22, WIDTH - 56)
    elements = []
    legend_x = 8.0
    legend_y = 12
    for color_index, legend_label in (legend_labels or {}).items():
        width = 30 + min(svg.estimate_text_width(legend_label), _MAX_LABEL_WIDTH)
        if legend_x + width > WIDTH:
            legend_x = 8
            legend_y += 19
        elements += [
            _draw_dot(legend_x + 5, legend_y, COLORS[color_index]),
            svg.draw_text(legend_x + 16, legend_y + 4, legend_label, max_width=_MAX_LABEL_WIDTH),
        ]
        legend_x += width
    top = legend_y + 16 if legend_labels else 4
    row_y = top + 14 - _ROW_HEIGHT + np.cumsum([_ROW_HEIGHT if label else _CONTINUATION_ROW_HEIGHT for label in names])
    bottom = row_y.max(initial=top) + 14
    elements += [
        *svg.draw_x_axis(scale, top, bottom, axis_title),
        svg.draw_line([float(scale(0))] * 2, [top, bottom], MUTED_COLOR),
    ]
    for row, color_index in enumerate([0] * len(names) if color_indices is None else color_indices):
        y = row_y[row]
        color = COLORS[color_index % len(COLORS)]
        elements.append(svg.draw_text(label_width + 10, y + 4, names[row], "end", max_width=label_width))
        if np.isfinite(bounds[:, row]).all():
            elements.append(svg.draw_line(scale(bounds[:, row]), [y, y], color, 2.5))
        if np.isfinite(estimates[row]):
            elements.append(_draw_dot(float(scale(estimates[row])), y, color))
            elements.append(svg.draw_text(WIDTH - 4, y + 4, f"{estimates[row]:.3f}", "end"))
    return Figure(name, caption, svg.build_document(bottom + _X_AXIS_HEIGHT, caption, elements))


def _select_drawable_points(series: PlotSeries, log_x: bool = False) -> dict[str, np.ndarray]:
    """Return a (coordinates, points) array for each of `series`, without non-finite points or, if `log_x`, x <= 0."""
    arrays = {str(name): np.array(coordinates, float) for name, coordinates in series.items()}
    return {name: xy[:, np.isfinite(xy).all(axis=0) & ((xy[0] > 0) | (not log_x))] for name, xy in arrays.items()}


def _thin_points(points: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced columns of `points`."""
    return points[:, np.linspace(0, points.shape[1] - 1, min(points.shape[1], max_count)).round().astype(int)]


def _draw_frame(
    points: Mapping[str, np.ndarray],
    titles: tuple[str, str],
    is_logarithmic: tuple[bool, bool],
    show_lines: bool = False,
    required_y_values: ArrayLike = (),
) -> tuple[AxisScale, AxisScale, list[str]]:
    """Return x and y scales that cover `points`, and the legend and axes. Unnamed series get no legend entry."""
    elements, top = svg.draw_legend([name for name in points if name], show_lines)
    bottom = top + _PLOT_HEIGHT
    x_scale = AxisScale.from_values(
        np.hstack([[], *(xy[0] for xy in points.values())]), _LEFT_MARGIN, WIDTH - 20, is_logarithmic[0]
    )
    y_scale = AxisScale.from_values(
        np.hstack([required_y_values, *(xy[1:].ravel() for xy in points.values())]), bottom, top, is_logarithmic[1]
    )
    return (
        x_scale,
        y_scale,
        [
            *elements,
            *svg.draw_x_axis(x_scale, top, bottom, titles[0]),
            *svg.draw_y_axis(y_scale, x_scale.start, x_scale.stop, titles[1]),
        ],
    )


def draw_line_plot(
    name: str,
    caption: str,
    series: PlotSeries,
    x_title: str,
    y_title: str,
    log_x: bool = False,
    diagonal: bool = False,
    required_y_values: ArrayLike = (),
) -> Figure:
    """Draw each of `series` as a line in ascending order of x.

    `diagonal` adds the line y = x. The y axis also covers `required_y_values`.
    """
    points = _select_drawable_points(series, log_x)
    x_scale, y_scale, elements = _draw_frame(points, (x_title, y_title), (log_x, False), True, required_y_values)
    diagonal_limits = np.array([max(x_scale.low, y_scale.low), min(x_scale.high, y_scale.high)])
    if diagonal and diagonal_limits[0] < diagonal_limits[1]:
        elements.append(svg.draw_line(x_scale(diagonal_limits), y_scale(diagonal_limits), MUTED_COLOR))
    for series_index, xy in enumerate(points.values()):
        x, y, *bounds = _thin_points(xy[:, np.argsort(xy[0], kind="stable")], _MAX_LINE_POINTS)
        color = COLORS[series_index % len(COLORS)]
        elements.append(svg.draw_line(x_scale(x), y_scale(y), color, 2, DASHES[series_index % len(DASHES)]))
        if bounds:
            # Each series is offset, so that intervals at the same x do not overlap.
            for interval_x, *interval in zip(x_scale(x) + 3 * series_index, *bounds, strict=True):
                elements.append(svg.draw_line([interval_x, interval_x], y_scale(np.array(interval)), color))
        if len(x) <= _MAX_MARKED_POINTS:
            elements.append(svg.draw_markers(x_scale(x), y_scale(y), series_index))
    return Figure(name, caption, svg.build_document(y_scale.start + _X_AXIS_HEIGHT, caption, elements))


def draw_scatter_plot(name: str, caption: str, groups: PlotSeries, x_title: str, y_title: str) -> Figure:
    """Draw `groups`, thinned proportionally. If they outnumber `COLORS`, the smallest are merged into one."""
    groups_by_size = sorted(_select_drawable_points(groups).items(), key=lambda group: -group[1].shape[1])
    if len(groups_by_size) > len(COLORS):
        smallest_groups = [xy for _, xy in groups_by_size[len(COLORS) - 1 :]]
        groups_by_size = [
            *groups_by_size[: len(COLORS) - 1],
            (f"{len(smallest_groups):,} other groups", np.hstack(smallest_groups)),
        ]
    point_count = max(1, sum(xy.shape[1] for _, xy in groups_by_size))
    points = {
        group: _thin_points(xy, max(30, MAX_SCATTER_POINTS * xy.shape[1] // point_count))
        for group, xy in groups_by_size
    }
    x_scale, y_scale, elements = _draw_frame(points, (x_title, y_title), (False, False))
    layers = sorted(enumerate(points.values()), key=lambda layer: -layer[1].shape[1])
    elements += [svg.draw_markers(x_scale(x), y_scale(y), series_index, 0.7) for series_index, (x, y) in layers]
    return Figure(name, caption, svg.build_document(y_scale.start + _X_AXIS_HEIGHT, caption, elements))


def draw_histogram(name: str, caption: str, edges: ArrayLike, counts: ArrayLike, x_title: str, y_title: str) -> Figure:
    """Draw `counts` on a log scale, so that small counts are visible beside large ones."""
    bin_edges = np.asarray(edges, float)
    bin_counts = np.asarray(counts, float)
    corners = np.array([bin_edges[[0, -1]], [0.7, max(bin_counts.max(), 10)]])
    x_scale, y_scale, elements = _draw_frame({"": corners}, (x_title, y_title), (False, True))
    for bin_index in np.flatnonzero(bin_counts > 0):
        (left, right) = x_scale(bin_edges[bin_index : bin_index + 2])
        top = y_scale(bin_counts[bin_index])
        size = f'width="{max(right - left - 0.7, 0.7):.1f}" height="{y_scale.start - top:.1f}"'
        elements.append(f'<rect x="{left:.1f}" y="{top:.1f}" {size} fill="{COLORS[0]}"/>')
    return Figure(name, caption, svg.build_document(y_scale.start + _X_AXIS_HEIGHT, caption, elements))
