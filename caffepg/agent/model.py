"""One set of weights, and the forward-only nets of several batch sizes that share it."""

from __future__ import annotations

import json
from typing import Any, Callable, Mapping, Sequence

import numpy as np
from gymnasium import spaces as gym_spaces

from caffepg.agent.distributions import Atoms, Categorical, Distribution, Gaussian
from caffepg.backend import heads, spec, weights
from caffepg.backend.graph import Graph
from caffepg.backend.net import Net
from caffepg.data.rollout import Samples
from caffepg.envs import spaces
from caffepg.envs.actions import Actions, Choices, for_space
from caffepg.envs.normalizers import ObservationNormalizer
from caffepg.envs.observations import Inputs, Observations
from caffepg.errors import CaffePGError

ACTION = "action"  # the input of a critic that gives Q(s, a) for one action
Actor = Callable[[Inputs, Any, Any], np.ndarray]  # obs, legal and noise, to raw actions


def distribution_for(actions: Actions, support: Sequence[float] | None) -> Distribution:
    if support is not None:
        if not (isinstance(actions, Choices) and isinstance(actions.space, gym_spaces.Discrete)):
            raise CaffePGError(f"c51 needs Discrete actions, not {actions.space}; ppo takes those")
        return Atoms(actions, np.array(support))
    return Categorical(actions) if isinstance(actions, Choices) else Gaussian(actions.width)


def has_action_input(graph: Graph, observations: Observations) -> bool:
    """Whether ACTION is an input, and not just a key of the observation."""
    return ACTION in graph.inputs and ACTION not in observations.shapes


