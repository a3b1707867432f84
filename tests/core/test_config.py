"""An unknown key is answered from its own table."""

import re

import pytest

from twoam.config import Settings, convert
from twoam.embodiment import Embodiment
from twoam.errors import InputError


class Lens(Settings, frozen=True, rename={"focal_px": "focal"}):
    focal_px: float = 1
    tilt: float = 0


class Camera(Settings, frozen=True):
    path: str = ""
    lens: Lens | None = None


class Empty(Settings, frozen=True):
    pass


class Rig(Settings, frozen=True):
    cameras: dict[str, Camera] = {}
    spares: list[Camera] = []
    pair: tuple[Lens, Camera] | None = None
    empty: Empty = Empty()
    extra: dict[str, object] = {}


def advice(data, kind):
    with pytest.raises(InputError, match="unknown field") as caught:
        convert(data, kind, "file")
    return "".join(re.findall(r"(?:Did you|Choose).*", str(caught.value)))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"camera": 1}, "Did you mean `cameras`?"),
        ({"tilt": 1}, "Choose from: cameras, empty, extra, pair, spares."),
        ({"cameras": {"a": {}, "b": {"tilts": 1}}}, "Choose from: lens, path."),
        ({"cameras": {"a": {"path": "", "lens": {"path": ""}}}}, "Choose from: focal, tilt."),
        ({"spares": [{}, {"lens": {"FOCAL": 1}}]}, "Did you mean `focal`?"),
        ({"pair": [{"tilt": 1}, {"tilt": 1}]}, "Choose from: lens, path."),
        ({"extra": {"zz": 1}, "spares": [{"zz": 1}], "zz": 1}, "Choose from: lens, path."),
        ({"spares": [{"a`b": 1}]}, "Choose from: lens, path."),
        ({"empty": {"path": 1}}, ""),
    ],
)
def test_only_the_keys_own_table_is_offered(data, expected):
    assert advice(data, Rig) == expected


def test_a_part_is_answered_from_its_own_kind():
    pose, gripper = {"kind": "pose", "rotation": "rotvec"}, {"kind": "gripper", "rotation": "rotvec"}
    listed = advice({"state": [pose, gripper]}, Embodiment)
    assert "closed" in listed and "kind" in listed and "rotation" not in listed and "count" not in listed
    assert advice({"action": [{"kind": "joints", "cuont": 7}]}, Embodiment) == "Did you mean `count`?"
    assert "`count`" not in advice({"action": [{"kind": "pose", "cuont": 7}]}, Embodiment)
