"""A client's arm as a server knows it: by the states that it sends, and the actions that it was given."""

from collections.abc import Callable

import numpy as np

from twoam.embodiment import Gripper, Part, Pose, vectors
from twoam.embodiment.body import Body
from twoam.embodiment.rotations import ROTATIONS
from twoam.errors import InputError
from twoam.grip import CLOSED
from twoam.libero import DELTA
from twoam.messages import Array
from twoam_runtime.protocols import libero_controller
from twoam_runtime.protocols.client import Client

START_RADIUS_MM = 100.0
"""The arm starts each episode this near to where it started the last."""
OFF_PATH_MM = (2.0, 50.0)
"""How far from its path an arm may be found, at rest and at speed. LIBERO's targets lead it by 50 mm."""
MM_A_DEGREE = 10.0
"""What a joint's turn is taken to move the hand by."""
FINGERS_MOVED = 0.02
"""Of their travel."""


def body_of(client: Client) -> Body:
    robot = client.embodiment
    try:
        return Body(state=robot.state, target=vectors.standard(robot.action))
    except InputError:
        raise InputError(
            f"an Agent must be able to hold the arm, and a state of {vectors.in_words(robot.state)} does not say how "
            f"to do that with {vectors.in_words(robot.action)}"
        ) from None


class Arm:
    def __init__(self, client: Client) -> None:
        self._client, self._body = client, body_of(client)
        robot = client.embodiment
        self._period_s = 1 / robot.rate_hz
        pairs = zip(vectors.spans(robot.action), vectors.spans(self._body.target), strict=True)
        self._parts = [(part, span, place) for (part, span), (_, place) in pairs]
        """Each part of the action, with its place in an action and in a standard vector."""
        self.start: Array | None = None
        """Like the next two, a standard vector."""
        self._before = self._now = self.hand = np.zeros(0)
        self._given: Array | None = None
        """The last reply."""
        self._held: Array | None = None

    def measure(self, read: Callable[[str], Array]) -> None:
        state = self._client.read_state(read)
        measured, self.hand = self._body.measured(state), self._body.hand(state)
        self.hand[-1] = self.hand[-1].clip(0, 1)
        if self.start is None:
            self.start = self._now = measured
        self._before, self._now = self._now, measured

    def move(self, actions: Array) -> Array:
        self._given, self._held = actions, None
        return actions

    def hold(self, steps: int) -> Array:
        """Actions that keep the arm where it was when it was first held. Following its state would let a load sag."""
        if self._held is None:
            self._held = self._now.copy()
            for part, span, place in self._parts:
                if isinstance(part, Gripper) and part.mode == "absolute":
                    self._held[place] = self._grip(part, span, place)
        held = np.tile(self._held, (steps, 1))
        pieces = [_staying(part, held[:, place], self._now[place]) for part, _, place in self._parts]
        self._given = vectors.join(pieces).astype(np.float32)
        return self._given

    def was_reset(self, read: Callable[[str], Array]) -> bool:
        """Whether a new state is back at the start, where the last reply did not lead, however much of it played."""
        if self.start is None or self._given is None:
            return False
        found = self._body.measured(self._client.read_state(read))
        if self._distance_mm(found, self.start) > START_RADIUS_MM:
            return False
        path = self._path(self._given)
        travel_mm = self._distance_mm(path, self._now).max() + self._distance_mm(self._before, self._now)
        least_mm, most_mm = OFF_PATH_MM
        strayed = self._distance_mm(path, found).min() > min(least_mm + travel_mm, most_mm)
        grips = (place for part, _, place in self._parts if isinstance(part, Gripper))
        let_go = any(
            found[place] < CLOSED <= path[0, place] and (path[1:, place] > 0.5).all()  # Though told to stay shut.
            for place in grips
        )
        return bool(strayed or let_go)

    def _grip(self, part: Gripper, span: slice, place: slice) -> Array:
        """The last target that played, since fingers that are closed on a wide object measure as half open."""
        if self._given is None:
            return self._now[place] >= CLOSED if part.binary else self._now[place].clip(0, 1)
        # A client does not say how much of a chunk it played, but its fingers show which way they were last sent.
        targets, moved = part.decode(self._given[:, span]), self._now[place] - self._before[place]
        return targets.max() if moved > FINGERS_MOVED else targets.min() if moved < -FINGERS_MOVED else targets[0]

    def _path(self, actions: Array) -> Array:
        """[steps + 1, width]: the arm's last state, and where each action leads from there."""
        pieces = []
        for part, span, place in self._parts:
            path = [self._now[place]]
            if part == DELTA:
                path += libero_controller.poses_after(actions[:, span], path[0])
            else:
                for action in actions[:, span]:
                    path.append(part.target(action, path[-1], path[-1], self._period_s))
            pieces.append(np.stack(path))
        return vectors.join(pieces)

    def _distance_mm(self, a: Array, b: Array) -> Array:
        """The most that any arm's hand or joint is off by."""
        errors = [part.errors(a[..., place], b[..., place]) for part, _, place in self._parts]
        return np.max(
            [np.zeros(a.shape[:-1]) + e.get("position_mm", 0) + MM_A_DEGREE * e.get("joint_deg", 0) for e in errors], 0
        )


def _staying(part: Part, held: Array, now: Array) -> Array:
    """[steps, width] of `part`, from standard values."""
    if part == DELTA:
        return libero_controller.inputs_for(held, now)
    if part.mode == "absolute":
        return part.encode(held)
    no_change = np.zeros((len(held), part.width))
    if isinstance(part, Pose):
        no_change[:, 3:] = ROTATIONS[part.rotation].encode(np.array([0.0, 0, 0, 1]))
    return no_change
