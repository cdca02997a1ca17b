"""Tests that the advice to resume a run works as it is printed, or says what else is needed."""

import shlex
import signal
from pathlib import Path

import pytest

import caffepg
from caffepg.cli import main
from caffepg.runs import advice
from tests import toys
from tests.helpers import refused, rows_written, written


@pytest.mark.parametrize("name", ["-lr3", "./~", "it's $a run"])
def test_the_advised_command_resumes_the_run(train, name):
    path = Path(name).resolve()
    train(out=path, n_eval_episodes=0)
    words = shlex.split(advice.to_resume(Path(name)).partition("with: caffepg ")[2])
    assert main([*words, "--steps", "192"]) == 0 and rows_written(path) == 3


def test_an_interrupted_run_on_an_env_function_asks_for_the_env(train, caplog):
    with pytest.raises(KeyboardInterrupt):
        train(env=toys.Sign, out="run", callback=lambda _: signal.raise_signal(signal.SIGINT))
    call = caplog.messages[-1].partition("with: ")[2].replace("...", "env")
    assert len(eval(call, {"caffepg": caffepg, "env": toys.Sign}).metrics) == 2


@pytest.mark.parametrize(
    "config, expected",
    [
        ("algorithm: ppo, env: CartPole-v1", "with: caffepg resume run"),
        ("algorithm: ppo, env: CartPole", "with: caffepg resume run"),
        ("algorithm: ppo, env: ALE/Pong-v5", "with: caffepg resume run"),
        ("algorithm: ppo, env: Mine-v0", "in the program that registers its env"),
        ("algorithm: ppo, env: 'a:B-v0', wrappers: ['__main__:W']", "in the program that defines"),
        ("algorithm: '__main__:A', env: CartPole-v1", "in Python, giving its algorithm again"),
        ("algorithm: 'a:f.<locals>.A'", "in Python, giving its env and its algorithm again"),
        ("algorithm: 'mine:A', env: CartPole-v1", "in the folder that has the module mine"),
    ],
)
def test_what_a_new_process_would_lack_is_named(config, expected):
    written(f"{{{config}}}", "run/config.yaml")
    Path("run/checkpoints").mkdir()
    assert advice.to_resume(Path("run")).startswith(expected)


def test_no_resume_is_advised_for_what_cannot_be_resumed(train):
    written("mine", "folder/notes.txt")
    written("algorithm: null", "saved_by_an_agent/config.yaml")
    Path("saved_by_an_agent/checkpoints").mkdir()
    for out in ("folder", "folder/notes.txt", "saved_by_an_agent"):
        with refused("Choose another `out`$"):
            train(out=out)
