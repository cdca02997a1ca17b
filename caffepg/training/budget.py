"""Warns if a run will take far more env steps than its option `steps` says."""

from __future__ import annotations

import math

from caffepg.errors import log
from caffepg.training.trainer import Trainer

_FACTOR, _EXCESS = 2, 500  # A run gets the warning if it passes `steps` by both of these.


def warn_of_extra_steps(trainer: Trainer, has_final_evaluation: bool, per_slot: int | None) -> None:
    """Count the steps of whole rollouts and of evaluations, as far as a time limit bounds them.

    `per_slot` is the steps of each slot in the first rollout, or None if that has whole episodes.
    """
    settings = trainer.settings
    asked = settings.steps - trainer.steps
    limit = trainer.agent.vec_env.time_limit
    every = settings.evaluates_every()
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
