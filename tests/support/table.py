"""A bowl, a plate and a gripper with no physics, which play one chunk for each command and keep the true count."""

import numpy as np

from support.vlm import Sight
from twoam.steering import AgentView

PLATE, ELSEWHERE, DECOYS = (300, 600), (500, 850), [(700, 600), (520, 380)]
LOW_M, HIGH_M = 0.02, 0.12


class Table:
    """A lift and its return take four rounds. `air_grasps` and `drops` number the attempts that go wrong."""

    def __init__(self, times=3, air_grasps=(), drops=(), episode="e"):
        self.instruction = f"lift the bowl and place it back on the plate {times} times"
        self.air_grasps, self.drops, self.episode = air_grasps, drops, episode
        self.bowl, self.height_m, self.closed, self.holding = PLATE, HIGH_M, False, False
        self.lifted = False
        self.rounds = self.grasps = self.releases = self.returns = 0

    def view(self):
        image = np.full((24, 32, 3), self.rounds % 256, np.uint8)
        state = np.array([0.5, 0, self.height_m, 1, 0, 0, 0, 0.9 * self.closed], np.float32)
        return AgentView(self.episode, 16 * self.rounds, self.instruction, image, state)

    def look(self):
        held = self.holding and self.height_m > LOW_M
        return Sight(held, self.bowl == PLATE and not held, self.bowl, PLATE, DECOYS, self.holding, PLATE)

    def play(self, command):
        self.rounds += 1
        if command is None:
            return
        if command.subtask.startswith("pick"):
            if not self.closed:
                self.grasps += 1
                self.closed, self.height_m = True, LOW_M
                self.holding = command.grasp == self.bowl and self.grasps not in self.air_grasps
            elif self.height_m == LOW_M:
                self.height_m = HIGH_M
            elif not self.holding:
                self.closed = False
        elif self.height_m == HIGH_M and self.closed:
            self.height_m, self.lifted = LOW_M, self.holding
        elif self.closed:
            if self.holding:
                self.releases += 1
                self.bowl = ELSEWHERE if self.releases in self.drops else command.place
                self.returns += self.bowl == PLATE and self.lifted
            self.closed = self.holding = self.lifted = False

    def run(self, agent, rounds=100):
        """The last decision, which says done unless the rounds ran out."""
        for _ in range(rounds):
            decision = agent.decide(self.view())
            if decision.done:
                break
            self.play(decision.command)
        return decision
