"""Tests the option start_from, which starts a run from the model of an earlier run."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import caffepg
from caffepg import algorithms, cli
from caffepg.config import config_file
from caffepg.runs import checkpoints
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import INPUT, ROOT, dense, layer, net_text, refused, same_weights, written

SIGN = "tests.toys:Sign-v0"


def test_with_a_learning_rate_near_zero_a_run_scores_as_its_source(train):
    far = {"env_kwargs": {"centre": 5000}, "frame_stack": 2, "normalize_obs": True, "net": "shared"}
    source = train(steps=3000, learning_rate=3e-3, **far)
    tuned = train("a2c", start_from=source.path, learning_rate=1e-12, seed=5)
    scores = [caffepg.evaluate(run.policy, SIGN).mean() for run in (source, tuned)]
    assert scores == [4, 4]
    assert config_file.read(tuned.path).options["start_from"] == str(source.path)


def test_both_normalisers_keep_their_statistics(train):
    def counts(run):
        files = checkpoints.latest(run.path / "checkpoints").files
        rewards = checkpoints.unpack(files)["ranks"][0]["collector"]["rewards"]
        return run.policy.model.normalizer.state()["obs"]["sums"][0], rewards["sums"][0]

    source = train(normalize_obs=True, normalize_reward=True)
    assert counts(train(start_from=source.path, steps=64)) == ([128 + 64], [128 + 64])


@pytest.mark.parametrize("first, second", [("ppo", "grpo"), ("reinforce", "ppo"), ("a2c", "qac")])
def test_another_algorithm_keeps_the_policy_and_names_what_is_new(train, first, second, caplog):
    source = train(first).policy.params()
    with caplog.at_level("INFO"):
        tuned = train(second, start_from="run0", learning_rate=0).policy.params()
    assert all(np.array_equal(tuned[name], source[name]) for name in tuned.keys() & source.keys())
    assert "logits.0" in tuned and ("layers are new" in caplog.text) == (second != "grpo")


def test_a_users_net_without_a_critic_gets_the_shipped_one(train):
    source = train("reinforce", net=written(INPUT + dense("logits", "obs"))).policy.params()
    tuned = train("ppo", start_from="run0", learning_rate=0).policy.params()
    assert np.array_equal(tuned["logits.0"], source["logits.0"]) and "vf_fc1.0" in tuned


@pytest.mark.extended
def test_a_run_needs_neither_the_users_files_nor_later_its_source(train):
    net = written(INPUT + dense("fc", "obs") + dense("scores", "fc"))
    train(net=net, blobs={"logits": "scores"}, critic_net="value", out="source")
    net.unlink()
    assert cli.main("train --from source --steps 64 --n-steps 8 --out tuned".split()) == 0
    assert cli.main("train rloo --from source --steps 64 --out other".split()) == 0
    assert cli.main("train --config tuned/config.yaml --out again".split()) == 0
    assert same_weights(caffepg.load("again"), caffepg.load("tuned"))
    shutil.rmtree("source")
    assert len(caffepg.resume("tuned", steps=128).metrics) == 4


def test_a_preset_does_not_replace_the_net_or_its_noise(train):
    source = train(env="Pendulum-v1", log_std_init=-2).policy
    options = {"start_from": "run0", "learning_rate": 0, "n_steps": 8}
    assert same_weights(train("ppo", "Pendulum-v1", **options).policy, source)
    with refused("has the space"):
        train("ppo", "MountainCarContinuous-v0", **options)
    assert train(env="Pendulum-v1", log_std_init=0, **options).policy.params()["log_std.0"] == 0


def test_a_run_of_version_1_can_be_the_source(train):
    source = next(path.parent for path in (ROOT / "tests/fixtures/v1").glob("ppo*/config.yaml"))
    tuned = train("ppo", config_file.read(source).env, start_from=source, learning_rate=0)
    assert same_weights(tuned.policy, caffepg.load(source))


def test_what_would_change_the_policy_is_refused(train):
    train(env=toys.Aim, net=written(net_text().replace("logits", "mean")), out="source")
    other = written(
        net_text(layer("tanh", "TanH", "fc"), "tanh").replace("logits", "mean"), "b.txt"
    )
    for words, options in [
        ("other actions than its own", {"net": other}),
        ("normalize_obs: True", {"normalize_obs": False}),
        ("squash: False", {"squash": True, "rescale_actions": False}),
        ("rescale_actions: True", {"distribution": "von_mises"}),
        ("has the space", {"frame_stack": 2}),
    ]:
        with refused("cannot start from source", words):
            train(env=toys.Aim, start_from="source", **options)
    with refused("nowhere is not a run"):
        train(start_from=Path("nowhere"))


@pytest.mark.parametrize("algorithm", algorithms.NAMES)
def test_with_no_new_options_it_has_the_earlier_settings_and_acts_alike(train, algorithm):
    env = "tests.toys:Sign-v0" if algorithm in ("dqn", "c51") else "tests.toys:Aim-v0"
    given = {"gamma": 0.7, "learning_rate": 2e-3, "seed": 3, "max_grad_norm": 2, "steps": 64}
    given.update({"noise_std": 0.3} if algorithm in ("td3", "ddpg") else {})
    given.update({"log_std_init": -1} if algorithm in ("ppo", "a2c", "reinforce") else {})
    first = train(algorithm, env, **given)

    class Stop(caffepg.Callback):
        def on_start(self, agent):
            return False

    second = caffepg.train(algorithm, env, start_from=first, callback=Stop())
    earlier, later = (config_file.read(run.path).options for run in (first, second))
    assert later == {**earlier, "start_from": later["start_from"]}
    obs = np.linspace(-1, 1, 9)[:, None]
    assert same_weights(first.policy, second.policy)
    assert np.array_equal(first.policy.act(obs), second.policy.act(obs))


def test_a_first_value_is_applied_if_it_is_new_and_not_if_a_config_repeats_it(train):
    file = written("ent_coef: auto_0.5\nlearning_rate: 0.01", "c.yaml")
    first = train("sac", toys.Aim, config=file)
    learnt = first.metrics[-1]["train/ent_coef"]
    assert learnt < 0.45
    for given, expected in [({}, learnt), ({"ent_coef": "auto_0.02"}, 0.02)]:
        run = train("sac", toys.Aim, start_from=first, config=file, steps=36, **given)
        assert run.metrics[-1]["train/ent_coef"] == pytest.approx(expected, rel=0.02)


def test_weights_reach_each_q_function_of_a_separate_critic(train):
    text = INPUT + INPUT.replace("obs", "action") + dense("mean", "obs")
    text += layer("both", "Concat", "obs", more='bottom: "action"') + dense("q", "both")
    first = train("qac", toys.Aim, net=written(text))
    options = {"net": "net.prototxt", "weights": first.path / "model.caffemodel", "buffer_size": 9}
    with in_memory("td3", toys.Aim, **options) as trainer:
        found = trainer.algorithm.critic.params()
    assert all(np.array_equal(found[f"q{i}/q.0"], first.policy.params()["q.0"]) for i in (0, 1))


def test_a_reached_target_is_dropped_and_an_env_object_keeps_its_eval_env(train):
    options = {"eval_env": "tests.toys:Sign-v0", "eval_freq": 64, "target_score": -9, "n_envs": 1}
    first = train(env=toys.Sign(), **options)
    run = caffepg.train("ppo", toys.Sign(), start_from=first)
    assert [x["time/total_timesteps"] for x in run.metrics if "eval/mean_reward" in x] == [64, 128]
