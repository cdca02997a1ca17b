"""What release 0.1.0 stored still opens, and its seeded runs still end on the same weights."""

import json
import pickle

import numpy as np
import pytest
import yaml
from numpy.testing import assert_allclose

import caffepg
from caffepg import algorithms
from caffepg.interop.export import export
from tests.helpers import ROOT

RELEASE = ROOT / "tests" / "fixtures" / "release_0_1"
RELEASED = ("reinforce", "qac", "a2c", "ppo", "rloo", "grpo", "c51")
RUNS = yaml.safe_load((RELEASE / "runs.yaml").read_text())


def test_every_released_algorithm_has_a_run():
    assert {run["algorithm"] for run in RUNS.values()} == set(RELEASED) <= set(algorithms.NAMES)


@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run_ends_on_the_releases_weights(name):
    params = caffepg.train(preset=False, net_arch=[8, 8], seed=3, **RUNS[name]).policy.params()
    stored = np.load(RELEASE / "weights.npz")
    expected = {key.split(":")[1]: stored[key] for key in stored if key.startswith(f"{name}:")}
    assert {key for key in params if "lstm.2" not in key} == expected.keys()
    for key, array in expected.items():
        assert_allclose(params[key], array, atol=1e-5, err_msg=key)


@pytest.fixture
def policy():
    return pickle.loads((RELEASE / "policy.pickle").read_bytes())


def test_a_pickled_policy_keeps_its_net_its_generator_and_its_env(policy):
    expected = np.load(RELEASE / "policy.npz")
    assert_allclose(policy.act(expected["obs"]), expected["actions"], atol=1e-6)
    assert_allclose(policy.act(expected["obs"], False), expected["sampled"], atol=1e-6)
    assert_allclose(policy.value(expected["obs"]), expected["values"], atol=1e-6)
    assert_allclose(caffepg.evaluate(policy, "Pendulum-v1", 2), expected["returns"], rtol=1e-3)


def test_an_export_has_the_releases_net_and_manifest(policy, tmp_path):
    export(policy, tmp_path)
    folders = (tmp_path, RELEASE / "export")
    ours, stored = (json.loads((folder / "manifest.json").read_text()) for folder in folders)
    for new, old in zip(ours.pop("examples"), stored.pop("examples")):
        assert_allclose(new["outputs"]["action"], old["outputs"]["action"], atol=1e-6)
    assert ours == stored
    assert len({(folder / "deploy.caffemodel").read_bytes() for folder in folders}) == 1
