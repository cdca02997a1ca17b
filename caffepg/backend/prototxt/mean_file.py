"""Explains what can take the place of a transform_param's `mean_file`.

A run stores its net and its weights, and a mean image is part of neither. So the field is refused.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from caffepg import files, limits
from caffepg.backend.runtime import proto
from caffepg.errors import CaffePGError


def refusal(name: str, prototxt: str) -> str:
    """Return the error message for the mean_file `name`, with the `mean_value`s that replace it."""
    start = "the mean_file of its transform_param cannot be used, since a run would not keep it."
    wrapper = "subtract the mean image in a TransformObservation wrapper"
    # Caffe looks in the working directory, and published nets keep the file beside the prototxt.
    paths = (Path(name), Path(prototxt).parent / Path(name).name)
    planes = next((found for found in map(_planes, paths) if found is not None), None)
    if planes is None:
        return f"{start} Replace it with a mean_value for each channel, or {wrapper}"
    values = " ".join(f"mean_value: {mean:.7g}" for mean in planes.mean(1))
    if not np.ptp(planes, axis=1).any():
        return f"{start} Replace it with `{values}`, which has the same effect"
    return f"{start} Replace it with its channels' means, `{values}`, or {wrapper}"


def _planes(path: Path) -> np.ndarray | None:
    """Return a row for each channel of a mean image, or None if the file is not a mean image."""
    try:
        blob = proto().BlobProto.FromString(files.read_bytes(path, limits.MODEL_BYTES))
        channels = blob.channels or blob.shape.dim[-3]
        return np.array(blob.data[:], float).reshape(channels, -1) if blob.data else None
    except (CaffePGError, DecodeError, RuntimeWarning, IndexError, ValueError):
        return None
