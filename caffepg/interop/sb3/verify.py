"""Compares a converted model with the Stable-Baselines3 model, on random observations."""

from __future__ import annotations

import copy
from typing import Any, Iterator, Tuple

import numpy as np

from caffepg.agent.model import Model
from caffepg.agent.policy import encode
from caffepg.errors import CaffePGError
from caffepg.interop.sb3.envs import EnvSetup, by_key
from caffepg.nn.network import Network
from caffepg.nn.outputs import ACTION
from caffepg.spaces.observations import Inputs

Pairs = Iterator[Tuple[Any, Any]]  # Each pair has our values, and then Stable-Baselines3's.
_TEST_OBSERVATIONS = 16


def check_same_outputs(
    model: Model, critic: Network | None, sb3_policy: Any, setup: EnvSetup
) -> None:
    """Raise an error unless both policies give the same values and action distributions."""
    import torch

    space = copy.deepcopy(setup.space)
    space.seed(0)
    for _ in range(_TEST_OBSERVATIONS):
        obs = _typical_obs(space, setup.normalizers.statistics())
        normalized = setup.for_model(obs)
        inputs = model.normalized(encode(model, obs, to_act=False).raw_inputs)
        if critic:
            pairs = _of_actor(model, inputs, sb3_policy, normalized, critic, space.np_random)
        elif model.outputs.critic == "q":
            pairs = _of_q_net(model, inputs, sb3_policy, normalized)
        else:
            pairs = _of_actor_and_value(model, inputs, sb3_policy, normalized)
        with torch.no_grad():
            is_same = all(np.allclose(_flat(x), _flat(y), rtol=1e-3, atol=1e-3) for x, y in pairs)
        if not is_same:
            raise CaffePGError(
                f"the {type(sb3_policy).__name__} computes something that its layers do not show, "
                "as a subclass may, so nothing was written"
            )


def _typical_obs(space: Any, statistics: dict[Any, Any]) -> Any:
    """Draw an observation whose normalised parts are near their mean, so that few are clipped."""

    def near_mean(key: Any, part: Any) -> Any:
        if key not in statistics:
            return part
        mean, deviation = statistics[key].mean, np.sqrt(statistics[key].var)
        return np.float32(space.np_random.normal(mean, 2 * deviation))

    return by_key(near_mean, space.sample())


def _of_actor_and_value(model: Model, inputs: Inputs, policy: Any, obs: Any) -> Pairs:
    tensor = policy.obs_to_tensor(obs)[0]
    found = model.network.predict(tuple(model.outputs.sizes), inputs, 1)
    if "logits" in model.outputs.sizes:
        found[0] = model.probs(inputs, None)
    params = _distribution_params(policy.get_distribution(tensor).distribution)
    yield found, [*params, policy.predict_values(tensor)]


def _of_q_net(model: Model, inputs: Inputs, policy: Any, obs: Any) -> Pairs:
    (q,) = model.network.predict(("q",), inputs, 1)
    yield q, policy.q_net(policy.obs_to_tensor(obs)[0])
    yield q.max(), q[0, policy.predict(obs, deterministic=True)[0]]  # Rounding may decide a tie.


def _of_actor(
    model: Model, inputs: Inputs, policy: Any, obs: Any, critic: Network, rng: np.random.Generator
) -> Pairs:
    """Yield the actions, scaled to [-1, 1], any Gaussian's parameters, and the critic's values."""
    import torch

    tensor, actor = policy.obs_to_tensor(obs)[0], policy.actor
    ours = model.actions.decode(model.act(inputs, None)[0])[0]
    yield policy.scale_action(ours), policy.scale_action(policy.predict(obs, deterministic=True)[0])
    if model.distribution.is_stochastic:
        mean, log_std, more = actor.get_action_dist_params(tensor)
        gaussian = actor.action_dist.proba_distribution(mean, log_std, **more).distribution
        yield model.network.predict(("mean", "log_std"), inputs, 1), _distribution_params(gaussian)
    action = rng.uniform(-1, 1, (1, model.actions.width)).astype(np.float32)
    expected = policy.critic(tensor, torch.tensor(action, device=policy.device))
    yield critic.forward({**inputs, ACTION: action})["q"], expected


def _distribution_params(distribution: Any) -> list[Any]:
    """Return the probabilities, or the mean and log_std, of a PyTorch distribution or a list."""
    if isinstance(distribution, list):
        return [part.probs for part in distribution]
    if hasattr(distribution, "scale"):
        return [distribution.loc, distribution.scale.log()]
    probs = distribution.probs.cpu().numpy()
    is_bernoulli = type(distribution).__name__ == "Bernoulli"
    return [np.stack([1 - probs, probs], 2) if is_bernoulli else probs]


def _flat(values: Any) -> np.ndarray:
    """Return an array, a tensor or a sequence of them as one vector."""
    if isinstance(values, (list, tuple)):
        return np.concatenate([_flat(part) for part in values])
    return np.ravel(values.cpu().numpy() if hasattr(values, "cpu") else values)
