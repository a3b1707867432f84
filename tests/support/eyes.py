"""A stand-in for the local Agent's eyes, made from a simulator's truth and noise."""

import numpy as np

from twoam_agent.eyes import Candidate, Sight
from twoam_sim.tasks import CENTER, kind_of

KINDS = ("cream cheese", "bowl", "bottle", "basket", "plate", "center")
WORDS = ("pick", "up", "place", "the", "on", "in", *" ".join(KINDS).split())


class NoisyEyes:
    """Points are off by `sigma`. At the rate `errors`, a flag is wrong, a candidate is missing, or one is made up."""

    words = WORDS

    def __init__(self, truth, sigma=8.0, errors=0.03, seed=0):
        self.truth, self.sigma, self.errors, self.rng = truth, sigma, errors, np.random.default_rng(seed)

    def unknown_words(self, subtask):
        return [word for word in subtask.split() if word not in WORDS]

    def look(self, image, state, subtasks):
        truth = self.truth()
        holding = (truth.held is not None) != self._errs()
        return [Sight(self._candidates(truth, subtask), holding) for subtask in subtasks]

    def _errs(self):
        return bool(self.rng.random() < self.errors)

    def _candidates(self, truth, subtask):
        item, *place = sorted((kind for kind in KINDS if kind in subtask), key=subtask.index)
        items = [name for name in truth.names if kind_of(name) == item]
        if place:
            names = [CENTER] if place == ["center"] else [name for name in truth.names if [kind_of(name)] == place]
            flags = {name: any(truth.rests_at(item, name) for item in items) for name in names}
        else:
            flags = {name: truth.held == name for name in items if not is_hidden(truth, name)}
        found = [
            Candidate(self._near(truth.point(name)), self.rng.uniform(0.6, 1) / len(flags), flag != self._errs())
            for name, flag in flags.items()
            if not self._errs()
        ]
        if self._errs():
            found.append(Candidate(tuple(self.rng.uniform(100, 900, 2).tolist()), 0.04, False))
        return tuple(sorted(found, key=lambda candidate: -candidate.share))

    def _near(self, point):
        return tuple(self.rng.normal(point, self.sigma).clip(0, 1000).tolist())


def is_hidden(truth, name):
    baskets = [other for other in truth.names if kind_of(other) == "basket"]
    return kind_of(name) == "cream cheese" and any(truth.rests_at(name, basket) for basket in baskets)
