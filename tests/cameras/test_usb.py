"""FFmpeg's V4L2 reader, against a device that is emulated at the ioctl boundary."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.cameras import V4l2Device, marker_image, quarters, wait_until
from twoam.errors import TwoamError
from twoam_runtime.cameras import stream, usb
from twoam_runtime.cameras.usb import open_camera


def life_cycle(device):
    with pytest.raises(TwoamError, match="no 640 × 480 mode, and offers 64 × 48"):
        open_camera({"device": str(device.path)}, time.monotonic)
    camera = open_camera(device.options, time.monotonic)

    def age_s():
        return time.monotonic() - camera.captured_s

    def next_frame():
        previous = camera.latest()
        wait_until(lambda: camera.latest() is not previous)

    assert quarters(camera.latest().image) == "rbkk"
    device.late.touch()
    next_frame(), next_frame()
    assert age_s() >= 1, "the kernel's capture time is used, not the time of reading"
    for begin, end in [
        (device.late.touch, device.late.unlink),
        (device.frozen.touch, device.frozen.unlink),
        (device.path.unlink, device.plug_in),
    ]:
        begin()
        wait_until(lambda: age_s() > 0.5)
        end()
        wait_until(lambda: age_s() < 0.2)
    camera.close()


def outlive(camera, damage):
    damage.touch()
    wait_until(lambda: not damage.exists())
    damaged_s = time.monotonic()
    wait_until(lambda: camera.captured_s > damaged_s)


def damaged_frames(device):
    opened, shown, open_device, keep = [], [], usb._open, stream.upright
    usb._open = lambda settings: opened.append(settings) or open_device(settings)
    stream.upright = lambda image, view: shown.append(image) or keep(image, view)
    for format in ("yuyv422", "mjpeg"):
        if format == "mjpeg":  # With noise, most of the file is picture, so that half of it still has its headers.
            noise = np.random.default_rng(0).integers(0, 100, (48, 64, 3), np.uint8)
            Image.fromarray(marker_image() // 5 * 3 + noise).save(device.path, "JPEG", quality=90)
        for damage in (device.path.with_suffix(suffix) for suffix in (".corrupt", ".torn", ".garbled")):
            opened.clear(), shown.clear(), damage.touch()
            camera = open_camera(device.options | {"format": format}, time.monotonic)
            for _ in range(2):
                outlive(camera, damage)
            camera.close()
            assert len(opened) == 1, (format, damage)
            assert quarters(shown[0]) == "rbkk" and all(np.array_equal(image, shown[0]) for image in shown)


def renumbering(device):
    usb.BY_PATH = device.path.parent / "by-path"
    usb.BY_PATH.mkdir()
    (port := usb.BY_PATH / "usb-0:1:1.0-video-index0").symlink_to(device.path)
    camera = open_camera(device.options, time.monotonic)
    picture = device.path.read_bytes()
    port.unlink(), device.path.unlink()
    wait_until(lambda: time.monotonic() - camera.captured_s > 0.2)
    device.path.write_bytes(bytes(len(picture)))  # Another camera takes the number, and this one gets the next.
    device.path.with_name("video2").write_bytes(picture)
    port.symlink_to(device.path.with_name("video2"))
    back_s = time.monotonic()
    wait_until(lambda: camera.captured_s > back_s)
    assert quarters(camera.latest().image) == "rbkk"
    camera.close()


def with_device(scenario, folder):
    """The device has to be preloaded, so the scenario runs in a process of its own."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    environment = V4l2Device(folder).environment | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__, scenario.__name__, folder], env=environment, check=True)


def test_frames_are_rgb_dated_by_the_kernel_and_come_back_after_a_freeze_or_unplugging(tmp_path):
    with_device(life_cycle, tmp_path)


def test_a_corrupt_torn_or_garbled_frame_is_skipped_at_the_start_and_later(tmp_path):
    with_device(damaged_frames, tmp_path)


def test_a_camera_named_by_its_number_is_not_swapped_for_another_after_replugging(tmp_path):
    with_device(renumbering, tmp_path)


def test_a_missing_device_lists_those_that_exist(tmp_path, monkeypatch):
    (tmp_path / "usb-Acme-video-index0").touch()
    monkeypatch.setattr("twoam_runtime.cameras.usb.BY_ID", tmp_path)
    with pytest.raises(TwoamError, match=r"no such `device`.*usb-Acme-video-index0"):
        open_camera({"device": str(tmp_path / "video9")}, time.monotonic)


if __name__ == "__main__":
    globals()[sys.argv[1]](V4l2Device(Path(sys.argv[2])))
