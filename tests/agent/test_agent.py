"""What a user of the step-by-step interface can look at, and each misuse of it."""

import sys

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import caffepg
from caffepg.cli import main
from tests import toys
from tests.helpers import (
    UNSCALED,
    examples,
    flat,
    gradient,
    randomize,
    refused,
    same_weights,
    shell,
)

ATOMS = caffepg.Atoms([0, 1, 2])


@pytest.fixture
def agent():
    with caffepg.Agent(toys.Sign, n_envs=4, batch_size=8) as opened:
        yield opened


def test_a_rollout_has_one_row_for_each_real_step():
    with caffepg.Agent(toys.Ragged, n_envs=5) as agent:
        rollouts = [agent.collect(7), agent.collect(), agent.collect(3)]
    for rollout in rollouts:
        columns = ("obs", "actions", "rewards", "terminated", "truncated")
        assert {len(getattr(rollout, name)) for name in columns} == {len(rollout)}
        assert_array_equal(rollout.rewards, rollout.actions == (rollout.obs[:, 0] > 0))
        assert_array_equal(rollout.ended.nonzero()[0], rollout.starts + rollout.lengths - 1)
    assert (len(rollouts[0]), len(rollouts[2])) == (35, 15)
    assert agent.steps == sum(map(len, rollouts))
    whole = rollouts[1]
    assert_array_equal(whole.episode_returns, np.add.reduceat(whole.rewards, whole.starts))


def test_rollouts_of_steps_go_on_and_whole_episodes_start_anew():
    with caffepg.Agent(toys.Counter()) as agent:
        seen = [agent.collect(n).obs[:, 0].tolist() for n in (2, 2, None, 2)]
    assert seen == [[0, 1], [2, 0], [0, 1, 2], [0, 1]]


def test_after_an_env_has_raised_the_episodes_start_again():
    with caffepg.Agent(toys.Failing(at=3, reward=lambda action: 1.0)) as agent:
        with pytest.raises(RuntimeError):
            agent.collect(8)
        assert agent.collect(8).episode_returns.tolist() == [4, 4]


class Remembering(toys.Random):
    def observe(self):
        vars(self).setdefault("shown", []).append(super().observe())
        return self.shown[-1]


LEAVES = [
    spaces.Box(-1, 1, (2, 3)),
    spaces.Box(0, 255, (9, 10, 3), np.uint8),
    spaces.Discrete(4, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 2]]),
    spaces.MultiBinary(3),
]
OBSERVATIONS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("ab"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=3,
)


@settings(max_examples=examples(8))
@given(OBSERVATIONS, st.sampled_from([LEAVES[0], *LEAVES[2:]]), st.booleans())
def test_a_rollouts_obs_and_actions_are_the_envs(observation_space, action_space, squash):
    env = Remembering(observation_space=observation_space, action_space=action_space)
    squash = squash and isinstance(action_space, spaces.Box)
    with caffepg.Agent(env, squash=squash, **UNSCALED) as agent:
        randomize(agent.policy, 0.05)
        rollout, policy = agent.collect(4), agent.policy
        assert_allclose(policy.value(rollout.obs), policy.value(env.shown[:4]), atol=1e-6)
        is_clipped = isinstance(action_space, spaces.Box) and not squash
        sent = rollout.actions.clip(-1, 1) if is_clipped else rollout.actions
        assert_allclose(sent, env.received, atol=1e-6)
        expected = agent.log_probs(rollout)
        assert_allclose(policy.log_prob(rollout.obs, rollout.actions), expected, atol=1e-4)
        assert_allclose(
            agent.log_probs(agent.samples(rollout.obs, rollout.actions)), expected, atol=1e-4
        )


@pytest.mark.parametrize("outputs", [("policy",), (ATOMS,)], ids=["softmax", "atoms"])
def test_probs_are_the_frequencies_of_sampled_actions(outputs):
    with caffepg.Agent(toys.Masked, outputs=outputs) as agent:
        randomize(policy := agent.policy, 0.1)
    for mask in (None, [1, 0, 1]):
        probs = policy.probs([0.5], action_mask=mask)
        drawn = policy.act(np.full((20_000, 1), 0.5), deterministic=False, action_mask=mask)
        assert_allclose(np.bincount(drawn, minlength=3) / 20_000, probs, atol=0.012)
        assert policy.log_prob([0.5], 2, action_mask=mask) == pytest.approx(np.log(probs[2]), 1e-5)
    assert policy.probs(np.zeros((0, 1))).shape == (0, 3)


