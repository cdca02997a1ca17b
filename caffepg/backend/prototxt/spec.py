"""Finds and parses prototxt files.

Caffe aborts on a syntax error, so it only ever gets text that protobuf has parsed and printed
again.
"""

from __future__ import annotations

import copy
import functools
import os
import re
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from google.protobuf import text_format

from caffepg import files, limits
from caffepg.backend.prototxt import legacy
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import caffe, proto
from caffepg.errors import CaffePGError, log, unknown

SHIPPED = Path(__file__).resolve().parents[2] / "prototxt"

_TOKEN = re.compile(rf"{files.COMMENT_OR_STRING}|[{{}}<>\n]|\blayers?\b")
_NO_FIELD = re.compile(r'Message type "caffe\.([\w.]+)" has no field named "(.*)"')
# A fork of Caffe may have added such a field: a layer's settings, or one of those settings.
_FORK_FIELD = re.compile(
    r'caffe\.(?:(?:V1)?LayerParameter" has no field named "\w+_param"'
    r'|(?!(?:V1)?Layer|Net)\w+Parameter" has no field)'
)
_PARSE_ERRORS = (text_format.ParseError, ValueError, TypeError, OverflowError)
_WITH_PARAMETERS = {
    *("InnerProduct", "Convolution", "Deconvolution", "Scale", "Bias", "PReLU", "BatchNorm"),
    *("Embed", "Parameter", "Python", "RNN", "LSTM"),
}


@functools.lru_cache(maxsize=None)
def shipped(kind: str) -> Mapping[str, Path]:
    """Return the path of each shipped file by its name. `kind` is nets, heads or solvers."""
    return {path.stem: path for path in sorted((SHIPPED / kind).glob("*.prototxt"))}


def locate(kind: str, name: str) -> Path:
    """Return the path of the shipped net or solver called `name`, or else `name` as a path."""
    ours, path = shipped(kind), Path(name).expanduser()
    if name in ours:
        return ours[name]
    if not path.suffix and "/" not in name and not os.path.exists(path):
        raise CaffePGError(f"no such file, and an {unknown(kind[:-1], name, ours)}")
    return path


class _Span(NamedTuple):
    """The position of a layer in its file: its first line, and its range of characters."""

    line: int
    start: int
    end: int


def _layer_spans(text: str, origin: str) -> list[_Span]:
    """Return the position of each layer, and refuse a text that is nested too deeply."""
    depth, line = 0, 1
    spans: list[_Span] = []
    for match in _TOKEN.finditer(text):
        token = match[0]
        line += token == "\n"
        depth += (token in "{<") - (token in "}>")
        if depth == 0 and token.startswith("layer"):
            spans.append(_Span(line, match.start(), 0))
        elif depth == 0 and token in "}>" and spans and not spans[-1].end:
            spans[-1] = spans[-1]._replace(end=match.end())
        elif token in "{<":
            limits.check(f"{origin}, line {line},", depth, limits.NESTING, "levels of nesting")
    return spans


def parse(text: str, origin: str, message: Any, **options: bool) -> list[_Span]:
    """Fill `message` from `text`, and return the position of each layer."""
    spans = _layer_spans(text, origin)
    try:
        text_format.Parse(text, message, **options)
    except _PARSE_ERRORS as error:
        last_line = text.count("\n") + 1
        raise CaffePGError(_parse_failure(error, origin, last_line, message)) from error
    return spans


@functools.lru_cache(maxsize=32)
def _parse_with_forks(text: str, origin: str) -> tuple[Any, list[_Span], dict[int, str]]:
    """Parse a net that may have settings from a fork of Caffe. Callers must not edit the result.

    Returns:
        The NetParameter, the position of each layer, and an error message by the index of each
        layer with unknown settings. Such an error matters only if an output needs the layer.
    """
    net, faults = proto().NetParameter(), {}
    first = _fork_error(text, origin, net)
    if not first:
        return net, _layer_spans(text, origin), {}
    net.Clear()
    spans = parse(text, origin, net, allow_unknown_field=True)
    if len(spans) != len(net.layer) + len(net.layers):
        raise first
    # Each layer is parsed alone, and then the text without the fork's layers, to find any typo.
    rest, position = "", 0
    for index, (line, start, end) in enumerate(spans):
        if fault := _fork_error("\n" * (line - 1) + text[start:end], origin, type(net)()):
            faults[index] = str(fault)
            rest += text[position:start] + "\n" * text.count("\n", start, end)
            position = end + text.startswith((",", ";"), end)
    parse(rest + text[position:], origin, type(net)())
    return net, spans, faults


def _fork_error(text: str, origin: str, net: Any) -> CaffePGError | None:
    """Parse `text` into `net`. Return an error about a fork's field, and raise any other error."""
    try:
        parse(text, origin, net)
    except CaffePGError as error:
        if not _FORK_FIELD.search(str(error.__cause__)):
            raise
        return error
    return None


