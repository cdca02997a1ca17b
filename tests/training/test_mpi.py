"""Tests training on two ranks, with the real mpiexec.

A program here takes its rank, or None when one process does the work of both ranks.
"""

import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import caffepg
from caffepg import migrate
from caffepg.runs import checkpoints
from tests import toys
from tests.agent.test_scaling import InUnits
from tests.helpers import (
    CAFFEPG,
    ENVIRON,
    UNSCALED,
    dense,
    distance,
    flat,
    gradient,
    net_text,
    randomize,
    rows_written,
    same_weights,
    shell,
    start,
    untimed,
    wait_until,
    written,
)

TWO = [Path(sys.executable).with_name("mpiexec"), "-n", 2]
RAGGED = "tests.toys:Ragged-v0"
AIM = "tests.toys:Aim-v0"
ALGORITHMS = {
    "trpo": {"n_steps": 10, "batch_size": 16, "cg_max_steps": 3, "n_critic_updates": 2},
    "reinforce": {"update": "sequential", "batch_size": 8},
    "qac": {},
    "caffepg.algorithms.ppo:PPO": {"net": "lstm", "n_steps": 9, "batch_size": 8, "n_epochs": 2},
    "tests.training.test_own_algorithm:Forgetful": {"n_steps": 10, "batch_size": 16},
    "examples.rnd_ppo:RNDPPO": {"n_steps": 10, "batch_size": 16, "n_epochs": 1},
    "a2c": {"advantage": "monte_carlo", "batch_size": 6},
    "ppo": {"n_steps": 10, "batch_size": 16, "target_kl": 1e-4, "normalize_value_loss": True},
    "rloo": {"group_size": 2, "n_envs": 6},
    "grpo": {"group_size": 2, "n_envs": 6, "batch_size": 8, "target_kl": 1e-4},
}


def on_two_ranks(function, **options):
    """Call a function of this module with its rank, in each of two MPI processes."""
    call = "import os; from tests.training import test_mpi;"
    call += f"test_mpi.{function.__name__}(int(os.environ['PMI_RANK']))"
    return shell(*TWO, sys.executable, "-c", call, **options)


def succeeding_programs(rank):
    """Run each of several programs in a folder of its own, because a launch takes seconds."""
    home = Path.cwd()
    for program in (
        gradient_and_step,
        network_gradient,
        extra_output_gradient,
        advantages_of_each_step,
        gradient_through_time,
        metrics_from_info,
    ):
        (home / program.__name__).mkdir(exist_ok=True)
        os.chdir(home / program.__name__)
        program(rank)


@pytest.fixture(scope="module")
def launch_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    on_two_ranks(succeeding_programs, cwd=folder)
    return folder


@pytest.fixture
def open_results(launch_folder, monkeypatch):
    """Return a function that changes to the folder in which two ranks have run a program."""
    return lambda program: monkeypatch.chdir(launch_folder / program.__name__)


def gradient_and_step(rank=None):
    """Save the gradient and the step of the built-in losses, of 37 rows or a rank's part."""
    with caffepg.Agent(toys.Sign, batch_size=16, solver="sgd", max_grad_norm=0.1) as agent:
        randomize(agent.policy)
        before = flat(agent.policy.params())
        rows = {None: slice(37), 0: slice(5), 1: slice(5, 37)}[rank]
        obs, advantages, targets = np.random.default_rng(0).normal(size=(3, 37))[:, rows]
        samples = agent.samples(obs[:, None], obs > 0.5)
        added_up = gradient(agent, samples, agent.standardized(advantages), targets, ent_coef=0.1)
        agent.step()
        np.save(f"found{rank}", [added_up, flat(agent.policy.params()) - before])
        agent.save(f"saved{rank is None}")
        assert same_weights(caffepg.load(f"saved{rank is None}"), agent.policy)


def network_gradient(rank=None):
    """Save the gradient and the step of a mean squared error, of 36 rows or a rank's half."""
    with caffepg.Agent(toys.Sign) as agent:
        network = agent.network("value", batch_size=16, solver="sgd", learning_rate=0.1)
        before = flat(network.params())
        rows = {None: slice(36), 0: slice(18), 1: slice(18, 36)}[rank]
        obs, targets = np.random.default_rng(0).normal(size=(2, 36, 1))[:, rows]
        values = network.forward({"obs": obs})["value"]
        network.backward({"value": 2 * (values - targets) / len(values)})
        averaged = flat(network.gradients())
        network.step()
        np.save(f"found{rank}", [averaged, flat(network.params()) - before])


