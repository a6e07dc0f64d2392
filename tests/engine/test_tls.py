"""The patch in `ooc.engine.tls`, which importing the worker module applies."""

import asyncio
import socket
import struct
import time

import pytest
from distributed import Security
from distributed.comm import CommClosedError, connect, listen

import ooc.engine.cluster.worker  # noqa: F401


def test_tls_patch_isolates_a_broken_connection():
    async def run_scenario():
        security = Security.temporary()
        accepted = asyncio.Queue()
        connection_arguments = security.get_connection_args("client")
        async with listen("tls://127.0.0.1:0", accepted.put, **security.get_listen_args("scheduler")) as listener:
            broken = await connect(listener.contact_address, **connection_arguments)
            broken_peer = await accepted.get()
            healthy = await connect(listener.contact_address, **connection_arguments)
            healthy_peer = await accepted.get()
            broken_peer.stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            broken_peer.abort()
            time.sleep(0.1)  # blocks the event loop, which would otherwise detect the reset
            with pytest.raises(CommClosedError):
                await broken.write("lost")
                await broken.read()
            pending_read = asyncio.ensure_future(healthy.read())
            await asyncio.sleep(0.05)
            await healthy_peer.write("hello")
            assert await pending_read == "hello"
            for connection in (broken, healthy, healthy_peer):
                connection.abort()

    asyncio.run(run_scenario())
