import itertools
import queue
import time

import av
import numpy as np
import pytest
from PIL import Image

from support.cameras import marker_image, quarters, wait_until, write_video
from twoam import plugins
from twoam.errors import TwoamError
from twoam_runtime.cameras.stream import BadFrame, StreamCamera, ViewSettings, upright


class Source:
    """Gives what the test puts in `frames`, and raises what is an exception."""

    def __init__(self):
        self.frames, self.opened, self.closed = queue.Queue(), 0, 0

    def put(self, level, age_s=0.0):
        self.frames.put((np.full((8, 8, 3), level, np.uint8), time.monotonic() - age_s))

    def __call__(self):
        self.opened += 1
        try:
            while not isinstance(item := self.frames.get(), Exception):
                yield item
            raise item
        finally:
            self.closed += 1


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_turns_clockwise_then_crops_as_pillow_does(degrees):
    image = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    expected = Image.fromarray(image).rotate(-degrees, expand=True).crop((3, 5, 3 + 20, 5 + 10))
    assert np.array_equal(upright(image, ViewSettings(rotate_deg=degrees, crop=(3, 5, 20, 10))), expected)


def test_keeps_the_newest_frame_dated_on_the_loops_clock_and_reconnects():
    source = Source()
    source.put(1, age_s=30)
    camera = StreamCamera("test", source, ViewSettings(), lambda: time.monotonic() + 1000)
    assert time.monotonic() + 1000 - camera.captured_s == pytest.approx(30, abs=5)
    for level in range(2, 10):
        source.put(level)
    source.frames.put(OSError("unplugged"))
    wait_until(lambda: source.opened == 2)
    last = camera.latest()
    assert (last.image == 9).all() and last.time_s == camera.captured_s
    source.put(10)
    wait_until(lambda: camera.captured_s > last.time_s)
    source.frames.put(OSError("unplugged"))
    camera.close()
    assert source.closed == source.opened


@pytest.mark.parametrize(("frame", "message"), [((marker_image(), 1e12), "future"), (BadFrame("torn"), "torn")])
def test_a_source_with_no_good_frame_is_refused_with_the_reason(monkeypatch, frame, message):
    monkeypatch.setattr("twoam_runtime.cameras.stream.SILENCE_S", 0.05)
    with pytest.raises(TwoamError, match=message):
        StreamCamera("test", lambda: (frame for _ in itertools.count()), ViewSettings(), time.monotonic)


@pytest.mark.parametrize("age_s", [-3600, 3600, float("nan")])
def test_a_frame_whose_time_jumps_is_skipped(age_s):
    source = Source()
    source.put(1)
    camera = StreamCamera("test", source, ViewSettings(), time.monotonic)
    first = camera.latest()
    source.put(2, age_s), source.put(3, age_s)
    wait_until(source.frames.empty)
    assert camera.latest() is first
    source.put(4)
    wait_until(lambda: (camera.latest().image == 4).all())
    assert source.opened == 1
    source.frames.put(OSError("unplugged"))
    camera.close()


def open_video(**options):
    return plugins.find("camera", "video")(options, time.monotonic)


def test_a_video_plays_upright_in_a_loop_no_faster_than_its_rate(tmp_path):
    path = write_video(tmp_path / "a:b.mp4", [marker_image()] * 3 + [marker_image()[::-1]] * 3, rate_hz=20)
    started_s = time.monotonic()
    camera = open_video(path=str(path))
    for expected in ("rbkk", "kkrb", "rbkk"):
        wait_until(lambda expected=expected: quarters(camera.latest().image) == expected)
    assert camera.captured_s - started_s >= 6 / 20
    camera.close()


def test_a_video_plays_on_past_a_damaged_frame(tmp_path):
    path = write_video(tmp_path / "clip.mp4", [marker_image()] * 3 + [marker_image()[::-1]] * 3)
    with av.open(path) as file:
        second = list(file.demux(video=0))[1].pos
    data = bytearray(path.read_bytes())
    data[second : second + 4] = b"\x7f\xff\xff\xff"  # The length of its first unit.
    path.write_bytes(data)
    camera = open_video(path=str(path))
    wait_until(lambda: quarters(camera.latest().image) == "kkrb", 5)
    camera.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "absent.mp4"}, "video absent.mp4: .*No such file"),
        ({"path": "notes.mp4"}, "Invalid data"),
        ({"path": "clip.mp4", "crop": [10, 0, 60, 48]}, "does not fit the 64 × 48 image"),
        ({"path": "clip.mp4", "rotate": 90}, "Did you mean `rotate_deg`"),
        ({"path": "clip.mp4", "rotate_deg": 45}, "rotate_deg"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "clip.mp4", [marker_image()])
    (tmp_path / "notes.mp4").write_text("not a video")
    with pytest.raises(TwoamError, match=message):
        open_video(**options)
