"""Converts a Stable-Baselines3 model to a run.

The user loads the model and passes the object, so caffepg itself never unpickles a file.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from caffepg.agent import saving
from caffepg.agent.components import build_model
from caffepg.agent.policy import Policy
from caffepg.config import sources
from caffepg.config.settings import AgentSettings
from caffepg.envs.make import EnvFactory
from caffepg.errors import CaffePGError, log
from caffepg.interop.sb3 import envs, net, networks, verify
from caffepg.runs import directory
from caffepg.training import Run
from caffepg.training.state import flatten


def from_sb3(
    model: Any,
    out: Any = None,
    env: str | None = None,
    *,
    vec_normalize: Any = None,
    **options: Any,
) -> Run:
    """Write a model of Stable-Baselines3 as a run.

    The run has the policy, the critics and SAC's temperature. It does not have the optimiser or its
    settings, the target nets or the replay buffer. The env's id, its wrappers and its VecNormalize
    are read from the model's own env. Nothing is written unless the converted nets give the model's
    outputs on random observations.

    Args:
        model: A PPO, A2C, SAC, TD3, DDPG or DQN model, or sb3-contrib's TRPO, such as `PPO.load`
            returns.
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
    outputs = net.outputs_of(model)
    if options.keys() - {"env_kwargs", "wrappers"} or not isinstance(env, (str, type(None))):
        raise CaffePGError("from_sb3 takes an env id, and of the options env_kwargs and wrappers")
    if out is not None:
        directory.check_unused(directory.as_path(out))

    setup = envs.setup_of(model, env, vec_normalize, options)
    translated = net.translate(model.policy, outputs, setup.observation_space)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "net.prototxt")
        file.write_text(translated.text, encoding="utf-8")
        given = {**setup.options, **translated.options, "net": file, "gamma": model.gamma}
        settings = sources.resolve(AgentSettings, {}, None, given)
        spaces = (setup.observation_space, model.action_space)
        converted = build_model(settings, outputs, *spaces)
        converted.parameters.assign(translated.params)
        converted.normalizer = envs.normalizer(setup.vec_normalize, converted.observations)
        policy = Policy(converted, EnvFactory.of(setup.id, vars(settings)))
        critic = None
        if translated.critics:
            critic = networks.critic(settings, converted, translated.critics)
        verify.check_same_outputs(converted, critic, model.policy, setup.vec_normalize)

        path = directory.fresh_path("sb3", setup.id) if out is None else directory.as_path(out)
        rewards = envs.reward_statistics(setup.vec_normalize)
        state = {"steps": int(model.num_timesteps), "rewards": rewards}
        if critic:
            state["networks"] = flatten([critic, networks.temperature(model)])
        saving.write(path, policy, settings, state)
    log.info("%s has the policy and the critic, but not the optimiser or its settings", path)
    count = len(translated.critics)
    if count and count != (1 if type(model).__name__ == "DDPG" else 2):
        log.warning("a fine-tune starts from the model's critics only with n_critics=%d", count)
    return Run(saving.load(path), path)
