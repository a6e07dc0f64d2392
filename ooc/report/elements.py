"""The elements of a report. All text is unescaped: `write_page` escapes it."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True)
class Figure:
    """An SVG plot from `ooc.report.charts`, with its caption."""

    name: str  # used in the name of the SVG file
    caption: str
    svg: str


@dataclass(frozen=True)
class Link:
    """A paragraph that starts with a link to another page of the same run."""

    name: str
    page: str  # relative path
    text: str  # follows the link


type ReportElement = str | pd.DataFrame | Figure | Link  # a string is a paragraph


@dataclass(frozen=True)
class Section:
    title: str
    elements: Sequence[ReportElement]
    trait: str | None = None  # if set, the section is part of that trait's chapter
