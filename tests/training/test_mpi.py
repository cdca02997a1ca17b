"""With the real mpiexec."""

import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import caffepg
from caffepg.agent.learner import Weights
from caffepg.data.rollout import Samples
from caffepg.runs import checkpoints
from caffepg.training.assembly import in_memory
from tests import toys
from tests.helpers import (
    CAFFEPG,
    PROBING,
    distance,
    randomize,
    rows_written,
    same_weights,
    shell,
    start,
    untimed,
    wait_until,
    weighted,
)

TWO = [Path(sys.executable).with_name("mpiexec"), "-n", 2]
RAGGED = "tests.toys:Ragged-v0"
ALGORITHMS = {
    "reinforce": {"update": "sequential", "batch_size": 8},
    "qac": {},
    "a2c": {"advantage": "monte_carlo", "batch_size": 6},
    "ppo": {"n_steps": 10, "batch_size": 16, "target_kl": 1e-4, "normalize_value_loss": True},
    "rloo": {"group_size": 2, "n_envs": 6},
    "grpo": {"group_size": 2, "n_envs": 6, "batch_size": 8, "target_kl": 1e-4},
}


def on_two_ranks(function):
    call = "import os; from tests.training import test_mpi;"
    call += f"test_mpi.{function.__name__}(int(os.environ['PMI_RANK']))"
    shell(*TWO, sys.executable, "-c", call)


def clipped_gradient(rank=None):
    """Of 37 samples: all of them, or a rank's unequal part."""
    options = {**PROBING, "max_grad_norm": 0.1, "normalize_advantage": True, "ent_coef": 0.1}
    with in_memory("a2c", toys.Sign, batch_size=16, **options) as trainer:
        randomize(trainer.model)
        rows = {None: slice(37), 0: slice(5), 1: slice(5, 37)}[rank]
        obs, advantages, targets = np.random.default_rng(0).normal(size=(3, 37))[:, rows]
        samples = Samples({"obs": np.float32(obs[:, None])}, None, (obs[:, None] > 0.5) * 1)
        np.save(f"gradient{rank}", weighted(trainer, samples, advantages, targets))


def test_two_ranks_give_the_gradient_of_one_on_the_joined_batch():
    on_two_ranks(clipped_gradient)
    clipped_gradient()
    assert np.array_equal(np.load("gradient0.npy"), np.load("gradient1.npy"))
    assert distance(np.load("gradient0.npy"), np.load("gradientNone.npy")) < 1e-5


def advantages_of_each_step(rank):
    options = {"normalize_advantage": True, "update": "sequential", "batch_size": 16}
    with in_memory("a2c", toys.Sign, **options) as trainer:
        given = np.random.default_rng(rank).normal(3 * rank, size=(11, 30)[rank])
        obs, actions = np.zeros((len(given), 1), np.float32), np.zeros((len(given), 1), int)
        samples = Samples({"obs": obs}, None, actions)
        epoch = trainer.learner.epoch(samples, given, lambda b: Weights(b.advantages, b.values))
    np.savez(f"steps{rank}", *([given[b.rows], b.advantages] for b in epoch.batches))


def test_each_steps_advantages_are_standardised_over_both_ranks():
    on_two_ranks(advantages_of_each_step)
    first, second = np.load("steps0.npz"), np.load("steps1.npz")
    steps = [np.hstack([first[key], second[key]]) for key in second]
    assert [len(given) for given, _ in steps] == [8 + 8, 3 + 8, 8, 6]
    for given, seen in steps:
        assert distance(seen, (given - given.mean()) / given.std(ddof=1)) < 1e-5


def every_algorithm(rank):
    for name, options in ALGORITHMS.items():
        options = {"steps": 300, "n_envs": 5, "eval_freq": 100, **options}
        options.update(normalize_obs=True, normalize_reward=True, normalize_advantage=True)
        whole = caffepg.train(name, RAGGED, out=name, **options)
        # One rank's callback stops both.
        caffepg.train(name, RAGGED, out=f"{name}2", callback=lambda _: rank == 0, **options)
        resumed = caffepg.resume(f"{name}2")
        assert same_weights(resumed.policy, whole.policy)
        assert untimed(resumed.metrics) == untimed(whole.metrics)
        np.savez(
            f"{name}-{rank}",
            *whole.policy.params().values(),
            *whole.policy._model.normalizer.affine["obs"],
        )


def test_ranks_with_unequal_episodes_stay_identical_and_resume_exactly(caplog):
    on_two_ranks(every_algorithm)
    for name in ALGORITHMS:
        first, second = np.load(f"{name}-0.npz"), np.load(f"{name}-1.npz")
        assert all(np.array_equal(first[key], second[key]) for key in first)
        assert np.array_equal(next(iter(caffepg.load(name).params().values())), first["arr_0"])
    alone = caffepg.resume("ppo", steps=400)
    assert [row["time/total_timesteps"] for row in alone.metrics] == list(range(50, 401, 50))
    assert "saved by 2 process" in caplog.text


@pytest.mark.parametrize(
    "how, cause", [("raise", "the toy broke"), ("obs", "slot 4, step 30"), ("kill", "")]
)
def test_a_rank_that_fails_ends_the_job_and_leaves_the_checkpoint(how, cause):
    command = "train a2c tests.toys:Failing-v0 --out run --checkpoint-freq 1 --env-kwargs rank=1"
    result = shell(*TWO, *CAFFEPG, *command.split(), f"how={how}", status=None)
    assert result.returncode != 0 and cause in result.stderr
    # Step 30 is in the sixth update, and may come while rank 0 is still saving the fifth.
    assert int(checkpoints.latest(Path("run/checkpoints")).path.name) in (4 * 40, 5 * 40)


def test_a_signal_saves_on_all_ranks():
    with start(*TWO, *CAFFEPG, *f"train a2c {RAGGED} --steps 1e9 --out run".split()) as process:
        wait_until(lambda: rows_written("run") > 1)
        process.send_signal(signal.SIGTERM)
        assert process.communicate(timeout=60)[1].count("saved at step") == 1
    assert max(Path("run/checkpoints").iterdir()).name == f"{40 * rows_written('run'):012}"


def test_the_command_line_reports_once_and_c51_refuses():
    output = shell(*TWO, *CAFFEPG, "train", "ppo", "CartPole-v1", "--steps", 512).stdout
    assert output.count("run saved in") == 1 and rows_written(output.split()[-1]) == 2
    assert "under MPI" in shell(*TWO, *CAFFEPG, "train", "c51", RAGGED, status=None).stderr
