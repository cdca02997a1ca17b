"""TQC, regularised critics, users' critic files, Q values, and what a fine-tune keeps."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import caffepg
from caffepg import estimators
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import INPUT, UNSCALED, dense, layer, refused, same_bits, same_weights, written

ENV = "Pendulum-v1"
SMALL = {"net_arch": [8], "batch_size": 8, "learning_starts": 10, "preset": False}


def test_an_imported_tqc_has_the_models_actions_and_quantiles():
    contrib, torch = pytest.importorskip("sb3_contrib"), pytest.importorskip("torch")
    of_policy = {"net_arch": [16, 16], "n_quantiles": 7, "n_critics": 3}
    model = contrib.TQC("MlpPolicy", ENV, policy_kwargs=of_policy, seed=0).learn(105)
    caffepg.from_sb3(model, "start")
    obs, actions = model.replay_buffer.observations[:32, 0], model.replay_buffer.actions[:32, 0]
    with in_memory("tqc", ENV, start_from="start") as trainer:
        played = trainer.agent.policy.act(obs)
        found = trainer.algorithm.critic.forward({"obs": obs, "action": actions})["q"]
    np.testing.assert_allclose(played, model.predict(obs, deterministic=True)[0], atol=1e-5)
    expected = model.critic(torch.tensor(obs), torch.tensor(actions)).detach()
    np.testing.assert_allclose(found, expected.reshape(32, -1), atol=1e-5)


def test_the_squashed_gradients_are_those_of_finite_differences():
    outputs = dict(zip(("mean", "log_std"), np.random.default_rng(0).normal(size=(2, 6, 2))))
    outputs["log_std"][0] = 3  # It is clipped.

    def loss(name, shift):
        moved = {**outputs, name: outputs[name] + [shift, 0]}
        sample = estimators.squashed_sample(moved, np.random.default_rng(1))
        return 0.3 * sample.log_probs - (sample.actions**3).sum(axis=1)

    sample = estimators.squashed_sample(outputs, np.random.default_rng(1))
    for name, found in estimators.squashed_gradients(
        sample, 3 * sample.actions**2, alpha=0.3
    ).items():
        expected = (loss(name, 1e-6) - loss(name, -1e-6)) / 2e-6
        np.testing.assert_allclose(found[:, 0], expected, atol=1e-6)


@pytest.mark.binding
@pytest.mark.parametrize("rows, width", [(1, 5), (19, 37), (40, 64)])
def test_the_tuned_layer_norm_has_the_stock_layers_outputs_and_gradients(rows, width):
    text = INPUT + dense("fc", "obs", width)
    text += layer("norm", "MVN", "fc", "norm", "mvn_param { across_channels: true }")
    text += layer("scale", "Scale", "norm", "scale", "scale_param { bias_term: true }")
    nets = [
        caffepg.Network(written(text + dense("out", "scale")), batch_size=rows, fast=fast)
        for fast in (True, False)
    ]
    rng = np.random.default_rng(0)
    params = {name: rng.normal(size=x.shape) for name, x in nets[0].params().items()}
    obs, found = rng.normal(size=(rows, 1)), []
    for net in nets:
        net.set_params(params)
        out = net.forward({"obs": obs})["out"]
        found.append({"out": out, **net.backward({"out": out}, inputs=["obs"]), **net.gradients()})
    for name, expected in found[1].items():
        np.testing.assert_allclose(found[0][name], expected, atol=2e-4 * np.abs(expected).max())


def test_the_tuned_dropout_drops_its_share_anew_and_backward_sees_the_same_units():
    text = INPUT + layer("drop", "Dropout", "obs", "drop", "dropout_param { dropout_ratio: 0.2 }")
    net = caffepg.Network(written(text), shapes={"obs": (100,)}, batch_size=200)
    ones = np.ones((200, 100))
    first = net.forward({"obs": ones})["drop"]
    second = net.forward({"obs": ones}, gradients_for=["obs"])["drop"]
    assert same_bits(net.backward({"drop": ones}, ["obs"], params=False)["obs"], second)
    assert set(np.unique(first)) == {0, 1.25}
    assert (first == 0).mean() == pytest.approx(0.2, abs=0.01)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.04, abs=0.005)


def test_droq_is_a_config_file_and_stores_only_stock_layers():
    config = written(
        "layer_norm: true\ndropout_rate: 0.01\npolicy_delay: 4\ngradient_steps: 4", "a.yaml"
    )
    with in_memory(
        "sac",
        ENV,
        net_arch=[8],
        batch_size=8,
        learning_starts=1,
        layer_norm=True,
        dropout_rate=0.01,
        policy_delay=4,
        gradient_steps=4,
        critic_learning_rate=0.01,
    ) as trainer:
        for _ in range(3):
            trainer.update()
        critic = trainer.algorithm.critic
        assert (
            critic.optimizer.solver.steps == 8
            and critic.optimizer.learning_rate() == pytest.approx(0.01)
        )
        assert trainer.agent._learner.optimizer.solver.steps == 2
        kinds = [x.type for x in critic.spec.graph.layers if x.name.startswith("q0/")]
    assert kinds[2:] == ["InnerProduct", "Dropout", "MVN", "Scale", "ReLU", "InnerProduct"]
    assert (
        caffepg.train("sac", ENV, config=config, steps=14, **SMALL).metrics[-1]["train/n_updates"]
        == 16
    )


@pytest.mark.parametrize("blobs", [{"mean": "action"}, {"mean": "action", "action": "action"}])
def test_a_critics_file_has_its_own_names_shapes_and_dropout(blobs):
    critic = 'input: "state" input_shape { dim: 5 dim: 3 dim: 1 dim: 1 }\n'
    critic += 'input: "action" input_shape { dim: 5 dim: 1 dim: 1 dim: 1 }\n'
    critic += 'layer { name: "join" type: "Concat" bottom: "state" bottom: "action" top: "join" }\n'
    critic += dense("fc", "join") + layer("drop", "Dropout", "fc", "drop") + dense("score", "drop")
    files = {
        "net": written(INPUT + dense("action", "obs")),
        "critic_net": written(critic, "q.prototxt"),
    }
    options = {
        "blobs": {**blobs, "q": "score"},
        "steps": 14,
        "learning_starts": 10,
        "batch_size": 8,
    }
    policy = caffepg.train("ddpg", ENV, preset=False, **files, **options).policy
    assert policy.q_values(np.ones(3), [0.5]) == policy.q_values(np.ones(3), [0.5])


@pytest.mark.parametrize("algorithm", ["sac", "td3", "tqc", "dqn"])
def test_a_trained_policy_gives_q_values_in_the_envs_units(algorithm):
    space = spaces.Discrete(2) if algorithm == "dqn" else spaces.Box(0, 4, (1,))

    class OneStep(gym.Env):
        observation_space, action_space = spaces.Box(-1, 1, (1,)), space

        def reset(self, **_):
            return np.ones(1, np.float32), {}

        def step(self, action):
            return np.ones(1, np.float32), 100 + 100 * float(np.sum(action)), True, False, {}

    options = {"steps": 600, "learning_starts": 300, "learning_rate": 0.01, "train_freq": 1}
    run = caffepg.train(algorithm, OneStep, net_arch=[16], batch_size=32, **options)
    actions = [0, 1] if algorithm == "dqn" else [[0.5], [1.5]]
    found = run.policy.q_values(np.ones((2, 1)), actions)
    np.testing.assert_allclose(found, 100 + 100 * np.ravel(actions), atol=15)
    for copy in (caffepg.load(run.path), pickle.loads(pickle.dumps(run.policy))):
        np.testing.assert_allclose(copy.q_values(np.ones((2, 1)), actions), found, rtol=1e-5)
        assert (copy.observation_space, copy.action_space) == (OneStep.observation_space, space)
    assert np.shape(run.policy.q_values([1.0])) == ((2,) if algorithm == "dqn" else ())


def test_the_spaces_are_the_envs_even_where_the_net_reads_another_dtype():
    grid = spaces.Box(0, 5, (4, 4, 3), np.uint8)
    with caffepg.Agent(lambda: toys.Toy(observation_space=grid, observe=grid.sample)) as agent:
        assert agent.observation_space == grid and agent.action_space == agent.policy.action_space
        agent.save("run")
        with refused("no Q-function"):
            agent.policy.q_values(grid.sample())
    assert caffepg.load("run").observation_space == grid


@pytest.mark.parametrize(
    "env, options, kept",
    [
        (ENV, {"learning_rate": 1e-4, "reward_scale": 3.0}, 30),
        (ENV, {"buffer_size": 7}, 7),
        (ENV, {"keep_replay": False}, 0),
        (ENV, {"env_kwargs": {"g": 5}}, 0),
        (ENV, {"env_kwargs": {"g": 5}, "keep_replay": True}, 30),
    ],
)
def test_a_fine_tune_keeps_the_replay_buffer_of_the_same_env(env, options, kept):
    first = {**SMALL, **UNSCALED, "steps": 30, "reward_scale": 0.5, "learning_starts": 20}
    run = caffepg.train("td3", ENV, out="first", **first)
    with in_memory("td3", env, start_from=run.path, action_noise=None, **options) as trainer:
        replay = trainer.algorithm.replay
        assert len(replay) == kept and trainer.settings.learning_starts == max(20 - kept, 0)
        trainer.update()
        newest = replay.sample(indices=[kept % replay.capacity]).samples
        np.testing.assert_allclose(newest.actions, run.policy.act(newest.obs), atol=1e-5)
        if kept == 30:
            samples, rewards, *_ = replay.sample(indices=np.arange(30))
            (x, y, speed), torque = samples.obs.T, samples.actions[:, 0]
            costs = np.arctan2(y, x) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
            np.testing.assert_allclose(rewards, -costs * trainer.settings.reward_scale, rtol=1e-4)


def test_a_fine_tune_of_dqn_does_not_explore_at_random_again():
    run = caffepg.train("dqn", "CartPole-v1", steps=40, **SMALL)
    for options, rate in (({}, 0.05), ({"exploration_initial_eps": 1.0}, 1.0)):
        tuned = caffepg.train("dqn", "CartPole-v1", start_from=run.path, log_freq=1, **options)
        assert tuned.metrics[0]["rollout/exploration_rate"] == rate


@pytest.mark.parametrize("algorithm, outputs", [("sac", "policy"), ("td3", "mean")])
def test_an_actor_without_a_critic_waits_for_one_and_then_stays_near(algorithm, outputs):
    with caffepg.Agent(
        ENV, outputs=[outputs], net=algorithm, net_arch=[8], squash=True, **UNSCALED
    ) as agent:
        agent.save("clone")
        obs = agent.collect(20).obs
    options = {"start_from": "clone", "batch_size": 16, "learning_starts": 10, "preset": False}
    options.update(learning_rate=0.01, critic_warmup=30)

    def distance(policy):
        return np.abs(policy.act(obs) - agent.policy.act(obs)).mean()

    assert same_weights(
        caffepg.train(algorithm, ENV, steps=40, out="a", **options).policy, agent.policy
    )
    caffepg.resume("a", steps=70)
    held = caffepg.resume("a", steps=100).policy
    assert same_weights(held, caffepg.train(algorithm, ENV, steps=100, jit=False, **options).policy)
    free = caffepg.train(algorithm, ENV, steps=100, **{**options, "critic_warmup": 0}).policy
    assert 0 < distance(held) < 0.3 * distance(free)


def test_a_pettingzoo_env_is_pointed_to_its_guide():
    game = type("Game", (), {"__module__": "pettingzoo.utils.env"})
    for env in (game(), lambda: game()):
        with refused("pettingzoo.md"):
            caffepg.Agent(env)


def test_a_second_fine_tune_goes_on_with_the_restraint():
    with caffepg.Agent(ENV, outputs=["policy"], net="sac", net_arch=[8], squash=True) as agent:
        agent.save("clone")
    options = {"batch_size": 8, "learning_starts": 10, "critic_warmup": 50, "preset": False}
    first = caffepg.train("sac", ENV, 30, start_from="clone", **options)
    assert same_weights(caffepg.train("sac", ENV, 30, start_from=first.path).policy, agent.policy)
    later = caffepg.train("sac", ENV, 35, start_from=first.path)
    assert not same_weights(later.policy, agent.policy)


def test_kept_steps_lower_learning_starts_only_for_the_run_that_keeps_them(caplog):
    first = caffepg.train("sac", ENV, 30, **{**SMALL, "learning_starts": 25})
    second = caffepg.train("sac", ENV, 5, start_from=first.path)
    assert second.metrics[-1]["train/n_updates"] == 5 and "learns nothing" not in caplog.text
    third = caffepg.train("sac", ENV, 30, start_from=second.path, keep_replay=False)
    assert third.metrics[-1]["train/n_updates"] == 5


@pytest.mark.parametrize(
    "env, kept", [(lambda: gym.make(ENV), 30), (lambda: ENV, 30), (lambda: gym.make(ENV, g=2), 0)]
)
def test_env_objects_are_compared_by_their_arguments(env, kept):
    first = caffepg.train("td3", gym.make(ENV), 30, **SMALL)
    with in_memory("td3", env(), start_from=first.path) as trainer:
        assert len(trainer.algorithm.replay) == kept


def test_a_clones_normaliser_keeps_its_actions_while_the_critic_learns():
    obs = np.random.default_rng(0).normal(0.5, 0.1, (200, 3))
    with caffepg.Agent(ENV, outputs=["policy"], net="sac", net_arch=[8], squash=True) as agent:
        agent.samples(obs, np.zeros((200, 1)))
        agent.save("clone")
    tuned = caffepg.train("sac", ENV, 150, start_from="clone", batch_size=8, preset=False)
    np.testing.assert_allclose(tuned.policy.act(obs), agent.policy.act(obs), atol=1e-6)


@pytest.mark.parametrize(
    "options, alpha", [({}, 1), ({"her": True}, 0.01), ({"her": True, **UNSCALED}, 1)]
)
def test_the_first_temperature_is_low_for_rare_rewards_of_a_known_size(options, alpha):
    run = caffepg.train("sac", "tests.toys:Walk-v0", 11, **SMALL, **options)
    assert run.metrics[-1]["train/ent_coef"] == pytest.approx(alpha, rel=1e-3)
