"""Edits that keep a user's net to its meaning, once its data layers and its losses are gone."""

from __future__ import annotations

from typing import Any, Collection, Iterator

from caffepg.backend.prototxt.graph import Graph, rename_in
from caffepg.backend.runtime import proto
from caffepg.errors import CaffePGError, log

_CHANNELS = "/transform/channels"
# Layers that are known to leave a bottom's diff alone under `propagate_down: false`.
_STOP_CLEANLY = ("Power", "InnerProduct", "Convolution", "Eltwise")
# The settings of each layer with weights, and the filler of each of its blobs.
_FILLERS = {
    "InnerProduct": ("inner_product_param", "weight_filler", "bias_filler"),
    "Convolution": ("convolution_param", "weight_filler", "bias_filler"),
    "Deconvolution": ("convolution_param", "weight_filler", "bias_filler"),
    "Scale": ("scale_param", "filler", "bias_filler"),
    "Bias": ("bias_param", "filler"),
    "PReLU": ("prelu_param", "filler"),
    "Embed": ("embed_param", "weight_filler", "bias_filler"),
    "LSTM": ("recurrent_param", "weight_filler", "bias_filler", "weight_filler"),
}


def needed_part(whole: Graph, outputs: list[str]) -> Graph:
    """The layers that `outputs` depend on, doing what they do in the whole net."""
    for output in outputs:
        if output in whole.inputs:
            where = whole.where(next(x.name for x in whole.layers if output in x.top))
            raise CaffePGError(f"{where}: {output!r} comes from a data layer, so it is no output")
    graph = whole.pruned(outputs)
    dropped = [layer.name for layer in whole.layers if layer.name not in graph.places]
    if dropped:
        needed, names = " or ".join(outputs), ", ".join(dropped)
        log.info("%s: left out, since they do not lead to %s: %s", graph.origin, needed, names)
    _inherit_shared(graph, whole)
    _use_cpu_engines(graph)
    return with_clean_stops(_with_transforms(graph))


def _named_params(graph: Graph) -> Iterator[tuple[Any, int, Any]]:
    for layer in graph.layers:
        yield from ((layer, index, spec) for index, spec in enumerate(layer.param) if spec.name)


def _inherit_shared(graph: Graph, whole: Graph) -> None:
    """A shared blob has its first layer's filler, and the multipliers that any layer gives it."""
    sharers: dict[str, list[tuple[Any, int, Any]]] = {}
    for sharer in _named_params(whole):
        sharers.setdefault(sharer[2].name, []).append(sharer)
    for layer, index, spec in _named_params(graph):
        for _, _, other in sharers[spec.name]:
            for field in ("lr_mult", "decay_mult"):
                if other.HasField(field) and not spec.HasField(field):
                    setattr(spec, field, getattr(other, field))
        owner, owner_index, _ = sharers[spec.name][0]
        if owner.name not in graph.places:
            source, target = _filler(owner, owner_index), _filler(layer, index)
            if source is not None and target is not None and source.ListFields():
                target.CopyFrom(source)


def _filler(layer: Any, index: int) -> Any:
    settings, *fillers = _FILLERS.get(layer.type, ("",))
    return getattr(getattr(layer, settings), fillers[index]) if index < len(fillers) else None


def _use_cpu_engines(graph: Graph) -> None:
    for layer in graph.layers:
        for field, settings in layer.ListFields():
            if field.name.endswith("_param") and getattr(settings, "engine", 0) == 2:
                log.info("%s: engine: CUDNN is ignored, on the CPU", graph.where(layer.name))
                settings.ClearField("engine")


def _with_transforms(source: Graph) -> Graph:
    """With layers for each input's (x − mean_value) · scale. `validate` refuses what is left."""
    source, graph = source.copy(), source.emptied()
    for index, layer in enumerate(source.layers):
        place, transform = source.places[layer.name], layer.transform_param
        added = graph.add(layer, place)
        if layer.type != "Input" or not (transform.mean_value or transform.scale != 1):
            continue
        for field in ("scale", "mean_value"):
            added.transform_param.ClearField(field)
        if not added.transform_param.ListFields():
            added.ClearField("transform_param")
        # Named after the first layer that reads it, so that a critic's net can have its own.
        raw, later = layer.top[0], source.layers[index + 1 :]
        reader = next(other.name for other in later if raw in other.bottom)
        result = f"{reader}/{raw}/transform"
        rename_in(later, {raw: result})
        for step in _transform_layers(raw, result, transform):
            graph.add(step, place)
    return graph


