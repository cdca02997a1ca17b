"""Compares the algorithms' estimates with values and gradients that are known exactly."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import caffepg
from benchmarks.studies.length_bias import Gamble, chance_of_the_better_action
from caffepg.agent.batch import Batch
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import INPUT, UNSCALED, dense, gradient_of_update, refused, written

STATES = [[0], [1], [2]]


class Still(toys.Toy):
    def observe(self):
        return np.ones(1, np.float32)


@pytest.mark.parametrize(
    "algorithm, options",
    [
        ("reinforce", {"baseline": "value"}),
        ("qac", {"n_steps": 2}),
        *(("a2c", {"advantage": kind, "n_steps": 2}) for kind in ("td", "n_step")),
        ("a2c", {"advantage": "monte_carlo"}),
        ("a2c", {"gae_lambda": 0.5}),
        ("a2c", {"advantage": "n_step", "return_steps": 2}),
        ("ppo", {"tau": 0.3}),
        ("c51", {"v_min": 0, "v_max": 2, "target_update_interval": 64}),
    ],
    ids=str,
)
def test_the_critic_finds_the_true_values(train, algorithm, options):
    run = train(algorithm, toys.Counter, gamma=0.5, steps=5000, learning_rate="lin_5e-3", **options)
    assert_allclose(run.policy.value(STATES), [1.75, 1.5, 1], atol=0.05)


@pytest.mark.parametrize("truncates, value", [(True, 2), (False, 1)])
@pytest.mark.parametrize("algorithm", ["a2c", "qac", "c51"])
def test_a_time_limit_bootstraps_and_a_termination_does_not(train, algorithm, truncates, value):
    options = {"v_min": 0, "v_max": 4, "target_update_interval": 64} if algorithm == "c51" else {}
    options.update(gamma=0.5, steps=4000, learning_rate="lin_5e-3")
    run = train(algorithm, lambda: Still(truncates=truncates), **options)
    assert run.policy.value([1]) == pytest.approx(value, abs=0.05)


def advantages_of(trainer):
    with mock.patch.object(Batch, "backward", autospec=True, side_effect=Batch.backward) as spy:
        trainer.update()
    return spy.call_args[0][1]


@pytest.mark.parametrize(
    "returns, expected", [("reward_to_go", [1.75, 1.5, 1]), ("episode", [1.75] * 3)]
)
def test_reinforces_sample_weights_and_its_running_mean(returns, expected):
    with in_memory("reinforce", toys.Counter(), gamma=0.5, returns=returns) as trainer:
        assert_allclose(advantages_of(trainer), expected)
        assert_allclose(advantages_of(trainer), expected - np.mean(expected), atol=1e-12)


@pytest.mark.parametrize("baseline, share", [("leave_one_out", 1), ("mean", 3 / 4)])
def test_rloo_is_unbiased_and_the_group_mean_is_not(baseline, share):
    options = {"net": written(INPUT + dense("logits", "obs")), "n_envs": 64, "baseline": baseline}
    with in_memory("rloo", toys.Bandit, group_size=4, **options) as trainer:
        # All 16 outcomes of a group of four are equally likely, so their mean is the expectation.
        rollout = trainer.agent.collect()
        outcomes = [(group >> member) & 1 for group in range(16) for member in range(4)]
        rollout.raw_actions[:, 0] = rollout.rewards[:] = outcomes
        # The expected reward is π₁, whose gradient at equal logits is (−1/4, 1/4).
        found = -gradient_of_update(trainer, rollout)[-2:]
        assert_allclose(found, share * np.array([-0.25, 0.25]), atol=1e-6)


@pytest.mark.parametrize(
    "algorithm, options",
    [
        ("reinforce", {"baseline": "none"}),
        ("rloo", {}),
        ("grpo", {"average": "episodes", "baseline": "leave_one_out", "n_epochs": 1}),
    ],
)
def test_the_gradient_is_that_of_the_expected_return_whatever_the_lengths(algorithm, options):
    """With π₁ = 1/2 at the first step, the expected return 0.4 + 0.1 π₁ has the slope 0.025."""
    # At the first observation the logits are the bias, and later the weight outweighs it.
    options = {"net": written(INPUT + dense("logits", "obs")), "n_envs": 4000, **options}
    with in_memory(algorithm, Gamble, gamma=1, **options, **UNSCALED) as trainer:
        trainer.agent.policy.set_params({"logits.0": [[30], [-30]], "logits.1": [0, 0]})
        assert -gradient_of_update(trainer)[-1] == pytest.approx(0.025, abs=0.012)


def test_rloo_takes_the_better_gamble_although_its_wins_are_long(train):
    assert train("rloo", Gamble, n_envs=16, steps=60_000).policy.probs([0])[1] > 0.8


def test_the_manuals_remedy_makes_grpo_take_the_better_gamble():
    assert chance_of_the_better_action(0, average="episodes", baseline="leave_one_out") > 0.7


def test_a_schedule_for_the_entropy_bonus(train):
    with mock.patch.object(Batch, "backward", autospec=True, side_effect=Batch.backward) as spy:
        train("a2c", steps=80, ent_coef="lin_0.4")
    assert_allclose([call[0][4] for call in spy.call_args_list], [0.4, 0.3, 0.2, 0.1])


def test_a_groups_episodes_share_their_start_and_their_steps_share_an_advantage():
    with in_memory("grpo", toys.Ragged, n_envs=6, group_size=3) as trainer:
        first, second = (trainer.agent.collect() for _ in range(2))
        starts = np.array([r.obs[r.starts, 0] for r in (first, second)]).reshape(4, 3)
        assert (starts == starts[:, :1]).all() and len(set(starts[:, 0])) == 4
    with in_memory("rloo", lambda: toys.Bandit(length=3), n_envs=8) as trainer:
        advantages = advantages_of(trainer).reshape(8, 3)
        assert advantages.any() and (advantages == advantages[:, :1]).all()


def test_a_group_size_alone_rounds_the_slots_up():
    with in_memory("rloo", toys.Bandit, group_size=5) as trainer:
        assert trainer.settings.n_envs == 20


def test_grpo_stays_near_its_reference(train):
    def chance_of_arm_one(**options):
        run = train("grpo", toys.Bandit, n_envs=32, steps=2000, learning_rate=3e-3, **options)
        return run.policy.act(np.zeros((1000, 1)), deterministic=False).mean()

    other_arm = train("reinforce", lambda: toys.Bandit(pays=(1, 0)), steps=100).path
    assert chance_of_arm_one(kl_coef=0) > 0.95
    assert 0.45 < chance_of_arm_one(kl_coef=10) < 0.65
    assert chance_of_arm_one(kl_coef=10, reference=other_arm) < 0.4
    with refused("space"):
        train("grpo", toys.Aim, reference=other_arm)


def test_c51_recovers_a_two_point_distribution():
    class Coin(Still):
        def reward(self, action):
            return 2.0 if self.np_random.random() < 0.3 else -1.0

    options = {"n_atoms": 7, "v_min": -3, "v_max": 3, "learning_rate": "lin_3e-3", "steps": 6000}
    with in_memory("c51", Coin, exploration_final_eps=1, **options) as trainer:
        while not trainer.finished:
            trainer.update()
        found = trainer.agent.best_atoms(trainer.agent.samples([[1]], [0]))
    assert_allclose(found[0], [0, 0, 0.7, 0, 0, 0.3, 0], atol=0.03)


def test_c51s_epsilon_falls_linearly(train):
    run = train("c51", steps=320, exploration_fraction=0.5, exploration_final_eps=0.0)
    rates = [row["rollout/exploration_rate"] for row in run.metrics]
    assert_allclose(rates, [1, 0.8, 0.6, 0.4, 0.2, 0, 0, 0, 0, 0], atol=1e-9)


@pytest.mark.parametrize("update", ["sequential", "accumulate"])
def test_target_kl_ends_an_update_before_the_step_that_would_pass_it(update):
    def steps_taken(target_kl):
        options = {"n_envs": 4, "n_steps": 16, "batch_size": 32, "learning_rate": 0.01}
        with in_memory("ppo", toys.Sign, update=update, target_kl=target_kl, **options) as trainer:
            trainer.update()
            return trainer.agent._learner.optimizer.solver._handle.iteration

    assert steps_taken(1e-7) == 1
    assert steps_taken(100) == (20 if update == "sequential" else 10)


def test_the_critics_loss_is_divided_by_the_deviation_of_the_returns():
    def critic_gradient(**options):
        options.update(n_steps=3, n_epochs=1, gamma=1, gae_lambda=1)
        with in_memory("ppo", toys.Counter(), **options, **UNSCALED) as trainer:
            return gradient_of_update(trainer)[-1]

    ratio = critic_gradient() / critic_gradient(normalize_value_loss=True)
    assert ratio == pytest.approx(np.std([3, 2, 1]), rel=1e-4)


def test_the_target_critic_follows_by_tau():
    with in_memory("ppo", toys.Sign, n_steps=8, tau=0.25) as trainer:
        before = trainer.agent.model.params["value.0"].copy()
        trainer.update()
        expected = 0.75 * before + 0.25 * trainer.agent.model.params["value.0"]
        assert_allclose(trainer.algorithm.target_critic["value.0"], expected, atol=1e-7)


def test_a_policy_without_a_critic_has_no_value(train):
    with refused("without a critic"):
        caffepg.load(train("rloo").path).value([0])
