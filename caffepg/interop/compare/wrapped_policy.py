"""Wraps `policy.to_torch()` as a policy, for a net that Stable-Baselines3 cannot build."""

from __future__ import annotations

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

import caffepg
from caffepg.config.options import switched_off
from caffepg.config.settings import AgentSettings

OPTIONS_OF_THE_NET = (
    *("seed", "net", "critic_net", "blobs", "weights", "net_arch", "activation"),
    *("ortho_init", "pytorch_init", "log_std_init", "env_kwargs", "wrappers", "frame_stack"),
)
UNSCALED = switched_off(AgentSettings)  # Stable-Baselines3's own wrapper does any normalising.


def for_run(env: str, options: dict[str, Any]) -> tuple[torch.nn.Module, Any]:
    """Return the net with the initial parameters of caffepg's run, and the observation space."""
    given = {name: options[name] for name in OPTIONS_OF_THE_NET}
    with caffepg.Agent(env, n_envs=1, **UNSCALED, **given) as agent:
        model = agent.policy.model
    if model.recurrent_state or options["use_sde"]:
        raise SystemExit("a net of your own cannot be compared if it is recurrent or has use_sde")
    return agent.policy.to_torch(), model.observations.space


class WrappedPolicy(ActorCriticPolicy):
    def __init__(self, *arguments: Any, net_and_space: tuple[Any, Any], **more: Any) -> None:
        # `_build` needs the net, but before Module.__init__ only a tuple may hold a module.
        self._given = net_and_space
        super().__init__(*arguments, **more)

    def _build(self, lr_schedule: Any) -> None:
        self.net, self.raw_space = self._given
        learnt = [param for param in self.net.parameters() if param.requires_grad]
        self.optimizer = self.optimizer_class(learnt, lr=lr_schedule(1), **self.optimizer_kwargs)

    def _distribution_and_values(self, obs: Any) -> tuple[Any, torch.Tensor]:
        outputs = self.net(raw_obs(self.raw_space, obs))
        names = ["logits"] if "logits" in outputs else ["mean", "log_std"]
        given = [outputs[name] for name in names]
        if isinstance(
            self.action_space, spaces.MultiBinary
        ):  # Stable-Baselines3 has one logit per bit.
            given = [given[0][:, 1::2] - given[0][:, ::2]]
        return self.action_dist.proba_distribution(*given), outputs["value"]

    def forward(self, obs: Any, deterministic: bool = False) -> Any:
        distribution, values = self._distribution_and_values(obs)
        actions = distribution.get_actions(deterministic)
        shaped = actions.reshape(-1, *self.action_space.shape)
        return shaped, values, distribution.log_prob(actions)

    def evaluate_actions(self, obs: Any, actions: torch.Tensor) -> Any:
        distribution, values = self._distribution_and_values(obs)
        return values, distribution.log_prob(actions), distribution.entropy()

    def get_distribution(self, obs: Any) -> Any:
        return self._distribution_and_values(obs)[0]

    def predict_values(self, obs: Any) -> torch.Tensor:
        return self._distribution_and_values(obs)[1]


def raw_obs(space: Any, obs: Any) -> Any:
    """Undo Stable-Baselines3's move of an image's channels to the front."""
    if isinstance(space, spaces.Dict):
        return {key: raw_obs(part, obs[key]) for key, part in space.items()}
    was_moved = is_image_space(space) and not is_image_space_channels_first(space)
    return obs.permute(0, 2, 3, 1) if was_moved else obs
