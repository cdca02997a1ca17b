"""Writes a deploy net as C99, and checks that C by compiling and running it.

emx-onnx-cgen translates the ONNX model. The files in templates/ put our interface around its code.
No text of the user's reaches the C, except for keys that have been reduced to identifiers.
"""

from __future__ import annotations

import functools
import math
import re
import shutil
import string
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, Iterable, Mapping

import numpy as np

from caffepg.errors import CaffePGError, log, optional_import
from caffepg.interop.export.deploy import ONNX_ADVICE
from caffepg.interop.export.verify import TestCases

_TEMPLATES = Path(__file__).with_name("templates")
_COMPILERS = ("cc", "gcc", "clang")  # $CC is not read, since it often names a cross-compiler.
_GENERATOR_LOCK = threading.Lock()


def check_can_write(prefix: Any) -> None:
    """Refuse a prefix that is no identifier, and a Python that lacks the generator."""
    if not (isinstance(prefix, str) and re.fullmatch("[A-Za-z][A-Za-z0-9_]*", prefix)):
        raise CaffePGError(
            f"the C prefix {prefix!r:.80} must start with an ASCII letter, and have only such "
            "letters, digits and underscores"
        )
    if sys.version_info < (3, 10):
        raise CaffePGError("an export to C needs Python 3.10 or later, which can open this run too")
    _generator()


def files(onnx_file: bytes, manifest: Mapping[str, Any], prefix: str) -> dict[str, bytes]:
    """Return policy.h and policy.c for an ONNX file. Their public names start with `prefix`."""
    inputs, outputs = _identifiers(manifest["inputs"]), _identifiers(manifest["outputs"])
    net = _net(onnx_file, list(inputs))
    fields = {"prefix": prefix, "PREFIX": prefix.upper(), "net": net}
    fields.update(_interface(inputs, outputs, prefix))
    fields.update(_examples(manifest["examples"], inputs, outputs))
    buffers = re.findall(r"^ +float tmp\w+(.*);$", net, re.MULTILINE)
    values = sum(math.prod(map(int, re.findall(r"\d+", shape))) for shape in buffers)
    fields["stack"] = f"{4 * values:,}"

    choices = _choices(manifest["outputs"][0])
    for kind in "hc":
        fields[f"pick_{kind}"] = _filled(f"pick.{kind}", {**fields, **choices}) if choices else ""
    return {name: _filled(name, fields).encode() for name in ("policy.h", "policy.c")}


def check(contents: Mapping[str, bytes], cases: TestCases, prefix: str) -> None:
    """Raise an error unless the C passes its self-test and the cases. Without a compiler, warn."""
    compiler = next(filter(None, map(shutil.which, _COMPILERS)), None)
    if compiler is None:
        log.warning("policy.c was not checked: found no C compiler (%s)", ", ".join(_COMPILERS))
        return
    inputs = [array.reshape(len(cases), -1) for array in cases.inputs.values()]
    starts = np.cumsum([0, *(array.shape[1] for array in inputs)])
    arguments = [f"inputs + {start}" for start in starts[:-1]] + ["outputs"]
    if cases.state_size:
        arguments.append(f"outputs + {cases.scores.shape[1] - cases.state_size}")
    sizes = {"inputs": starts[-1], "outputs": cases.scores.shape[1]}
    main = _filled("check.c", {"prefix": prefix, "arguments": ", ".join(arguments), **sizes})
    with tempfile.TemporaryDirectory() as folder:
        for name, data in {**contents, "check.c": main.encode()}.items():
            Path(folder, name).write_bytes(data)
        command = [compiler, "-std=c99", "-O1", "check.c", "policy.c", "-lm", "-o", "check"]
        built = subprocess.run(command, cwd=folder, capture_output=True, errors="replace")
        if built.returncode:
            errors = re.findall(".*error.*", built.stderr) or [built.stderr]
            raise CaffePGError(f"{compiler} failed on policy.c ({errors[0][:300]}), {ONNX_ADVICE}")
        rows = np.hstack(inputs).astype(np.float32).tobytes()
        ran = subprocess.run([Path(folder, "check")], input=rows, capture_output=True)
    cause = cases.mismatch(list(range(len(cases))), np.frombuffer(ran.stdout, np.float32))
    if ran.returncode < 0:
        cause = "crashes"
    if cause or ran.returncode:
        raise CaffePGError(f"policy.c {cause or 'fails its self-test'}, {ONNX_ADVICE}")


@functools.lru_cache(maxsize=None)
def _generator() -> Any:
    """Return the generator. It is kept, because its first use takes seconds to load templates."""
    module = optional_import("emx_onnx_cgen.compiler", "c")
    # Thresholds of 0 keep all weights in the source, and all intermediate results on the stack.
    # Without `restrict`, one array can hold both the state and the next state.
    sizes = {"large_temp_threshold_bytes": 0, "large_weight_threshold": 0}
    return module.Compiler(module.CompilerOptions(model_name="net", restrict_arrays=False, **sizes))


