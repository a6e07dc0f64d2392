"""Axes, legends and markers as SVG text. Coordinates are in SVG user units, with y increasing downward.

matplotlib takes about 0.9 s to import and draw two figures, which is over a third of a GWAS of 10,000 x 72,000.
"""

import html
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH = 440  # narrow enough that a phone need not shrink the text much
_MAX_LEGEND_LABEL_WIDTH = WIDTH - 60  # a long label fills one row of the legend
TEXT_COLOR = "#1c2430"
MUTED_COLOR = "#5b6675"
GRID_COLOR = "#e3e7ec"
# The Okabe-Ito palette, distinguishable under common color blindness. Shapes and dashes encode the series too.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8a8a8a")
# Indices into COLORS.
BLUE = 0
GREEN = 2
GRAY = 7
DASHES = ("none", "6 3", "2 3", "9 3 2 3")
_SHAPES = ("m-2.4 0a2.4 2.4 0 1 0 4.8 0a2.4 2.4 0 1 0-4.8 0", "m0-3l3 5h-6z", "m-2-2h4v4h-4z", "m0-3l3 3-3 3-3-3z")
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def sanitize_text(text: object) -> str:
    """Return `text` with a space for each character that XML forbids or that overrides the text direction."""
    return _UNPRINTABLE.sub(" ", str(text))


def _estimate_character_width(character: str) -> float:
    if character in "MWmw@%" or unicodedata.east_asian_width(character) in "WF":
        return 13
    return 9.5 if character.isupper() else 7.4


def estimate_text_width(text: str) -> float:
    """Return an upper estimate of the width of `text` in the 13-unit font."""
    return sum(map(_estimate_character_width, text))


def truncate_text(text: str, max_width: float) -> str:
    """Shorten `text` to `max_width` by eliding its middle, since long names often differ only at the end."""
    if estimate_text_width(text) <= max_width:
        return text
    end_length = int(max_width // 15)
    while end_length > 1 and estimate_text_width(text[:end_length] + text[-end_length:]) + 13 > max_width:
        end_length -= 1
    return f"{text[:end_length]}…{text[-end_length:]}"


def draw_text(
    x: float, y: float, text: object, anchor: str = "start", *, max_width: float = WIDTH, attributes: str = ""
) -> str:
    """Return a text element. Text wider than `max_width` is truncated, and gets a tooltip with the full text."""
    full_text = sanitize_text(text)
    visible_text = truncate_text(full_text, max_width)
    tooltip = f"<title>{html.escape(full_text)}</title>" if visible_text != full_text else ""
    return (
        f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {attributes}>{html.escape(visible_text)}{tooltip}</text>'
    )


def draw_line(
    x: Sequence[float] | np.ndarray, y: Sequence[float] | np.ndarray, color: str, width: float = 1, dash: str = "none"
) -> str:
    points = " ".join(f"{point_x:.1f},{point_y:.1f}" for point_x, point_y in zip(x, y, strict=True))
    return (
        f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="{width}" stroke-dasharray="{dash}"/>'
    )


def draw_markers(
    x: Sequence[float] | np.ndarray, y: Sequence[float] | np.ndarray, series_index: int, opacity: float = 1
) -> str:
    """Return one path with a marker at each (`x`, `y`), in the shape and color of `series_index`."""
    path = "".join(
        f"M{point_x:.1f} {point_y:.1f}{_SHAPES[series_index % len(_SHAPES)]}"
        for point_x, point_y in zip(x, y, strict=True)
    )
    return f'<path d="{path}" fill="{COLORS[series_index % len(COLORS)]}" opacity="{opacity}"/>'


def draw_points(x: np.ndarray, y: np.ndarray, color: str, diameter: float = 3.5) -> str:
    """Return one path with a dot at each distinct whole-unit position, so that its size is bounded by the canvas."""
    positions = np.unique(np.rint(x) + 1j * np.rint(y))
    coordinates = zip(positions.real.astype(int).tolist(), positions.imag.astype(int).tolist(), strict=True)
    path = "".join(f"M{point_x} {point_y}h0" for point_x, point_y in coordinates)
    return f'<path d="{path}" stroke="{color}" stroke-width="{diameter}" stroke-linecap="round"/>'


def build_document(height: float, description: str, elements: Sequence[str], width: int = WIDTH) -> str:
    """Wrap `elements` in an SVG document, with `description` as its accessible label."""
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height:.0f}" width="{width}" '
        f'height="{height:.0f}" role="img" aria-label="{html.escape(sanitize_text(description))}" '
        f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="13" fill="{TEXT_COLOR}">'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(elements)}</svg>'
    )


