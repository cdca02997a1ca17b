"""From a run's settings and its env's spaces to a model with its starting weights."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Iterable, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from caffepg import files, limits
from caffepg.agent.model import ACTION, Model, distribution_for, has_action_input
from caffepg.backend import probe, runtime, spec, validate, weights
from caffepg.backend.graph import Graph
from caffepg.envs.actions import Actions, for_space
from caffepg.envs.normalizers import ObservationNormalizer
from caffepg.envs.observations import Observations, input_shape, is_image
from caffepg.errors import CaffePGError, log, unknown
from caffepg.settings import Settings

OUTPUTS = ("logits", "mean", "log_std", "value", "q", "atom_logits")
_GAINS = {"logits": 0.01, "mean": 0.01, "log_std": 0.01, "atom_logits": 0.01, "value": 1, "q": 1}


def build(settings: Settings, observation_space: Any, action_space: Any) -> Model:
    actions = for_space(action_space, settings.policy().squash)
    critic, support = settings.critic(), settings.support()
    outputs = dict(distribution_for(actions, support).outputs)

    name = settings.net or default_net(observation_space, critic)
    critic_name = settings.critic_net
    listable = isinstance(action_space, spaces.Discrete)
    if critic == "q" and not listable and name in spec.shipped("nets"):
        critic_name = critic_name or "action_value"
    if critic_name and critic not in ("value", "q"):
        raise CaffePGError("critic_net is set, but with these settings no critic is learnt")
    wanted = [*outputs, critic] if critic and not critic_name else list(outputs)
    graph = read(name, settings.blobs, wanted)
    graph, observations = bind(graph, observation_space, actions, settings.n_envs)
    if critic and critic_name:
        second = read(critic_name, settings.blobs, [critic])
        graph.merge(bind(second, observation_space, actions, settings.n_envs)[0])
        graph, observations = bind(graph, observation_space, actions, settings.n_envs)

    takes_action = has_action_input(graph, observations)
    if takes_action and (critic != "q" or ACTION in graph.pruned(outputs).inputs):
        raise CaffePGError(f"{graph.origin}: only `q` may depend on the input {ACTION!r}")
    if critic == "q" and not (listable or takes_action):
        raise CaffePGError(
            f"{graph.origin}: for {action_space}, `q` needs an input {ACTION!r}; "
            "critic_net=action_value is such a critic"
        )
    if critic in ("value", "q"):
        outputs[critic] = critic_size(critic, actions, takes_action)
    ours = {name, critic_name or name} <= set(spec.shipped("nets"))
    fit(graph, outputs, trusted=ours)

    rng = np.random.default_rng([settings.seed, 0])
    filler_seed = int(rng.integers(2**31))
    model = Model(graph, observations, actions, critic, support, settings.fast, filler_seed)
    if settings.normalize_obs:
        model.normalizer = ObservationNormalizer(observations)
    orthogonal = (
        name in spec.shipped("nets") if settings.ortho_init is None else settings.ortho_init
    )
    if orthogonal:
        weights.make_orthogonal(graph, model.params, {o: _GAINS[o] for o in outputs}, rng)
    _set_log_std(model, settings.policy().log_std_init)
    if settings.weights:
        load_weights(graph, model.params, Path(settings.weights))
    refuse(weights.dead_layers(graph, model.params, list(outputs)))
    return model


def default_net(observation_space: Any, critic: str | None) -> str:
    if is_image(observation_space):  # the Nature DQN's kernels need 36 × 36
        return "nature_cnn" if min(input_shape(observation_space)[1:]) >= 36 else "small_cnn"
    return "c51" if critic == "atom_logits" else "separate"


def critic_size(critic: str, actions: Actions, takes_action: bool) -> int:
    return actions.width if critic == "q" and not takes_action else 1


def refuse(problems: Iterable[str]) -> None:
    for problem in problems:
        raise CaffePGError(problem)


def read(name: str, blobs: Mapping[str, str], outputs: list[str]) -> Graph:
    """The layers of a net that `outputs` need, with our names for its blobs."""
    graph = renamed(name, blobs, outputs)
    for output in outputs:
        if output not in graph.blobs:
            advice = "; critic_net=value adds a critic" if output in ("value", "q") else ""
            raise CaffePGError(
                f"{graph.origin} has no blob {output!r}. If one of its blobs "
                f"({', '.join(graph.blobs[-12:])}) is that, say so: blobs {output}=NAME{advice}"
            )
    graph = graph.pruned(outputs)
    refuse(validate.problems(graph))
    return graph


def renamed(name: str, blobs: Mapping[str, str], outputs: Sequence[str]) -> Graph:
    """Only the names of `outputs` must be in this net; the others may be for a second one."""
    path = spec.locate("nets", name)
    graph = spec.read_net(path)
    if any(layer.type == "Python" for layer in graph.layers):
        runtime.find_modules_in(path.resolve().parent)
    if name not in spec.shipped("nets"):
        for ours, theirs in blobs.items():
            if theirs not in graph.blobs and ours in outputs:
                raise CaffePGError(f"{graph.origin}: {unknown('blob', theirs, graph.blobs)}")
        if len(set(map(str, blobs.values()))) < len(blobs):
            raise CaffePGError(f"blobs gives one blob two names: {dict(blobs)}")
        graph.rename({theirs: ours for ours, theirs in blobs.items() if theirs in graph.blobs})
    for layer in graph.layers:  # older nets feed observations through a placeholder
        if layer.type == "DummyData" and layer.top == ["obs"]:
            dummy = layer.dummy_data_param
            dims = [*dummy.num, *dummy.channels, *dummy.height, *dummy.width]
            layer.input_param.shape.add(dim=dummy.shape[0].dim if dummy.shape else dims)
            layer.ClearField("dummy_data_param")
            layer.type = "Input"
    return graph


def bind(graph: Graph, space: Any, actions: Actions, batch: int) -> tuple[Graph, Observations]:
    """Give the inputs the shapes of these spaces."""
    keys = list(space) if isinstance(space, spaces.Dict) else []
    names = [name for name in graph.inputs if name != ACTION or ACTION in keys]
    per_key = bool(names) and names != ["obs"] and set(names) <= set(keys)
    if not per_key:
        if len(names) != 1:
            raise CaffePGError(
                f"{graph.origin}: its outputs depend on the inputs {names}. They need one input"
                + (f", or inputs named after keys of the observation: {keys}" if keys else "")
            )
        graph.rename({names[0]: "obs"})
        names = ["obs"]
    elif len(names) < len(keys):
        log.info(
            "%s has no input for the keys %s", graph.origin, [k for k in keys if k not in names]
        )
    shapes = {n: input_shape(space[n] if per_key else space, graph.inputs[n][1:]) for n in names}
    observations = Observations(space, shapes, per_key)
    return graph.bind(batch, {ACTION: (actions.width,), **shapes}), observations


def fit(graph: Graph, outputs: Mapping[str, int], trusted: bool = False) -> None:
    """Resize the outputs, and see in a child process that the net works."""
    for output, size in outputs.items():
        graph.resize(output, size)
    found = probe.shapes(graph).blobs
    for output, size in outputs.items():
        if found[output][:1] != [graph.batch] or math.prod(found[output][1:]) != size:
            raise CaffePGError(
                f"{graph.where(graph.producer(output).name)}: {output!r} has the shape "
                f"{found[output]}, and this env needs {[graph.batch, size]}"
            )
    if not trusted:
        probe.check_behaviour(graph, outputs)


def load_weights(graph: Graph, params: weights.Params, path: Path) -> None:
    data = files.read_bytes(path, limits.MODEL_BYTES)
    matched, fresh = weights.load_caffemodel(graph, params, data, str(path))
    report = f"{path}: loaded {', '.join(matched)}"
    if fresh:
        log.warning("%s; it has no weights for %s", report, ", ".join(fresh))
    else:
        log.info("%s, which is every layer", report)


def _set_log_std(model: Model, value: float | None) -> None:
    if value is not None and "log_std" in model.distribution.outputs:
        layer = [layer for layer in model.graph.layers if "log_std" in layer.top][-1]
        if layer.type != "Bias" or f"{layer.name}.0" not in model.params:
            raise CaffePGError(f"{model.graph.where(layer.name)}: log_std_init needs a Bias layer")
        model.params[f"{layer.name}.0"][...] = value
