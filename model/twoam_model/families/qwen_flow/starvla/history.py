"""How a run was trained. That depends on the code of its day, which its config does not record."""

from typing import Literal, NamedTuple, TypeVar

from twoam.cli import say
from twoam.config import Settings
from twoam.errors import InputError
from twoam_model.families.qwen_flow.starvla.expert import STATE_ENCODER
from twoam_model.families.qwen_flow.starvla.run import Run
from twoam_model.weights import Source

T = TypeVar("T")
Scaling = Literal["min_max", "q99", "mean_std", "none"]
"""StarVLA's normalisation modes. Its `binary` is `none` on a binary gripper."""


class Answers(Settings, frozen=True, kw_only=True):
    """The keys of `--starvla`. Each overrules the run's files."""

    attention: Literal["cross", "interleaved"] | None = None
    transformers: Literal[4, 5] | None = None
    include_state: bool | None = None
    action_scaling: Scaling | tuple[Scaling, ...] | None = None
    """One for the whole vector, or one for each of the embodiment's parts, or one for each number."""
    state_scaling: Scaling | tuple[Scaling, ...] | None = None
    robot: str | None = None
    """A key of dataset_statistics.json."""


class Training(NamedTuple):
    interleaved: bool
    transformers: int
    state: bool


_INTERLEAVING_BEGAN = "2026-06-16"
"""Before StarVLA's commit c521dec, every block of a layer-wise head attended to the backbone, whatever its config."""
_PUBLISHED = {
    "qwen3-vl-pi-libero-4in1": Answers(attention="cross", transformers=4),
    "qwen3vl-pi_v3-bridge-rt_1": Answers(attention="cross", transformers=4),
    "qwen3vl-gr00t-bridge-rt-1": Answers(transformers=4, include_state=False),
    "starvla-qwen3vl4b-piv3-robodojo": Answers(attention="interleaved", include_state=True),
    "qwen3vl4b-gr00t-robodojo": Answers(include_state=True),
}
"""From StarVLA's documents, its recipes, and its code on the day of each release."""


class History:
    """Each question goes to the user's answers, then to the run's files and what is known of published ones."""

    def __init__(self, run: Run, source: Source, answers: Answers, may_assume: bool) -> None:
        self._run, self._source, self._answers, self._may_assume = run, source, answers, may_assume
        self._published = _PUBLISHED.get(run.name.lower(), Answers())

    def training(self) -> Training:
        interleaved = self._attention() == "interleaved"
        # Without self-attention no action ever saw a state token. QwenPI_v3 has its state in the prompt.
        state = (interleaved or self._run.framework.name == "QwenPI_v3") and self._include_state()
        return Training(interleaved, self._transformers(), state)

    def _attention(self) -> str:
        run, dit = self._run, self._run.framework.action_model.diffusion_model_cfg
        if self._answers.attention:
            return self._answers.attention
        if dit.use_canonical_forward is not None:  # It came with the change, so it is meant.
            return "interleaved" if dit.use_canonical_forward else "cross"
        default = run.framework.name != "QwenPI_v3"
        if not (default if dit.interleave_self_attention is None else dit.interleave_self_attention):
            return "cross"
        if run.framework.name == "QwenGR00T" or self._published.attention == "interleaved":
            return "interleaved"
        later = {day > _INTERLEAVING_BEGAN for day in run.start_days()}
        if self._published.attention or run.early or later == {False}:
            say(f"{run.name} is from before StarVLA's commit c521dec, so it runs with no self-attention, as trained.")
            return "cross"
        if later == {True}:
            return "interleaved"
        doubt = f"whether its code had StarVLA's commit c521dec of {_INTERLEAVING_BEGAN}, which began self-attention"
        return self._unsettled(doubt, "attention", "interleaved", "cross", conflict=bool(later))

    def _transformers(self) -> int:
        if known := self._answers.transformers or self._published.transformers:
            return known
        majors = {int(version.partition(".")[0]) for version in self._run.transformers_versions()}
        if majors in ({4}, {5}):
            return majors.pop()
        doubt = "which transformers trained it. StarVLA pins 4, and 5 gives the head other features"
        return self._unsettled(doubt, "transformers", 4, 5, conflict=bool(majors))

    def _include_state(self) -> bool:
        run = self._run
        for said in (self._answers.include_state, run.data.include_state, self._published.include_state):
            if said is not None:
                return said not in (False, "False")  # The data loader's own test.
        if run.whole or not run.from_trainer:
            return False
        # Only the data loader's workers read the key, so config.yaml leaves it out.
        as_token = run.framework.name != "QwenPI_v3"
        if as_token and not self._state_encoder_learnt():
            return False
        doubt = "whether it took the robot's state, which config.full.yaml would"
        doubt += ". Its state encoder has been trained" * as_token
        return self._unsettled(doubt, "include_state", False, True, conflict=as_token)

    def _state_encoder_learnt(self) -> bool:
        """A linear layer starts uniform within ±1/√inputs, and without a state no gradient takes it out."""
        if (name := f"{STATE_ENCODER}layer2.weight") not in self._source:
            return False
        weight = self._source.peek(name)
        return bool(weight.abs().max() > 1.01 * weight.shape[-1] ** -0.5)  # The margin is for bf16's rounding.

    def _unsettled(self, doubt: str, key: str, usual: T, other: T, conflict: bool) -> T:
        """What StarVLA's present code would do, unless there is a sign against it or the policy may move hardware."""
        first, second = (f"--starvla {key}={str(value).lower()}" for value in (usual, other))
        if conflict or not self._may_assume:
            raise InputError(f"{self._run.folder} does not settle {doubt}. Pass {first} or {second}")
        say(f"The run does not say {doubt}. Taking {first}; if that is wrong, pass {second}.")
        return usual
