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

from twoam.embodiment import vectors
from twoam.images import jpeg
from twoam.messages import POINT_RANGE, Array, Command
from twoam.prompt import command_text
from twoam.video import HINT_COLOURS
from twoam_runtime.control import Rules
from twoam_runtime.control.signals import Record
from twoam_runtime.recording.format import EXACT_PREFIX, Entry, exact_topic, view_topic

_LEVELS = {"fault": Log.ERROR, "hold": Log.WARNING, "notice": Log.WARNING, "operator": Log.INFO}


class Translator:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._command: Command | None = None
        self._memory: tuple[str, ...] = ()

    def messages(self, entry: Entry, time_ns: int) -> Iterator[tuple[str, Any]]:
        """Each topic with its message."""
        inputs, outputs = entry.record.inputs, entry.record.outputs
        stamp: Any = {"seconds": time_ns // 10**9, "nanos": time_ns % 10**9}
        if entry.views is not None:
            for name, image in zip(self._rules.contract.cameras, entry.views, strict=True):
                yield view_topic(name), CompressedImage(timestamp=stamp, frame_id=name, format="jpeg", data=jpeg(image))
                if outputs.ask_policy is not None:
                    yield exact_topic(name), _raw(image, name, stamp)
            yield "/hints", _hints(outputs.command, entry.views[0], stamp)
        for arm in self._rules.body.arms:
            yield from self._poses(entry.record, arm, stamp)

        lines: list[tuple[Any, str, str]] = [(_LEVELS[event.kind], event.kind, event.text) for event in outputs.events]
        if outputs.command is not None and outputs.command != self._command:
            self._command = outputs.command
            lines.append((Log.INFO, "command", command_text(outputs.command)))
        if inputs.decision is not None and inputs.decision.memory != self._memory:
            self._memory = inputs.decision.memory
            lines.append((Log.INFO, "memory", "\n".join(self._memory)))
        for level, name, text in lines:
            yield "/log", Log(timestamp=stamp, level=level, name=name, message=text)

    def _poses(self, record: Record, arm: str, stamp: Any) -> Iterator[tuple[str, Any]]:
        """An arm's hand as measured, as targeted and along a new chunk, if the robot can say where that is."""
        rules, inputs, outputs = self._rules, record.inputs, record.outputs
        body, contract, suffix = rules.body, rules.contract, f"/{arm}" if arm else ""
        header = {"timestamp": stamp, "frame_id": contract.frame + suffix}
        if inputs.state.shape != (vectors.width(body.state),):
            return  # The step has latched that as a fault.
        for topic, values, parts in (("/pose", inputs.state, body.state), ("/target", outputs.target, body.target)):
            if not outputs.paused and values is not None and (hand := body.pose(values, parts, arm)) is not None:
                yield topic + suffix, PoseInFrame(pose=_pose(hand), **header)
        if inputs.chunk is not None and outputs.mode != "fault":
            parts = vectors.standard(contract.action)
            measured = vectors.convert(inputs.state, body.state, parts)
            path = vectors.targets(inputs.chunk.actions, contract.action, measured, rules.period_s)
            if (hands := body.pose(path, parts, arm)) is not None:
                yield "/chunk" + suffix, PosesInFrame(poses=map(_pose, hands), **header)


def read_image(topic: str, data: bytes) -> Array:
    if topic.startswith(EXACT_PREFIX):
        raw = RawImage.FromString(data)
        return np.frombuffer(raw.data, np.uint8).reshape(raw.height, raw.width, 3)
    return np.asarray(Image.open(io.BytesIO(CompressedImage.FromString(data).data), formats=["JPEG"]).convert("RGB"))


def _raw(image: Array, name: str, stamp: Any) -> Any:
    """PNG would be a third smaller, but its encoder holds the GIL for milliseconds. MCAP's zstd does not."""
    height, width = image.shape[:2]
    layout: dict[str, Any] = {"width": width, "height": height, "step": 3 * width, "encoding": "rgb8"}
    return RawImage(timestamp=stamp, frame_id=name, data=image.tobytes(), **layout)


def _pose(hand: Array) -> Any:
    x, y, z, *quaternion = hand.tolist()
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