def _parse_failure(error: Exception, origin: str, last_line: int, message: Any) -> str:
    line = getattr(error, "GetLine", lambda: None)() or last_line
    cause = re.sub(r"^\d+:\d+ : ", "", str(error))[-300:]
    typo = _NO_FIELD.search(cause)
    if typo:
        fields = message.DESCRIPTOR.file.pool.FindMessageTypeByName(f"caffe.{typo[1]}").fields
        cause = unknown(f"{typo[1]} field", typo[2], [field.name for field in fields])
    elif re.search("[‘’“”]", cause):
        cause += " (write straight quotes, not curly ones)"
    return f"{origin}, line {line}: {cause}"


def read_net(path: Path, test_phase: bool = False) -> Graph:
    """Read a net from a file, within the limits on its size.

    `parse_net` has no such limits, because a saved net also has the layers that caffepg has added.
    """
    if path in shipped("nets").values():
        return _read_shipped(path, test_phase).copy()
    text = files.read_text(path)
    limits.check(str(path), len(_layer_spans(text, str(path))), limits.LAYERS, "layers")
    return parse_net(text, str(path), test_phase)


@functools.lru_cache(maxsize=None)
def _read_shipped(path: Path, test_phase: bool) -> Graph:
    graph = parse_net(files.read_text(path), str(path), test_phase)
    graph.is_shipped = path.stem != "post"  # That net has a loss, whose inputs a user could resize.
    return graph


def parse_net(text: str, origin: str, test_phase: bool = False) -> Graph:
    """Return the layers that a solver would use, in today's syntax and with unique names.

    Each input becomes an Input layer of its own, and so does each top of a data layer.
    """
    net, spans, faults = _parse_with_forks(text, origin)
    net = copy.deepcopy(net)
    layers = legacy.layers_of(net, origin)
    if not layers:
        raise CaffePGError(f"{origin} has no layers")
    places = [f"{origin}, line {span.line}" for span in spans]
    if len(places) != len(layers):  # The layers are written as one list, `layer: [...]`.
        places = [origin] * len(layers)
    if test_phase:
        net.state.phase = proto().TEST
    if net.debug_info:
        log.info("%s: debug_info is ignored", origin)

    graph = Graph(proto().NetParameter(name=net.name), origin)
    for name, shape in legacy.inputs_of(net, origin).items():
        graph.add_input(name, shape)
    known = caffe().layer_types()
    for index, (layer, place) in enumerate(zip(layers, places)):
        if not legacy.in_training(layer, net.state):
            continue
        if not all(isinstance(name, str) for name in (layer.name, *layer.bottom, *layer.top)):
            raise CaffePGError(f"{place}: a name in this layer is not valid UTF-8")
        where, fault = f"{place}, layer {layer.name!r}", faults.get(index)
        if layer.type not in known and layer.type not in legacy.DATA_LAYERS:
            fault = f"{where}: {unknown('layer type', layer.type, known)}"
        elif layer.type in _WITH_PARAMETERS and (layer.name in graph.places or not layer.name):
            fault = (
                f"{where}: weights are found by their layer's name, so this layer needs a name of "
                "its own"
            )
        if net.force_backward and not all(layer.propagate_down):
            log.info("%s: force_backward overrides its propagate_down, as in Caffe", where)
            layer.ClearField("propagate_down")

        count = len(graph.layers)
        if layer.type in legacy.DATA_LAYERS:
            _add_inputs(graph, layer, place)
        elif _spell_out_phase(layer):
            graph.add(layer, place)
        if fault:
            graph.faults.update({added.name: fault for added in graph.layers[count:]})
    graph.check_wiring()
    return graph


def _add_inputs(graph: Graph, layer: Any, place: str) -> None:
    """Add an Input for each top of a data layer. The first keeps the transform_param for adapt."""
    where, first = f"{place}, layer {layer.name!r}", len(graph.layers)
    for name, shape in legacy.shapes_of(layer).items():
        graph.add_input(name, shape, place)
    if layer.type != "Input":
        log.info("%s: observations take the place of the data that this layer would read", where)
    transform = layer.transform_param
    for field, _ in transform.ListFields():
        if layer.type not in legacy.TRANSFORMING or field.name in ("force_color", "force_gray"):
            log.info("%s: the %s of its transform_param is ignored", where, field.name)
            transform.ClearField(field.name)
    if layer.top and transform.ListFields():
        graph.layers[first].transform_param.CopyFrom(transform)


def _spell_out_phase(layer: Any) -> bool:
    """Edit a layer to do in any phase what it does in its own. Return False if it does nothing."""
    testing = layer.phase == proto().TEST
    layer.ClearField("phase")
    if testing and layer.type == "BatchNorm":
        if not layer.batch_norm_param.HasField("use_global_stats"):
            layer.batch_norm_param.use_global_stats = True
    elif testing and layer.type == "Dropout":
        layer.type = "Power"  # With its default settings, Power copies its bottom.
        layer.ClearField("dropout_param")
        return list(layer.top) != list(layer.bottom) or not all(layer.propagate_down)
    return True


@functools.lru_cache(maxsize=None)
def head(name: str) -> Any:
    """Return the NetParameter of a shipped head. Callers must copy its layers to edit them."""
    return read_net(SHIPPED / "heads" / f"{name}.prototxt").net
