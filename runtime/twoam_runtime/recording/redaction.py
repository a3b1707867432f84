"""Keeps secrets out of recordings and reports, which get passed around.

A plug-in may take a password under any name and in any form. So a value of the config is kept only where twoam itself
gives it its meaning, and every other is also taken out of the texts that could quote it.
"""

import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from twoam_runtime.recording.format import Header

T = TypeVar("T")

HIDDEN = "(hidden)"
SHORTEST_VALUE, SHORTEST_PIECE = 4, 6
"""Anything shorter would be found in every text by chance."""

_OWN_TABLES = ("limits", "pacing", "teaching", "console", "recording")
_OWN_KEYS = {
    "policy": ("bundle", "engine", "threads", "timeout_s"),
    "agent": ("instruction", "hints", "timeout_s"),
}
_OWN_ROBOTS, _OWN_CAMERAS = ("franka", "libero", "ideal"), ("usb", "realsense", "csi", "video")
_VLM_KEYS = ("model", "dialect", "instruction")
_FREE_TEXT = ("text", "reason", "fault", "robot_fault", "outages", "memory", "result")
"""The fields of a step that hold the words of a peer or a plug-in."""
_URL = re.compile(r"\b([a-z][a-z0-9+]{0,15}://)\S*[^\s.,;:'\"`]", re.IGNORECASE)
_PLAIN_ADDRESS = re.compile(r"[a-z]+://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?", re.IGNORECASE)
_IP_ADDRESS = re.compile(r"\d+(\.\d+){3}")


class Redactor:
    def __init__(self, header: Header) -> None:
        self._secrets: set[str] = set()
        config = {name: self._table(name, table, header.agent) for name, table in header.config.items()}
        # What is recorded anyway, such as a camera's name, is no secret where a hidden value repeats it.
        longest_first = sorted(
            self._secrets - set(_leaves([config, header.rules.contract.cameras])), key=len, reverse=True
        )
        self._quoted = re.compile("|".join(map(re.escape, [HIDDEN, *longest_first])))
        texts = {name: self.text(getattr(header, name)) for name in ("robot", "agent", "policy")}
        self.header = replace(header, config=config, **texts)

    def text(self, text: str) -> str:
        """Without the hidden values, and without any address that is more than a host and a port."""
        text = self._quoted.sub(HIDDEN, text)
        return _URL.sub(lambda url: url[0] if _PLAIN_ADDRESS.fullmatch(url[0]) else url[1] + HIDDEN, text)

    def __call__(self, value: T, is_text: bool = False) -> T:
        """A step, or a part of one. Commands stay whole, since a replay gives them to the policy again."""
        result: Any = value
        if isinstance(value, msgspec.Struct):
            fields = {name: self(getattr(value, name), name in _FREE_TEXT) for name in value.__struct_fields__}
            result = replace(value, **fields)
        elif isinstance(value, dict):
            result = {key: self(item, is_text) for key, item in value.items()}
        elif isinstance(value, tuple):
            result = tuple(self(item, is_text) for item in value)
        elif isinstance(value, str) and is_text:
            result = self.text(value)
        return result

    def _table(self, name: str, table: Any, agent: str) -> Any:
        if name in _OWN_TABLES or table is None:
            return table
        if not isinstance(table, dict):
            return self._hide(table)
        if name == "robot":
            return self._device(table, "name", _OWN_ROBOTS)
        if name == "cameras":
            return {camera: self._device(options, "kind", _OWN_CAMERAS) for camera, options in table.items()}
        if name not in _OWN_KEYS:
            return self._hide(table)
        peer_key = "name" if name == "agent" else "address"
        peer = str(table.get(peer_key))
        is_plain = "://" not in peer or _PLAIN_ADDRESS.fullmatch(peer) is not None
        rest = {key: value for key, value in table.items() if key != "options"}
        is_openpi = name == "policy" and peer.lower().startswith("openpi")  # Only then is its table checked.
        kept = self._options(rest, _OWN_KEYS[name] + (peer_key,) * is_plain + ("openpi",) * is_openpi)
        if "options" in table:
            kept["options"] = self._options(table["options"], _VLM_KEYS * (agent == "vlm"), numbers=agent == "vlm")
        return kept

    def _device(self, table: Any, key: str, own: tuple[str, ...]) -> Any:
        return self._options(table, (key,), isinstance(table, dict) and str(table.get(key)).strip().lower() in own)

    def _options(self, table: Any, safe_keys: tuple[str, ...], numbers: bool = False) -> Any:
        """`numbers` are safe in the options of twoam's own. In a plug-in's, one may be a PIN."""
        if not isinstance(table, dict):
            return self._hide(table)
        return {
            key: value if key in safe_keys or value is None or (numbers and _is_numbers(value)) else self._hide(value)
            for key, value in table.items()
        }

    def _hide(self, value: Any) -> str:
        for text in _leaves(value):
            pieces = re.split(r"[\s:/@?&=]+", text)  # An error may quote only a URL's password, or a header's token.
            pieces = [piece for piece in pieces if len(piece) >= SHORTEST_PIECE and not _IP_ADDRESS.fullmatch(piece)]
            self._secrets.update([text] * (len(text) >= SHORTEST_VALUE), pieces)
        return HIDDEN


def _is_numbers(value: Any) -> bool:
    return all(map(_is_numbers, value)) if isinstance(value, list | tuple) else isinstance(value, int | float)


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value)
