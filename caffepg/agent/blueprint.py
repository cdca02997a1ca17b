"""From a run's settings and its env's spaces to a model with its starting weights."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from caffepg import files, limits, outputs
from caffepg.agent import architecture, inputs, net_file, pixels
from caffepg.agent.model import Model, wired
from caffepg.agent.net_file import is_shipped
from caffepg.agent.origin import WarmStart
from caffepg.backend import probe
from caffepg.backend.params import (
    Params,
    dead_layers,
    fill_as_pytorch,
    load_caffemodel,
    make_orthogonal,
)
from caffepg.backend.prototxt import adapt, recurrent
from caffepg.backend.prototxt.graph import Graph
from caffepg.config import sources
from caffepg.config.settings import AgentSettings
from caffepg.data.samples import Codecs
from caffepg.envs.normalizers import ObservationNormalizer
from caffepg.errors import CaffePGError, log
from caffepg.outputs import Outputs, distributions
from caffepg.spaces.composite import Actions
from caffepg.spaces.images import is_image
from caffepg.spaces.observations import Observations


def build(
    settings: AgentSettings,
    output_names: Sequence[Any],
    observation_space: Any,
    action_space: Any,
    origin: WarmStart | None = None,
) -> Model:
    chosen = distributions.chosen(action_space, settings)
    actions = distributions.actions_for(action_space, settings.squash, chosen)
    wanted = outputs.named(output_names, actions, chosen)
    graph, wanted, observations = _graph(settings, wanted, observation_space, actions)
    graph = recurrent.with_state(graph)
    wanted = wired(wanted, graph, observations)
    inputs.check_indices(graph, observations)
    fit(graph, wanted.sizes, trusted=is_shipped(settings.net) and is_shipped(settings.critic_net))

    # The starting weights: the fillers', then an option's, then a run's or a caffemodel's.
    rng = np.random.default_rng([settings.seed, 0])
    filler_seed = int(rng.integers(2**31))
    model = Model(graph, Codecs(observations, actions), wanted, settings.fast, filler_seed)
    if settings.normalize_obs:
        model.normalizer = ObservationNormalizer(observations)
    orthogonal = is_shipped(settings.net) if settings.ortho_init is None else settings.ortho_init
    if settings.pytorch_init and settings.ortho_init:
        raise CaffePGError("pytorch_init and ortho_init both set the starting weights; choose one")
    if settings.pytorch_init:
        fill_as_pytorch(graph, model.params, rng)
    elif orthogonal:
        gains = {blob: output.gain for output in wanted.present for blob in output.sizes}
        make_orthogonal(graph, model.params, gains, rng)
    if origin:
        origin.hand_over(model)
    wanted.policy.initialize(graph, model.params, settings)
    if settings.weights:
        load_weights(graph, model.params, Path(settings.weights))
    model.follow_schedules(settings, remaining=1.0)
    net_file.refuse(dead_layers(graph, model.params, list(wanted.sizes)))
    return model


class _Nets(NamedTuple):
    """The files that a run's net is made of."""

    policy: str
    critic: str | None  # if it is not in the policy's
    cnn: str | None  # the shipped one that was asked for, or that is the net
    needs_trunks: bool  # whether CNNs go in front of it


def _nets_for(settings: AgentSettings, wanted: Outputs, space: Any) -> _Nets:
    name, critic_name = settings.net, settings.critic_net
    if settings.start_from and not wanted.critic:  # that run's algorithm may have had one
        critic_name = None
    if critic_name and not wanted.critic:
        raise CaffePGError("critic_net is set, but with these settings no critic is learnt")
    if wanted.critic and is_shipped(name):
        critic_name = critic_name or wanted.critic.own_net
    needs_trunks = is_shipped(name) and is_shipped(critic_name) and pixels.needs_trunks(space, name)
    cnn = name if name in pixels.CNNS else None
    if name is None and is_image(space):
        name = cnn = pixels.cnn_for(space)
    elif name is None or (needs_trunks and cnn):
        name = wanted.policy.default_net
    if architecture.is_asked_for(settings) and not (_is_mlp(name) or _is_mlp(critic_name)):
        raise CaffePGError(
            f"net_arch and activation are for the shipped MLPs, and the net is {name}"
        )
    return _Nets(name, critic_name, cnn, needs_trunks)


