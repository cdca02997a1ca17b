"""Converts a Stable-Baselines3 model to a run.

The user loads the model and passes the object, so caffepg itself never unpickles a file.
"""

from __future__ import annotations

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from caffepg import algorithms
from caffepg.agent import saving
from caffepg.agent.build import build_model
from caffepg.agent.policy import Policy
from caffepg.agent.state import flatten
from caffepg.config.options import switched_off
from caffepg.config.resolve import OptionSources
from caffepg.config.settings import AgentSettings
from caffepg.envs.source import EnvSource
from caffepg.errors import CaffePGError, log
from caffepg.interop.sb3 import envs, episodes, net, networks, settings, verify
from caffepg.nn.architecture import as_extracted
from caffepg.runs import directory
from caffepg.spaces.images import is_byte_image
from caffepg.training.api import Run


def from_sb3(
    model: Any,
    out: Any = None,
    env: str | None = None,
    *,
    vec_normalize: Any = None,
    **options: Any,
) -> Run:
    """Write a model of Stable-Baselines3 as a run.

    The run has the policy, the critics, SAC's temperature, and the model's settings, which a
    fine-tune inherits. It does not have the optimiser's state, the target nets or the replay
    buffer. The env's id, its wrappers and its VecNormalize are read from the model's own env.

    Nothing is written unless the converted nets give the model's outputs on random observations,
    and the model's actions in two seeded episodes. The run's env must repeat the observations,
    lengths and scores of those episodes. They are played in the model's own env, whose statistics
    and logs stay as they are. A later `model.learn` starts a new episode there.

    Args:
        model: A PPO, A2C, SAC, TD3, DDPG or DQN model, or sb3-contrib's TQC, TRPO, MaskablePPO or
            RecurrentPPO, such as `PPO.load` returns.
        out: The run directory. The default is a new directory under runs/.
        env: A Gymnasium id, for a model that has no env or whose env cannot be made again.
        vec_normalize: The model's VecNormalize, for a model that was loaded without it. False says
            that the model's observations were not normalised.
        **options: `env_kwargs` and `wrappers`, as `train` takes them.

    Returns:
        The new run, which can be evaluated, exported, or used as `start_from`.

    Raises:
        CaffePGError: Stable-Baselines3 is not installed, an argument is wrong, `out` is in use, a
            part of the model cannot be converted, or the env that is given is not the model's.
    """
    outputs = net.outputs_of(model)
    if options.keys() - {"env_kwargs", "wrappers"} or not isinstance(env, (str, type(None))):
        raise CaffePGError("from_sb3 takes an env id, and of the options env_kwargs and wrappers")
    if out is not None:
        directory.check_unused(directory.as_path(out))

    setup = envs.setup_of(model, env, vec_normalize, options)
    algorithm = settings.algorithm_of(model)
    kind = algorithms.find(algorithm).Settings if algorithm else AgentSettings
    given = {
        **switched_off(kind),
        **settings.of_model(model, kind, setup.normalizers),
        **setup.normalizers.options(),
        "action_masks": net.is_maskable(model.policy),
    }
    if any(is_byte_image(envs.parts(setup.space).get(x)) for x in setup.normalizers.statistics()):
        given["features_extractor"] = "flatten"  # Bytes that are no image can then be normalised.
    space = as_extracted(setup.space, OptionSources(kind, given).resolve())
    translated = net.translate(model.policy, outputs, space, setup.transposed)

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "net.prototxt")
        file.write_text(translated.text, encoding="utf-8")
        resolved = OptionSources(kind, {**given, **translated.options, "net": file}).resolve()
        converted = build_model(resolved, outputs, setup.space, model.action_space)
        converted.parameters.assign(translated.params)
        converted.normalizer = setup.normalizers.for_observations(converted.observations)
        critic = None
        if translated.critics:
            critic = networks.critic(resolved, converted, translated.critics)
        verify.check_same_outputs(converted, critic, model.policy, setup)
        is_given = bool(env or options)
        setup = episodes.checked(model, Policy(converted, EnvSource()), setup, is_given)

        resolved = dataclasses.replace(resolved, **setup.options)
        policy = Policy(converted, EnvSource(setup.id).with_options(vars(resolved)))
        state: dict[str, Any] = {"steps": int(model.num_timesteps)}
        state["inherited"] = settings.inherited(kind)
        state["rewards"] = setup.normalizers.reward_statistics()
        if critic:
            state["networks"] = flatten([critic, networks.temperature(model)])
        name = setup.id and setup.id.rpartition(":")[2]
        path = directory.fresh_path("sb3", name) if out is None else directory.as_path(out)
        saving.write(path, policy, resolved, state, algorithm)
    log.info("%s has the model's nets and settings, but not its optimiser's state", path)
    return Run(saving.load(path), path)
