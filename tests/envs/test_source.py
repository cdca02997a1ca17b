"""A function that returns a vector env works like any other env."""

import gymnasium as gym
import pytest
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import caffepg
from tests import toys
from tests.helpers import refused, same_weights

SMALL = {"n_steps": 8, "n_epochs": 1, "n_eval_episodes": 2}


def test_it_trains_evaluates_and_resumes_as_the_same_plain_envs_do():
    def vector(length):
        return SyncVectorEnv([lambda: toys.Sign(length=length)] * 3)

    options = {"env_kwargs": {"length": 5}, "eval_freq": 24, **SMALL}
    plain = caffepg.train("ppo", toys.Sign, 96, n_envs=3, **options)
    half = caffepg.train("ppo", vector, 48, final_evaluation=True, **options)
    assert len(half.evaluation["returns"]) == 2 and "eval/mean_reward" in half.metrics[0]
    assert same_weights(caffepg.resume(half, 96, vector).policy, plain.policy)
    returns = [caffepg.evaluate(plain.policy, env, 4).tolist() for env in (vector, toys.Sign)]
    assert returns[0] == returns[1]


def test_its_size_decides_n_envs_and_it_is_closed():
    made = []

    def vector():
        made.append(gym.make_vec("CartPole-v1", 5, "async"))
        return made[-1]

    with caffepg.Agent(vector) as agent:
        assert agent.envs.num_envs == 5 and len(agent.collect(2)) == 10
    assert len(made) == 1 and made[0].closed


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"n_envs": 4}, "asks for 4 envs.* holds 2"),
        ({"frame_stack": 2}, "returned a vector env"),
        ({"wrappers": ["FlattenObservation"]}, "returned a vector env"),
        ({"workers": 1}, "returned a vector env"),
    ],
)
def test_an_option_that_needs_single_envs_is_refused(options, cause):
    with refused(cause):
        caffepg.Agent(lambda: VectorWrapper(SyncVectorEnv([toys.Sign] * 2)), **options)
