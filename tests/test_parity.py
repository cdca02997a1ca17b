"""Against PyTorch and Stable-Baselines3, as scripts/peers/reference.py stored their results."""

import parity
import pytest

GRADIENTS = [name for name, case in parity.cases().items() if "orders" not in case]
UPDATES = [f"{a} {env}" for a in ("ppo", "a2c") for env in ("CartPole-v1", "Pendulum-v1")]


def test_every_algorithm_has_a_stored_gradient():
    from caffepg.algorithms import NAMES

    assert {name.split()[0] for name in GRADIENTS} == set(NAMES)


@pytest.mark.parametrize("fast, select", [(True, "mask"), (False, "mask"), (True, "gather")])
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient(name, fast, select):
    assert parity.error(name, fast=fast, select=select) < 1e-5


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("name", UPDATES)
def test_whole_update(name, fast):
    assert parity.error(name, fast=fast) < 1e-4


def test_the_comparison_notices_a_wrong_setting():
    assert parity.error("ppo softmax", clip_range=0.6) > 1e-2
