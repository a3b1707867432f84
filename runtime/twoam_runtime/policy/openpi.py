"""A policy that an openpi server runs, such as π0.5."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from twoam import images
from twoam.config import Settings, convert
from twoam.embodiment import POSE_AND_GRIPPER, vectors
from twoam.errors import InputError
from twoam.libero import BINARY_DELTAS
from twoam.messages import POINT_RANGE, Array, Chunk, Command, Observation, checked_floats
from twoam.spec import Contract, Count, Side
from twoam.wire import keys as key_files
from twoam.wire.address import Address
from twoam.wire.errors import blaming
from twoam_runtime.policy.backend import TIMEOUT_S, Backend
from twoam_runtime.policy.openpi_link import OpenpiLink
from twoam_runtime.policy.remote import floats
from twoam_runtime.protocols import libero, openpi, packing

Wording = Annotated[str, Meta(pattern=r"(?s)(?=.*\{x\})(?=.*\{y\})")]


class Declaration(Settings, frozen=True, kw_only=True):
    """What an openpi server does not say about itself. The defaults are those of `pi05_libero`."""

    action_space: Literal["libero_delta", "absolute_pose"]
    """`libero_delta` brings all of LIBERO's conventions, for images and state too. `absolute_pose` brings twoam's."""
    horizon: Count = 10
    rate_hz: Annotated[float, Meta(gt=0)] = 20.0
    image_size: tuple[Side, Side] = (224, 224)
    image_key: str = openpi.IMAGE
    wrist_image_key: str = openpi.WRIST_IMAGE
    state_key: str = openpi.STATE
    hints: dict[Literal["grasp", "place", "move"], Wording] = {}
    """How each hint is written into the prompt, as in `grasp it at ({x}, {y})`. One with no wording is left out."""
    separator: str = " "
    point_range: Count = POINT_RANGE
    """What the right and bottom edges of the image are called in the prompt."""

    def prompt(self, command: Command) -> str:
        parts = [] if command.subtask is None else [command.subtask]
        for name, point in command.points.items():
            if wording := self.hints.get(name):  # type: ignore[call-overload]
                x, y = (str(round(value * self.point_range / POINT_RANGE)) for value in point)
                parts.append(wording.replace("{x}", x).replace("{y}", y))
        if not parts:
            raise InputError("this command has only points, and [policy.openpi.hints] gives no wording for them")
        return self.separator.join(parts)


class OpenpiPolicy(Backend):
    """`declaration` is a `Declaration` as a table. twoam-serve describes itself, and needs none.

    `keys` is a folder whose `token` is sent as the API key. `urgent` has no effect, as the protocol has no priorities.
    """

    def __init__(
        self,
        address: str,
        *,
        declaration: Mapping[str, Any] | None = None,
        keys: str | Path | None = None,
        timeout_s: float = TIMEOUT_S,
        urgent: bool = False,
    ) -> None:
        declared = None if declaration is None else convert(dict(declaration), Declaration, "[policy.openpi]")
        token = None if keys is None else key_files.token(Path(keys).expanduser())
        self._link = OpenpiLink(Address.parse(address, "openpi"), token, timeout_s)
        self._declared, self._offer = declared, self._link.offer
        if declared is not None:
            self.contract = _contract(declared, self._offer)
        elif self._offer is not None:
            self.contract = self._offer.contract
        else:
            self.close()
            raise InputError(
                f"{address} does not say what its actions mean. Declare it in the config, "
                'as in: [policy.openpi] action_space = "libero_delta"'
            )
        self.bundle_hash = self._offer.bundle_hash if self._offer else ""
        self.description = f"{self._offer.description if self._offer else 'an openpi policy'}, at {self._link.address}"
        served = self._offer.contract.action if self._offer else POSE_AND_GRIPPER
        if self.contract.action == POSE_AND_GRIPPER != served:
            self.close()
            raise InputError(
                f"[policy.openpi] declares absolute_pose, but the policy at {address} has {vectors.in_words(served)}"
            )

    def predict(
        self, observation: Observation, command: Command, noise: Array | None = None, pinned: Array | None = None
    ) -> Chunk:
        declared, contract = self._declared, self.contract
        as_libero = declared is not None and declared.action_space == "libero_delta"
        if pinned is not None and not contract.max_pinned:
            raise InputError("this openpi policy takes no pinned actions")
        if noise is not None and self._offer is None:
            raise InputError("an openpi server draws its own noise")
        views, state = [observation.agent_view, observation.wrist_view], observation.state
        if as_libero:
            views, state, command = [view[:, ::-1] for view in views], libero.write_state(state), libero.mirror(command)
        request: dict[str, Any] = {"prompt": command.subtask, **command.points}
        keys = openpi.IMAGE, openpi.WRIST_IMAGE, openpi.STATE
        if declared is not None:
            views = [images.resize(view, declared.image_size) for view in views]
            keys = declared.image_key, declared.wrist_image_key, declared.state_key
            if declared.hints or self._offer is None:
                request = {"prompt": declared.prompt(command)}
        if self._offer is not None:
            request["conventions"] = "libero" if as_libero else "twoam"
            request |= {"noise": floats("noise", noise), "pinned": floats("pinned", pinned)}
        reply = self._link.ask(request | dict(zip(keys, [*views, state], strict=True)))
        with blaming(self._link.address):
            return self._read_chunk(reply, as_libero)

    def see(self, observation: Observation) -> None:
        """The protocol has no such request."""

    def dropped(self) -> bool:
        return self._link.dropped()

    def close(self) -> None:
        self._link.close()

    def _read_chunk(self, reply: dict[Any, Any], as_libero: bool) -> Chunk:
        horizon, width = self.contract.horizon, self.contract.action_dim
        actions = packing.array(reply, "actions")
        if actions.ndim != 2 or len(actions) < horizon or actions.shape[1] != width:
            raise InputError(
                f"its actions have shape {actions.shape}, and at least {horizon} of {width} numbers were expected. "
                "Check horizon and action_space under [policy.openpi]"
            )
        actions = checked_floats("its chunk", actions[:horizon].copy(), (horizon, width))
        noise = packing.optional_array(reply, "noise") if self._offer else None
        return Chunk(libero.read_actions(actions) if as_libero else actions, _infer_ms(reply), noise)


def _contract(declared: Declaration, offer: openpi.Offer | None) -> Contract:
    return Contract(
        image_size=declared.image_size,
        horizon=declared.horizon,
        action=BINARY_DELTAS if declared.action_space == "libero_delta" else POSE_AND_GRIPPER,
        simulator_only=declared.action_space == "libero_delta",
        noise_width=offer.contract.noise_width if offer else None,
        # What twoam-serve knows, no declaration overrules.
        rate_hz=offer.contract.rate_hz if offer else declared.rate_hz,
        frame=offer.contract.frame if offer else "robot_base",
        weights=offer.contract.weights if offer else "trained",
        takes_hints=bool(declared.hints or (offer and offer.contract.takes_hints)),
    )


def _infer_ms(reply: dict[Any, Any]) -> float:
    for key in ("policy_timing", "server_timing"):
        if isinstance(timing := reply.get(key), dict) and isinstance(timing.get("infer_ms"), int | float):
            return float(timing["infer_ms"])
    return 0.0
