"""π0 and π0.5 as LeRobot saves them, from its version 0.4 on."""

import re
from pathlib import Path

from twoam.errors import InputError
from twoam.spec import Count, Letterbox, Side
from twoam_model.families.pi import prompts, tensors
from twoam_model.family import Contents, Options
from twoam_model.lerobot.folder import Folder, PolicyConfig
from twoam_model.prefix_lm.config import FlowConfig
from twoam_model.prefix_lm.description import describe, embodied
from twoam_model.weights import Source

PROMPT_STEPS = {"pi0": "pi0_new_line_processor", "pi05": "pi05_prepare_state_tokenizer_processor_step"}
"""For each of LeRobot's policy types."""
_OLD_FILL = -255.0
"""LeRobot 0.4 pads images with −1 before it scales them from [0, 1], so the model sees −3."""


class _Config(PolicyConfig, kw_only=True):
    num_inference_steps: Count
    image_resolution: tuple[Side, Side]
    dtype: str | None = None
    use_relative_actions: bool | None = None
    use_visual_memory: bool = False
    use_proprioceptive_memory: bool = False


def load(path: Path, policy_type: str, source: Source, options: Options) -> Contents:
    options.allow("a LeRobot π0 or π0.5", "embodiment", "tokenizer", "lerobot_version")
    folder, pi05 = Folder(path, _Config, PROMPT_STEPS[policy_type]), policy_type == "pi05"
    found = folder.config
    if found.use_visual_memory or found.use_proprioceptive_memory:
        raise InputError(
            f"{path} has use_visual_memory or use_proprioceptive_memory, and a twoam policy sees one moment only. "
            "Fine-tune it without them: the Agent holds the memory"
        )
    state, action = folder.state(), folder.action()
    old = _is_before_0_5(folder, options.lerobot_version)
    flow = FlowConfig(
        steps=found.num_inference_steps,
        width=found.max_action_dim,
        min_period=found.min_period,
        max_period=found.max_period,
    )
    config, weights = tensors.take(source, pi05, len(state.offset), flow, bf16_frequencies=found.dtype == "bfloat16")
    limit, bins = folder.tokenization.max_length, found.max_state_dim if old else len(state.offset)
    spec = describe(
        config,
        cameras=folder.cameras(),
        image_size=found.image_resolution,
        letterbox=Letterbox(fill=_OLD_FILL if old else 0),
        prompt=prompts.with_state(limit, bins) if pi05 else prompts.lerobot_stateless(limit),
        horizon=found.chunk_size,
        executed=found.n_action_steps,
        state=state,
        action=action,
        relative=folder.relative(len(action.offset)),
    )
    spec = embodied(spec, folder.embodiment(options.embodiment))
    return Contents(config, spec, prompts.read_tokenizer(options.tokenizer or folder.tokenizer()), weights)


def _is_before_0_5(folder: Folder[_Config], version: str | None) -> bool:
    """LeRobot 0.5.0 changed the padding of images and of π0.5's state. 0.5.1 was the first to leave a sign of it."""
    surely_new = folder.config.use_relative_actions is not None
    if version is None:
        if surely_new:
            return False
        raise InputError(
            f"{folder.path} does not say which LeRobot trained it, and 0.4 pads the model's inputs differently from "
            "0.5. Pass --lerobot-version 0.4 or 0.5, as `pip show lerobot` says where it was trained"
        )
    if not (numbers := re.match(r"v?(\d{1,3})\.(\d{1,3})\b", version.strip().lower())):
        raise InputError(f"--lerobot-version must be like 0.4 or 0.5.1, not {version}")
    return (int(numbers[1]), int(numbers[2])) < (0, 5)