@dataclass(frozen=True)
class AxisScale:
    """Maps values from `low` to `high` to positions from `start` to `stop`. With `log`, the limits are log10."""

    low: float
    high: float
    start: float
    stop: float
    log: bool

    @classmethod
    def from_values(cls, values: np.ndarray, start: float, stop: float, log: bool = False) -> AxisScale:
        """Create a scale that covers the finite `values` (if `log`, the positive ones) with a margin."""
        values = np.log10(values[values > 0]) if log else values
        values = values[np.isfinite(values)]
        low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
        margin = 0.04 * (high - low) if high - low > 1e-9 * abs(high) else 0.1 * abs(high) or 0.1
        return cls(low - margin, high + margin, start, stop, log)

    def __call__(self, values: np.ndarray | float) -> np.ndarray:
        fraction = ((np.log10(values) if self.log else np.asarray(values)) - self.low) / (self.high - self.low)
        return self.start + fraction * (self.stop - self.start)

    def compute_ticks(self) -> list[tuple[float, str]]:
        """Return the position and label of each tick. Ticks are at round values."""
        max_tick_count = max(2, min(6, abs(self.stop - self.start) // 48))
        powers = range(math.ceil(self.low), math.floor(self.high) + 1) if self.log else range(0)
        if len(powers) >= 2:
            values = [10.0**power for power in powers[:: -math.ceil(len(powers) / max_tick_count)]]
        else:
            low, high = (10**self.low, 10**self.high) if self.log else (self.low, self.high)
            unit = 10 ** math.floor(math.log10((high - low) / max_tick_count))
            step = next(
                unit * multiplier
                for multiplier in (1, 2, 5, 10)
                if unit * multiplier * (max_tick_count + 0.5) >= high - low
            )
            values = [step * index for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
        return [(float(self(value)), _format_tick(value)) for value in values]


def _format_tick(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.6g}".replace("e-0", "e-").replace("e+0", "e")


def draw_x_axis(scale: AxisScale, top: float, bottom: float, title: str) -> list[str]:
    ticks = [
        draw_line([x, x], [top, bottom], GRID_COLOR) + draw_text(x, bottom + 16, label, "middle")
        for x, label in scale.compute_ticks()
    ]
    middle = (scale.start + scale.stop) / 2
    return [
        *ticks,
        draw_text(
            middle, bottom + 36, title, "middle", max_width=2 * (WIDTH - middle), attributes=f'fill="{MUTED_COLOR}"'
        ),
    ]


def draw_y_axis(scale: AxisScale, left: float, right: float, title: str) -> list[str]:
    ticks = [
        draw_line([left, right], [y, y], GRID_COLOR) + draw_text(left - 5, y + 4, label, "end")
        for y, label in scale.compute_ticks()
    ]
    title_attributes = f'transform="rotate(-90)" fill="{MUTED_COLOR}"'
    return [
        *ticks,
        draw_text(-(scale.start + scale.stop) / 2, 13, title, "middle", max_width=290, attributes=title_attributes),
    ]


def draw_legend(names: Sequence[str], show_lines: bool) -> tuple[list[str], float]:
    """Return the elements of a legend above the plot, wrapped into rows, and its height."""
    elements = []
    x = 8.0
    y = 12.0
    for series_index, name in enumerate(names):
        width = 42 + min(estimate_text_width(name), _MAX_LEGEND_LABEL_WIDTH)
        if x + width > WIDTH:
            x = 8
            y = y + 19
        if show_lines:
            elements.append(
                draw_line(
                    [x, x + 26], [y, y], COLORS[series_index % len(COLORS)], 2, DASHES[series_index % len(DASHES)]
                )
            )
        marker_x = x + (13 if show_lines else 18)
        marker = draw_markers([0], [0], series_index)
        elements.append(f'<g transform="translate({marker_x:.1f} {y}) scale(1.6)">{marker}</g>')
        elements.append(draw_text(x + 30, y + 4, name, max_width=_MAX_LEGEND_LABEL_WIDTH))
        x += width
    return elements, y + 14 if names else 8
