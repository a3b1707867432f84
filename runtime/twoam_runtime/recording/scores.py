"""Sets of trials: their success rate, and a table of them for a spreadsheet."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from twoam import rates
from twoam.errors import InputError
from twoam.files import atomic
from twoam_runtime.recording.reader import Recording
from twoam_runtime.recording.redaction import Redactor
from twoam_runtime.recording.trials import RecordedTrial

COLUMNS = ("recording", "trial", "task", "outcome", "note", "duration_s", "corrections", "fault")


def read_trials(path: Path) -> dict[Path, list[RecordedTrial]]:
    """Of one recording, or of all in a folder. A repaired copy beside its original counts once."""
    files = sorted(file for file in path.rglob("*") if file.suffix.lower() == ".mcap") if path.is_dir() else [path]
    if not files or not path.exists():
        raise InputError(f"there is no recording at {path}. twoam-run writes one for each run")
    runs: dict[tuple[str, int], Recording] = {}
    for recording in map(Recording, files):
        runs.setdefault((recording.header.rules.run_id, recording.header.started_ns), recording)
    trials = {}
    for recording in runs.values():
        trials[recording.path], redact = recording.trials(), Redactor(recording.header)
        for trial in trials[recording.path]:
            trial.fault = trial.fault and redact.text(trial.fault)  # Version 1 kept more than is safe.
    return trials


def by_task(trials: Iterable[RecordedTrial]) -> dict[str, list[RecordedTrial]]:
    tasks = defaultdict(list)
    for trial in trials:
        tasks[trial.instruction].append(trial)
    return dict(tasks)


def counts(trials: Sequence[RecordedTrial]) -> tuple[int, int]:
    """The successes, and the trials that count: those that were marked and not discarded."""
    outcomes = [trial.outcome for trial in trials]
    return outcomes.count("success"), outcomes.count("success") + outcomes.count("failure")


def score(trials: Sequence[RecordedTrial]) -> str:
    return "; ".join([rates.in_words(*counts(trials)), *caveats(trials)])


def caveats(trials: Sequence[RecordedTrial]) -> list[str]:
    """What a success rate alone would hide."""
    outcomes = [trial.outcome for trial in trials]
    numbers = {
        "of the successes had corrections": sum(t.outcome == "success" and t.corrections > 0 for t in trials),
        "of the successes had no policy": sum(t.outcome == "success" and _is_taught(t) for t in trials),
        "discarded": outcomes.count("discarded"),
        "unmarked": outcomes.count("unmarked"),
    }
    return [f"{number} {words}" for words, number in numbers.items() if number]


def write_csv(path: Path, recorded: Mapping[Path, Sequence[RecordedTrial]]) -> None:
    """With a byte order mark, without which Excel does not read UTF-8."""
    with atomic(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(COLUMNS)
        for recording, trials in recorded.items():
            for trial in trials:
                task, note, fault = map(_as_text, (trial.instruction, trial.note, trial.fault or ""))
                row = trial.number, task, trial.outcome, note, round(trial.duration_s, 2), trial.corrections, fault
                writer.writerow((_as_text(recording.name, is_file=True), *row))


def _is_taught(trial: RecordedTrial) -> bool:
    return bool(trial.ticks["teaching"] or trial.ticks["guiding"])


def _as_text(text: str, is_file: bool = False) -> str:
    """A spreadsheet runs `=…` and `-…` as formulas, and makes a date of `3/5`, quoted or not. It leaves `'…` alone."""
    is_plain = not text or text[0].isalpha() or (is_file and text[0].isdigit())
    return text if is_plain else f"'{text}"
