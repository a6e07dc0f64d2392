"""Validate the encoding of the FORMAT fields in BCF records.

htslib does not validate the sample count or the value types of a record. Reading a non-numeric field makes it abort
the process, and cyvcf2 does not expose the type beforehand.
"""

import struct
from collections.abc import Collection
from typing import Any

from ooc.errors import InputError
from ooc.formats.genotypes.record_scan import Record, RecordSyntax
from ooc.formats.genotypes.vcf.htslib import open_decompressed

_MAGIC = b"BCF"
_VALUE_BYTES = {0: 0, 1: 1, 2: 2, 3: 4, 5: 4, 7: 1}  # by type code: none, three integers, float, character
_TYPE_CODES = {"Integer": (1, 2, 3), "Float": (5,)}
_LONG_VECTOR = 15  # the length follows as a typed integer
_RECORD_PREFIX = struct.Struct("<II20xI")  # byte counts of the site and the genotypes; sample and field counts
_LENGTH_FIELDS_BYTES = 8


def is_bcf(path: str) -> bool:
    """Return whether the content of `path` is BCF, whatever its name."""
    with open_decompressed(path) as file:
        return file.read(len(_MAGIC)) == _MAGIC


def _read_typed_integer(data: bytes, offset: int) -> tuple[int, int]:
    """Return the typed integer at `offset` in `data`, and the offset after it."""
    stop = offset + 1 + _VALUE_BYTES[data[offset] & 15]
    return int.from_bytes(data[offset + 1 : stop], "little"), stop


def _get_allowed_types(header: Any, field_names: Collection[str]) -> dict[int, tuple[int, ...]]:
    """Map the dictionary index of each of `field_names` in the cyvcf2 `header` to the type codes it may have."""
    allowed_types = {}
    for line in header.header_iter():
        keys = line.info(extra=True)
        if keys.get("HeaderType") == "FORMAT" and keys.get("ID") in field_names:
            declared_type = "Integer" if keys["ID"] == "GT" else keys.get("Type")
            allowed_types[int(keys[b"IDX"])] = _TYPE_CODES.get(declared_type, ())
    return allowed_types


def _has_allowed_types(
    data: bytes, offset: int, field_count: int, sample_count: int, allowed_types: dict[int, tuple[int, ...]]
) -> bool:
    """Return whether the `field_count` fields from `offset` in `data` have values of their `allowed_types`."""
    for _ in range(field_count):
        key, offset = _read_typed_integer(data, offset)
        length, type_code = divmod(data[offset], 16)
        offset += 1
        if length == _LONG_VECTOR:
            length, offset = _read_typed_integer(data, offset)
        if key in allowed_types and (not length or type_code not in allowed_types[key]):
            return False
        offset += sample_count * length * _VALUE_BYTES[type_code]
    return offset <= len(data)


def list_header_ids(header: Any, line_type: str) -> dict[int, str]:
    """Map the dictionary index of each line of `line_type`, such as "CONTIG", in the cyvcf2 `header` to its ID."""
    lines = (line.info(extra=True) for line in header.header_iter())
    return {int(keys[b"IDX"]): keys["ID"] for keys in lines if keys.get("HeaderType") == line_type and b"IDX" in keys}


def remove_genotypes(data: bytes) -> bytes:
    """Return the valid record `data` without its FORMAT fields."""
    site_bytes, *_ = _RECORD_PREFIX.unpack_from(data)
    site = bytearray(data[: _LENGTH_FIELDS_BYTES + site_bytes])
    site[4:_LENGTH_FIELDS_BYTES] = bytes(4)
    site[_RECORD_PREFIX.size - 1] = 0  # the number of fields
    return bytes(site)


class EncodingChecker:
    """Checks that records hold `field_names` as the cyvcf2 `header` declares them, for all samples."""

    def __init__(self, header: Any, field_names: Collection[str]) -> None:
        self._allowed_types = _get_allowed_types(header, field_names)
        self._sample_count = len(header.samples)

    def is_valid(self, data: bytes) -> bool:
        try:
            site_bytes, _, counts = _RECORD_PREFIX.unpack_from(data)
            offset = _LENGTH_FIELDS_BYTES + site_bytes
            field_count, sample_count = divmod(counts, 1 << 24)
            return (
                offset >= _RECORD_PREFIX.size
                and sample_count == self._sample_count
                and _has_allowed_types(data, offset, field_count, sample_count, self._allowed_types)
            )
        except LookupError, struct.error:
            return False

    def check_record(self, syntax: RecordSyntax, record: Record) -> None:
        """Raise InputError unless `record` is valid."""
        if not self.is_valid(record.data):
            raise InputError(
                f"{syntax.format_location(record)} is damaged, or the header declares its genotypes "
                f"with another type: they must be numbers for {self._sample_count:,} samples."
            )
