"""Compares a converted model with the Stable-Baselines3 model, on random observations."""

from __future__ import annotations

import copy
from typing import Any, Iterator, Tuple

import numpy as np

from caffepg.agent.model import Model
from caffepg.agent.policy import encode
from caffepg.errors import CaffePGError
from caffepg.interop.sb3.envs import EnvSetup, by_key
from caffepg.interop.sb3.net import is_recurrent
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
    states, sb3_states = model.recurrent_state.zeros(1), _zero_states(sb3_policy)
    for _ in range(_TEST_OBSERVATIONS):
        obs = _typical_obs(space, setup.normalizers.statistics())
        normalized = setup.for_model(obs)
        inputs = model.normalized(encode(model, obs, to_act=False).raw_inputs)
        inputs = {**inputs, **states}  # The observations are the steps of one episode.
        if critic:
            pairs = _of_actor(model, inputs, sb3_policy, normalized, critic, space.np_random)
        elif model.outputs.critic == "q":
            pairs = _of_q_net(model, inputs, sb3_policy, normalized)
        else:
            pairs = _of_actor_and_value(model, inputs, sb3_policy, normalized, sb3_states)
        with torch.no_grad():
            is_same = all(np.allclose(_flat(x), _flat(y), rtol=1e-3, atol=1e-3) for x, y in pairs)
        if not is_same:
            raise CaffePGError(
                f"the {type(sb3_policy).__name__} computes something that its layers do not show, "
                "as a subclass may, so nothing was written"
            )
        if states:
            states = dict(zip(states, model.act(inputs, None)[1]))
            with torch.no_grad():
                tensor, starts = sb3_policy.obs_to_tensor(normalized)[0], _no_start(sb3_policy)
                sb3_states = sb3_policy(tensor, sb3_states, starts, deterministic=True)[3]


def _no_start(policy: Any) -> Any:
    import torch

    return torch.zeros(1, device=policy.device)


def _zero_states(policy: Any) -> Any:
    """Return the states of a recurrent policy's actor and critic at an episode's start."""
    if not is_recurrent(policy):
        return None
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    zeros = _no_start(policy).expand(policy.lstm_hidden_state_shape).contiguous()
    return RNNStates((zeros, zeros), (zeros, zeros))


def _typical_obs(space: Any, statistics: dict[Any, Any]) -> Any:
    """Draw an observation whose normalised parts are near their mean, so that few are clipped."""

    def near_mean(key: Any, part: Any) -> Any:
        if key not in statistics:
            return part
        mean, deviation = statistics[key].mean, np.sqrt(statistics[key].var)
        return np.float32(space.np_random.normal(mean, 2 * deviation))

    return by_key(near_mean, space.sample())


def _of_actor_and_value(model: Model, inputs: Inputs, policy: Any, obs: Any, states: Any) -> Pairs:
    tensor = policy.obs_to_tensor(obs)[0]
    found = model.network.predict(tuple(model.outputs.sizes), inputs, 1)
    if "logits" in model.outputs.sizes:
        found[0] = model.probs(inputs, None)
    if states is None:
        theirs, value = policy.get_distribution(tensor), policy.predict_values(tensor)
    else:
        theirs = policy.get_distribution(tensor, states.pi, _no_start(policy))[0]
        value = policy.predict_values(tensor, states.vf, _no_start(policy))
    # MaskablePPO keeps the parts of an action under another name.
    distribution = getattr(theirs, "distributions", None) or theirs.distribution
    yield found, [*_distribution_params(distribution), value]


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
