"""A clicked grasp and place as steps. The policy has no memory, so something must know when each is over."""

from twoam.grip import CLOSED, Grip
from twoam.messages import Array, Command
from twoam.operator import Override

LIFT_M = 0.08
LEAST_LIFT_M = 0.02
"""A lower lift counts once it has lasted. A policy that has missed also rises a little, and then tries again."""
SETTLE_TICKS = 20
"""How long a low lift must last, and how long a place goes on after its release so that the fingers open fully."""


class Steps:
    def __init__(self, command: Command | None = None) -> None:
        self.remaining: tuple[Override, ...] = () if command is None else (command,)
        """The one in force comes first."""
        if command is not None and command.grasp and command.place and not (command.subtask or command.move):
            self.remaining = Command(grasp=command.grasp), Command(place=command.place), "wait"
        self._grip, self._settled_ticks = Grip(), 0

    def follow(self, hand: Array, ticks: int) -> None:
        """`ticks` are those on which the policy has driven the arm since the last call."""
        if len(self.remaining) < 2:
            return
        grip = self._grip = self._grip.after(hand, 0)
        is_place = self.remaining[1] == "wait"
        lift_m = grip.rise_m if grip.closure >= CLOSED else 0.0
        is_settling = grip.released if is_place else lift_m >= LEAST_LIFT_M
        self._settled_ticks = self._settled_ticks + ticks if is_settling else 0
        if self._settled_ticks >= SETTLE_TICKS or (not is_place and lift_m >= LIFT_M):
            self.remaining, self._grip, self._settled_ticks = self.remaining[1:], grip.afresh(), 0
