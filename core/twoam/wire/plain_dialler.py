"""A client's socket without keys, and so always to this machine."""

import math
import select
import socket
import time
from contextlib import ExitStack

from twoam.wire import zmtp
from twoam.wire.address import Address
from twoam.wire.channel import Channel
from twoam.wire.dialler import HANDSHAKE_S, REDIAL_S, Broken, Dialler


class PlainDialler(Dialler):
    _channel: Channel
    _dialled_s: float
    _poller: "select.poll"

    def __init__(self, address: Address) -> None:
        self._address, self._buffer = address, bytearray()
        self._dial()

    def allocate(self, size: int) -> bytearray:
        if len(self._buffer) != size:
            self._buffer = bytearray(size)
        return self._buffer

    def send(self, frame: bytearray) -> bool:
        return self._channel.ready and self._channel.write(zmtp.encode([], frame))

    def receive(self, wait_s: float, sending: bool) -> memoryview | None:
        if not self._channel.open:
            time.sleep(min(wait_s, REDIAL_S))
            if time.monotonic() - self._dialled_s >= REDIAL_S:
                self._dial()
        elif self._poller.poll(math.ceil(1000 * (min(wait_s, REDIAL_S) if sending else wait_s))):
            return self._read()
        elif not self._channel.ready and time.monotonic() - self._dialled_s >= HANDSHAKE_S:
            self._channel.close()
        return None

    def answered(self) -> None:
        pass  # The buffer is free as soon as it is sent.

    def close(self) -> None:
        self._channel.close()

    def _dial(self) -> None:
        family, place = self._address.for_socket()
        with ExitStack() as stack:
            stream = stack.enter_context(socket.socket(family))
            stream.setblocking(False)
            stream.connect_ex(place)  # The first read finds out.
            stack.pop_all()
        self._channel, self._dialled_s = Channel(stream, "DEALER"), time.monotonic()
        self._poller = select.poll()
        self._poller.register(stream, select.POLLIN)

    def _read(self) -> memoryview | None:
        try:
            message = self._channel.receive()
        except OSError as error:
            self._channel.close()
            if (refused := isinstance(error, zmtp.Mismatch)) or self._channel.ready:
                raise Broken(refused) from None
            return None
        return message[1] if message else None
