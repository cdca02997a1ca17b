"""Tiny envs whose right answers are known. `tests.toys:Name-v0` makes one in any process."""

import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import caffepg


class Toy(gym.Env):
    """An env with episodes of `length` steps. Subclasses override `observe` and `reward`."""

    observation_space = spaces.Box(-10, 10, (1,))
    action_space = spaces.Discrete(2)
    length, truncates = 1, False

    def __init__(self, **attributes):
        vars(self).update(attributes)
        self.received = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), self.info()

    def step(self, action):
        assert self.action_space.contains(action), action
        self.received.append(action)
        reward = self.reward(action)
        self.t += 1
        over = self.t >= self.length
        terminated, truncated = over and not self.truncates, over and self.truncates
        return self.observe(), reward, terminated, truncated, self.info()

    def observe(self):
        return np.array([self.t], np.float32)

    def reward(self, action):
        return 1.0

    def info(self):
        return {}


class Counter(Toy):
    """Shows 0, 1, 2, and ends on 3."""

    length = 3


class Bandit(Toy):
    pays = (0.0, 1.0)

    def reward(self, action):
        return self.pays[action]


class Sign(Toy):
    """Pays 1 for the action that matches the sign of the observation, less `centre`."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    length, centre = 4, 0.0

    def observe(self):
        self.x = self.np_random.choice([-1, 1]) * self.np_random.uniform(0.3, 1)
        return np.array([self.centre + self.x], np.float32)

    def reward(self, action):
        return float(action == (self.x > 0))


class Aim(Sign):
    """Pays for an action near 2 + x, in an asymmetric Box."""

    action_space = spaces.Box(0.5, 4, (1,))

    def reward(self, action):
        return -abs(float(action[0]) - 2 - self.x)


class Random(Toy):
    """Draws observations from any space, and gives rewards that depend on the action."""

    length = 5

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def reward(self, action):
        return float(np.sum(action))


class Masked(Random):
    """Masks one random action in each state, and raises an error if that action is taken."""

    action_space = spaces.Discrete(3)

    def observe(self):
        self.masked = int(self.np_random.integers(3))
        return super().observe()

    def mask(self):
        return (np.arange(3) != self.masked).astype(np.int8)

    def info(self):
        return {"action_mask": self.mask()}

    def reward(self, action):
        assert action != self.masked, "a masked action was taken"
        return float(action)


class MaskedByMethod(Masked):
    def info(self):
        return {}

    def action_masks(self):
        return self.mask().astype(bool)


class Ragged(Sign):
    """Has episodes of 1 to 12 steps, depending on their seed."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length, self.truncates = int(self.np_random.integers(1, 13)), self.x > 0
        return result


class Square(Toy):
    """Shows a picture with a bright square on its left or its right. The action must say which."""

    observation_space = spaces.Box(0, 255, (10, 10, 3), np.uint8)

    def observe(self):
        self.side, row = self.np_random.integers(2), self.np_random.integers(7)
        picture = np.zeros((10, 10, 3), np.uint8)
        picture[row : row + 3, 6 * self.side : 6 * self.side + 3, 0] = 255
        return picture

    def reward(self, action):
        return float(action == self.side)


class Failing(Sign):
    """Fails in the way `how` at its step number `at`. With `rank`, only that MPI rank fails."""

    how, at, rank = "raise", 30, None

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if len(self.received) == self.at and str(self.rank) in ("None", os.getenv("PMI_RANK")):
            if self.how == "raise":
                raise RuntimeError("the toy broke")
            if self.how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            obs, reward = (obs * np.nan, reward) if self.how == "obs" else (obs, np.nan)
        return (obs, reward, *rest)


class Recall(Toy):
    """Shows a sign once, and pays at the end for the action that matches it."""

    observation_space = spaces.Box(-1, 1, (2,))
    length = 4

    def observe(self):
        if self.t == 0:
            self.x = self.np_random.choice([-1, 1])
        return np.array([self.x * (self.t == 0), self.t == self.length - 1], np.float32)

    def reward(self, action):
        return float(self.t == self.length - 1 and action == (self.x > 0))


