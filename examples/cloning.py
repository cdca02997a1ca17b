"""Behaviour cloning, step by step: python examples/cloning.py

The teacher's log-likelihood is −Σ w log π(a|s) with every weight 1.
"""

import gymnasium as gym
import numpy as np

import caffepg

ENV = "CartPole-v1"


def teacher(obs: np.ndarray) -> int:
    """Push the cart to where the pole is falling."""
    position, speed, angle, spin = obs
    return int(0.02 * position + 0.1 * speed + 2 * angle + spin > 0)


# Demonstrations. One action in three is random, so that they show how to recover too.
env, rng = gym.make(ENV), np.random.default_rng(0)
obs, _ = env.reset(seed=0)
observations, actions = [], []
for _ in range(5000):
    observations.append(obs)
    actions.append(teacher(obs))
    action = rng.integers(2) if rng.random() < 1 / 3 else actions[-1]
    obs, _, terminated, truncated, _ = env.step(action)
    if terminated or truncated:
        obs, _ = env.reset()

with caffepg.Agent(ENV, outputs=("policy",), batch_size=64, learning_rate=1e-3) as agent:
    samples = agent.samples(observations, actions)
    for epoch in range(10):
        for batch in agent.batches(samples):
            batch.backward(np.ones(len(batch.rows)))
            agent.step()
        print(f"epoch {epoch}: mean log-likelihood {agent.log_probs(samples).mean():.3f}")
    agent.save("runs/clone")

print("the clone's mean return:", caffepg.evaluate(caffepg.load("runs/clone"), ENV).mean())
