"""Writes each algorithm's loss as a formula for autograd, without caffepg's sample weights."""

from __future__ import annotations

from typing import Any, Callable, Dict, Iterator, NamedTuple, Tuple

import numpy as np
import torch
from torch.distributions import Categorical, Independent, Normal

GAMMA, LAMBDA, CLIP, ENT, VF, KL = 0.9, 0.8, 0.2, 0.05, 0.7, 0.3
STEPS, SLOTS, CHOICES, DIMENSIONS, ATOMS = 10, 4, 3, 2, 7
SUPPORT = torch.linspace(-3, 3, ATOMS, dtype=torch.float64)

Tensors = Dict[str, torch.Tensor]
Case = Tuple[str, Dict[str, Any], Dict[str, np.ndarray]]  # name, caffepg's options, arrays


def random_params(rng: np.random.Generator) -> Tensors:
    sizes = {"pi1": (16, 3), "pi2": (16, 16), "vf1": (16, 3), "vf2": (16, 16), "value": (1, 16)}
    sizes.update({"logits": (CHOICES, 16), "q": (CHOICES, 16), "mean": (DIMENSIONS, 16)})
    sizes["atom_logits"] = (CHOICES * ATOMS, 16)
    shapes = {f"{name}.{i}": size[: 2 - i] for name, size in sizes.items() for i in (0, 1)}
    shapes["log_std.0"] = (DIMENSIONS,)
    return {name: _exact(0.4 * rng.normal(size=s)).requires_grad_() for name, s in shapes.items()}


def _exact(array: np.ndarray) -> torch.Tensor:
    """Return a float64 tensor whose values float32 holds exactly."""
    return torch.tensor(array.astype(np.float32), dtype=torch.float64)


def output(w: Tensors, name: str, obs: torch.Tensor) -> torch.Tensor:
    trunk = "vf" if name in ("value", "q") else "pi"
    for layer in (f"{trunk}1", f"{trunk}2"):
        obs = torch.tanh(obs @ w[f"{layer}.0"].T + w[f"{layer}.1"])
    return obs @ w[f"{name}.0"].T + w[f"{name}.1"]


def policy(w: Tensors, obs: torch.Tensor, gaussian: bool) -> Any:
    if gaussian:
        return Independent(Normal(output(w, "mean", obs), w["log_std.0"].exp()), 1)
    return Categorical(logits=output(w, "logits", obs))


def transitions(rng: np.random.Generator, gaussian: bool, episodic: bool) -> Tensors:
    """Return random time-major data. If `episodic`, `real` is false after a slot's episode ends."""
    obs = _exact(rng.normal(size=(STEPS + 1, SLOTS, 3)))
    terminated, truncated = torch.zeros((2, STEPS, SLOTS), dtype=torch.bool)
    real = torch.ones((STEPS, SLOTS), dtype=torch.bool)
    for slot, last in enumerate([9, 6, 2, 7] if episodic else [4, 6, 2, 9]):
        (truncated if slot == 1 else terminated)[last, slot] = True
        real[last + 1 :, slot] = not episodic
    next_obs = obs[1:].clone()
    next_obs[terminated | truncated] = _exact(rng.normal(size=(SLOTS, 3)))
    if gaussian:
        actions = _exact(rng.normal(size=(STEPS, SLOTS, DIMENSIONS)))
    else:
        actions = torch.tensor(rng.integers(CHOICES, size=(STEPS, SLOTS)))
    data = {"obs": obs[:-1], "next_obs": next_obs, "actions": actions, "real": real}
    rewards = _exact(rng.normal(size=(STEPS, SLOTS))) * real
    return {**data, "rewards": rewards, "terminated": terminated, "truncated": truncated}


def discounted_sums(terms: torch.Tensor, discount: float, d: Tensors) -> torch.Tensor:
    sums, later = torch.zeros_like(terms), torch.zeros(SLOTS)
    for t in reversed(range(STEPS)):
        later = sums[t] = terms[t] + discount * later * ~(d["terminated"][t] | d["truncated"][t])
    return sums


