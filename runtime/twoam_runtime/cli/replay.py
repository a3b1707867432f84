"""twoam-replay: look into a recording."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from twoam.cli import command, exclusive, keys_option, progress, say
from twoam.errors import InputError

if TYPE_CHECKING:
    from twoam_runtime.recording import Entry, Recording
    from twoam_runtime.recording.recorder import Sink
    from twoam_runtime.recording.replay import Comparison

SHOWN_FAULTS = 20


def _newest(path: Path) -> Path:
    found = max(path.glob("*.mcap"), key=lambda file: file.stat().st_mtime, default=None) if path.is_dir() else path
    if found is None or not found.exists():
        raise InputError(f"there is no recording at {path}. twoam-run writes one for each run")
    return found


def _sinks(video: Path | None, repair: Path | None, recording: "Recording", stack: ExitStack) -> Iterator["Sink"]:
    from twoam.files import atomic
    from twoam_runtime.recording.video import VideoSink
    from twoam_runtime.recording.writer import RecordingWriter

    if video:
        draft = stack.enter_context(atomic(video))
        yield stack.enter_context(closing(VideoSink(draft, recording.header.rules.contract.rate_hz)))
    if repair:
        yield stack.enter_context(closing(RecordingWriter(stack.enter_context(atomic(repair)), recording.header)))


def _findings(
    recording: "Recording", repaired: Path | None, result: "Comparison", compared_with: str | None
) -> dict[str, str]:
    remedy = recording.remedy if repaired is None else f"{repaired} holds all that was whole"
    findings = {"ending": f"cut short: the run was killed, or is still going. {remedy}"} if recording.cut else {}
    if compared_with is not None:
        findings |= {"compared with": compared_with, "its chunks": str(result.chunks)}
        if result.faulty_chunks or result.skipped_chunks:
            findings["its chunks"] += f"; {result.faulty_chunks} are faulty, and {result.skipped_chunks} were skipped"
    others = f"; {result.other_decisions} steps decide otherwise" if result.other_decisions else ""
    return findings | {"replayed targets": f"{result.targets}{others}"}


def _score(path: Path, csv: Path | None, other: Path | None) -> int:
    from twoam_runtime.operator.display import printable
    from twoam_runtime.recording import comparison, scores

    if other is not None:
        lines = comparison.compare(path, other)
    else:
        assert csv is not None
        recorded = scores.read_trials(path)
        scores.write_csv(csv, recorded)
        trials = [trial for trials in recorded.values() for trial in trials]
        lines = [f"{task or 'no task'}: {scores.score(own)}" for task, own in scores.by_task(trials).items()]
        lines.append(f"all: {scores.score(trials)}")
    print(*map(printable, lines), sep="\n")
    return 0


@command("twoam-replay")
@click.argument("path", type=Path, default="recordings", metavar="[RECORDING]")
@click.option("--video", type=Path, metavar="FILE", help="write an MP4 with the hints drawn")
@click.option("--html", type=Path, metavar="FILE", help="write a report in one file")
@click.option("--csv", type=Path, metavar="FILE", help="only write the trials as a table, those of a whole folder too")
@click.option(
    "--compare", type=Path, metavar="OTHER", help="only compare two sets of trials, or two twoam-eval reports"
)
@click.option(
    "--repair", type=Path, metavar="FILE", help="copy what is whole of a recording, with an index for viewers"
)
@click.option("--bundle", metavar="DIR", help="compute every chunk again with this bundle")
@click.option("--policy", "address", metavar="ADDRESS", help="compute every chunk again with this server")
@click.option("--engine", default="auto", metavar="NAME", help="the bundle's engine")
@keys_option
@click.option("--tolerance-mm", type=float, metavar="MM", help="fail on a larger difference, or any gripper flip")
def main(
    path: Path,
    video: Path | None,
    html: Path | None,
    csv: Path | None,
    compare: Path | None,
    repair: Path | None,
    bundle: str | None,
    address: str | None,
    engine: str,
    keys: str | None,
    tolerance_mm: float | None,
) -> int:
    """Summarise a recording, draw it, and play it through the control step or another bundle.

    RECORDING is a file, or a folder for its newest one (default: recordings). --csv and --compare take all in a folder.
    """
    exclusive("--bundle", "--policy")
    for other in ("--video", "--html", "--repair", "--bundle", "--policy", "--tolerance-mm"):
        exclusive("--csv", "--compare", other)
    if not path.exists() or not (csv or compare):
        path = _newest(path)
    for output in (video, html, repair, csv):
        if output and output.exists() and (output.is_dir() or output.suffix == ".mcap" or output.samefile(path)):
            raise InputError(f"{output} exists, and a recording or a folder is never overwritten. Name another file")
    if csv or compare:
        return _score(path, csv, compare)

    from twoam.files import atomic
    from twoam_runtime import Policy
    from twoam_runtime.operator.display import print_metrics, printable
    from twoam_runtime.recording import Recording, report
    from twoam_runtime.recording.redaction import Redactor
    from twoam_runtime.recording.replay import replay
    from twoam_runtime.recording.summary import Summary

    recording = Recording(path, salvage=repair is not None)
    redact = Redactor(recording.header)  # Version 1 kept more than is safe.
    summary = Summary(redact.header)
    with ExitStack() as stack:
        policy = None
        if bundle:
            policy = stack.enter_context(Policy.load(bundle, engine))
        elif address:
            policy = stack.enter_context(Policy.connect(address, keys=keys))
        sinks = list(_sinks(video, repair, recording, stack))

        def entries() -> Iterator["Entry"]:
            stream = recording.entries("all" if sinks else "exact" if policy else "none")
            for entry in progress(stream, "Replaying"):
                summary.add(replace(entry, step=redact(entry.step)))
                for sink in sinks:
                    sink.write(entry)
                yield entry

        result = replay(entries(), recording.header.rules, policy)
        if video and not summary.stills.spread:
            raise InputError(f"{path} holds no views, so there is no video to make")

    findings = _findings(recording, repair, result, None if policy is None else redact.text(policy.description))
    if html:
        with atomic(html) as draft:
            draft.write_text(report.render(recording, summary, findings), encoding="utf-8")
    for name, text in ({"file": str(path)} | summary.facts() | findings).items():
        print(f"{name + ':':18}{printable(text)}")
    for fault in list(summary.faults)[-SHOWN_FAULTS:]:
        print(f"fault at {fault.time_s:.2f} s: {printable(fault.text)}")
    print_metrics(summary.metrics)
    if tolerance_mm is None:
        return 0
    if policy is not None and not result.chunks.actions:
        raise InputError("no chunk could be compared, so nothing was checked")
    if not (passed := result.is_within(tolerance_mm)):
        say(f"error: the replay is not within {tolerance_mm:g} mm of the recording")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
