"""`twoam-train --lerobot`. Everything is labelled and checked before the first picture is encoded."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from twoam.cli import progress, say
from twoam.codec import continuous
from twoam.embodiment import Embodiment, Wording
from twoam.errors import InputError
from twoam.files import atomic
from twoam.images import resize
from twoam.messages import Array
from twoam.prompt import PromptEncoder
from twoam.spec import Contract, Spec, Stats
from twoam_model import tokenizer
from twoam_model.families.smolvla import lerobot as smolvla
from twoam_train.config import Config, LeRobotSettings
from twoam_train.data.episode import blame
from twoam_train.demonstrations import ASPECT_TOLERANCE
from twoam_train.lerobot_export.clips import Clip, cut_clips
from twoam_train.lerobot_export.writer import SetWriter
from twoam_train.sentences import check_lengths
from twoam_train.sources import check_hints, read_demonstrations

Size = tuple[int, int]
_UNCHECKED = "set lerobot.max_tokens = 0 if the set is for a π0.5"


def export_lerobot(config: Config, root: Path) -> None:
    if root.exists():
        raise InputError(f"{root} exists, and a data set is never overwritten. Name a new folder")
    if not config.data.sets:
        raise InputError("--lerobot exports the episodes of [[data.sets]], and this config has a data.source instead")
    contract = config.final_contract()
    policy = _embodiment(contract, config.lerobot)
    episodes = list(read_demonstrations(config.data, contract))
    if policy.hints.has_hints:
        check_hints(episodes, contract)
    rng = np.random.default_rng(config.train.seed)
    clips = [clip for episode in episodes for clip in cut_clips(episode, contract, policy, config, rng)]
    if not clips:
        raise InputError('no frame has words for its task. Set lerobot.tasks = "commands", with hints that word points')
    if config.lerobot.max_tokens:
        _check_tokens(clips, policy, config.lerobot)
    sizes = _sizes(clips, policy)
    _summarise(clips, config)

    with atomic(root, replace_folder=False) as draft:
        writer = SetWriter(draft, policy, sizes)
        for clip in progress(clips, "Encoding episodes"):
            writer.add_episode(clip.state, clip.actions, clip.tasks, _views(clip, policy, sizes))
        writer.finish()


def _embodiment(contract: Contract, settings: LeRobotSettings) -> Embodiment:
    """These models regress their vectors as they are, and a quaternion neither stays unit nor keeps its sign."""
    if not float(contract.rate_hz).is_integer():
        raise InputError(f"LeRobot's rate is whole, and this is {contract.rate_hz:g} Hz. Set contract.rate_hz")
    return replace(
        contract.embodiment,
        state=continuous(contract.state),
        action=continuous(contract.action),
        mirrored=settings.mirrored,
        hints=settings.hints if settings.tasks == "commands" and contract.takes_hints else Wording(),
    )


def _check_tokens(clips: Sequence[Clip], policy: Embodiment, settings: LeRobotSettings) -> None:
    """LeRobot would cut a long task without a word, and twoam would then refuse to give it to the policy."""
    words = tokenizer.read(settings.tokenizer, f"Name a copy as lerobot.tokenizer, or {_UNCHECKED}")
    contract = Contract.of(policy, image_size=(512, 512), takes_hints=policy.hints.has_hints)
    spec = Spec(
        contract=contract, prompt=smolvla.prompt(settings.max_tokens), action_stats=Stats((), ()), state_stats=None
    )
    sentences = {text: clip.source.name for clip in reversed(clips) for text in clip.sentences if text}
    check_lengths(sentences, spec, PromptEncoder(spec, words), _UNCHECKED)


def _sizes(clips: Sequence[Clip], policy: Embodiment) -> list[Size]:
    """Those of the first episode, with the even sides that H.264 needs."""
    first = clips[0].source
    for episode in (clip.source for clip in clips):
        for camera, ratio, wanted in zip(policy.cameras, episode.aspect_ratios, first.aspect_ratios, strict=True):
            if abs(ratio / wanted - 1) > ASPECT_TOLERANCE:
                with blame(episode.name):
                    raise InputError(
                        f"its {camera} is {ratio:.2f} times as wide as high, and that of {first.name} {wanted:.2f}. "
                        "A LeRobot set has one shape for each camera"
                    )
    return [(view.shape[0] // 2 * 2, view.shape[1] // 2 * 2) for view in first.read(first.steps[0])]


def _views(clip: Clip, policy: Embodiment, sizes: Sequence[Size]) -> Iterator[list[Array]]:
    for step, repeats in zip(*np.unique(clip.seen, return_counts=True), strict=True):
        upright = dict(zip(policy.cameras, map(resize, clip.source.read(step), sizes), strict=True))
        yield from [list(map(np.ascontiguousarray, policy.views(upright).values()))] * repeats


def _summarise(clips: Sequence[Clip], config: Config) -> None:
    frames, pictures = sum(len(clip.seen) for clip in clips), sum(len(np.unique(clip.seen)) for clip in clips)
    repeated = f", of which {frames - pictures:,} repeat the picture before" * (frames > pictures)
    say(f"{len(clips)} episodes, {frames:,} frames{repeated}. The first task is `{clips[0].tasks[0]}`")
    if len({data_set.weight for data_set in config.data.sets}) > 1:
        say("warning: a LeRobot set has no weights, so its trainer will draw every frame equally often")
