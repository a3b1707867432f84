"""What the `random:` prefix models share: two views, 8 state numbers, and 50 actions in 10 steps."""

from msgspec.structs import replace

from twoam.embodiment import Embodiment, Numbers
from twoam.messages import STANDARD_VIEWS
from twoam.spec import Letterbox, PromptSpec, Spec, Stats
from twoam_model.prefix_lm.config import PrefixConfig
from twoam_model.prefix_lm.description import describe, embodied

_CAMERAS = ("image", "wrist_image")
_HORIZON = 50
_ACTION_SCALE = 0.1


def embodiment(given: Embodiment | None, rate_hz: float) -> Embodiment:
    """Random weights suit any robot. Its first two cameras also answer to the workload's names and to twoam's."""
    found = given or Embodiment(
        cameras=_CAMERAS, rate_hz=rate_hz, state=(Numbers(count=8),), action=(Numbers(count=7),)
    )
    pairs = (pair for names in (_CAMERAS, STANDARD_VIEWS) for pair in zip(names, found.cameras, strict=False))
    return replace(found, aliases={name: camera for name, camera in pairs if name not in found.cameras} | found.aliases)


def spec(config: PrefixConfig, robot: Embodiment, side: int, letterbox: Letterbox, prompt: PromptSpec) -> Spec:
    found = describe(
        config,
        cameras=robot.cameras,
        image_size=(side, side),
        letterbox=letterbox,
        prompt=prompt,
        horizon=_HORIZON,
        executed=_HORIZON,
        state=Stats((0.0,) * robot.state_dim, (1.0,) * robot.state_dim),
        action=Stats((0.0,) * robot.action_dim, (_ACTION_SCALE,) * robot.action_dim),
    )
    return embodied(replace(found, contract=replace(found.contract, weights="random")), robot)
