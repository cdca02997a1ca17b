"""C51's projection of a shifted return distribution back onto its atoms."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from caffepg.errors import CaffePGError
from caffepg.estimators import checks
from caffepg.estimators.checks import floats, fraction


def project_categorical(
    probs: ArrayLike, rewards: ArrayLike, terminated: ArrayLike, *, support: ArrayLike, gamma: float
) -> np.ndarray:
    """Move each atom z to r + γ (1 − terminated) z, and split its mass between its neighbours.

    `probs` and the result are (B, atoms); `rewards` and `terminated` are (B,); `support` is
    (atoms,) and increasing. Mass beyond the support goes to its end, and each row keeps its sum.
    """
    support, rewards = checks.support(support), floats("rewards", rewards)
    if rewards.ndim != 1:
        raise CaffePGError(f"rewards has shape {rewards.shape}, not (B,)")
    rows, atoms = len(rewards), len(support)
    probs = floats("probs", probs, (rows, atoms))
    discount = fraction("gamma", gamma) * (floats("terminated", terminated, (rows,)) == 0)

    # Where each moved atom falls, as a fractional index. np.interp clamps at both ends.
    place = np.interp(rewards[:, None] + discount[:, None] * support, support, np.arange(atoms))
    below = np.minimum(place.astype(np.intp), atoms - 2)
    upper_mass = probs * (place - below)
    cells = (below + atoms * np.arange(rows)[:, None]).ravel()
    projected = np.bincount(cells, (probs - upper_mass).ravel(), rows * atoms)
    projected[1:] += np.bincount(cells, upper_mass.ravel(), rows * atoms)[:-1]
    return projected.reshape(rows, atoms)
