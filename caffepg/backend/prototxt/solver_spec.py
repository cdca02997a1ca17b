"""Reads a solver file, and refuses settings that would abort Caffe or silently stop learning."""

from __future__ import annotations

import copy
import functools
import math
import re
from typing import Any, Iterable, Iterator

from google.protobuf import text_format

from caffepg import files
from caffepg.backend.prototxt import spec, validate
from caffepg.backend.runtime import as_file, caffe, proto
from caffepg.backend.sandbox import isolated
from caffepg.errors import CaffePGError, log, unknown

TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam")
# Each lr_policy's factor on base_lr is a function of the SolverParameter and the iteration.
_POLICIES = {
    "fixed": lambda p, t: 1,
    "step": lambda p, t: p.gamma ** (t // p.stepsize),
    "multistep": lambda p, t: p.gamma ** _steps_taken(p.stepvalue, t),
    "exp": lambda p, t: p.gamma**t,
    "inv": lambda p, t: (1 + p.gamma * t) ** -p.power,
    "poly": lambda p, t: (1 - t / p.max_iter) ** p.power if t < p.max_iter else 0,
    "sigmoid": lambda p, t: (1 + math.tanh(p.gamma * (t - p.stepsize) / 2)) / 2,
}
# An lr_policy needs these fields to be positive.
_NEEDS = {
    "step": ("gamma", "stepsize"),
    "multistep": ("gamma",),
    "exp": ("gamma",),
    "inv": ("gamma", "power"),
    "poly": ("max_iter", "power"),
}
# These fields define the update. caffepg has its own net, tests, snapshots and log.
_KEPT = {
    *("type", "base_lr", "momentum", "momentum2", "rms_decay", "delta", "clip_gradients"),
    *("weight_decay", "regularization_type"),
    *("lr_policy", "gamma", "power", "stepsize", "stepvalue", "max_iter"),
}
# These fields are ignored, and the notice names the option that does their job.
_OPTIONS = {
    **dict.fromkeys(("net", "net_param", "train_net", "train_net_param"), "net"),
    "max_iter": "steps",
    "random_seed": "seed",
}


def read(name: str, base_lr: float | None, max_grad_norm: float | None) -> Any:
    """Do what `parse` does, for a shipped solver's name or for a path."""
    path = spec.locate("solvers", name)
    return parse(files.read_text(path), str(path), base_lr, max_grad_norm)


def parse(
    text: str, origin: str, base_lr: float | None = None, max_grad_norm: float | None = None
) -> Any:
    """Return a checked SolverParameter with no net. The last two arguments override the text."""
    param = proto().SolverParameter()
    spec.parse(text, origin, param)
    if param.HasField("solver_type") and not param.HasField("type"):
        old = param.SolverType.Name(param.solver_type)
        param.ClearField("solver_type")
        param.type = next(name for name in TYPES if name.upper() == old)
    if base_lr is not None:
        param.base_lr = base_lr
    elif param.base_lr <= 0:
        raise CaffePGError(f"{origin} needs a positive base_lr, or the option learning_rate")
    if max_grad_norm is not None:
        param.clip_gradients = max_grad_norm
    for field, cause in _problems(param):
        found = re.search(rf"^[^#\n]*\b{field}\s*[:{{<]", text, re.MULTILINE)
        line = f", line {text.count(chr(10), 0, found.start()) + 1}" if found else ""
        raise CaffePGError(f"{origin}{line}: {cause}")
    if param.type == "Adam" and not param.HasField("momentum"):
        log.warning("%s: Adam without `momentum` has a beta1 of 0; 0.9 is usual", origin)
    given = [field.name for field, _ in param.ListFields()]
    _report_ignored(param, given, origin)

    for name in set(given) - _KEPT:
        param.ClearField(name)
    param.solver_mode = param.CPU
    if not _is_like_shipped(param):
        _try_in_child(param.SerializeToString(), origin)
    return param


def _report_ignored(param: Any, given: list[str], origin: str) -> None:
    if "solver_mode" in given and param.solver_mode == param.GPU:
        log.warning("%s: solver_mode: GPU is ignored, since caffepg runs on the CPU", origin)
    used = {*_KEPT, "solver_mode", "iter_size"}
    if param.lr_policy != "poly":
        used.remove("max_iter")
    ignored = [
        f"{name} (the option `{_OPTIONS[name]}` does that)" if name in _OPTIONS else name
        for name in given
        if name not in used
    ]
    if ignored:
        log.info("%s: these fields are ignored: %s", origin, ", ".join(ignored))


def _problems(param: Any) -> Iterator[tuple[str, str]]:
    """Yield each reason to refuse a solver, as the field to point at and a message."""
    for cause in validate.bad_numbers(param, 2**63):
        yield cause.split()[0], cause
    if param.type not in TYPES:
        yield "type", unknown("solver type", param.type, TYPES)
    if not param.lr_policy:
        yield "lr_policy", 'it has no lr_policy; lr_policy: "fixed" is the usual one'
    if param.lr_policy not in _POLICIES:
        yield "lr_policy", unknown("lr_policy", param.lr_policy, _POLICIES)
    for field in _NEEDS.get(param.lr_policy, ()):
        if getattr(param, field) <= 0:
            yield "lr_policy", f"lr_policy {param.lr_policy!r} needs a positive {field}"
    if param.lr_policy in ("step", "multistep", "exp") and param.gamma > 1:
        yield "gamma", "with a gamma above 1 the learning rate would grow without end"
    state = param.train_state
    if state.stage or state.HasField("level") or (state.HasField("phase") and state.phase):
        fields = text_format.MessageToString(state, as_one_line=True)
        cause = "train_state chooses the net's layers, and only the net's own file may do that"
        yield "train_state", f"{cause}. Move it there, as: state {{ {fields} }}"
    if getattr(param, "weights", None):  # Only later versions of Caffe have this field.
        yield "weights", "a solver's `weights` are not loaded; give them with the option `weights`"
    if param.type in ("RMSProp", "AdaGrad") and param.momentum:
        yield "momentum", f"Caffe's {param.type} takes no momentum"
    for field in ("momentum", "momentum2", "rms_decay"):
        if not 0 <= getattr(param, field) < 1:
            yield field, f"{field} must be at least 0 and below 1"
    if param.delta <= 0:
        yield "delta", "delta must be positive, or a zero gradient gives NaN"
    if param.clip_gradients == 0:
        yield "clip_gradients", "clip_gradients: 0 makes every update zero; leave it out"
    if param.iter_size != 1:
        yield (
            "iter_size",
            "iter_size is not supported; use the option update=accumulate to add gradients up",
        )
    if param.regularization_type not in ("L1", "L2"):
        field = "regularization_type"
        yield field, unknown(field, param.regularization_type, ("L1", "L2"))


def _is_like_shipped(param: Any) -> bool:
    """Return whether a solver is a shipped one but for its rate and its clip, and cannot abort."""
    return _without_overrides(param) in _shipped_solvers()


def _without_overrides(param: Any) -> dict[str, Any]:
    fields = {field.name: value for field, value in param.ListFields()}
    return {name: fields[name] for name in fields.keys() & _KEPT - {"base_lr", "clip_gradients"}}


@functools.lru_cache(maxsize=None)
def _shipped_solvers() -> list[dict[str, Any]]:
    texts = [path.read_text() for path in spec.shipped("solvers").values()]
    return [_without_overrides(text_format.Parse(x, proto().SolverParameter())) for x in texts]


@functools.lru_cache(maxsize=64)
def _try_in_child(serialized: bytes, origin: str) -> None:
    """Take two steps with a solver in a child process, where an abort becomes an error."""

    def step(_: object) -> None:
        param = proto().SolverParameter.FromString(serialized)
        param.net_param.CopyFrom(spec.read_net(spec.shipped("nets")["post"]).net)
        with as_file(text_format.MessageToString(param)) as path:
            solver = caffe().solver(path)
        solver.step()
        solver.step()

    isolated(step, origin)


def _steps_taken(stepvalues: Iterable[int], iteration: int) -> int:
    """Count the stepvalues passed. Caffe takes them in order, and at most one per iteration."""
    count, taken_at = 0, -1
    for value in stepvalues:
        taken_at = max(value, taken_at + 1)
        count += taken_at <= iteration
    return count


def rate(param: Any, iteration: int) -> float:
    """Return the learning rate that Caffe uses at this iteration. pycaffe cannot report it."""
    return float(f"{param.base_lr:.7g}") * float(_POLICIES[param.lr_policy](param, iteration))


def text(param: Any, net: str | None = None) -> str:
    """Return a SolverParameter as prototxt, with `net` as the path of its net if that is given."""
    named = copy.deepcopy(param)
    if net:
        named.net = net
    return text_format.MessageToString(named)
