"""Two sets of trials, or two of twoam-eval's reports, side by side."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from twoam import rates
from twoam.errors import InputError
from twoam_runtime.recording import scores

REPORT_NAME = "report.json"
ALL = "all"

Share = Annotated[float, Meta(ge=0, le=1)]


class _Figures(msgspec.Struct):
    strict: Share
    relaxed: Share
    completion: Share
    episodes: Annotated[int, Meta(ge=1)]


class _Report(msgspec.Struct):
    """As much of twoam-eval's as is compared."""

    overall: _Figures
    tasks: dict[str, _Figures]
    conditions: dict[str, Any]


class _Rate(NamedTuple):
    mean: float
    trials: int


class _Side(NamedTuple):
    kind: str
    rates: dict[str, _Rate]
    """By row."""
    tasks: dict[str, int]
    """How many trials of each count."""
    conditions: dict[str, Any]
    caveats: list[str]


def compare(first: Path, second: Path) -> list[str]:
    a, b = _read(first), _read(second)
    if a.kind != b.kind:
        raise InputError(f"{first} holds {a.kind} and {second} holds {b.kind}. Compare two of one kind")
    lines = [
        f"{name}: {'; '.join([str(path), *side.caveats])}" for name, path, side in (("A", first, a), ("B", second, b))
    ]
    lines += [f"{row}: {_contrast(a.rates.get(row), b.rates.get(row))}" for row in a.rates | b.rates]
    if any(
        a.tasks.get(task, 0) * sum(b.tasks.values()) != b.tasks.get(task, 0) * sum(a.tasks.values())
        for task in a.tasks | b.tasks
    ):
        lines.append(f"The two have other tasks, or other shares of them, so `{ALL}` compares unlike things.")
    if changed := list(_differences(a.conditions, b.conditions)):
        lines.append(f"The conditions differ in: {', '.join(changed)}.")
    return lines


def _read(path: Path) -> _Side:
    report = path / REPORT_NAME if path.is_dir() else path
    return _evaluation(report) if report.suffix.lower() == ".json" and report.is_file() else _trials(path)


def _evaluation(path: Path) -> _Side:
    try:
        report = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_Report)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a report of twoam-eval: {error}") from None
    rows = {ALL: report.overall} | {f"T{task}": figures for task, figures in report.tasks.items()}
    figures = {
        f"{row}, {measure}": _Rate(getattr(each, measure), each.episodes)
        for row, each in rows.items()
        for measure in ("strict", "relaxed", "completion")
    }
    tasks = {task: each.episodes for task, each in report.tasks.items()}
    return _Side("an evaluation", figures, tasks, report.conditions, [])


def _trials(path: Path) -> _Side:
    trials = [trial for own in scores.read_trials(path).values() for trial in own]
    if not scores.counts(trials)[1]:
        raise InputError(f"no trial in {path} is marked as a success or a failure, so there is nothing to compare")
    tasks = {f'"{task}"': scores.counts(own) for task, own in scores.by_task(trials).items()}
    rows = {ALL: scores.counts(trials)} | tasks
    figures = {row: _Rate(successes / count, count) for row, (successes, count) in rows.items() if count}
    return _Side("trials", figures, {task: count for task, (_, count) in tasks.items()}, {}, scores.caveats(trials))


def _contrast(a: _Rate | None, b: _Rate | None) -> str:
    sides = ", ".join(f"{name} {rate.mean:.0%} of {rate.trials}" for name, rate in (("A", a), ("B", b)) if rate)
    if a is None or b is None:
        return f"only {sides}"
    low, high = rates.difference_interval(*a, *b)
    verdict = "B is better" if low > 0 else "A is better" if high < 0 else "no clear difference"
    points = f"{100 * (b.mean - a.mean):+.0f} points (95% interval {100 * low:+.0f} to {100 * high:+.0f})"
    return f"{sides}; {points}: {verdict}"


def _differences(a: dict[str, Any], b: dict[str, Any]) -> Iterator[str]:
    for key in a | b:
        if isinstance(a.get(key), dict) and isinstance(b.get(key), dict):
            yield from (f"{key}.{inner}" for inner in _differences(a[key], b[key]))
        elif a.get(key) != b.get(key):
            yield key
