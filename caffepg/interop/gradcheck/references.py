"""Computes the reference gradients that Caffe's are compared with, in three independent ways."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any, Callable, Iterator, Mapping, Tuple, Union

import numpy as np

from caffepg.agent.policy import Policy
from caffepg.backend.params import Params
from caffepg.backend.prototxt.graph import Graph
from caffepg.data.rollout import Rollout
from caffepg.envs.normalizers import ObservationNormalizer
from caffepg.interop.gradcheck import losses
from caffepg.interop.gradcheck.losses import Data, Terms
from caffepg.interop.portable.program import PortablePolicy, shared_and_frozen
from caffepg.nn.network import Network
from caffepg.nn.outputs import ACTION
from caffepg.spaces.observations import Observations

Loss = Union[losses.Loss, losses.LossWithCritic]
Difference = Tuple[str, str, float]  # the path, the layer, and the relative difference there
_FLOOR = 1e-2  # A layer's gradient counts as at least this share of the whole net's gradient.
# The gradient with respect to a critic's input is treated as that of a layer with one parameter.
_ACTION_LAYER = f"input/{ACTION}"
OFFSETS = f"{_ACTION_LAYER}.0"


@dataclasses.dataclass
class _Critic:
    """A separate critic, in the form from which copies for PyTorch and JAX are made."""

    network: Network
    graph: Graph
    params: Params
    observations: Observations
    normalizer: ObservationNormalizer | None


def _learnable(net: Any) -> dict[str, list[str]]:
    """Return the names of each layer's learnable parameters."""
    first_names, frozen = shared_and_frozen(net.graph, net.params)
    layers: dict[str, list[str]] = {}
    for name in dict.fromkeys(first_names.values()):
        if name not in frozen:
            layers.setdefault(name.rpartition(".")[0], []).append(name)
    return layers


class Reference(abc.ABC):
    """Gradients for a policy, its separate critic and a rollout, without Caffe's backward pass."""

    name: str
    tolerance = 1e-4
    xp: Any  # numpy, torch or jax.numpy

    def __init__(
        self, policy: Policy, critic: Network | None, rollout: Rollout, data: Data
    ) -> None:
        self.policy, self.model, self.rollout, self.data = policy, policy.model, rollout, data
        self.layers, self.critic = _learnable(self.model), None
        if critic:
            inputs = (self.model.observations, self.model.normalizer)
            self.critic = _Critic(critic, critic.graph.pruned(["q"]), critic.params(), *inputs)
            self.layers.update({_ACTION_LAYER: [OFFSETS], **_learnable(self.critic)})

    @abc.abstractmethod
    def differences(self, loss: Loss, gradients: Mapping[str, Params]) -> Iterator[Difference]:
        """Yield how far Caffe's gradient is from the reference, for each path and each layer.

        `gradients` has Caffe's gradients by path, for the layers that learn from `loss`. A
        difference is relative to the size of the layer's gradient.
        """

    @abc.abstractmethod
    def floats(self, values: Any) -> Any:
        """Return `values` as a float array of `xp`."""

    def value_of(self, loss: Loss, outputs: Mapping[str, Any]) -> Any:
        """Return the scalar loss for the net's `outputs`, or for the result of `with_critic`."""
        data = Data(*map(self.floats, self.data))
        if self.critic:
            return loss.formula(self.xp, Terms(*map(outputs.get, Terms._fields)), data)
        model, actions, mask = self.model, self.rollout.raw_actions, self.rollout.action_mask
        mask = None if mask is None else mask[np.arange(len(self.rollout))]
        xp, critic = self.xp, model.outputs.critic
        log_probs, entropies = model.distribution.reference(xp, self.floats, outputs, actions, mask)
        values = model.outputs.critic_estimates(outputs[critic], actions) if critic else None
        return loss.formula(xp, Terms(log_probs, entropies, values), data)

    def with_critic(
        self, outputs: Mapping[str, Any], critic: Callable[[Any], Any], offsets: Any
    ) -> Mapping[str, Any]:
        """Return the terms of the losses, from the actor's `outputs` and a separate critic."""
        noise = self.floats(self.data.noise)
        return losses.terms_with_critic(self.xp, outputs, critic, noise, offsets)

    def flat(self, params: Mapping[str, Any], layer: str) -> np.ndarray:
        """Return the arrays that belong to `layer` as one vector."""
        return np.concatenate([np.ravel(params[name]) for name in self.layers[layer]], dtype=float)

    def sizes(self, gradients: Mapping[str, Any]) -> dict[str, float]:
        """Return the norm of each gradient that is given, but at least `_FLOOR` of the whole."""
        layers = [layer for layer, names in self.layers.items() if names[0] in gradients]
        norms = {layer: float(np.linalg.norm(self.flat(gradients, layer))) for layer in layers}
        floor = max(_FLOOR * float(np.linalg.norm(list(norms.values()))), 1e-30)
        return {layer: max(norm, floor) for layer, norm in norms.items()}


