"""Views of any size against torch's resize, which LeRobot uses, and against openpi's own client."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from openpi_client.image_tools import resize_with_pad

from support.vla import lerobot_view
from twoam.images import encode_view, pixel_buffer
from twoam.spec import Contract, Letterbox, PromptSpec, Spec, Stats

SIDE = 56
SPEC = Spec(
    contract=Contract(image_size=(SIDE, SIDE)),
    prompt=PromptSpec(view_grid=(1, 1)),
    action_stats=Stats((), ()),
    state_stats=None,
)
sides = st.integers(8, 300) | st.just(SIDE)


@settings(derandomize=True, deadline=None)
@given(sides, sides, st.booleans(), st.booleans())
def test_a_letterboxed_view_is_the_references(height, width, centred, old):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    spec = replace(SPEC, letterbox=Letterbox(centred=centred, fill=-255 * old))
    expected = lerobot_view(image, SIDE, not centred, -old).permute(1, 2, 0)
    np.testing.assert_allclose(encode_view(image, spec) / 127.5 - 1, expected, atol=1e-4, rtol=0)

    spec = replace(SPEC, letterbox=Letterbox(antialias=True))
    np.testing.assert_array_equal(encode_view(image, spec), resize_with_pad(image, SIDE, SIDE), strict=True)
    assert pixel_buffer(spec).dtype == "uint8"
