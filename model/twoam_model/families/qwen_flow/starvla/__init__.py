"""StarVLA's Qwen3-VL flow-matching checkpoints (QwenGR00T, QwenPI and QwenPI_v3) as twoam checkpoints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from twoam.config import convert
from twoam.errors import InputError
from twoam_model.families.qwen_flow.config import ModelConfig
from twoam_model.families.qwen_flow.starvla.backbone import PREFIX, open_backbone
from twoam_model.families.qwen_flow.starvla.conventions import describe
from twoam_model.families.qwen_flow.starvla.expert import expert_config, take_expert
from twoam_model.families.qwen_flow.starvla.history import Answers, History
from twoam_model.families.qwen_flow.starvla.run import Run
from twoam_model.family import Contents, Options
from twoam_model.weights import Source

FRAMEWORKS = ("QwenGR00T", "QwenPI", "QwenFM", "QwenPI_v3")  # QwenFM is another name for QwenPI.


def is_starvla(content: Mapping[str, Any]) -> bool:
    return any(key.startswith(PREFIX) for key in content)


def import_starvla(path: Path, content: dict[str, Any], options: Options) -> Contents:
    """`content` is the file at `path`, which lies in a StarVLA run."""
    _check_options(path, options)
    answers = convert(options.starvla or {}, Answers, "--starvla")
    run, source = Run.of(path), Source(content, str(path))
    if run.framework.name not in FRAMEWORKS:
        raise InputError(f"{run.folder} is a {run.framework.name} run, and twoam imports {', '.join(FRAMEWORKS)}")
    qwen = open_backbone(run, source, options.backbone)

    robot = options.embodiment
    drives_hardware = robot is not None and robot.drives_robots and not robot.simulator_only
    training = History(run, source, answers, may_assume=not drives_hardware).training()
    expert = expert_config(source, run.framework, training.interleaved, training.state)
    language = replace(qwen.language, outputs="normed" if training.transformers == 5 else "stream")
    config = ModelConfig(vision=qwen.vision, language=language, expert=expert)
    spec = describe(run, qwen, expert, training.state, options, answers)

    weights = qwen.take(source, PREFIX, config) | take_expert(source, config, run.framework.action_model.add_pos_embed)
    source.finish()
    return Contents(config, spec, qwen.tokenizer, weights)


def _check_options(path: Path, options: Options) -> None:
    options.allow("a StarVLA checkpoint", "conventions", "embodiment", "backbone", "starvla")
    if options.conventions and options.embodiment:
        raise InputError("--conventions and --embodiment both say what the numbers mean. Give only one")
    if not options.conventions and not options.embodiment:
        raise InputError(
            f"{path} is a StarVLA checkpoint, which does not record its conventions. Pass --conventions libero "
            "(trained on LIBERO's delta actions), --embodiment with its robot, or --conventions raw (normalised "
            "actions, which drive no robot)"
        )
