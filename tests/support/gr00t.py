"""GR00T's client, which is not on PyPI."""

import io

import msgpack
import numpy as np
import pytest
import zmq

from support.serving import PATIENCE_S

msgpack_numpy = pytest.importorskip("msgpack_numpy")


def npy_encode(array):
    np.save(file := io.BytesIO(), array)
    return {"__ndarray_class__": True, "as_npy": file.getvalue()}


def npy_decode(value):
    return np.load(io.BytesIO(value["as_npy"])) if "__ndarray_class__" in value else value


NPY, MSGPACK_NUMPY = (npy_encode, npy_decode), (msgpack_numpy.encode, msgpack_numpy.decode)


def call_gr00t(address, request, codec=MSGPACK_NUMPY):
    """Its exchange, with either of its array codecs."""
    with zmq.Context.instance().socket(zmq.REQ) as socket:
        socket.linger, socket.rcvtimeo = 0, 1000 * PATIENCE_S
        socket.connect(address)
        socket.send(msgpack.packb(request, default=codec[0]))
        reply = msgpack.unpackb(socket.recv(), object_hook=codec[1])
    if isinstance(reply, dict) and "error" in reply:
        raise RuntimeError(reply["error"])
    return reply
