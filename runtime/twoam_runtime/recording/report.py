"""A recording as one HTML page that needs no other file, no network and no script."""

import base64
import math
from functools import partial
from importlib.resources import files
from typing import NamedTuple

import jinja2
import msgspec

from twoam.images import fitted, jpeg, resize
from twoam.prompt import command_text
from twoam.video import draw_command
from twoam_runtime.recording.reader import Recording, read_views
from twoam_runtime.recording.scores import by_task, score
from twoam_runtime.recording.stills import Still
from twoam_runtime.recording.summary import Summary
from twoam_runtime.recording.timeline import AUTHORS, STATES

PICTURE_SIDE_PX = 448
MOST_AXIS_MARKS = 10


class Picture(NamedTuple):
    camera: str
    jpeg_base64: str
    stale_s: float | None


def render(recording: Recording, summary: Summary, findings: dict[str, str]) -> str:
    timeline, header = summary.timeline, summary.header
    span_s = timeline.time_s + timeline.states.width_s
    source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).from_string(source)
    return page.render(
        name=recording.path.name,
        facts=summary.facts() | {"ticks": summary.metrics.counts()} | findings,
        summary=summary,
        tasks=by_task(summary.trial_log.trials),
        score=score,
        span_s=span_s,
        marks_s=_axis_marks(span_s),
        states=timeline.states.stretches(STATES, span_s),
        authors=timeline.authors.stretches(AUTHORS, span_s),
        plots={name: series for name, series in summary.plots.items() if any(series.columns.values())},
        pictures=partial(_pictures, recording),
        command_text=command_text,
        settings=msgspec.json.format(msgspec.json.encode({"rules": header.rules, "config": header.config})).decode(),
    )


def _pictures(recording: Recording, still: Still) -> list[Picture]:
    views = [resize(view, fitted(view, PICTURE_SIDE_PX)[::-1]) for view in read_views(recording.path, still.views_at)]
    views[0] = draw_command(views[0], still.command)
    return [
        Picture(camera, base64.b64encode(jpeg(view)).decode(), still.stale_s.get(camera))
        for camera, view in zip(recording.header.rules.contract.cameras, views, strict=True)
    ]


def _axis_marks(span_s: float) -> list[float]:
    """Round times, 1, 2 or 5 times a power of ten apart."""
    power = 10.0 ** math.floor(math.log10(span_s / MOST_AXIS_MARKS))
    step_s = next(power * factor for factor in (1, 2, 5, 10, 20) if span_s / (power * factor) <= MOST_AXIS_MARKS)
    return [index * step_s for index in range(math.ceil(span_s / step_s))]
