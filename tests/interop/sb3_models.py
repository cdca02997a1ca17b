"""Makes models of Stable-Baselines3. Without that library, importing this skips a test file."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.helpers import Lazy

sb3, torch = Lazy("stable_baselines3"), Lazy("torch")
vec = Lazy("stable_baselines3.common.vec_env")
BOX = spaces.Box(np.float32([-1, 0]), np.float32([1, 3]))


def named_env(name):
    return vec.DummyVecEnv([lambda: gym.make(name, max_episode_steps=20)])


def perturbed(model):
    with torch.no_grad():
        for param in model.policy.parameters():
            param += 0.5 * torch.randn_like(param) / np.sqrt(np.prod(param.shape[1:]))
    return model


def model_of(env, algorithm="PPO", policy="MlpPolicy", use_sde=False, **more):
    model = getattr(sb3, algorithm)(policy, env, seed=0, use_sde=use_sde, policy_kwargs=more)
    return perturbed(model)


def replaying(algorithm, env, policy="MlpPolicy", net_arch=(7, 5), options=(), **more):
    options = {"seed": 0, "buffer_size": 1, **dict(options)}
    more["net_arch"] = net_arch if isinstance(net_arch, dict) else list(net_arch)
    return perturbed(getattr(sb3, algorithm)(policy, env, policy_kwargs=more, **options))
