"""Compares with the results of other libraries, as regenerate.py stored them."""

import pytest

from tests.parity import replay

GRADIENTS = [name for name, case in replay.cases().items() if replay.under(case, "gradient/")]
UPDATES = [f"{a} {env}" for a in ("ppo", "a2c") for env in ("CartPole-v1", "Pendulum-v1")]
REPLAYED = [n for n, case in replay.cases().items() if "positions" in case and "saturated" not in n]
TRPO = [name for name in replay.cases() if name.startswith("trpo")]


def test_every_algorithm_has_a_stored_case():
    from caffepg.algorithms import NAMES

    assert {name.split()[0] for name in [*GRADIENTS, *REPLAYED, *TRPO]} == set(NAMES)


@pytest.mark.parametrize("fast, select", [(True, "mask"), (False, "mask"), (True, "gather")])
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient(name, fast, select):
    assert replay.error(name, fast=fast, select=select) < 1e-5


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("name", UPDATES)
def test_whole_update(name, fast):
    assert replay.error(name, fast=fast) < 1e-4


@pytest.mark.parametrize("name", REPLAYED)
def test_off_policy_updates(name):
    errors = replay.errors(name)
    assert all(error < 1e-4 for error in errors.values()), errors


@pytest.mark.parametrize("name", TRPO)
def test_trpo_update(name):
    step, critic = replay.errors(name).values()
    assert step < 1e-2 and critic < 1e-4


@pytest.mark.parametrize(
    "name, wrong, least",
    [
        ("ppo softmax", {"clip_range": 0.6}, 1e-2),
        ("sac SGD 3-step", {"n_steps": 2}, 1e-2),
        ("tqc", {"top_quantiles_to_drop_per_net": 2}, 1e-3),
        ("td3", {"target_noise_clip": 10}, 1e-3),
        ("dqn SGD 3-step", {"max_grad_norm": None}, 1e-2),
        ("dqn double", {"double_q": False}, 1e-3),
        ("trpo Pendulum-v1 with a shortened step", {"line_search_shrinking_factor": 0.7}, 2e-2),
    ],
    ids=str,
)
def test_the_comparison_notices_a_wrong_setting(name, wrong, least):
    assert replay.error(name, **wrong) > least
