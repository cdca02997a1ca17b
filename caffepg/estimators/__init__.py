"""The mathematics of policy gradients, in numpy. Arrays are time-major: (T,) or (T, slots)."""

from caffepg.estimators.diagnostics import explained_variance, kl_terms, ppo_diagnostics
from caffepg.estimators.groups import group_centred, group_normalized, leave_one_out
from caffepg.estimators.quantiles import quantile_huber
from caffepg.estimators.returns import gae, n_step_returns, project_categorical, reward_to_go
from caffepg.estimators.squashed import squashed_gradients, squashed_sample
from caffepg.estimators.weights import advantage_mask, kl_weights, ppo_weights

__all__ = [
    "advantage_mask",
    "explained_variance",
    "gae",
    "group_centred",
    "group_normalized",
    "kl_terms",
    "kl_weights",
    "leave_one_out",
    "n_step_returns",
    "ppo_diagnostics",
    "ppo_weights",
    "project_categorical",
    "quantile_huber",
    "reward_to_go",
    "squashed_gradients",
    "squashed_sample",
]