def extra_output_gradient(rank=None):
    """Save the gradient and the step of a loss on an extra output, of 37 rows or a rank's part."""
    net = written(net_text() + dense("aux", "fc", 3), f"net{rank}.prototxt")
    options = {"outputs": ("policy", "aux"), "net": net, "batch_size": 16, "solver": "sgd"}
    with caffepg.Agent(toys.Sign, learning_rate=0.1, **options) as agent:
        randomize(agent.policy)
        before = flat(agent.policy.params())
        rows = {None: slice(37), 0: slice(5), 1: slice(5, 37)}[rank]
        obs, targets = np.hsplit(np.random.default_rng(0).normal(size=(37, 4))[rows], [1])
        samples = agent.samples(obs, obs[:, 0] > 0.5)
        for batch in agent.batches(samples):
            errors = batch.outputs["aux"] - targets[batch.rows]
            batch.backward(grads={"aux": 2 * errors}, divisor=len(samples))
        added_up = flat(agent.gradients())
        agent.step()
        np.save(f"found{rank}", [added_up, flat(agent.policy.params()) - before])


@pytest.mark.parametrize("program", [gradient_and_step, network_gradient, extra_output_gradient])
def test_two_ranks_give_the_gradient_and_the_step_of_one_on_the_joined_batch(open_results, program):
    open_results(program)
    program()
    assert np.array_equal(np.load("found0.npy"), np.load("found1.npy"))
    (two, step_of_two), (one, step_of_one) = np.load("found0.npy"), np.load("foundNone.npy")
    assert distance(two, one) < 1e-5 and distance(step_of_two, step_of_one) < 1e-3


def advantages_of_each_step(rank):
    with caffepg.Agent(toys.Sign, batch_size=16) as agent:
        given = np.random.default_rng(rank).normal(3 * rank, size=(11, 30)[rank])
        steps = []
        for batch in agent.batches(agent.samples(np.zeros((len(given), 1)), 0 * given)):
            batch.backward(np.ones(len(batch)))
            own = given[batch.rows]
            steps.append([own, agent.standardized(own), batch.mask.sum(1)[: len(own)]])
    np.savez(f"steps{rank}", *steps)


def test_each_batch_is_standardised_and_divided_over_both_ranks(open_results):
    open_results(advantages_of_each_step)
    first, second = np.load("steps0.npz"), np.load("steps1.npz")
    steps = [np.hstack([first[key], second[key]]) for key in second]
    assert [step.shape[1] for step in steps] == [8 + 8, 3 + 8, 8, 6]
    for given, seen, weights in steps:
        assert distance(seen, (given - given.mean()) / given.std(ddof=1)) < 1e-5
        assert np.allclose(weights, 1 / len(given))


def skipping_batches(rank):
    with caffepg.Agent(toys.Sign, batch_size=16) as agent:
        for batch in agent.batches(agent.collect(8)):
            if rank == 1:
                break
            batch.backward(np.ones(len(batch)))
            agent.step()
        agent.collect(8)


def leaving_early(rank):
    with caffepg.Agent(toys.Sign) as agent:
        for _ in range(1 + rank):
            agent.collect(8)


