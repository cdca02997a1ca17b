"""Builds a deploy net of stock layers, with its parameters, one layer at a time.

Only layers that OpenCV's Caffe importer supports are used, which rules out Reduction and ArgMax.
"""

from __future__ import annotations

import itertools
from typing import Any, Iterable

import numpy as np

from caffepg.backend.params import Params, of_layer
from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.graph import Graph, new_layer
from caffepg.backend.runtime import proto

_LARGEST = float(np.finfo(np.float32).max)
_WITHOUT_FRACTION = 1.5 * 2**23  # All float32 numbers near this value are whole.


class Builder:
    """A growing net. Most methods append layers, and return the name of the blob that they make."""

    def __init__(self, name: str) -> None:
        self.graph = Graph(proto().NetParameter(name=name), "the deploy net")
        self.graph.places.update(action="", state_out="")  # This reserves the outputs' names.
        self.params: Params = {}
        self.sources: dict[str, str] = {}  # for each layer, where the user's own layer is written

    def where(self, layer: str) -> str:
        """Return the place of a layer in the user's file if it has one, for an error message."""
        return self.sources.get(layer) or self.graph.where(layer)

    def adopt(self, layer: Any, blobs: Iterable[Any]) -> None:
        """Append a copy of `layer`, with `blobs` as its parameters."""
        name = self.graph.add(layer).name
        for index, blob in enumerate(blobs):
            self.params[f"{name}.{index}"] = np.asarray(blob, float)

    def layer(self, kind: str, *bottoms: str, blobs: tuple[Any, ...] = (), **fields: Any) -> str:
        name = f"{heads.SCOPE}{kind.lower()}{len(self.graph.layers)}"
        self.adopt(new_layer(kind, bottoms, [name], **fields), blobs)
        return name

    def name_last(self, name: str) -> None:
        """Rename the last layer and its top, because OpenCV finds an output by its layer's name."""
        last = self.graph.layers[-1]
        for index, _ in enumerate(of_layer(self.params, last.name)):
            self.params[f"{name}.{index}"] = self.params.pop(f"{last.name}.{index}")
        last.name = last.top[0] = name
        self.graph.places[name] = self.graph.origin

    def reshape(self, blob: str, row: tuple[int, ...], rows: int = 0) -> str:
        return self.layer("Reshape", blob, reshape_param={"shape": {"dim": [rows, *row]}})

    def slices(self, blob: str, widths: list[int], axis: int) -> list[str]:
        if len(widths) == 1:
            return [blob]
        points = list(itertools.accumulate(widths))[:-1]
        name = self.layer("Slice", blob, slice_param={"axis": axis, "slice_point": points})
        tops = self.graph.layers[-1].top
        tops[:] = [f"{name}/{index}" for index in range(len(widths))]
        return list(tops)

    def joined(self, blobs: list[str], axis: int) -> str:
        return self.layer("Concat", *blobs, concat_param={"axis": axis}) if blobs[1:] else blobs[0]

    def eltwise(self, operation: str, *terms: str) -> str:
        return self.layer("Eltwise", *terms, eltwise_param={"operation": operation})

    def affine(self, blob: str, scale: Any, shift: Any) -> str:
        both = tuple(np.broadcast_arrays(np.ravel(scale), np.ravel(shift)))
        return self.layer("Scale", blob, blobs=both, scale_param={"bias_term": True})

    def dense(self, blob: str, matrix: np.ndarray, bias: np.ndarray | None = None) -> str:
        bias = np.zeros(len(matrix)) if bias is None else bias
        size = {"num_output": len(matrix)}
        return self.layer("InnerProduct", blob, blobs=(matrix, bias), inner_product_param=size)

    def rounded(self, blob: str) -> str:
        """Round to whole numbers. The ReLU keeps a runtime from merging the two shifts."""
        blob = self.layer("Power", blob, power_param={"shift": _WITHOUT_FRACTION})
        blob = self.layer("ReLU", blob)
        return self.layer("Power", blob, power_param={"shift": -_WITHOUT_FRACTION})

    def one_hot(self, blob: str, sizes: Any, starts: Any) -> str:
        """Encode each whole number x as relu(1 − |x − k|), for `size` values of k from `start`."""
        values = np.concatenate([start + np.arange(n) for n, start in zip(sizes, starts)])
        offsets = self.dense(blob, np.repeat(np.eye(len(sizes)), sizes, 0), -values)
        flipped = {"scale": -1, "shift": 1}
        closeness = self.layer("Power", self.layer("AbsVal", offsets), power_param=flipped)
        return self.layer("ReLU", closeness)

    def clip(self, blob: str, low: np.ndarray, high: np.ndarray) -> str:
        """Clip as −max(−max(x, low), −high), which is exact. A clip made of ReLUs would round."""
        for bound in (low, -high):
            floor = self.affine(blob, 0, np.maximum(bound, -_LARGEST))
            blob = self.eltwise("MAX", blob, floor)
            blob = self.layer("Power", blob, power_param={"scale": -1})
        return blob
