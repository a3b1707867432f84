"""Plans as TOML files: the user's own, and those that ship for LIBERO-Mem."""

import functools
from pathlib import Path
from typing import get_args

from twoam.config import convert, read_toml, suggest
from twoam.errors import InputError
from twoam_agent.plan import Kind, Plan, Selector

VERSION = 1
SHIPPED = Path(__file__).with_name("plans")
MAX_BYTES = 1 << 16


def read_plan(path: Path) -> tuple[Plan, str | None]:
    """The plan, and the instruction that it is for, if it names one."""
    if not path.is_file():
        raise InputError(f"there is no plan at {path}. Give --plan a TOML file")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than a plan may be, {MAX_BYTES >> 10} KiB")
    tables = read_toml(path)
    if (version := tables.pop("version", None)) != VERSION:
        found = "has no version" if version is None else f"has version {version!r}"
        raise InputError(f"{path} {found}, and this twoam reads plans that begin with `version = {VERSION}`")
    if not isinstance(instruction := tables.pop("instruction", None), str | None):
        raise InputError(f"{path}: instruction must be text")
    if isinstance(stages := tables.get("stages"), list):
        tables["stages"] = [_as_typed(stage, f"{path}: stage {number}") for number, stage in enumerate(stages, 1)]
    plan = convert(tables, Plan, str(path))
    try:
        plan.check()
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if plan.lacks_an_ending:
        raise InputError(f"{path} ends with the gripper full. Add a place or a release, or `ends_holding = true`")
    return plan.folded(), instruction


def shipped_plan(instruction: str) -> Plan:
    if (plan := _shipped().get(_plain(instruction))) is None:
        raise InputError(f'the local Agent has no plan for "{instruction}". Give --plan FILE, or let a --vlm make one')
    return plan


def _as_typed(stage: object, source: str) -> object:
    """Letter case and spacing carry no meaning, and one selector needs no list. Wrong types are left to `convert`."""
    if not isinstance(stage, dict):
        return stage

    def choice(word: object, choices: list[str]) -> object:
        if isinstance(word, str) and (word := word.strip().lower()) not in choices:
            raise InputError(f"{source} has `{word}`. {suggest(word, choices)}")
        return word

    tidy = {key: " ".join(value.split()) if isinstance(value, str) else value for key, value in stage.items()}
    if "do" in tidy:
        tidy["do"] = choice(tidy["do"], [*get_args(Kind)])
    which = tidy.get("which", [])
    return tidy | {
        "which": [choice(word, [*get_args(Selector)]) for word in (which if isinstance(which, list) else [which])]
    }


@functools.cache
def _shipped() -> dict[str, Plan]:
    return {_plain(instruction or ""): plan for plan, instruction in map(read_plan, sorted(SHIPPED.glob("*.toml")))}


def _plain(instruction: str) -> str:
    return "".join(instruction.casefold().split()).rstrip(".")
