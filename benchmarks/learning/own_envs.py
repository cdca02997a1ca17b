"""Three tasks as users write them, in physical units, and a wrapper that gives them other units."""

from __future__ import annotations

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

STEPS = 50


class Task(gym.Env):
    """A task with a Box of actions. `choices` are the actions of its discrete form."""

    choices: list[list[float]]
    state: np.ndarray

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.state = self.start()
        return self.state.copy(), {}

    def step(self, action: Any) -> Any:
        reward, terminated = self.advance(action)
        return self.state.copy(), float(reward), bool(terminated), False, {}

    def start(self) -> np.ndarray:
        raise NotImplementedError

    def advance(self, action: Any) -> tuple[float, bool]:
        raise NotImplementedError


class Dock(Task):
    """Bring a cart to rest at 5,000 mm. The action is a push of up to 15 mm per step."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-15, 15, (1,))
    choices = [[-15], [0], [15]]

    def start(self) -> np.ndarray:
        return np.array([5000 + self.np_random.uniform(-1000, 1000), 0])

    def advance(self, action: Any) -> tuple[float, bool]:
        self.state[1] = 0.9 * self.state[1] + action[0]
        self.state[0] += self.state[1]
        return -abs(self.state[0] - 5000) / 1000, False


class Heater(Task):
    """Hold a room at its set point, in kelvin, with up to 2,000 W. The cost is in euros."""

    observation_space = gym.spaces.Box(250, 330, (3,), np.float64)  # room, set point, outside
    action_space = gym.spaces.Box(0, 2000, (1,))
    choices = [[0], [1000], [2000]]

    def start(self) -> np.ndarray:
        return self.np_random.uniform([286, 289, 275], [300, 297, 285])

    def advance(self, action: Any) -> tuple[float, bool]:
        room, set_point, outside = self.state
        self.state[0] = room + 0.1 * (outside - room) + action[0] / 700
        return -0.2 * abs(self.state[0] - set_point) - 2e-5 * action[0], False


class Pointer(Task):
    """Move a pointer to within 40 pixels of a target. The action is a move of up to 30 pixels."""

    observation_space = gym.spaces.Box(0, 512, (4,), np.float64)  # pointer and target
    action_space = gym.spaces.Box(-30, 30, (2,))
    choices = [[-30, 0], [30, 0], [0, -30], [0, 30]]

    def start(self) -> np.ndarray:
        return self.np_random.uniform(0, 512, 4)

    def advance(self, action: Any) -> tuple[float, bool]:
        self.state[:2] = np.clip(self.state[:2] + action, 0, 512)
        distance = np.hypot(*(self.state[:2] - self.state[2:]))
        return -distance, distance < 40


class Units(NamedTuple):
    """Each number x becomes factor × x + offset. The entries of an observation take turns."""

    factors: list[float]
    offsets: list[float]
    action_factor: float
    action_offset: float
    reward_factor: float


TASKS = {"Dock": Dock, "Heater": Heater, "Pointer": Pointer}
UNITS = {
    "ordinary": Units([1], [0], 1, 0, 1),
    "× 1e-3": Units([1e-3], [10], 1e-3, 1, 1e-3),
    "× 1e4": Units([1e4], [-3e7], 1e4, 5e5, 1e4),
    "mixed": Units([30, 1e-3, 1e4], [101_325, 0, 1e9], 0.1, -200, 100),
}


class InUnits(gym.Wrapper):
    """A task in other units, with Discrete actions if `is_discrete`."""

    def __init__(self, task: Any, units: Units, is_discrete: bool) -> None:
        super().__init__(task)
        self._units = units
        self._choices = np.array(task.choices, float) if is_discrete else None
        seen, taken = task.observation_space, task.action_space
        self._factors = np.resize(units.factors, seen.shape)
        self._offsets = np.resize(units.offsets, seen.shape)
        self.observation_space = gym.spaces.Box(
            self._seen(seen.low), self._seen(seen.high), dtype=np.float64
        )
        bounds = np.array([taken.low, taken.high]) * np.float32(units.action_factor)
        self.action_space = gym.spaces.Box(*(bounds + np.float32(units.action_offset)))
        if is_discrete:
            self.action_space = gym.spaces.Discrete(len(task.choices))

    def _seen(self, obs: np.ndarray) -> np.ndarray:
        return obs * self._factors + self._offsets

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        obs, info = self.env.reset(seed=seed)
        return self._seen(obs), info

    def step(self, action: Any) -> Any:
        units = self._units
        if self._choices is None:
            action = (np.asarray(action, float) - units.action_offset) / units.action_factor
        else:
            action = self._choices[action]
        obs, reward, *rest = self.env.step(action)
        return (self._seen(obs), float(reward) * units.reward_factor, *rest)


def make(task: str, units: str, is_discrete: bool) -> gym.Env:
    return gym.wrappers.TimeLimit(InUnits(TASKS[task](), UNITS[units], is_discrete), STEPS)
