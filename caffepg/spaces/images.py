"""Decides which Boxes are images, and finds their channel axis."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces

_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 8  # A Box of floats with a shorter side is not taken for an image.


def could_be_image(space: Any) -> bool:
    """Return whether a space is a Box of (H, W), with optional axes for channels and a stack."""
    return isinstance(space, spaces.Box) and 2 <= len(space.shape) <= 4


def is_byte_image(space: Any) -> bool:
    return could_be_image(space) and space.dtype == np.uint8 and space.high.max() == 255


def is_image(space: Any) -> bool:
    """Return whether a space is treated as an image.

    An image holds bytes up to 255, or holds floats from 0 to 1 or to 255 in 1, 3 or 4 channels.
    """
    if is_byte_image(space):
        return True
    if not (could_be_image(space) and space.dtype.kind == "f" and len(space.shape) > 2):
        return False
    has_range = not space.low.any() and any((space.high == top).all() for top in (1, 255))
    channels = space.shape[-1] if channels_last(space) else space.shape[-3]
    return has_range and channels in _CHANNELS and min(image_shape(space)[1:]) >= _SMALLEST_SIDE


def channels_last(space: Any) -> bool:
    shape = space.shape
    return len(shape) > 2 and shape[-1] < min(shape[-3:-1])


def image_shape(space: Any) -> tuple[int, int, int]:
    """Return the shape that a net takes: the channels of all stacked frames, height and width."""
    height, width = space.shape[-3:-1] if channels_last(space) else space.shape[-2:]
    return math.prod(space.shape) // (height * width), height, width