def test_forward_passes_under_other_weights(agent, train):
    rollout, before = agent.collect(4), agent.policy.params()
    expected = agent.log_probs(rollout), agent.values(rollout)
    randomize(agent.policy)
    assert_array_equal(agent.log_probs(rollout, under=before), expected[0])
    assert_array_equal(agent.values(rollout, under=before), expected[1])
    assert np.abs(agent.log_probs(rollout) - expected[0]).max() > 0.01

    other = train(normalize_obs=True, learning_rate=0.01).policy
    theirs = other.log_prob(rollout.obs, rollout.actions)
    assert_allclose(agent.log_probs(rollout, under=other), theirs, atol=1e-6)
    with refused("lack", "value.1"):
        agent.log_probs(rollout, under={"logits.1": [0, 0]})
    with refused("predicts"):
        agent.log_probs(rollout, under=train("c51").policy)


def test_another_agents_rollout_goes_through_this_ones_normaliser(agent):
    with caffepg.Agent(lambda: toys.Sign(centre=3), normalize_obs=True) as other:
        rollout = other.collect(8)
    randomize(agent.policy)
    expected = agent.policy.log_prob(rollout.obs, rollout.actions)
    assert_allclose(agent.log_probs(rollout), expected, atol=1e-6)


def test_a_fresh_normaliser_takes_its_statistics_from_the_first_samples():
    with caffepg.Agent(toys.Sign, normalize_obs=True) as agent:
        first = agent.samples([[10], [30]], [0, 1])
        second = agent.samples([[10], [30]] * 49, [0, 1] * 49)
        later = agent.samples([[40]], [0])  # The first 100 rows have fixed the statistics.
    found = [*first.inputs["obs"], second.inputs["obs"][0], *later.inputs["obs"]]
    assert_allclose(found, [[-1], [1], [-1], [2]], atol=1e-5)


def test_a_linear_schedule_follows_the_collected_steps(caplog):
    options = {"solver": "sgd", "learning_rate": "lin_1", "max_grad_norm": None, "steps": 16}
    with caffepg.Agent(toys.Sign, n_envs=2, **options) as agent:
        for rate in (1, 0.5, 0):
            assert not caplog.text
            rollout, before = agent.collect(4), flat(agent.policy.params())
            expected = before - rate * gradient(agent, rollout, np.ones(8))
            agent.step()
            assert_allclose(flat(agent.policy.params()), expected, atol=1e-6)
            assert agent.scheduled("lin_3") == 3 * rate
    assert "fallen to 0" in caplog.text


def test_a_saved_agent_loads_evaluates_and_exports(capsys):
    options = {"normalize_obs": True, "frame_stack": 2, "env_kwargs": {"length": 2}}
    with caffepg.Agent("tests.toys:Counter-v0", **options) as agent:
        rollout = agent.collect(4)
        randomize(agent.policy)
        agent.save("saved")
        with refused("already exists"):
            agent.save("saved")
    loaded = caffepg.load("saved")
    assert same_weights(loaded, agent.policy)
    assert_array_equal(loaded.probs(rollout.obs), agent.policy.probs(rollout.obs))
    assert main(["export", "saved", "--out", "deploy"]) == main(["eval", "saved"]) == 0
    assert "mean return 2.0" in capsys.readouterr().out
    with refused("saved by an Agent"):
        caffepg.resume("saved")


def test_an_agent_that_is_never_closed_lets_the_process_end():
    code = "import caffepg; a = caffepg.Agent('CartPole-v1', workers=2); print(len(a.collect(2)))"
    assert shell(sys.executable, "-c", code, timeout=60).stdout == "16\n"


