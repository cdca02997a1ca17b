"""Wraps PyTorch copies of caffepg's nets as policies for SAC, TD3, DDPG and DQN."""

from __future__ import annotations

import copy
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.dqn import policies as dqn
from stable_baselines3.sac import policies as sac
from stable_baselines3.td3 import policies as td3

from caffepg.interop.compare.wrapped_policy import OPTIONS_OF_THE_NET, UNSCALED, raw_obs
from caffepg.interop.portable.in_torch import TorchNet
from caffepg.interop.portable.program import PortablePolicy
from caffepg.training.opening import in_memory


class Copies(NamedTuple):
    policy: torch.nn.Module
    critic: torch.nn.Module | None
    raw_space: Any


def for_run(algorithm: str, env: str, options: dict[str, Any]) -> Copies:
    """Return the nets with the initial parameters of caffepg's run."""
    given = {name: options[name] for name in (*OPTIONS_OF_THE_NET, "n_critics") if name in options}
    with in_memory(algorithm, env, buffer_size=1, **UNSCALED, **given) as trainer:
        policy, critic = trainer.agent.policy, vars(trainer.algorithm).get("critic")
    observations = policy.model.observations
    if critic:
        # A critic takes its observations as the policy does, so the same conversion serves it.
        params = critic.params()
        model: Any = SimpleNamespace(
            graph=critic.graph, params=params, observations=observations, normalizer=None
        )
        critic = TorchNet(PortablePolicy(model, ["q"]), params)
    return Copies(policy.to_torch(), critic, observations.space)


class _Net(torch.nn.Module):
    """Holds a new copy of a net, and gives it observations in the form that the env has."""

    def __init__(self, net: Any, raw_space: Any) -> None:
        super().__init__()
        self.net, self.raw_space = copy.deepcopy(net), raw_space

    def forward(self, obs: Any, action: Any = None) -> dict[str, torch.Tensor]:
        return self.net(raw_obs(self.raw_space, obs), action=action)


class _GaussianActor(sac.Actor):
    def get_action_dist_params(self, obs: Any) -> Any:
        outputs = self.net(obs)
        return outputs["mean"], outputs["log_std"].clamp(sac.LOG_STD_MIN, sac.LOG_STD_MAX), {}


class _DeterministicActor(td3.Actor):
    def forward(self, obs: Any) -> torch.Tensor:
        return self.net(obs)["mean"].tanh()


class _QNetwork(dqn.QNetwork):
    def forward(self, obs: Any) -> torch.Tensor:
        return self.net(obs)["q"]


class _Critic(BaseModel):
    def forward(self, obs: Any, actions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return self.net(obs, actions)["q"].split(1, dim=1)

    def q1_forward(self, obs: Any, actions: torch.Tensor) -> torch.Tensor:
        return self(obs, actions)[0]


class _Wrapped:
    """Replaces the methods with which a policy makes its nets. `head` is the class that acts."""

    head: Any
    observation_space: Any
    action_space: Any

    def __init__(self, *arguments: Any, copies: Copies, **more: Any) -> None:
        self._copies = copies
        super().__init__(*arguments, **more)

    def make_actor(self, features_extractor: Any = None) -> Any:
        # The class builds a tiny layer of its own, which is never used.
        unused = {"features_extractor": torch.nn.Identity(), "features_dim": 1, "net_arch": []}
        actor = self.head(self.observation_space, self.action_space, **unused)
        actor.net = _Net(self._copies.policy, self._copies.raw_space)
        return actor

    make_q_net = make_actor

    def make_critic(self, features_extractor: Any = None) -> Any:
        critic = _Critic(self.observation_space, self.action_space)
        critic.net = _Net(self._copies.critic, self._copies.raw_space)
        return critic


class _SACPolicy(_Wrapped, sac.SACPolicy):
    head = _GaussianActor


class _TD3Policy(_Wrapped, td3.TD3Policy):
    head = _DeterministicActor


class _DQNPolicy(_Wrapped, dqn.DQNPolicy):
    head = _QNetwork


POLICIES = {"sac": _SACPolicy, "td3": _TD3Policy, "ddpg": _TD3Policy, "dqn": _DQNPolicy}
