"""The backward pass, against closed forms, finite differences and itself."""

from unittest import mock

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import caffepg
from caffepg import estimators
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import (
    INPUT,
    UNSCALED,
    dense,
    distance,
    examples,
    flat,
    gradient,
    layer,
    randomize,
    written,
)

OBSERVATIONS = spaces.Box(-1, 1, (3,))
ACTIONS = {
    "discrete": spaces.Discrete(3, start=5),
    "multi_discrete": spaces.MultiDiscrete([2, 3, 3, 4]),
    "multi_binary": spaces.MultiBinary(3),
    "box": spaces.Box(-1, 2, (2, 2)),
}
ATOMS = caffepg.Atoms(np.linspace(-1, 1, 5))
# Every output is linear in the observation, so its bias has the gradient at the output.
LINEAR = INPUT + "".join(dense(n, "obs") for n in ("logits", "mean", "value", "q", "atom_logits"))
LINEAR += dense("log_std", "obs")
WAYS = pytest.mark.parametrize("fast, select", [(True, "mask"), (False, "mask"), (True, "gather")])


def env_for(kind):
    if kind == "masked":
        return lambda: toys.Masked(observation_space=OBSERVATIONS)
    return lambda: toys.Random(observation_space=OBSERVATIONS, action_space=ACTIONS[kind])


def agent_for(kind="discrete", **options):
    agent = caffepg.Agent(env_for(kind), **{"n_envs": 4, "batch_size": 40, **options}, **UNSCALED)
    randomize(agent.policy, 0.15)
    return agent


def linear(agent, name, obs):
    params = agent.policy.params()
    return obs.astype(float) @ params[f"{name}.0"].T + params[f"{name}.1"]


def check_at_output(agent, name, obs, expected):
    """`expected` is the gradient of the loss at each row of that output."""
    found = agent.gradients()
    assert_allclose(found[f"{name}.1"], expected.sum(0), atol=2e-6, rtol=1e-5)
    assert_allclose(found[f"{name}.0"], expected.T @ obs, atol=2e-6, rtol=1e-5)


@WAYS
@pytest.mark.parametrize("kind", ["discrete", "multi_discrete", "multi_binary"])
def test_softmaxes_and_the_value_against_the_closed_form(kind, fast, select):
    with agent_for(kind, net=written(LINEAR), fast=fast, select=select, batch_size=48) as agent:
        rollout = agent.collect(10)
        w, targets = np.random.default_rng(0).normal(size=(2, 40))
        (batch,) = agent.batches(rollout)
        batch.backward(w, targets, vf_coef=0.7, ent_coef=0.3, divisor=7)

        sizes = {"discrete": [3], "multi_discrete": [2, 3, 3, 4], "multi_binary": [2] * 3}[kind]
        taken = (rollout.actions - 5 * (kind == "discrete")).reshape(40, -1).T
        logits = np.split(linear(agent, "logits", rollout.obs), np.cumsum(sizes)[:-1], axis=1)
        parts, log_probs, entropies = [], 0, 0
        for scores, actions in zip(logits, taken):
            pi, one_hot = special.softmax(scores, axis=1), np.eye(scores.shape[1])[actions]
            entropy = stats.entropy(pi, axis=1)[:, None]
            parts.append(w[:, None] * (pi - one_hot) + 0.3 * pi * (np.log(pi) + entropy))
            log_probs, entropies = log_probs + np.log(pi[one_hot > 0]), entropies + entropy[:, 0]
        values = linear(agent, "value", rollout.obs)
        check_at_output(agent, "logits", rollout.obs, np.hstack(parts) / 7)
        check_at_output(agent, "value", rollout.obs, 2 * 0.7 * (values - targets[:, None]) / 7)
        shown = [batch.log_probs, batch.entropies, batch.values]
        assert_allclose(shown, [log_probs, entropies, values[:, 0]], atol=1e-5)
        assert batch.mask.shape == (48, sum(sizes)) and not batch.mask[40:].any()


