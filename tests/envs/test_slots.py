"""Tests the transitions that an agent collects from each kind of env."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from numpy.testing import assert_allclose, assert_array_equal

import caffepg
from caffepg import limits
from tests import toys
from tests.helpers import CAFFEPG, UNSCALED, refused, same_weights, shell

FORMS = {
    "sync": SyncVectorEnv,
    "async": AsyncVectorEnv,
    "wrapped": lambda *args, **kwargs: VectorWrapper(SyncVectorEnv(*args, **kwargs)),
}


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("form", FORMS)
def test_every_autoreset_mode_gives_transitions_only(form, mode):
    env = FORMS[form](
        [toys.Counter, lambda: toys.Counter(length=2, truncates=True)], autoreset_mode=mode
    )
    SyncVectorEnv([toys.Counter])  # This overwrites the mode in the shared metadata.
    with caffepg.Agent(env, **UNSCALED) as agent:
        rollouts = [agent.collect(5) for _ in range(3)]
    env.close()
    for slot, length in enumerate([3, 2]):
        rows = [
            (r, row)
            for r in rollouts
            for row in np.flatnonzero(np.repeat(r.slots, r.lengths) == slot)
        ]
        seen = [r.obs[row, 0] for r, row in rows]
        assert len(seen) >= 10 and seen == [t % length for t in range(len(seen))]
        assert [r.net_inputs["obs"][r.next_row[row], 0] - 1 for r, row in rows] == seen
        assert [r.terminated[row] for r, row in rows] == [t == 2 for t in seen]
        assert all(r.rewards[row] == 1 for r, row in rows)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("toy", [toys.Masked, toys.MaskedByMethod])
def test_whole_masked_episodes_from_a_vector_env(train, mode, toy):
    env = FORMS["wrapped"]([functools.partial(toy, length=n) for n in (2, 5)], autoreset_mode=mode)
    run = train("reinforce", env, n_envs=2, steps=70)
    assert [row["time/total_timesteps"] for row in run.metrics] == list(range(7, 71, 7))
    assert len(caffepg.evaluate(run.policy, env, episodes=3)) == 3


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_envs_nested_arrays_are_read_as_its_envs_values(mode):
    class Nested(toys.Counter):
        observation_space = spaces.Dict(
            action_mask=spaces.MultiBinary(3),
            pair=spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 9, (2,))]),
        )
        action_space = spaces.Dict(pick=spaces.Discrete(3), push=spaces.Box(-1, 1, (2,)))

        def observe(self):
            mask = (np.arange(3) == self.t % 3).astype(np.int8)
            return {"action_mask": mask, "pair": (self.t, np.full(2, self.length, np.float32))}

        def reward(self, action):
            return float(action["pick"])

    rollouts = []
    for form in ("sync", "wrapped"):
        env = FORMS[form]([Nested, lambda: Nested(length=2)], autoreset_mode=mode)
        with caffepg.Agent(env, **UNSCALED) as agent:
            rollouts.append(agent.collect())
    one_by_one, at_once = rollouts
    assert_array_equal(at_once.net_inputs["obs"], one_by_one.net_inputs["obs"])
    assert_array_equal(at_once.action_mask, one_by_one.action_mask)
    assert at_once.rewards.tolist() == [0, 1, 2, 0, 1]


def test_a_rollout_of_one_step_is_never_empty(train):
    run = train("a2c", FORMS["wrapped"]([toys.Bandit]), n_envs=1, n_steps=1, steps=5)
    assert [row["time/total_timesteps"] for row in run.metrics] == [1, 2, 3, 4, 5]


def test_an_id_a_function_and_a_sync_vector_env_train_alike(train):
    by_id = train(env="tests.toys:Sign-v0").policy
    assert same_weights(by_id, train(env=toys.Sign).policy)
    assert same_weights(by_id, train(env=SyncVectorEnv([toys.Sign] * 4)).policy)


def test_the_native_vector_form(train):
    last = train(env="CartPole-v1", native_vector=True, steps=1000).metrics[-1]
    assert last["rollout/ep_rew_mean"] == last["rollout/ep_len_mean"] > 8


def test_the_env_gets_a_clipped_action_and_the_rollout_keeps_the_sample():
    env = toys.Aim()
    with caffepg.Agent(env, batch_size=None, **UNSCALED) as agent:
        rollout = agent.collect(64)
        assert rollout.actions.min() < 0
        assert_array_equal(env.received, rollout.actions.clip(0.5, 4))
        (batch,) = agent.batches(rollout)
        assert_allclose(batch.log_probs, agent.policy.log_prob(rollout.obs, rollout.actions), 1e-6)


@pytest.mark.parametrize("how", ["obs", "reward"])
def test_nan_names_the_slot_and_the_step_and_leaves_the_checkpoint(train, how):
    env = SyncVectorEnv([toys.Sign, toys.Sign, lambda: toys.Failing(how=how, at=37), toys.Sign])
    with refused("slot 2, step 37", how, "NaN"):
        train(env=env, steps=1000, checkpoint_freq=1, out="run")
    assert same_weights(caffepg.load("run"), train().policy)


@pytest.mark.parametrize("toy", [toys.Masked, toys.MaskedByMethod])
@pytest.mark.parametrize(
    "algorithm", ["reinforce", "qac", "a2c", "ppo", "trpo", "rloo", "grpo", "dqn", "c51"]
)
def test_a_masked_action_is_never_taken(train, algorithm, toy):
    policy = train(algorithm, toy, steps=300).policy  # The toy env raises at a masked action.
    assert len(caffepg.evaluate(policy, toy)) == 20
    masks = np.eye(3)[[0, 1, 2] * 20]
    assert_array_equal(policy.act(np.zeros((60, 1)), False, masks), [0, 1, 2] * 20)
    assert policy.act([0], action_mask=[False, True, False]) == 1


def test_a_state_in_which_every_action_is_masked(train):
    class Stuck(toys.Masked):
        def mask(self):
            return super().mask() * (self.t != self.stuck_at)

    policy = train(env=lambda: Stuck(stuck_at=5)).policy  # The final state needs no allowed action.
    with refused("slot 0, step 2", "no legal action"):
        train(env=lambda: Stuck(stuck_at=2))
    with refused("no legal action"):
        policy.act([0], action_mask=[0, 0, 0])
    with refused("needs 3 values"):
        policy.act([0], action_mask=[1, 1])


def test_the_observation_normalizer_matches_numpy_far_from_zero():
    with caffepg.Agent(lambda: toys.Sign(centre=1e5), normalize_obs=True) as agent:
        rollouts = [agent.collect(32) for _ in range(2)]
        seen = np.concatenate([rollout.obs for rollout in rollouts]).astype(float)
        mean, scale = agent.policy.model.normalizer.affine["obs"]
    assert_allclose([mean[0], 1 / scale[0]], [seen.mean(), seen.std()], rtol=1e-6)
    assert np.abs(rollouts[1].net_inputs["obs"]).max() < 3


def test_the_reward_normalizer_divides_by_the_deviation_of_the_running_return():
    options = {"n_envs": 2, "gamma": 0.5, "reward_scale": 3}
    with caffepg.Agent(toys.Counter, normalize_reward=True, **options) as agent:
        rollout = [agent.collect(4) for _ in range(3)][-1]
    assert_allclose(rollout.rewards, 3 / np.std([1, 1.5, 1.75]), rtol=1e-6)
    assert set(rollout.episode_returns) == {3}


def test_wrappers_arguments_and_stacking_apply_in_training_and_evaluation(train):
    wrappers = [{"ClipReward": {"max_reward": 0.25}}, gym.wrappers.TimeAwareObservation]
    kwargs = {"length": 5, "max_episode_steps": 4}
    run = train(env="tests.toys:Counter-v0", env_kwargs=kwargs, wrappers=wrappers, frame_stack=3)
    policy = caffepg.load(run.path)
    assert policy.params()["pi_fc1.0"].shape == (64, 2 * 3)
    assert_array_equal(caffepg.evaluate(policy, "tests.toys:Counter-v0", episodes=2), [1, 1])


def test_an_episode_that_never_ends(train, monkeypatch):
    monkeypatch.setattr(limits, "EPISODE_STEPS", 200)
    with refused("time limit"):
        train("reinforce", lambda: toys.Toy(length=np.inf))


@pytest.mark.parametrize(
    "name, extra", [("Box2D", "box2d"), ("mujoco", "mujoco"), ("ale_py", "atari")]
)
def test_a_missing_package_gives_its_install_command(name, extra):
    env = {"box2d": "LunarLander-v3", "mujoco": "Hopper-v5", "atari": "ALE/Pong-v5"}[extra]
    script = (
        f"import sys; sys.modules['{name}'] = None; from caffepg.cli import main; sys.exit(main())"
    )
    result = shell(CAFFEPG[0], "-c", script, "train", "ppo", env, status=2)
    assert f"pip install -e '.[{extra}]'" in result.stderr


def test_a_reward_may_be_an_array_of_one_number(train):
    run = train(env=lambda: toys.Toy(reward=lambda action: np.array([0.5], np.float32)))
    assert run.metrics[-1]["rollout/ep_rew_mean"] == 0.5
