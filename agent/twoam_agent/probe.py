"""One round on a still picture, to try a server, a model and a dialect before any arm moves."""

from pathlib import Path

import msgspec
import numpy as np
from PIL import Image, ImageOps

from twoam.cli import say
from twoam.errors import InputError, TwoamError
from twoam.files import atomic
from twoam.messages import MAX_IMAGE_SIDE
from twoam.steering import Agent, AgentView
from twoam.video import draw_command

INSTRUCTION = "pick up the nearest object"
"""For when the Agent was given none."""
_OPEN_GRIPPER = np.array([0, 0, 0, 1, 0, 0, 0, 0], np.float32)


def probe(agent: Agent, picture: Path, drawing: Path) -> None:
    if drawing.suffix.lower() not in (".png", ".jpg", ".jpeg") or drawing.resolve() == picture.resolve():
        raise InputError(f"--out must be a .png or .jpg file other than the picture itself, not {drawing}")
    try:
        with Image.open(picture) as file:
            upright = ImageOps.exif_transpose(file).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(
            f"{picture} cannot be read as a picture: {getattr(error, 'strerror', None) or error}"
        ) from None
    upright.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    image = np.asarray(upright)

    decision = agent.decide(AgentView("probe", 0, INSTRUCTION, image, _OPEN_GRIPPER))
    if decision.question is not None:
        raise TwoamError(f"the Agent gave no command: {decision.question}")
    if decision.command is None and not decision.done:
        raise TwoamError("the Agent gave no command: it found nothing to act on, or said done and took that back")
    with atomic(drawing) as draft:
        Image.fromarray(draw_command(image, decision.command, "done" if decision.done else "")).save(draft)
    fields = msgspec.to_builtins(decision.command) or {}
    print(msgspec.json.encode(fields | {"done": decision.done}).decode())
    say("\n".join([*decision.memory, f"The points are drawn in {drawing}"]))