@WAYS
def test_the_gaussian_against_the_closed_form(fast, select):
    with agent_for("box", net=written(LINEAR), fast=fast, select=select) as agent:
        rollout, w = agent.collect(10), np.random.default_rng(0).normal(size=(40, 1))
        (batch,) = agent.batches(rollout)
        batch.backward(w[:, 0], ent_coef=0.3)
        mean, std = (
            linear(agent, "mean", rollout.obs),
            np.exp(linear(agent, "log_std", rollout.obs)),
        )
        z = (rollout.actions.reshape(40, 4) - mean) / std
        check_at_output(agent, "mean", rollout.obs, -w * z / std / 40)
        check_at_output(agent, "log_std", rollout.obs, (-w * (z**2 - 1) - 0.3) / 40)
        check_at_output(agent, "value", rollout.obs, np.zeros((40, 1)))
        normal = stats.norm(mean, std)
        assert_allclose(batch.log_probs, normal.logpdf(mean + z * std).sum(1), atol=1e-5)
        assert_allclose(batch.entropies, normal.entropy().sum(1), atol=1e-5)


@WAYS
def test_q_against_the_closed_form(fast, select):
    with agent_for(outputs=("policy", "q"), net=written(LINEAR), fast=fast, select=select) as agent:
        rollout, (vf_coef, targets) = agent.collect(10), np.random.default_rng(0).random((2, 40))
        (batch,) = agent.batches(rollout)
        batch.backward(np.zeros(40), targets, vf_coef)
        one_hot = np.eye(3)[rollout.actions - 5]
        q = linear(agent, "q", rollout.obs)[one_hot > 0]
        check_at_output(
            agent, "q", rollout.obs, one_hot * (2 * vf_coef * (q - targets))[:, None] / 40
        )
        assert_allclose([batch.values, agent.values(rollout)[0]], [q, q], atol=1e-6)


@WAYS
def test_atoms_against_the_closed_form(fast, select):
    with agent_for(outputs=(ATOMS,), net=written(LINEAR), fast=fast, select=select) as agent:
        rollout, m = agent.collect(10, epsilon=1), np.random.default_rng(0).dirichlet([1] * 5, 40)
        (batch,) = agent.batches(rollout)
        batch.backward(m)
        p = special.softmax(linear(agent, "atom_logits", rollout.obs).reshape(40, 3, 5), axis=2)
        taken = np.eye(3)[rollout.actions - 5][..., None]
        expected = (taken * (p - m[:, None])).reshape(40, 15) / 40
        check_at_output(agent, "atom_logits", rollout.obs, expected)
        assert_allclose(
            agent.best_atoms(rollout), p[range(40), (p @ ATOMS.support).argmax(1)], 1e-5
        )


def check_by_differences(policy, found, loss):
    """Along a random direction in each parameter blob, so that none can hide behind another."""
    rng, at = np.random.default_rng(2), 0
    for name, array in policy.params().items():
        direction, sides = rng.normal(size=array.shape) / np.sqrt(array.size), []
        for step in (0.01, -0.01, 0):
            policy.set_params({name: array + step * direction})
            sides.append(loss())
        slope = found[at : at + array.size] @ direction.ravel()
        assert slope == pytest.approx((sides[0] - sides[1]) / 0.02, rel=0.01, abs=3e-4)
        at += array.size


@pytest.mark.parametrize("fast, select", [(True, "mask"), (False, "mask"), (False, "gather")])
@pytest.mark.parametrize("kind", [*ACTIONS, "masked"])
def test_policy_entropy_and_value_heads_by_finite_differences(kind, fast, select):
    with agent_for(kind, net="shared", fast=fast, select=select) as agent:
        rollout = agent.collect(10)
        advantages, targets = np.random.default_rng(0).normal(size=(2, 40))

        def loss():
            (batch,) = agent.batches(rollout)
            errors = agent.values(rollout)[0] - targets
            terms = -advantages * agent.log_probs(rollout) - 0.3 * batch.entropies + errors**2 / 2
            return terms.mean()

        found = gradient(agent, rollout, advantages, targets, ent_coef=0.3)
        check_by_differences(agent.policy, found, loss)


@pytest.mark.parametrize("kind", ["discrete", "box", "multi_discrete"])
def test_q_heads_by_finite_differences(kind):
    with agent_for(kind, outputs=("policy", "q")) as agent:
        rollout, targets = agent.collect(10), np.linspace(-1, 1, 40)

        def loss():
            return np.mean((agent.values(rollout)[0] - targets) ** 2) / 2

        check_by_differences(agent.policy, gradient(agent, rollout, np.zeros(40), targets), loss)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("gap", [0.5, 89, 1e4])
