"""Tests TRPO's trust region, and the exact KL divergence that it is built on."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import caffepg
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import flat, randomize, refused

KINDS = {
    "masked": (toys.Masked, {}),
    "multi": (lambda: toys.Random(action_space=spaces.MultiDiscrete([2, 3])), {}),
    "bits": (
        lambda: toys.Random(action_space=spaces.MultiBinary(2)),
        {"distribution": "bernoulli"},
    ),
    "gaussian": (toys.Aim, {}),
    "sde": (toys.Aim, {"use_sde": True, "sde_sample_freq": 1}),
    "parts": (toys.Parts, {"distribution": {"aim": "von_mises"}}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_kl_divergence_is_the_mean_log_ratio_and_has_its_gradient(kind):
    env, options = KINDS[kind]
    with caffepg.Agent(env, outputs=["policy"], net_arch=[4], **options) as agent:
        other = agent.policy.params()
        randomize(agent.policy, 0.7)
        rollout = agent.collect(250)
        ours, theirs = agent.forward(rollout), agent.forward(rollout, under=other)
        kl, grads = agent.kl_divergence(rollout, ours, theirs)
        log_ratios = agent.log_probs(rollout) - agent.log_probs(rollout, under=other)
        error = (log_ratios - kl).std() / len(rollout) ** 0.5
        assert kl.mean() == pytest.approx(log_ratios.mean(), abs=4 * error)
        assert kl.mean() > 6 * error
        assert_allclose(agent.kl_divergence(rollout, ours, ours)[0], 0, atol=1e-12)

        for name, gradient in grads.items():
            step = 1e-5 * np.random.default_rng(0).normal(size=gradient.shape)
            moved = ({**ours, name: ours[name] + sign * step} for sign in (1, -1))
            ahead, behind = (agent.kl_divergence(rollout, x, theirs)[0] for x in moved)
            assert_allclose((ahead - behind) / 2, (gradient * step).sum(1), atol=1e-10, rtol=1e-5)
        with refused("reference must be"):
            agent.kl_divergence(rollout, ours, {})


@pytest.mark.parametrize(
    "kind, net",
    [*((kind, None) for kind in KINDS), ("gaussian", "shared"), ("masked", "lstm")],
)
def test_each_update_comes_near_the_kl_limit_and_keeps_it(kind, net):
    """The KL is measured after the critic's steps, which must not move a shared trunk."""
    env, options = KINDS[kind]
    options = {**options, "n_steps": 128, "target_kl": 0.02, "n_critic_updates": 3, "net": net}
    options.update(learning_rate=0.03, cg_damping=0.01, cg_max_steps=5)
    with in_memory("trpo", env, **options) as trainer:
        agent, collect, rollouts = trainer.agent, trainer.agent.collect, []
        agent.collect = lambda steps: rollouts.append(collect(steps)) or rollouts[-1]
        for _ in range(2):
            before, metrics = agent.policy.params(), trainer.update()
            new, old = agent.forward(rollouts[-1]), agent.forward(rollouts[-1], under=before)
            kl = agent.kl_divergence(rollouts[-1], new, old)[0].mean()
            assert 0.005 < kl < 0.02
            assert kl == pytest.approx(metrics["train/kl_divergence_loss"], rel=1e-3)
            assert metrics["train/policy_objective"] > 0


def test_a_failed_line_search_leaves_the_policy_as_it_was():
    options = {"n_steps": 64, "n_critic_updates": 0}
    with in_memory("trpo", toys.Aim, **options) as trainer:
        kl_divergence = trainer.agent.kl_divergence
        # Each step now seems to be 1 further from the old policy than it is.
        trainer.agent.kl_divergence = lambda *given: (
            kl_divergence(*given)[0] + 1,
            kl_divergence(*given)[1],
        )
        before = flat(trainer.agent.policy.params())
        assert trainer.update()["train/is_line_search_success"] == 0
        assert np.array_equal(flat(trainer.agent.policy.params()), before)


def test_without_a_gradient_only_the_critic_learns():
    options = {"n_steps": 16, "n_critic_updates": 1, "gamma": 0}
    with in_memory("trpo", toys.Toy, **options) as trainer:  # All advantages are the same.
        before = trainer.agent.policy.params()
        trainer.update()
        after = trainer.agent.policy.params()
        moved = [name for name in after if not np.array_equal(after[name], before[name])]
        assert moved and all(name.startswith(("vf_", "value")) for name in moved)
