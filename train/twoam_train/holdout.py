"""How far a model is from the episodes that were kept out of its training."""

from collections.abc import Mapping

import numpy as np
import torch

from twoam.codec import Codec
from twoam.embodiment import Parts, Pose, vectors
from twoam.embodiment.body import Body
from twoam.kinematics import Chain
from twoam.messages import Array
from twoam_model.checkpoint import Checkpoint
from twoam_train.batches import Batches
from twoam_train.config import Config
from twoam_train.objective import Objective
from twoam_train.parallel import Processes
from twoam_train.samples import Source

BATCHES = 8
"""For each process. They are the same at every save, so the figures differ only by what was learnt."""


class Holdout:
    def __init__(self, source: Source, kinematics: Mapping[str, Chain], checkpoint: Checkpoint, config: Config) -> None:
        self._batches = Batches(source, checkpoint.spec, checkpoint.tokenizer, config)
        self._codec, self._parts, self._kinematics = Codec(checkpoint.spec), checkpoint.spec.contract.action, kinematics

    @torch.no_grad()
    def measure(self, objective: Objective, processes: Processes) -> dict[str, float]:
        """The flow loss, and the mean errors of whole predicted chunks. Every process must call it."""
        rows = []
        for index in range(processes.rank, BATCHES * processes.count, processes.count):
            samples, batch = self._batches.draw(index)
            batch = batch.to(processes.device)
            loss = objective(batch)[0].item()
            predicted = self._codec.decode_actions(objective.predict(batch).cpu().numpy(), samples.state)
            errors = action_errors(predicted, samples.actions, self._parts, self._kinematics)
            rows.append({"loss": loss} | {name: float(values.mean()) for name, values in errors.items()})
        processes.reshard(objective)
        means = torch.tensor([list(row.values()) for row in rows], device=processes.device).mean(dim=0)
        return {f"holdout_{name}": mean for name, mean in zip(rows[0], processes.mean(means), strict=True)}


def action_errors(a: Array, b: Array, parts: Parts, kinematics: Mapping[str, Chain]) -> dict[str, Array]:
    """The parity gate's measures. Joints are also compared by where their kinematics put the hand."""
    standard = vectors.standard(parts)
    body = Body(state=standard, target=standard, kinematics=dict(kinematics))
    sides = [vectors.convert(side.astype(np.float64), parts, standard) for side in (a, b)]
    compared = standard
    for arm in body.arms:
        hands = [hand for side in sides if (hand := body.pose(side, compared, arm)) is not None]
        if hands and Pose(arm=arm) not in compared:
            sides = [vectors.join(pair) for pair in zip(sides, hands, strict=True)]
            compared = (*compared, Pose(arm=arm))
    return vectors.errors(sides[0], sides[1], compared)
