"""Computes (values − mean) / (std + 1e-8), with the mean and the std of all ranks' values."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from caffepg import kernels, tracing
from caffepg.comm import Comm
from caffepg.errors import CaffePGError
from caffepg.estimators import checks


def standardized(values: ArrayLike, comm: Comm) -> np.ndarray:
    if not (isinstance(values, np.ndarray) and values.ndim and values.dtype.kind == "f"):
        values = checks.shaped("values", values)
    allreduce = comm.allreduce_scalars if comm.size > 1 else None
    return tracing.call(kernels.standardize, tracing.traced(values), allreduce)


@tracing.as_one_call
def standardized_within(values: ArrayLike, groups: ArrayLike, comm: Comm) -> np.ndarray:
    values = checks.floats("values", values, (np.size(values),))
    groups = checks.floats("within", groups, values.shape)
    if ((groups < 0) | (groups % 1 != 0)).any():
        raise CaffePGError("within must hold whole numbers from 0 up")
    groups = groups.astype(np.intp)
    size = max(comm.allgather(int(groups.max(initial=0)) + 1, "groups"))

    def sums(terms: np.ndarray) -> np.ndarray:
        """Return, for each row, the sum of `terms` over its group."""
        return comm.allreduce(np.bincount(groups, terms, size))[groups]

    counts = sums(np.ones(len(values)))
    offsets = values - sums(values) / counts
    deviations = np.sqrt(sums(offsets * offsets) / np.maximum(counts - 1, 1))
    return (offsets / (deviations + 1e-8)).astype(np.float32)
