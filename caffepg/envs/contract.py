"""Checks that an env follows Gymnasium's API. The checks run only on the first reset and step."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any, Iterator

import gymnasium as gym
import numpy as np

from caffepg.errors import CaffePGError

RESET = "reset(self, *, seed=None, options=None), and return (obs, info)"
STEP = "step(self, action), and return (obs, reward, terminated, truncated, info)"
_WITH_STATISTICS = {
    "NormalizeObservation": ("obs_rms", "normalize_obs"),
    "NormalizeReward": ("return_rms", "normalize_reward"),
}


def wrapper_names(env: Any) -> Iterator[str]:
    """Yield the class name of each wrapper of an env or a vector env, from the outside in."""
    while isinstance(env, (gym.Wrapper, gym.vector.VectorWrapper)):
        yield type(env).__name__
        env = env.env


def refuse_statistics(vec_env: Any) -> None:
    """Refuse a VecEnv with a wrapper that learns statistics, which a run cannot keep."""
    outer = getattr(vec_env, "env", None)  # A vector env has wrappers of its own.
    for name, (attribute, option) in _WITH_STATISTICS.items():
        is_inside = vec_env.has_attr(attribute) and vec_env.has_attr("update_running_mean")
        if name in wrapper_names(outer) or (is_inside and any(vec_env.call("update_running_mean"))):
            raise CaffePGError(
                f"the wrapper {name} keeps its statistics in the env, so an evaluation, a resume "
                f"or an export would lose them. Leave it out: the option {option} does its work, "
                "and is on by default unless the env has a preset"
            )


def spaces_of(env: Any, prefix: str = "") -> tuple[Any, Any]:
    """Return the observation space and the action space. A vector env needs the prefix single_."""
    names = f"{prefix}observation_space", f"{prefix}action_space"
    for name in names:
        if not isinstance(space := getattr(env, name, None), gym.Space):
            raise CaffePGError(
                f"the env's {name} must be one of gymnasium.spaces, not {space!r:.80}"
            )
    return getattr(env, names[0]), getattr(env, names[1])


@contextlib.contextmanager
def first_call(form: str) -> Iterator[None]:
    """Explain any error in an env's first reset or step.

    `form` is RESET or STEP, which the error quotes as the right signature.
    """
    method = form.partition("(")[0]
    try:
        yield
    except CaffePGError:
        raise
    except (TypeError, ValueError, AttributeError, AssertionError, NotImplementedError) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise CaffePGError(
            f"the env's first {method} raised {error!r:.300} ({frame.filename}, line "
            f"{frame.lineno}). An env must have {form}; check its wrappers' arguments too"
        ) from error


def check_reset(result: Any) -> None:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise CaffePGError(f"the env's reset must return (obs, info), not {result!r:.80}")


def check_step(result: Any) -> None:
    """Check the form of a step's result. `Slots` checks every observation and reward itself."""
    if not (isinstance(result, (tuple, list)) and len(result) == 5):
        raise CaffePGError(
            f"the env's step must return (obs, reward, terminated, truncated, info), not "
            f"{result!r:.80}"
        )
    for name, flag in zip(("terminated", "truncated"), result[2:4]):
        if isinstance(flag, (dict, str, list)) or np.size(flag) != 1:
            raise CaffePGError(f"the env's step must give {name} as a bool, not {flag!r:.80}")
    if result[4] and not hasattr(result[4], "get"):
        raise CaffePGError(f"the env's step must give info as a dict, not {result[4]!r:.80}")
