"""What a run's images and numbers mean, which StarVLA keeps in its data loader's code."""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from twoam.config import convert, read_json, suggest
from twoam.embodiment import Embodiment, Gripper, Numbers, Parts, vectors
from twoam.errors import InputError
from twoam.libero import BINARY_DELTAS, LIBERO
from twoam.spec import Contract, PromptSpec, Spec, Stats
from twoam_model.families.qwen_flow.config import ExpertConfig
from twoam_model.families.qwen_flow.qwen import Qwen
from twoam_model.families.qwen_flow.starvla.history import Answers, Scaling
from twoam_model.families.qwen_flow.starvla.run import STATISTICS, Run
from twoam_model.family import Options

_LOADER_IMAGE_SIZE = (224, 224)
_BUCKETS_WITH_STATE = (64, 128, 256)
"""Each number of a state that is text takes up to four tokens."""
_MIN_MAX: tuple[Scaling, ...] = ("min_max",)
_Q99: tuple[Scaling, ...] = ("q99",)
_LIBERO_SCALING = Answers(action_scaling=(*_MIN_MAX * 6, "none"), state_scaling="none")
_SCALING_OF_MIX = {
    **dict.fromkeys(["libero_all", "libero_goal"], _LIBERO_SCALING),
    **dict.fromkeys(["bridge", "bridge_rt_1"], Answers(action_scaling=(*_Q99 * 6, "none"))),
    **dict.fromkeys(
        ["openpi_libero_all", "robodojo_v21_all_h50_q99"], Answers(action_scaling="q99", state_scaling="q99")
    ),
}
"""From the data registries in StarVLA's examples."""
_STATISTICS_OF = {"min_max": ("min", "max"), "q99": ("q01", "q99"), "mean_std": ("mean", "std")}


class _Robot(Struct):
    action: dict[str, list[float | bool]] = {}
    state: dict[str, list[float | bool]] = {}


@dataclass(frozen=True)
class _Vector:
    """The statistics of a run's state or action."""

    name: str
    parts: Parts
    statistics: dict[str, list[float | bool]]
    file: str

    def column(self, key: str) -> list[float]:
        if key not in self.statistics:
            raise InputError(f"{self.file}: the {self.name} statistic '{key}' is missing")
        if len(values := self.statistics[key]) != (width := vectors.width(self.parts)):
            raise InputError(
                f"{self.file}: the {self.name}'s {key} has {len(values)} numbers, not the {width} dimensions of "
                f"{vectors.in_words(self.parts)}. Describe the robot that it was trained on with --embodiment"
            )
        return values

    def modes(self, scaling: Scaling | tuple[Scaling, ...] | None) -> list[Scaling]:
        """The mode of each number."""
        width, key = vectors.width(self.parts), f"{self.name}_scaling"
        if isinstance(scaling, str):
            return [scaling] * width
        if scaling and len(scaling) == width:
            return list(scaling)
        if scaling and len(scaling) == len(self.parts):
            return [mode for mode, part in zip(scaling, self.parts, strict=True) for _ in range(part.width)]
        raise InputError(
            f"say how the run's DataConfig normalised its {self.name}, with --starvla {key}=MODE: min_max, q99, "
            f'mean_std or none. A list such as {key}=\'["q99", "none"]\' has one for each of: '
            f"{vectors.in_words(self.parts)}"
        )

    def stats(self, modes: list[Scaling]) -> Stats:
        pairs = []
        for index, mode in enumerate(modes):
            offset, scale = 0.0, 1.0
            if mode != "none":
                a, b = (self.column(key)[index] for key in _STATISTICS_OF[mode])
                found = (a, b) if mode == "mean_std" else ((a + b) / 2, (b - a) / 2)
                if found[1] != 0 or mode == "min_max":  # The other modes leave a constant as it is.
                    offset, scale = found
            pairs.append((offset, scale))
        try:
            return Stats(*map(tuple, zip(*pairs, strict=True)))
        except InputError as error:
            raise InputError(f"{self.file}: {error}") from None


