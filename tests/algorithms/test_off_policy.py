"""Tests SAC, TQC, TD3, DDPG and DQN on tiny envs whose right answers are known."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import caffepg
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import INPUT, dense, layer, refused, same_weights, untimed, written

CONTINUOUS = ("sac", "tqc", "td3", "ddpg")
SMALL = {"net_arch": [32], "batch_size": 32, "learning_starts": 50, "buffer_size": 2000}
AIM, BOX = "tests.toys:Aim-v0", toys.Aim.action_space


def trained(algorithm, env, steps, **options):
    """Return the trainer, which is closed, after that many steps."""
    with in_memory(algorithm, env, **{**SMALL, "steps": steps, **options}) as trainer:
        rows = []
        while not trainer.finished:
            rows += filter(None, [trainer.update()])
    return trainer, rows


class Loop(toys.Toy):
    """Always shows 0 and pays 1."""

    def observe(self):
        return np.zeros(1, np.float32)


@pytest.mark.parametrize("algorithm", [*CONTINUOUS, "dqn"])
@pytest.mark.parametrize("truncates, expected", [(False, 1), (True, 2)])
def test_q_bootstraps_through_a_truncation_and_not_a_termination(algorithm, truncates, expected):
    options = {"gamma": 0.5, "tau": 0.2, "learning_rate": "lin_1e-2", "gradient_steps": 4}
    space, options = (BOX, options) if algorithm != "dqn" else (spaces.Discrete(2), options)
    options.update(
        {"sac": {"ent_coef": 0}, "tqc": {"ent_coef": 0}, "dqn": {"target_update_interval": 4}}.get(
            algorithm, {}
        )
    )
    env = lambda: Loop(action_space=space, truncates=truncates)  # noqa: E731
    trainer, _ = trained(algorithm, env, 150 if algorithm != "dqn" else 400, **options)
    if algorithm == "dqn":
        q = trainer.agent.policy.value([0.0])
    else:
        q = trainer.algorithm.critic.forward({"obs": [[0.0]], "action": [[0.3]]})["q"]
    assert_allclose(np.mean(q) if algorithm == "tqc" else q, expected, atol=0.05)


def test_n_step_returns_give_the_same_q():
    options = {"gamma": 0.5, "n_steps": 3, "learning_rate": "lin_1e-2", "train_freq": 1}
    env = lambda: toys.Toy(length=5)  # noqa: E731
    trainer, _ = trained("dqn", env, 900, target_update_interval=20, **options)
    values = trainer.agent.policy.value(np.arange(5.0)[:, None])
    assert_allclose(values, 2 - 2 * 0.5 ** np.arange(5, 0, -1), atol=0.1)


@pytest.mark.parametrize("algorithm", CONTINUOUS)
def test_it_finds_the_best_action_in_a_lopsided_box(algorithm):
    options = {
        "gamma": 0.1,
        "learning_rate": "lin_1e-2",
        "action_noise": "normal",
        "noise_std": 0.3,
    }
    policy = trained(algorithm, AIM, 1000, **options)[0].agent.policy
    assert_allclose(policy.act([[-0.7], [0.7]]), [[1.3], [2.7]], atol=0.25)


@pytest.mark.parametrize("given, target", [("auto", -2), (0.5, 0.5)])
def test_sacs_entropy_settles_at_its_target(given, target):
    class Bowl(Loop):
        action_space = spaces.Box(np.float32([[0], [-9]]), np.float32([[2], [-7]]))

        def reward(self, action):
            return -np.abs(action.ravel() - [1.2, -8.3]).sum()

    options = {"learning_rate": "lin_2e-2", "ent_coef": "auto_0.3", "target_entropy": given}
    trainer, rows = trained("sac", Bowl, 1000, log_freq=5, **options)
    assert np.mean([row["train/entropy"] for row in rows[-20:]]) == pytest.approx(target, abs=0.2)
    # This estimate of the entropy uses only the actions, which are in a Box with sides of 2.
    actions = trainer.agent.policy.act(np.zeros((20_000, 1)), deterministic=False).reshape(-1, 2)
    histograms = [np.histogram(column, 100, density=True) for column in actions.T]
    entropy = -sum((p * np.log(p + 1e-12) * np.diff(edges)).sum() for p, edges in histograms)
    assert entropy == pytest.approx(target, abs=0.25)


@pytest.mark.parametrize("double_q", [False, True])
def test_dqn_bootstraps_only_from_allowed_actions(double_q):
    """Action 2 pays most, but it is allowed only in the first of two states."""

    class Gate(toys.Toy):
        action_space, length = spaces.Discrete(3), 2

        def info(self):
            return {"action_mask": np.int8([1, 1, self.t == 0])}

        def reward(self, action):
            assert action < 2 or self.t == 0
            return [0.0, 1.0, 5.0][action]

    options = {"gamma": 1, "learning_rate": "lin_2e-2", "target_update_interval": 20}
    options.update(train_freq=1, exploration_final_eps=1, double_q=double_q)
    policy = trained("dqn", Gate, 700, **options)[0].agent.policy
    assert policy.value([0.0]) == pytest.approx(6, abs=0.15)


def test_gradient_steps_follow_the_collected_steps():
    options = {"n_envs": 2, "train_freq": 5, "learning_starts": 20}
    for given, expected in [(-1, 40), (3, 12)]:
        _, rows = trained("td3", AIM, 60, gradient_steps=given, **options)
        assert rows[-1]["train/n_updates"] == expected
    _, rows = trained("ddpg", AIM, 60, train_freq=(1, "episode"), gradient_steps=-1)
    assert rows[-1]["train/n_updates"] == 12  # Three episodes of 4 steps end after step 50.


def test_metrics_and_callbacks_come_at_an_interval():
    calls, options = [], {"gradient_steps": 0, "train_freq": 50, "buffer_size": 100}
    run = caffepg.train("dqn", toys.Sign, 12_320, callback=calls.append, **options)
    expected = [*range(100, 10_001, 100), 11_000, 12_000, 12_350]
    assert [row["time/total_timesteps"] for row in run.metrics] == expected
    assert len(calls) == len(expected)


@pytest.mark.parametrize(
    "algorithm, env, options, cause",
    [
        ("sac", "CartPole-v1", {}, "needs a Box of continuous actions, not Discrete"),
        ("td3", toys.Parts, {}, "needs a Box of continuous actions, not Dict"),
        ("ddpg", lambda: toys.Toy(action_space=spaces.Box(0, np.inf)), {}, "unbounded"),
        ("dqn", AIM, {}, "dqn needs Discrete"),
        ("sac", AIM, {"net": "lstm"}, "recurrent"),
        ("td3", AIM, {"net": "lstm"}, "recurrent"),
        ("dqn", "CartPole-v1", {"net": "lstm"}, "recurrent"),
        ("sac", AIM, {"squash": False}, "needs squash"),
        ("sac", AIM, {"ent_coef": "automatic"}, "ent_coef must be"),
        ("sac", AIM, {"ent_coef": "auto_0"}, "ent_coef must be"),
        ("sac", AIM, {"target_entropy": "high"}, "target_entropy must be"),
        ("ppo", AIM, {"ent_coef": "auto"}, "ent_coef must be"),
        ("td3", AIM, {"use_sde": True}, "deterministic"),
        ("td3", AIM, {"action_noise": "pink"}, "action_noise"),
        ("td3", AIM, {"train_freq": (2, "episode")}, "one episode"),
        ("sac", AIM, {"critic_net": "value"}, "depends on an input 'action'"),
        ("sac", AIM, {"buffer_size": 10**12}, "replay buffer.*RAM"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(algorithm, env, options, cause):
    with refused(cause):
        caffepg.train(algorithm, env, 10, out="run", **options)
    assert not Path("run").exists()


ACTOR = INPUT + dense("h", "obs", 8) + layer("f", "TanH", "h", "h") + dense("mu", "h", 1)
CRITIC = (
    INPUT.replace("obs", "state")
    + INPUT.replace("obs", "control")
    + layer("both", "Concat", "state", more='bottom: "control"')
    + dense("h", "both", 8)
    + layer("f", "ReLU", "h", "h")
    + dense("worth", "h", 5)
)


@pytest.mark.binding
@pytest.mark.parametrize("algorithm", CONTINUOUS)
def test_a_users_own_actor_and_critic_resume_without_their_files(algorithm):
    files = {"net": written(ACTOR, "actor.prototxt"), "critic_net": written(CRITIC, "q.prototxt")}
    options = {"blobs": {"mean": "mu", "q": "worth", "action": "control"}, **files}
    options.update(batch_size=16, learning_starts=20, log_freq=10)
    whole = caffepg.train(algorithm, AIM, 60, **options)
    stop = lambda metrics: metrics["time/total_timesteps"] < 30  # noqa: E731
    caffepg.train(algorithm, AIM, 60, out="run", callback=stop, **options)
    for path in files.values():
        path.unlink()
    resumed = caffepg.resume("run")
    assert same_weights(resumed.policy, whole.policy)
    assert untimed(resumed.metrics) == untimed(whole.metrics)
    assert whole.policy.params()["h.0"].shape == (8, 1)


def test_an_actors_own_tanh_is_not_applied_twice():
    net = written(ACTOR + layer("bounded", "TanH", "mu", "mean"))
    policy = caffepg.train("td3", AIM, 1, net=net).policy
    policy.set_params({"mu.0": np.zeros((1, 8)), "mu.1": [20.0]})
    assert policy.act([0.0]) == BOX.high
    with refused("deterministic"):
        policy.log_prob([0.0], [1.0])


PICTURE = spaces.Box(0, 255, (12, 12, 3), np.uint8)


@pytest.mark.extended
@pytest.mark.parametrize("algorithm", ["sac", "td3", "dqn"])
@pytest.mark.parametrize(
    "space", [PICTURE, spaces.Dict(eye=PICTURE, gear=spaces.Discrete(3))], ids=["image", "Dict"]
)
def test_images_get_a_cnn_and_resume_exactly(algorithm, space):
    actions = spaces.Discrete(2) if algorithm == "dqn" else BOX
    env = lambda: toys.Random(observation_space=space, action_space=actions)  # noqa: E731
    options = {
        "batch_size": 4,
        "learning_starts": 12,
        "buffer_size": 16,
        "log_freq": 4,
        "n_steps": 2,
    }
    whole = caffepg.train(algorithm, env, 28, **options)
    stop = lambda metrics: metrics["time/total_timesteps"] < 20  # noqa: E731
    caffepg.train(algorithm, env, 28, out="run", callback=stop, **options)
    assert same_weights(caffepg.resume("run", env=env).policy, whole.policy)
    assert any(array.ndim == 4 for array in whole.policy.params().values())
    if algorithm != "dqn":
        with in_memory(algorithm, env, **options) as trainer:
            assert any(array.ndim == 4 for array in trainer.algorithm.critic.params().values())


def test_a_new_run_starts_from_the_actor_the_critic_and_the_temperature():
    last = {}

    class Watched(caffepg.algorithms.find("sac")):
        def state(self):
            last.update(critic=self.critic.params(), temperature=self.temperature.params())
            return super().state()

    run = caffepg.train(Watched, AIM, 80, **SMALL)
    with in_memory("sac", AIM, start_from=run.path, batch_size=8) as trainer:
        assert same_weights(trainer.agent.policy, run.policy)
        new = trainer.algorithm
        for network, params in zip((new.target_critic, new.temperature), last.values()):
            assert all(np.array_equal(x, params[name]) for name, x in network.params().items())
    assert last["temperature"]["scalar.0"].any()


def scaled_actions(**exploration):
    """Return the (slots, steps) actions in [-1, 1] of a policy that plays 0, in episodes of 200."""
    env = lambda: Loop(action_space=BOX, length=200)  # noqa: E731
    with caffepg.Agent(env, outputs=["mean"], squash=True, n_envs=50, net_arch=[2]) as agent:
        agent.policy.set_params({name: 0 * x for name, x in agent.policy.params().items()})
        rollout = agent.collect(400, **exploration)
        assert_allclose(rollout.actions, 2.25 + 1.75 * rollout.action_inputs, atol=1e-5)
        return rollout.action_inputs.reshape(50, 400)


def test_normal_noise_is_added_after_the_tanh_and_clipped():
    assert scaled_actions(action_noise="normal").std() == pytest.approx(0.1, rel=0.03)
    wide = scaled_actions(action_noise="normal", noise_std=1)
    assert (np.abs(wide) == 1).mean() == pytest.approx(0.3173, abs=0.015)


def test_ornstein_uhlenbeck_noise_has_its_variance_and_starts_anew_in_each_episode():
    noise = scaled_actions(action_noise="ornstein-uhlenbeck").reshape(100, 200)
    shocks = noise - 0.9985 * np.hstack([np.zeros((100, 1)), noise[:, :-1]])
    assert shocks.std() == pytest.approx(0.01, rel=0.03) and np.abs(shocks).max() < 0.06
    variance = 1e-4 * (1 - 0.9985**400) / (1 - 0.9985**2)
    assert noise[:, -1].std() == pytest.approx(variance**0.5, rel=0.2)


def test_epsilon_draws_uniform_actions_from_the_box():
    actions = scaled_actions(epsilon=0.25)
    assert (actions != 0).mean() == pytest.approx(0.25, abs=0.015)
    assert actions[actions != 0].std() == pytest.approx(3**-0.5, rel=0.03)
    with caffepg.Agent(AIM) as agent:
        for arguments in ({"epsilon": 0.1}, {"action_noise": "normal"}):
            with refused("squash"):
                agent.collect(1, **arguments)
