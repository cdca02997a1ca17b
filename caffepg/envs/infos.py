"""Reads metrics, such as the success rate, from the last `info` of each episode."""

from __future__ import annotations

import math
from typing import Dict, Iterable, Sequence

from caffepg.envs.slots import Slots, as_number
from caffepg.errors import CaffePGError, log

InfoMetrics = Dict[str, float]  # one episode's values, by the name of their metric
_SUCCESS = "is_success"


class FinalInfoReader:
    """Reads `keys` and "is_success". A key in `keys` that is missing gets one warning."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._names = {**dict(zip(keys, keys)), _SUCCESS: "success_rate"}
        self._keys, self._asked_for = list(self._names), set(keys)
        self._not_yet_missed = set(keys)

    def of(self, slots: Slots, ended: Sequence[int]) -> list[InfoMetrics]:
        """Return the metrics of the episodes that just ended. An episode with none is skipped."""
        infos = slots.vec_env.infos(ended, self._keys)
        if self._not_yet_missed:
            for info in infos:
                self._warn_of_missing(info)
        return [self._info_metrics(info) for info in infos if info] if any(infos) else []

    def _info_metrics(self, info: dict[str, object]) -> InfoMetrics:
        numbers = {key: as_number(value) for key, value in info.items()}
        for key in self._asked_for & info.keys():
            if math.isnan(numbers[key]) and not isinstance(info[key], float):
                raise CaffePGError(f"info_keys: info[{key!r}] is {info[key]!r:.80}, and no number")
        return {self._names[key]: n for key, n in numbers.items() if math.isfinite(n)}

    def _warn_of_missing(self, info: dict[str, object]) -> None:
        for key in sorted(self._not_yet_missed - info.keys()):
            log.warning("an episode's last info has no %r; its mean is of those that have one", key)
            self._not_yet_missed.remove(key)


def means(episodes: Iterable[InfoMetrics]) -> InfoMetrics:
    """Return the mean of each metric over the episodes that have it."""
    columns: dict[str, list[float]] = {}
    for metrics in episodes:
        for name, value in metrics.items():
            columns.setdefault(name, []).append(value)
    return {name: sum(values) / len(values) for name, values in columns.items()}
