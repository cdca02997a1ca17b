"""From a run's settings and its env's spaces to a model with its starting weights."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from caffepg import files, limits, outputs
from caffepg.agent.model import Model, wired
from caffepg.backend import adapt, probe, runtime, spec, validate
from caffepg.backend.graph import Graph
from caffepg.backend.params import Params, dead_layers, load_caffemodel, make_orthogonal
from caffepg.config.settings import AgentSettings
from caffepg.data.samples import Codecs
from caffepg.envs.actions import Actions, for_space
from caffepg.envs.normalizers import ObservationNormalizer
from caffepg.envs.observations import Observations, input_shape, is_image
from caffepg.errors import CaffePGError, log, unknown
from caffepg.outputs import Outputs
from caffepg.outputs.base import ACTION


def build(
    settings: AgentSettings, output_names: Sequence[Any], observation_space: Any, action_space: Any
) -> Model:
    actions = for_space(action_space, settings.squash)
    wanted = outputs.named(output_names, actions)
    shipped = spec.shipped("nets")

    # The graph: one file's layers, or a policy's and a critic's side by side.
    name = settings.net or default_net(observation_space, wanted)
    critic_name = settings.critic_net
    if critic_name and not wanted.critic:
        raise CaffePGError("critic_net is set, but with these settings no critic is learnt")
    if wanted.critic and name in shipped:
        critic_name = critic_name or wanted.critic.own_net
    graph = read(name, settings.blobs, list(wanted.policy.sizes if critic_name else wanted.sizes))
    graph, observations = bind(graph, observation_space, actions, settings.n_envs)
    if wanted.critic and critic_name:
        second = read(critic_name, settings.blobs, [wanted.critic.blob])
        graph.merge(bind(second, observation_space, actions, settings.n_envs)[0])
        graph, observations = bind(graph, observation_space, actions, settings.n_envs)
    wanted = wired(wanted, graph, observations)
    fit(graph, wanted.sizes, trusted=name in shipped and (critic_name or name) in shipped)

    # The starting weights: the fillers', then orthogonal ones, then the user's caffemodel.
    rng = np.random.default_rng([settings.seed, 0])
    filler_seed = int(rng.integers(2**31))
    model = Model(graph, Codecs(observations, actions), wanted, settings.fast, filler_seed)
    if settings.normalize_obs:
        model.normalizer = ObservationNormalizer(observations)
    orthogonal = name in shipped if settings.ortho_init is None else settings.ortho_init
    if orthogonal:
        gains = {blob: output.gain for output in wanted.present for blob in output.sizes}
        make_orthogonal(graph, model.params, gains, rng)
    wanted.policy.initialize(graph, model.params, settings)
    if settings.weights:
        load_weights(graph, model.params, Path(settings.weights))
    refuse(dead_layers(graph, model.params, list(wanted.sizes)))
    return model


def default_net(observation_space: Any, wanted: Outputs) -> str:
    if is_image(observation_space):  # the Nature DQN's kernels need 36 × 36
        return "nature_cnn" if min(input_shape(observation_space)[1:]) >= 36 else "small_cnn"
    return wanted.policy.default_net


def refuse(problems: Iterator[str]) -> None:
    first = next(problems, None)
    if first:
        raise CaffePGError(first)


def read(name: str, blobs: Mapping[str, str], needed: list[str]) -> Graph:
    """The layers that the `needed` blobs depend on, with our names for its blobs."""
    graph = renamed(name, blobs, needed)
    for output in needed:
        if output not in graph.blobs:
            advice = "; critic_net=value adds a critic" if output in ("value", "q") else ""
            raise CaffePGError(
                f"{graph.origin} has no blob {output!r}. If one of its blobs "
                f"({', '.join(graph.blobs[-12:])}) is that, say so: blobs {output}=NAME{advice}"
            )
    ours = name in spec.shipped("nets")
    graph = graph.pruned(needed) if ours else adapt.needed_part(graph, needed)
    refuse(validate.problems(graph))
    return graph


def renamed(name: str, blobs: Mapping[str, str], needed: Sequence[str]) -> Graph:
    """Only the names of `needed` must be in this net; the others may be for a second one."""
    path = spec.locate("nets", name)
    graph = spec.read_net(path)
    if any(layer.type == "Python" for layer in graph.layers):
        runtime.find_modules_in(path.resolve().parent)
    if name not in spec.shipped("nets"):
        for ours, theirs in blobs.items():
            if theirs not in graph.blobs and ours in needed:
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


def fit(graph: Graph, sizes: Mapping[str, int], trusted: bool = False) -> None:
    """Resize the outputs, and see in a child process that the net works."""
    for output, size in sizes.items():
        graph.resize(output, size)
    adapt.check_channels(graph)
    found = probe.shapes(graph).blobs
    for output, size in sizes.items():
        if found[output][:1] != [graph.batch] or math.prod(found[output][1:]) != size:
            raise CaffePGError(
                f"{graph.where(graph.producer(output).name)}: {output!r} has the shape "
                f"{found[output]}, and this env needs {[graph.batch, size]}"
            )
    if not trusted:
        probe.check_behaviour(graph, sizes)


def load_weights(graph: Graph, params: Params, path: Path) -> None:
    data = files.read_bytes(path, limits.MODEL_BYTES)
    matched, fresh = load_caffemodel(graph, params, data, str(path))
    report = f"{path}: loaded {', '.join(matched)}"
    if fresh:
        log.warning("%s; it has no weights for %s", report, ", ".join(fresh))
    else:
        log.info("%s, which is every layer", report)
