"""Trains the eyes on one device, and writes them as one ONNX file."""

import logging
import time
import warnings
from pathlib import Path

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from twoam.cli import say
from twoam.errors import InputError, TwoamError
from twoam.eyes import METADATA_KEY, EyesSpec, cell_centres
from twoam.files import atomic
from twoam.messages import POINT_RANGE
from twoam_model.weights import read_file
from twoam_train.config import Config
from twoam_train.eyes.batches import Batch, encode
from twoam_train.eyes.network import HAND_WIDTH, Network
from twoam_train.sightings import SightingSource
from twoam_train.sources import open_data

SURVEY_SIZE = 2048
"""Sightings that are drawn to find the words, and to measure held-out episodes."""
WARMUP_SHARE, WEIGHT_DECAY = 0.05, 0.05
SAVE_PERIOD_S = 30.0


def train_eyes(config: Config, out: Path) -> None:
    """An interrupted run resumes from a file beside `out`."""
    if out.suffix.lower() != ".onnx":
        raise InputError(f"the eyes are an ONNX file, so {out} must end in .onnx")
    settings, data = config.eyes, open_data(config.data, config.final_contract())
    if not isinstance(source := data.train, SightingSource):
        raise InputError(f"{config.data.source} has no `draw_sightings`, which the eyes learn from")
    spec = _survey(source, settings.image_size)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(config.train.seed)
    network = Network(len(spec.words), settings.width).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), settings.lr, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, settings.lr, settings.steps, pct_start=WARMUP_SHARE)
    parts = {"network": network, "optimizer": optimizer, "schedule": schedule}
    resume, identity = out.with_suffix(".resume"), msgspec.json.encode([config.data, settings, spec]).decode()
    if resume.exists():
        if (saved := read_file(resume))["identity"] != identity:
            raise InputError(f"{resume} is of a run with other settings. Delete it, or choose another file")
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    say(f"training eyes of {sum(w.numel() for w in network.parameters()):,} parameters on {device.type}")
    saved_s = time.monotonic()
    for step in range(schedule.last_epoch, settings.steps):
        rng = np.random.default_rng([config.train.seed, step])
        batch = Batch(*(x.to(device) for x in encode(source.draw_sightings(rng, settings.batch), spec, rng)))
        with torch.autocast(device.type, torch.bfloat16, enabled=config.train.bf16):
            outputs = network(batch.pixels, batch.hand, batch.words)
        losses = _losses(batch, spec, *(output.float() for output in outputs))
        if not losses.isfinite().all():
            raise TwoamError(f"step {step + 1} gave NaN or infinity. Check the data and eyes.lr")
        losses.sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if time.monotonic() - saved_s > SAVE_PERIOD_S:
            with atomic(resume) as draft:
                torch.save({"identity": identity} | {name: part.state_dict() for name, part in parts.items()}, draft)
            say("step {} of {}: point {:.3f}, reached {:.3f}, holding {:.3f}".format(step + 1, settings.steps, *losses))
            saved_s = time.monotonic()
    _export(network.cpu().eval(), spec, out)
    resume.unlink(missing_ok=True)
    if isinstance(data.holdout, SightingSource):
        _report(network, spec, data.holdout)


def _survey(source: SightingSource, image_size: tuple[int, int]) -> EyesSpec:
    rng, words, decided = np.random.default_rng(0), set(), False
    for _ in range(SURVEY_SIZE // 64):
        for answer in (answer for sighting in source.draw_sightings(rng, 64) for answer in sighting.answers):
            words |= set(EyesSpec.split(answer.subtask))
            decided |= answer.reached == 1
    if not decided:
        raise InputError(
            "the eyes learn from picks and places with their points, and the data shows none. "
            "Check the labels with --review, and give each set its [data.sets.camera]"
        )
    return EyesSpec(image_size=image_size, words=tuple(sorted(words)))


def _shares(points: Tensor, spec: EyesSpec) -> Tensor:
    """[B, answers, rows, columns]: each point spread over its four cells, so that their mean is the point."""
    centres = torch.from_numpy(cell_centres(spec.grid)).to(points)
    along_x = 1 - (centres[0, :, 0] - points[..., :1]).abs() * (spec.grid[1] / POINT_RANGE)
    along_y = 1 - (centres[:, 0, 1] - points[..., 1:]).abs() * (spec.grid[0] / POINT_RANGE)
    return (along_y.clamp(min=0)[..., None] * along_x.clamp(min=0)[..., None, :]).nan_to_num()


def _losses(batch: Batch, spec: EyesSpec, heat: Tensor, reached: Tensor, holding: Tensor) -> Tensor:
    """A label names one object of several alike, so the best heat map has a peak on each."""
    shares = _shares(batch.points, spec).flatten(2)
    where = -(shares * heat.flatten(2).log_softmax(-1)).sum() / shares.sum().clamp(min=1)
    at_points = (shares * reached.flatten(2)).sum(-1)
    flags = batch.reached.where(shares.any(-1), torch.nan)
    return torch.stack([where, _flag_loss(at_points, flags), _flag_loss(holding, batch.holding)])


def _flag_loss(logits: Tensor, flags: Tensor) -> Tensor:
    known = ~flags.isnan()
    losses = F.binary_cross_entropy_with_logits(logits, flags.nan_to_num(), reduction="none")
    return (losses * known).sum() / known.sum().clamp(min=1)


@torch.no_grad()
def _report(network: Network, spec: EyesSpec, holdout: SightingSource) -> None:
    batch = encode(holdout.draw_sightings(np.random.default_rng(0), SURVEY_SIZE // 8), spec, None)
    heat, reached, _ = network(batch.pixels, batch.hand, batch.words)
    likeliest = torch.from_numpy(cell_centres(spec.grid)).flatten(0, 1)[heat.flatten(2).argmax(-1)]
    said = (_shares(batch.points, spec) * reached).sum((2, 3)) > 0
    right = (said == batch.reached)[~batch.reached.isnan()].float().mean()
    error = (likeliest - batch.points).norm(dim=-1).nanmedian()
    say(f"held out: the likeliest point is a median of {error:.0f} of 1000 off, and {right:.0%} of `reached` is right")


def _export(network: Network, spec: EyesSpec, out: Path) -> None:
    example = torch.zeros(1, *spec.image_size, 3), torch.zeros(1, HAND_WIDTH), torch.zeros(1, 2, len(spec.words))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It warns that torchvision is absent.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        program = torch.onnx.export(
            network,
            example,
            input_names=["pixels", "hand", "words"],
            output_names=["heat", "reached", "holding"],
            dynamic_shapes=({}, {}, {1: torch.export.Dim.DYNAMIC}),
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # They hold this machine's paths.
    program.model.metadata_props[METADATA_KEY] = msgspec.json.encode(spec).decode()
    with atomic(out) as draft:
        program.save(draft)