class _Autodiff(Reference):
    """A reference that differentiates a copy of the net in another framework."""

    @abc.abstractmethod
    def gradients(self, loss: Loss) -> Mapping[str, Any]:
        """Return the gradient of `loss` for each parameter."""

    def differences(self, loss: Loss, gradients: Mapping[str, Params]) -> Iterator[Difference]:
        expected = self.gradients(loss)
        first = next(iter(gradients.values()))
        sizes = self.sizes({name: array for name, array in expected.items() if name in first})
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

    def __init__(
        self, policy: Policy, critic: Network | None, rollout: Rollout, data: Data
    ) -> None:
        super().__init__(policy, critic, rollout, data)
        self._module = policy.to_torch().double()
        import torch

        from caffepg.interop.portable.in_torch import TorchNet

        self.xp, self._params = torch, dict(self._module.named_parameters())
        if self.critic:
            portable = PortablePolicy(self.critic, ["q"])
            self._critic = TorchNet(portable, self.critic.params).double()
            self._params.update(self._critic.named_parameters())
            self._params[OFFSETS] = self.floats(0 * data.noise).requires_grad_()

    def floats(self, values: Any) -> Any:
        return self.xp.tensor(np.array(values, float))

    def gradients(self, loss: Loss) -> Mapping[str, Any]:
        for param in self._params.values():
            param.grad = None
        outputs = self.outputs(self._module)
        if self.critic:
            outputs = self.with_critic(outputs, self._q, self._params[OFFSETS])
        value = self.value_of(loss, outputs)
        if value.requires_grad:  # The entropy is a constant if a schedule sets the concentration.
            value.backward()
        params = self._params.items()
        return {name: 0 * p.detach() if p.grad is None else p.grad for name, p in params}

    def _q(self, actions: Any) -> Any:
        return self._critic(self.rollout.obs, None, actions)["q"]


class Jax(_Autodiff):
    name = "jax"

    def __init__(
        self, policy: Policy, critic: Network | None, rollout: Rollout, data: Data
    ) -> None:
        super().__init__(policy, critic, rollout, data)
        apply, params = policy.to_jax()
        import jax

        from caffepg.interop.portable.in_jax import function

        self.xp, self._grad = jax.numpy, jax.grad
        if self.critic:
            apply_q, of_critic = function(PortablePolicy(self.critic, ["q"]), self.critic.params)
            params = {**params, **of_critic, OFFSETS: self.floats(0 * data.noise)}

        def all_outputs(params: Any) -> Any:
            def q(actions: Any) -> Any:
                return apply_q(params, rollout.obs, None, actions)["q"]

            outputs = self.outputs(lambda *inputs: apply(params, *inputs))
            return self.with_critic(outputs, q, params[OFFSETS]) if critic else outputs

        self._outputs, self._to_params = jax.vjp(jax.jit(all_outputs), params)  # serves all losses

    def floats(self, values: Any) -> Any:
        return self.xp.asarray(values, "float32")

    def gradients(self, loss: Loss) -> Mapping[str, Any]:
        at_outputs = self._grad(lambda outputs: self.value_of(loss, outputs))(self._outputs)
        return self._to_params(at_outputs)[0]


