"""The other side of the check. A judge is made for one policy and rollout, and then says how far a
gradient of Caffe's is from its own, for each layer."""

from __future__ import annotations

import abc
from typing import Any, Callable, Mapping

import numpy as np

from caffepg.agent.policy import Policy
from caffepg.backend.params import Params
from caffepg.data.rollout import Rollout
from caffepg.interop.gradcheck.losses import Data, Loss, terms_of
from caffepg.interop.portable.program import sharing

_FLOOR = 1e-2  # a layer's gradient counts as at least this share of the whole net's


class Reference(abc.ABC):
    name: str
    tolerance = 1e-4
    xp: Any

    def __init__(self, policy: Policy, rollout: Rollout, data: Data) -> None:
        self.policy, self.model, self.rollout, self.data = policy, policy.model, rollout, data
        owners, frozen = sharing(self.model)
        self.layers: dict[str, list[str]] = {}  # the params that learn, by their layer
        for name in dict.fromkeys(owners.values()):
            if name not in frozen:
                self.layers.setdefault(name.rpartition(".")[0], []).append(name)

    @abc.abstractmethod
    def differences(
        self, loss: Loss, gradients: Mapping[str, Params]
    ) -> dict[str, dict[str, float]]:
        """For each of Caffe's `gradients`, by layer: relative to the size of the layer's."""

    @abc.abstractmethod
    def floats(self, values: Any) -> Any: ...

    def value_of(self, loss: Loss, outputs: Mapping[str, Any]) -> Any:
        terms = terms_of(self.xp, self.floats, outputs, self.model, self.rollout)
        return loss.ordinary(self.xp, terms, Data(*map(self.floats, self.data)))

    def flat(self, params: Mapping[str, Any], layer: str) -> np.ndarray:
        return np.concatenate([np.ravel(params[name]) for name in self.layers[layer]], dtype=float)

    def sizes(self, gradients: Mapping[str, Any]) -> dict[str, float]:
        norms = {layer: float(np.linalg.norm(self.flat(gradients, layer))) for layer in self.layers}
        floor = max(_FLOOR * float(np.linalg.norm(list(norms.values()))), 1e-30)
        return {layer: max(norm, floor) for layer, norm in norms.items()}


class _Autodiff(Reference):
    @abc.abstractmethod
    def gradients(self, loss: Loss) -> Mapping[str, Any]: ...

    def differences(
        self, loss: Loss, gradients: Mapping[str, Params]
    ) -> dict[str, dict[str, float]]:
        own = self.gradients(loss)
        sizes = self.sizes(own)

        def difference(theirs: Params, layer: str) -> float:
            return float(np.linalg.norm(self.flat(theirs, layer) - self.flat(own, layer)))

        return {
            path: {layer: difference(theirs, layer) / sizes[layer] for layer in self.layers}
            for path, theirs in gradients.items()
        }

    def outputs(self, net_copy: Callable[..., Mapping[str, Any]]) -> Mapping[str, Any]:
        """For all rows. A recurrent twin goes through all episodes at once, the longest first."""
        rollout, model = self.rollout, self.model
        if not model.recurrent_state:
            return net_copy(rollout.obs, None, model.actions.features(rollout.raw_actions))
        longest_first = np.argsort(-rollout.lengths)
        starts, lengths = rollout.starts[longest_first], rollout.lengths[longest_first]
        steps, order, state = [], [], np.zeros((len(starts), model.recurrent_state.size))
        for time in range(lengths[0]):
            rows = starts[lengths > time] + time
            obs = model.observations.decode({n: a[rows] for n, a in rollout.raw_inputs.items()})
            steps.append(net_copy(obs, state[: len(rows)]))
            state = steps[-1]["state"]
            order += rows.tolist()
        joined = {name: self.xp.concatenate([step[name] for step in steps]) for name in steps[0]}
        return {name: rows[np.argsort(order)] for name, rows in joined.items()}


