"""Each loss twice: written the ordinary way for autodiff, and as the weights that Caffe gets."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import numpy as np

from caffepg import estimators
from caffepg.agent.batch import Batch
from caffepg.agent.model import Model
from caffepg.data.rollout import Rollout

CLIP = 0.2


class Data(NamedTuple):
    """Random numbers, with a row for each step."""

    advantages: Any
    old_log_probs: Any
    targets: Any


class Terms(NamedTuple):
    """What the net's outputs say of the actions taken."""

    log_probs: Any
    entropies: Any
    values: Any


class Loss(NamedTuple):
    ordinary: Callable[[Any, Terms, Data], Any]  # its first argument is numpy, torch or jax.numpy
    backward: Callable[[Batch, Data], None]  # with the batch's own rows of the data


def _reinforce(xp: Any, terms: Terms, data: Data) -> Any:
    return -(data.advantages * terms.log_probs).mean()


def _ppo(xp: Any, terms: Terms, data: Data) -> Any:
    ratio = xp.exp(terms.log_probs - data.old_log_probs)
    clipped = xp.clip(ratio, 1 - CLIP, 1 + CLIP)
    return -xp.minimum(ratio * data.advantages, clipped * data.advantages).mean()


def _ppo_weights(batch: Batch, data: Data) -> None:
    ratio = np.exp(batch.log_probs - data.old_log_probs)
    batch.backward(estimators.ppo_weights(ratio, data.advantages, clip_range=CLIP))


def _kl(xp: Any, terms: Terms, data: Data) -> Any:
    log_ratio = data.old_log_probs - terms.log_probs
    return (xp.exp(log_ratio) - 1 - log_ratio).mean()


def _kl_weights(batch: Batch, data: Data) -> None:
    batch.backward(estimators.kl_weights(batch.log_probs, data.old_log_probs))


def _cross_entropy(xp: Any, terms: Terms, data: Data) -> Any:
    return -(data.advantages**2 * terms.log_probs).sum(1).mean()


OF_POLICY = {
    "reinforce": Loss(_reinforce, lambda batch, data: batch.backward(data.advantages)),
    "ppo": Loss(_ppo, _ppo_weights),
    "kl": Loss(_kl, _kl_weights),
    "entropy": Loss(
        lambda xp, terms, data: -terms.entropies.mean(),
        lambda batch, data: batch.backward(0 * data.advantages, ent_coef=1.0),
    ),
}
OF_CRITIC = Loss(
    lambda xp, terms, data: ((terms.values - data.targets) ** 2).mean(),
    lambda batch, data: batch.backward(0 * data.advantages, data.targets, vf_coef=1.0),
)
OF_ATOMS = Loss(_cross_entropy, lambda batch, data: batch.backward(data.advantages**2))


def terms_of(
    xp: Any,
    floats: Callable[[Any], Any],
    outputs: Mapping[str, Any],
    model: Model,
    rollout: Rollout,
) -> Terms:
    """`floats` makes an array of `xp`'s."""
    rows, actions, mask = np.arange(len(rollout)), rollout.raw_actions, rollout.action_mask
    mask, critic = None if mask is None else mask[rows], model.outputs.critic
    log_probs, entropies = model.distribution.reference(xp, floats, outputs, actions, mask)
    values = model.outputs.critic_estimates(outputs[critic], actions) if critic else None
    return Terms(log_probs, entropies, values)
