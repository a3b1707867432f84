"""The `Spec` of an imported model, whose vectors are its own, and what an embodiment says that they mean."""

from collections.abc import Sequence

from msgspec.structs import asdict, replace

from twoam.embodiment import Embodiment, Numbers, vectors
from twoam.errors import InputError
from twoam.spec import Contract, Letterbox, PromptSpec, Spec, Stats
from twoam_model.prefix_lm.config import PrefixConfig

_BUCKETS = (16, 32, 48, 64, 96, 128, 160)
"""Each padded token costs as much as a real one, and each length costs a GPU two captured passes."""


def buckets(limit: int) -> tuple[int, ...]:
    return (*(size for size in _BUCKETS if size < limit), limit)


def describe(
    config: PrefixConfig,
    *,
    cameras: Sequence[str],
    image_size: tuple[int, int],
    letterbox: Letterbox,
    prompt: PromptSpec,
    horizon: int,
    executed: int,
    state: Stats,
    action: Stats,
    relative: Sequence[int] = (),
) -> Spec:
    """It drives no robot, until `embodied` has said what its numbers mean."""
    if (width := len(action.offset)) > config.flow.width:
        raise InputError(f"its actions have {width} numbers, and the model gives {config.flow.width}")
    contract = Contract(
        cameras=tuple(cameras),
        state=(Numbers(count=len(state.offset)),),
        action=(Numbers(count=width),),
        image_size=image_size,
        horizon=horizon,
        executed=executed,
        noise_width=config.flow.width,
        takes_hints=False,
    )
    return Spec(
        contract=contract,
        prompt=replace(prompt, view_grid=config.vision.grid(image_size)),
        action_stats=action,
        state_stats=state,
        features="direct",
        relative=tuple(relative),
        letterbox=letterbox,
    )


def embodied(spec: Spec, embodiment: Embodiment | None) -> Spec:
    """`spec` with the meanings of `embodiment`, less its cameras that the model does not take."""
    if embodiment is None:
        return spec
    own = spec.contract
    for name, ours, theirs in (("state", own.state, embodiment.state), ("action", own.action, embodiment.action)):
        if vectors.width(ours) != vectors.width(theirs):
            raise InputError(
                f"the checkpoint's {name} has {vectors.width(ours)} numbers, and the embodiment's has "
                f"{vectors.width(theirs)}: {vectors.in_words(theirs)}. Describe the robot that it was trained on"
            )
    for part, span in vectors.spans(embodiment.action):
        if part.mode == "velocity" and any(span.start <= index < span.stop for index in spec.relative):
            raise InputError(
                f"the checkpoint adds the state to its actions, so they are positions, and the embodiment has {part}. "
                "Give it an embodiment file whose `action` is absolute"
            )
    views = _cameras(own.cameras, embodiment)
    if embodiment.hints.has_hints and embodiment.cameras[0] not in views:
        raise InputError(
            f"points refer to the first camera, {embodiment.cameras[0]}, which the checkpoint does not take"
        )
    meanings = asdict(embodiment) | {
        "cameras": tuple(camera for camera in embodiment.cameras if camera in views),
        "aliases": {alias: camera for alias, camera in embodiment.aliases.items() if camera in views},
    }
    return replace(spec, contract=replace(own, **meanings, takes_hints=embodiment.hints.has_hints), view_order=views)


def _cameras(own: Sequence[str], embodiment: Embodiment) -> tuple[str, ...]:
    """The embodiment's name for each of the checkpoint's cameras."""
    meant = tuple(embodiment.aliases.get(name, name) for name in own)
    unknown = [name for name, camera in zip(own, meant, strict=True) if camera not in embodiment.cameras]
    if not unknown and len(set(meant)) == len(meant):
        return meant
    problem = f"has no camera called {' or '.join(unknown)}" if unknown else "takes two of them for the same camera"
    names = ", ".join(f'"{name}"' for name in own)
    raise InputError(
        f"the checkpoint's cameras are {', '.join(own)}, and the embodiment {problem}. Give --embodiment a TOML file "
        f"that names them, with the one that the Agent should see first:\n"
        f'  base = "NAME"  # The shipped embodiment that you gave, if it was one.\n  cameras = [{names}]'
    )
