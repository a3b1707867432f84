"""Memory as a prompt. What never changes comes first and the new picture last, so that prefix caches hit."""

import base64
from typing import Any, TypeAlias

from twoam.messages import HINTS
from twoam_agent.dialect import Coordinates
from twoam_agent.ledger import Ledger
from twoam_agent.memory import Memory

Part: TypeAlias = str | bytes
"""Text, or a JPEG."""

_ROLE = """\
You steer a robot arm with one gripper through a task. Each turn you get the task, a record of what has happened and \
the current picture. A motor policy with no memory carries out your command for about a second. \
Answer with one line of JSON that has the keys you are asked for, and use null for what is absent."""

_MEANINGS = {
    "plan": "a list of short stages in order, each naming its object and destination beyond doubt. "
    'Moving an object is two stages: "pick up the <object>", then "place the <object> on the <destination>"',
    "repeat": "how many times the whole plan is carried out, usually 1",
    "seen": "true or false, the answer to the question, from the last picture alone",
    "subtask": "what the arm should do now, in a few words. Null keeps the current stage's words",
    "grasp": "the centre of the object being moved",
    "place": "the centre of its destination",
    "move": "where the gripper should be in a second, if it needs steering",
    "done": "true only when the whole task is complete",
}

_QUESTIONS = {
    "pick": "Is the object held in the gripper, lifted clear of what it stood on?",
    "place": "Is the object resting at its destination?",
    "other": "Has this stage been carried out?",
}


def system(instruction: str, coordinates: Coordinates, hints: bool) -> str:
    """It holds the task, because Ollama drops the oldest other parts of a prompt that is too long for it."""
    meanings = [f"{key}: {meaning}." for key, meaning in _MEANINGS.items() if hints or key not in HINTS]
    points = [f"A point is {coordinates.description}."] if hints else []
    return "\n".join([_ROLE, *meanings, *points, f"Task: {instruction}\n"])


def past(memory: Memory) -> list[Part]:
    """From one round to the next this only grows at its end, until the log is halved."""
    parts: list[Part] = [] if memory.opening is None else ["At the start:", memory.opening]
    if memory.ledger is not None:
        plan = memory.ledger.plan
        stages = [f"{number}. {stage}" for number, stage in enumerate(plan.stages, 1)]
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
    for index in range(ledger.index):
        if point := ledger.point(index):
            lines.append(f"Stage {index + 1} took place at {coordinates.write(point)}.")
    return "\n".join([*lines, f"Current stage: {ledger.index + 1}. {ledger.stage}"])


def question(ledger: Ledger | None, keys: tuple[str, ...]) -> str:
    if ledger is not None:
        asked = f"Question: {_QUESTIONS[ledger.kind]}"
    elif "plan" in keys:
        asked = "Plan the task, and command its first stage."
    else:
        asked = "Give the next command." if "subtask" in keys else "Is the whole task complete?"
    return f"{asked}\nKeys: {', '.join(keys)}"


def messages(prompt: list[Part]) -> list[dict[str, Any]]:
    """The first part is the system's."""

    def encoded(part: Part) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": f"{part}\n"}
        return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(part).decode()}"}}

    return [{"role": "system", "content": prompt[0]}, {"role": "user", "content": list(map(encoded, prompt[1:]))}]
