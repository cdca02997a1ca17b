"""Each loss twice: written the ordinary way for autodiff, and as the weights that Caffe gets."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

import numpy as np

from caffepg import estimators
from caffepg.agent.batch import Batch
from caffepg.agent.model import Model
from caffepg.data.rollout import Rollout
from caffepg.outputs.base import blob_of
from caffepg.spaces.composite import CompositeActions

CLIP = 0.2
_ANGLES = np.linspace(0, 2 * np.pi, 512, endpoint=False)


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
    rows, actions, raw = np.arange(len(rollout)), model.actions, rollout.raw_actions
    if "atom_logits" in outputs:
        logits = outputs["atom_logits"].reshape(len(rows), actions.width, -1)[rows, raw[:, 0]]
        return Terms(_log_softmax(xp, logits), None, None)

    action_mask = None if rollout.action_mask is None else rollout.action_mask[rows]
    parts = [("", actions, raw, action_mask)]
    if isinstance(actions, CompositeActions):
        by_part = (actions.parts.values(), actions.split(raw), actions.split_masks(action_mask))
        parts = list(zip(actions.parts, *by_part))
    log_probs = entropies = 0
    for name, part, own_raw, own_mask in parts:
        kind = model.outputs.describe()["distributions"][name]
        if part.mask_width:
            logits = outputs[blob_of(name, "logits")]
            if kind == "bernoulli":
                logits = xp.stack([0 * logits, logits], 2).reshape(len(rows), -1)
            if own_mask is not None:
                logits = logits - floats(1e8 * ~own_mask)
            own = _categorical(xp, logits, part, own_raw)
        else:
            offsets = floats(own_raw) - outputs[blob_of(name, "mean")]
            density = _von_mises if kind == "von_mises" else _gaussian
            own = density(xp, floats, offsets, outputs[blob_of(name, "log_std")])
        log_probs, entropies = log_probs + own[0], entropies + own[1]

    critic, values = model.outputs.critic, None
    if critic:
        values = outputs[critic.blob][rows, raw[:, 0] if critic.width > 1 else 0 * rows]
    return Terms(log_probs, entropies, values)


def _log_softmax(xp: Any, logits: Any) -> Any:
    shifted = logits - xp.amax(logits, 1)[:, None]
    return shifted - xp.log(xp.exp(shifted).sum(1))[:, None]


def _categorical(xp: Any, logits: Any, choices: Any, taken: np.ndarray) -> tuple[Any, Any]:
    log_probs = entropies = 0
    for entry, (first, size) in enumerate(zip(choices.offsets, choices.sizes)):
        table = _log_softmax(xp, logits[:, first : first + size])
        log_probs = log_probs + table[np.arange(len(taken)), taken[:, entry]]
        entropies = entropies - (xp.exp(table) * table).sum(1)
    return log_probs, entropies


def _gaussian(xp: Any, floats: Any, offsets: Any, log_std: Any) -> tuple[Any, Any]:
    log_z = log_std + np.log(2 * np.pi).item() / 2
    return (-((offsets / xp.exp(log_std)) ** 2) / 2 - log_z).sum(1), (log_z + 0.5).sum(1)


def _von_mises(xp: Any, floats: Any, offsets: Any, log_std: Any) -> tuple[Any, Any]:
    """Its integrals are sums over the circle."""
    concentration, step = xp.exp(-2 * log_std), _ANGLES[1].item()
    on_circle = concentration[..., None] * floats(np.cos(_ANGLES) - 1)
    log_z = xp.log(xp.exp(on_circle).sum(2) * step)
    log_density = on_circle - log_z[..., None]
    entropies = -(xp.exp(log_density) * log_density).sum(2) * step
    return (concentration * (xp.cos(offsets) - 1) - log_z).sum(1), entropies.sum(1)
