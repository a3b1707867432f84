"""Six Feetech STS3215 servos on a pseudo-terminal, which speak their serial protocol and are at once at their goals."""

import os
import pty
import select
import struct
import threading
import tty

PING, READ, WRITE, SYNC_READ, SYNC_WRITE = 1, 2, 3, 0x82, 0x83
MODEL, RANGE, TORQUE, GOAL, POSITION = 3, 9, 40, 42, 56
LOW, HIGH = 1024, 3072


class Servos:
    def __init__(self):
        self.registers = {id: bytearray(128) for id in range(1, 7)}
        for table in self.registers.values():
            struct.pack_into("<H", table, MODEL, 777)
            struct.pack_into("<HH", table, RANGE, LOW, HIGH)
            struct.pack_into("<H", table, POSITION, 2048)
        self.powered, self.goals, self._open = True, 0, True
        self._line, self._port = pty.openpty()
        tty.setraw(self._port)
        self.port = os.ttyname(self._port)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def positions(self):
        return [struct.unpack_from("<H", table, POSITION)[0] for table in self.registers.values()]

    @property
    def have_torque(self):
        return all(table[TORQUE] for table in self.registers.values())

    def close(self):
        self._open = False
        self._thread.join()
        os.close(self._line), os.close(self._port)

    def _serve(self):
        heard = b""
        while self._open:
            if select.select([self._line], [], [], 0.05)[0]:
                heard += os.read(self._line, 4096)
            while len(heard) > 3 and len(heard) >= (size := 4 + heard[3]):
                packet, heard = heard[:size], heard[size:]
                assert packet[:2] == b"\xff\xff" and sum(packet[2:]) % 256 == 255
                if self.powered:
                    self._obey(packet[2], packet[4], packet[5:-1])

    def _obey(self, id, instruction, data):
        if instruction == SYNC_WRITE:
            for start in range(2, len(data), 1 + data[1]):
                self._write(data[start], data[0], data[start + 1 : start + 1 + data[1]])
        elif instruction in (READ, SYNC_READ):
            for each in data[2:] or [id]:
                self._answer(each, self.registers[each][data[0] : data[0] + data[1]])
        else:
            assert instruction in (PING, WRITE)
            if data:
                self._write(id, data[0], data[1:])
            self._answer(id, b"")

    def _write(self, id, address, values):
        self.registers[id][address : address + len(values)] = values
        if address == GOAL:
            self.goals += 1
            self.registers[id][POSITION : POSITION + 2] = values

    def _answer(self, id, data):
        body = bytes([id, len(data) + 2, 0, *data])
        os.write(self._line, b"\xff\xff" + body + bytes([~sum(body) % 256]))
