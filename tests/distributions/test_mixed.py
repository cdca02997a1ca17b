"""Dict and Tuple actions."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import caffepg
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import (
    INPUT,
    UNSCALED,
    dense,
    distance,
    examples,
    gradient,
    gradient_of_update,
    layer,
    randomize,
    refused,
    same_weights,
    written,
)

PARTS = "tests.toys:Parts-v0"
OBS = np.float32([0.8])
LEAVES = st.sampled_from(
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 3]),
        spaces.MultiBinary(2),
        spaces.Box(-1, 2, (1,)),
        spaces.Box(-3, 3, (2, 2)),
    ]
)
KEYS = st.sampled_from(["a", "value", "obs", "logits", "ä, b", "mean"])


def nested(inner):
    tuples = st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
    return tuples | st.dictionaries(KEYS, inner, min_size=1, max_size=3).map(spaces.Dict)


@settings(max_examples=examples(5))
@given(nested(LEAVES | nested(LEAVES)), st.sampled_from([None, "sde", "von_mises"]))
def test_any_nesting_gives_actions_of_its_space_and_their_log_probs(space, distribution):
    env = toys.Sign(action_space=space, reward=lambda action: 0.0)  # which checks each action
    options = {"distribution": distribution} if "Box" in str(space) else {}
    with caffepg.Agent(env, **options, **UNSCALED) as agent:
        randomize(agent.policy)
        rollout = agent.collect(6)
        (batch,) = agent.batches(agent.samples(rollout.obs, rollout.actions))
        expected = agent.log_probs(rollout)
    assert np.allclose(batch.log_probs, expected, atol=1e-4)
    assert np.allclose(batch.part_log_probs.sum(1), expected, atol=1e-4)
    assert np.allclose(agent.policy.log_prob(rollout.obs, rollout.actions), expected, atol=1e-4)
    action = agent.policy.act(OBS)
    assert space.contains(action)
    assert gym.vector.utils.batch_space(space, 6).contains(agent.policy.act(rollout.obs))
    twice = agent.policy.log_prob([OBS, OBS], [action, action])
    assert twice == pytest.approx([agent.policy.log_prob(OBS, action)] * 2, abs=1e-4)


@pytest.mark.extended
@pytest.mark.parametrize("algorithm", ["reinforce", "qac", "a2c", "ppo", "rloo", "grpo"])
def test_every_policy_gradient_learns_each_part(train, algorithm):
    options = {"steps": 6000, "n_envs": 16, "gamma": 0.0, "learning_rate": 0.01, "solver": "adam"}
    if algorithm in ("rloo", "grpo"):
        options["env_kwargs"] = {"length": 1}
    if algorithm == "qac":
        options["steps"] = 12_000
    policy = train(algorithm, PARTS, normalize_advantage=True, **options, **UNSCALED).policy
    action = policy.act(np.float32([[-0.8], [0.8]]), action_mask={"pick": [0, 1, 1]})
    assert action["pick"].tolist() == [1, 2] and action["stop"].tolist() == [[0], [1]]
    assert (action["aim"][1] - action["aim"][0] > 0.5).all()


@pytest.mark.parametrize(
    "mask",
    [{"pick": [0, 0, 1], "stop": [1, 0]}, [0, 0, 1, 1, 0], (None, [0, 0, 1], [1, 0])],
    ids=str,
)
def test_a_mask_is_flat_or_by_part(mask):
    space = toys.Parts.action_space
    space = spaces.Tuple(space.values()) if isinstance(mask, tuple) else space
    with caffepg.Agent(toys.Sign(action_space=space)) as agent:
        assert agent.policy.probs(OBS, mask).tolist() == [0, 0, 1, 1, 0]
        assert agent.policy.probs(np.zeros((3, 1)), mask).tolist() == [[0, 0, 1, 1, 0]] * 3


@pytest.mark.parametrize(
    "mask, words",
    [
        ({"pik": [0, 1, 1]}, "under its key"),
        ([0, 1, 1], "needs 5 values"),
        ({"pick": [0, 1]}, "needs 3 values"),
        ({"aim": [0, 1]}, "needs discrete"),
        ({"stop": [0, 0]}, "no legal action"),
    ],
)
def test_a_wrong_mask(mask, words):
    with caffepg.Agent(toys.Parts()) as agent, refused(words):
        agent.policy.act(OBS, action_mask=mask)


def test_blobs_names_the_parts_and_a_key_of_the_observation_may_share_a_name(train):
    def env():
        keyed = spaces.Dict(aim=toys.Parts.observation_space)
        return gym.wrappers.TransformObservation(toys.Parts(), lambda obs: {"aim": obs}, keyed)

    text = INPUT.replace("obs", "aim") + dense("fc", "aim")
    text += dense("angles", "fc") + dense("pick", "fc") + dense("bit", "fc", 1)
    run = train("reinforce", env, net=written(text), blobs={"aim": "angles", "stop": "bit"})
    shapes = {name: w.shape for name, w in caffepg.load(run.path).params().items()}
    assert [shapes[f"{name}.1"] for name in ("angles", "pick", "bit")] == [(2,), (3,), (1,)]


def test_a_part_without_a_blob_is_named(train):
    with refused("no blob 'aim/mean'"):
        train("reinforce", PARTS, net=written(INPUT + dense("logits", "obs")))
    text = INPUT + dense("mean", "obs") + dense("fc", "obs") + layer("logits", "TanH", "fc")
    with refused(r"\['pick', 'stop'\] each need a blob"):
        train("reinforce", PARTS, net=written(text))


def test_a_misspelt_part_in_blobs_is_named(train, caplog):
    text = INPUT + dense("angles", "obs") + dense("mean", "obs") + dense("logits", "obs")
    train("reinforce", PARTS, net=written(text), blobs={"aims": "angles"})
    assert "unknown output 'aims'; did you mean 'aim'" in caplog.text


def test_resume_is_exact(train):
    options = {"steps": 256, "n_steps": 7, "distribution": "von_mises"}
    part = train("ppo", PARTS, callback=lambda _: False, **options)
    assert same_weights(caffepg.resume(part.path).policy, train("ppo", PARTS, **options).policy)


@pytest.mark.parametrize("way", ["serial", "workers", "NextStep", "SameStep"])
def test_a_part_gets_its_own_reward_from_info(way):
    env, options = PARTS, {"n_envs": 2, "workers": 2 * (way == "workers")}
    if way.endswith("Step"):
        vector = gym.vector.SyncVectorEnv([toys.Parts] * 2, autoreset_mode=way)
        env = gym.vector.VectorWrapper(vector)
    with caffepg.Agent(env, part_rewards={"stop": "stop_pay"}, reward_scale=3, **options) as agent:
        rollout = agent.collect(11)
    matches = rollout.actions["stop"][:, 0] == (rollout.obs[:, 0] > 0)
    expected = np.stack([rollout.rewards, rollout.rewards, 3 * matches], axis=1)
    assert np.array_equal(rollout.part_rewards, expected)


def test_reinforce_weighs_each_part_by_its_own_returns_standardised_in_each_time_step():
    options = {"part_rewards": {"stop": "stop_pay"}, "baseline": "per_step", "gamma": 1}
    with in_memory("reinforce", PARTS, n_envs=12, **options) as trainer:
        rollout = trainer.agent.collect()
        to_go = rollout.part_rewards.reshape(12, 4, 3)[:, ::-1].cumsum(1)[:, ::-1]
        weights = ((to_go - to_go.mean(0)) / to_go.std(0, ddof=1)).reshape(48, 3)
        ours = gradient_of_update(trainer, rollout)
        assert distance(ours, gradient(trainer.agent, rollout, weights, divisor=12)) < 1e-5


@pytest.mark.parametrize("algorithm", ["reinforce", "rloo"])
def test_a_parts_own_reward_overrules_the_envs(train, algorithm):
    class Contrary(toys.Parts):
        length = 1

        def info(self):
            return {**super().info(), "stop_pay": -self.stop_pay}

    options = {"part_rewards": {"stop": "stop_pay"}, "steps": 2000, "learning_rate": 0.01}
    action = train(algorithm, Contrary, n_envs=16, **options).policy.act(OBS)
    assert action["stop"] == 0 and action["pick"] == 2


@pytest.mark.parametrize(
    "algorithm, env, options, words",
    [
        ("reinforce", PARTS, {"part_rewards": {"stop": "pay"}}, r"slot 0.*info\['pay'\]"),
        ("reinforce", PARTS, {"part_rewards": {"halt": "stop_pay"}}, "unknown part 'halt'"),
        ("reinforce", toys.Sign, {"part_rewards": {"stop": "stop_pay"}}, "Dict or Tuple"),
        ("ppo", PARTS, {"part_rewards": {"stop": "stop_pay"}}, "as reinforce and rloo do"),
        ("c51", PARTS, {}, "c51 needs Discrete"),
        ("ppo", lambda: toys.Sign(action_space=spaces.Dict(a=spaces.Text(3))), {}, "Text"),
    ],
)
def test_what_is_refused(train, algorithm, env, options, words):
    with refused(words):
        train(algorithm, env, **options)