def _is_mlp(name: str | None) -> bool:
    return name is not None and is_shipped(name) and name not in pixels.CNNS


def _graph(
    settings: AgentSettings, wanted: Outputs, space: Any, actions: Actions
) -> tuple[Graph, Outputs, Observations]:
    """One file's layers, or a policy's and a critic's side by side; and the outputs as they are
    there."""
    nets = _nets_for(settings, wanted, space)

    def bound(graph: Graph) -> tuple[Graph, Observations]:
        has_cnn = bool(nets.cnn) or nets.needs_trunks
        return inputs.bind(graph, space, actions, settings.n_envs, has_cnn)

    needed = list(wanted.policy.sizes if nets.critic else wanted.sizes)
    graph = _read(nets.policy, settings, needed, wanted.policy.aliases)
    lacks_critic = wanted.critic and not nets.critic and wanted.critic.blob not in graph.blobs
    if settings.start_from and lacks_critic:  # that run's algorithm had none
        return _graph(dataclasses.replace(settings, critic_net="value"), wanted, space, actions)
    wanted = wanted._replace(policy=wanted.policy.fitted(graph, settings))
    _check_memory(graph, wanted)
    graph = net_file.needed_part(graph, needed, is_shipped(nets.policy))
    if nets.policy in pixels.CNNS:
        pixels.scale_to_one(graph, space)
    if wanted.critic and nets.critic:
        second = _read(nets.critic, settings, [wanted.critic.blob], {})
        _check_memory(second, wanted)
        second = net_file.needed_part(second, [wanted.critic.blob], is_shipped(nets.critic))
        graph = bound(graph)[0]
        graph.merge(bound(second)[0])
    if nets.needs_trunks:
        graph = pixels.with_trunks(graph, space, nets.cnn)
    graph, observations = bound(graph)
    return graph, wanted, observations


def _read(
    name: str, settings: AgentSettings, needed: list[str], aliases: Mapping[str, str]
) -> Graph:
    graph = net_file.read(name, settings.blobs, needed, aliases)
    is_reshaped = _is_mlp(name) and architecture.is_asked_for(settings)
    return architecture.reshaped(graph, settings) if is_reshaped else graph


def _check_memory(graph: Graph, wanted: Outputs) -> None:
    """A net that lacks an output is looked at whole, since that would be the lesser fault."""
    has_outputs = wanted.sizes.keys() & set(graph.blobs)
    layers = graph.pruned(has_outputs).layers if has_outputs else graph.layers
    is_recurrent = any(layer.type in recurrent.STATES for layer in layers)
    if is_recurrent and not all(output.can_be_recurrent for output in wanted.present):
        raise CaffePGError(
            f"{graph.origin} is recurrent, and an algorithm that learns `q` or Atoms cannot be. "
            "Use reinforce, a2c, ppo, rloo or grpo, or frame_stack in place of the memory"
        )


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


def _is_from_normalized_run(caffemodel: Path) -> bool:
    """A run and each of its checkpoints keep their settings beside their weights."""
    try:
        return bool(sources.read(caffemodel.with_name("config.yaml")).options.get("normalize_obs"))
    except CaffePGError:
        return False


def load_weights(graph: Graph, params: Params, path: Path) -> None:
    data = files.read_bytes(path, limits.MODEL_BYTES)
    matched, fresh = load_caffemodel(graph, params, data, str(path))
    if _is_from_normalized_run(path):
        log.warning(
            "%s was trained on normalised observations, and a caffemodel does not hold the "
            "normaliser, so it will act differently here. `--from RUN` starts from both",
            path,
        )
    report = f"{path}: loaded {', '.join(matched)}"
    if fresh:
        log.warning("%s; it has no weights for %s", report, ", ".join(fresh))
    else:
        log.info("%s, which is every layer", report)
