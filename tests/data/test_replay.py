"""Tests the replay buffer."""

import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import caffepg
from caffepg import machine
from caffepg.runs import checkpoints
from tests import toys
from tests.helpers import UNSCALED, examples, refused


def test_the_ring_keeps_the_latest_transitions_with_their_final_observations():
    with caffepg.Agent(toys.Toy(length=10)) as agent:
        replay = agent.replay_buffer(7)
        with refused("empty"):
            replay.sample(1)
        for _ in range(3):  # The observations are 0 to 9, and then 0 and 1 again.
            replay.add(agent.collect(4))
    drawn = replay.sample(200)
    obs = drawn.samples.obs[:, 0]
    assert set(obs) == {5, 6, 7, 8, 9, 0, 1}
    assert_array_equal(drawn.next_samples.obs[:, 0], obs + 1)
    assert_array_equal(drawn.terminated, obs == 9)


def test_a_sample_keeps_the_action_masks():
    with caffepg.Agent(toys.Masked, n_envs=1, **UNSCALED) as agent:
        replay, rollout = agent.replay_buffer(20), agent.collect(20)
        replay.add(rollout)
        by_obs = dict(zip(rollout.obs[:, 0], agent.log_probs(rollout)))
        samples = replay.sample(50).samples
        expected = [by_obs[obs] for obs in samples.obs[:, 0]]
        assert np.allclose(agent.log_probs(samples), expected, atol=1e-6)


class Numbered(toys.Ragged):
    """Shows its episode's number and its step, and pays a reward that follows from both."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,))

    def reset(self, *, seed=None, options=None):
        self.number = (seed or 0) % 1000
        super().reset(seed=seed)
        return self.observe(), {}

    def observe(self):
        self.x = self.number % 2 - 0.5
        return np.float32([self.number, self.t, self.length, self.truncates])

    def reward(self, action):
        return self.number + 10.0 * self.t


@settings(max_examples=examples(8))
@given(
    st.integers(1, 3),
    st.lists(st.integers(1, 7), min_size=1, max_size=8),
    st.integers(1, 60),
    st.integers(1, 5),
)
def test_n_step_returns_follow_each_episode_across_rollouts(slots, rollouts, capacity, n_steps):
    with caffepg.Agent(Numbered, n_envs=slots, net_arch=[2], **UNSCALED) as agent:
        replay, latest = agent.replay_buffer(capacity), {}
        for steps in rollouts:
            rollout = agent.collect(steps)
            replay.add(rollout)
            latest.update({number: t + 1 for number, t in rollout.obs[:, :2].tolist()})
    drawn = replay.sample(indices=range(len(replay)), n_steps=n_steps, gamma=0.5)
    for row, (number, t, length, truncates) in enumerate(drawn.samples.obs.tolist()):
        count = int(min(n_steps, latest[number] - t))
        expected = sum(0.5**k * (number + 10 * (t + k)) for k in range(count))
        assert (drawn.rewards[row], drawn.discounts[row]) == (expected, 0.5**count)
        assert drawn.next_samples.obs[row, :2].tolist() == [number, t + count]
        assert drawn.terminated[row] == (t + count == length and not truncates)


def test_a_return_does_not_reach_across_a_rollout_that_was_left_out():
    with caffepg.Agent(toys.Toy(length=10)) as agent:
        replay = agent.replay_buffer(9)
        first, _, third = (agent.collect(2) for _ in range(3))
        assert [*replay.add(first), *replay.add(third)] == [0, 1, 2, 3]
    drawn = replay.sample(indices=[1, 2], n_steps=3, gamma=1)
    assert drawn.rewards.tolist() == [1, 2] and drawn.indices.tolist() == [1, 2]
    for arguments in ({"indices": [4]}, {"indices": [0.5]}, {"indices": [0], "size": 1}):
        with refused("indices"):
            replay.sample(**arguments)


def test_rewards_are_renormalised_when_they_are_drawn_and_keep_a_bonus():
    with caffepg.Agent(toys.Aim, normalize_reward=True, reward_scale=2, n_envs=1) as agent:
        replay, first = agent.replay_buffer(99, renormalize=True), agent.collect(1)
        assert abs(first.rewards[0]) == 20  # One return has no variance, so the reward is clipped.
        replay.add(first)
        later = agent.collect(50)
        later.rewards[-1] += 3
        replay.add(later)
    actions, obs = (np.append(getattr(first, x), getattr(later, x)) for x in ("actions", "obs"))
    raw = -np.abs(actions.clip(0.5, 4) - 2 - obs)
    expected = raw * later.rewards[0] / raw[1] + 3 * (np.arange(51) == 50)
    assert_allclose(replay.sample(indices=range(51)).rewards, expected, atol=1e-4)


TINY = {"net": "separate", "net_arch": [1], "batch_size": 2}


def stacked_pictures():
    env = toys.Random(observation_space=spaces.Box(0, 255, (64, 64), np.uint8), length=100)
    return gym.wrappers.FrameStackObservation(env, 4)


def test_each_frame_is_stored_once_in_ram_and_in_a_checkpoint():
    with caffepg.Agent(stacked_pictures, n_envs=2, **TINY) as agent:
        replay, rollouts = agent.replay_buffer(400), [agent.collect(25) for _ in range(12)]
        tracemalloc.start()
        for rollout in rollouts:
            indices = replay.add(rollout)
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        contents = checkpoints.pack(replay.state())
        others = dict.fromkeys(
            ["config.yaml", "net.prototxt", "model.caffemodel", "model.json"], b""
        )
        checkpoints.save(Path("checkpoints"), 0, {**contents, **others})
        restored = agent.replay_buffer(400)
        restored.restore([checkpoints.unpack(checkpoints.latest(Path("checkpoints"), True).files)])
    on_disk = sum(path.stat().st_size for path in Path("checkpoints").rglob("*.*"))
    assert min(used, on_disk) > 400 * 64 * 64 and max(used, on_disk) < 1.1 * 400 * 64 * 64
    for drawn in (replay.sample(indices=indices), restored.sample(indices=indices)):
        assert_array_equal(drawn.samples.obs, rollout.obs)
        assert_array_equal(drawn.next_samples.obs, rollout.next_obs)


def test_a_damaged_buffer_stops_a_resume_from_using_its_checkpoint_but_not_a_load(caplog):
    options = {"gradient_steps": 0, "train_freq": 100, "checkpoint_freq": 300}
    run = caffepg.train("dqn", stacked_pictures, 600, buffer_size=600, **options, **TINY)
    (file,) = (run.path / "checkpoints" / f"{600:012}").glob("replay.*")
    file.write_bytes(file.read_bytes()[:-1])
    assert caffepg.load(run.path) and not caplog.text
    assert len(caffepg.resume(run.path, env=stacked_pictures).metrics) == 6
    assert "damaged" in caplog.text


def test_a_million_atari_frames_fit_into_ten_gigabytes_and_unrelated_images_do_not(monkeypatch):
    monkeypatch.setattr(machine, "ram_bytes", lambda: 10**10)
    frame, image = (spaces.Box(0, 255, shape, np.uint8) for shape in [(84, 84), (84, 84, 4)])
    with caffepg.Agent(
        lambda: toys.Random(observation_space=frame), frame_stack=4, **TINY
    ) as agent:
        assert len(agent.replay_buffer(10**6)) == 0
    with caffepg.Agent(toys.Random(observation_space=image), **TINY) as agent, refused("RAM"):
        agent.replay_buffer(10**6)
