"""Settings that are allowed, and that would most likely learn nothing on this env."""

from __future__ import annotations

from caffepg.agent.model import Model
from caffepg.config.settings import AgentSettings
from caffepg.errors import log
from caffepg.spaces.actions import BoxActions
from caffepg.spaces.composite import CompositeActions

_REACH = 2  # of the first actions, which are standard normal


def about(settings: AgentSettings, model: Model) -> None:
    actions = model.actions
    for part in actions.parts.values() if isinstance(actions, CompositeActions) else [actions]:
        if type(part) is not BoxActions or part.squash:
            continue
        if ((part.low >= _REACH) | (part.high <= -_REACH)).any():
            log.warning(
                "the policy starts with actions near 0, which %s clips to one value. Set squash, "
                "or wrap the env in RescaleAction",
                part.space,
            )
    if settings.sequence_length and not model.recurrent_state:
        log.warning("sequence_length is ignored, since the net has no recurrent layer")
    has_sde = "sde" in model.outputs.describe().get("distributions", {}).values()
    if settings.sde_sample_freq > 0 and not has_sde:
        log.warning("sde_sample_freq is ignored, since use_sde is not set")
    if settings.clip_reward and settings.normalize_reward:
        log.warning(
            "clip_reward clips the env's own rewards, before normalize_reward scales them. Leave "
            "it out to clip as Stable-Baselines3 does: at 10, after the scaling"
        )
