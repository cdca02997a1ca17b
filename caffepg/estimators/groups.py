"""Baselines from a group of episodes that share a start state. The last axis is the group."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from caffepg import tracing
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import floats


@tracing.as_one_call
def group_centred(returns: ArrayLike) -> np.ndarray:
    """Subtract each group's mean return.

    Args:
        returns: The return R of each episode, with the shape (..., G) for groups of G episodes.

    Returns:
        R − mean(group). As an advantage, this scales the expected gradient by (G − 1) / G.

    Raises:
        CaffePGError: A group has fewer than 2 episodes, or a return is not finite.
    """
    returns = floats("returns", returns)
    if returns.shape[-1] < 2:
        raise CaffePGError(f"a group needs at least 2 episodes, not {returns.shape[-1]}")
    # Measured from the first member, an all-equal group gives exact zeros and no rounding noise.
    offsets = returns - returns[..., :1]
    return offsets - offsets.mean(axis=-1, keepdims=True)


@tracing.as_one_call
def leave_one_out(returns: ArrayLike) -> np.ndarray:
    """Subtract the mean return of the other episodes in the group.

    Args:
        returns: The return R of each episode, with the shape (..., G) for groups of G episodes.

    Returns:
        R − mean(the rest of the group), which leaves the gradient unbiased.

    Raises:
        CaffePGError: A group has fewer than 2 episodes, or a return is not finite.
    """
    centred = group_centred(returns)
    size = centred.shape[-1]
    return centred * size / (size - 1)


@tracing.as_one_call
def group_normalized(returns: ArrayLike) -> np.ndarray:
    """Standardise the returns within each group.

    Args:
        returns: The return R of each episode, with the shape (..., G) for groups of G episodes.

    Returns:
        (R − mean(group)) / (std(group) + 1e-8), with the population standard deviation.

    Raises:
        CaffePGError: A group has fewer than 2 episodes, or a return is not finite.
    """
    centred = group_centred(returns)
    return centred / (centred.std(axis=-1, keepdims=True) + 1e-8)