def describe(run: Run, qwen: Qwen, expert: ExpertConfig, takes_state: bool, options: Options, answers: Answers) -> Spec:
    raw = options.conventions == "raw"
    if raw and takes_state:
        raise InputError(
            f"{run.folder} was trained with include_state, and raw conventions do not say what its state numbers mean. "
            "Pass --embodiment, or --conventions libero"
        )
    given = run.data.obs_image_size
    via = (given[1], given[0]) if given else None if raw else _LOADER_IMAGE_SIZE
    size = qwen.processed_size(via or _LOADER_IMAGE_SIZE)
    head, tail = qwen.chat_turn()
    prompt = PromptSpec(
        head=head, template=run.data.CoT_prompt or "{instruction}", tail=tail, view_grid=qwen.vision.grid(size)
    )
    if takes_state and not expert.state_dim:
        prompt = replace(prompt, state_as_text=True, buckets=_BUCKETS_WITH_STATE)
    own = {"image_size": size, "horizon": expert.horizon, "noise_width": expert.action_dim, "takes_hints": False}
    spec = Spec(
        contract=Contract.of(Embodiment(action=(Numbers(count=expert.action_dim),)), **own),
        prompt=prompt,
        action_stats=Stats((0.0,) * expert.action_dim, (1.0,) * expert.action_dim),
        state_stats=None,
        features="direct",
        resize_via=via,
    )
    if raw:
        return spec

    file, robot = str(run.folder / STATISTICS), _robot(run, answers.robot)
    embodiment = _embodiment(options.embodiment, takes_state, _Vector("action", LIBERO.action, robot.action, file))
    _check_fit(run, embodiment, expert)
    usual = _SCALING_OF_MIX.get(run.data.data_mix, _LIBERO_SCALING if embodiment.action == BINARY_DELTAS else Answers())
    action = _Vector("action", embodiment.action, robot.action, file)
    modes = action.modes(answers.action_scaling or usual.action_scaling)
    spec = replace(
        spec,
        contract=Contract.of(embodiment, **own | {"takes_hints": embodiment.hints.has_hints}),
        action_stats=action.stats(modes),
        clip_actions=_stays_within_one(action, modes),
        mirror_images=options.conventions == "libero",
    )
    if options.embodiment:
        _check_grippers(action)
    if not takes_state:
        return spec
    if not robot.state:
        raise InputError(
            f"{run.folder} was trained with include_state, but {STATISTICS} describes no state, so nothing shows that "
            "its numbers are the embodiment's. Restore the file that the trainer wrote"
        )
    state = _Vector("state", embodiment.state, robot.state, file)
    state.column("min")  # A state that is text has no other record of its width.
    return replace(spec, state_stats=state.stats(state.modes(answers.state_scaling or usual.state_scaling)))


def _robot(run: Run, name: str | None) -> _Robot:
    file = run.folder / STATISTICS
    robots = convert(read_json(file), dict[str, _Robot], str(file))
    if name is None and len(robots) == 1:
        (name,) = robots
    if name not in robots:
        problem = f"has no robot `{name}`" if name else f"describes {len(robots)} robots"
        raise InputError(f"{file} {problem}. Name one with --starvla robot=NAME. {suggest(name or '', [*robots])}")
    return robots[name]


def _embodiment(given: Embodiment | None, takes_state: bool, action: _Vector) -> Embodiment:
    if given is None:  # --conventions libero, which takes upright images.
        libero = Embodiment(action=BINARY_DELTAS, simulator_only=True)
        return replace(libero, state=LIBERO.state) if takes_state else libero
    # StarVLA's copy of LIBERO has a gripper from 1 (open) to 0, where the controller's runs from −1 to 1.
    relabelled = given.action == LIBERO.action and action.column("min")[-1] >= 0
    return replace(given, action=BINARY_DELTAS) if relabelled else given


def _check_fit(run: Run, embodiment: Embodiment, expert: ExpertConfig) -> None:
    if (mode := run.data.action_mode.lower()) in ("delta", "rel"):
        raise InputError(
            f"{run.folder} was trained with action_mode: {mode}, whose columns only its DataConfig names. "
            "Export it with --conventions raw, and convert its actions yourself"
        )
    widths = {"action": (expert.action_dim, embodiment.action), "state": (expert.state_dim, embodiment.state)}
    for name, (width, parts) in widths.items():
        if width not in (None, vectors.width(parts)):
            raise InputError(
                f"the run's {name} has {width} numbers, and the embodiment's has {vectors.width(parts)}: "
                f"{vectors.in_words(parts)}. Describe the robot that it was trained on with --embodiment"
            )


def _check_grippers(action: _Vector) -> None:
    """A gripper that is declared in other units than the data's would never close, or never open."""
    for part, span in vectors.spans(action.parts):
        if isinstance(part, Gripper) and part.mode == "absolute" and part.width == 1:
            ends = np.array([action.column(key)[span] for key in ("min", "max")], float)
            least, most = sorted(replace(part, binary=False).decode(ends)[:, 0])
            if least < -0.5 or most > 1.5 or (part.binary and least < most and not least < 0.25 < 0.75 < most):
                raise InputError(
                    f"the run's gripper actions go from {ends[0, 0]:g} to {ends[1, 0]:g}, and the embodiment's has "
                    f"open = {part.open} and closed = {part.closed}. Give it the data's values"
                )


def _stays_within_one(action: _Vector, modes: list[Scaling]) -> bool:
    """Whether no normalised action of the data passed ±1, so that none of the model's should."""
    spans = zip(modes, action.column("min"), action.column("max"), strict=True)
    return all(mode == "min_max" or (mode == "none" and -1 <= low <= high <= 1) for mode, low, high in spans)