def _net(onnx_file: bytes, input_names: list[str]) -> str:
    """Return the C of the function `net` for one row. Nothing in it has external linkage."""
    model = optional_import("onnx", "c").load_from_string(onnx_file)
    graph = model.graph
    names = {value.name: name for value, name in zip(graph.input, input_names)}
    for value in [*graph.input, *graph.output]:
        value.name = names.get(value.name, value.name)
        value.type.tensor_type.shape.dim[0].dim_value = 1
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    try:
        with _GENERATOR_LOCK:
            source = _generator().compile(model)
    except optional_import("emx_onnx_cgen.errors", "c").CompilerError as error:
        raise CaffePGError(f"this net cannot be written as C ({error}), {ONNX_ADVICE}") from None

    edits = {
        r"^extern const .*\n": "",
        r"^_Bool net_load\(.*\n(.+\n)*?}\n\n": "",  # It would load weights from a file.
        r"^(?=const EMX_UNUSED |void net\()": "static ",
        r"(?<=[( ])tmp\d+_\w+(?=[,)])": r"PASSED(\g<0>)",
    }
    for pattern, replacement in edits.items():
        source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
    return source.rstrip()


def _identifiers(entries: Iterable[Mapping[str, Any]]) -> dict[str, Mapping[str, Any]]:
    """Return the manifest's inputs or outputs by their names in C.

    The input for a key starts with `obs_`, so that it cannot be a keyword or a library's macro.
    """
    named: dict[str, Mapping[str, Any]] = {}
    for entry in entries:
        name = stem = entry["name"]
        if "key" in entry:
            name = stem = "_".join(["obs", *re.findall("[a-z0-9]+", entry["key"].lower()[:32])])
        number = 1
        while name in named:
            number += 1
            name = f"{stem}_{number}"
        named[name] = entry
    return named


def _interface(
    inputs: Mapping[str, Any], outputs: Mapping[str, Any], prefix: str
) -> dict[str, str]:
    """Return the templates' fields for the sizes, the parameters and the call of `net`."""
    sizes, parameters, arguments = [], [], []
    for name, entry in {**inputs, **outputs}.items():
        kind, row = "const float" if name in inputs else "float", entry["shape"][1:]
        macro, dims = f"{prefix}_{name}_size".upper(), "".join(f"[{size}]" for size in row)
        sizes.append(f"#define {macro} {math.prod(row)}" + f" /* {dims} */" * (len(row) > 1))
        parameters.append(f"{kind} *{name}")
        arguments.append(f"({kind} (*){dims}){name}")
    lists = {"parameters": ", ".join(parameters), "arguments": ", ".join(arguments)}
    return {"sizes": "\n".join(sizes), **lists}


def _examples(
    examples: list[Any], inputs: Mapping[str, Any], outputs: Mapping[str, Any]
) -> dict[str, str]:
    """Return the templates' fields for the self-test. An example's arrays stand side by side."""
    fields, arguments = {"tolerance": _float(examples[0]["tolerance"])}, []
    for side, entries, array in (("inputs", inputs, "given"), ("outputs", outputs, "found")):
        rows = [[np.ravel(one[side][x["name"]]) for x in entries.values()] for one in examples]
        starts = np.cumsum([0, *map(len, rows[0])])
        arguments += [f"{array} + {start}" for start in starts[:-1]]
        literals = (_initializer(map(_float, np.concatenate(row))) for row in rows)
        fields.update({f"example_{side}": ",\n    ".join(literals), side: str(starts[-1])})
    return {**fields, "examples": str(len(examples)), "example_arguments": ", ".join(arguments)}


def _choices(action: Mapping[str, Any]) -> dict[str, str]:
    """Return the templates' fields for picking discrete actions, or none if there are none."""
    rows = []
    for part in action["parts"]:
        column = part["columns"][0]
        for size, start in zip(part.get("sizes", ()), part.get("starts", ())):
            if abs(start) + size >= 2**31:
                raise CaffePGError(f"actions from {start:,} do not fit an int in C, {ONNX_ADVICE}")
            rows.append((column, size, start))
            column += size
    if not rows:
        return {}
    table = ",\n    ".join(_initializer(map(str, row)) for row in rows)
    return {"table": table, "choices": str(len(rows)), "mask": str(sum(row[1] for row in rows))}


def _float(value: float) -> str:
    return f"{np.float32(value):.8e}f"


def _initializer(literals: Iterable[str]) -> str:
    items = list(literals)
    lines = (", ".join(items[start : start + 5]) for start in range(0, len(items), 5))
    return "{" + ",\n     ".join(lines) + "}"


def _filled(template: str, fields: Mapping[str, Any]) -> str:
    return string.Template((_TEMPLATES / f"{template}.in").read_text()).substitute(fields)
