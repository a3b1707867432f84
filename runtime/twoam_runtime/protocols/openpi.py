"""openpi's protocol: a map of metadata on connecting, then a chunk for each observation."""

from typing import Any

import msgspec
from msgspec.structs import replace

from twoam import embodiment, libero
from twoam.config import convert
from twoam.embodiment import Embodiment, Pose
from twoam.spec import Contract
from twoam.wire import VersionError
from twoam_runtime.protocols.client import Client, own_cameras, own_state
from twoam_runtime.protocols.native import VERSION, mismatch

REFUSAL = "InputError: "
"""What an error starts with when the request was at fault."""
IMAGES = "images"
"""The map in which ALOHA's client sends them."""

LIBERO = Client(
    "LIBERO",
    libero.LIBERO,
    {"observation/image": "image", "observation/wrist_image": "wrist_image"},
    {"observation/state": 8},
    executed=5,
)
_SITE = Pose(rotation="6d_columns", tool_rad=libero.GRIP_SITE_RAD)
PAPER = Client(  # The evaluator that the paper's authors published with their copy of LIBERO-Mem.
    "2AM's LIBERO-Mem",
    replace(libero.LIBERO, mirrored=False, state=(_SITE, libero.FINGERS), action=(_SITE, libero.LIBERO.action[1])),
    LIBERO.cameras,
    {"observation/state": 11},
    executed=8,
)
DROID = Client(
    "DROID",
    embodiment.load("droid"),
    {"observation/exterior_image_1_left": "exterior_image_1_left", "observation/wrist_image_left": "wrist_image_left"},
    {"observation/joint_position": 7, "observation/gripper_position": 1},
    steps=10,  # It asserts that, though pi05_droid gives 15.
    executed=8,
)
CLIENTS = {"libero": LIBERO, "droid": DROID}

# A version 1 client reads no version, but it does print a value of `action_space` that it does not know.
_TO_VERSION_1 = {"action_space": mismatch(client=1, server=VERSION)}


def plain_client(robot: Embodiment) -> Client:
    return Client("its own", robot, own_cameras(robot, "observation/"), own_state(robot, "observation/state"))


def aloha_client(robot: Embodiment) -> Client:
    return Client("ALOHA", robot, own_cameras(robot, f"{IMAGES}/"), own_state(robot, "state"), channels_first=True)


class Offer(msgspec.Struct, frozen=True):
    """What twoam-serve adds to the metadata, under the key `twoam`."""

    contract: Contract
    description: str
    bundle_hash: str


def write_offer(offer: Offer) -> bytes:
    fields = msgspec.to_builtins(offer)
    return msgspec.msgpack.encode(
        {"twoam": fields | {"version": VERSION, "contract": _TO_VERSION_1 | fields["contract"]}}
    )


def read_offer(metadata: dict[Any, Any], server: object) -> Offer | None:
    """None from any server but twoam-serve."""
    if (offer := metadata.get("twoam")) is None:
        return None
    if isinstance(offer, dict) and isinstance(contract := offer.get("contract"), dict):
        if (version := offer.get("version", 1)) != VERSION:
            raise VersionError(f"{server}: {mismatch(client=VERSION, server=version)}")
        offer = offer | {"contract": {key: value for key, value in contract.items() if key not in _TO_VERSION_1}}
    return convert(offer, Offer, f"the metadata of {server}")
