"""Compares the C interface with pycaffe, which is the reference."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import caffepg
from caffepg.backend.net import Net
from caffepg.backend.prototxt import spec
from tests import toys
from tests.helpers import (
    CAFFEPG,
    ENVIRON,
    HAS_PYCAFFE,
    INPUT,
    ROOT,
    dense,
    distance,
    flat,
    gradient,
    layer,
    net_text,
    randomize,
    refused,
    shell,
    written,
)

pytestmark = pytest.mark.binding

REFERENCE = Path(os.environ.get("CAFFEPG_ENV", ROOT / ".conda" / "env"), "bin", "python")
c_interface = pytest.mark.skipif(HAS_PYCAFFE, reason="this Python has pycaffe")
both = pytest.mark.skipif(
    HAS_PYCAFFE or not REFERENCE.exists(), reason="needs the C interface, and scripts/run built"
)
CASES = {
    "tuned": (toys.Sign, {}),
    "stock": (toys.Aim, {"fast": False, "solver": "rmsprop"}),
    "gather": (toys.Masked, {"select": "gather", "solver": "sgd"}),
    "pixels": (toys.Square, {}),
}


def gradients_and_updates(path):
    """Save a gradient and an update for each of CASES, on this Python's binding."""
    found = {}
    for name, (env, options) in CASES.items():
        with caffepg.Agent(env, batch_size=24, learning_rate=0.01, **options) as agent:
            randomize(agent.policy, 0.1)
            before, rollout = flat(agent.policy.params()), agent.collect(5)
            weights, targets = np.random.default_rng(0).normal(size=(2, 40))
            found[f"{name} gradient"] = gradient(agent, rollout, weights, targets, ent_coef=0.1)
            agent.step()
            found[f"{name} update"] = flat(agent.policy.params()) - before
    np.savez(path, **found)


@both
def test_both_give_the_same_gradients_and_updates():
    call = "from tests.backend.test_bindings import *; gradients_and_updates('theirs')"
    shell(REFERENCE, "-c", f"{call}; assert HAS_PYCAFFE")
    gradients_and_updates("ours")
    ours, theirs = np.load("ours.npz"), np.load("theirs.npz")
    assert len(theirs) == 2 * len(CASES)
    for key in theirs:
        assert distance(ours[key], theirs[key]) < 1e-6, key


@pytest.mark.extended
@both
@pytest.mark.parametrize("algorithm", ["ppo", "c51"])
def test_a_run_goes_from_one_to_the_other_and_back(algorithm):
    def on(python, *command):
        assert "cannot be replayed" not in shell(python, "-m", "caffepg", *command).stderr

    train = ["train", algorithm, "CartPole-v1", "--learning-rate", 1e-4, "--n-envs", 2]
    train += ["--clip-range", 0.2] if algorithm == "ppo" else ["--learning-starts", 50]
    train += [] if algorithm == "ppo" else ["--exploration-initial-eps", 0.05]
    on(sys.executable, *train, "--steps", 384, "--out", "whole")
    on(REFERENCE, *train, "--steps", 128, "--out", "mixed")
    on(sys.executable, "resume", "mixed", "--steps", 256)
    on(REFERENCE, "resume", "mixed", "--steps", 384)
    mixed, whole = (flat(caffepg.load(path).params()) for path in ("mixed", "whole"))
    assert np.abs(mixed - whole).max() < 1e-5


def test_the_version_names_the_binding_and_the_build():
    first, second = shell(*CAFFEPG, "--version").stdout.splitlines()
    assert first == f"caffepg {caffepg.__version__}"
    assert ("pycaffe" if HAS_PYCAFFE else "the C interface") in second
    assert "caffe-1.0-py38h651ffd7_210" in second


@c_interface
def test_a_python_layer_is_refused_unless_no_output_needs_it(train):
    own = layer("x", "Python", "fc", "x", 'python_param { module: "os" layer: "getcwd" }')
    with refused("layer 'x'", "needs pycaffe", "scripts/run"):
        train(net=written(net_text(own, "x")))
    assert train(net=written(net_text(own))).metrics


def test_loading_caffe_leaves_openmp_as_it_was():
    code = "import ctypes; from caffepg.backend import runtime; runtime.caffe();"
    code += "print(ctypes.CDLL(str(runtime.caffe().libcaffe())).omp_get_dynamic())"
    environ = {key: value for key, value in ENVIRON.items() if not key.startswith("OPENCV")}
    assert shell(sys.executable, "-c", code, env=environ).stdout == "0\n"


def test_a_view_keeps_its_net_alive():
    graph = spec.parse_net(INPUT + dense("y", "obs", 100_000), "test")
    view = Net.load(graph, fast=False).view("y")
    view[:] = 7
    gc.collect()
    Net.load(graph, fast=False)
    assert (view == 7).all()


def test_nets_are_freed():
    def megabytes():
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6

    graph = spec.parse_net(INPUT + dense("y", "obs", 500_000), "test")  # 40 MB
    Net.load(graph, fast=False)
    before = megabytes()
    for _ in range(5):
        Net.load(graph, fast=False)
    assert megabytes() < before + 80
