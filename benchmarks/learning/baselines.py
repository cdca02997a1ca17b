"""Describes and scores the baselines that the examples' policies have to beat."""

from __future__ import annotations

import functools
import itertools

import gymnasium as gym
import numpy as np

EPISODES = 1000


@functools.lru_cache(maxsize=None)
def sphere(episodes: int = EPISODES) -> tuple[str, float]:
    """Score random moves until the view's quality passes the best of ten thresholds."""
    env = gym.make("examples.sphere:Sphere-v0")

    def play(threshold: float, seed: int) -> float:
        (obs, _), rng, total, over = (
            env.reset(seed=seed),
            np.random.default_rng([seed, 1]),
            0.0,
            False,
        )
        while not over:
            aim = rng.uniform([-np.pi, -1], [np.pi, 1])
            obs, reward, over, _, _ = env.step({"aim": aim, "stop": [obs["aux"][0] >= threshold]})
            total += float(reward)
        return total

    thresholds = np.arange(10) / 10
    means = [np.mean([play(level, seed) for seed in range(episodes)]) for level in thresholds]
    return "a random search", float(np.max(means))


@functools.lru_cache(maxsize=None)
def sort() -> tuple[str, float]:
    """Score the answer that has each place's commonest digit over all prompts."""
    env = gym.make("examples.sort:Sort-v0")
    env.reset()
    digits, length = (
        int(env.get_wrapper_attr("action_space").n),
        len(env.get_wrapper_attr("prompt")),
    )
    answers = np.sort(list(itertools.product(range(digits), repeat=length)), axis=1)
    hits = [np.bincount(place).max() for place in answers.T]
    return "the best fixed answer", float(np.mean(hits) / len(answers))
