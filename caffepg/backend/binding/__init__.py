"""The seam: all that caffepg asks of Caffe. pycaffe.py and libcaffe.py each provide it.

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
    layer_names: list[str]  # with the Split layers that Caffe adds

    def forward(self, start: int, end: int, /) -> Any:
        """From one layer's index to another's, both included."""

    def backward(self, start: int, end: int, /) -> Any: ...
    def clear_param_diffs(self) -> Any: ...
    def blob(self, name: str) -> Blob: ...
    def params(self, layer: int) -> list[Blob]: ...
    def share_with(self, owner: Any) -> None:
        """Take the weights of `owner`'s layers, by name, in place of its own."""


class SolverHandle(Protocol):
    @property
    def net(self) -> NetHandle: ...
    @property
    def iteration(self) -> int: ...
    def step(self) -> None: ...
    def snapshot(self) -> None: ...
    def restore(self, path: str) -> None: ...


class Binding(Protocol):
    proto: Any  # the messages of caffe.proto, by name
    home: Path  # the environment that this Caffe is in

    def libcaffe(self) -> Path: ...
    def layer_types(self) -> list[str]: ...
    def set_random_seed(self, seed: int) -> None: ...
    def set_data(self, blob: Any, array: np.ndarray) -> bool:
        """Make a blob hold the values of a contiguous float32 array of its shape.

        Returns whether the blob now reads the array's own memory, and so sees later changes. The
        caller must then keep the array alive, and must drop its views of the blob's old data.
        """

    def net(self, path: str) -> NetHandle:
        """In the TRAIN phase."""

    def solver(self, path: str) -> SolverHandle: ...