def advantages_and_targets(w: Tensors, d: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    with torch.no_grad():
        now, following = (output(w, "value", d[key])[..., 0] for key in ("obs", "next_obs"))
    deltas = d["rewards"] + GAMMA * following * ~d["terminated"] - now
    advantages = discounted_sums(deltas, GAMMA * LAMBDA, d)
    return advantages, advantages + now


def value_loss(w: Tensors, d: Tensors, targets: torch.Tensor) -> torch.Tensor:
    return VF * (output(w, "value", d["obs"])[..., 0] - targets) ** 2


def clipped_loss(
    log_probs: torch.Tensor, advantages: torch.Tensor, d: Tensors, rng: np.random.Generator
) -> torch.Tensor:
    """Return PPO's loss, with old log-probabilities that put ratios on each side of the clip."""
    wanted = torch.tensor(rng.choice([0.6, 0.95, 1.1, 1.5], log_probs.shape))
    d["old_log_probs"] = (log_probs - wanted.log()).detach()
    ratio = (log_probs - d["old_log_probs"]).exp()
    side = (ratio > 1 + CLIP).int() - (ratio < 1 - CLIP).int()
    cases = set(zip(side[d["real"]].tolist(), (advantages > 0)[d["real"]].tolist()))
    assert len(cases) == 6, "the batch must hold all six cases of the clip"
    return -torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)


# Each function below takes the parameters `w`, the data `d`, the actions' log-probabilities and a
# generator, and returns the loss of each transition.


def reinforce(w: Tensors, d: Tensors, log_probs: torch.Tensor, rng: Any) -> torch.Tensor:
    returns = discounted_sums(d["rewards"], GAMMA, d)
    baseline = output(w, "value", d["obs"])[..., 0].detach()
    return -log_probs * (returns - baseline) + value_loss(w, d, returns)


def qac(w: Tensors, d: Tensors, log_probs: torch.Tensor, rng: Any) -> torch.Tensor:
    d["next_actions"] = d["actions"].roll(-1, 0)
    q = output(w, "q", d["obs"]).gather(2, d["actions"][..., None])[..., 0]
    following = output(w, "q", d["next_obs"]).gather(2, d["next_actions"][..., None])[..., 0]
    targets = d["rewards"] + GAMMA * ~d["terminated"] * following.detach()
    return -log_probs * q.detach() + VF * (q - targets) ** 2


def a2c(w: Tensors, d: Tensors, log_probs: torch.Tensor, rng: Any) -> torch.Tensor:
    advantages, targets = advantages_and_targets(w, d)
    return -log_probs * advantages + value_loss(w, d, targets)


def a2c_3_step(w: Tensors, d: Tensors, log_probs: torch.Tensor, rng: Any) -> torch.Tensor:
    with torch.no_grad():
        now, following = (output(w, "value", d[key])[..., 0] for key in ("obs", "next_obs"))
    targets = torch.zeros_like(now)
    for start, slot in np.ndindex(STEPS, SLOTS):
        for t in range(start, min(start + 3, STEPS)):
            targets[start, slot] += GAMMA ** (t - start) * d["rewards"][t, slot]
            if d["terminated"][t, slot] or d["truncated"][t, slot]:
                break
        if not d["terminated"][t, slot]:
            targets[start, slot] += GAMMA ** (t + 1 - start) * following[t, slot]
    return -log_probs * (targets - now) + value_loss(w, d, targets)


def ppo(w: Tensors, d: Tensors, log_probs: torch.Tensor, rng: Any) -> torch.Tensor:
    advantages, targets = advantages_and_targets(w, d)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    return clipped_loss(log_probs, advantages, d, rng) + value_loss(w, d, targets)


def rloo(w: Tensors, d: Tensors, log_probs: torch.Tensor, rng: Any) -> torch.Tensor:
    returns = discounted_sums(d["rewards"], GAMMA, d)[0]
    return -log_probs * (returns - (returns.sum() - returns) / (SLOTS - 1))


def grpo(w: Tensors, d: Tensors, log_probs: torch.Tensor, rng: Any) -> torch.Tensor:
    returns = discounted_sums(d["rewards"], GAMMA, d)[0]
    advantages = (returns - returns.mean()) / (returns.std(correction=0) + 1e-8)
    other = {name: 0.8 * value.detach() for name, value in w.items()}
    d.update({f"other/{name}": value for name, value in other.items()})
    gap = policy(other, d["obs"], d["actions"].ndim == 3).log_prob(d["actions"]) - log_probs
    kl = gap.exp() - gap - 1
    return clipped_loss(log_probs, advantages.expand(STEPS, -1), d, rng) + KL * kl


