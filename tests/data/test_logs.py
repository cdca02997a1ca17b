"""Logged transitions, through `extend` and through the option `demos`."""

import io
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import caffepg
from caffepg.data import demos
from caffepg.data.logs import NAMES
from caffepg.training.opening import in_memory
from tests.helpers import UNSCALED, refused, same_bits

ENV = "Pendulum-v1"


def logged(env=ENV, steps=12, episode=5):
    env, rows = gym.make(env, max_episode_steps=episode), []
    env.action_space.seed(0)
    obs = env.reset(seed=0)[0]
    for _ in range(steps):
        action = env.action_space.sample()
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, after, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else after
    return dict(zip(NAMES, map(np.array, zip(*rows))))


def agent_for(env=ENV, **options):
    of_actions = {"outputs": ["mean"], "squash": True} if env == ENV else {"outputs": ["q"]}
    return caffepg.Agent(env, n_envs=1, **{**UNSCALED, **of_actions, **options})


def stored(arrays, env=ENV, n_steps=1, **options):
    with agent_for(env, **options) as agent:
        replay = agent.replay_buffer(100)
        drawn = replay.sample(indices=replay.extend(**arrays), n_steps=n_steps)
    samples, rewards, terminated, after = drawn
    return samples.obs, samples.actions, rewards, after.obs, terminated, drawn.discounts


@pytest.mark.parametrize("env", [ENV, "CartPole-v1", "FrozenLake-v1"])
def test_logs_come_back_in_the_envs_units_in_whatever_form_they_were_saved(env):
    arrays = logged(env)
    clean = stored(arrays, env)
    for found, name in zip(clean, NAMES[:5]):
        np.testing.assert_allclose(found, arrays[name], rtol=1e-5)
    forms = [
        lambda x: x.astype(float),
        lambda x: x.tolist(),
        lambda x: tuple(x),
        lambda x: x.reshape(len(x), -1).astype(float),
        lambda x: x.squeeze(),
    ]
    for form in forms:
        assert same_bits(stored({name: form(x) for name, x in arrays.items()}, env), clean)


def test_a_return_stops_at_a_flag_and_at_a_gap_and_gets_the_runs_scale():
    arrays = {name: np.delete(x, 7, 0) for name, x in logged().items()}
    *_, rewards, _, _, discounts = stored(arrays, n_steps=9, gamma=0.5, reward_scale=2)
    assert np.log2(1 / discounts).tolist() == [5, 4, 3, 2, 1, 2, 1, 2, 1, 2, 1]
    assert rewards[3] == pytest.approx(2 * (arrays["rewards"][3] + arrays["rewards"][4] / 2))


@pytest.mark.parametrize(
    "env, name, value, words",
    [
        (ENV, "obs", np.nan, "NaN"),
        (ENV, "next_obs", np.inf, "infinity"),
        (ENV, "rewards", np.nan, "NaN"),
        (ENV, "rewards", 1e300, "infinity"),
        (ENV, "actions", 2.1, "outside"),
        (ENV, "terminated", 2, "not 2"),
        ("CartPole-v1", "actions", 2, "not an action"),
        ("FrozenLake-v1", "obs", 16, "not a value"),
    ],
)
def test_a_wrong_value_is_named_by_its_array_and_row_and_nothing_is_stored(env, name, value, words):
    arrays = logged(env)
    arrays[name] = arrays[name].astype(float)
    arrays[name][[7, 9]] = value
    with agent_for(env) as agent:
        replay = agent.replay_buffer(100)
        with refused(f"{name}, row 7", words):
            replay.extend(**arrays)
        assert len(replay) == 0


def train(source, algorithm="sac", env=ENV, **options):
    options = {"steps": 12, "learning_starts": 4, "batch_size": 8, "net_arch": [4], **options}
    return caffepg.train(algorithm, env, demos=source, out="run", **options)


