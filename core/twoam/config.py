"""Typed settings that reject unknown keys."""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from twoam.errors import InputError

T = TypeVar("T")


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of every config and stored description."""


def suggest(word: str, choices: list[str]) -> str:
    """A sentence that offers the nearest valid choice, or lists them all."""
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"Choose from: {', '.join(choices)}."


def convert(data: object, kind: type[T], source: str) -> T:
    """Validate plain `data` as `kind`. Errors name `source`, the key and the nearest key of its table."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        unknown = next(_unknown_keys(data, inspect.type_info(kind)), None) if "unknown field" in str(error) else None
        advice = f" {suggest(*unknown)}" if unknown and unknown[1] else ""
        raise InputError(f"{source}: {str(error).rstrip('.')}.{advice}") from None
    except UnicodeError as error:  # JSON can spell half a surrogate pair.
        raise InputError(f"{source}: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object. Python's own NaN and Infinity are read, for a later check to name."""
    if not path.is_file():
        raise InputError(f"{path} is missing")
    try:
        found = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    return convert(found, dict[str, Any], str(path))


def _unknown_keys(data: object, kind: inspect.Type) -> Iterator[tuple[str, list[str]]]:
    """Each with the keys of its own table, in the order that msgspec meets them. Its error's path omits dict keys."""
    match kind, data:
        case inspect.StructType(tag_field=tag_field) as table, dict(entries):
            if tag_field and entries.get(tag_field, table.tag) != table.tag:
                return  # Another member of the union.
            fields = {field.encode_name: field.type for field in table.fields}
            for key, value in entries.items():
                if key in fields:
                    yield from _unknown_keys(value, fields[key])
                elif key != tag_field and table.forbid_unknown_fields:
                    yield str(key), sorted([*fields, tag_field] if tag_field else fields)
        case inspect.UnionType(types=members), _:
            for member in members:
                yield from _unknown_keys(data, member)
        case inspect.DictType(value_type=inner), dict(entries):
            for value in entries.values():
                yield from _unknown_keys(value, inner)
        case inspect.CollectionType(item_type=inner), [*items]:
            for item in items:
                yield from _unknown_keys(item, inner)
        case inspect.TupleType(item_types=inners), [*items]:
            for item, inner in zip(items, inners, strict=False):
                yield from _unknown_keys(item, inner)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return msgspec.toml.decode(path.read_text(encoding="utf-8-sig"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid UTF-8 TOML: {error}") from None


def parse_change(text: str) -> tuple[str, Any]:
    """The dotted key and the value of `--set table.key=3`. The value is TOML, or else plain text."""
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, such as table.key=3, not `{text}`")
    try:
        return key.strip(), msgspec.toml.decode(f"value = {value}")["value"]
    except msgspec.DecodeError:
        return key.strip(), value  # The shell has taken its quotes away.


def apply_change(tables: dict[str, Any], dotted: str, value: Any) -> None:
    """Set a key such as `data.sets.0.path`, and make the tables that lead to it."""
    *parents, key = dotted.split(".")
    table: Any = tables
    try:
        for parent in parents:
            if isinstance(table, dict) and table.get(parent) is None:
                table[parent] = {}
            table = table[int(parent) if isinstance(table, list) else parent]
        table[key] = value
    except (ValueError, IndexError, TypeError):
        raise InputError(
            f"{dotted} cannot be set, because {'.'.join(parents)} is not a table. Tables in a list count from 0"
        ) from None
