"""Tests `train`, `evaluate` and `load`: their results, their settings and their errors."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from numpy.testing import assert_allclose, assert_array_equal

import caffepg
from caffepg import algorithms
from caffepg.config import config_file
from caffepg.config.resolve import OptionSources
from tests import toys
from tests.helpers import net_text, refused, same_weights, untimed, written


def test_the_seed_decides_the_parameters(train):
    assert same_weights(train(seed=3).policy, train(seed=3).policy)
    assert not same_weights(train(seed=3).policy, train(seed=4).policy)


def test_the_callback_sees_each_update_and_can_stop_the_run(train):
    seen = []
    run = train(steps=1000, callback=lambda metrics: seen.append(metrics) or len(seen) < 3)
    assert run.metrics == seen
    assert [row["time/total_timesteps"] for row in seen] == [64, 128, 192]
    expected = {"time/fps", "rollout/ep_rew_mean", "train/approx_kl", "train/value_loss"}
    assert expected <= set(seen[0])
    assert same_weights(caffepg.load(run.path), run.policy)


def test_a_callback_that_raises_loses_nothing(train):
    with pytest.raises(ZeroDivisionError):
        train(out="run", callback=lambda metrics: 1 / (metrics["time/iterations"] - 2))
    assert same_weights(caffepg.load("run"), train().policy)


def test_act_and_value_take_one_observation_or_any_number(train):
    policy = train(steps=1000).policy
    obs = np.linspace(-1, 1, 333)[:, None]
    assert_array_equal(policy.act(obs), [policy.act(row) for row in obs])
    assert_allclose(policy.value(obs), [policy.value(row) for row in obs], atol=1e-5)
    assert policy.act(obs[:0]).shape == (0,) and policy.act(obs[:1]).shape == (1,)
    policy.params()["value.1"][:] = 1000
    assert policy.value([0]) < 100
    with refused("NaN"):
        policy.act([np.nan])


def test_evaluate_is_the_plain_loop(train):
    policy, env, expected = train(env=toys.Ragged).policy, toys.Ragged(), []
    for seed in range(5, 12):
        (obs, _), total, over = env.reset(seed=seed), 0, False
        while not over:
            obs, reward, *flags, _ = env.step(policy.act(obs))
            total, over = total + reward, any(flags)
        expected.append(total)
    for form in ("tests.toys:Ragged-v0", toys.Ragged, env, SyncVectorEnv([toys.Ragged] * 3)):
        assert_array_equal(caffepg.evaluate(policy, form, episodes=7, seed=5), expected)
    with refused("has the space"):
        caffepg.evaluate(policy, "CartPole-v1")


def test_the_best_model_is_kept_and_evaluation_changes_nothing(train):
    options = {"env": toys.Aim, "steps": 640, "learning_rate": 0.05, "normalize_obs": True}
    run = train(eval_freq=64, n_eval_episodes=5, **options)
    scores = [row["eval/mean_reward"] for row in run.metrics]
    assert max(scores) > scores[-1]
    best = caffepg.evaluate(caffepg.load(run.path, best=True), toys.Aim, 5, seed=10**6)
    assert best.mean() == pytest.approx(max(scores))
    plain = train(**options)
    assert same_weights(run.policy, plain.policy)
    with refused("eval_freq"):
        caffepg.load(plain.path, best=True)


def test_a_target_score_stops_the_run(train):
    run = train("a2c", steps=10**6, eval_freq=40, target_score=4)
    scores = [row["eval/mean_reward"] for row in run.metrics if "eval/mean_reward" in row]
    assert scores[-1] == 4 and max(scores[:-1], default=0) < 4
    assert caffepg.resume(run.path).metrics == run.metrics


def test_defaults_then_preset_then_file_then_arguments():
    def saved(**options):
        run = caffepg.train("ppo", "CartPole-v1", steps=1, **options)
        settings = config_file.read(run.path).options
        return [settings[name] for name in ("vf_coef", "gamma", "n_epochs", "n_steps")]

    file = written("n_epochs: 2\nn_steps: 4\n", "c.yaml")
    assert saved(config=file, n_steps=8) == [0.5, 0.98, 2, 8]
    assert saved(config=file, preset=False) == [0.5, 0.99, 2, 4]


@pytest.mark.parametrize("algorithm", algorithms.NAMES)
def test_every_preset_is_valid(algorithm):
    presets = algorithms.presets(algorithm)
    for values in presets.values():
        settings = OptionSources(algorithms.find(algorithm).Settings, {}, preset=values).resolve()
        assert settings.steps == values["steps"]
        is_for_one_env = isinstance(settings, caffepg.OffPolicySettings)
        assert is_for_one_env or settings.n_envs >= 2 * settings.slots_per_group()
    assert ("Pendulum-v1" if algorithm in toys.NEED_A_BOX else "CartPole-v1") in presets


def test_a_runs_own_config_repeats_it_without_the_original_files(train):
    net = written(net_text())
    run = train(net=net, seed=5, learning_rate="lin_1e-2", env_kwargs={"length": 2})
    net.unlink()
    again = caffepg.train("ppo", "tests.toys:Sign-v0", config=run.path / "config.yaml")
    assert same_weights(again.policy, run.policy)
    assert untimed(again.metrics) == untimed(run.metrics)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"algorithm": "pp0"}, "did you mean 'ppo'"),
        ({"env": "Cartpole-v1"}, "did you mean 'CartPole-v1'"),
        ({"env": "CartPole-v9"}, "did you mean 'CartPole-v[01]'"),
        ({"env": "nowhere:Env-v0"}, "nowhere"),
        ({"env": "MiniGrid-Empty-5x5-v0"}, "module:Id"),
        ({"env": "what is this"}, "what is this"),
        ({"env": 3}, "env must be"),
        ({"env": lambda: None}, "returned None"),
        ({"env": toys.Sign()}, "n_envs asks for 4"),
        ({"env": "CartPole-v1", "env_kwargs": {"gravity": 1}}, "gravity"),
        ({"env_kwargs": {"thing": object()}}, "not plain data"),
        ({"wrappers": ["ClipRewrd"]}, "did you mean 'ClipReward'"),
        ({"net": "shard"}, "did you mean 'shared'"),
        ({"learning_rat": 1}, "did you mean 'learning_rate'"),
        ({"select": "gahter"}, "did you mean 'gather'"),
        ({"gamma": 1.5}, "gamma must be at least 0 and at most 1"),
        ({"gamma": float("nan")}, "finite"),
        ({"n_steps": 2.5}, "whole number"),
        ({"steps": 0}, "at least 1"),
        ({"seed": -1}, "at least 0"),
        ({"fast": "maybe"}, "true or false"),
        ({"learning_rate": "lin_x"}, "lin_1e-3"),
        ({"max_grad_norm": 0}, "above 0"),
        ({"callback": 3}, "function"),
        ({"n_steps": 10**10}, "rollout.*limit"),
        ({"algorithm": "reinforce", "batch_size": 10**9}, "limit"),
        ({"algorithm": "c51", "buffer_size": 10**12}, "replay buffer.*limit"),
        ({"algorithm": "c51", "env": toys.Aim}, "Discrete"),
        ({"algorithm": "c51", "v_min": 5, "v_max": 5}, "below v_max"),
        ({"algorithm": "c51", "gradient_steps": 10**6}, "gradient_steps.*limit"),
        ({"algorithm": "a2c", "return_steps": 3}, "advantage=n_step"),
        ({"algorithm": "a2c", "advantage": "n_step", "return_steps": 6}, "above n_steps"),
        ({"algorithm": "rloo", "group_size": 1}, "at least 2"),
        ({"algorithm": "grpo", "group_size": 3}, "multiple of group_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_leaves_nothing_behind(train, tmp_path, options, cause):
    with refused(cause):
        train(**options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text, cause",
    [
        ("gamma: 0.9\ngamma: 0.8", "line 2.*twice"),
        ("gama: 0.9", "did you mean 'gamma'"),
        ("gamma: 0,9", "finite number"),
        ("- gamma", "option: value"),
        ("gamma: [", "line"),
        ('net: "\\ud800.prototxt"', "net must be a path"),
        ("a: &x [*x]", "aliases"),
        (
            "a0: &a0 [1]" + "".join(f"\na{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]" for n in range(9)),
            "aliases",
        ),
        ("a: " + "[" * 1000, "nesting"),
        ("gamma: !!python/name:os.getcwd", "line 1"),
        ("format_version: 5", "upgrade"),
    ],
)
def test_bad_config_file(train, text, cause):
    with refused("c.yaml", cause):
        train(config=written(text, "c.yaml"))


def test_parameters_that_blow_up_are_not_saved(train):
    with refused("NaN", "learning_rate"):
        train(solver="sgd", learning_rate=1e30, max_grad_norm=None, out="run", checkpoint_freq=1)
    assert all(np.isfinite(array).all() for array in caffepg.load("run").params().values())


@pytest.mark.parametrize(
    "options, advice",
    [
        ({"clip_reward": 10, "normalize_reward": True}, "Leave it out"),
        ({"env": lambda: toys.Aim(action_space=spaces.Box(-1, 4, (1,))), "clip_reward": 1}, None),
    ],
)
def test_clipping_before_the_normalisation_of_rewards_gets_advice(train, caplog, options, advice):
    train(**options)
    assert advice in caplog.text if advice else not caplog.text


def test_an_oversized_rollout_is_refused_before_any_env_is_made(train):
    with refused("rollout.*limit"):
        train(env=pytest.fail, n_envs=2**16, n_steps=10**4)


def test_ataris_preset_is_not_for_ram_observations():
    assert algorithms.preset("ppo", "ALE/Pong-v5")
    assert not algorithms.preset("ppo", "ALE/Pong-ram-v5")
