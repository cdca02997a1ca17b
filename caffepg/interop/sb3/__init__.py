"""Converts a Stable-Baselines3 model to a run.

The user loads the model and passes the object, so caffepg itself never unpickles a file.
"""

from __future__ import annotations

import copy
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from caffepg.agent import saving
from caffepg.agent.components import build_model
from caffepg.agent.policy import Policy, encode
from caffepg.config import sources
from caffepg.config.settings import AgentSettings
from caffepg.envs.make import EnvFactory
from caffepg.errors import CaffePGError, log, optional_import
from caffepg.interop.sb3 import envs, net
from caffepg.runs import directory
from caffepg.training import Run

_TEST_OBSERVATIONS = 16


def from_sb3(
    model: Any,
    out: Any = None,
    env: str | None = None,
    *,
    vec_normalize: Any = None,
    **options: Any,
) -> Run:
    """Write a PPO or A2C model of Stable-Baselines3 as a run.

    The run has the policy and the critic, but not the optimiser or its settings. The env's id, its
    wrappers and its VecNormalize are read from the model's own env. Nothing is written unless the
    converted net gives the model's outputs on random observations.

    Args:
        model: A PPO or A2C model without an LSTM, such as `PPO.load` returns.
        out: The run directory. The default is a new directory under runs/.
        env: A Gymnasium id, for a model that has no env or whose env cannot be made again.
        vec_normalize: The model's VecNormalize, for a model that has no env.
        **options: `env_kwargs` and `wrappers`, as `train` takes them.

    Returns:
        The new run, which can be evaluated, exported, or used as `start_from`.

    Raises:
        CaffePGError: Stable-Baselines3 is not installed, an argument is wrong, `out` is in use, or
            a part of the model cannot be converted.
    """
    policies = optional_import("stable_baselines3.common.policies", "sb3")
    sb3_policy = getattr(model, "policy", None)
    if not isinstance(sb3_policy, policies.ActorCriticPolicy) or hasattr(sb3_policy, "lstm_actor"):
        kind = type(model if sb3_policy is None else sb3_policy).__name__
        raise CaffePGError(
            f"from_sb3 takes a PPO or A2C model without an LSTM, as PPO.load returns, not a {kind}"
        )
    if options.keys() - {"env_kwargs", "wrappers"} or not isinstance(env, (str, type(None))):
        raise CaffePGError("from_sb3 takes an env id, and of the options env_kwargs and wrappers")
    if out is not None:
        directory.check_unused(directory.as_path(out))

    setup = envs.setup_of(model, env, vec_normalize, options)
    translated = net.translate(sb3_policy, setup.observation_space)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "net.prototxt")
        file.write_text(translated.text, encoding="utf-8")
        given = {**setup.options, **translated.options, "net": file, "gamma": model.gamma}
        settings = sources.resolve(AgentSettings, {}, None, given)
        spaces = (setup.observation_space, model.action_space)
        converted = build_model(settings, ("policy", "value"), *spaces)
        converted.parameters.assign(translated.params)
        converted.normalizer = envs.normalizer(setup.vec_normalize, converted.observations)
        policy = Policy(converted, EnvFactory.of(setup.id, vars(settings)))
        _check_same_outputs(policy, sb3_policy, setup.vec_normalize)

        path = directory.fresh_path("sb3", setup.id) if out is None else directory.as_path(out)
        rewards = envs.reward_statistics(setup.vec_normalize)
        state = {"steps": int(model.num_timesteps), "rewards": rewards}
        saving.write(path, policy, settings, state)
    log.info("%s has the policy and the critic, but not the optimiser or its settings", path)
    return Run(saving.load(path), path)


def _check_same_outputs(policy: Policy, sb3_policy: Any, vec_normalize: Any) -> None:
    """Raise an error unless both policies give the same values and action distributions."""
    import torch

    model, space = policy.model, copy.deepcopy(policy.model.observations.space)
    space.seed(0)
    for _ in range(_TEST_OBSERVATIONS):
        obs = envs.typical_obs(space.sample(), vec_normalize, space.np_random)
        normalized = vec_normalize.normalize_obs(obs) if vec_normalize else obs
        tensor = sb3_policy.obs_to_tensor(normalized)[0]
        with torch.no_grad():
            params = _distribution_params(sb3_policy.get_distribution(tensor).distribution)
            expected = np.hstack([*params, sb3_policy.predict_values(tensor).cpu()])[0]
        inputs = model.normalized(encode(model, obs, to_act=False).raw_inputs)
        found = model.network.predict(tuple(model.outputs.sizes), inputs, 1)
        if "logits" in model.outputs.sizes:
            found[0] = model.probs(inputs, None)
        if not np.allclose(np.hstack(found)[0], expected, rtol=1e-3, atol=1e-3):
            raise CaffePGError(
                f"the {type(sb3_policy).__name__} computes something that its layers do not show, "
                "as a subclass may, so nothing was written"
            )


def _distribution_params(distribution: Any) -> list[Any]:
    """Return the probabilities, or the mean and log_std, of a PyTorch distribution or a list."""
    if isinstance(distribution, list):
        return [part.probs.cpu() for part in distribution]
    if hasattr(distribution, "scale"):
        return [distribution.loc.cpu(), distribution.scale.log().cpu()]
    probs = distribution.probs.cpu().numpy()
    is_bernoulli = type(distribution).__name__ == "Bernoulli"
    return [np.stack([1 - probs, probs], 2).reshape(1, -1) if is_bernoulli else probs]
