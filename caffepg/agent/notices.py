"""Settings that are allowed, and that would most likely learn nothing on this env."""

from __future__ import annotations

from caffepg.config.settings import AgentSettings
from caffepg.envs.actions import Actions, Continuous
from caffepg.errors import log

_REACH = 2  # of the first actions, which are standard normal


def about(settings: AgentSettings, actions: Actions) -> None:
    if isinstance(actions, Continuous) and not actions.squash:
        is_out_of_reach = (actions.low >= _REACH) | (actions.high <= -_REACH)
        if is_out_of_reach.any():
            log.warning(
                "the policy starts with actions near 0, which %s clips to one value. Set squash, "
                "or wrap the env in RescaleAction",
                actions.space,
            )
    if settings.clip_reward and settings.normalize_reward:
        log.warning(
            "clip_reward clips the env's own rewards, before normalize_reward scales them. Leave "
            "it out to clip as Stable-Baselines3 does: at 10, after the scaling"
        )
