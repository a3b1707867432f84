"""Entries as messages in Foxglove's schemas, which Foxglove and Rerun can draw."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from foxglove_schemas_protobuf.CompressedImage_pb2 import CompressedImage
from foxglove_schemas_protobuf.ImageAnnotations_pb2 import ImageAnnotations
from foxglove_schemas_protobuf.Log_pb2 import Log
from foxglove_schemas_protobuf.PoseInFrame_pb2 import PoseInFrame
from foxglove_schemas_protobuf.PosesInFrame_pb2 import PosesInFrame
from foxglove_schemas_protobuf.RawImage_pb2 import RawImage
from PIL import Image, ImageColor

from twoam.images import jpeg
from twoam.messages import POINT_RANGE, STATE_DIM, Array, Command
from twoam.prompt import command_text
from twoam.spec import Contract
from twoam.video import HINT_COLOURS
from twoam_runtime.recording.format import EXACT_TOPICS, VIEW_TOPICS, Entry

_LEVELS = {"fault": Log.ERROR, "hold": Log.WARNING, "notice": Log.WARNING, "operator": Log.INFO}


class Translator:
    def __init__(self, contract: Contract) -> None:
        self._contract = contract
        self._command: Command | None = None
        self._memory: tuple[str, ...] = ()

    def messages(self, entry: Entry, time_ns: int) -> Iterator[tuple[str, Any]]:
        """Each topic with its message."""
        inputs, outputs, frame = entry.record.inputs, entry.record.outputs, self._contract.frame
        stamp: Any = {"seconds": time_ns // 10**9, "nanos": time_ns % 10**9}
        if entry.views is not None:
            for name, topic, exact, image in zip(
                self._contract.cameras, VIEW_TOPICS, EXACT_TOPICS, entry.views, strict=True
            ):
                yield topic, CompressedImage(timestamp=stamp, frame_id=name, format="jpeg", data=jpeg(image))
                if outputs.ask_policy is not None:
                    yield exact, _raw(image, name, stamp)
            yield "/hints", _hints(outputs.command, entry.views[0], stamp)
        if not outputs.paused:
            yield "/pose", PoseInFrame(timestamp=stamp, frame_id=frame, pose=_pose(inputs.state))
            if outputs.target is not None:
                yield "/target", PoseInFrame(timestamp=stamp, frame_id=frame, pose=_pose(outputs.target))
        if inputs.chunk is not None and inputs.chunk.actions.shape[1:] == (STATE_DIM,):
            yield "/chunk", PosesInFrame(timestamp=stamp, frame_id=frame, poses=map(_pose, inputs.chunk.actions))

        lines: list[tuple[Any, str, str]] = [(_LEVELS[event.kind], event.kind, event.text) for event in outputs.events]
        if outputs.command is not None and outputs.command != self._command:
            self._command = outputs.command
            lines.append((Log.INFO, "command", command_text(outputs.command)))
        if inputs.decision is not None and inputs.decision.memory != self._memory:
            self._memory = inputs.decision.memory
            lines.append((Log.INFO, "memory", "\n".join(self._memory)))
        for level, name, text in lines:
            yield "/log", Log(timestamp=stamp, level=level, name=name, message=text)


def read_image(topic: str, data: bytes) -> Array:
    if topic in EXACT_TOPICS:
        raw = RawImage.FromString(data)
        return np.frombuffer(raw.data, np.uint8).reshape(raw.height, raw.width, 3)
    return np.asarray(Image.open(io.BytesIO(CompressedImage.FromString(data).data), formats=["JPEG"]).convert("RGB"))


def _raw(image: Array, name: str, stamp: Any) -> Any:
    """PNG would be a third smaller, but its encoder holds the GIL for milliseconds. MCAP's zstd does not."""
    height, width = image.shape[:2]
    layout: dict[str, Any] = {"width": width, "height": height, "step": 3 * width, "encoding": "rgb8"}
    return RawImage(timestamp=stamp, frame_id=name, data=image.tobytes(), **layout)


def _pose(state: Array) -> Any:
    x, y, z, *quaternion = state[:7].tolist()
    return {"position": {"x": x, "y": y, "z": z}, "orientation": dict(zip("xyzw", quaternion, strict=True))}


def _hints(command: Command | None, image: Array, stamp: Any) -> Any:
    height, width = image.shape[:2]
    hints = ImageAnnotations()
    for name, (x, y) in ({} if command is None else command.points).items():
        position = {"x": x / POINT_RANGE * width, "y": y / POINT_RANGE * height}
        colour = dict(zip("rgba", np.divide((*ImageColor.getrgb(HINT_COLOURS[name]), 255), 255), strict=True))
        hints.circles.add(timestamp=stamp, position=position, diameter=height / 28, fill_color=colour)
        hints.texts.add(timestamp=stamp, position=position, text=name, font_size=height / 24, text_color=colour)
    return hints
