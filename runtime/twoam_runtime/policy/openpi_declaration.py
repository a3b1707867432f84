"""`[policy.openpi]`: what an openpi server does not say about itself."""

import dataclasses
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from twoam import embodiment
from twoam.config import Settings
from twoam.embodiment import Embodiment, Wording
from twoam.embodiment.wording import Phrase
from twoam.errors import InputError
from twoam.libero import BINARY_DELTAS
from twoam.spec import Contract, Count, Side
from twoam_runtime.protocols import openpi
from twoam_runtime.protocols.client import Client

_ACTION_SPACES = {"libero_delta": Embodiment(action=BINARY_DELTAS, simulator_only=True), "absolute_pose": Embodiment()}
_ALOHA_CAMERA = "cam_high"


class Declaration(Settings, frozen=True, kw_only=True):
    """A key that is None is left to the embodiment, or to openpi's own client for that robot."""

    embodiment: str | None = None
    """A name or a file. The policy's vectors and images are then the server's."""
    action_space: Literal["libero_delta", "absolute_pose"] | None = None
    """Or the policy has twoam's two views and state. `libero_delta` sends them in LIBERO's conventions."""
    horizon: Count = 10
    executed: Count | None = None
    rate_hz: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    image_size: tuple[Side, Side] = (224, 224)
    image_key: str | None = None
    wrist_image_key: str | None = None
    state_key: str | None = None
    hints: dict[Literal["grasp", "place", "move"], Phrase] = {}
    separator: str | None = None
    point_range: Count | None = None

    def __post_init__(self) -> None:
        if (self.embodiment is None) == (self.action_space is None):
            raise InputError('give either embodiment, such as "libero" or "droid", or action_space')

    def resolve(self) -> tuple[Contract, Client]:
        """The policy as its users see it, and what the server is sent."""
        if self.action_space is None:
            robot = embodiment.load(str(self.embodiment))
            client = _client(robot)
            usual = client.executed
        else:
            robot, usual = _ACTION_SPACES[self.action_space], None
            keys = dict(zip(openpi.LIBERO.cameras, robot.cameras, strict=True))
            client = openpi.LIBERO if robot.simulator_only else Client("its own", robot, keys, openpi.LIBERO.state)
        wording = self._wording(robot.hints)
        contract = Contract.of(
            robot,
            image_size=self.image_size,
            horizon=self.horizon,
            executed=self.executed or (usual and min(usual, self.horizon)),
            rate_hz=self.rate_hz or robot.rate_hz,
            noise_width=None,
            hints=wording,
            takes_hints=wording.has_hints,
        )
        return contract, self._rekeyed(client)

    def _wording(self, base: Wording) -> Wording:
        given = [*self.hints.items(), ("separator", self.separator), ("point_range", self.point_range)]
        return replace(base, **{key: value for key, value in given if value is not None})

    def _rekeyed(self, client: Client) -> Client:
        names = client.embodiment.cameras
        if self.wrist_image_key and len(names) < 2:
            raise InputError("[policy.openpi] has a wrist_image_key, and its embodiment only one camera")
        given = dict(zip(names, (self.image_key, self.wrist_image_key), strict=False))
        cameras = {given.get(name) or client.key_of(name): name for name in names}
        state = {self.state_key: client.embodiment.state_dim} if self.state_key else client.state
        if len({*cameras, *state, client.text}) < len(names) + len(state) + 1:
            raise InputError("[policy.openpi] gives two inputs the same key")
        return dataclasses.replace(client, cameras=cameras, state=state)


def _client(robot: Embodiment) -> Client:
    """The cameras' names say which of openpi's servers this is."""
    for known in openpi.CLIENTS.values():
        if (known.embodiment.cameras, known.embodiment.state_dim) == (robot.cameras, robot.state_dim):
            return dataclasses.replace(known, embodiment=robot)
    return (openpi.aloha_client if _ALOHA_CAMERA in robot.cameras else openpi.plain_client)(robot)
