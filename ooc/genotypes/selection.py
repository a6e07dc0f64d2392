"""Resolve the arguments of `Genotypes.select` to indices. The ID tables are fetched only when IDs are given."""

from collections.abc import Callable, Collection

import numpy as np
import pandas as pd

from ooc.errors import InputError

type Selector = slice | str | Collection[str] | Collection[int] | np.ndarray | pd.DataFrame


def _find_positional_indices(selector: Selector, length: int) -> np.ndarray | None:
    """Return the indices of a slice, mask or integer `selector`, or None if it holds IDs."""
    if isinstance(selector, slice):
        return np.arange(length)[selector]
    if isinstance(selector, str | set | frozenset | pd.DataFrame):
        return None
    array = np.asarray(selector)
    if not array.size:
        return np.arange(0)
    return None if array.dtype.kind in "OUT" else np.arange(length)[array]


def _list_ids(selector: Selector) -> pd.Index:
    if isinstance(selector, str):
        selector = [selector]
    return pd.Index(sorted(selector) if isinstance(selector, set | frozenset) else selector).astype("str")


def _require_ids(ids: pd.Index, known_ids: pd.Index | pd.Series, axis_name: str) -> None:
    """Raise InputError unless all `ids` are in `known_ids`. `axis_name` is "sample" or "variant"."""
    unknown_ids = ids[~ids.isin(known_ids)]
    if len(unknown_ids):
        raise InputError(f"{len(unknown_ids):,} {axis_name} IDs are not in the genotypes, such as {unknown_ids[0]!r}.")


def find_sample_indices(selector: Selector, length: int, get_samples: Callable[[], pd.DataFrame]) -> np.ndarray:
    """Return the indices of the samples in `selector`, in its order, among `length` samples."""
    if (indices := _find_positional_indices(selector, length)) is not None:
        return indices
    if isinstance(selector, pd.DataFrame):
        if "IID" not in selector:
            raise InputError("A DataFrame of samples needs the column IID.")
        columns = [name for name in ("FID", "IID") if name in selector]
        ids = pd.MultiIndex.from_frame(selector[columns].astype("str"))
        known_ids = pd.MultiIndex.from_frame(get_samples()[columns])
    else:
        ids = _list_ids(selector)
        known_ids = pd.Index(get_samples()["IID"])
    _require_ids(ids, known_ids, "sample")
    indices = known_ids.get_indexer_for(ids)
    if len(indices) > len(ids):
        shared_id = ids[ids.isin(known_ids[known_ids.duplicated()])][0]
        raise InputError(f"Several samples have the IID {shared_id!r}. Select with a DataFrame of FID and IID.")
    return indices


def find_variant_indices(selector: Selector, length: int, get_variants: Callable[[], pd.DataFrame]) -> np.ndarray:
    """Return the indices of the variants in `selector`, among `length`. IDs select every variant that has one."""
    if (indices := _find_positional_indices(selector, length)) is not None:
        return indices
    if isinstance(selector, pd.DataFrame):
        if "id" not in selector:
            raise InputError("A DataFrame of variants needs the column id.")
        selector = selector["id"]
    ids = _list_ids(selector)
    known_ids = get_variants()["id"]
    _require_ids(ids, known_ids, "variant")
    return np.flatnonzero(known_ids.isin(ids))
