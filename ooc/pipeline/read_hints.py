"""Derive the hints for reading a genotype matrix from a job's options and model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from ooc.errors import InputError
from ooc.formats.genotypes.genotype_file import DIPLOID
from ooc.formats.genotypes.read_hints import ExpectedIds, ReadHints
from ooc.formats.text.table_reader import open_table
from ooc.options.groups import JobOptions
from ooc.pipeline.variant_scope import find_variant_scope

_ID_COLUMN_COUNT = 2  # leading columns of a table that are searched for IDs


def _list_leading_cells(source: Any) -> set[str]:
    """Return the cells that may be IDs in the table `source`: a regular file, a pandas object, or else nothing."""
    if hasattr(source, "iloc"):
        frame = source.reset_index().iloc[:, : _ID_COLUMN_COUNT + 1]
        return set(frame.astype("str").to_numpy().ravel())
    # A pipe can be read only once.
    if not isinstance(source, str) or not Path(source).is_file():
        return set()
    try:
        table = open_table(source, lambda _: 0)
        indices = range(min(_ID_COLUMN_COUNT, len(table.columns)))
        table.load_columns(indices)
    except InputError:
        return set()  # the table's own reader reports the error, with its header
    return {cell for index in indices for cell in table.read_text(index).to_pylist()}


def build_read_hints(
    options: JobOptions,
    model_ploidy: int = DIPLOID,
    get_queries: Callable[[], Sequence[pd.DataFrame]] = tuple,
) -> ReadHints:
    """Return the hints for a job with `options`, which applies a model of `model_ploidy`, if any.

    `get_queries` returns the variant tables of the model or the weights, as `find_variant_scope` takes them.
    """

    def get_expected_ids() -> ExpectedIds:
        query_ids = {variant_id for query in get_queries() for variant_id in query["id"]}
        return ExpectedIds(_list_leading_cells(getattr(options, "pheno", None)), query_ids)

    return ReadHints(
        options.ploidy,
        None if model_ploidy == DIPLOID else model_ploidy,
        get_expected_ids,
        get_scope=lambda: find_variant_scope(options, get_queries()),
    )
