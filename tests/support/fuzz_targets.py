"""Each target takes any bytes, and raises only if a parser misbehaves. Its seeds are valid inputs to start from."""

import io
import json
import logging
import struct
from contextlib import suppress
from pathlib import Path

import msgpack
import msgspec
import numpy as np
from PIL import Image

from support.serving import Witness, random_observation
from twoam import Command, TwoamError, bundle
from twoam.config import convert
from twoam.messages import HINTS
from twoam.operator import OperatorInput, Status
from twoam.steering import AgentView, Decision
from twoam.wire import frames
from twoam_agent import reply as vlm_reply
from twoam_agent.dialect import Coordinates
from twoam_agent.simple import Relay
from twoam_runtime.protocols import native, packing
from twoam_runtime.serve import gr00t, openpi, vla_eval
from twoam_runtime.serve.episode import ServedAgent

SEEDS = Path(__file__).parents[1] / "fuzz" / "seeds"
COMMAND = Command("pick up the bowl", grasp=(412, 655))
SCENE = random_observation(size=(4, 4))

READER = frames.Reader(native.Request | native.Reply | AgentView | Decision | Status | OperatorInput)
WRITER = frames.Writer()


def wire(data):
    """The bytes as a whole frame, and as the fields of a frame that is right in its lengths, which few mutants are."""
    fields, bulk = data[2:], bytes(range(256)) * 256
    header = b"2AM\1" + struct.pack("<IIfI", 0, 1, 1, len(fields))
    for frame in map(memoryview, [data, header + fields + bulk[: int.from_bytes(data[:2], "little")]]):
        try:
            message = READER.read(frame, frames.read_header(frame))
        except TwoamError:
            continue
        once = memoryview(WRITER.write(message, 1))
        assert WRITER.write(READER.read(once, frames.read_header(once)), 1) == once


def wire_seeds():
    policy = Witness()
    chunk = policy.predict(SCENE, COMMAND)
    for message in [
        native.Describe(),
        native.Description(policy.contract, "engine", "hash", "id"),
        native.Predict("id", SCENE, COMMAND, chunk.noise[:2], chunk.actions[:1]),
        native.Predicted(chunk),
        native.See(SCENE),
        AgentView("episode", 3, "tidy up", SCENE.agent_view, SCENE.state),
        Decision("episode", 3, COMMAND, ttl_s=2, memory=("one", "two")),
        Status("episode", 3, "tidy up", SCENE.images, "moving", command=COMMAND),
        OperatorInput(("hold",), COMMAND),
    ]:
        frame = bytes(WRITER.write(message, 1))
        end = 20 + frames.read_header(memoryview(frame)).field_bytes
        yield frame
        yield (len(frame) - end).to_bytes(2, "little") + frame[20:end]


class _Bugs(logging.Handler):
    """The adapters answer whatever happens, and log what they did not expect."""

    def emit(self, record):
        raise record.exc_info[1]


def peers(data):
    log, policy = logging.getLogger("twoam.wire.server"), Witness(horizon=2)
    log.addHandler(handler := _Bugs())
    try:
        openpi.Conversation(policy).answer(data)
        vla_eval.Conversation(policy).answer(data)
        agent = ServedAgent("relay", lambda: Relay(Command("go")))
        for steered in (openpi.AgentConversation(agent, policy), vla_eval.AgentConversation(agent, policy)):
            for frame in (packing.pack({"type": "episode_start", "payload": {}}), data, data):
                steered.answer(frame)
        gr00t.answer(policy, data)
        gr00t.answer(policy, data, "a token")
    finally:
        log.removeHandler(handler)


def peers_seeds():
    image, state = SCENE.agent_view, SCENE.state
    for conventions in ("libero", "twoam"):
        request = {"observation/image": image, "observation/wrist_image": image, "observation/state": state}
        request |= {"prompt": "go", "move": [1, 2]}
        yield packing.pack(request | {"conventions": conventions}, packing.openpi_array)
    aloha = {"images": dict.fromkeys(SCENE.images, image.transpose(2, 0, 1)), "state": state, "prompt": "go"}
    yield packing.pack(aloha, packing.openpi_array)
    yield msgpack.packb({"type": "hello", "payload": {"protocol_version": 1}, "seq": 1})
    for form in ("png", "jpeg"):
        Image.fromarray(image).save(file := io.BytesIO(), form)
        images = {"agentview": {"__image__": True, "format": form, "data": file.getvalue()}, "wrist": image}
        payload = {"images": images, "states": state, "task_description": "go", "grasp": [1.5, 2]}
        yield packing.pack({"type": "observation", "payload": payload, "seq": 2}, packing.vla_eval_array)
    video = dict.fromkeys(["image", "wrist_image"], image[None, None])
    axes = {name: np.zeros((1, 1, 1 + (name == "gripper"))) for name in gr00t.CLIENTS[0].action}
    observation = {"video": video, "state": axes, "language": {gr00t.CLIENTS[0].text: [["go"]]}}
    for codec in (packing.npy_array, packing.msgpack_numpy_array):
        yield packing.pack({"data": {"observation": observation, "options": {"place": [3, 4]}}}, codec)
    yield msgpack.packb({"endpoint": "get_modality_config", "api_token": "a token"})


def manifest(data):
    with suppress(TwoamError):
        bundle.parse_manifest(data)
    try:  # The seal stops almost every mutant, and whoever forges a manifest can seal it too.
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return
    if isinstance(fields, dict):
        fields.pop("seal", None)
    with suppress(TwoamError):
        for name in convert(fields, bundle.Manifest, "manifest").files:
            assert Path("bundle", name).parent == Path("bundle") and name != ".."


def manifest_seeds():
    fields = json.loads((SEEDS / "manifest.json").read_text())
    yield msgspec.json.encode(fields)
    yield msgspec.json.encode({key: value for key, value in fields.items() if key != "seal"})


def reply(data):
    dialect = ("qwen", "gemini", "pixels")[len(data) % 3]
    try:
        parsed = vlm_reply.parse(
            data.decode(errors="replace"), vlm_reply.Reply.__struct_fields__, Coordinates(dialect, (640, 480))
        )
    except TwoamError:
        return
    points = {name: getattr(parsed, name) for name in HINTS}
    if parsed.subtask or any(points.values()):
        WRITER.write(Command(parsed.subtask, **points), 1)  # What the parser accepts must be fit to send.
    with suppress(TwoamError):
        if plan := parsed.proposal():
            plan.check()
            for index in range(len(plan.stages)):  # A plan that passes must resolve.
                plan.target(index)


def reply_seeds():
    stages = '["pick up the bowl", {"do": "place", "say": "put it back", "at": "origin of 1", "hidden": false}]'
    plan = f'{{"plan": {stages}, "repeat": 3, "seen": true}}'
    step = (
        '{"subtask": "pick up the \\u0062owl", "grasp": [412, 255.5], "place": null, "move": [1e2, 0], "done": false}'
    )
    for text in (plan, step, f"```json\n{step}\n```", f"<think>{plan}</think>{step} {step}"):
        yield text.encode()


TARGETS = {
    "wire": (wire, wire_seeds),
    "peers": (peers, peers_seeds),
    "manifest": (manifest, manifest_seeds),
    "reply": (reply, reply_seeds),
}
