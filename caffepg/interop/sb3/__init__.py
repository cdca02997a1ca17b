"""A run from a live model of Stable-Baselines3's. Only its user's own `load` unpickles."""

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
from caffepg.runs.writer import check_unused
from caffepg.training import Run

_TRIALS = 16


def from_sb3(
    model: Any,
    out: Any = None,
    env: str | None = None,
    *,
    vec_normalize: Any = None,
    **options: Any,
) -> Run:
    """Write a PPO or A2C model as a run in `out`, by default a new one under runs/.

    The env's id, its wrappers and its VecNormalize are those of the model's own env. Give `env`,
    with any `env_kwargs` and `wrappers`, and `vec_normalize` for a model that has none.
    """
    policies = optional_import("stable_baselines3.common.policies", "sb3")
    theirs = getattr(model, "policy", None)
    if not isinstance(theirs, policies.ActorCriticPolicy) or hasattr(theirs, "lstm_actor"):
        kind = type(model if theirs is None else theirs).__name__
        raise CaffePGError(
            f"from_sb3 takes a PPO or A2C model without an LSTM, as PPO.load returns, not a {kind}"
        )
    if options.keys() - {"env_kwargs", "wrappers"} or not isinstance(env, (str, type(None))):
        raise CaffePGError("from_sb3 takes an env id, and of the options env_kwargs and wrappers")
    if out is not None:
        check_unused(directory.as_path(out))

    setting = envs.setting_of(model, env, vec_normalize, options)
    translated = net.translate(theirs, setting.observation_space)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "net.prototxt")
        file.write_text(translated.text, encoding="utf-8")
        given = {**setting.options, **translated.options, "net": file, "gamma": model.gamma}
        settings = sources.resolve(AgentSettings, {}, None, given)
        spaces = (setting.observation_space, model.action_space)
        ours = build_model(settings, ("policy", "value"), *spaces)
        ours.parameters.assign(translated.params)
        ours.normalizer = envs.normalizer(setting.vec_normalize, ours.observations)
        policy = Policy(ours, EnvFactory.of(setting.id, vars(settings)))
        _check_alike(policy, theirs, setting.vec_normalize)

        path = directory.fresh_path("sb3", setting.id) if out is None else directory.as_path(out)
        state = {"steps": int(model.num_timesteps), "rewards": envs.rewards(setting.vec_normalize)}
        saving.write(path, policy, settings, state)
    log.info("%s has the policy and the critic, but not the optimiser or its settings", path)
    return Run(saving.load(path), path)


def _check_alike(policy: Policy, theirs: Any, vec_normalize: Any) -> None:
    """On random observations: the value, and what the action's distribution is made of."""
    import torch

    model, space = policy.model, copy.deepcopy(policy.model.observations.space)
    space.seed(0)
    for _ in range(_TRIALS):
        obs = envs.near_those_seen(space.sample(), vec_normalize, space.np_random)
        seen = theirs.obs_to_tensor(vec_normalize.normalize_obs(obs) if vec_normalize else obs)[0]
        with torch.no_grad():
            distribution, value = theirs.get_distribution(seen), theirs.predict_values(seen)
        expected = np.hstack([*_parameters(distribution.distribution), value.cpu()])[0]
        inputs = model.normalized(encode(model, obs, to_act=False).raw_inputs)
        found = model.network.predict(tuple(model.outputs.sizes), inputs, 1)
        if "logits" in model.outputs.sizes:
            found[0] = model.probs(inputs, None)
        if not np.allclose(np.hstack(found)[0], expected, rtol=1e-3, atol=1e-3):
            raise CaffePGError(
                f"the {type(theirs).__name__} computes something that its layers do not show, as "
                "a subclass may, so nothing was written"
            )


def _parameters(distribution: Any) -> list[Any]:
    """Of one of PyTorch's, or a list of them: the probabilities, or the mean and log_std."""
    if isinstance(distribution, list):
        return [part.probs.cpu() for part in distribution]
    if hasattr(distribution, "scale"):
        return [distribution.loc.cpu(), distribution.scale.log().cpu()]
    probs = distribution.probs.cpu().numpy()
    is_of_bits = type(distribution).__name__ == "Bernoulli"
    return [np.stack([1 - probs, probs], 2).reshape(1, -1) if is_of_bits else probs]
