"""The interface through which caffepg calls Caffe. pycaffe.py and libcaffe.py both implement it.

Nothing here checks its arguments, and Caffe aborts the process on a bad one.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Protocol, Sequence

import numpy as np


class Blob(Protocol):
    """`data` and `diff` are views into Caffe's memory, which sharing and a first pass can move."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def data(self) -> np.ndarray: ...
    @property
    def diff(self) -> np.ndarray: ...


class NetHandle(Protocol):
    layer_names: list[str]  # They include the Split layers that Caffe adds.

    def forward(self, start: int, end: int, /) -> Any:
        """Run the layers from the index `start` to the index `end`, which is included."""

    def backward(self, start: int, end: int, /) -> Any: ...
    def clear_param_diffs(self) -> Any: ...
    def blob(self, name: str) -> Blob: ...
    def params(self, layer: int) -> list[Blob]: ...
    def share_with(self, owner: Any) -> None:
        """Use the parameters of those layers of `owner` that have the same names."""


class SolverHandle(Protocol):
    @property
    def net(self) -> NetHandle: ...
    @property
    def iteration(self) -> int: ...
    def step(self) -> None: ...
    def snapshot(self) -> None: ...
    def state(self) -> bytes:
        """Return the contents of the .solverstate file that `snapshot` would write."""

    def restore(self, path: str) -> None: ...


class Binding(Protocol):
    proto: Any  # It has the messages of caffe.proto as attributes.
    home: Path  # This is the environment that holds this Caffe.

    def libcaffe(self) -> Path: ...
    def layer_types(self) -> list[str]: ...
    def set_random_seed(self, seed: int) -> None: ...
    def set_data(self, blob: Any, array: np.ndarray) -> bool:
        """Make a blob hold the values of a contiguous float32 array of its shape.

        Returns whether the blob now reads the array's own memory, and so sees later changes. The
        caller must then keep the array alive, and must drop its views of the blob's old data.
        """

    def net(self, path: str) -> NetHandle:
        """Load a net in the TRAIN phase."""

    def solver(self, path: str) -> SolverHandle: ...