class FiniteDifferences(Reference):
    """Finite differences of Caffe's own forward pass, which need no copy of the net.

    They measure the slope along a few standard normal directions for each layer. Along such a
    direction, the mean square of the slope's error is the squared norm of the gradient's error,
    wherever in the layer that error lies. The directions do not depend on Caffe's gradient, which
    would hide the entries that it lacks.
    """

    name, xp = "differences", np
    tolerance = 2e-2
    _DIRECTIONS = 6
    # A long step can cross a kink, and a short step suffers rounding. The best of them counts.
    _STEPS = (2e-4, 2e-5, 2e-3, 6e-5, 6e-4, 6e-6, 6e-3, 2e-6, 2e-2)

    def __init__(
        self, policy: Policy, critic: Network | None, rollout: Rollout, data: Data
    ) -> None:
        super().__init__(policy, critic, rollout, data)
        self._start, self._offsets = policy.params(), 0 * data.noise
        stopped = list(_before_stop_gradients(self.model.graph).places)
        if self.critic:
            self._start.update({**self.critic.params, OFFSETS: self._offsets})
            of_critic = _before_stop_gradients(self.critic.graph)
            stopped += of_critic.places
            if ACTION in of_critic.inputs:
                stopped += [_ACTION_LAYER, *self.model.graph.places]
        for name in stopped:  # Their slope is not their gradient.
            self.layers.pop(name, None)

    def floats(self, values: Any) -> Any:
        return np.asarray(values, float)

    def differences(self, loss: Loss, gradients: Mapping[str, Params]) -> Iterator[Difference]:
        rng, first = np.random.default_rng(0), next(iter(gradients.values()))
        for layer, size in self.sizes(first).items():
            found = np.array([self.flat(of_path, layer) for of_path in gradients.values()])
            errors = np.full((self._DIRECTIONS, len(gradients)), np.nan)
            for error in errors:
                direction = rng.normal(size=found.shape[1])
                for step in self._STEPS:
                    slope = self._slope(loss, layer, direction, step)
                    np.fmin(error, np.abs(slope - found @ direction) / size, out=error)
                    if (error < self.tolerance / 2).all():
                        break
            for path, difference in zip(gradients, np.sqrt((errors**2).mean(0))):
                yield path, layer, float(difference)

    def _slope(self, loss: Loss, layer: str, direction: np.ndarray, step: float) -> float:
        up, down = (self._shifted_loss(loss, layer, sign * step * direction) for sign in (1, -1))
        return (up - down) / (2 * step)

    def _shifted_loss(self, loss: Loss, layer: str, shift: np.ndarray) -> float:
        """Return the loss with `shift` added to the parameters of `layer`, and undo the shift."""
        model, rollout = self.model, self.rollout
        start = {name: self._start[name] for name in self.layers[layer]}
        parts = np.split(shift, np.cumsum([array.size for array in start.values()])[:-1])
        shifted = {n: old + part.reshape(old.shape) for (n, old), part in zip(start.items(), parts)}
        self._assign(shifted)
        if model.recurrent_state:
            rollout = model.recurrent_state.recomputed(model.network, rollout, from_stored=False)
        names = model.outputs.blobs
        blobs = model.predict(names, rollout.net_inputs, rollout.raw_actions)
        outputs: Mapping[str, Any] = dict(zip(names, map(self.floats, blobs)))
        if self.critic:
            forward = self.critic.network.forward

            def q(actions: np.ndarray) -> np.ndarray:
                return self.floats(forward({**rollout.inputs, ACTION: actions})["q"])

            outputs = self.with_critic(outputs, q, self._offsets)
        self._assign(start)
        return float(self.value_of(loss, outputs))

    def _assign(self, params: Params) -> None:
        """Set the parameters of one layer, in whichever net has that layer."""
        if OFFSETS in params:
            self._offsets = params[OFFSETS]
        elif self.critic and params.keys() <= self.critic.params.keys():
            self.critic.network.set_params(params)
        else:
            self.model.parameters.assign(params)


def _before_stop_gradients(graph: Graph) -> Graph:
    """Return the layers before a `propagate_down: false` that does not belong to a constant."""
    stopped = [
        bottom
        for layer in graph.layers
        for bottom, propagates in zip(layer.bottom, layer.propagate_down)
        if not propagates and layer.power_param.scale != 0
    ]
    return graph.pruned(stopped)


REFERENCES = {reference.name: reference for reference in (Torch, Jax, FiniteDifferences)}
