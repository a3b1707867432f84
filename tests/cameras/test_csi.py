"""The GStreamer reader, against GStreamer's own test source."""

import itertools
import subprocess
import sys
import time

import pytest

from support.cameras import wait_until
from twoam import plugins
from twoam.errors import TwoamError

pytestmark = pytest.mark.franka

# BGRx is what a Jetson's converter gives, and 50 RGB pixels do not fill a row of whole words.
CAPS = "video/x-raw,format=BGRx,width=50,height=36,framerate=30/1"


def open_camera(**options):
    return plugins.find("camera", "csi")(options, time.monotonic)


def test_frames_are_rgb_and_unsheared():
    camera = open_camera(pipeline=f"videotestsrc is-live=true pattern=smpte100 ! {CAPS}")
    image = camera.latest().image
    camera.close()
    assert image.shape == (36, 50, 3)
    assert (image[:, 10] > 128).tolist() == [[True, True, False]] * 36  # The second bar is yellow.
    assert (image[:, 47] > 128).tolist() == [[False, False, True]] * 36  # The last is blue.


def test_a_slow_reader_gets_the_newest_frame():
    from twoam_runtime.cameras import csi

    csi.Gst.init(None)
    frames = csi._frames(csi.CsiSettings(pipeline=f"videotestsrc is-live=true ! {CAPS}"))
    _, first_s = next(frames)
    time.sleep(1)
    _, second_s = next(frames)
    frames.close()
    assert second_s - first_s > 0.5


def test_a_frame_that_is_flagged_corrupt_is_skipped(monkeypatch):
    from twoam_runtime.cameras.csi import Gst

    parse, count = Gst.parse_launch_full, itertools.count()

    def flag(_, info):
        if next(count) < 10:
            info.get_buffer().set_flags(Gst.BufferFlags.CORRUPTED)
        return Gst.PadProbeReturn.OK

    def parse_and_spoil(*arguments):
        pipeline = parse(*arguments)
        pipeline.get_by_name("twoam").get_static_pad("sink").add_probe(Gst.PadProbeType.BUFFER, flag)
        return pipeline

    monkeypatch.setattr(Gst, "parse_launch_full", parse_and_spoil)
    open_camera(pipeline=f"videotestsrc is-live=true ! {CAPS}").close()
    assert next(count) > 10


def test_a_realsense_error_is_still_an_exception_once_gstreamer_is_loaded():
    code = """
from twoam_runtime.cameras import csi
csi.Gst.init(None)
from twoam_runtime.cameras import realsense
realsense.rs.frame_queue(1).wait_for_frame(1)
"""
    assert "RuntimeError" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_delay_inside_the_pipeline_counts_towards_a_frames_age():
    camera = open_camera(pipeline=f"videotestsrc is-live=true ! {CAPS} ! identity sleep-time=400000")
    assert time.monotonic() - camera.captured_s > 0.35
    camera.close()


def test_a_pipeline_that_ends_is_started_again():
    camera = open_camera(pipeline=f"videotestsrc is-live=true num-buffers=1 ! {CAPS}")
    first_s = camera.captured_s
    wait_until(lambda: camera.captured_s > first_s)
    camera.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sensor_id": 1}, "nvarguscamerasrc.*JetPack"),
        ({"pipeline": "videotestsrc"}, "not live"),
        ({"pipeline": "videotestsrc is-live=true ! identity error-after=1"}, "Failed after iterations"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(TwoamError, match=message):
        open_camera(**options)
