"""Interprets what Caffe resolves while it loads a net, and protobuf's own parser does not.

This covers the V1 `layers` syntax, `input:` declarations, data layers and include rules.
"""

from __future__ import annotations

from typing import Any, Tuple

from caffepg.backend.runtime import caffe, proto
from caffepg.errors import CaffePGError

Shape = Tuple[int, ...]

# Observations take the place of whatever these layers would read.
DATA_LAYERS = {"Input", "MemoryData", "Data", "HDF5Data", "ImageData", "WindowData"}
TRANSFORMING = {"MemoryData", "Data", "ImageData", "WindowData"}  # These apply transform_param.
# A V1 layer has these lists, with an entry for each blob. Today they are fields of a ParamSpec.
_V1_PER_BLOB = {
    "param": "name",
    "blob_share_mode": "share_mode",
    "blobs_lr": "lr_mult",
    "weight_decay": "decay_mult",
}


def is_repeated(value: Any) -> bool:
    """Return whether a field's value is repeated. Asking the field differs between protobufs."""
    return hasattr(value, "extend")


def layers_of(net: Any, origin: str) -> list[Any]:
    """Return the layers of a NetParameter, with any V1 layers converted to today's syntax."""
    if net.layer and net.layers:
        raise CaffePGError(f"{origin} mixes `layer` with the older `layers`; use one of the two")
    return list(net.layer) or [_upgraded(old, origin) for old in net.layers]


def _upgraded(old: Any, origin: str) -> Any:
    if old.HasField("layer"):
        raise CaffePGError(
            f"{origin} is in Caffe's V0 format; convert it with Caffe's upgrade_net_proto tools"
        )
    types = {name.lower(): name for name in caffe().layer_types()}
    types["softmaxloss"] = "SoftmaxWithLoss"
    enum = proto().V1LayerParameter.LayerType.Name(old.type)
    layer = proto().LayerParameter(type=types.get(enum.replace("_", "").lower(), enum))
    for field, value in old.ListFields():
        if field.name in _V1_PER_BLOB:
            for index, item in enumerate(value):
                spec = layer.param[index] if index < len(layer.param) else layer.param.add()
                setattr(spec, _V1_PER_BLOB[field.name], item)
        elif is_repeated(value):
            getattr(layer, field.name).extend(value)
        elif field.message_type:
            getattr(layer, field.name).CopyFrom(value)
        elif field.name != "type":
            setattr(layer, field.name, value)
    for source in (layer.data_param, layer.image_data_param, layer.window_data_param):
        for name in ("scale", "mean_file", "crop_size", "mirror"):  # These predate transform_param.
            if source.HasField(name):
                setattr(layer.transform_param, name, getattr(source, name))
    return layer


def inputs_of(net: Any, origin: str) -> dict[str, Shape]:
    """Return the shape of each input that is declared with `input:`, outside any layer."""
    dims = list(net.input_dim)
    shapes = [tuple(shape.dim) for shape in net.input_shape]
    shapes += [tuple(dims[start : start + 4]) for start in range(0, len(dims), 4)]
    if len(dims) % 4 or len(shapes) not in (0, len(net.input)):
        raise CaffePGError(f"{origin}: each `input` needs one input_shape, or four input_dim")
    return dict(zip(net.input, shapes or [()] * len(net.input)))


def shapes_of(layer: Any) -> dict[str, Shape]:
    """Return the shape of each top of a data layer, or () where the file does not give it."""
    shapes = [tuple(shape.dim) for shape in layer.input_param.shape]
    if layer.type == "MemoryData":
        memory = layer.memory_data_param
        shapes = [(memory.batch_size, memory.channels, memory.height, memory.width), ()]
    shapes += (shapes[-1:] or [()]) * len(layer.top)
    return dict(zip(layer.top, shapes))


def in_training(layer: Any, state: Any) -> bool:
    """Return whether a layer's include and exclude rules keep it in a solver's net.

    The phase of that net is TRAIN, unless the NetState `state` sets another. The layer is edited:
    its rules are cleared, and its `phase` is set to the phase that it runs in.
    """
    phase = state.phase if state.HasField("phase") else proto().TRAIN

    def holds(rule: Any) -> bool:
        return (
            (not rule.HasField("phase") or rule.phase == phase)
            and (not rule.HasField("min_level") or state.level >= rule.min_level)
            and (not rule.HasField("max_level") or state.level <= rule.max_level)
            and set(rule.stage) <= set(state.stage)
            and not set(rule.not_stage) & set(state.stage)
        )

    kept = any(map(holds, layer.include)) if layer.include else not any(map(holds, layer.exclude))
    del layer.include[:], layer.exclude[:]
    if not layer.HasField("phase"):
        layer.phase = phase
    return kept
