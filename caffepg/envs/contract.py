"""Checks that an env follows Gymnasium's API. The checks run only on the first reset and step."""

from __future__ import annotations

import contextlib
import random
import traceback
from typing import Any, Iterator

import gymnasium as gym
import numpy as np

from caffepg.errors import CaffePGError, log

RESET = "reset(self, *, seed=None, options=None), and return (obs, info)"
STEP = "step(self, action), and return (obs, reward, terminated, truncated, info)"
_OUR_OPTIONS = {"NormalizeObservation": "normalize_obs", "NormalizeReward": "normalize_reward"}


def wrapper_names(env: Any) -> Iterator[str]:
    """Yield the class name of each wrapper of an env or a vector env, from the outside in."""
    while isinstance(env, (gym.Wrapper, gym.vector.VectorWrapper)):
        yield type(env).__name__
        env = env.env


def check_wrappers(env: Any) -> None:
    """Warn if an env or a vector env has a wrapper whose statistics a run cannot store."""
    for name in wrapper_names(env):
        if name in _OUR_OPTIONS:
            log.warning(
                "%s keeps its statistics in the env, so evaluation, resume and export start "
                "without them. The option %s keeps them with the run",
                *(name, _OUR_OPTIONS[name]),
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
    """Explain any error in an env's first reset or step, and warn if it uses a global generator.

    `form` is RESET or STEP, which the error quotes as the right signature.
    """
    before, method = _global_random_state(), form.partition("(")[0]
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
    if _global_random_state() != before:
        log.warning(
            "the env's %s uses the global generator of np.random or random, which `seed` does not "
            "set and a checkpoint does not keep. Use self.np_random for runs that repeat",
            method,
        )


def _global_random_state() -> Any:
    _, key, *position = np.random.get_state()
    return np.asarray(key).tobytes(), position, random.getstate()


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
