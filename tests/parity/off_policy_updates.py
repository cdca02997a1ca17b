"""Records a few updates of Stable-Baselines3's off-policy algorithms, for caffepg to repeat.

Each model's own `learn` and `train` run. Only their random numbers are fed in.
"""

from __future__ import annotations

import functools
from typing import Any, Iterator, NamedTuple
from unittest import mock

import gymnasium as gym
import numpy as np
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.parity.losses import Case
from tests.parity.updates import follow_caffes_epsilon

BOX = gym.spaces.Box(*np.array([[-1, 0.5], [3, 1]], np.float32))
SLOTS, STEPS = 2, 48
# There are four updates of three gradient steps each, and the buffer wraps round before the third.
_SCHEDULE = {"buffer_size": 32, "learning_starts": 16, "train_freq": 4, "gradient_steps": 3}
_SHARED = {**_SCHEDULE, "batch_size": 24, "gamma": 0.9, "tau": 0.3, "learning_rate": 0.01}
# Adam hides the size of a gradient, and SGD shows it.
_SGD = {"solver": "sgd", "learning_rate": 0.05, "n_steps": 3}
_DQN = {"target_update_interval": 6, "max_grad_norm": 0.3}


class Setup(NamedTuple):
    options: dict[str, Any]
    noise_scale: tuple[float, float] = (1, 1)  # for each entry of the action
    log_std_bias: tuple[float, float] | None = None


# Stable-Baselines3's log π is inexact where tanh saturates, which smaller noise avoids. At a
# log_std of -20 float32 rounds its noise away, so that entry is given none.
SETUPS = {
    "sac": Setup({}, (0.4, 0.4)),
    "sac SGD 3-step": Setup({**_SGD, "ent_coef": 0.2, "target_update_interval": 3}, (0.4, 0.4)),
    "sac at both limits of log_std": Setup(
        {"ent_coef": "auto_0.1", "target_entropy": -1.0, "learning_rate": 0.003},
        (0.05, 0),
        (2, -20),
    ),
    "sac with tanh saturated": Setup({}, log_std_bias=(1, 1)),
    "tqc": Setup({"top_quantiles_to_drop_per_net": 3}, (0.4, 0.4)),
    "tqc SGD 3-step": Setup({**_SGD, "ent_coef": 0.2, "target_update_interval": 3}, (0.4, 0.4)),
    "td3": Setup({"target_policy_noise": 0.6, "target_noise_clip": 0.9}),
    "td3 SGD 3-step": Setup({**_SGD, "target_policy_noise": 0.6, "target_noise_clip": 0.9}),
    "ddpg": Setup({}),
    "ddpg SGD 3-step": Setup(_SGD),
    "dqn": Setup(_DQN),
    "dqn SGD 3-step": Setup({**_DQN, **_SGD}),
    "dqn double": Setup({**_DQN, "double_q": True}),
}


