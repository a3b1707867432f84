"""An evaluation's figures, as JSON and as a table."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from twoam.rates import interval
from twoam_sim.agents import caveats
from twoam_sim.evaluate import FORMAT, Conditions, Outcome
from twoam_sim.robot import LiberoOptions

MEASURES = ("strict", "relaxed", "completion")
PAPER = {
    "2AM": {"strict": 0.1183, "relaxed": 0.6300, "completion": 0.7629},
    "2AM, language only": {"strict": 0.0725, "relaxed": 0.1942, "completion": 0.5372},
    "π0 reproduction": {"strict": 0.1225, "relaxed": 0.3742, "completion": 0.7079},
}
"""Over all ten tasks, with a 4B Action Model."""


def summarise(conditions: Conditions, outcomes: Sequence[Outcome], expected: int) -> dict[str, Any]:
    outcomes = sorted(outcomes, key=lambda outcome: (outcome.task, outcome.episode))
    tasks = dict.fromkeys(outcome.task for outcome in outcomes)
    return {
        "format": FORMAT,
        "overall": _figures(outcomes),
        "tasks": {str(task): _figures([outcome for outcome in outcomes if outcome.task == task]) for task in tasks},
        "paper": PAPER,
        "notes": _notes(conditions, outcomes, expected),
        "conditions": conditions,
        "episodes": outcomes,
    }


def print_report(report: dict[str, Any]) -> None:
    table = Table("LIBERO-Mem, %", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("Runs", *map(str.capitalize, MEASURES)):
        table.add_column(heading, justify="right")
    rows = {f"T{task}": figures for task, figures in report["tasks"].items()} | {"Overall": report["overall"]}
    for label, figures in rows.items():
        spans = (f"{100 * low:.0f}–{100 * high:.0f}" for low, high in figures["intervals"].values())
        cells = (f"{100 * figures[name]:.1f} {f'({span})':>8}" for name, span in zip(MEASURES, spans, strict=True))
        table.add_row(label, str(figures["episodes"]), *cells, style="bold" if label == "Overall" else None)
    table.add_section()
    for label, figures in PAPER.items():
        table.add_row(label, "paper", *(f"{100 * figures[name]:.2f}{'':>8}" for name in MEASURES), style="dim")
    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table, *report["notes"], sep="\n")


def _figures(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    means = {name: fmean(getattr(outcome.score, name) for outcome in outcomes) for name in MEASURES}
    intervals = {name: interval(mean, len(outcomes)) for name, mean in means.items()}
    return {**means, "episodes": len(outcomes), "intervals": intervals}


def _layouts(world: LiberoOptions) -> str:
    if world.paper is True:
        return "the 2AM authors' protocol, on steadied official layouts"
    return "official unseen layouts" if world.layouts else "seeded layouts"


def _notes(conditions: Conditions, outcomes: Sequence[Outcome], expected: int) -> list[str]:
    world = conditions.world
    delays = f"{conditions.policy_delay_ms:g} ms for the policy and {conditions.agent_delay_ms:g} ms for the Agent"
    setting = [
        "Lockstep" if conditions.pacing.lockstep else f"Real time, with delays of {delays}",
        f"{conditions.agent} Agent",
        _layouts(world),
        f"seed {world.seed}",
        "LIBERO's own look" if world.stock_look else "lighter meshes (--stock-look draws LIBERO's own)",
        *["no hints"] * (not conditions.hints),
        *[f"knocks in {sum(outcome.knocked for outcome in outcomes)} episodes"] * (world.disturb is True),
        *["blank images"] * world.blank_images,
    ]
    notes = [f"{'; '.join(setting)}.", "Brackets are 95% intervals. The paper's figures cover all ten tasks."]
    notes += caveats(conditions.agent, conditions.agent_options, conditions.hints)
    if asked := [outcome for outcome in outcomes if outcome.question]:
        notes.append(f"The Agent needed help in {len(asked)} episodes, first in {asked[0].name}: {asked[0].question}")
    if faults := [outcome for outcome in outcomes if outcome.fault]:
        notes.append(f"The guard stopped {len(faults)} episodes, the first ({faults[0].name}) for: {faults[0].fault}")
    if len(outcomes) < expected:
        notes.append(f"Only {len(outcomes)} of {expected} episodes: copy the other shards' files here and run again.")
    return notes
