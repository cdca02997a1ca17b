"""CartPole and Pendulum without their velocities, which a policy then has to remember its way to.

caffepg train --config examples/cartpole_no_velocity.yaml
"""

from __future__ import annotations

import gymnasium as gym
import numpy as np


def make(env_id: str, shown: list[int]) -> gym.Env:
    """The hidden values are 0, as in RL Baselines3 Zoo's envs of these names."""
    env = gym.make(env_id)
    mask = np.array(shown, np.float32)
    return gym.wrappers.TransformObservation(env, lambda obs: obs * mask, env.observation_space)


gym.register("CartPoleNoVel-v1", make, kwargs={"env_id": "CartPole-v1", "shown": [1, 0, 1, 0]})
gym.register("PendulumNoVel-v1", make, kwargs={"env_id": "Pendulum-v1", "shown": [1, 1, 0]})
