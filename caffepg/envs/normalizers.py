"""Normalises observations and rewards, with the constants of Stable-Baselines3's VecNormalize."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import numpy as np

from caffepg.estimators.returns import discounted_sums
from caffepg.spaces.observations import Inputs, Observations

CLIP, EPSILON = 10.0, 1e-8

Allreduce = Callable[[np.ndarray], np.ndarray]  # It sums an array over all processes.


class RunningMeanStd:
    """Keeps a running mean and variance as sums, which can be added across processes.

    The sums are of offsets from `origin`, a point near the data, so that they lose no precision
    when the mean is large.
    """

    def __init__(self, size: int) -> None:
        self.origin = np.zeros(size)
        self.sums = np.zeros((3, size))  # the sums of 1, x − origin and (x − origin)²
        self._merged = self.sums.copy()

    def add(self, rows: np.ndarray) -> None:
        offsets = rows - self.origin
        sums = self.sums
        sums[0] += len(rows)
        sums[1] += np.add.reduce(offsets)
        sums[2] += np.add.reduce(offsets * offsets)

    def merge(self, allreduce: Allreduce) -> None:
        """Add the rows that the other processes have added since the last call."""
        self.sums = self._merged + allreduce(self.sums - self._merged)
        self._merged = self.sums.copy()

    def mean_and_scale(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and 1 / standard deviation. Before any data they are 0 and 1."""
        count = self.sums[0, 0]
        if not count:
            return self.origin, np.ones_like(self.origin)
        offset, square = self.sums[1:] / count
        return self.origin + offset, 1 / np.sqrt(np.abs(square - offset * offset) + EPSILON)

    @staticmethod
    def state_with(mean: Any, variance: Any, count: float) -> dict[str, Any]:
        """Return the `state` that `count` rows with this mean and variance would leave."""
        origin, squares = np.ravel(mean), count * np.ravel(variance)
        sums = np.stack([np.full_like(squares, count), np.zeros_like(squares), squares])
        return {"origin": origin.tolist(), "sums": sums.tolist()}

    def state(self) -> dict[str, Any]:
        return {"origin": self.origin.tolist(), "sums": self.sums.tolist()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.origin, self.sums = np.array(state["origin"]), np.array(state["sums"])
        self._merged = self.sums.copy()


class ObservationNormalizer:
    """Computes clip((obs − mean) / std) for each input that holds neither images nor indices.

    Calling the normaliser does not change its statistics. `observe` does.
    """

    def __init__(self, observations: Observations, clip: float = CLIP) -> None:
        self.clip = clip
        left_alone = {*observations.images, *observations.indices}
        self._shapes = {n: s for n, s in observations.shapes.items() if n not in left_alone}
        self._moments = {name: RunningMeanStd(int(np.prod(s))) for name, s in self._shapes.items()}
        self.affine: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # mean and scale, as float32
        self._refresh()

    def __call__(self, inputs: Inputs) -> Inputs:
        result, limit = dict(inputs), self.clip
        for name, (mean, scale) in self.affine.items():
            scaled = (inputs[name] - mean) * scale
            result[name] = np.minimum(np.maximum(scaled, -limit, out=scaled), limit, out=scaled)
        return result

    @property
    def is_fresh(self) -> bool:
        """Whether the normaliser has observed nothing yet."""
        return not any(moments.sums[0, 0] for moments in self._moments.values())

    def centre(self, inputs: Inputs, allreduce: Allreduce) -> None:
        """Take the mean of the first observations of all processes as the origin of the sums."""
        for name, moments in self._moments.items():
            rows = inputs[name].reshape(len(inputs[name]), -1)
            total = allreduce(rows.sum(0, dtype=float))
            moments.origin = total / allreduce(np.full(1, float(len(rows))))

    def observe(self, inputs: Inputs, skip: list[int]) -> None:
        """Add a batch of observations to the statistics, except for the rows `skip`."""
        for name, moments in self._moments.items():
            rows = inputs[name].reshape(len(inputs[name]), -1)
            moments.add(np.delete(rows, skip, 0) if skip else rows)
        self._refresh()

    def merge(self, allreduce: Allreduce) -> None:
        for moments in self._moments.values():
            moments.merge(allreduce)
        self._refresh()

    def _refresh(self) -> None:
        for name, shape in self._shapes.items():
            both = np.array(self._moments[name].mean_and_scale(), np.float32).reshape(2, *shape)
            self.affine[name] = (both[0], both[1])

    def state(self) -> dict[str, Any]:
        return {name: moments.state() for name, moments in self._moments.items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Load the statistics. An input that `state` lacks is not normalised from then on."""
        self._shapes = {name: self._shapes[name] for name in state}
        self._moments, self.affine = {name: self._moments[name] for name in state}, {}
        for name, moments in self._moments.items():
            moments.restore(state[name])
        self._refresh()


class RewardNormalizer:
    """Divides rewards by the standard deviation of the discounted return so far."""

    def __init__(self, gamma: float) -> None:
        self._gamma, self.moments, self.factor = gamma, RunningMeanStd(1), 1.0

    def running_returns(
        self, rewards: np.ndarray, starts: np.ndarray, carried: np.ndarray
    ) -> np.ndarray:
        """Return R = γ R + r along episode segments, which begin at `starts` with R = `carried`."""
        terms, discounts = rewards.copy(), np.full(len(rewards), self._gamma)
        terms[starts] += self._gamma * carried
        discounts[starts] = 0
        return discounted_sums(terms[::-1], discounts[::-1])[::-1]

    def __call__(
        self, rewards: np.ndarray, returns: np.ndarray, allreduce: Allreduce
    ) -> np.ndarray:
        self.moments.add(returns[:, None])
        self.moments.merge(allreduce)
        self.factor = float(self.moments.mean_and_scale()[1][0])
        return self.scaled(rewards)

    def scaled(self, rewards: np.ndarray) -> np.ndarray:
        """Normalise rewards without changing the statistics."""
        return (rewards * self.factor).clip(-CLIP, CLIP)

    def restore(self, state: Mapping[str, Any]) -> None:
        self.moments.restore(state)
        self.factor = float(self.moments.mean_and_scale()[1][0])
