"""Tests that a user's algorithm gets every feature that the shipped algorithms have."""

import collections
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffepg
from caffepg import algorithms
from caffepg.agent import state
from caffepg.cli import main
from caffepg.config import config_file
from caffepg.config.resolve import OptionSources
from caffepg.runs import checkpoints
from tests import toys
from tests.helpers import CAFFEPG, ROOT, examples, refused, same_weights, shell, untimed, written

TOY = "tests.toys:Ragged-v0"
NAME = "tests.training.test_own_algorithm:Forgetful"


class Forgetful(caffepg.Algorithm):
    """An algorithm that uses everything that is hard to resume.

    It has its own state on each rank, draws random numbers, collects both kinds of rollout, and
    leaves gradients waiting for the next update.
    """

    @dataclass
    class Settings(caffepg.PolicyGradientSettings):
        n_steps: int = 6
        keep: float = caffepg.option(0.8, "the share of rows that count", above=0)

    def begin(self, agent):
        self.turn, self.recent = 0, collections.deque([np.float32(0)], maxlen=3)

    def update(self, agent):
        self.turn += 1
        rollout = agent.collect(None if self.turn % 3 == 0 else self.settings.n_steps)
        advantages, targets = agent.advantages(rollout)
        weights = advantages - np.mean(self.recent)
        weights *= agent.rng.random(len(rollout)) < self.settings.keep
        for batch in agent.batches(rollout):
            batch.backward(weights[batch.rows], targets[batch.rows])
        if self.turn % 2 == 0:
            agent.step()
        self.recent.append(np.float32(rollout.rewards.mean()))
        return {"train/turn": self.turn, "mine/recent": self.recent[-1]}

    def state(self):
        return self.turn, self.recent

    def restore(self, saved):
        self.turn, self.recent = saved


