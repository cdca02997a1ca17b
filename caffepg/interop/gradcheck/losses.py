"""Defines each loss twice: as a formula for autodiff, and as the backward pass in Caffe."""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping, NamedTuple

import numpy as np

from caffepg import estimators
from caffepg.agent.batch import Batch
from caffepg.nn.network import Network
from caffepg.nn.outputs import ACTION

CLIP = 0.2
ALPHA = 0.3  # This is SAC's temperature.
LOG_STD_MIN, LOG_STD_MAX = -20.0, 2.0


class Data(NamedTuple):
    """The random constants in the losses, with a row for each step."""

    advantages: Any
    old_log_probs: Any
    targets: Any
    noise: Any  # It is standard normal, with a column for each entry of the action.


class Terms(NamedTuple):
    """The parts of the losses that depend on the net's outputs, for the actions taken."""

    log_probs: Any
    entropies: Any
    values: Any  # With a separate critic, it has a column for each of the two Q-functions.
    actor_values: Any = None  # These are that critic's values of the actor's own actions.


class Loss(NamedTuple):
    """A loss as a scalar formula, and as the call that backpropagates the same loss in Caffe."""

    formula: Callable[[Any, Terms, Data], Any]  # Its first argument is numpy, torch or jax.numpy.
    backward: Callable[[Batch, Data], None]  # It gets only the batch's rows of the data.


class LossWithCritic(NamedTuple):
    """A loss of an actor, or of the separate critic through which that actor learns.

    For an actor's loss, `backward` returns the gradient with respect to the action. For a critic's
    loss, it returns None.
    """

    formula: Callable[[Any, Terms, Data], Any]
    backward: Callable[[Batch, Network, Data], Any]


def _reinforce(xp: Any, terms: Terms, data: Data) -> Any:
    return -(data.advantages * terms.log_probs).mean()


def _ppo(xp: Any, terms: Terms, data: Data) -> Any:
    ratio = xp.exp(terms.log_probs - data.old_log_probs)
    clipped = xp.clip(ratio, 1 - CLIP, 1 + CLIP)
    return -xp.minimum(ratio * data.advantages, clipped * data.advantages).mean()


def _ppo_backward(batch: Batch, data: Data) -> None:
    ratio = np.exp(batch.log_probs - data.old_log_probs)
    batch.backward(estimators.ppo_weights(ratio, data.advantages, clip_range=CLIP))


def _kl(xp: Any, terms: Terms, data: Data) -> Any:
    log_ratio = data.old_log_probs - terms.log_probs
    return (xp.exp(log_ratio) - 1 - log_ratio).mean()


def _kl_backward(batch: Batch, data: Data) -> None:
    batch.backward(estimators.kl_weights(batch.log_probs, data.old_log_probs))


def _cross_entropy(xp: Any, terms: Terms, data: Data) -> Any:
    return -(data.advantages**2 * terms.log_probs).sum(1).mean()


def _huber(xp: Any, terms: Terms, data: Data) -> Any:
    errors = xp.abs(terms.values - data.targets)
    return xp.where(errors < 1, errors**2 / 2, errors - 0.5).mean()


def _huber_backward(batch: Batch, data: Data) -> None:
    batch.backward((data.targets - batch.values).clip(-1, 1))


def terms_with_critic(
    xp: Any, actor: Mapping[str, Any], critic: Callable[[Any], Any], noise: Any, offsets: Any
) -> dict[str, Any]:
    """Return the fields of `Terms` for an actor's outputs. `critic` maps actions to their values.

    `offsets` holds zeros that are added to the actor's actions. So the gradient of a loss with
    respect to the offsets is its gradient with respect to the critic's input `action`.
    """
    terms, u = {"values": critic(xp.tanh(noise))}, actor["mean"]
    if "log_std" in actor:
        log_std = xp.clip(actor["log_std"], LOG_STD_MIN, LOG_STD_MAX)
        u = u + xp.exp(log_std) * noise
        log_density = -(noise**2) / 2 - log_std - math.log(2 * math.pi) / 2
        log_slope = 2 * (math.log(2) - xp.logaddexp(u, -u))  # This is log(1 − tanh² u).
        terms["log_probs"] = (log_density - log_slope).sum(1)
    return {**terms, "actor_values": critic(xp.tanh(u) + offsets)}


def _squared_errors(xp: Any, terms: Terms, data: Data) -> Any:
    return ((terms.values - data.targets[:, None]) ** 2).sum(1).mean()


def _squared_errors_backward(batch: Batch, critic: Network, data: Data) -> None:
    q = critic.forward({**batch.inputs, ACTION: np.tanh(data.noise)})["q"]
    critic.backward({"q": 2 * (q - data.targets[:, None]) / len(q)})


def _dq_da(batch: Batch, critic: Network, actions: np.ndarray, of_lowest: bool) -> np.ndarray:
    """Return the gradient of each row's first or lowest Q with respect to its action."""
    q = critic.forward({**batch.inputs, ACTION: actions}, gradients_for=[ACTION])["q"]
    is_chosen = (q.argmin(1) * of_lowest)[:, None] == np.arange(q.shape[1])
    return critic.backward({"q": is_chosen}, inputs=[ACTION], params=False)[ACTION]


def _td3_backward(batch: Batch, critic: Network, data: Data) -> np.ndarray:
    actions = np.tanh(batch.outputs["mean"], dtype=float)
    dq_da = _dq_da(batch, critic, actions, of_lowest=False)
    batch.backward(grads={"mean": (actions**2 - 1) * dq_da})
    return -dq_da / len(batch)


def _sac(xp: Any, terms: Terms, data: Data) -> Any:
    lowest = xp.minimum(terms.actor_values[:, 0], terms.actor_values[:, 1])
    return (ALPHA * terms.log_probs - lowest).mean()


def _sac_backward(batch: Batch, critic: Network, data: Data) -> np.ndarray:
    actor = batch.outputs
    log_std = actor["log_std"].clip(LOG_STD_MIN, LOG_STD_MAX)
    spread = np.exp(log_std) * data.noise
    actions = np.tanh(actor["mean"] + spread)
    dq_da = _dq_da(batch, critic, actions, of_lowest=True)
    d_mean = 2 * ALPHA * actions + (actions**2 - 1) * dq_da
    d_log_std = (d_mean * spread - ALPHA) * (log_std == actor["log_std"])
    batch.backward(grads={"mean": d_mean, "log_std": d_log_std})
    return -dq_da / len(batch)


POLICY_LOSSES = {
    "reinforce": Loss(_reinforce, lambda batch, data: batch.backward(data.advantages)),
    "ppo": Loss(_ppo, _ppo_backward),
    "kl": Loss(_kl, _kl_backward),
    "entropy": Loss(
        lambda xp, terms, data: -terms.entropies.mean(),
        lambda batch, data: batch.backward(0 * data.advantages, ent_coef=1.0),
    ),
}
CRITIC_LOSS = Loss(
    lambda xp, terms, data: ((terms.values - data.targets) ** 2).mean(),
    lambda batch, data: batch.backward(0 * data.advantages, data.targets, vf_coef=1.0),
)
ATOMS_LOSS = Loss(_cross_entropy, lambda batch, data: batch.backward(data.advantages**2))
HUBER_LOSS = Loss(_huber, _huber_backward)
TD3_LOSS = LossWithCritic(lambda xp, terms, data: -terms.actor_values[:, 0].mean(), _td3_backward)
SAC_LOSS = LossWithCritic(_sac, _sac_backward)
TWIN_CRITIC_LOSS = LossWithCritic(_squared_errors, _squared_errors_backward)