def c51(w: Tensors, d: Tensors, log_probs: torch.Tensor, rng: Any) -> torch.Tensor:
    def of_action(logits: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        return logits.take_along_dim(actions[..., None, None], 2)[:, :, 0]

    other = {name: value.detach() for name, value in random_params(rng).items()}
    d.update({f"other/{name}": value for name, value in other.items()})
    following = output(other, "atom_logits", d["next_obs"]).unflatten(2, (-1, ATOMS)).softmax(3)
    best = of_action(following, (following @ SUPPORT).argmax(2))
    moved = d["rewards"][..., None] + GAMMA * SUPPORT * ~d["terminated"][..., None]
    # Equation 7 of Bellemare et al. (2017). The atoms are 1 apart.
    shares = (1 - (moved.clamp(-3, 3)[..., None] - SUPPORT).abs()).clamp(0, 1)
    target = (best[..., None] * shares).sum(2)
    logits = of_action(output(w, "atom_logits", d["obs"]).unflatten(2, (-1, ATOMS)), d["actions"])
    return -(target * logits.log_softmax(2)).sum(2)


def averaged(terms: torch.Tensor, real: torch.Tensor, average: str) -> torch.Tensor:
    if average == "steps":
        return terms[real].mean()
    by_episode = (terms * real).sum(0)
    return (by_episode / real.sum(0) if average == "within_episodes" else by_episode).mean()


class Loss(NamedTuple):
    terms: Callable[..., torch.Tensor]
    options: dict[str, Any]  # the options with which caffepg has the same loss
    average: str = "steps"


_ROLLOUT = {"n_steps": STEPS, "vf_coef": VF}
_CLIPPED = {"clip_range": CLIP, "n_epochs": 1}
_GRPO = {"group_size": SLOTS, **_CLIPPED, "kl_coef": KL}
_C51 = {"n_atoms": ATOMS, "v_min": -3, "v_max": 3, "learning_starts": 0, "gradient_steps": 1}
LOSSES = {
    "reinforce": Loss(reinforce, {"baseline": "value", "vf_coef": VF}, "episodes"),
    "qac": Loss(qac, _ROLLOUT),
    "a2c": Loss(a2c, {**_ROLLOUT, "gae_lambda": LAMBDA}),
    "a2c 3-step": Loss(a2c_3_step, {**_ROLLOUT, "advantage": "n_step", "return_steps": 3}),
    "ppo": Loss(ppo, {**_ROLLOUT, **_CLIPPED, "gae_lambda": LAMBDA}),
    "rloo": Loss(rloo, {"group_size": SLOTS}, "episodes"),
    "grpo": Loss(grpo, _GRPO),
    "grpo by episodes": Loss(grpo, {**_GRPO, "average": "episodes"}, "episodes"),
    "grpo within episodes": Loss(grpo, {**_GRPO, "average": "within_episodes"}, "within_episodes"),
    "c51": Loss(c51, _C51),
}


def cases() -> Iterator[Case]:
    """Yield each loss for each kind of policy, with its data, parameters and gradients."""
    for name, (loss, options, average) in LOSSES.items():
        for gaussian in [False] if loss in (qac, c51) else [False, True]:
            rng = np.random.default_rng(0)
            w, d = random_params(rng), transitions(rng, gaussian, loss in (reinforce, rloo, grpo))
            distribution = policy(w, d["obs"], gaussian)
            terms = loss(w, d, distribution.log_prob(d["actions"]), rng)
            if loss is not c51:
                terms, options = terms - ENT * distribution.entropy(), {**options, "ent_coef": ENT}
            averaged(terms, d["real"], average).backward()
            d.update({f"before/{key}": value for key, value in w.items()})
            d.update({f"gradient/{key}": v.grad for key, v in w.items() if v.grad is not None})
            title = f"{name} {'Gaussian' if gaussian else 'softmax'}"
            yield title, {**options, "gamma": GAMMA}, {k: v.detach().numpy() for k, v in d.items()}