class Model:
    def __init__(
        self,
        graph: Graph,
        observations: Observations,
        actions: Actions,
        critic: str | None,
        support: Sequence[float] | None = None,
        fast: bool = True,
        seed: int = 0,
    ) -> None:
        """`graph` is resolved: it has our blob names, and the shapes of these spaces."""
        self.graph, self.observations, self.actions = graph, observations, actions
        self.critic, self.support, self.fast = critic, support, fast
        self.distribution = distribution_for(actions, support)
        self.normalizer: ObservationNormalizer | None = None
        self.owner = Net.load(graph.bind(1), fast, seed=seed)
        self.params = self.owner.params
        self.takes_action = has_action_input(graph, observations)
        # A batch of any length goes through the smallest of these that holds what is left of it.
        self._batches = (1, 16) if observations.row_bytes > 2**14 else (1, 16, 64, 256)
        self._nets: dict[tuple[Any, ...], tuple[Net, list[np.ndarray]]] = {}

    def normalized(self, inputs: Inputs) -> Inputs:
        return self.normalizer(inputs) if self.normalizer else inputs

    def net(
        self, outputs: tuple[str, ...], batch: int, masked: bool = False
    ) -> tuple[Net, list[np.ndarray]]:
        """The layers that `outputs` need, at this batch size, and a view of each output."""
        key = (outputs, batch, masked)
        if key not in self._nets:
            graph, distribution = self.graph.bind(batch), self.distribution
            if heads.LOG_PROBS in outputs:
                distribution.attach(graph, masked)
            if isinstance(distribution, Atoms):
                heads.expected_return(graph, self.actions.width, distribution.picks)
            net = Net.load(graph.pruned(outputs), self.fast, self.owner)
            if heads.SUPPORT in net.params:
                net.params[heads.SUPPORT][:] = self.support
            self._nets[key] = net, [net.view(name) for name in outputs]
        return self._nets[key]

    def actor(self, slots: int) -> Actor:
        """Acts for all slots in one forward pass."""
        net, outputs = self.net(self.distribution.acts_on, slots)
        targets, forward, choose = list(net.inputs.items()), net.forward, self.distribution.choose

        def act(obs: Inputs, legal: Any, noise: Any) -> np.ndarray:
            for name, target in targets:
                target[...] = obs[name]
            forward()
            return choose(outputs, legal, noise)

        return act

    def read(self, outputs: tuple[str, ...], inputs: Inputs, rows: int) -> list[np.ndarray]:
        """`outputs` for the first `rows` rows of `inputs`, however many that is."""
        parts, start = [], 0
        while start < rows:
            batch = next((n for n in self._batches if n >= rows - start), self._batches[-1])
            net, views = self.net(outputs, batch, heads.PENALTY in inputs)
            size = min(batch, rows - start)
            net.feed(inputs, slice(start, start + size))
            net.forward()
            parts.append([view[:size].copy() for view in views])
            start += size
        return parts[0] if len(parts) == 1 else [np.concatenate(part) for part in zip(*parts)]

    def choose(self, obs: Inputs, legal: np.ndarray | None, noise: Any = None) -> np.ndarray:
        outputs = self.read(self.distribution.acts_on, obs, _rows(obs))
        return self.distribution.choose(outputs, legal, noise)

    def log_probs(self, samples: Samples) -> np.ndarray:
        inputs = {**samples.obs, **self.distribution.head_inputs(samples.actions, samples.legal)}
        (table,) = self.read((heads.LOG_PROBS,), inputs, len(samples))
        columns = self.distribution.columns(samples.actions)
        return self.distribution.combine(table[np.arange(len(table))[:, None], columns])

    def values(self, obs: Inputs) -> np.ndarray:
        return self.read(("value",), obs, _rows(obs))[0][:, 0]

    def action_values(self, obs: Inputs, actions: np.ndarray) -> np.ndarray:
        if self.takes_action:
            inputs = {**obs, ACTION: self.actions.features(actions)}
            return self.read(("q",), inputs, len(actions))[0][:, 0]
        return np.take_along_axis(self.read(("q",), obs, len(actions))[0], actions, 1)[:, 0]

    def greedy_atoms(self, obs: Inputs, legal: np.ndarray | None) -> np.ndarray:
        """C51: the return distribution of each row's best action."""
        scores, probs = self.read((heads.SCORES, heads.ATOM_PROBS), obs, _rows(obs))
        best = self.distribution.choose([scores], legal, None)[:, 0]
        return probs.reshape(*scores.shape, -1)[np.arange(len(best)), best]

    def twin(self) -> Model:
        """A model with a copy of these weights, for observations that this one has normalised."""
        shared = (self.graph, self.observations, self.actions, self.critic, self.support)
        twin = Model(*shared, self.fast)
        twin.set_params(self.params)
        return twin

    def set_params(self, params: Mapping[str, np.ndarray]) -> None:
        for name, target in self.params.items():
            target[...] = params[name]

    def to_files(self) -> dict[str, bytes]:
        description = {
            "observation_space": spaces.describe(self.observations.space),
            "inputs": list(self.observations.shapes),
            "per_key": self.observations.per_key,
            "normalizer": self.normalizer and self.normalizer.state(),
            "action_space": spaces.describe(self.actions.space),
            "squash": getattr(self.actions, "squash", False),
            "critic": self.critic,
            "support": self.support,
            "fast": self.fast,
        }
        return {
            "net.prototxt": self.graph.text().encode(),
            "model.caffemodel": weights.to_caffemodel(self.graph, self.params),
            "model.json": json.dumps(description, indent=1).encode(),
        }

    @classmethod
    def from_files(cls, files: Mapping[str, bytes], origin: str) -> Model:
        saved = json.loads(files["model.json"])
        graph = spec.parse_net(files["net.prototxt"].decode(), f"{origin}/net.prototxt")
        shapes = {name: graph.inputs[name][1:] for name in saved["inputs"]}
        space = spaces.rebuild(saved["observation_space"])
        observations = Observations(space, shapes, saved["per_key"])
        actions = for_space(spaces.rebuild(saved["action_space"]), saved["squash"])
        model = cls(graph, observations, actions, saved["critic"], saved["support"], saved["fast"])
        weights.load_caffemodel(graph, model.params, files["model.caffemodel"], origin)
        if saved["normalizer"] is not None:
            model.normalizer = ObservationNormalizer(observations)
            model.normalizer.restore(saved["normalizer"])
        return model

    def check_fits(self, observation_space: Any, action_space: Any, what: str) -> None:
        for ours, theirs in [
            (self.observations.space, observation_space),
            (self.actions.space, action_space),
        ]:
            if not spaces.same_layout(ours, theirs):
                raise CaffePGError(f"{what} has the space {theirs}, and the policy is for {ours}")


def _rows(obs: Inputs) -> int:
    return len(next(iter(obs.values())))
