"""Random access to BGZF, the blocked gzip of bgzip and BCF."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import deflate

from ooc.formats.genotypes.vcf import htslib

_BLOCK_HEADER = struct.Struct("<4s6x6sH")  # gzip's magic and flags; the extra field's header; the block's size less 1
_MAGIC = b"\x1f\x8b\x08\x04"
_EXTRA_FIELD = b"\x06\x00BC\x02\x00"
_MAX_BLOCK_BYTES = 1 << 16


class ByteStream(Protocol):
    """Decompressed bytes. The offsets of `tell` increase along the file, but need not count bytes."""

    def read(self, byte_count: int, /) -> bytes: ...
    def readline(self, max_byte_count: int, /) -> bytes: ...
    def tell(self) -> int: ...
    def seek(self, offset: int, /) -> object: ...


def _parse_block_size(header: bytes) -> int | None:
    """Return the compressed size of the block that starts with `header`, or None if that is not a BGZF block."""
    if len(header) < _BLOCK_HEADER.size:
        return None
    magic, extra_field, size = _BLOCK_HEADER.unpack_from(header)
    return size + 1 if (magic, extra_field) == (_MAGIC, _EXTRA_FIELD) else None


class BgzfStream:
    """A `ByteStream` with virtual offsets: a block's offset in the file << 16 | an offset in its decompressed data."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._block_offset = -1
        self._next_block_offset = 0
        self._data = b""
        self._position = 0

    def _load_block(self, block_offset: int) -> bool:
        """Decompress the block at `block_offset`. Return False at the end of the file."""
        header = os.pread(self._descriptor, _BLOCK_HEADER.size, block_offset)
        self._block_offset = self._next_block_offset = block_offset
        self._data = b""
        self._position = 0
        if not header:
            return False
        if (size := _parse_block_size(header)) is None:
            raise OSError(f"there is no BGZF block at byte {block_offset:,}")
        block = os.pread(self._descriptor, size, block_offset)
        if len(block) < size:
            raise EOFError
        data_bytes = int.from_bytes(block[-4:], "little")
        try:
            if data_bytes > _MAX_BLOCK_BYTES:
                raise deflate.DeflateError(f"it claims {data_bytes:,} bytes")
            self._data = bytes(deflate.gzip_decompress(block)) if data_bytes else b""
        except (deflate.DeflateError, ValueError) as error:
            raise OSError(f"the BGZF block at byte {block_offset:,} is damaged ({error})") from error
        self._next_block_offset += size
        return True

    def _advance_to_data(self) -> bool:
        """Move past exhausted and empty blocks. Return False at the end of the file."""
        while self._position == len(self._data):
            if not self._load_block(self._next_block_offset):
                return False
        return True

    def _read_parts(self, byte_count: int, stops_at_newline: bool) -> bytes:
        parts = []
        while byte_count and self._advance_to_data():
            stop = min(self._position + byte_count, len(self._data))
            line_stop = self._data.find(b"\n", self._position, stop) + 1 if stops_at_newline else 0
            parts.append(self._data[self._position : line_stop or stop])
            self._position = line_stop or stop
            byte_count = 0 if line_stop else byte_count - len(parts[-1])
        return b"".join(parts)

    def read(self, byte_count: int, /) -> bytes:
        return self._read_parts(byte_count, stops_at_newline=False)

    def readline(self, max_byte_count: int, /) -> bytes:
        return self._read_parts(max_byte_count, stops_at_newline=True)

    def tell(self) -> int:
        """Return the virtual offset of the next byte. Between blocks, it is always in the later one."""
        self._advance_to_data()
        return self._block_offset << 16 | self._position

    def seek(self, offset: int, /) -> None:
        if offset >> 16 != self._block_offset:
            self._load_block(offset >> 16)
        if offset & 0xFFFF > len(self._data):
            raise OSError(f"the BGZF block at byte {offset >> 16:,} has no offset {offset & 0xFFFF}")
        self._position = offset & 0xFFFF


@contextmanager
def open_stream(path: str) -> Iterator[ByteStream]:
    """Open `path` as decompressed bytes. Seeking is fast in BGZF and in uncompressed files, and otherwise reads on."""
    with Path(path).open("rb", buffering=0) as file:
        if _parse_block_size(file.read(_BLOCK_HEADER.size)):
            yield BgzfStream(file.fileno())
            return
    with htslib.open_decompressed(path) as stream:
        yield stream
