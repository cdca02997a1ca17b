"""Warns if a run will take far more env steps than its option `steps` says."""

from __future__ import annotations

import math

from caffepg.config.settings import Settings
from caffepg.errors import log
from caffepg.training.trainer import Trainer

_FACTOR, _EXCESS = 2, 500  # A run gets the warning if it passes `steps` by both of these.


def warn_of_extra_steps(trainer: Trainer, has_final_evaluation: bool) -> None:
    """Count the steps of whole rollouts and of evaluations, as far as a time limit bounds them."""
    settings, asked = trainer.settings, trainer.settings.steps - trainer.steps
    limit = trainer.components.collector.slots.vec_env.time_limit
    per_slot, every = _steps_per_rollout(settings), settings.evaluates_every()
    if asked <= 0:
        return
    rollout = settings.n_envs * (per_slot or limit or 1)
    training = math.ceil(asked / rollout) * rollout if per_slot else asked + rollout - 1
    smallest = rollout if per_slot else settings.n_envs
    count = has_final_evaluation + (math.ceil(asked / max(every, smallest)) if every else 0)
    episodes = count * settings.n_eval_episodes
    evaluating = episodes * (trainer.evaluator.time_limit or limit or 0)
    total = training + evaluating
    if total <= max(_FACTOR * asked, asked + _EXCESS):
        return

    parts, remedies = [f"{training:,} to train"], []
    if training > asked:
        parts[0] += f", in whole rollouts of {'' if per_slot else 'up to '}{rollout:,}"
        has_n_steps = getattr(settings, "n_steps", None) == per_slot is not None
        remedies += ["n_envs", "n_steps"] if has_n_steps else ["n_envs"]
    if episodes:
        size = f"up to {evaluating:,}" if evaluating else "more"
        parts.append(f"{size} for {episodes:,} episodes of evaluation")
        remedies.append("n_eval_episodes")
    log.warning(
        "steps asks for %s env steps, and this run may take %s: %s. To take fewer, lower %s%s",
        *(f"{asked:,}", f"{total:,}", ", and ".join(parts), " or ".join(remedies)),
        ", or raise eval_freq" if every else "",
    )


def _steps_per_rollout(settings: Settings) -> int | None:
    """Return the steps of each slot in a rollout, or None if a rollout has whole episodes."""
    if type(settings).steps_per_rollout is not Settings.steps_per_rollout:
        return settings.steps_per_rollout()
    # An algorithm need not declare the length, but it usually has one of these options for it.
    lengths = [getattr(settings, name, None) for name in ("train_freq", "n_steps")]
    return next((length for length in lengths if isinstance(length, int)), None)
