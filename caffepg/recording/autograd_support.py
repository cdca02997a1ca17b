"""Lets the library autograd differentiate with respect to a proxy, as it does for an array."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from caffepg import tracing
from caffepg.recording.proxy import Traced


@functools.lru_cache(maxsize=None)
def register() -> None:
    from autograd.extend import VSpace
    from autograd.numpy.numpy_boxes import ArrayBox
    from autograd.numpy.numpy_vspaces import ArrayVSpace

    class Space(ArrayVSpace):
        """autograd adds gradients up in place, which a recording allows only in a proxy."""

        def __eq__(self, other: Any) -> bool:
            return isinstance(other, ArrayVSpace) and vars(self) == vars(other)

        def zeros(self) -> Any:
            return tracing.traced(np.zeros(self.shape, self.dtype))

        def _mut_add(self, total: Any, term: Any) -> Any:
            return super()._mut_add(tracing.traced(total), term)

    ArrayBox.register(Traced)
    VSpace.register(Traced, lambda proxy: Space(proxy.array))
