"""Settings for `--set`."""

import json


def inline(value):
    """Plain data as a TOML value."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}={inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(inline, value)) + "]"
    return json.dumps(value)
