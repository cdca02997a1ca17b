"""The backward pass, against finite differences, closed forms and itself."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from caffepg.agent.learner import Weights
from caffepg.backend import heads
from caffepg.data.rollout import Samples
from caffepg.training.assembly import in_memory
from tests import toys
from tests.helpers import INPUT, PROBING, dense, distance, gradient, randomize, weighted, written

OBSERVATIONS = spaces.Box(-1, 1, (3,))
ACTIONS = {
    "discrete": spaces.Discrete(3),
    "multi_discrete": spaces.MultiDiscrete([2, 3, 3, 4]),
    "multi_binary": spaces.MultiBinary(3),
    "box": spaces.Box(-1, 2, (2, 2)),
}


def env_for(kind):
    if kind == "masked":
        return lambda: toys.Masked(observation_space=OBSERVATIONS)
    return lambda: toys.Random(observation_space=OBSERVATIONS, action_space=ACTIONS[kind])


def trainer_for(kind="discrete", algorithm="a2c", **options):
    return in_memory(algorithm, env_for(kind), **{"n_envs": 4, "n_steps": 10, **PROBING, **options})


def check_by_differences(model, found, loss):
    """Along a random direction in each parameter blob, so that none can hide behind another."""
    rng, at = np.random.default_rng(2), 0
    for array in model.params.values():
        direction, original = rng.normal(size=array.shape) / np.sqrt(array.size), array.copy()
        sides = []
        for step in (0.01, -0.01):
            array[...] = original + step * direction
            sides.append(loss())
        array[...] = original
        slope = found[at : at + array.size] @ direction.ravel()
        assert slope == pytest.approx((sides[0] - sides[1]) / 0.02, rel=0.01, abs=3e-4)
        at += array.size


@pytest.mark.parametrize("fast, select", [(True, "mask"), (False, "mask"), (False, "gather")])
@pytest.mark.parametrize("kind", [*ACTIONS, "masked"])
def test_policy_entropy_and_value_heads_by_finite_differences(kind, fast, select):
    with trainer_for(kind, net="shared", fast=fast, select=select, ent_coef=0.3) as trainer:
        model = trainer.model
        randomize(model, 0.15)
        rollout, _ = trainer.collector.collect()
        advantages, targets = np.random.default_rng(0).normal(size=(2, 40))
        extra = model.distribution.head_inputs(rollout.actions, rollout.legal)

        def loss():
            _, entropy = model.read((heads.LOG_PROBS, heads.ENTROPY), {**rollout.obs, **extra}, 40)
            errors = model.values(rollout.obs)[:40] - targets
            terms = -advantages * model.log_probs(rollout) - 0.3 * entropy[:, 0] + errors**2 / 2
            return terms.mean()

        check_by_differences(model, weighted(trainer, rollout, advantages, targets), loss)


@pytest.mark.parametrize("kind", ["discrete", "box", "multi_discrete"])
def test_q_heads_by_finite_differences(kind):
    with trainer_for(kind, "qac") as trainer:
        model = trainer.model
        randomize(model, 0.15)
        rollout, _ = trainer.collector.collect()
        targets = np.linspace(-1, 1, 40)
        found = weighted(trainer, rollout, np.zeros(40), targets)

        def loss():
            return np.mean((model.action_values(rollout.obs, rollout.actions) - targets) ** 2) / 2

        check_by_differences(model, found, loss)


@pytest.mark.parametrize("fast", [True, False])
def test_atom_head_by_finite_differences(fast):
    options = {"net": written(INPUT + dense("atom_logits", "obs")), "n_atoms": 5, "fast": fast}
    with in_memory("c51", env_for("discrete"), n_envs=4, **options, **PROBING) as trainer:
        rollout, _ = trainer.collector.collect(1.0)
        targets = np.random.default_rng(0).dirichlet(np.ones(5), len(rollout))
        trainer.learner.epoch(rollout, np.zeros(32), lambda batch: Weights(targets[batch.rows]))

        def loss():
            return -(targets * trainer.model.log_probs(rollout)).sum(1).mean()

        check_by_differences(trainer.model, gradient(trainer), loss)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("gap", [0.5, 89, 1e4])
def test_the_gradient_at_the_logits_is_w_times_pi_minus_one_hot(gap, fast):
    net = written(INPUT + dense("logits", "obs"))
    with in_memory("reinforce", env_for("discrete"), net=net, fast=fast, **PROBING) as trainer:
        logits = np.array([0, gap, -gap])
        trainer.model.set_params({"logits.0": 0, "logits.1": logits})
        samples = Samples({"obs": np.zeros((2, 3), np.float32)}, None, np.array([[2], [1]]))
        log_pi = logits - np.logaddexp.reduce(logits)
        assert_allclose(trainer.model.log_probs(samples), log_pi[[2, 1]], rtol=1e-6, atol=1e-6)
        expected = np.array([3, -1]) @ (np.exp(log_pi) - np.eye(3)[[2, 1]]) / 2
        assert_allclose(weighted(trainer, samples, np.array([3.0, -1]))[-3:], expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["discrete", "masked"])
def test_entropy_is_over_all_legal_actions(kind):
    with trainer_for(kind) as trainer:
        trainer.model.params["logits.0"][...] = 0
        entropy = -trainer.update()["train/entropy_loss"]
        assert entropy == pytest.approx(np.log(2 if kind == "masked" else 3), abs=1e-6)


def test_a_standard_gaussian_at_its_mean():
    with in_memory("a2c", lambda: toys.Toy(action_space=spaces.Box(-1, 1, (2,)))) as trainer:
        samples = Samples({"obs": np.zeros((2, 1), np.float32)}, None, np.zeros((2, 2)))
        log_probs = trainer.model.log_probs(samples)
        assert log_probs.shape == (2,)
        assert_allclose(log_probs, -1.8379, atol=1e-4)
        assert -trainer.update()["train/entropy_loss"] == pytest.approx(2.8379, abs=1e-4)


def gradient_with(kind="discrete", rows=40, **options):
    with trainer_for(kind, normalize_advantage=True, ent_coef=0.1, **options) as trainer:
        randomize(trainer.model, 0.1)
        rng = np.random.default_rng(3)
        obs = {"obs": rng.normal(size=(rows, 3)).astype(np.float32)}
        noise = trainer.model.distribution.noise(rng, (rows,), 0)
        samples = Samples(obs, None, trainer.model.choose(obs, None, noise))
        return weighted(trainer, samples, *rng.normal(size=(2, rows)))


@pytest.mark.parametrize("kind", ACTIONS)
def test_mask_and_gather_agree(kind):
    assert distance(gradient_with(kind, select="gather"), gradient_with(kind)) < 1e-6


@pytest.mark.parametrize("kind", ACTIONS)
def test_tuned_and_stock_agree(kind):
    assert distance(gradient_with(kind), gradient_with(kind, fast=False)) < 1e-5


@pytest.mark.parametrize("select", ["mask", "gather"])
@pytest.mark.parametrize(
    "kind, rows", [("discrete", 40), ("box", 40), ("discrete", 21), ("box", 21)]
)
def test_accumulated_and_padded_batches_equal_one_batch(kind, rows, select):
    in_twenties = gradient_with(kind, rows, batch_size=20, select=select)
    assert distance(in_twenties, gradient_with(kind, rows, batch_size=rows)) < 1e-5


def test_sequential_batches_see_changed_weights_and_a_last_batch_of_one_is_finite():
    options = {"batch_size": 20, "update": "sequential", "learning_rate": 0.5}
    with trainer_for(n_envs=3, n_steps=7, normalize_advantage=True, **options) as trainer:
        rollout, _ = trainer.collector.collect()
        before = trainer.model.log_probs(rollout)
        epoch = trainer.learner.epoch(
            rollout, rollout.rewards, lambda b: Weights(b.advantages, 0, 0)
        )
        first, second = epoch.batches
        assert (len(first.rows), len(second.rows)) == (20, 1)
        assert_allclose(first.log_probs, before[first.rows], atol=1e-6)
        assert abs(second.log_probs[0] - before[second.rows[0]]) > 1e-3
        assert_allclose([first.advantages.mean(), first.advantages.std(ddof=1)], [0, 1], atol=1e-5)
        trainer.learner.check_finite()


def test_one_forward_pass_for_each_batch():
    with trainer_for(algorithm="ppo", batch_size=16, n_epochs=3) as trainer:
        layers = []
        trainer.learner.solver.net.handle.after_forward(layers.append)
        trainer.update()
        assert layers.count(0) == 3 * 3


def test_the_gather_layers_inputs_do_not_grow_with_the_actions():
    def input_sizes(actions):
        env = lambda: toys.Toy(action_space=spaces.Discrete(actions))  # noqa: E731
        with in_memory("reinforce", env, select="gather") as trainer:
            return {name: array.size for name, array in trainer.learner.solver.net.inputs.items()}

    assert input_sizes(2) == input_sizes(1000)


def test_gradients_are_clipped_to_their_norm():
    assert np.linalg.norm(gradient_with(max_grad_norm=0.01)) == pytest.approx(0.01, rel=1e-4)
