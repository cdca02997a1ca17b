"""Tests that only runs which differ in nothing but their seed are grouped."""

import threading
from pathlib import Path

import pytest

from caffepg.report import plots
from caffepg.runs import groups
from tests import toys
from tests.helpers import written


def grouped(*paths):
    found = groups.merge(map(groups.read, groups.find([Path(path) for path in paths])))
    return [[run.name for run in group.runs] for group in found]


def saved(name, seed, config="env: CartPole-v1", files=()):
    written(f"algorithm: ppo\nseed: {seed}\n{config}", f"runs/{name}/config.yaml")
    written("", f"runs/{name}/metrics.csv")
    for file, text in dict(files).items():
        written(text, f"runs/{name}/{file}")


@pytest.mark.parametrize(
    "option, file",
    [
        ("weights: source/weights.caffemodel", "source/weights.caffemodel"),
        ("net: source/net.prototxt", "source/net.prototxt"),
        ("", "source/my_layer.py"),
    ],
)
def test_a_users_files_are_compared_by_their_contents(option, file):
    for seed, text in enumerate(["one", "other", "one"]):
        saved(seed, seed, f"env: CartPole-v1\n{option}", {file: text})
    assert grouped("runs") == [["0", "2"], ["1"]]


def test_a_seed_counts_once():
    for name, seed in {"a": 0, "b": 0, "c": 1}.items():
        saved(name, seed)
    assert grouped("runs", "runs/a", Path("runs/c").resolve()) == [["a", "c"], ["b"]]
    labels = ["ppo CartPole-v1, runs/a (2 seeds)", "ppo CartPole-v1, runs/b (1 seed)"]
    assert list(plots._groups([Path("runs")])) == labels


def test_the_settings_that_differ_name_a_group():
    saved("a", 0, "env: CartPole-v1\ngamma: 0.9\nenv_kwargs: {x: 1, y: 2}")
    saved("b", 1, "env: CartPole-v1\ngamma: 0.9\nenv_kwargs: {y: 2, x: 1}")
    saved("c", 2, "env: CartPole-v1\ngamma: 0.5\nenv_kwargs: {x: 1, y: 2}")
    labels = ["ppo CartPole-v1, gamma=0.9 (2 seeds)", "ppo CartPole-v1, gamma=0.5 (1 seed)"]
    assert list(plots._groups([Path("runs")])) == labels


def test_env_functions_are_the_same_only_if_that_is_certain(train):
    def counter(length):
        return lambda: toys.Counter(length=length)

    def unpicklable(lock=threading.Lock()):  # noqa: B008
        return toys.Counter(length=2)

    for seed, env in enumerate([counter(2), counter(3), counter(2), unpicklable, unpicklable]):
        train(env=env, seed=seed, steps=1, out=f"runs/{seed}")
    assert grouped("runs") == [["0", "2"], ["1"], ["3"], ["4"]]
