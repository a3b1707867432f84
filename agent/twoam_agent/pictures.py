"""Parts of a camera frame, for a closer look."""

from twoam.messages import POINT_RANGE, Array, Point


def close_up(image: Array, centre: Point | None, fraction: float) -> Array:
    """That fraction of each side around `centre`, moved to lie inside the image. With no centre, all of it."""
    if centre is None:
        return image
    spans = []
    for position, whole in zip(centre[::-1], image.shape[:2], strict=True):
        length = round(whole * fraction)
        start = min(max(round(position / POINT_RANGE * whole - length / 2), 0), whole - length)
        spans.append(slice(start, start + length))
    return image[tuple(spans)]
