"""The squashed Gaussian of SAC, which samples u = μ + σ ε and plays a = tanh(u)."""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from caffepg.errors import CaffePGError
from caffepg.estimators.checks import number, precision, shaped

_LOG_STD_MIN, _LOG_STD_MAX = -20.0, 2.0


class SquashedSample(NamedTuple):
    """Actions that have been drawn so that they can be differentiated.

    Attributes:
        actions: The (rows, values) actions a, in [-1, 1].
        log_probs: log π(a|s), with the shape (rows,).
        offsets: σ ε.
        log_std: The net's log σ, before it was clipped to [-20, 2].
    """

    actions: np.ndarray
    log_probs: np.ndarray
    offsets: np.ndarray
    log_std: np.ndarray


def squashed_sample(outputs: Mapping[str, Any], rng: np.random.Generator) -> SquashedSample:
    """Draw an action for each row of an actor's outputs.

    Args:
        outputs: μ under "mean" and log σ under "log_std", as `Batch.outputs` has them.
        rng: Draws ε.

    Returns:
        The sample.

    Raises:
        CaffePGError: An output is missing, or the two are not tables of one shape.
    """
    if not (isinstance(outputs, Mapping) and {"mean", "log_std"} <= outputs.keys()):
        raise CaffePGError(f"outputs must be a dict with mean and log_std, not {outputs!r:.80}")
    mean = shaped("mean", outputs["mean"], None, precision(outputs["mean"]))
    given = shaped("log_std", outputs["log_std"], mean.shape, mean.dtype)
    if mean.ndim != 2:
        raise CaffePGError(f"mean has shape {mean.shape}, not (rows, values)")
    log_std = np.minimum(np.maximum(given, _LOG_STD_MIN), _LOG_STD_MAX)
    noise = rng.standard_normal(log_std.shape, np.float32)
    offsets = np.exp(log_std) * noise
    u = mean + offsets
    # log(1 − tanh² u) = log 4 − 2 log(eᵘ + e⁻ᵘ), which stays finite where tanh rounds to 1.
    terms = 2 * np.logaddexp(u, -u) - 0.5 * noise * noise - log_std
    constant = u.shape[1] * (math.log(4) + 0.5 * math.log(2 * math.pi))
    return SquashedSample(np.tanh(u), terms.sum(axis=1) - constant, offsets, given)


def squashed_gradients(
    sample: SquashedSample, dq_da: ArrayLike, *, alpha: float
) -> dict[str, np.ndarray]:
    """Differentiate each row's α log π(a|s) − Q(s, a) at the actor's outputs, with ε held fixed.

    Args:
        sample: What `squashed_sample` returned.
        dq_da: ∂Q/∂a at its actions.
        alpha: The temperature α.

    Returns:
        The gradients under "mean" and "log_std", as `grads` of `Batch.backward` takes them.

    Raises:
        CaffePGError: `dq_da` has another shape than the actions, or `alpha` is negative.
    """
    actions, _, offsets, log_std = sample
    dq_da = shaped("dq_da", dq_da, actions.shape, actions.dtype)
    alpha = number("alpha", alpha, 0)
    # ∂log π/∂u = 2a and ∂a/∂u = 1 − a². ∂u/∂log σ = σ ε, and the term −log σ in log π adds −α.
    d_mean = 2 * alpha * actions - (1 - actions * actions) * dq_da
    is_unclipped = (log_std >= _LOG_STD_MIN) & (log_std <= _LOG_STD_MAX)
    return {"mean": d_mean, "log_std": (d_mean * offsets - alpha) * is_unclipped}
