"""Defines each loss twice: as a formula for autodiff, and as sample weights for Caffe."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import numpy as np

from caffepg import estimators
from caffepg.agent.batch import Batch

CLIP = 0.2


class Data(NamedTuple):
    """The random constants in the losses, with a row for each step."""

    advantages: Any
    old_log_probs: Any
    targets: Any


class Terms(NamedTuple):
    """The parts of the losses that depend on the net's outputs, for the actions taken."""

    log_probs: Any
    entropies: Any
    values: Any


class Loss(NamedTuple):
    """A loss as a scalar formula, and as the call that backpropagates the same loss in Caffe."""

    formula: Callable[[Any, Terms, Data], Any]  # Its first argument is numpy, torch or jax.numpy.
    backward: Callable[[Batch, Data], None]  # It gets only the batch's rows of the data.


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
