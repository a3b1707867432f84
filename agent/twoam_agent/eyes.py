"""The local Agent's eyes: a small network that finds what a subtask names, and says whether it is reached."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from twoam.errors import InputError
from twoam.eyes import FORMAT, METADATA_KEY, EyesSpec, cell_centres
from twoam.images import resize
from twoam.messages import Array, Point

SHIPPED = Path(__file__).with_name("libero-mem.onnx")
LEAST_SHARE = 0.03
"""Of the heat map, for a peak to be a candidate."""
PEAK_CELLS = 1
"""A peak takes in the cells this near to it."""


class Candidate(NamedTuple):
    point: Point
    share: float
    """How much of the network's belief lies here, from 0 to 1."""
    reached: bool
    """Of a destination: the object rests there now. Of an object: it is the one in the gripper."""


class Sight(NamedTuple):
    candidates: tuple[Candidate, ...]
    """Each object that a pick could mean, or each destination that a place could, the likeliest first."""
    holding: bool
    """Something is between the fingers."""


class Eyes:
    def __init__(self, path: Path = SHIPPED) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        try:
            self._session = onnxruntime.InferenceSession(path.read_bytes(), options, ["CPUExecutionProvider"])
            described = msgspec.json.decode(self._session.get_modelmeta().custom_metadata_map[METADATA_KEY])
            if described["format"] != FORMAT:
                raise ValueError(f"they have format {described['format']}, and this twoam reads {FORMAT}")
            self.spec = msgspec.convert(described, EyesSpec)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise InputError(f"{path} does not hold eyes that twoam-train wrote: {error}") from None
        self._centres = cell_centres(self.spec.grid)

    @property
    def words(self) -> Sequence[str]:
        return self.spec.words

    def unknown_words(self, subtask: str) -> list[str]:
        """Those that no training label had. `look` ignores them."""
        return [word for word in self.spec.split(subtask) if word not in self.spec.words]

    def look(self, image: Array, state: Array, subtasks: Sequence[str]) -> list[Sight]:
        """One sight for each subtask, worded as the policy's are: `pick up the bowl`, `place the bowl on the plate`."""
        inputs = {
            "pixels": resize(image, self.spec.image_size)[None].astype(np.float32),
            "hand": self.spec.encode_hand(state[None]),
            "words": self.spec.encode_words(subtasks)[None],
        }
        [heat], [reached], [holding] = self._session.run(None, inputs)
        return [Sight(self._peaks(*maps), bool(holding > 0)) for maps in zip(heat, reached, strict=True)]

    def _peaks(self, heat: Array, reached: Array) -> tuple[Candidate, ...]:
        belief = np.exp(heat - heat.max())
        belief /= belief.sum()
        found = []
        while belief.sum() >= LEAST_SHARE and belief.max() >= LEAST_SHARE / (2 * PEAK_CELLS + 1) ** 2:
            top = np.unravel_index(belief.argmax(), belief.shape)
            near = tuple(slice(max(0, index - PEAK_CELLS), index + PEAK_CELLS + 1) for index in top)
            if (share := float(belief[near].sum())) >= LEAST_SHARE:
                weights = belief[near] / share
                x, y = np.tensordot(weights, self._centres[near]).tolist()
                found.append(Candidate((x, y), share, bool((weights * reached[near]).sum() > 0)))
            belief[near] = 0
        return tuple(sorted(found, key=lambda candidate: -candidate.share))