@pytest.mark.extended
@pytest.mark.parametrize("name", algorithms.NAMES)
def test_a_copy_of_a_shipped_algorithm_runs_from_another_folder(name, tmp_path, monkeypatch):
    shutil.copy(ROOT / "caffepg" / "algorithms" / f"{name}.py", "mine.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)  # Another test may have left one.
    env, steps = toys.id_for(name), 140 if name in toys.NEED_A_BOX else 1200
    try:
        command = f"train mine:{name.upper()} {env} --steps {steps} --n-envs 4 --out copy"
        assert main(command.split()) == 0
    finally:
        sys.modules.pop("mine", None)
    shipped = caffepg.train(name, env, steps=steps, n_envs=4)
    assert same_weights(caffepg.load("copy"), shipped.policy)
    assert config_file.read("copy").algorithm == f"mine:{name.upper()}"


def test_an_algorithm_resumes_exactly_after_each_update(train):
    options = {"steps": 200, "learning_rate": "lin_1e-2", "eval_freq": 50, "keep": 0.5}
    whole = train(Forgetful, TOY, **options)
    part = train(NAME, TOY, callback=lambda _: False, **options)
    while len(part.metrics) < len(whole.metrics):
        part = caffepg.resume(part.path, callback=lambda _: False)
    assert same_weights(part.policy, whole.policy)
    assert untimed(part.metrics) == untimed(whole.metrics)
    assert [row["train/turn"] for row in whole.metrics[:3]] == [1, 2, 3]
    assert {"mine/recent", "train/value_loss", "eval/mean_reward"} <= set(whole.metrics[-1])


class Careless(caffepg.Algorithm):
    """An algorithm that adapts an option in place, samples from the policy, and has no `state`."""

    @dataclass
    class Settings(caffepg.Settings):
        horizon: int = 4
        beta: float = 1.0
        learning_rate: float = 0.1
        group_size: int = 2
        clip: bool = True
        no_clip: bool = False

    def begin(self, agent):
        self.ones = np.ones(16)

    def update(self, agent):
        rollout = agent.collect(self.settings.horizon)
        assert rollout.obs[0] == rollout.obs[4] != rollout.obs[8]
        drawn = agent.policy.act(rollout.obs, deterministic=False)
        for batch in agent.batches(agent.samples(rollout.obs, drawn)):
            batch.backward(self.settings.beta * self.ones)
            agent.step()
        self.settings.beta /= 2


def test_a_careless_algorithm_resumes_exactly_too(train):
    solver = written('base_lr: 0.5 lr_policy: "fixed"', "solver.prototxt")
    part = train(Careless, solver=solver, steps=32)
    whole = train(Careless, solver=solver, steps=64)
    assert same_weights(caffepg.resume(part.path, steps=64).policy, whole.policy)
    assert config_file.read(part.path).options["beta"] == 1
    name = "tests.training.test_own_algorithm:Careless"
    command = f"train --steps 1 --n-envs 4 {name} tests.toys:Sign-v0 --beta 2 --no-clip"
    assert main(command.split()) == 0


def test_a_solver_file_as_a_default_decides_the_gradient_clipping():
    @dataclass
    class Settings(caffepg.Settings):
        solver: str = "mine.prototxt"

    assert OptionSources(Settings, {}).resolve().max_grad_norm is None


@dataclass
class Halving(Forgetful.Settings):
    def __post_init__(self):
        self.keep /= 2


def test_flags_help_config_keys_and_plots(capsys):
    with pytest.raises(SystemExit):
        main(["train", NAME, "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "--keep X the share of rows that count (default: 0.8)" in shown
    assert "--n-steps N (default: 6)" in shown and "--clip-range" not in shown

    assert main(["train", NAME, TOY, "--keep", "0.5", "--steps", "100", "--out", "a"]) == 0
    assert main(["train", "--config", "a/config.yaml", "--n-steps", "3", "--out", "b"]) == 0
    assert [config_file.read("b").options[key] for key in ("keep", "n_steps")] == [0.5, 3]
    assert main(["plot", "a", "--out", "a.svg"]) == 0 and "mine/recent" in Path("a.svg").read_text()
    assert main(["train", NAME, TOY, "--keep", "0"]) == 2
    assert "keep must be above 0" in capsys.readouterr().err


SCRIPT = """
import caffepg
from caffepg.algorithms.ppo import PPO

class Mine(PPO):
    def update(self, agent):
        return {**super().update(agent), "mine": 1}

if __name__ == "__main__":
    caffepg.train(Mine, "tests.toys:Sign-v0", steps=32, n_steps=4, out="run")
    caffepg.resume("run", steps=64)
"""


@pytest.mark.extended
def test_a_run_whose_algorithm_is_gone_opens_but_does_not_resume_as_another():
    shell(sys.executable, written(SCRIPT, "experiment.py"))
    assert config_file.read("run").algorithm == "experiment:Mine"
    shell(*CAFFEPG, "resume", "run", "--steps", 96)
    Path("experiment.py").rename("moved.py")
    shutil.rmtree("__pycache__", ignore_errors=True)

    assert main(["eval", "run"]) == main(["export", "run", "--out", "deploy"]) == 0
    with refused("needs its algorithm", "cannot import experiment:Mine", "--algorithm"):
        caffepg.resume("run", steps=128)
    for other in ("ppo", Forgetful):
        with refused("was trained with experiment:Mine"):
            caffepg.resume("run", steps=128, algorithm=other)
    shell(*CAFFEPG, "resume", "run", "--steps", 128, "--algorithm", "moved:Mine")
    assert config_file.read("run").algorithm == "moved:Mine"
    assert Path("run/metrics.csv").read_text().count(",1.0\n") == 4


def test_a_class_that_cannot_be_imported_is_given_again(train):
    class Local(Forgetful):
        pass

    path = train(Local, steps=20).path
    with refused("cannot import", "algorithm="):
        caffepg.resume(path, steps=60)
    resumed = caffepg.resume(path, 60, algorithm=Local)
    assert same_weights(resumed.policy, train(Local, steps=60).policy)


def variant(**attributes):
    return type("Variant", (Forgetful,), attributes)


def changing_the_rate(self, agent):
    agent.collect(1)
    self.settings.learning_rate = 0


def returning(metrics):
    return variant(update=lambda self, agent: agent.collect(1) and metrics)


@pytest.mark.parametrize(
    "algorithm, cause",
    [
        ("nowhere:Mine", "cannot import nowhere:Mine.*No module named"),
        ("mine.py:Mine", "name its module"),
        ("tests.toys:Sign", "not a subclass of caffepg.Algorithm"),
        (Forgetful(None), "not a subclass"),
        (caffepg.Algorithm, "needs a method update"),
        (variant(restore=caffepg.Algorithm.restore), "no restore"),
        (variant(Settings=dict), "subclass of caffepg.Settings"),
        (variant(__init__=lambda self: None), "must take the settings"),
        (variant(state=lambda self: {"thing": object()}), "holds a object"),
        (variant(state=lambda self: np.array([None])), "holds a ndarray"),
        (variant(__init__=lambda self, settings: None), "super"),
        (variant(Settings=Halving), "each time that it runs"),
        (variant(outputs=("value",)), "outputs must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_algorithm_leaves_nothing_behind(train, tmp_path, algorithm, cause):
    with refused(cause):
        train(algorithm)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "algorithm, cause",
    [
        (variant(update=lambda self, agent: {}), "must call agent.collect"),
        (variant(update=changing_the_rate), "changed learning_rate"),
        (returning(0.5), "dict of metrics"),
        (returning({"a,b": 1}), "cannot name a metric"),
        (returning({"time/total_timesteps": 1}), "cannot name a metric"),
        (returning({"loss": np.ones(2)}), "must be a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_update(train, algorithm, cause):
    with refused(cause):
        train(algorithm)


KEYS = st.text(max_size=3) | st.sampled_from(["$array", "$tuple", 1, (2, None)])
STATES = st.recursive(
    st.none()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary(max_size=4)
    | st.sampled_from([np.float32(0.1), np.int8(3), np.True_, np.eye(2, dtype="f4"), np.zeros(0)]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS, inner, max_size=3)
        | st.lists(inner, max_size=3).map(lambda items: collections.deque(items, 5))
    ),
)


def stored(value):
    stored = checkpoints.unpack(checkpoints.pack(state.flatten(value)))
    return state.StateReader(0, None, None, None, ranks=[]).rebuild(stored)


def with_types(value):
    if isinstance(value, dict):
        return [(with_types(key), with_types(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return type(value), getattr(value, "maxlen", None), [with_types(item) for item in value]
    return type(value), repr(value)


@settings(max_examples=examples(50))
@given(STATES)
def test_any_state_comes_back_as_it_was(value):
    assert with_types(stored(value)) == with_types(value)


def test_a_generator_in_a_state_goes_on_where_it_was():
    rng = np.random.Generator(np.random.MT19937(1))
    rng.random()
    assert stored([rng])[0].random() == rng.random()
