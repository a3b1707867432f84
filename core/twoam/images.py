"""Camera frames to the pixels that the model sees. Training and serving share it."""

import functools
import io

import numpy as np
from PIL import Image

from twoam.graphs import Buffer, DType
from twoam.messages import Array
from twoam.spec import Letterbox, Spec

JPEG_QUALITY = 90


def resize(image: Array, size: tuple[int, int]) -> Array:
    """The whole image at `size` (height, width), by the antialiased bicubic filter that Qwen3-VL was trained with."""
    if image.shape[:2] == size:
        return image
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BICUBIC))


def pixel_buffer(spec: Spec) -> Buffer:
    """What holds every view from `encode_view`."""
    whole_numbers = spec.letterbox is None or (spec.letterbox.antialias and spec.letterbox.fill == 0)
    return Buffer((len(spec.views), *spec.contract.image_size, 3), "uint8" if whole_numbers else "float32")


def encode_view(image: Array, spec: Spec) -> Array:
    if spec.mirror_images:
        image = image[:, ::-1]
    if spec.resize_via is not None:
        image = resize(image, spec.resize_via)
    if spec.letterbox is None:
        return resize(image, spec.contract.image_size)
    return letterboxed(image, spec.letterbox, spec.contract.image_size, pixel_buffer(spec).dtype)


def letterboxed(image: Array, letterbox: Letterbox, size: tuple[int, int], dtype: DType) -> Array:
    ratio = max(image.shape[0] / size[0], image.shape[1] / size[1])
    height, width = (max(1, int(side / ratio)) for side in image.shape[:2])  # Both references round down.
    if letterbox.antialias:
        image = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
    else:
        image = _bilinear(image, height, width)
    if (height, width) == size:
        return image.astype(dtype, copy=False)
    top, left = ((whole - side) // (1 + letterbox.centred) for whole, side in zip(size, (height, width), strict=True))
    padded = np.full((*size, 3), letterbox.fill, dtype)
    padded[top : top + height, left : left + width] = image
    return padded


def _bilinear(image: Array, height: int, width: int) -> Array:
    """Each pixel from the four nearest to its centre, however much smaller the result is."""
    rows = image.reshape(len(image), -1)
    # Picking columns is the slow part, so it is done while there are fewer rows.
    passes = [(0, len(image), height, 1), (1, image.shape[1], width, 3)]
    for axis, old, new, channels in passes if height < len(image) else passes[::-1]:
        if old != new:
            before, after, shares = _neighbours(old, new, channels)
            first = rows.take(before, axis)
            rows = np.subtract(rows.take(after, axis), first, dtype=np.float32)
            rows *= shares if axis else shares[:, None]
            rows += first
    return rows.reshape(height, width, 3)


@functools.lru_cache
def _neighbours(old: int, new: int, channels: int) -> tuple[Array, Array, Array]:
    """For each new value along one side: the old one before it, the one after it, and the share of the latter."""
    places = ((np.arange(new) + 0.5) * old / new - 0.5).clip(0, old - 1)
    before, after = (channels * end(places).astype(int)[:, None] + np.arange(channels) for end in (np.floor, np.ceil))
    return before.ravel(), after.ravel(), (places % 1).astype(np.float32).repeat(channels)


def fitted(image: Array, side: int) -> tuple[int, int]:
    """The width and height of `image` once its longer side is `side`."""
    height, width = image.shape[:2]
    return max(1, round(width * side / max(height, width))), max(1, round(height * side / max(height, width)))


def jpeg(image: Array, side: int | None = None) -> bytes:
    """`side` is what the longer side is resized to."""
    if side is not None:
        image = resize(image, fitted(image, side)[::-1])
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=JPEG_QUALITY)
    return buffer.getvalue()
