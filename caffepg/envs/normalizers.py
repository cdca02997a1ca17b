"""Normalises observations and rewards. The constants are those of Stable-Baselines3."""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping

import numpy as np

from caffepg import tracing
from caffepg.estimators.returns import discounted_sums
from caffepg.spaces.observations import Inputs, Observations

CLIP, EPSILON = 10.0, 1e-8
_LARGEST_SHARE = 1e-3  # of a variance, that an ε may be
_ROUNDING = 2.0**-48  # A deviation below this share of the mean is the rounding of the sums.
_LEAST_VARIANCE = 1e-70  # The scale of a smaller variance would not fit into a float32.
_ALL = slice(None)
_FROZEN = 2.0**40  # A power of two leaves the mean and the variance exactly as they are.
_TINY = 1e-300  # It takes the place of a count of zero.

Allreduce = Callable[[np.ndarray], np.ndarray]  # It sums an array over all processes.


class RunningMeanStd:
    """Keeps a running mean and variance as sums, which can be added across processes.

    The sums are of offsets from `origin`, a point near the data, so that they lose no precision
    when the mean is large. All arrays change only in place, because recordings refer to them.
    """

    def __init__(self, size: int) -> None:
        self.origin = np.zeros(size)
        self.sums = np.zeros((3, size))  # the sums of 1, x − origin and (x − origin)²
        self._merged = self.sums.copy()

    def add(self, rows: np.ndarray, count: Any = None, columns: slice = _ALL) -> None:
        """Add rows of some `columns`. `count` leaves out rows that equal `origin`."""
        offsets = rows - tracing.live(self.origin[columns])
        sums = tracing.live(self.sums[:, columns])
        sums[0] += len(rows) if count is None else count
        sums[1] += offsets.sum(axis=0)
        sums[2] += (offsets * offsets).sum(axis=0)

    def merge(self, allreduce: Allreduce) -> None:
        """Add the rows that the other processes have added since the last call."""
        sums = tracing.live(self.sums)
        merged = tracing.live(self._merged)
        merged += tracing.call(allreduce, sums - merged)
        sums[...] = merged

    def reweigh(self, factor: float) -> None:
        self.sums *= factor
        self._merged *= factor

    @property
    def count(self) -> float:
        return self.sums[0].min()

    def mean_and_scale(self, has_fixed_epsilon: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and 1 / √(variance + ε). Before any data they are 0 and 1.

        A fixed ε would hide every deviation below 1e-4, so otherwise ε shrinks with the variance.
        The ε of an entry that has been constant grows with the entry's size. If all entries have
        been constant, as in a bandit, all but zeros become 1: only biases learn from zeros.
        """
        sums = tracing.live(self.sums)
        offset, square = sums[1:] / np.maximum(sums[0], _TINY)
        mean = tracing.live(self.origin) + offset
        variance = np.abs(square - offset * offset)
        scale = 1 / np.sqrt(variance + EPSILON)
        least = math.inf if has_fixed_epsilon else variance.min()
        tracing.call(_adjust, mean, scale, variance, least, sums[0, 0])
        return mean, scale

    @staticmethod
    def state_with(mean: Any, variance: Any, count: float) -> dict[str, Any]:
        """Return the `state` that `count` rows with this mean and variance would leave."""
        origin, squares = np.ravel(mean), count * np.ravel(variance)
        sums = np.stack([np.full_like(squares, count), np.zeros_like(squares), squares])
        return {"origin": origin.tolist(), "sums": sums.tolist()}

    def state(self) -> dict[str, Any]:
        return {"origin": self.origin.tolist(), "sums": self.sums.tolist()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.origin[...] = state["origin"]
        self.sums[...] = self._merged[...] = state["sums"]


def _adjust(
    mean: np.ndarray, scale: np.ndarray, variance: np.ndarray, least: float, count: float
) -> None:
    """Change `mean` and `scale` in place, in the rare cases that `mean_and_scale` describes."""
    if not count:
        scale.fill(1)
    elif least < EPSILON / _LARGEST_SHARE:
        is_constant = variance <= np.maximum((_ROUNDING * mean) ** 2, _LEAST_VARIANCE)
        if is_constant.all():
            size = np.maximum(np.abs(mean), 1)
            mean[...] = np.where(mean == 0, 0, mean - size)
            scale[...] = 1 / size
        else:
            of_constant = EPSILON * np.maximum(mean * mean, 1)
            of_others = np.minimum(_LARGEST_SHARE * variance, EPSILON)
            scale[...] = 1 / np.sqrt(variance + np.where(is_constant, of_constant, of_others))


class ObservationNormalizer:
    """Computes clip((obs − mean) / std) for each input that holds neither images nor indices.

    Calling the normaliser does not change its statistics. `observe` does.

    Attributes:
        clip: The limit of the results.
        has_fixed_epsilon: Whether it does exactly what Stable-Baselines3's VecNormalize does.
        goals: With hindsight replay, the input and the columns of the achieved goal and of the
            desired one. The first counts in the statistics of the second, whose place it will take.
        affine: The mean and 1 / std of each input, in that input's dtype.
    """

    def __init__(
        self, observations: Observations, clip: float = CLIP, has_fixed_epsilon: bool = True
    ) -> None:
        self.clip = clip
        self.has_fixed_epsilon = has_fixed_epsilon
        self.goals: tuple[tuple[str, slice], tuple[str, slice]] | None = None
        self._dtypes = observations.dtypes
        self._shapes = {name: observations.shapes[name] for name in observations.numeric_inputs}
        self._moments = {name: RunningMeanStd(int(np.prod(s))) for name, s in self._shapes.items()}
        self.affine: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._refresh()

    def __call__(self, inputs: Inputs) -> Inputs:
        result, limit = dict(inputs), self.clip
        for name, (mean, scale) in tracing.watch(self, "affine").items():
            scaled = (inputs[name] - tracing.live(mean)) * tracing.live(scale)
            np.minimum(np.maximum(scaled, -limit, out=scaled), limit, out=scaled)
            result[name] = scaled.astype(np.float32, copy=False)
        return result

    def for_observations(self, observations: Observations) -> ObservationNormalizer:
        """Return a copy for another converter of the same inputs."""
        other = ObservationNormalizer(observations, self.clip, self.has_fixed_epsilon)
        other.restore(self.state())
        return other

    @property
    def count(self) -> float:
        """The number of observations in the statistics."""
        return min((moments.count for moments in self._moments.values()), default=0)

    def freeze(self) -> None:
        """Give the statistics so much weight that no run's observations will move them."""
        for moments in self._moments.values():
            if moments.count < _FROZEN:
                moments.reweigh(_FROZEN)

    def centre(self, inputs: Inputs, allreduce: Allreduce) -> None:
        """Take the mean of the first observations of all processes as the origin of the sums."""
        for name, moments in self._moments.items():
            rows = inputs[name].reshape(len(inputs[name]), -1)
            total = allreduce(rows.sum(0, dtype=float))
            moments.origin[...] = total / allreduce(np.full(1, float(len(rows))))

    def observe(self, inputs: Inputs, skip: list[int]) -> None:
        """Add a batch of observations to the statistics, except for the rows `skip`."""
        for name, moments in self._moments.items():
            rows = inputs[name].reshape(len(inputs[name]), -1)
            moments.add(np.delete(rows, skip, 0) if skip else rows)
            if self.goals and name == self.goals[1][0]:
                (source, achieved), (_, desired) = self.goals
                goals = inputs[source].reshape(len(rows), -1)[:, achieved]
                moments.add(np.delete(goals, skip, 0) if skip else goals, columns=desired)
        self._refresh()

    def merge(self, allreduce: Allreduce) -> None:
        for moments in self._moments.values():
            moments.merge(allreduce)
        self._refresh()

    def _refresh(self) -> None:
        for name, shape in self._shapes.items():
            found = self._moments[name].mean_and_scale(self.has_fixed_epsilon)
            if name not in self.affine:
                mean, scale = np.zeros((2, *shape), self._dtypes[name])
                self.affine[name] = (mean, scale)
            for array, values in zip(self.affine[name], found):
                tracing.live(array)[...] = values.reshape(shape)

    def state(self) -> dict[str, Any]:
        return {name: moments.state() for name, moments in self._moments.items()}

    def fits(self, state: Mapping[str, Any]) -> bool:
        """Return whether `state` has statistics only for inputs of these names and sizes."""
        sizes = {name: len(moments.origin) for name, moments in self._moments.items()}
        return all(sizes.get(name) == len(saved["origin"]) for name, saved in state.items())

    def restore(self, state: Mapping[str, Any]) -> None:
        """Load the statistics. An input that `state` lacks is not normalised from then on."""
        self._shapes = {name: self._shapes[name] for name in state}
        self._moments, self.affine = {name: self._moments[name] for name in state}, {}
        for name, moments in self._moments.items():
            moments.restore(state[name])
        self._refresh()


class RewardNormalizer:
    """Divides rewards by a running statistic, which the option `normalize_reward` names.

    True stands for Stable-Baselines3's standard deviation of the discounted return, with its ε and
    its clipping. The root mean squares need neither, so they give the same numbers in any
    units. They leave out zeros, so that a rare reward is not made huge.

    Attributes:
        factor: What the rewards are multiplied by.
        is_linear: Whether nothing is clipped, so that dividing by `factor` undoes the scaling.
    """

    def __init__(self, gamma: float, statistic: bool | str) -> None:
        self._gamma = gamma
        self.is_linear = statistic is not True
        self.needs_returns = statistic in (True, "return_rms")
        self._balances = statistic == "balanced_rms"
        self.moments = RunningMeanStd(1)
        self.factor = 1.0

    def running_returns(
        self, rewards: np.ndarray, starts: np.ndarray, carried: np.ndarray
    ) -> np.ndarray:
        """Return R = γ R + r along episode segments, which begin at `starts` with R = `carried`."""
        terms, discounts = rewards.copy(), np.full(len(rewards), self._gamma)
        terms[starts] += self._gamma * carried
        discounts[starts] = 0
        return discounted_sums(terms[::-1], discounts[::-1])[::-1]

    def observe(self, values: np.ndarray, allreduce: Allreduce) -> None:
        """Add running returns to the statistics, or rewards unless it `needs_returns`."""
        count = (values != 0).astype(float).sum() if self.is_linear else None
        self.moments.add(values[:, None], count)
        self.moments.merge(allreduce)
        tracing.call(self._refresh)

    def scaled(self, rewards: np.ndarray) -> np.ndarray:
        """Normalise rewards without changing the statistics."""
        scaled = rewards * tracing.read(self, "factor")
        return scaled if self.is_linear else scaled.clip(-CLIP, CLIP)

    def restore(self, state: Mapping[str, Any]) -> None:
        self.moments.restore(state)
        self._refresh()

    def _refresh(self) -> None:
        if self.is_linear:
            count, total, squares = self.moments.sums[:, 0].tolist()
            self.factor = math.sqrt(count / squares) if squares else 1.0
            if self._balances and squares:
                self.factor /= _balance(total / count, squares / count)
        else:
            self.factor = float(self.moments.mean_and_scale()[1][0])


def _balance(mean: float, mean_square: float) -> float:
    """Return |mean| / (2 std), but from 1/5 to 5.

    Nearly constant rewards add up to a large offset, which A2C's critic is slow to reach, so they
    are made smaller. From rewards that vary, A2C learns better if they are larger.
    """
    spread = 2 * math.sqrt(abs(mean_square - mean * mean))
    return 5.0 if abs(mean) >= 5 * spread else max(abs(mean) / spread, 0.2)
