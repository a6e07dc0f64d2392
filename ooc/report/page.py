"""Rendering of sections as one self-contained HTML file, and of their figures as SVG files."""

import re
from collections.abc import Callable, Sequence
from importlib import resources
from itertools import count, groupby
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from ooc.report.charts.svg import sanitize_text
from ooc.report.elements import Link, ReportElement, Section
from ooc.version import __version__

_MAX_TABLE_ROWS = 200
FIGURE_FILE_PATTERNS = [f"figures/{'[0-9]' * digits}-*.svg" for digits in (2, 3)]


def _format_cell(value: Any) -> str:
    if pd.isna(value):
        return "NA"
    if isinstance(value, float):
        if abs(value) >= 1000:
            return f"{value:,.0f}"
        return f"{value:.1e}" if 0 < abs(value) < 5e-4 else f"{value:.3f}"
    return f"{value:,}" if type(value) is int else sanitize_text(value)


def _format_table(table: pd.DataFrame) -> dict[str, Any]:
    """Return the template's context for the first `_MAX_TABLE_ROWS` rows of `table`."""
    return {
        "columns": [sanitize_text(name) for name in table.columns],
        "numeric": [dtype.kind in "iuf" for dtype in table.dtypes],
        "rows": [list(map(_format_cell, row)) for row in table.head(_MAX_TABLE_ROWS).to_numpy(object).tolist()],
        "omitted_row_count": max(len(table) - _MAX_TABLE_ROWS, 0),
    }


def write_page(get_path: Callable[[str], Path], title: str, sections: Sequence[Section], subtitle: str = "") -> None:
    """Write report.html and figures/NN-name.svg. `get_path` maps each of those names to its path."""
    figure_numbers = count(1)

    def render_element(element: ReportElement) -> Any:
        if isinstance(element, Link):
            return element
        if isinstance(element, str):
            return sanitize_text(element)
        if isinstance(element, pd.DataFrame):
            return _format_table(element)
        number = next(figure_numbers)
        file_name = f"figures/{number:02}-{re.sub(r'[^A-Za-z0-9]+', '-', element.name)[-60:].strip('-')}.svg"
        get_path(file_name).write_text(element.svg + "\n", encoding="utf-8")
        return {"number": number, "caption": sanitize_text(element.caption), "svg": element.svg}

    def render_section(section: Section) -> dict[str, Any]:
        element_groups = [
            (element_type.__name__, list(map(render_element, elements)))
            for element_type, elements in groupby(section.elements, type)
        ]
        return {"title": sanitize_text(section.title) if section.trait else "", "element_groups": element_groups}

    # A trait's sections form one chapter, at the position of the first. Any other section is a chapter alone.
    sections_by_chapter: dict[object, list[Section]] = {}
    for index, section in enumerate(sections):
        sections_by_chapter.setdefault(index if section.trait is None else section.trait, []).append(section)
    chapters = [
        {
            "title": sanitize_text(chapter_sections[0].trait or chapter_sections[0].title),
            "sections": list(map(render_section, chapter_sections)),
        }
        for chapter_sections in sections_by_chapter.values()
    ]
    source = resources.files("ooc.report").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    context = {"title": sanitize_text(title), "subtitle": sanitize_text(subtitle), "chapters": chapters}
    get_path("report.html").write_text(template.render(context, version=__version__), encoding="utf-8")
