"""Caffe's gradients and updates against the stored ones of PyTorch and Stable-Baselines3.

    scripts/run python scripts/parity.py

Each case goes through the algorithm's own `update`. The tests call `error` too.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any, Dict
from unittest import mock

import gymnasium as gym
import numpy as np
import report

from caffepg.data.rollout import Rollout, assemble
from caffepg.envs.slots import Ends
from caffepg.training.assembly import in_memory

PEERS = Path(__file__).resolve().parent / "peers"
Arrays = Dict[str, np.ndarray]
_ONE_PLAIN_STEP = {"solver": "sgd", "learning_rate": 1.0, "max_grad_norm": None, "batch_size": 40}


@functools.lru_cache(maxsize=None)
def cases() -> dict[str, Arrays]:
    found: dict[str, Arrays] = {}
    for key, array in np.load(PEERS / "reference.npz").items():
        found.setdefault(key.split(":")[0], {})[key.split(":")[1]] = array
    return found


def _under(arrays: Arrays, prefix: str) -> Arrays:
    return {key[len(prefix) :]: array for key, array in arrays.items() if key.startswith(prefix)}


class _Spaces(gym.Env):
    """Gives a case's spaces. Its transitions are stored, so this is never stepped."""

    def __init__(self, case: Arrays) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, case["obs"].shape[2:])
        if case["actions"].ndim == 3:
            self.action_space = gym.spaces.Box(-1, 1, case["actions"].shape[2:])
        else:
            self.action_space = gym.spaces.Discrete(len(case["before/logits.1"]))

    def reset(self, **_: Any) -> Any:
        return np.zeros(self.observation_space.shape or ()), {}


def _rollout(case: Arrays) -> Rollout:
    steps = []
    for t, obs in enumerate(case["obs"]):
        over = np.flatnonzero(case["terminated"][t] | case["truncated"][t]).tolist()
        final = {"obs": case["next_obs"][t][over]}
        ends = Ends(over, case["terminated"][t][over].tolist(), final, None) if over else None
        idle, actions = np.flatnonzero(~case["real"][t]).tolist(), case["actions"][t]
        both = ({"obs": obs},) * 2
        steps.append((*both, None, idle, actions.reshape(len(obs), -1), case["rewards"][t], ends))
    return assemble(steps, {"obs": case["next_obs"][-1]}, None)


def _fix_the_random_parts(trainer: Any, case: Arrays, rollout: Rollout) -> None:
    """Give the update the choices that PyTorch had, where it would draw or compute its own."""
    algorithm, real = trainer.algorithm, case["real"].T
    if "old_log_probs" in case:
        trainer.model.log_probs = lambda _: case["old_log_probs"].T[real]
    if "next_actions" in case:
        last_rows = rollout.starts + rollout.lengths - 1
        drawn = case["next_actions"].T[real][last_rows][np.argsort(rollout.next_row[last_rows])]
        trainer.model.choose = lambda *_: drawn[:, None]
    if "orders" in case:
        trainer.learner._rng = mock.Mock(permutation=mock.Mock(side_effect=list(case["orders"])))
    if hasattr(algorithm, "replay"):
        algorithm.rng = mock.Mock(integers=lambda rows, size: np.arange(rows))
    for name in {"reference", "target"} & set(vars(algorithm)):
        getattr(algorithm, name).set_params(_under(case, "other/"))


def error(name: str, **options: Any) -> float:
    """|ours − theirs| / |theirs|, of the gradient or of the change in the weights."""
    case = cases()[name]
    gradient, before = _under(case, "gradient/"), _under(case, "before/")
    options = {
        **json.loads(str(case["options"])),
        **(_ONE_PLAIN_STEP if gradient else {}),
        **options,
    }
    options.update(net=PEERS / "small.prototxt", ortho_init=True, n_envs=4)
    with in_memory(name.split()[0], lambda: _Spaces(case), **options) as trainer:
        trainer.model.set_params(before)
        rollout = _rollout(case)
        _fix_the_random_parts(trainer, case, rollout)
        trainer.algorithm.update(rollout, 1.0)
        if gradient:  # a plain step at a rate of 1 leaves the gradient in the diffs
            ours = {key: blob.diff for key, blob in trainer.learner.solver.net.blobs.items()}
            theirs = gradient
        else:
            ours = {key: after - before[key] for key, after in trainer.model.params.items()}
            theirs = {key: after - before[key] for key, after in _under(case, "after/").items()}
        gaps = [np.linalg.norm(ours[key] - theirs[key]) for key in {*ours, *theirs}]
    return float(np.linalg.norm(gaps) / np.linalg.norm([*map(np.linalg.norm, theirs.values())]))


def main() -> None:
    rows = []
    for name, case in cases().items():
        errors = [
            error(name, fast=fast, select=s) for fast in (True, False) for s in ("mask", "gather")
        ]
        report.store("parity", name, errors)
        what = "a whole update" if "orders" in case else "the gradient"
        rows.append([name, what, f"{max(errors[:2]):.0e}", f"{max(errors[2:]):.0e}"])
    report.table("comparison.md", "parity", ["case", "of", "tuned", "stock"], rows)


if __name__ == "__main__":
    main()
