"""The RealSense reader, against librealsense's own software device."""

import threading
import time

import numpy as np
import pytest

from support.cameras import marker_image, quarters, wait_until
from twoam import plugins
from twoam.errors import TwoamError

pytestmark = pytest.mark.franka


class SoftwareCamera:
    def __init__(self, rs, serial, image, lens=None):
        self.rs, self.image, self.lens = rs, image, lens
        self.age_s, self.domain, self.sending = 0.0, rs.timestamp_domain.global_time, True
        self.device = rs.software_device()
        self.device.register_info(rs.camera_info.serial_number, serial)
        self.sensor = self.device.add_sensor("RGB Camera")
        self.add_stream(rs.format.bgr8)  # Real cameras offer both.
        self.profile = self.add_stream(rs.format.rgb8)
        self.done = threading.Event()
        self.thread = threading.Thread(target=self.run)
        self.thread.start()

    def add_stream(self, pixel_format):
        stream = self.rs.video_stream()
        stream.type, stream.fmt, stream.bpp, stream.uid = self.rs.stream.color, pixel_format, 3, int(pixel_format)
        stream.width, stream.height, stream.fps = 64, 48, 30
        if self.lens is not None:
            stream.intrinsics = self.lens
        return self.sensor.add_video_stream(stream).as_video_stream_profile()

    def run(self):
        rs = self.rs
        while not self.done.wait(1 / 30):
            if self.sending:
                frame = rs.software_video_frame()
                frame.pixels, frame.stride, frame.bpp, frame.profile = self.image, 64 * 3, 3, self.profile
                wall_ms = (time.time() - self.age_s) * 1000
                frame.domain = self.domain
                frame.timestamp = 1234.0 if self.domain == rs.timestamp_domain.hardware_clock else wall_ms
                self.sensor.set_metadata(rs.frame_metadata_value.time_of_arrival, int(wall_ms))
                self.sensor.on_video_frame(frame)


@pytest.fixture
def devices(monkeypatch):
    import pyrealsense2 as rs

    images = {"111": marker_image()[::-1].copy(), "222": marker_image()}
    lens = rs.intrinsics()
    lens.width, lens.height, lens.fx, lens.fy, lens.ppx, lens.ppy = 64, 48, 38.5, 38.4, 32.6, 24.3
    lens.model, lens.coeffs = rs.distortion.inverse_brown_conrady, [-0.055, 0.066, -0.0007, 0.0009, -0.021]
    devices = {serial: SoftwareCamera(rs, serial, image, {"222": lens}.get(serial)) for serial, image in images.items()}
    # A context does not list the software devices that are added to it.
    monkeypatch.setattr(rs.context, "query_devices", lambda _: [camera.device for camera in devices.values()])
    yield devices
    for device in devices.values():
        device.done.set()
        device.thread.join()


def open_camera(**options):
    return plugins.find("camera", "realsense")({"width": 64, "height": 48} | options, time.monotonic)


def test_the_serial_number_chooses_the_camera(devices):
    for serial, expected in [("222", "rbkk"), ("111", "kkrb")]:
        camera = open_camera(serial=serial)
        assert quarters(camera.latest().image) == expected
        camera.close()


@pytest.mark.parametrize("domain", ["global_time", "hardware_clock"])
def test_frames_keep_their_capture_time(devices, domain):
    device = devices["111"]
    device.age_s, device.domain = 30, getattr(device.rs.timestamp_domain, domain)
    camera = open_camera(serial="111")
    assert time.monotonic() - camera.captured_s == pytest.approx(30, abs=2)
    camera.close()


@pytest.mark.parametrize("jump_s", [5, -5])
def test_a_jump_of_global_time_neither_closes_the_camera_nor_ages_its_picture(devices, jump_s):
    device, camera = devices["111"], open_camera(serial="111")
    device.age_s, until_s = -jump_s, time.monotonic() + 0.2
    while time.monotonic() < until_s:
        assert device.sensor.get_active_streams() and 0 <= time.monotonic() - camera.captured_s < 2
        time.sleep(0.01)
    device.age_s = 0
    wait_until(lambda: camera.captured_s > until_s)
    camera.close()


def test_a_silent_camera_is_released_and_opened_again(devices):
    device, camera = devices["111"], open_camera(serial="111")
    device.sending = False
    wait_until(lambda: not device.sensor.get_active_streams())
    assert time.monotonic() - camera.captured_s > 1
    device.sending = True
    wait_until(lambda: time.monotonic() - camera.captured_s < 0.2)
    camera.close()


def test_the_factory_lens_projects_as_librealsense_does(devices):
    bare, known = open_camera(serial="111"), open_camera(serial="222")
    bare.close()
    known.close()
    assert bare.optics().lens is None and bare.optics().sensor != known.optics().sensor
    for point in np.random.default_rng(0).uniform([-0.8, -0.6, 1], [0.8, 0.6, 1], (50, 3)):
        expected = devices["222"].rs.rs2_project_point_to_pixel(devices["222"].lens, point.tolist())
        assert known.optics().lens.pixels_of(point) - 0.5 == pytest.approx(expected, abs=0.005)


def test_mistakes_list_the_choices(devices):
    with pytest.raises(TwoamError, match="Connected: 111, 222"):
        open_camera(serial="333")
    with pytest.raises(TwoamError, match="offers: 64 × 48 at 30"):
        open_camera(serial="111", fps=60)
