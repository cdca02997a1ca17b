"""The gather layer. pycaffe imports this module by the name in prototxt/heads/gather.prototxt."""

from __future__ import annotations

from typing import Any

import caffe
import numpy as np


class GatherLoss(caffe.Layer):
    """loss = −Σ weights[i, k] · terms[i, columns[i, k]]. A row's columns must differ."""

    def setup(self, bottom: Any, top: Any) -> None:
        if len(bottom) != 3 or list(bottom[1].shape) != list(bottom[2].shape):
            raise ValueError("GatherLoss takes terms, and then columns and weights of one shape")
        rows = bottom[0].shape[0]
        self.row_starts = np.arange(rows)[:, None] * (bottom[0].count // rows)
        top[0].reshape()

    def reshape(self, bottom: Any, top: Any) -> None:
        """The batch size is fixed, so `setup` has done this."""

    def forward(self, bottom: Any, top: Any) -> None:
        self.cells = self.row_starts + bottom[1].data.astype(np.intp)
        top[0].data[...] = -np.vdot(bottom[0].data.take(self.cells), bottom[2].data)

    def backward(self, top: Any, propagate_down: Any, bottom: Any) -> None:
        if propagate_down[0]:
            diff = bottom[0].diff
            diff.fill(0)
            diff.put(self.cells, -top[0].diff * bottom[2].data)
