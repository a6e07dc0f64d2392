"""Translation of I/O, decompression and decoding errors to InputError."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ooc.errors import InputError

UTF8_CONVERSION_HINT = (
    "Save it as UTF-8: in a spreadsheet, choose Save As 'CSV UTF-8'; in a shell, run "
    "`iconv -f ENCODING -t UTF-8`, where ENCODING is, for example, WINDOWS-1252 or UTF-16."
)


@contextmanager
def translate_read_errors(path: str) -> Iterator[None]:
    """Convert errors of the operating system, decompressors and text decoder to an InputError that names `path`."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (found byte 0x{error.object[error.start]:02x}). {UTF8_CONVERSION_HINT}"
        ) from error
    except EOFError as error:
        raise InputError(f"{path} is truncated. Copy or download it again.") from error
    except Exception as error:
        # Each decompressor defines its own exception class, and xopen selects one at run time.
        if isinstance(error, OSError) or re.search("zlib|zstd|lzma|isal", repr(type(error)).lower()):
            raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error
        raise