def raising_without_a_with(rank):
    agent = caffepg.Agent(toys.Sign)
    agent.collect(1 // rank)


@pytest.mark.parametrize("program", [skipping_batches, leaving_early, raising_without_a_with])
def test_ranks_that_make_different_calls_get_an_error_and_do_not_hang(program):
    result = on_two_ranks(program, status=None)
    assert result.returncode and "agent.mean" in result.stderr


def gradient_through_time(rank=None):
    """Save the gradient of five episodes. One rank has more episodes, and so more batches."""
    with caffepg.Agent(
        RAGGED, net="lstm", n_envs=5, batch_size=24, sequence_length=12, **UNSCALED
    ) as agent:
        randomize(agent.policy)
        rollout = agent.collect()
        rollout.raw_actions[:] = 0  # The ranks have sampled different actions.
        times = np.arange(len(rollout)) - np.repeat(rollout.starts, rollout.lengths)
        weights = agent.standardized(rollout.obs[:, 0], within=times)
        np.save(f"found{rank}", gradient(agent, rollout, weights, rollout.obs[:, 0]))


def test_two_ranks_give_a_recurrent_net_the_gradient_of_one(open_results):
    open_results(gradient_through_time)
    gradient_through_time()
    assert distance(np.load("found0.npy"), np.load("foundNone.npy")) < 1e-5


def metrics_from_info(rank=None):
    run = caffepg.train("reinforce", toys.Reporting, 60, n_envs=5, info_keys=["odd", "fuel"])
    np.save(f"found{rank}", [run.metrics[-1][f"rollout/{key}"] for key in ("odd", "fuel")])


def test_metrics_from_info_are_over_all_ranks(open_results):
    open_results(metrics_from_info)
    metrics_from_info()
    assert np.load("found0.npy") == pytest.approx(np.load("foundNone.npy"))


def with_replay(rank):
    sizes = {"steps": 240, "n_envs": 3, "batch_size": 16, "learning_starts": 30, "buffer_size": 100}
    for name, env, own in [("sac", AIM, {"n_steps": 2}), ("td3", AIM, {}), ("c51", RAGGED, {})]:
        options = {**sizes, **own, "net_arch": [8], "normalize_obs": True, "normalize_reward": True}
        whole = caffepg.train(name, env, **options)
        caffepg.train(name, env, out=name, callback=lambda _: rank == 0, **options)
        if rank == 0:
            shutil.copytree(name, f"{name}-stopped")
        assert same_weights(caffepg.resume(name).policy, whole.policy)
        np.save(f"{name}{rank}", flat(whole.policy.params()))
    with caffepg.Agent(toys.Sign, n_envs=2) as agent:
        replay = agent.replay_buffer(20)
        replay.add(agent.collect(30))
        assert (len(replay), len(replay.sample(8).samples)) == (10, 4)


@pytest.mark.extended
def test_each_rank_has_its_own_replay_buffer_and_the_ranks_stay_identical():
    on_two_ranks(with_replay)
    for name in ("sac", "td3", "c51"):
        assert np.array_equal(np.load(f"{name}0.npy"), np.load(f"{name}1.npy"))
        assert caffepg.resume(f"{name}-stopped").metrics[-1]["time/total_timesteps"] == 240


def every_algorithm(rank):
    for name, options in ALGORITHMS.items():
        options = {"steps": 300, "n_envs": 5, "eval_freq": 100, **options}
        options.update(normalize_obs=True, normalize_reward=True)
        if "rnd_ppo" not in name:  # That example always standardises, and has no such option.
            options["normalize_advantage"] = True
        whole = caffepg.train(name, RAGGED, out=name, **options)
        # One rank's callback stops both.
        caffepg.train(name, RAGGED, out=f"{name}2", callback=lambda _: rank == 0, **options)
        resumed = caffepg.resume(f"{name}2")
        assert same_weights(resumed.policy, whole.policy)
        assert untimed(resumed.metrics) == untimed(whole.metrics)
        np.savez(
            f"{name}-{rank}",
            *whole.policy.params().values(),
            *whole.policy.model.normalizer.affine["obs"],
        )


@pytest.mark.extended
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


def test_the_command_line_reports_once():
    output = shell(*TWO, *CAFFEPG, "train", "ppo", "CartPole-v1", "--steps", 512).stdout
    assert output.count("run saved in") == 1 and rows_written(output.split()[-1]) == 2


def test_a_launcher_that_does_not_tell_the_size_is_joined():
    code = "from caffepg import comm; assert comm.world().size == 2"
    shell(TWO[0], "-pmi-port", *TWO[1:], sys.executable, "-c", code)


def test_another_mpis_launcher_is_refused():
    environ = {**ENVIRON, "OMPI_COMM_WORLD_SIZE": "2"}
    errors = shell(*CAFFEPG, "train", "a2c", RAGGED, env=environ, status=2).stderr
    assert "started 2 ranks" in errors and not Path("runs").exists()


def resume_in_extreme_units(rank):
    """Train whole and in two parts, and then let rank 0 fail while rank 1 wants to go on."""

    def make():
        return InUnits(1e-4, 1e8)

    options = {"steps": 160, "n_envs": 2, "net_arch": [4], "learning_starts": 20, "log_freq": 50}
    whole = caffepg.train("td3", make, out="whole", batch_size=8, **options)
    caffepg.train("td3", make, out="part", batch_size=8, callback=lambda _: False, **options)
    assert same_weights(caffepg.resume("part", env=make).policy, whole.policy)
    assert rank, "rank 0 fails between two calls"
    caffepg.resume("part", steps=200, env=make)


@pytest.mark.extended
def test_scaling_resumes_exactly_a_failed_rank_ends_the_job_and_one_rank_keeps_all_transitions():
    ended = on_two_ranks(resume_in_extreme_units, status=None)
    assert ended.returncode and "rank 0 fails between" in ended.stderr
    run = caffepg.resume("part", steps=162, env=lambda: InUnits(1e-4, 1e8))
    state = checkpoints.unpack(checkpoints.latest(run.path / "checkpoints").files)
    assert migrate.tagged(state, "$replay")[0]["added"] == 162
