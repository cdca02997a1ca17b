"""Reads metrics, such as the success rate, from the last `info` of each episode."""

from __future__ import annotations

import math
from typing import Any, Dict, Iterable, Mapping, Sequence

from caffepg.envs import episode_scores
from caffepg.envs.slots import as_number
from caffepg.errors import CaffePGError, log

InfoMetrics = Dict[str, float]  # one episode's values, by the name of their metric
_SUCCESS = "is_success"


class FinalInfoReader:
    """Reads `keys` and "is_success". A key in `keys` that is missing gets one warning.

    Attributes:
        keys: All that is wanted of an episode's last info, which includes any recorded score.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self._names = {**dict(zip(keys, keys)), _SUCCESS: "success_rate"}
        self.keys = [*self._names, episode_scores.KEY]
        self._asked_for, self._not_yet_missed = set(keys), set(keys)

    def metrics(self, infos: Iterable[Mapping[str, Any]]) -> list[InfoMetrics]:
        """Return the metrics in the last infos of episodes. An episode with none is skipped."""
        found = []
        for info in infos:
            for key in sorted(self._not_yet_missed - info.keys()) if self._not_yet_missed else ():
                log.warning(
                    "an episode's last info has no %r; the logged mean covers only the episodes "
                    "that have that key",
                    key,
                )
                self._not_yet_missed.remove(key)
            if info and not self._names.keys().isdisjoint(info):
                found.append(self._of_episode(info))
        return found

    def _of_episode(self, info: Mapping[str, Any]) -> InfoMetrics:
        numbers = {key: as_number(info[key]) for key in self._names if key in info}
        for key in self._asked_for & info.keys():
            if math.isnan(numbers[key]) and not isinstance(info[key], float):
                raise CaffePGError(
                    f"info_keys: info[{key!r}] is {info[key]!r:.80}, which is not a number"
                )
        return {self._names[key]: n for key, n in numbers.items() if math.isfinite(n)}


def means(episodes: Iterable[InfoMetrics]) -> InfoMetrics:
    """Return the mean of each metric over the episodes that have it."""
    columns: dict[str, list[float]] = {}
    for metrics in episodes:
        for name, value in metrics.items():
            columns.setdefault(name, []).append(value)
    return {name: sum(values) / len(values) for name, values in columns.items()}
