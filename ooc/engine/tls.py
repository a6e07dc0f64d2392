"""A patch, applied on import, that keeps one broken TLS connection from breaking the others. Dask processes preload it.

From OpenSSL 3.4, a broken pipe stays in the thread's error queue, and Python then reports it for the next read on any
connection (python/cpython#148594). Dask handles all of a process's connections on one thread.
"""

import contextlib
import ssl

from tornado.iostream import IOStream, SSLIOStream

IS_AFFECTED = ssl.OPENSSL_VERSION_INFO >= (3, 4)
_SSL_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _close_and_clear_errors(stream: SSLIOStream) -> None:
    with contextlib.suppress(ssl.SSLError):
        _SSL_CONTEXT.set_ciphers("nonexistent")  # Python clears the error queue when this call fails
    IOStream.close_fd(stream)


if IS_AFFECTED:
    SSLIOStream.close_fd = _close_and_clear_errors  # type: ignore[method-assign, assignment]
