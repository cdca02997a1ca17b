"""Tests the replay buffer."""

import numpy as np
from numpy.testing import assert_array_equal

import caffepg
from tests import toys
from tests.helpers import refused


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
    with caffepg.Agent(toys.Masked, n_envs=1) as agent:
        replay, rollout = agent.replay_buffer(20), agent.collect(20)
        replay.add(rollout)
        by_obs = dict(zip(rollout.obs[:, 0], agent.log_probs(rollout)))
        samples = replay.sample(50).samples
        expected = [by_obs[obs] for obs in samples.obs[:, 0]]
        assert np.allclose(agent.log_probs(samples), expected, atol=1e-6)
