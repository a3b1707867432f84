"""openpi's protocol: a map of metadata on connecting, then a chunk for each observation."""

import msgspec

from twoam.spec import Contract

IMAGE, WRIST_IMAGE, STATE = "observation/image", "observation/wrist_image", "observation/state"
REFUSAL = "InputError: "
"""What an error starts with when the request was at fault."""


class Offer(msgspec.Struct, frozen=True):
    """What twoam-serve adds to the metadata, under the key `twoam`."""

    contract: Contract
    description: str
    bundle_hash: str