class Seam(Toy):
    """Pays for an angle near π, where the Box's two ends meet."""

    action_space = spaces.Box(-np.pi, np.pi, (1,))

    def reward(self, action):
        return float(np.cos(action[0] - np.pi))


class Parts(Sign):
    """Pays for three parts of an action, each of which has to follow the observation.

    The action mask forbids a `pick` of 0. The info has the reward for `stop` alone.
    """

    action_space = spaces.Dict(
        aim=spaces.Box(-np.pi, np.pi, (2,)), pick=spaces.Discrete(3), stop=spaces.MultiBinary(1)
    )
    stop_pay = 0.0

    def reward(self, action):
        assert action["pick"] != 0, "a masked action was taken"
        self.stop_pay = float(action["stop"][0] == (self.x > 0))
        aim_pay = -np.abs(action["aim"] - self.x).mean()
        return float(aim_pay + (action["pick"] == 1 + (self.x > 0)) + self.stop_pay)

    def info(self):
        return {"action_mask": {"pick": np.int8([0, 1, 1])}, "stop_pay": self.stop_pay}


class Reporting(Sign):
    """An episode's last info says whether its last action was right, and has its seed's parity."""

    right = False

    def reset(self, *, seed=None, options=None):
        self.odd, self.length = (seed or 0) % 2, (options or {}).get("length", type(self).length)
        return super().reset(seed=seed)

    def reward(self, action):
        self.right = super().reward(action) == 1
        return float(self.right) / 1000

    def info(self):
        return {"is_success": self.right, "fuel": 10 * self.t, "odd": self.odd, "name": "toy"}


class Token(Toy):
    """Pays for an action near the number that it shows."""

    observation_space, action_space = spaces.Discrete(3, start=1), spaces.Box(-4, 4, (1,))
    length = 3

    def observe(self):
        self.x = int(self.np_random.integers(1, 4))
        return self.x

    def reward(self, action):
        return -abs(float(action[0]) - self.x)


NEED_A_BOX = ("ddpg", "td3", "sac", "tqc")


class Walk(gym.Env):
    """A goal task. `observation` has a number that names the episode, and the step."""

    def __init__(self, terminates=False):
        box = spaces.Box(-np.inf, np.inf, (2,))
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = spaces.Dict(dict.fromkeys(keys, box))
        self.action_space = spaces.Box(-1, 1, (2,))
        if terminates:  # It takes only single goals, as that of Gymnasium-Robotics' mazes does.
            self.compute_terminated = lambda a, b, info: bool(np.linalg.norm(a - b) < 0.5)

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) >= 0.5)

    def _obs(self):
        values = ([self.name, self.steps], self.place, self.goal)
        return dict(zip(("observation", "achieved_goal", "desired_goal"), map(np.float32, values)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name, self.length = self.np_random.integers([0, 3], [10**6, 12])
        self.place, self.goal = self.np_random.uniform(-2, 2, (2, 2))
        self.steps = 0
        return self._obs(), {}

    def step(self, action):
        self.place = self.place + action
        self.steps += 1
        obs = self._obs()
        reward = float(self.compute_reward(obs["achieved_goal"], obs["desired_goal"], {}))
        terminated = hasattr(self, "compute_terminated") and reward == 0
        return obs, reward, terminated, self.steps >= self.length, {}


def id_for(algorithm):
    """Return the id of a toy whose actions suit a shipped algorithm."""
    return f"tests.toys:{'Aim' if algorithm in NEED_A_BOX else 'Sign'}-v0"


for toy in (
    *(Token, Reporting, Counter, Bandit, Sign, Aim, Masked),
    *(Ragged, Square, Failing, Recall, Seam, Parts),
):
    gym.register(f"{toy.__name__}-v0", toy)
gym.register("Walk-v0", Walk)


class Shortening(caffepg.Callback):
    """Halves CartPole's pole after each update. A stored run names this class."""

    length = 0.5

    def on_update(self, agent, metrics):
        self.length /= 2
        agent.envs.set_attr("length", self.length)

    def state(self):
        return self.length

    def restore(self, state):
        self.length = state
