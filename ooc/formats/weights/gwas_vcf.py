"""GWAS-VCF: summary statistics in the FORMAT fields of a VCF, with one sample column per trait."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ooc.errors import InputError
from ooc.formats.text.table_reader import Table

_FIXED_HEADINGS = ["CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT"]
_FIELDS = ("ES", "SE", "LP", "AF", "SS", "NC", "EZ")
_ALT_INDEX = _FIXED_HEADINGS.index("ALT")
_FORMAT_INDEX = _FIXED_HEADINGS.index("FORMAT")


def is_vcf(table: Table) -> bool:
    """Return whether `table` has the fixed columns of a VCF and at least one sample column."""
    headings = [heading.lstrip("#") for heading in table.columns]
    return headings[: len(_FIXED_HEADINGS)] == _FIXED_HEADINGS and len(headings) > len(_FIXED_HEADINGS)


def _take_elements(lists: pa.Array, list_indices: np.ndarray, element_indices: np.ndarray) -> pa.Array:
    """Return lists[list_indices[k]][element_indices[k]] for each k, or "." where that list has no such element."""
    offsets = lists.offsets.to_numpy()
    indices = offsets[list_indices] + element_indices
    is_absent = (element_indices < 0) | (indices >= offsets[list_indices + 1])
    return lists.values.take(pa.array(indices, mask=is_absent)).fill_null(".")


class GwasVcfTable(Table):
    """A GWAS-VCF as a flat table: a row per ALT allele, and a column per FORMAT field and trait.

    A trait's ES is in the column named after the trait. The other fields are read only if there is one trait,
    in the file or in `trait_names`.
    """

    def __init__(self, vcf: Table, trait_names: Sequence[str] | None = None) -> None:
        self.name = vcf.name
        self._vcf = vcf
        trait_indices = [*map(vcf.get_column_index, trait_names or ())] or range(_FORMAT_INDEX + 1, len(vcf.columns))
        vcf.load_columns([*range(_ALT_INDEX + 1), _FORMAT_INDEX, *trait_indices])
        formats = pc.dictionary_encode(vcf.read_text(_FORMAT_INDEX))
        self._format_keys = [format_.split(":") for format_ in formats.dictionary.to_pylist()]
        if len(formats) and not any("ES" in keys for keys in self._format_keys):
            raise InputError(f"{vcf.name} is a VCF without the FORMAT field ES, so it has no column of weights.")

        alts = pc.split_pattern(vcf.read_text(_ALT_INDEX), ",")
        self._records = pc.list_parent_indices(alts).to_numpy()
        self._alt_indices = np.arange(len(self._records)) - alts.offsets.to_numpy()[self._records]
        self._format_codes = formats.indices.to_numpy()[self._records]
        cells = [vcf.read_text(index).take(self._records) for index in range(_ALT_INDEX)] + [alts.flatten()]
        self.columns = _FIXED_HEADINGS[: _ALT_INDEX + 1]
        self.weight_indices = []
        for index in trait_indices:
            fields = pc.split_pattern(vcf.read_text(index), ":")
            self.weight_indices.append(len(cells))
            for key in _FIELDS if len(trait_indices) == 1 else ["ES"]:
                if key == "ES" or any(key in keys for keys in self._format_keys):
                    self.columns.append(vcf.columns[index] if key == "ES" else key)
                    cells.append(self._extract_field(fields, key))
        self._cells = dict(enumerate(cells))

    def _extract_field(self, fields: pa.Array, key: str) -> pa.Array:
        """Return the value of the FORMAT field `key` for each row, from one sample's split `fields`."""
        key_indices = np.array([keys.index(key) if key in keys else -1 for keys in self._format_keys], np.int64)
        values = _take_elements(fields, self._records, key_indices[self._format_codes])
        return _take_elements(pc.split_pattern(values, ","), np.arange(len(values)), self._alt_indices)

    def load_columns(self, columns: Iterable[str | int]) -> None:
        """Do nothing: the constructor loads every column."""

    def format_location(self, *row_indices: int) -> str:
        return self._vcf.format_location(*(int(self._records[index]) for index in row_indices))
