import itertools
import os
import re
from unittest import mock

# The tests fork thousands of times, and after each fork the idle threads of a BLAS would spin. The
# libraries read these variables when they load, so this comes before any other import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

import caffepg
from tests.helpers import QUICK_EXAMPLES, needs_pycaffe

_OF_TORCH = (
    r'"(torch|stable_baselines3|sb3_contrib)"|sb3_models|gradcheck|to_torch|from_sb3|tensorboard'
)

settings.register_profile(
    "quick",
    max_examples=QUICK_EXAMPLES,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
settings.register_profile("thorough", max_examples=10 * QUICK_EXAMPLES)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Let a process that has run out of tests take some from the other."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log)


@pytest.fixture(autouse=True, scope="session")
def _do_not_wait_for_the_disk():
    """No test can tell whether a file has reached the disk, and each run would wait for dozens."""
    with mock.patch.object(os, "fsync", lambda descriptor: None):
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that need pycaffe, and run last those that may load PyTorch."""
    paths = {item.path for item in items}
    late = {path for path in paths if re.search(_OF_TORCH, path.read_text())}
    items.sort(key=lambda item: item.path in late)
    for item in items:
        if needs_pycaffe.mark in item.iter_markers():
            item.add_marker("binding")


@pytest.fixture(autouse=True)
def _work_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(tmp_path):
    """caffepg.train, small by default, and into a new folder each time."""
    numbers = itertools.count()

    def small(algorithm="ppo", env="tests.toys:Sign-v0", **options):
        defaults = {"steps": 128, "n_envs": 4, "out": tmp_path / f"run{next(numbers)}"}
        if algorithm == "ppo":
            defaults.update(n_steps=16, n_epochs=2, batch_size=32)
        if algorithm == "trpo":
            defaults.update(n_steps=16, n_critic_updates=2, cg_max_steps=3)
        if algorithm in ("dqn", "ddpg", "td3", "sac", "tqc"):
            defaults.update(learning_starts=32, batch_size=16, buffer_size=200, net_arch=[8])
        if algorithm == "c51":
            defaults.update(learning_starts=32, gradient_steps=2, batch_size=32, buffer_size=200)
        if options.get("steps", 128) <= 32:
            defaults.pop("learning_starts", None)
        return caffepg.train(algorithm, env, **{**defaults, **options})

    return small
