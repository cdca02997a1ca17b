"""A parsed net, with the queries and small edits that the other modules need."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass, field, replace
from typing import Any, Collection, Iterable, Mapping, Sequence

from google.protobuf import text_format

from caffepg.backend.prototxt.legacy import Shape
from caffepg.backend.runtime import proto
from caffepg.errors import CaffePGError, log, unknown

# The tops of these layers have as many values as their first bottom.
_SAME_SIZE = {
    *("TanH", "ReLU", "PReLU", "ELU", "Sigmoid", "BNLL", "AbsVal", "Power", "Exp", "Log"),
    *("Scale", "Bias", "Flatten", "Reshape", "Split"),
}


def new_layer(kind: str, bottoms: Sequence[str], tops: Sequence[str], **settings: Any) -> Any:
    """Return a LayerParameter. It is named after its first top, unless `settings` has a name."""
    settings.setdefault("name", tops[0])
    return proto().LayerParameter(type=kind, bottom=bottoms, top=tops, **settings)


def rename_in(layers: Iterable[Any], names: Mapping[str, str]) -> None:
    """Rename the bottoms and tops of `layers` in place. `names` maps old names to new names."""
    for layer in layers:
        layer.bottom[:] = [names.get(name, name) for name in layer.bottom]
        layer.top[:] = [names.get(name, name) for name in layer.top]


def uses_batch_statistics(layer: Any) -> bool:
    """Return whether a layer is a BatchNorm that normalises with the rows of each batch."""
    return layer.type == "BatchNorm" and not layer.batch_norm_param.use_global_stats


@dataclass
class Graph:
    """A NetParameter whose layers have unique names, and where each layer was written.

    Attributes:
        net: The NetParameter.
        origin: The name of the net's file, for error messages.
        places: The file and line of each layer, by the layer's name.
        faults: An error message for each layer that cannot run. The error is raised only if an
            output depends on the layer.
        is_shipped: Whether all layers come from caffepg's own nets, heads and code.
    """

    net: Any
    origin: str
    places: dict[str, str] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    is_shipped: bool = False

    @property
    def layers(self) -> Sequence[Any]:
        return self.net.layer

    @property
    def inputs(self) -> dict[str, Shape]:
        """The shape of each input, including its batch axis."""
        return {
            layer.top[0]: tuple(layer.input_param.shape[0].dim)
            for layer in self.layers
            if layer.type == "Input"
        }

    @property
    def blobs(self) -> list[str]:
        return list(dict.fromkeys(top for layer in self.layers for top in layer.top))

    @property
    def batch(self) -> int:
        return next((shape[0] for shape in self.inputs.values() if shape), 1)

    def where(self, layer: str) -> str:
        """Return the file, line and name of a layer, to start an error message with."""
        return f"{self.places.get(layer, self.origin)}, layer {layer!r}"

    def text(self) -> str:
        rest = copy.deepcopy(self.net)
        rest.ClearField("layer")
        layers = (_layer_text(layer.SerializeToString()) for layer in self.layers)
        return text_format.MessageToString(rest) + "".join(layers)

    def copy(self) -> Graph:
        net = copy.deepcopy(self.net)
        return replace(self, net=net, places=dict(self.places), faults=dict(self.faults))

    def emptied(self) -> Graph:
        """Return a graph from the same file that has no layers yet."""
        net = proto().NetParameter(name=self.net.name)
        return replace(self, net=net, places={}, faults=dict(self.faults))

    def add(self, layer: Any, place: str | None = None) -> Any:
        """Append a copy of `layer`, under a name that is not taken, and return the copy."""
        added = self.net.layer.add()
        added.CopyFrom(layer)
        while not added.name or added.name in self.places:
            added.name += "_"
        self.places[added.name] = place or self.origin
        return added

    def append(
        self, kind: str, bottoms: Sequence[str], tops: Sequence[str], **settings: Any
    ) -> Any:
        """Append the layer that `new_layer` makes of these arguments, and return it."""
        return self.add(new_layer(kind, bottoms, tops, **settings))

    def add_input(self, name: str, shape: Shape, place: str | None = None) -> None:
        self.add(new_layer("Input", [], [name], input_param={"shape": [{"dim": shape}]}), place)

    def check_wiring(self) -> None:
        """Refuse a bottom that no earlier layer makes, and a top that is made twice."""
        made: set[str] = set()
        for layer in self.layers:
            for name in layer.bottom:
                if name not in made:
                    cause = unknown("bottom", name, sorted(made))
                    raise CaffePGError(f"{self.where(layer.name)}: {cause}")
            for index, name in enumerate(layer.top):
                if name in made and name not in layer.bottom[index : index + 1]:
                    cause = f"its top {name!r} is already made by another layer"
                    raise CaffePGError(f"{self.where(layer.name)}: {cause}")
                made.add(name)

    def rename(self, names: Mapping[str, str]) -> None:
        """Rename blobs. If another blob has one of the new names, underscores are added to it."""
        names, taken = dict(names), {*self.blobs, *names.values()}
        for name in sorted(set(self.blobs) & set(names.values()) - set(names)):
            names[name] = name
            while names[name] in taken:
                names[name] += "_"
            taken.add(names[name])
        rename_in(self.layers, names)

    def pruned(self, outputs: Iterable[str]) -> Graph:
        """Return a copy with only the layers that `outputs` depend on."""
        needed, kept = set(outputs), []
        for layer in reversed(self.layers):
            if needed.intersection(layer.top):
                needed.update(layer.bottom)
                kept.append(layer)
        graph = self.emptied()
        for layer in reversed(kept):
            graph.add(layer, self.places[layer.name])
        return graph

    def bind(self, batch: int, shapes: Mapping[str, Shape] | None = None) -> Graph:
        """Return a copy with this batch size, and with `shapes` for one row of each input.

        The batch size is also changed where a DummyData layer spells it out, and, if `shapes` is
        given, where a Reshape layer does.
        """
        graph, declared = self.copy(), self.batch
        for layer in graph.layers:
            if layer.type == "Input":
                dims = layer.input_param.shape[0].dim
                dims[:] = [batch, *(shapes or {}).get(layer.top[0], dims[1:])]
            elif layer.type == "DummyData":
                data = layer.dummy_data_param
                for dims in [shape.dim for shape in data.shape] + [data.num]:
                    if dims and dims[0] == declared:
                        dims[0] = batch
            elif layer.type == "Reshape" and layer.reshape_param.axis == 0 and shapes is not None:
                dims = layer.reshape_param.shape.dim
                if dims and dims[0] == declared:
                    dims[0] = 0  # Caffe copies this dim from the bottom.
        return graph

    def last_writer(self, blob: str) -> Any:
        return next(layer for layer in reversed(self.layers) if blob in layer.top)

    def skip_last_layer(self, blob: str, kind: str) -> None:
        """If an activation of the type `kind` writes `blob` last, remove it or make it a copy."""
        if blob in self.blobs and (layer := self.last_writer(blob)).type == kind:
            if layer.top == layer.bottom:
                self.net.layer.remove(layer)
            else:
                layer.type = "Power"
                layer.ClearField(f"{kind.lower()}_param")

    def producer(self, blob: str, skipped: Collection[str] = _SAME_SIZE) -> Any:
        """Return the layer that makes `blob`, looking past the `skipped` types of layer.

        By default, that is the layer that sets the size of `blob`.
        """
        for layer in reversed(self.layers):
            if blob in layer.top:
                if layer.type not in skipped or not layer.bottom:
                    return layer
                blob = layer.bottom[0]
        raise KeyError(blob)

    def resize(self, output: str, size: int) -> None:
        """Give `output` this many values in each row, if an InnerProduct or DummyData makes it."""
        layer = self.producer(output)
        if layer.type == "InnerProduct":
            product = layer.inner_product_param
            for filler in (product.weight_filler, product.bias_filler):
                if size < filler.sparse <= product.num_output:  # Caffe would abort.
                    cause = f"sparse: {filler.sparse} is ignored, since it now has {size} outputs"
                    log.info("%s: %s", self.where(layer.name), cause)
                    filler.ClearField("sparse")
            product.num_output = size
        elif layer.type == "DummyData" and layer.dummy_data_param.shape:
            dims = layer.dummy_data_param.shape[0].dim
            dims[1:] = [size]

    def merge(self, other: Graph) -> None:
        """Append the layers of another net, which may share only its inputs with this net."""
        for layer in other.layers:
            if layer.type == "Input" and layer.top[0] in self.inputs:
                continue
            if layer.type != "Input" and layer.name in self.places:
                raise CaffePGError(f"{other.where(layer.name)}: {self.origin} has that name too")
            self.add(layer, other.places[layer.name])
        self.is_shipped = self.is_shipped and other.is_shipped
        self.check_wiring()


@functools.lru_cache(maxsize=4096)
def _layer_text(serialized: bytes) -> str:
    """Return a layer as text. Printing is slow, and a run's nets share most of their layers."""
    layer = proto().LayerParameter.FromString(serialized)
    return text_format.MessageToString(proto().NetParameter(layer=[layer]))
