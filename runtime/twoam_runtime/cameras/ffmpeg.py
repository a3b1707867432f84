"""Decoding for the cameras that FFmpeg reads."""

from collections.abc import Iterator

import av

from twoam_runtime.cameras.stream import BadFrame


def decode(packet: "av.Packet[av.VideoStream]", stream: av.VideoStream) -> Iterator[av.VideoFrame | BadFrame]:
    """A damaged packet spoils only itself. An empty one drains the decoder, which then takes no more."""
    try:
        yield from stream.decode(packet)
    except av.FFmpegError as error:
        yield BadFrame(f"its frames cannot be decoded ({error.strerror})")
