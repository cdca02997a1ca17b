"""The mathematics of policy gradients, in numpy. Arrays are time-major: (T,) or (T, slots)."""

from caffepg.estimators.categorical import project_categorical
from caffepg.estimators.groups import group_normalized, leave_one_out
from caffepg.estimators.returns import gae, reward_to_go
from caffepg.estimators.weights import advantage_mask

__all__ = [
    "advantage_mask",
    "gae",
    "group_normalized",
    "leave_one_out",
    "project_categorical",
    "reward_to_go",
]