def test_the_gradient_at_the_logits_is_finite_at_any_gap(gap, fast):
    with agent_for(outputs=("policy",), net=written(LINEAR), fast=fast) as agent:
        logits = np.array([0, gap, -gap])
        agent.policy.set_params({"logits.1": logits})
        samples = agent.samples(np.zeros((2, 3)), [7, 6])
        log_pi = logits - np.logaddexp.reduce(logits)
        assert_allclose(agent.log_probs(samples), log_pi[[2, 1]], rtol=1e-6, atol=1e-6)
        expected = np.array([3, -1]) @ (np.exp(log_pi) - np.eye(3)[[2, 1]]) / 2
        assert_allclose(gradient(agent, samples, np.array([3.0, -1]))[-3:], expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["discrete", "masked"])
def test_entropy_is_over_all_legal_actions(kind):
    with in_memory("a2c", env_for(kind)) as trainer:
        trainer.agent.model.params["logits.0"][...] = 0
        entropy = -trainer.update()["train/entropy_loss"]
        assert entropy == pytest.approx(np.log(2 if kind == "masked" else 3), abs=1e-6)


def test_an_entropy_bonus_leaves_nothing_behind_for_the_next_batch():
    with agent_for() as agent:
        rollout = agent.collect(10)
        found = [gradient(agent, rollout, rollout.rewards, ent_coef=c) for c in (0, 1, 0)]
    assert np.array_equal(found[0], found[2]) and not np.array_equal(found[0], found[1])


def test_a_second_backward_is_right_where_the_first_overwrites_what_it_needs():
    text = INPUT + dense("fc", "obs") + layer("s", "Scale", "fc", "fc") + dense("logits", "fc")
    with agent_for(outputs=("policy",), net=written(text)) as agent:
        rollout = agent.collect(10)
        (batch,) = agent.batches(rollout)
        batch.backward(rollout.rewards)
        once = flat(agent.gradients())
        batch.backward(rollout.rewards)
        assert_allclose(flat(agent.gradients()), 2 * once, rtol=1e-5, atol=1e-7)


def test_samples_without_masks_do_not_inherit_those_of_the_batch_before():
    with agent_for("masked") as agent:
        rollout = agent.collect(10)
        next(agent.batches(rollout))
        (batch,) = agent.batches(agent.samples(rollout.obs, rollout.actions))
        assert_allclose(batch.log_probs, agent.policy.log_prob(rollout.obs, rollout.actions), 1e-5)


def test_the_mask_is_the_matrix_that_caffe_got():
    with agent_for(batch_size=16) as agent:
        rollout = agent.collect(10)
        for batch in agent.batches(rollout):
            w = rollout.rewards[batch.rows]
            batch.backward(w)
            expected = estimators.advantage_mask(rollout.actions[batch.rows] - 5, w / len(w), 3)
            assert_allclose(batch.mask[: len(w)], expected, rtol=1e-6)
            assert_array_equal(
                batch.mask, agent._learner.optimizer.solver.net.loss_inputs["pg/mask"]
            )
        assert len(batch) == 8


def gradient_with(kind="discrete", rows=40, **options):
    with agent_for(kind, **options) as agent:
        rng = np.random.default_rng(3)
        obs = rng.normal(size=(rows, 3))
        samples = agent.samples(obs, agent.policy.act(obs, deterministic=False))
        return gradient(agent, samples, *rng.normal(size=(2, rows)), ent_coef=0.1)


@pytest.mark.parametrize("kind", ACTIONS)
def test_mask_and_gather_agree(kind):
    assert distance(gradient_with(kind, select="gather"), gradient_with(kind)) < 1e-6


@pytest.mark.parametrize("kind", ACTIONS)
def test_tuned_and_stock_agree(kind):
    assert distance(gradient_with(kind), gradient_with(kind, fast=False)) < 1e-5


@settings(max_examples=examples(5))
@given(
    st.sampled_from(["discrete", "box"]),
    st.integers(1, 45),
    st.sampled_from([1, 7, 20]),
    st.sampled_from(["mask", "gather"]),
    st.sampled_from(["sequential", "accumulate"]),
)
def test_added_up_and_padded_batches_equal_one_batch(kind, rows, size, select, update):
    in_parts = gradient_with(kind, rows, batch_size=size, select=select, update=update)
    assert distance(in_parts, gradient_with(kind, rows, batch_size=rows)) < 1e-5


