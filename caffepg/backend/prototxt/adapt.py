"""Rewrites a user's net so that it computes and backpropagates what its file describes.

caffepg drops a net's data layers and losses, which can carry settings that the other layers rely
on. Some of Caffe's layers also mishandle gradients, and get a copy layer (Power) in front.
"""

from __future__ import annotations

from typing import Any, Collection, Iterator

from caffepg.backend.prototxt.graph import Graph, new_layer, rename_in
from caffepg.errors import CaffePGError, log

_CHANNELS = "/transform/channels"
# These layers are known to leave a bottom's diff alone under `propagate_down: false`.
_STOP_CLEANLY = ("Power", "InnerProduct", "Convolution", "Eltwise")
# For each type of layer with parameters: its settings field, and the filler of each of its blobs.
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
LEFT_OUT = "%s: these layers are left out, since they do not lead to %s: %s"


def needed_part(whole: Graph, outputs: list[str]) -> Graph:
    """Return the layers that `outputs` depend on, edited to act as they do in the whole net."""
    for output in outputs:
        if output in whole.inputs:
            where = whole.where(next(x.name for x in whole.layers if output in x.top))
            raise CaffePGError(
                f"{where}: {output!r} comes from a data layer, so it cannot be an output"
            )
    graph = whole.pruned(outputs)
    dropped = [layer.name for layer in whole.layers if layer.name not in graph.places]
    if dropped:
        needed, names = " or ".join(outputs), ", ".join(dropped)
        log.info(LEFT_OUT, graph.origin, needed, names)
    _inherit_shared(graph, whole)
    _use_cpu_engines(graph)
    return with_clean_stops(_with_transforms(graph))


def _named_params(graph: Graph) -> Iterator[tuple[Any, int, Any]]:
    """Yield the layer, index and ParamSpec of each parameter that has a name to be shared by."""
    for layer in graph.layers:
        yield from ((layer, index, spec) for index, spec in enumerate(layer.param) if spec.name)


def _inherit_shared(graph: Graph, whole: Graph) -> None:
    """Give each shared parameter of `graph` the settings that it has in `whole`.

    In Caffe a shared blob gets the filler of its first layer, and the multipliers that any of its
    layers sets. Those layers may have been left out of `graph`.
    """
    sharers: dict[str, list[tuple[Any, int, Any]]] = {}
    for sharer in _named_params(whole):
        sharers.setdefault(sharer[2].name, []).append(sharer)
    for layer, index, spec in _named_params(graph):
        for _, _, other in sharers[spec.name]:
            for field in ("lr_mult", "decay_mult"):
                if other.HasField(field) and not spec.HasField(field):
                    setattr(spec, field, getattr(other, field))
        first, first_index, _ = sharers[spec.name][0]
        if first.name not in graph.places:
            source, target = _filler(first, first_index), _filler(layer, index)
            if source is not None and target is not None and source.ListFields():
                target.CopyFrom(source)


def _filler(layer: Any, index: int) -> Any:
    settings, *fillers = _FILLERS.get(layer.type, ("",))
    return getattr(getattr(layer, settings), fillers[index]) if index < len(fillers) else None


def _use_cpu_engines(graph: Graph) -> None:
    for layer in graph.layers:
        for field, settings in layer.ListFields():
            if field.name.endswith("_param") and getattr(settings, "engine", 0) == 2:
                log.info(
                    "%s: engine: CUDNN is ignored, since caffepg runs on the CPU",
                    graph.where(layer.name),
                )
                settings.ClearField("engine")


def _with_transforms(source: Graph) -> Graph:
    """Return a copy in which layers compute each input's (x − mean_value) · scale.

    The other fields of a transform_param stay on the input, where `validate` refuses them.
    """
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
        # The name includes the first reader's, so that it cannot clash with a critic's transform.
        raw, later = layer.top[0], source.layers[index + 1 :]
        reader = next(other.name for other in later if raw in other.bottom)
        result = f"{reader}/{raw}/transform"
        rename_in(later, {raw: result})
        for step in _transform_layers(raw, result, transform):
            graph.add(step, place)
    return graph


def _transform_layers(raw: str, result: str, transform: Any) -> Iterator[Any]:
    """Yield the layers that turn the blob `raw` into `result`, as a transform_param says."""

    def affine(bottom: str, top: str, mean: float) -> Any:
        settings = {"scale": transform.scale, "shift": -mean * transform.scale}
        return new_layer("Power", [bottom], [top], power_param=settings)

    means = list(transform.mean_value) or [0.0]
    if len(means) == 1:
        yield affine(raw, result, means[0])
        return
    planes = [f"{result}/raw{channel}" for channel in range(len(means))]
    centred = [f"{result}/{channel}" for channel in range(len(means))]
    points = {"slice_point": range(1, len(means))}
    yield new_layer("Slice", [raw], planes, name=f"{result}/channels", slice_param=points)
    yield from map(affine, planes, centred, means)
    yield new_layer("Concat", centred, [result])


def check_channels(graph: Graph) -> None:
    """Refuse several mean_values unless each channel has one. The inputs must have their shapes."""
    for layer in graph.layers:
        if layer.type == "Slice" and layer.name.endswith(_CHANNELS):
            shape = graph.inputs.get(layer.bottom[0], ())
            if len(shape) > 1 and shape[1] != len(layer.top):
                raise CaffePGError(
                    f"{graph.places[layer.name]}: transform_param has {len(layer.top)} "
                    f"mean_values, and the observation has {shape[1]} channels"
                )


def with_clean_stops(source: Graph) -> Graph:
    """Return a graph with a copy layer in front of each bottom with `propagate_down: false`.

    Scale, BatchNorm, Reshape and other layers write to such a bottom's diff in spite of the
    setting, and a Split would add that diff to the gradient of the earlier layers.
    """
    graph = source.emptied()
    for layer in source.copy().layers:
        place = source.places[layer.name]
        for index, (bottom, flows) in enumerate(zip(list(layer.bottom), layer.propagate_down)):
            if not flows and layer.type not in _STOP_CLEANLY and bottom not in layer.top:
                stop = f"{layer.name}/stop{index}"
                while stop in source.places:
                    stop += "_"
                graph.add(new_layer("Power", [bottom], [stop], propagate_down=[False]), place)
                layer.bottom[index] = stop
        graph.add(layer, place)
    return graph


def with_whole_gradients(source: Graph) -> Graph:
    """Return a graph with a copy layer in front of each Flatten that would lose the gradient.

    Reshape has no backward pass, and neither has a Concat or Slice with one part: the top shares
    the bottom's diff. The backward pass of a following Flatten replaces that top's diff by another
    array, so the earlier layers would never see the gradient.
    """
    graph, shared_diffs = source.emptied(), set()
    for layer in source.copy().layers:
        if layer.type == "Flatten" and layer.bottom[0] in shared_diffs:
            copy = f"pg/{layer.name}/copy"
            graph.append("Power", layer.bottom, [copy])
            layer.bottom[0] = copy
        is_one_to_one = len(layer.bottom) == len(layer.top) == 1
        if layer.type in ("Reshape", "Concat", "Slice") and is_one_to_one:
            shared_diffs.add(layer.top[0])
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
