"""Reading prototxt files. Caffe only ever sees text that protobuf has parsed and written again."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from caffepg import files, limits
from caffepg.backend import legacy
from caffepg.backend.graph import Graph
from caffepg.backend.runtime import caffe, proto
from caffepg.errors import CaffePGError, unknown

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the prototxt folder inside the package, and a checkout beside it.
SHIPPED = next(p for p in (_PACKAGE / "prototxt", _PACKAGE.parent / "prototxt") if p.is_dir())

_TOKEN = re.compile(rf"{files.COMMENT_OR_STRING}|[{{}}<>\n]|\blayers?\b")
_NO_FIELD = re.compile(r'Message type "caffe\.([\w.]+)" has no field named "(.*)"')
_WITH_WEIGHTS = {
    *("InnerProduct", "Convolution", "Deconvolution", "Scale", "Bias", "PReLU", "BatchNorm"),
    *("Embed", "Parameter", "Python", "RNN", "LSTM"),
}


def shipped(kind: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted((SHIPPED / kind).glob("*.prototxt"))}


def locate(kind: str, name: str) -> Path:
    """The shipped file of that name among `kind` (nets or solvers), or else the user's file."""
    ours, path = shipped(kind), Path(name).expanduser()
    if name in ours:
        return ours[name]
    if not path.suffix and "/" not in name and not path.exists():
        raise CaffePGError(f"no such file, and an {unknown(kind[:-1], name, ours)}")
    return path


def parse(text: str, origin: str, message: Any) -> list[int]:
    """Fill `message` from `text`. Returns the line on which each layer starts."""
    depth, line, layer_lines = 0, 1, []
    for match in _TOKEN.finditer(text):
        token = match[0]
        line += token == "\n"
        depth += (token in "{<") - (token in "}>")
        if depth == 0 and token.startswith("layer"):
            layer_lines.append(line)
        limits.check(f"{origin}, line {line},", depth, limits.NESTING, "levels of nesting")
    limits.check(origin, len(layer_lines), limits.LAYERS, "layers")
    try:
        text_format.Parse(text, message)
    except (text_format.ParseError, ValueError, TypeError, OverflowError) as error:
        raise CaffePGError(_parse_failure(error, origin, line, message)) from None
    return layer_lines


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


def read_net(path: Path) -> Graph:
    return parse_net(files.read_text(path), str(path))


def parse_net(text: str, origin: str) -> Graph:
    """A net in today's syntax, as it is in the TRAIN phase, with one named layer for each input."""
    net = proto().NetParameter()
    lines = parse(text, origin, net)
    layers = legacy.layers_of(net, origin)
    if not layers:
        raise CaffePGError(f"{origin} has no layers")
    if len(lines) != len(layers):  # written as one list, `layer: [...]`
        lines = [0] * len(layers)

    graph = Graph(proto().NetParameter(name=net.name), origin)
    for name, shape in legacy.inputs_of(net, origin).items():
        graph.add_input(name, shape)
    known = caffe().layer_types()
    for layer, line in zip(layers, lines):
        if not legacy.in_training(layer, net.state):
            continue
        place = f"{origin}, line {line}" if line else origin
        if not all(isinstance(name, str) for name in (layer.name, *layer.bottom, *layer.top)):
            raise CaffePGError(f"{place}: a name in this layer is not valid UTF-8")
        where = f"{place}, layer {layer.name!r}"
        if layer.type in legacy.DATA_LAYERS:
            for name, shape in legacy.shapes_of(layer).items():
                graph.add_input(name, shape, place)
        elif layer.type not in known:
            raise CaffePGError(f"{where}: {unknown('layer type', layer.type, known)}")
        elif layer.type in _WITH_WEIGHTS and (layer.name in graph.places or not layer.name):
            raise CaffePGError(f"{where}: weights are found by name, so it needs one of its own")
        else:
            graph.add(layer, place)
    graph.check_wiring()
    return graph


@functools.lru_cache(maxsize=None)
def head(name: str) -> Any:
    """A shipped head's NetParameter. Callers copy its layers, and leave it as it is."""
    return read_net(SHIPPED / "heads" / f"{name}.prototxt").net
