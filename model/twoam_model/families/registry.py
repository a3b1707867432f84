"""Every kind of model. A new one is a folder beside this file, and an entry here."""

from twoam.config import suggest
from twoam.errors import InputError
from twoam_model.families.pi.family import Pi
from twoam_model.families.qwen_flow.family import QwenFlow
from twoam_model.families.smolvla.family import SmolVla
from twoam_model.family import Family

FAMILIES: tuple[Family, ...] = (Pi(), SmolVla(), QwenFlow())
"""In the order of asking. Those that download least of a repository come first."""


def named(name: str) -> Family:
    families = {family.name: family for family in FAMILIES}
    if name not in families:
        raise InputError(f"this twoam has no model family `{name}`, so upgrade it. {suggest(name, [*families])}")
    return families[name]


def of(config: object) -> Family:
    return next(family for family in FAMILIES if isinstance(config, family.config))