class Torch(_Autodiff):
    name = "torch"

    def __init__(self, policy: Policy, rollout: Rollout, data: Data) -> None:
        super().__init__(policy, rollout, data)
        self._module = policy.to_torch().double()
        import torch

        self.xp = torch

    def floats(self, values: Any) -> Any:
        return self.xp.tensor(np.array(values, float))

    def gradients(self, loss: Loss) -> Mapping[str, Any]:
        self._module.zero_grad()
        value = self.value_of(loss, self.outputs(self._module))
        if value.requires_grad:  # the entropy of a scheduled concentration does not
            value.backward()
        params = self._module.named_parameters()
        return {name: 0 * p.detach() if p.grad is None else p.grad for name, p in params}


class Jax(_Autodiff):
    name = "jax"

    def __init__(self, policy: Policy, rollout: Rollout, data: Data) -> None:
        super().__init__(policy, rollout, data)
        apply, params = policy.to_jax()
        import jax

        def all_outputs(params: Any) -> Any:
            return self.outputs(lambda *inputs: apply(params, *inputs))

        self.xp, self._grad = jax.numpy, jax.grad
        self._outputs, self._to_params = jax.vjp(jax.jit(all_outputs), params)  # for all losses

    def floats(self, values: Any) -> Any:
        return self.xp.asarray(values, "float32")

    def gradients(self, loss: Loss) -> Mapping[str, Any]:
        at_outputs = self._grad(lambda outputs: self.value_of(loss, outputs))(self._outputs)
        return self._to_params(at_outputs)[0]


class Differences(Reference):
    """Finite differences of Caffe's own forward pass, which need no twin. They take one slope of
    each layer, along a direction between its gradient's and a random one."""

    name, xp = "differences", np
    tolerance = 2e-2
    _STEPS = (3e-2, 3e-3, 3e-4)  # a long one can cross a kink, and a short one drowns in rounding

    def __init__(self, policy: Policy, rollout: Rollout, data: Data) -> None:
        super().__init__(policy, rollout, data)
        for name in _behind_stops(self.model.graph):  # the slope is not their gradient
            self.layers.pop(name, None)

    def floats(self, values: Any) -> Any:
        return np.asarray(values, float)

    def differences(
        self, loss: Loss, gradients: Mapping[str, Params]
    ) -> dict[str, dict[str, float]]:
        rng, first = np.random.default_rng(0), next(iter(gradients.values()))
        found: dict[str, dict[str, float]] = {path: {} for path in gradients}
        for layer, size in self.sizes(first).items():
            noise = rng.normal(size=self.flat(first, layer).shape)
            direction = self.flat(first, layer) / size + noise / np.linalg.norm(noise) / 2
            ends = [
                [self._at(loss, layer, s * h * direction) for s in (1, -1)] for h in self._STEPS
            ]
            slopes = np.array([(up - down) / (2 * h) for (up, down), h in zip(ends, self._STEPS)])
            for path, theirs in gradients.items():
                gaps = np.abs(slopes - self.flat(theirs, layer) @ direction)
                found[path][layer] = float(gaps.min() / size)
        return found

    def _at(self, loss: Loss, layer: str, shift: np.ndarray) -> float:
        model, rollout = self.model, self.rollout
        start = {name: model.params[name].copy() for name in self.layers[layer]}
        parts = np.split(shift, np.cumsum([array.size for array in start.values()])[:-1])
        model.parameters.assign(
            {n: w + part.reshape(w.shape) for (n, w), part in zip(start.items(), parts)}
        )
        if model.recurrent_state:
            rollout = model.recurrent_state.recomputed(model.network, rollout, from_stored=False)
        names = model.outputs.blobs
        outputs = map(self.floats, model.predict(names, rollout.net_inputs, rollout.raw_actions))
        model.parameters.assign(start)
        return float(self.value_of(loss, dict(zip(names, outputs))))


def _behind_stops(graph: Any) -> list[str]:
    """The layers before a `propagate_down: false`, unless what follows it is a constant."""
    stopped = [
        bottom
        for layer in graph.layers
        for bottom, goes_on in zip(layer.bottom, layer.propagate_down)
        if not goes_on and layer.power_param.scale != 0
    ]
    return [layer.name for layer in graph.pruned(stopped).layers]


REFERENCES = {reference.name: reference for reference in (Torch, Jax, Differences)}
