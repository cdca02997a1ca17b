"""From a run's settings and its env's spaces to a model with its starting weights."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np
from gymnasium import spaces

from caffepg import files, limits, outputs
from caffepg.agent import pixels
from caffepg.agent.model import Model, wired
from caffepg.backend import adapt, probe, python_layers, runtime, spec, validate
from caffepg.backend.graph import Graph
from caffepg.backend.params import Params, dead_layers, load_caffemodel, make_orthogonal
from caffepg.config import sources
from caffepg.config.settings import AgentSettings
from caffepg.data.samples import Codecs
from caffepg.envs.actions import Actions, for_space
from caffepg.envs.images import channels_last, could_be_image, is_byte_image, is_image
from caffepg.envs.normalizers import ObservationNormalizer
from caffepg.envs.observations import Observations, input_shape
from caffepg.errors import CaffePGError, log, unknown
from caffepg.outputs import Outputs
from caffepg.outputs.base import ACTION


def build(
    settings: AgentSettings, output_names: Sequence[Any], observation_space: Any, action_space: Any
) -> Model:
    actions = for_space(action_space, settings.squash)
    wanted = outputs.named(output_names, actions)
    graph, observations = _graph(settings, wanted, observation_space, actions)
    wanted = wired(wanted, graph, observations)
    fit(graph, wanted.sizes, trusted=_is_shipped(settings.net) and _is_shipped(settings.critic_net))

    # The starting weights: the fillers', then orthogonal ones, then the user's caffemodel.
    rng = np.random.default_rng([settings.seed, 0])
    filler_seed = int(rng.integers(2**31))
    model = Model(graph, Codecs(observations, actions), wanted, settings.fast, filler_seed)
    if settings.normalize_obs:
        model.normalizer = ObservationNormalizer(observations)
    orthogonal = _is_shipped(settings.net) if settings.ortho_init is None else settings.ortho_init
    if orthogonal:
        gains = {blob: output.gain for output in wanted.present for blob in output.sizes}
        make_orthogonal(graph, model.params, gains, rng)
    wanted.policy.initialize(graph, model.params, settings)
    if settings.weights:
        load_weights(graph, model.params, Path(settings.weights))
    refuse(dead_layers(graph, model.params, list(wanted.sizes)))
    return model


def _is_shipped(name: str | None) -> bool:
    return name is None or name in spec.shipped("nets")


def _graph(
    settings: AgentSettings, wanted: Outputs, space: Any, actions: Actions
) -> tuple[Graph, Observations]:
    """One file's layers, or a policy's and a critic's side by side."""
    name, critic_name = settings.net, settings.critic_net
    if critic_name and not wanted.critic:
        raise CaffePGError("critic_net is set, but with these settings no critic is learnt")
    if wanted.critic and _is_shipped(name):
        critic_name = critic_name or wanted.critic.own_net
    all_shipped = _is_shipped(name) and _is_shipped(critic_name)
    needs_trunks = all_shipped and pixels.has_inner_image(space)
    cnn = name if name in pixels.CNNS else None
    if name is None and is_image(space):
        name = cnn = pixels.cnn_for(space)
    elif name is None or (needs_trunks and cnn):
        name = wanted.policy.default_net

    def bound(graph: Graph) -> tuple[Graph, Observations]:
        return bind(graph, space, actions, settings.n_envs, has_cnn=bool(cnn) or needs_trunks)

    graph = read(name, settings.blobs, list(wanted.policy.sizes if critic_name else wanted.sizes))
    if name in pixels.CNNS:
        pixels.scale_to_one(graph, space)
    if wanted.critic and critic_name:
        second = read(critic_name, settings.blobs, [wanted.critic.blob])
        graph = bound(graph)[0]
        graph.merge(bound(second)[0])
    if needs_trunks:
        graph = pixels.with_trunks(graph, space, cnn)
    return bound(graph)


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
        python_layers.take_modules_from(path.resolve().parent, graph)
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


def bind(
    graph: Graph, space: Any, actions: Actions, batch: int, has_cnn: bool = False
) -> tuple[Graph, Observations]:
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
    shapes, float_images = {}, []
    for name in names:
        part, declared = space[name] if per_key else space, graph.inputs[name][1:]
        if _takes_float_image(part, declared, has_cnn):
            float_images.append(name)
        shapes[name] = input_shape(part, declared, as_image=name in float_images)
    observations = Observations(space, shapes, per_key, float_images)
    return graph.bind(batch, {ACTION: (actions.width,), **shapes}), observations


def _takes_float_image(space: Any, declared: tuple[int, ...], has_cnn: bool) -> bool:
    """A shipped CNN takes any such Box as an image. A user's net gets one as it is, unless it has
    the channels last and the net has them first."""
    if len(declared) != 3 or not could_be_image(space) or is_byte_image(space):
        return False
    return has_cnn or (is_image(space) and channels_last(space) and declared[-1] != space.shape[-1])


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
            "normaliser, so it will act differently here. `resume` goes on with both",
            path,
        )
    report = f"{path}: loaded {', '.join(matched)}"
    if fresh:
        log.warning("%s; it has no weights for %s", report, ", ".join(fresh))
    else:
        log.info("%s, which is every layer", report)
