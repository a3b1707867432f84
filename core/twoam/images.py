"""Camera frames to the pixels that the model sees. Training and serving share it."""

import io

import numpy as np
from PIL import Image

from twoam.messages import Array
from twoam.spec import Spec

JPEG_QUALITY = 90


def resize(image: Array, size: tuple[int, int]) -> Array:
    """The whole image at `size` (height, width), by the antialiased bicubic filter that Qwen3-VL was trained with."""
    if image.shape[:2] == size:
        return image
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BICUBIC))


def encode_view(image: Array, spec: Spec) -> Array:
    if spec.mirror_images:
        image = image[:, ::-1]
    if spec.resize_via is not None:
        image = resize(image, spec.resize_via)
    return resize(image, spec.contract.image_size)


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