def _transform_layers(raw: str, result: str, transform: Any) -> Iterator[Any]:
    def made(kind: str, name: str, bottoms: list[str], tops: list[str], **fields: Any) -> Any:
        return proto().LayerParameter(name=name, type=kind, bottom=bottoms, top=tops, **fields)

    def affine(bottom: str, top: str, mean: float) -> Any:
        settings = {"scale": transform.scale, "shift": -mean * transform.scale}
        return made("Power", top, [bottom], [top], power_param=settings)

    means = list(transform.mean_value) or [0.0]
    if len(means) == 1:
        yield affine(raw, result, means[0])
        return
    planes = [f"{result}/raw{channel}" for channel in range(len(means))]
    centred = [f"{result}/{channel}" for channel in range(len(means))]
    points = {"slice_point": range(1, len(means))}
    yield made("Slice", f"{result}/channels", [raw], planes, slice_param=points)
    yield from map(affine, planes, centred, means)
    yield made("Concat", result, centred, [result])


def check_channels(graph: Graph) -> None:
    """Once the inputs have their shapes: several mean_values must be one for each channel."""
    for layer in graph.layers:
        if layer.type == "Slice" and layer.name.endswith(_CHANNELS):
            shape = graph.inputs.get(layer.bottom[0], ())
            if len(shape) > 1 and shape[1] != len(layer.top):
                raise CaffePGError(
                    f"{graph.places[layer.name]}: transform_param has {len(layer.top)} "
                    f"mean_values, and the observation has {shape[1]} channels"
                )


def with_clean_stops(source: Graph) -> Graph:
    """With a copy in front of each bottom that has `propagate_down: false`. Scale, BatchNorm,
    Reshape and others write to its diff all the same, and a Split adds that to the trunk's."""
    graph = source.emptied()
    for layer in source.copy().layers:
        place = source.places[layer.name]
        for index, (bottom, goes_on) in enumerate(zip(list(layer.bottom), layer.propagate_down)):
            if not goes_on and layer.type not in _STOP_CLEANLY and bottom not in layer.top:
                stop = f"{layer.name}/stop{index}"
                while stop in source.places:
                    stop += "_"
                wiring = {"bottom": [bottom], "top": [stop], "propagate_down": [False]}
                graph.add(proto().LayerParameter(name=stop, type="Power", **wiring), place)
                layer.bottom[index] = stop
        graph.add(layer, place)
    return graph


def with_whole_gradients(source: Graph) -> Graph:
    """With a copy in front of a Flatten that would lose the gradient. Reshape, and Concat or Slice
    with one part, have no backward pass: their top has their bottom's diff. But Flatten's backward
    pass gives its own bottom another diff, and the layers before then never see it."""
    graph, borrowers = source.emptied(), set()
    for layer in source.copy().layers:
        if layer.type == "Flatten" and layer.bottom[0] in borrowers:
            copy = f"pg/{layer.name}/copy"
            graph.append("Power", layer.bottom, [copy])
            layer.bottom[0] = copy
        is_one_to_one = len(layer.bottom) == len(layer.top) == 1
        if layer.type in ("Reshape", "Concat", "Slice") and is_one_to_one:
            borrowers.add(layer.top[0])
        graph.add(layer, source.places[layer.name])
    return graph


def for_input_gradients(source: Graph, inputs: Collection[str], params: Collection[str]) -> Graph:
    """Return a copy whose backward pass computes the gradients of `inputs`, and of no parameter.

    Caffe backpropagates only as far as there is something to learn, and `force_backward` would
    override the net's stop-gradients. So a zero bias follows each input, and is never updated.
    `params` holds the names of the net's parameters.
    """
    graph, source = source.emptied(), source.copy()
    for index, layer in enumerate(source.layers):
        while f"{layer.name}.{len(layer.param)}" in params:
            layer.param.add()
        for spec in layer.param:
            spec.lr_mult = 0
        graph.add(layer, source.places[layer.name])
        if layer.type == "Input" and layer.top[0] in inputs:
            biased = f"pg/biased/{layer.top[0]}"
            rename_in(source.layers[index + 1 :], {layer.top[0]: biased})
            settings = {"bias_param": {"num_axes": 0}, "propagate_down": [True]}
            graph.append("Bias", layer.top, [biased], **settings)
    return graph