ONES = np.ones(8)


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"weights": np.ones(7)}, r"weights has shape \(7,\), not \(8,\)"),
        ({"weights": np.ones((8, 1))}, "weights has shape"),
        ({"weights": 1.0}, "weights has shape"),
        ({"weights": ["a"] * 8}, "weights must be an array of numbers"),
        ({"weights": [np.nan] + [1] * 7}, "weights holds NaN"),
        ({"weights": ONES, "targets": np.ones(16)}, "targets has shape"),
        ({"weights": ONES, "targets": ONES * np.inf}, "targets holds NaN"),
        ({"weights": ONES, "targets": ONES, "vf_coef": np.nan}, "vf_coef must be a finite"),
        ({"weights": ONES, "ent_coef": "lin_0.1"}, "ent_coef must be a finite"),
        ({"weights": ONES, "divisor": 0}, "divisor must be above 0"),
        ({"weights": ONES, "divisor": -1}, "divisor must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_backward_adds_nothing(agent, arguments, cause):
    batch = next(agent.batches(agent.collect(4)))
    with refused(cause):
        batch.backward(**arguments)
    assert not flat(agent.gradients()).any()
    batch.backward(ONES)


def test_a_stale_batch(agent):
    rollout = agent.collect(4)
    first, second = agent.batches(rollout)
    with refused("stale", "later one"):
        first.backward(ONES)
    agent.log_probs(rollout), agent.collect(1)  # these have nets of their own
    second.backward(ONES)
    once = flat(agent.gradients())
    second.backward(ONES)
    assert_allclose(flat(agent.gradients()), 2 * once, atol=1e-7)
    agent.step()
    with refused("stale", "weights have changed"):
        second.backward(ONES)
    batch = next(agent.batches(rollout))
    agent.policy.set_params({})
    with refused("stale", "weights have changed"):
        batch.backward(ONES)


def test_a_closed_agent(agent):
    rollout = agent.collect(4)
    batches = agent.batches(rollout)
    batch = next(batches)
    agent.close()
    calls = [agent.collect, agent.step, agent.gradients, lambda: agent.save("x")]
    calls += [lambda: agent.batches(rollout), lambda: next(batches), lambda: batch.backward(ONES)]
    for call in calls:
        with refused("closed"):
            call()
    assert agent.policy.act([1.0]) in (0, 1)


@pytest.mark.parametrize(
    "misuse, cause",
    [
        (lambda a: a.step(), "no gradient"),
        (lambda a: a.collect(0), "n_steps must be at least 1"),
        (lambda a: a.collect(10**10), "rollout.*limit"),
        (lambda a: a.collect(1, epsilon=0.1), "epsilon is for a greedy"),
        (lambda a: a.batches([1, 2]), "what collect or samples returns"),
        (lambda a: a.samples([[0], [0]], [0]), "actions has shape"),
        (lambda a: a.samples([[0]], [2]), "2 is not an action"),
        (lambda a: a.samples([[0]], [0.5]), "0.5 is not an action"),
        (lambda a: a.samples([[0, 0]], [0]), "does not fit"),
        (lambda a: a.samples([], []), "at least one"),
        (lambda a: a.samples([[0]], [0], action_mask=[0, 1]), "forbids"),
        (lambda a: next(a.batches(a.samples([[0]], [1], action_mask=[0, 1]))), "gives none"),
        (lambda a: a.advantages(a.samples([[0]], [0])), "need a rollout"),
        (lambda a: a.best_atoms(a.collect(1)), "Atoms"),
        (lambda a: next(a.batches(a.collect(1))).mask, "until its backward"),
        (lambda a: a.policy.set_params({"logits.2": 0}), "unknown param"),
        (lambda a: a.policy.set_params({"value.1": [1], "logits.1": [1]}), r"shape \(1,\), not"),
        (lambda a: a.policy.set_params({"value.1": [1], "logits.1": [0, np.nan]}), "NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_misuse_changes_no_weight(agent, misuse, cause):
    before = flat(agent.policy.params())
    with refused(cause):
        misuse(agent)
    assert_array_equal(flat(agent.policy.params()), before)


def test_what_an_output_does_not_have():
    with caffepg.Agent(toys.Aim, outputs=("policy",)) as agent:
        rollout = agent.collect(1)
        (batch,) = agent.batches(rollout)
        with refused("targets need a critic"):
            batch.backward(ONES, targets=ONES)
        with refused("need a critic"):
            agent.advantages(rollout)
        with refused("discrete actions"):
            agent.policy.probs([0])
        with pytest.raises(ValueError, match="read-only"):
            rollout.actions[0] = 0
    with caffepg.Agent(toys.Sign, outputs=(ATOMS,)) as agent, refused("no entropy"):
        next(agent.batches(agent.collect(1))).backward(np.ones((8, 3)), ent_coef=0.1)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"outputs": ("policy", "valu")}, "did you mean 'value'"),
        ({"outputs": ("value",)}, "outputs must be"),
        ({"outputs": ("policy", "value", "q")}, "outputs must be"),
        ({"outputs": (ATOMS, "value")}, "outputs must be"),
        ({"outputs": (caffepg.Atoms([1, 0]),)}, "increasing"),
        ({"clip_range": 0.2}, "unknown option"),
        ({"group_size": 3, "n_envs": 4}, "multiple of group_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options(options, cause):
    with refused(cause):
        caffepg.Agent(toys.Sign, **options)
