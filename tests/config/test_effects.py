"""Each option about learning, set to another value, changes the run or is refused."""

import pytest

import caffepg
from caffepg import algorithms
from caffepg.config import config_file, kinds, options
from caffepg.config.settings import AgentSettings
from tests import toys
from tests.helpers import flat, refused, written

# These decide how a run is carried out or watched, or they name a file or a part of the env.
NOT_ABOUT_LEARNING = {
    *("fast", "jit", "select", "workers", "native_vector", "envpool", "threads", "log_freq"),
    *(options.declared(caffepg.Settings).keys() - options.declared(AgentSettings)),
    *("net", "critic_net", "blobs", "weights", "start_from", "reference", "distribution"),
    *("env_kwargs", "wrappers", "info_keys", "part_rewards", "action_masks"),
    *("features_extractor", "flatten_grids"),
}
# The values that are tried where no rule gives one that can show in so short a run.
OTHER = {
    **{"steps": 160, "n_envs": 8, "group_size": 2, "net_arch": [5], "solver": "sgd"},
    **{"max_grad_norm": 1e-4, "clip_reward": 0.01, "concentration": [3], "sde_sample_freq": 2},
    **{"target_kl": 1e-9, "clip_range": 1e-5, "clip_range_vf": 1e-5, "target_noise_clip": 0.01},
    **{"buffer_size": 20, "batch_size": 7, "target_update_interval": 3, "train_freq": 3},
    **{"ortho_init": False, "target_entropy": 50.0, "cg_max_steps": 1, "v_min": -3, "v_max": 3},
    **{"line_search_max_iter": 1, "n_epochs": 3, "gradient_steps": 3, "tau": 0.3},
    **{"learning_starts": 64, "exploration_final_eps": 0.9, "n_critics": 16},
}


class Dear(toys.Sign):
    def reward(self, action):
        return 0.3 * super().reward(action)


def other_value(option, value):
    if option.name in OTHER:
        return OTHER[option.name]
    if option.choices:
        return next(choice for choice in reversed(option.choices) if choice != value)
    if option.kind in (kinds.BOOL, kinds.REWARD_NORMALIZATION):
        return not value
    if option.kind is kinds.INT:
        return (value or 1) + 1
    return value / 2 if isinstance(value, float) and value else 0.3


@pytest.mark.parametrize(
    "algorithm",
    [
        name if name in ("reinforce", "sac") else pytest.param(name, marks=pytest.mark.extended)
        for name in algorithms.NAMES
    ],
)
def test_each_option_changes_the_run_or_is_refused(train, algorithm):
    env = Dear if algorithm in ("dqn", "c51") else toys.Aim
    base = {"steps": 96, "net_arch": [4], "learning_rate": 0.02}
    if algorithm == "trpo":  # With this the first length of a step is too long.
        base.update(target_kl=5.0, cg_damping=1e-4)
    if algorithm in ("dqn", "c51"):
        base.update(exploration_fraction=0.9, target_update_interval=16, train_freq=1)
    if algorithm in ("reinforce", "rloo", "grpo", "a2c", "qac"):
        base.update(batch_size=8, update="sequential")
    first = train(algorithm, env, **base)
    stored = config_file.read(first.path).options
    declared = options.declared(algorithms.find(algorithm).Settings)
    without_effect = []
    for name in declared.keys() - NOT_ABOUT_LEARNING:
        value = other_value(declared[name], stored[name])
        if name == "ortho_init" and stored["pytorch_init"]:
            value = True
        try:
            run = train(algorithm, env, **{**base, name: value})
        except caffepg.CaffePGError:
            continue
        if flat(run.policy.params()).tolist() == flat(first.policy.params()).tolist():
            without_effect.append(name)
    assert not without_effect


@pytest.mark.parametrize(
    "algorithm, given, condition",
    [
        ("a2c", {"advantage": "td", "gae_lambda": 0.5}, "advantage is gae"),
        ("ppo", {"sequence_length": 4}, "recurrent"),
        ("ppo", {"squash": True}, "Box"),
        ("dqn", {"learning_starts": 5000}, "steps must be higher"),
    ],
)
def test_the_refusal_names_the_condition_for_an_argument_and_for_a_file(
    algorithm, given, condition
):
    file = written("\n".join(f"{name}: {value}" for name, value in given.items()), "c.yaml")
    for arguments in (given, {"config": file}):
        with refused("would have no effect", condition):
            caffepg.train(algorithm, toys.Sign, steps=64, **arguments)


def test_saved_settings_may_hold_an_option_that_no_longer_applies(train):
    first = train("a2c", gae_lambda=0.5)
    train("a2c", config=first.path, advantage="td")
    train("a2c", start_from=first, advantage="td")


def test_a_study_does_not_search_an_option_that_cannot_apply():
    with refused("the space has gae_lambda", "advantage is gae"):
        caffepg.tune("a2c", "tests.toys:Sign-v0", advantage="td", space={"gae_lambda": [0.5, 0.6]})
