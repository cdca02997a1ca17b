"""Computes the reference gradients that Caffe's are compared with, in three independent ways."""

from __future__ import annotations

import abc
from typing import Any, Callable, Iterator, Mapping, Tuple

import numpy as np

from caffepg.agent.policy import Policy
from caffepg.backend.params import Params
from caffepg.data.rollout import Rollout
from caffepg.interop.gradcheck.losses import Data, Loss, Terms
from caffepg.interop.portable.program import shared_and_frozen

Difference = Tuple[str, str, float]  # the path, the layer, and the relative difference there
_FLOOR = 1e-2  # A layer's gradient counts as at least this share of the whole net's gradient.


class Reference(abc.ABC):
    """Gradients for one policy and one rollout, computed without Caffe's backward pass."""

    name: str
    tolerance = 1e-4
    xp: Any  # numpy, torch or jax.numpy

    def __init__(self, policy: Policy, rollout: Rollout, data: Data) -> None:
        self.policy, self.model, self.rollout, self.data = policy, policy.model, rollout, data
        first_names, frozen = shared_and_frozen(self.model)
        self.layers: dict[str, list[str]] = {}  # the names of each layer's learnable parameters
        for name in dict.fromkeys(first_names.values()):
            if name not in frozen:
                self.layers.setdefault(name.rpartition(".")[0], []).append(name)

    @abc.abstractmethod
    def differences(self, loss: Loss, gradients: Mapping[str, Params]) -> Iterator[Difference]:
        """Yield how far Caffe's gradient is from the reference, for each path and each layer.

        `gradients` has Caffe's gradients by path. A difference is relative to the size of the
        layer's gradient.
        """

    @abc.abstractmethod
    def floats(self, values: Any) -> Any:
        """Return `values` as a float array of `xp`."""

    def value_of(self, loss: Loss, outputs: Mapping[str, Any]) -> Any:
        """Return the scalar loss for the net's `outputs` on the rollout."""
        model, actions, mask = self.model, self.rollout.raw_actions, self.rollout.action_mask
        mask = None if mask is None else mask[np.arange(len(self.rollout))]
        xp, critic = self.xp, model.outputs.critic
        log_probs, entropies = model.distribution.reference(xp, self.floats, outputs, actions, mask)
        values = model.outputs.critic_estimates(outputs[critic], actions) if critic else None
        terms = Terms(log_probs, entropies, values)
        return loss.formula(xp, terms, Data(*map(self.floats, self.data)))

    def flat(self, params: Mapping[str, Any], layer: str) -> np.ndarray:
        """Return the arrays that belong to `layer` as one vector."""
        return np.concatenate([np.ravel(params[name]) for name in self.layers[layer]], dtype=float)

    def sizes(self, gradients: Mapping[str, Any]) -> dict[str, float]:
        """Return the norm of each layer's gradient, but at least `_FLOOR` of the whole norm."""
        norms = {layer: float(np.linalg.norm(self.flat(gradients, layer))) for layer in self.layers}
        floor = max(_FLOOR * float(np.linalg.norm(list(norms.values()))), 1e-30)
        return {layer: max(norm, floor) for layer, norm in norms.items()}


class _Autodiff(Reference):
    """A reference that differentiates a copy of the net in another framework."""

    @abc.abstractmethod
    def gradients(self, loss: Loss) -> Mapping[str, Any]:
        """Return the gradient of `loss` for each parameter."""

    def differences(self, loss: Loss, gradients: Mapping[str, Params]) -> Iterator[Difference]:
        expected = self.gradients(loss)
        sizes = self.sizes(expected)
        for path, found in gradients.items():
            for layer, size in sizes.items():
                error = self.flat(found, layer) - self.flat(expected, layer)
                yield path, layer, float(np.linalg.norm(error)) / size

    def outputs(self, net_copy: Callable[..., Mapping[str, Any]]) -> Mapping[str, Any]:
        """Return the outputs of `net_copy` for all rows of the rollout.

        A recurrent net steps through all episodes at once. The longest episodes come first, so the
        episodes that are still running are always the first rows of the state.
        """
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
        if value.requires_grad:  # The entropy is a constant if a schedule sets the concentration.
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
        self._outputs, self._to_params = jax.vjp(jax.jit(all_outputs), params)  # serves all losses

    def floats(self, values: Any) -> Any:
        return self.xp.asarray(values, "float32")

    def gradients(self, loss: Loss) -> Mapping[str, Any]:
        at_outputs = self._grad(lambda outputs: self.value_of(loss, outputs))(self._outputs)
        return self._to_params(at_outputs)[0]


class FiniteDifferences(Reference):
    """Finite differences of Caffe's own forward pass, which need no copy of the net.

    They measure one slope for each layer, along a direction between the layer's gradient and a
    random direction. The step size that agrees best counts.
    """

    name, xp = "differences", np
    tolerance = 2e-2
    _STEPS = (3e-2, 3e-3, 3e-4)  # A long step can cross a kink; a short step suffers rounding.

    def __init__(self, policy: Policy, rollout: Rollout, data: Data) -> None:
        super().__init__(policy, rollout, data)
        for name in _before_stop_gradients(self.model.graph):  # Their slope is not their gradient.
            self.layers.pop(name, None)

    def floats(self, values: Any) -> Any:
        return np.asarray(values, float)

    def differences(self, loss: Loss, gradients: Mapping[str, Params]) -> Iterator[Difference]:
        rng, first = np.random.default_rng(0), next(iter(gradients.values()))
        for layer, size in self.sizes(first).items():
            noise = rng.normal(size=self.flat(first, layer).shape)
            direction = self.flat(first, layer) / size + noise / np.linalg.norm(noise) / 2
            slopes = np.array([self._slope(loss, layer, direction, step) for step in self._STEPS])
            for path, found in gradients.items():
                errors = np.abs(slopes - self.flat(found, layer) @ direction)
                yield path, layer, float(errors.min() / size)

    def _slope(self, loss: Loss, layer: str, direction: np.ndarray, step: float) -> float:
        up, down = (self._shifted_loss(loss, layer, sign * step * direction) for sign in (1, -1))
        return (up - down) / (2 * step)

    def _shifted_loss(self, loss: Loss, layer: str, shift: np.ndarray) -> float:
        """Return the loss with `shift` added to the parameters of `layer`, and undo the shift."""
        model, rollout = self.model, self.rollout
        start = {name: model.params[name].copy() for name in self.layers[layer]}
        parts = np.split(shift, np.cumsum([array.size for array in start.values()])[:-1])
        shifted = {n: old + part.reshape(old.shape) for (n, old), part in zip(start.items(), parts)}
        model.parameters.assign(shifted)
        if model.recurrent_state:
            rollout = model.recurrent_state.recomputed(model.network, rollout, from_stored=False)
        names = model.outputs.blobs
        outputs = map(self.floats, model.predict(names, rollout.net_inputs, rollout.raw_actions))
        model.parameters.assign(start)
        return float(self.value_of(loss, dict(zip(names, outputs))))


def _before_stop_gradients(graph: Any) -> list[str]:
    """Return the layers before a `propagate_down: false` that does not belong to a constant."""
    stopped = [
        bottom
        for layer in graph.layers
        for bottom, propagates in zip(layer.bottom, layer.propagate_down)
        if not propagates and layer.power_param.scale != 0
    ]
    return [layer.name for layer in graph.pruned(stopped).layers]


REFERENCES = {reference.name: reference for reference in (Torch, Jax, FiniteDifferences)}
