"""A recording as one HTML page that needs no other file, no network and no script."""

import base64
import itertools
from importlib.resources import files

import jinja2
import msgspec

from twoam.images import jpeg
from twoam.video import draw_views
from twoam_runtime.recording.reader import Recording, read_views
from twoam_runtime.recording.summary import MODES, Series, Summary


def render(recording: Recording, summary: Summary, findings: dict[str, str]) -> str:
    span_s = summary.duration_s + summary.timeline.width_s
    stills = []
    for time_s, views_at, command in summary.stills:
        picture = draw_views(read_views(recording.path, views_at), command, f"{time_s:.1f} s")
        stills.append(base64.b64encode(jpeg(picture)).decode())
    source = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).from_string(source)
    return page.render(
        name=recording.path.name,
        facts=summary.facts() | {"ticks": summary.metrics.counts()} | findings,
        summary=summary,
        span_s=span_s,
        modes=MODES,
        timeline=_stretches(summary.timeline),
        plots={name: series for name, series in summary.plots.items() if any(series.columns.values())},
        stills=stills,
        settings=msgspec.json.format(
            msgspec.json.encode({"rules": summary.header.rules, "config": summary.header.config})
        ).decode(),
    )


def _stretches(timeline: Series) -> list[tuple[float, float, str]]:
    """Start, length and mode."""
    stretches = []
    for rank, group in itertools.groupby(sorted(timeline.columns), timeline.columns.__getitem__):
        columns = list(group)
        length = columns[-1] + 1 - columns[0]
        stretches.append((columns[0] * timeline.width_s, length * timeline.width_s, MODES[int(rank)]))
    return stretches