@pytest.mark.parametrize("solver", ["sgd", "adam"])
@pytest.mark.parametrize("update", ["sequential", "accumulate"])
def test_where_the_step_stands_decides_between_the_two_updates(train, update, solver):
    options = {"n_envs": 3, "batch_size": 20, "solver": solver, "learning_rate": 0.01, **UNSCALED}
    with caffepg.Agent(toys.Sign, **options) as agent:
        start = flat(agent.policy.params())
        for _ in range(3):
            rollout = agent.collect(14)
            advantages, targets = agent.advantages(rollout, gamma=0.99, lam=1)
            divisor = len(rollout) if update == "accumulate" else None
            for batch in agent.batches(rollout):
                batch.backward(advantages[batch.rows], targets[batch.rows], divisor=divisor)
                if update == "sequential":
                    agent.step()
            if update == "accumulate":
                agent.step()

    def gap_to(shipped):
        run = train("a2c", toys.Sign, n_steps=14, steps=126, update=shipped, **options)
        return distance(flat(agent.policy.params()) - start, flat(run.policy.params()) - start)

    assert gap_to(update) < 1e-4
    assert gap_to("accumulate" if update == "sequential" else "sequential") > 0.1


def test_sequential_batches_see_changed_weights_and_a_last_batch_of_one_is_finite():
    with agent_for(n_envs=3, batch_size=20, solver="sgd", learning_rate=0.5) as agent:
        rollout, batches = agent.collect(7), []
        before = agent.log_probs(rollout)
        for batch in agent.batches(rollout):
            batches.append(batch)
            batch.backward(agent.standardized(rollout.rewards[batch.rows]))
            agent.step()
        first, second = batches
        assert (len(first), len(second)) == (20, 1)
        assert_allclose(first.log_probs, before[first.rows], atol=1e-6)
        assert abs(second.log_probs[0] - before[second.rows[0]]) > 1e-3
        assert np.isfinite(flat(agent.policy.params())).all()


def test_one_forward_pass_for_each_batch():
    with in_memory("ppo", toys.Sign, n_envs=4, n_steps=10, batch_size=16, n_epochs=3) as trainer:
        net = trainer.agent._learner.optimizer.solver.net
        with mock.patch.object(net, "_forward", wraps=net._forward) as forward:
            trainer.update()
        assert forward.call_count == 3 * 3


def test_the_gather_layers_inputs_do_not_grow_with_the_actions():
    def input_sizes(actions):
        env = toys.Toy(action_space=spaces.Discrete(actions))
        with in_memory("reinforce", env, select="gather") as trainer:
            net = trainer.agent._learner.optimizer.solver.net
            inputs = {**net.inputs, **net.loss_inputs}
            del inputs["pg/mask:logits"]  # It is written only for `grads`.
            return {name: array.size for name, array in inputs.items()}

    assert input_sizes(2) == input_sizes(1000)


@pytest.mark.parametrize("fast", [True, False])
def test_a_step_clips_applies_and_clears_what_gradients_shows(fast):
    """Also for weights that two layers share, and for frozen ones."""
    text = INPUT + dense("fc", "obs", more="param { lr_mult: 0 }")
    text += dense("a", "fc", more='param { name: "tied" lr_mult: 2 }') + layer("t", "TanH", "a")
    text += dense("b", "t", more='param { name: "tied" }') + dense("logits", "b")
    options = {"solver": "sgd", "learning_rate": 1, "max_grad_norm": 0.05, "fast": fast}
    with agent_for(outputs=("policy",), net=written(text), **options) as agent:
        before, rollout = agent.policy.params(), agent.collect(10)
        gradient(agent, rollout, 100 * rollout.rewards)
        found = agent.gradients()
        norm = np.sqrt(sum((array**2).sum() for name, array in found.items() if name != "b.0"))
        agent.step()
        assert norm > 0.05 and not found["fc.0"].any() and not flat(agent.gradients()).any()
        for name, after in agent.policy.params().items():
            rate = 2 if name in ("a.0", "b.0") else 1
            assert_allclose(before[name] - after, rate * found[name] * 0.05 / norm, atol=1e-7)
