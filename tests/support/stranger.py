"""A server that is not twoam's: openpi's exchange, with its own codec."""

import threading
from contextlib import contextmanager, suppress

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

codec = pytest.importorskip("openpi_client.msgpack_numpy")


@contextmanager
def stranger(infer, metadata=None):
    def handle(websocket):
        with suppress(ConnectionClosed):
            websocket.send(codec.packb(metadata or {}))
            for frame in websocket:
                reply = infer(codec.unpackb(frame))
                websocket.send(reply if isinstance(reply, str) else codec.packb(reply))

    with serve(handle, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"openpi://127.0.0.1:{server.socket.getsockname()[1]}"
