"""The metrics that a user's code makes: an algorithm's, a callback's and an env's."""

from __future__ import annotations

import functools
import math
import re
from typing import Any, Mapping, Sequence

from caffepg.errors import CaffePGError
from caffepg.estimators.checks import is_scalar

_NAME = re.compile(r'(?!time/)[^,"\x00-\x1f\x85\u2028\u2029]+')  # of a column of metrics.csv
_is_name = functools.lru_cache(maxsize=1024)(_NAME.fullmatch)


def checked(metrics: Any, algorithm: str) -> dict[str, float]:
    where = f"{algorithm}.update"
    if not (metrics is None or isinstance(metrics, Mapping)):
        raise CaffePGError(f"{where} must return a dict of metrics, not {metrics!r:.80}")
    for name, value in (metrics or {}).items():
        if cause := fault(name, value):
            raise CaffePGError(f"{where}: {cause}")
    return {name: float(value) for name, value in (metrics or {}).items()}


def fault(name: Any, value: Any) -> str | None:
    """Why metrics.csv cannot hold this."""
    if not (isinstance(name, str) and _is_name(name)):
        return (
            f"{name!r} cannot name a metric. Use one line of text, without commas or quotes, that "
            "does not start with time/"
        )
    if not (type(value) is float or is_scalar(value)):
        return f"the metric {name} must be a number, not {value!r:.80}"
    return None


def check_info_keys(keys: Sequence[str]) -> None:
    for key in keys:
        if key in ("ep_rew_mean", "ep_len_mean", "mean_reward"):
            raise CaffePGError(f"info_keys: caffepg has its own metric {key}")
        if cause := fault(f"rollout/{key}", 0.0):
            raise CaffePGError(f"info_keys: {cause}")


def mean_over_ranks(by_rank: list[dict[str, float]]) -> dict[str, float]:
    """NaN stands for no figure, as from a rank whose batch was empty."""
    if len(by_rank) == 1:  # the addition is that of `sum`, which leaves no int and no -0.0
        return {name: value + 0.0 for name, value in by_rank[0].items() if not math.isnan(value)}
    found: dict[str, list[float]] = {}
    for metrics in by_rank:
        for name, value in metrics.items():
            if not math.isnan(value):
                found.setdefault(name, []).append(value)
    return {name: sum(values) / len(values) for name, values in found.items()}
