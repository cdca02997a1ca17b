"""Hindsight replay gives the goals, rewards and flags that a transition's episode allows."""

from unittest import mock

import gymnasium as gym
import numpy as np
import pytest

import caffepg
from caffepg.data.logs import NAMES
from tests import toys
from tests.helpers import UNSCALED, refused, same_weights, settings_of, written

KEYS = ("observation", "achieved_goal", "desired_goal")


def agent_for(env="tests.toys:Walk-v0", **options):
    return caffepg.Agent(env, outputs=["mean"], squash=True, **{**UNSCALED, "her": True, **options})


def played(agent, replay, rollouts):
    """The goal that each episode has achieved after each step, and each episode's own goal."""
    achieved, desired = {}, {}
    for _ in range(rollouts):
        rollout = agent.collect(2, epsilon=1.0)
        replay.add(rollout)
        for (name, step), place, goal in zip(*(rollout.next_obs[key] for key in KEYS)):
            achieved.setdefault(name, {})[step] = tuple(place)
            desired[name] = tuple(goal)
    return achieved, desired


@pytest.mark.parametrize(
    "strategy, capacity, options",
    [
        ("future", 1000, {"n_envs": 1}),
        ("future", 40, {"n_envs": 3}),
        ("final", 40, {"n_envs": 3, "workers": 1}),
        ("episode", 40, {"n_envs": 3}),
    ],
)
def test_a_new_goal_is_one_that_the_same_episode_has_achieved(strategy, capacity, options):
    with agent_for(goal_selection_strategy=strategy, **options) as agent:
        replay = agent.replay_buffer(capacity)
        achieved, desired = played(agent, replay, 60)
        samples, rewards, _, after = replay.sample(1000)
    goals = samples.obs["desired_goal"]
    assert np.array_equal(goals, after.obs["desired_goal"])
    assert np.array_equal(
        rewards, toys.Walk().compute_reward(after.obs["achieved_goal"], goals, {})
    )
    offsets = set()
    for row, ((name, step), goal) in enumerate(zip(after.obs["observation"], map(tuple, goals))):
        if goal != desired[name]:
            (source,) = [at for at, place in achieved[name].items() if place == goal]
            assert row < 800 and (strategy != "final" or source == max(achieved[name]))
            offsets.add(np.sign(source - step))
    assert offsets == ({-1, 0, 1} if strategy == "episode" else {0, 1})


def test_an_n_step_return_and_its_end_follow_the_new_goal():
    with agent_for(n_envs=2, env_kwargs={"terminates": True}, gamma=0.5) as agent:
        replay = agent.replay_buffer(500)
        achieved, _ = played(agent, replay, 40)
        drawn = replay.sample(300, n_steps=3)
    obs = drawn.samples.obs
    for row, ((name, step), goal) in enumerate(zip(obs["observation"], obs["desired_goal"])):
        total, steps, is_reached = 0.0, 0, False
        while steps < 3 and step + steps + 1 in achieved[name] and not is_reached:
            is_reached = np.linalg.norm(achieved[name][step + steps + 1] - goal) < 0.5
            total -= 0.5**steps * (not is_reached)
            steps += 1
        found = drawn.rewards[row], drawn.discounts[row], drawn.terminated[row]
        assert found == (total, 0.5**steps, is_reached)
    assert 0.2 < drawn.terminated.mean() < 0.9


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
def test_the_relabelled_rows_are_those_of_stable_baselines3(strategy):
    sb3 = pytest.importorskip("stable_baselines3")
    envs = sb3.common.vec_env.DummyVecEnv([toys.Walk])
    spaces = (envs.observation_space, envs.action_space)
    theirs = sb3.HerReplayBuffer(200, *spaces, env=envs, goal_selection_strategy=strategy)
    with agent_for(n_envs=1, goal_selection_strategy=strategy) as agent:
        ours = agent.replay_buffer(200)
        for _ in range(6):
            rollout = agent.collect(epsilon=1.0)
            ours.add(rollout)
            for row in range(len(rollout)):
                pair = [
                    {k: x[k][row : row + 1] for k in KEYS} for x in (rollout.obs, rollout.next_obs)
                ]
                info = {"TimeLimit.truncated": rollout.truncated[row]}
                step = (rollout.action_inputs[row], rollout.rewards[row], [rollout.ended[row]])
                theirs.add(*pair, *map(np.array, step), [info])
        rows = np.random.default_rng(0).integers(len(ours), size=50)
        rng = np.random.default_rng(1)
        agent.rng.bit_generator.state = rng.bit_generator.state
        drawn = ours.sample(indices=rows)
    with mock.patch("numpy.random.choice", return_value=rows):  # noqa: SIM117
        with mock.patch("numpy.random.randint", lambda low, high: low + rng.integers(high - low)):
            expected = theirs.sample(50)
    order = np.roll(np.arange(50), 10)  # It puts the 10 real rows first.
    for key in KEYS:
        assert np.array_equal(drawn.samples.obs[key][order], expected.observations[key])
        assert np.array_equal(drawn.next_samples.obs[key][order], expected.next_observations[key])
    assert np.array_equal(drawn.rewards[order], expected.rewards[:, 0])
    assert np.array_equal(drawn.terminated[order], expected.dones[:, 0])