class RandomEnv(gym.Env):
    """Gives random observations and rewards, and records them. Episodes end in all three ways."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    _ENDS = ((True, False), (False, True), (True, True), (False, True))

    def __init__(self, slot: int, action_space: gym.Space) -> None:
        self.action_space, self._rng = action_space, np.random.default_rng(slot)
        self._length, self._obs = 5 + slot, np.zeros(3, np.float32)
        self.steps: list[tuple[Any, ...]] = []

    def reset(self, **_: Any) -> Any:
        self._obs = self._rng.standard_normal(3, np.float32)
        return self._obs, {}

    def step(self, action: Any) -> Any:
        episode, step = divmod(len(self.steps) + 1, self._length)
        flags = (False, False) if step else self._ENDS[episode - 1]
        obs, reward = self._obs, float(1.5 * self._rng.standard_normal(1, np.float32)[0])
        self._obs = self._rng.standard_normal(3, np.float32)
        self.steps.append((obs, np.array(action), self._obs, reward, *flags))
        return self._obs, reward, *flags, {}


class DoubleDQN(sb3.DQN):
    """Adds the target of van Hasselt et al. (2016), which Stable-Baselines3 does not have."""

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        for _ in range(gradient_steps):
            obs, actions, next_obs, terminated, rewards, _ = self.replay_buffer.sample(batch_size)
            best = self.q_net(next_obs).argmax(1, keepdim=True)
            following = self.q_net_target(next_obs).gather(1, best).detach()
            targets = rewards + self.gamma * (1 - terminated) * following
            self.policy.optimizer.zero_grad()
            torch.nn.functional.huber_loss(self.q_net(obs).gather(1, actions), targets).backward()
            torch.nn.utils.clip_grad_norm_(self.q_net.parameters(), self.max_grad_norm)
            self.policy.optimizer.step()


def _nets(model: Any) -> dict[str, tuple[Any, list[str]]]:
    """Return each of the model's nets, with caffepg's names for its linear layers."""
    if isinstance(model, sb3.DQN):
        names = ["fc1", "fc2", "q"]
        return {"policy": (model.q_net, names), "target": (model.q_net_target, names)}
    actor = ["pi_fc1", "pi_fc2", "mean", *["log_std"] * (not isinstance(model, sb3.TD3))]
    critic = [f"q{k}/{x}" for k in range(model.critic.n_critics) for x in ("q_fc1", "q_fc2", "q")]
    nets = {"policy": (model.actor, actor), "critic": (model.critic, critic)}
    nets["target_critic"] = model.critic_target, critic
    if isinstance(model, sb3.TD3):
        nets["target_actor"] = model.actor_target, actor
    return nets


def _params(model: Any, when: str) -> dict[str, np.ndarray]:
    params: dict[str, Any] = {}
    for role, (net, layers) in _nets(model).items():
        names = [f"{when}/{role}/{layer}.{index}" for layer in layers for index in (0, 1)]
        assert len(names) == len(list(net.parameters()))
        params.update(zip(names, net.parameters()))
    if getattr(model, "log_ent_coef", None) is not None:
        params[f"{when}/temperature/scalar.0"] = model.log_ent_coef
    return {name: value.detach().numpy().copy() for name, value in params.items()}


def _model(algorithm: str, options: dict[str, Any], log_std_bias: Any) -> Any:
    """Return a model whose target nets differ from the nets that they follow."""
    options = dict(options)
    policy: dict[str, Any] = {"net_arch": [16, 16]}
    is_sgd = options.pop("solver", None) == "sgd"
    if is_sgd:
        policy["optimizer_class"] = torch.optim.SGD
    kind = getattr(sb3_contrib if algorithm == "tqc" else sb3, algorithm.upper())
    if options.pop("double_q", False):
        kind = DoubleDQN
    space = gym.spaces.Discrete(3) if algorithm == "dqn" else BOX
    envs = DummyVecEnv([functools.partial(RandomEnv, slot, space) for slot in range(SLOTS)])
    model = kind("MlpPolicy", envs, seed=0, policy_kwargs=policy, **options)

    with torch.no_grad():
        for role, (net, _) in _nets(model).items():
            for param in net.parameters() if role.startswith("target") else ():
                param += 0.4 * torch.randn_like(param)
        if log_std_bias:
            model.actor.log_std.bias[:] = torch.tensor(log_std_bias)
    owners = [model.policy] if algorithm == "dqn" else [model.actor, model.critic]
    optimizers = [getattr(model, "ent_coef_optimizer", None), *(x.optimizer for x in owners)]
    for optimizer in [x for x in optimizers if x and not is_sgd]:
        optimizer.register_step_pre_hook(functools.partial(follow_caffes_epsilon, 1e-8))
    return model


def record(algorithm: str, options: dict[str, Any], setup: Setup) -> dict[str, np.ndarray]:
    """Return the transitions, the random numbers, and the parameters before and after learning."""
    model, rng = _model(algorithm, options, setup.log_std_bias), np.random.default_rng(0)
    integers, noise, train = [], [], model.train

    def randint(low: int, high: int, size: Any) -> np.ndarray:
        integers.append(rng.integers(low, high, size))
        return integers[-1]

    def normal_(tensor: torch.Tensor, mean: float = 0, std: float = 1) -> torch.Tensor:
        noise.append(np.float32(setup.noise_scale * rng.standard_normal(tensor.shape)))
        return tensor.copy_(mean + std * torch.tensor(noise[-1]))

    def fed_train(**arguments: Any) -> None:
        with mock.patch("numpy.random.randint", randint), mock.patch(
            "torch.Tensor.normal_", normal_
        ):
            train(**arguments)

    arrays = _params(model, "before")
    with mock.patch.object(model, "train", fed_train):
        model.learn(STEPS)
    arrays.update(_params(model, "after"))
    for index, name in enumerate(
        ("obs", "actions", "next_obs", "rewards", "terminated", "truncated")
    ):
        by_env = [[step[index] for step in env.steps] for env in model.env.envs]
        arrays[name] = np.swapaxes(by_env, 0, 1)
    # For each batch, the buffer draws the positions in its ring and then the slots.
    arrays["positions"], arrays["slots"] = np.array(integers[::2]), np.array(integers[1::2])
    if algorithm != "dqn":
        arrays["bounds"] = np.array([BOX.low, BOX.high])
        arrays["final_actions"] = model.predict(arrays["obs"][:, 0], deterministic=True)[0]
    if algorithm in ("sac", "tqc", "td3"):  # DDPG draws noise too, but it clips it to zero.
        arrays["noise"] = np.array(noise)
    return arrays


def cases() -> Iterator[Case]:
    for name, setup in SETUPS.items():
        options = {**_SHARED, **setup.options}
        yield name, options, record(name.split()[0], options, setup)