def test_a_wrong_file_is_refused_before_the_run_is_written():
    arrays = logged()
    np.savez("missing.npz", **{name: arrays[name] for name in NAMES[:5]})
    np.savez("short.npz", **{**arrays, "rewards": arrays["rewards"][1:]})
    np.savez("pickled.npz", **{**arrays, "obs": np.array([{"a": 1}] * 12)})
    np.savez("other.npz", **logged("CartPole-v1"))
    np.savez("huge.npz", **{name: arrays[name] for name in NAMES[1:]})
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 3)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile("huge.npz", "a") as archive:
        archive.writestr("obs.npy", header.getvalue())
    Path("cut.npz").write_bytes(Path("short.npz").read_bytes()[:300])
    for name, words in {
        "missing": "no array 'truncated'",
        "short": "rewards has 11 rows",
        "pickled": "never loaded",
        "other": "obs, row 0",
        "huge": "the limit is",
        "cut": "damaged",
        "absent": "No such file",
    }.items():
        with refused(f"{name}.npz", words):
            train(f"{name}.npz")
        assert not Path("run").exists()


def test_demonstrations_keep_their_share_of_each_batch():
    arrays = logged()
    np.savez_compressed("demos.npz", **arrays, notes=np.array([{}]))
    with agent_for(demos="demos.npz", demo_ratio=0.25) as agent:
        replay = agent.replay_buffer(20)
        assert (replay.sample(8).indices == -1).all()
        replay.add(agent.collect(50, epsilon=1.0))
        drawn = replay.sample(40)
    is_logged = (drawn.samples.obs[:, None] == arrays["obs"]).all(2).any(1)
    assert is_logged.tolist() == (drawn.indices < 0).tolist() == [False] * 30 + [True] * 10


@pytest.mark.parametrize("algorithm", ["dqn", "c51"])
def test_algorithms_with_discrete_actions_learn_from_demonstrations(algorithm):
    np.savez("demos.npz", **logged("CartPole-v1"))
    run = train("demos.npz", algorithm, "CartPole-v1", steps=16, preset=False)
    assert same_bits(demos.read(str(run.path / "source/demos.npz")), logged("CartPole-v1"))


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset_is_read_by_its_id_or_its_folder(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    arrays = logged(steps=10)
    episodes = [
        EpisodeBuffer(
            observations=[*arrays["obs"][rows], arrays["next_obs"][rows][-1]],
            actions=list(arrays["actions"][rows]),
            rewards=list(arrays["rewards"][rows]),
            terminations=list(arrays["terminated"][rows]),
            truncations=list(arrays["truncated"][rows]),
        )
        for rows in (slice(5), slice(5, 10))
    ]
    minari.create_dataset_from_buffers("toys/random-v0", episodes, env=ENV)
    assert same_bits(demos.read(str(tmp_path / "minari/toys/random-v0")), arrays)
    assert same_bits(demos.read(str(train("toys/random-v0").path / "source/demos.npz")), arrays)
    with refused("cannot read the Minari dataset"):
        demos.read("toys/other-v0")


def test_a_fine_tune_inherits_demonstrations_only_for_the_same_env_and_always_draws_one():
    np.savez("demos.npz", **logged())
    small = {"net_arch": [8], "batch_size": 8, "learning_starts": 10, "preset": False}
    run = caffepg.train("sac", "Pendulum-v1", 12, demos="demos.npz", demo_ratio=0.01, **small)
    for env_kwargs, drawn in (({}, 1), ({"g": 2}, 0)):
        with in_memory("sac", ENV, start_from=run.path, env_kwargs=env_kwargs) as trainer:
            trainer.update()
            assert (trainer.algorithm.replay.sample(8).indices < 0).sum() == drawn


def test_surplus_columns_of_a_tuple_are_refused():
    arrays = {**logged("Blackjack-v1", 5), "obs": np.ones((5, 4), int)}
    with caffepg.Agent("Blackjack-v1") as agent, refused("obs has the shape"):
        agent.replay_buffer(100).extend(**arrays)