def test_a_fixed_goals_statistics_leave_room_for_the_goals_that_replace_it():
    class Fixed(toys.Walk):
        def _obs(self):
            self.goal = np.full(2, 50.0)
            return super()._obs()

    with agent_for(Fixed, normalize_obs=True, n_envs=2) as agent:
        replay = agent.replay_buffer(500)
        played(agent, replay, 50)
        goals = replay.sample(200).samples.inputs["obs"][:, 2:4]
    assert np.abs(goals).max() < 3 and len(np.unique(goals)) > 50


@pytest.mark.parametrize("algorithm, strategy", [("sac", "future"), ("td3", "episode")])
def test_a_run_with_goals_and_demonstrations_resumes_exactly(algorithm, strategy):
    with agent_for(n_envs=1) as agent:
        rollout = agent.collect(30, epsilon=1.0)
    arrays = {name: getattr(rollout, name) for name in NAMES}
    for name in ("obs", "next_obs"):
        arrays.update({f"{name}/{key}": x for key, x in arrays.pop(name).items()})
    np.savez("demos.npz", **arrays)
    options = {"her": True, "goal_selection_strategy": strategy, "demos": "demos.npz", "n_envs": 2}
    options.update(buffer_size=30, learning_starts=10, batch_size=16, net_arch=[8], n_steps=2)
    options.update(layer_norm=True, dropout_rate=0.1)
    env = "tests.toys:Walk-v0"
    whole = caffepg.train(algorithm, env, steps=100, out="whole", **options)
    plain = caffepg.train(algorithm, env, steps=54, out="parts", jit=False, **options)
    written("damaged", "demos.npz")  # The run has a copy.
    assert same_weights(caffepg.resume(plain.path, steps=100).policy, whole.policy)


def test_an_env_without_the_goal_interface_is_refused():
    class NoFunction(toys.Walk):
        compute_reward = property()

    class NeedsInfo(toys.Walk):
        def compute_reward(self, achieved, desired, info):
            return info["effort"]

    pair = gym.spaces.Tuple([gym.spaces.Discrete(2)] * 2)
    goals = gym.spaces.Dict(achieved_goal=pair, desired_goal=pair)
    for env, words in [
        (lambda: toys.Aim(observation_space=goals, observe=goals.sample), "arrays or numbers"),
        ("Pendulum-v1", "achieved_goal and desired_goal"),
        (NoFunction, "compute_reward"),
        (NeedsInfo, "KeyError..effort"),
    ]:
        with refused(words):
            agent_for(env)


def test_a_wrapper_that_changes_the_rewards_is_noticed(caplog):
    with agent_for(lambda: gym.wrappers.TransformReward(toys.Walk(), lambda r: r + 1)) as agent:
        agent.collect(5)
        agent.collect(5)
    assert caplog.text.count("rewarded differently") == 1


def test_an_entry_of_the_zoo_loads():
    entry = """FetchReach-v1:
      n_timesteps: !!float 20000
      policy: 'MultiInputPolicy'
      normalize: True
      replay_buffer_class: HerReplayBuffer
      replay_buffer_kwargs: "dict(online_sampling=True, goal_selection_strategy='episode',
        n_sampled_goal=3, max_episode_length=50)"
      policy_kwargs: "dict(net_arch=[64, 64], n_critics=1, n_quantiles=9)"
    """
    found = settings_of("tqc", "FetchReach-v1", {}, config=written(entry, "tqc.yml"))
    assert (found.her, found.goal_selection_strategy, found.n_sampled_goal) == (True, "episode", 3)
    assert (found.n_critics, found.n_quantiles) == (1, 9)
