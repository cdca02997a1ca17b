"""Quantile regression, with which a critic learns the distribution of a return."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from caffepg import kernels, tracing
from caffepg.errors import CaffePGError
from caffepg.estimators.checks import shaped, singles


def quantile_huber(quantiles: ArrayLike, targets: ArrayLike) -> tuple[float, np.ndarray]:
    """Compute the mean of |τ − 1[u < 0]| Huber(u) over all pairs u = target − quantile of each row.

    Args:
        quantiles: The (rows, critics, M) estimates, for the levels τ = (m − ½) / M.
        targets: The (rows, K) samples of each row's return.

    Returns:
        The loss, and its gradient in the shape of `quantiles`.

    Raises:
        CaffePGError: A shape is wrong, or a value is not finite.
    """
    quantiles = shaped("quantiles", quantiles, None, np.float32)
    targets = shaped("targets", targets, None, np.float32)
    if quantiles.ndim != 3 or targets.ndim != 2 or not (quantiles.size and targets.size):
        shapes = f"{quantiles.shape} and {targets.shape}, not (rows, critics, M) and (rows, K)"
        raise CaffePGError(f"quantiles and targets have the shapes {shapes}")
    rows, critics, count = quantiles.shape
    flat = singles("quantiles", quantiles, quantiles.shape).reshape(rows, -1)
    targets = singles("targets", targets, (rows, targets.shape[1]))
    levels = np.tile((np.arange(count, dtype=np.float32) + 0.5) / count, critics)
    losses, slopes = tracing.call(kernels.quantile_sums, flat, targets, levels)
    pairs = flat.size * targets.shape[1]
    return losses.sum().item() / pairs, (slopes * (-1 / pairs)).reshape(quantiles.shape)
