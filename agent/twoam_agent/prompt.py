"""Memory as a prompt. What never changes comes first and the new picture last, so that prefix caches hit."""

import base64
from collections.abc import Sequence
from typing import Any, TypeAlias

from twoam_agent.dialect import Coordinates
from twoam_agent.ledger import Ledger
from twoam_agent.memory import Memory
from twoam_agent.plan import TAKING, Stage, origin_of
from twoam_agent.reply import POINTS

Part: TypeAlias = str | bytes
"""Text, or a JPEG."""

_ROLE = """\
You steer a robot arm with one gripper through a task. Each turn you get the task, a record of what has happened and \
the current picture. A motor policy with no memory carries out your command for about a second. \
Answer with one line of JSON that has the keys you are asked for, and use null for what is absent."""

_MEANINGS = {
    "seen": "true or false, the answer to the question, from the last picture alone",
    "held": "true if the object is still in the gripper",
    "replan": "true only if the plan cannot achieve the task",
    "subtask": "what the arm should do now, in a few words. Null keeps the current stage's words",
    "grasp": "the centre of the object being moved, or null if it cannot be seen",
    "place": "the centre of its destination",
    "origin": "the centre of what the object stands on",
    "move": "where the gripper should be in a second, if it needs steering",
    "done": "true only when the whole task is complete",
}

_PLANNING = """\
plan: the stages in order, each with do, say, at and hidden.
do: pick (take and lift), place (put down and let go), grasp (take hold, as of a handle), release (let go), or other \
(press, pull, wipe: the gripper keeps what it holds). Moving an object is a pick and then a place.
say: a few words that name the stage's object and destination beyond doubt.
at: null, or a point to recall from stage N: "object of N", "origin of N" (what its object stood on) or \
"destination of N".
hidden: true if the object cannot be seen once it is placed.
repeat: how many times the whole plan is carried out, usually 1.
ends_holding: true only if the task ends with something in the gripper."""

_FOR_EYES = """\
which: where several things fit and at is null, any of: other (not used by an earlier stage), empty, leftmost, \
rightmost, nearest.
Where they fit the task, word each say with these words alone: """

_QUESTIONS = {
    "grasp": "Has the gripper taken hold of it?",
    "release": "Has the gripper let go?",
    "pick": "Is the object held in the gripper, lifted clear of what it stood on?",
    "place": "Is the object resting at its destination?",
    "other": "Has this stage been carried out?",
}


def system(instruction: str, coordinates: Coordinates, hints: bool) -> str:
    """It holds the task, because Ollama drops the oldest other parts of a prompt that is too long for it."""
    meanings = [f"{key}: {meaning}." for key, meaning in _MEANINGS.items() if hints or key not in POINTS]
    points = [f"A point is {coordinates.description}."] if hints else []
    return "\n".join([_ROLE, *meanings, *points, f"Task: {instruction}\n"])


def past(memory: Memory) -> list[Part]:
    """From one round to the next this only grows at its end, until the log is halved."""
    parts: list[Part] = [] if memory.opening is None else ["At the start:", memory.opening]
    if memory.ledger is not None:
        plan = memory.ledger.plan
        stages = [f"{number}. {_described(stage)}" for number, stage in enumerate(plan.stages, 1)]
        parts.append("\n".join([f"Plan, to be carried out {plan.repeat} time(s):", *stages]))
    for entry in memory.log:
        parts += [entry.text] if entry.keyframe is None else [entry.text, entry.keyframe]
    return parts


def standing(memory: Memory, coordinates: Coordinates) -> str:
    """The count, stage, objects and destinations, none of which depend on the log."""
    ledger = memory.ledger
    if ledger is None:
        return f"The gripper is {'closed' if memory.gripping else 'open'}, and has let go {memory.releases} time(s)."
    # Nothing here gives away the gripper's state: the VLM's reading is to be a second witness, not an echo.
    lines = [f"Repetitions complete: {ledger.repetitions} of {ledger.plan.repeat}."]
    for index, stage in enumerate(ledger.plan.stages[: ledger.index]):
        if point := ledger.places.point(origin_of(index) if stage.do in TAKING else ledger.plan.target(index)):
            lines.append(f"Stage {index + 1} took place at {coordinates.write(point)}.")
    lines.append(f"Current stage: {ledger.index + 1}. {ledger.stage.say}")
    # A point that the VLM has yet to bear out is left unsaid, as it would only be echoed.
    if (point := ledger.point) and (ledger.stage.at or ledger.stage.do == "place") and not ledger.regrasping:
        lines.append(
            f"Its {'object' if ledger.stage.do in TAKING else 'destination'} is at {coordinates.write(point)}."
        )
    return "\n".join(lines)


def question(ledger: Ledger | None, keys: tuple[str, ...]) -> str:
    if ledger is None:
        asked = "Give the next command." if "subtask" in keys else "Is the whole task complete?"
    elif "seen" in keys:
        asked = f"Question: {_QUESTIONS[ledger.stage.do]}"
    else:
        asked = "Look again."
    return f"{asked}\nKeys: {', '.join(keys)}"


def planning(keys: tuple[str, ...], words: Sequence[str], ledger: Ledger | None = None, trouble: str = "") -> str:
    """`words` are those of the eyes that will follow the plan, if there are any."""
    asked = "Plan the task, and command its first stage."
    if ledger is not None:
        asked = (
            f"Trouble: {trouble}. If the plan is at fault, give all of it anew, with the whole count. Begin with its "
            f"first {ledger.stages_done[1]} stage(s), which are done. Otherwise give null."
        )
    return "\n".join([_PLANNING, *([_FOR_EYES + " ".join(words)] if words else []), asked, f"Keys: {', '.join(keys)}"])


def _described(stage: Stage) -> str:
    return f"{stage.say} ({stage.do}{f', at the {stage.at}' if stage.at else ''})"


def messages(prompt: list[Part]) -> list[dict[str, Any]]:
    """The first part is the system's."""

    def encoded(part: Part) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": f"{part}\n"}
        return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(part).decode()}"}}

    return [{"role": "system", "content": prompt[0]}, {"role": "user", "content": list(map(encoded, prompt[1:]))}]
