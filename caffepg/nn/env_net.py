"""Builds an agent's net from a run's settings and its env's spaces."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Sequence

import numpy as np
from gymnasium import spaces

from caffepg.backend import probe
from caffepg.backend.prototxt import adapt, embeddings, recurrent
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.distributions.deterministic import Deterministic
from caffepg.distributions.greedy import Greedy
from caffepg.errors import CaffePGError, log
from caffepg.nn import architecture, net_file
from caffepg.nn.architecture import CNNS
from caffepg.nn.net_file import is_shipped
from caffepg.nn.outputs import ACTION, Outputs
from caffepg.spaces.composite import Actions
from caffepg.spaces.images import channels_last, could_be_image, is_byte_image, is_image
from caffepg.spaces.observations import Observations, input_shape


def build_graph(
    settings: AgentSettings, outputs: Outputs, space: Any
) -> tuple[Graph, Outputs, Observations]:
    """Return the checked net for observations from `space`, its outputs and its input encoder.

    The net has the layers of one file, or the layers of a policy's file and of a critic's file side
    by side.
    """
    space = architecture.as_extracted(space, settings)
    name, critic_name, cnn, needs_trunks = _choose_files(settings, outputs, space)
    distribution, critic = outputs.distribution, outputs.critic

    def bound(graph: Graph) -> tuple[Graph, Observations]:
        has_cnn = bool(cnn) or needs_trunks
        return bind_inputs(graph, space, distribution.actions, settings.n_envs, has_cnn)

    needed = list(distribution.sizes if critic_name else outputs.sizes)
    graph = _read(name, settings, needed, outputs)
    if settings.start_from and critic and not critic_name and critic not in graph.blobs:
        # The earlier run's algorithm had no critic.
        return build_graph(dataclasses.replace(settings, critic_net="value"), outputs, space)
    outputs = outputs._replace(distribution=distribution.adapt(graph, settings))
    second = _read(critic_name, settings, [critic], outputs) if critic and critic_name else None
    in_second = [x for x in outputs.extras if second and x in second.blobs and x not in graph.blobs]
    needed += [x for x in outputs.extras if x not in in_second]

    graph = _needed_part(graph, needed, outputs, name)
    if name in CNNS:
        architecture.scale_to_one(graph, space)
    if second and critic:
        graph = bound(graph)[0]
        graph.merge(bound(_needed_part(second, [critic, *in_second], outputs, critic_name))[0])
    if needs_trunks:
        graph = architecture.with_trunks(graph, space, cnn, settings)
    graph, observations = bound(graph)
    graph = recurrent.with_state(graph)
    outputs = outputs.wired(graph, observations)
    check_indices(graph, observations)
    _resize_outputs(graph, outputs)
    if not (is_shipped(settings.net) and is_shipped(settings.critic_net)):
        check_behaviour(graph, outputs.blobs)
    return graph, outputs, observations


def _choose_files(
    settings: AgentSettings, outputs: Outputs, space: Any
) -> tuple[str, str | None, str | None, bool]:
    """Choose the files from which the net is built.

    Returns:
        The policy's net, the critic's net if it is separate, the shipped CNN if there is one, and
            whether CNN trunks have to be put in front of the net.
    """
    name, critic_name, distribution = settings.net, settings.critic_net, outputs.distribution
    has_own_critic = outputs.critic and not isinstance(distribution, Greedy)
    is_separate = settings.separate_critic or isinstance(distribution, Deterministic)
    # An earlier run's algorithm may have had a critic.
    if is_separate or (settings.start_from and not has_own_critic):
        critic_name = None
    if critic_name and not has_own_critic:
        raise CaffePGError("critic_net is set, but with these settings no critic is learnt")
    is_discrete = isinstance(distribution.actions.space, spaces.Discrete)
    if outputs.critic == "q" and is_shipped(name) and not is_discrete:
        critic_name = critic_name or "action_value"
    all_shipped = is_shipped(name) and is_shipped(critic_name)
    mlp = name or distribution.default_net
    needs_trunks = all_shipped and architecture.needs_trunks(space, mlp, settings)
    cnn = name if name in CNNS else None
    if name is None and is_image(space) and not needs_trunks:
        name = cnn = architecture.cnn_for(space)
    elif name is None or (needs_trunks and cnn):
        name = distribution.default_net
    has_mlp_critic = is_separate and is_shipped(settings.critic_net)
    has_mlp = _is_mlp(name) or _is_mlp(critic_name) or has_mlp_critic
    if architecture.is_asked_for(settings) and not has_mlp:
        raise CaffePGError(
            f"net_arch and activation are for the shipped MLPs, and the net is {name}"
        )
    if architecture.sizes_lstms(settings) and "lstm" not in (name, critic_name):
        raise CaffePGError(
            "lstm_hidden_size and n_lstm_layers are for the shipped net lstm, and the net is "
            f"{name}. Set net to lstm, or leave them out"
        )
    return name, critic_name, cnn, needs_trunks


def _is_mlp(name: str | None) -> bool:
    return name is not None and is_shipped(name) and name not in CNNS


def _read(name: str, settings: AgentSettings, needed: list[str], outputs: Outputs) -> Graph:
    """Read a net with our names for its blobs, and give a shipped net the sizes of `settings`."""
    aliases = {} if needed == [outputs.critic] else net_file.aliases(outputs.distribution)
    graph = net_file.read(name, settings.blobs, needed, aliases, outputs.extras)
    if name == "lstm" and architecture.sizes_lstms(settings):
        graph = architecture.with_lstms(graph, settings)
    is_reshaped = _is_mlp(name) and architecture.is_asked_for(settings)
    return architecture.reshaped(graph, settings) if is_reshaped else graph


def _needed_part(graph: Graph, needed: list[str], outputs: Outputs, name: str | None) -> Graph:
    # If the net has none of the outputs, all of it is searched for recurrent layers. Recurrence is
    # reported first, because renaming the blobs would not help then.
    present = outputs.sizes.keys() & set(graph.blobs)
    is_recurrent = recurrent.has_recurrence(graph.pruned([*present, *needed]) if present else graph)
    if is_recurrent and (outputs.critic == "q" or isinstance(outputs.distribution, Greedy)):
        raise CaffePGError(
            f"{graph.origin} is recurrent, and an algorithm that learns `q` or Atoms cannot use a "
            "recurrent net. Use reinforce, a2c, ppo, trpo, rloo or grpo, or frame_stack in place "
            "of the recurrence"
        )
    return net_file.needed_part(graph, needed, is_shipped(name), outputs.extras)


def _resize_outputs(graph: Graph, outputs: Outputs) -> None:
    """Give each output the size that the env needs, and refuse a net in which that fails."""
    for output, size in outputs.sizes.items():
        graph.resize(output, size)
    adapt.check_channels(graph)
    found = probe.shapes(graph).blobs
    for output, size in outputs.sizes.items():
        if found[output][:1] != [graph.batch] or math.prod(found[output][1:]) != size:
            raise CaffePGError(
                f"{graph.where(graph.producer(output).name)}: {output!r} has the shape "
                f"{found[output]}, and this env needs {[graph.batch, size]}"
            )


def check_behaviour(graph: Graph, outputs: Sequence[str]) -> None:
    """Refuse a net that aborts in a pass, is random, mixes its rows or has wrong gradients."""
    fixed_size, random, mixes_rows = probe.behaviour(graph, outputs)
    if fixed_size:
        raise CaffePGError(fixed_size)
    if random:
        raise CaffePGError(f"{random}, so an update would not see the policy that acted")
    if mixes_rows:
        raise CaffePGError(f"{mixes_rows}, and each row is a different trajectory")


def bind_inputs(
    graph: Graph, space: Any, actions: Actions, batch: int, has_cnn: bool = False
) -> tuple[Graph, Observations]:
    """Return a net whose inputs have the shapes of these spaces, and the matching encoder."""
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
        unused = [key for key in keys if key not in names]
        log.info("%s has no input for the keys %s", graph.origin, unused)
    shapes, float_images, indexed = {}, [], embeddings.inputs(graph)
    for name in names:
        part, declared = space[name] if per_key else space, graph.inputs[name][1:]
        if name not in indexed and _takes_float_image(part, declared, has_cnn):
            float_images.append(name)
        shapes[name] = input_shape(part, declared, name in float_images, name in indexed)
    observations = Observations(space, shapes, per_key, float_images, indexed & set(names))
    return graph.bind(batch, {ACTION: (actions.width,), **shapes}), observations


def _takes_float_image(space: Any, declared: tuple[int, ...], has_cnn: bool) -> bool:
    """Return whether a Box of floats is encoded as an image, with its channels first.

    A shipped CNN takes any such Box as an image. A user's net gets the Box as it is, unless the Box
    has its channels last and the net has them first.
    """
    if len(declared) != 3 or not could_be_image(space) or is_byte_image(space):
        return False
    return has_cnn or (is_image(space) and channels_last(space) and declared[-1] != space.shape[-1])


def check_indices(graph: Graph, observations: Observations) -> None:
    """Refuse an Embed layer that has no row for the highest index that can reach it."""
    for layer, name, columns in net_file.index_columns(graph):
        where, rows = graph.where(layer.name), layer.embed_param.input_dim
        if name not in observations.indices:
            raise CaffePGError(f"{where}: its indices must come from an observation")
        highest = int(np.max(observations.indices[name].highest[columns], initial=0))
        if highest >= rows:
            raise CaffePGError(
                f"{where}: the observation's indices go up to {highest:,}, so its input_dim must "
                f"be at least {highest + 1:,}, and it is {rows:,}"
            )
