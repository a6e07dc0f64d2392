"""Open VCF and BCF with cyvcf2, and translate its exceptions into errors that name the file and the record."""

import io
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import cyvcf2
from xopen import xopen

from ooc.errors import InputError

_BGZF_EOF_MARKER = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")


def check_eof_marker(path: str) -> None:
    """Raise EOFError if `path` is BGZF without its EOF marker: truncation between blocks shows no other symptom."""
    with Path(path).open("rb") as file:
        header = file.read(16)
        file.seek(max(0, file.seek(0, io.SEEK_END) - len(_BGZF_EOF_MARKER)))
        is_bgzf = header[:4] == _BGZF_EOF_MARKER[:4] and header[10:] == _BGZF_EOF_MARKER[10:16]
        if is_bgzf and file.read() != _BGZF_EOF_MARKER:
            raise EOFError


@contextmanager
def open_decompressed(path: str) -> Iterator[IO[bytes]]:
    """Open `path` as bytes, decompressing it if it is compressed."""
    # Hide the file name, so that xopen detects the format by content: browsers decompress downloads but keep .gz.
    with os.fdopen(os.open(path, os.O_RDONLY), "rb") as raw_file, xopen(raw_file, "rb", threads=0) as file:
        yield file


def parse_format_ids(header: str) -> set[str]:
    """Return the IDs of the `##FORMAT` lines in `header`. A line's keys may come in any order."""
    lines = re.findall(r"^##FORMAT=\s*<(.*)", header, re.MULTILINE)
    unquoted_lines = (re.sub(r'"(?:[^"\\]|\\.)*"?', "", line) for line in lines)
    return {match[1] for line in unquoted_lines if (match := re.search(r"(?:^|,)\s*ID\s*=\s*([\w.]+)", line))}


def open_records(path: str) -> Any:
    """Return a cyvcf2 reader of `path`."""
    cyvcf2.cyvcf2.set_htslib_log_level(0)  # htslib would print each error in addition to the InputError
    try:
        return cyvcf2.VCF(path)
    except Exception:  # cyvcf2 raises the base class
        raise InputError(f"{path} is truncated, or its header cannot be read.") from None


def iterate_records(file: Any, format_error: Callable[[int], str]) -> Iterator[Any]:
    """Yield the records of the cyvcf2 `file`, then close it. On failure, raise `InputError(format_error(index))`."""
    record_index = 0
    try:
        for record in file:
            yield record
            record_index += 1
    except Exception:
        raise InputError(format_error(record_index)) from None
    finally:
        file.close()
