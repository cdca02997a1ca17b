"""The pickles and exports of earlier releases still open."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import caffepg
from tests.helpers import ROOT

FIXTURES = ROOT / "tests" / "fixtures"


def unpickled(path):
    return pickle.loads((FIXTURES / path).read_bytes())


@pytest.mark.parametrize(
    "file", sorted(FIXTURES.glob("*/policy.pickle")), ids=lambda x: x.parent.name
)
def test_a_pickled_policy_keeps_its_net_its_generator_and_its_env(file):
    policy = pickle.loads(pickle.dumps(unpickled(file)))
    expected = np.load(file.with_suffix(".npz"))
    assert_allclose(policy.act(expected["obs"]), expected["actions"], atol=1e-6)
    assert_allclose(policy.act(expected["obs"], False), expected["sampled"], atol=1e-6)
    assert_allclose(policy.value(expected["obs"]), expected["values"], atol=1e-6)
    assert_allclose(caffepg.evaluate(policy, "Pendulum-v1", 2), expected["returns"], rtol=1e-3)


def test_a_pickled_network_keeps_its_parameters_and_its_solvers_history():
    network = unpickled("release_0_2/network.pickle")
    expected = np.load(FIXTURES / "release_0_2" / "network.npz")
    for values in expected["values"]:
        assert_allclose(network.forward({"obs": expected["obs"]})["value"], values, atol=1e-6)
        network.backward({"value": values - 1})
        network.step()


@pytest.mark.parametrize("stored", ["release_0_1/export", "manifest_v2"])
def test_an_export_replaces_a_stored_one_with_the_same_net_and_meaning(stored):
    shutil.copytree(FIXTURES / stored, "out")
    caffepg.export(unpickled("release_0_1/policy.pickle"), "out")
    folders = (Path("out"), FIXTURES / stored)
    assert len({(folder / "deploy.caffemodel").read_bytes() for folder in folders}) == 1

    ours, theirs = (json.loads((folder / "manifest.json").read_text()) for folder in folders)
    for new, old in zip(ours.pop("examples"), theirs.pop("examples")):
        assert_allclose(new["outputs"]["action"], old["outputs"]["action"], atol=1e-6)
    if theirs["format_version"] == 1:
        theirs.update(format_version=2, env_kwarg_names=list(theirs.pop("env_kwargs")))
    assert ours == theirs
