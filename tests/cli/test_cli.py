"""Tests the commands, their flags and their output."""

import json
import os
import pty
import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from matplotlib.image import imread
from PIL import Image

import caffepg
from caffepg import algorithms
from caffepg.cli import main
from caffepg.config import config_file, options
from caffepg.report import plots
from tests import toys
from tests.helpers import (
    CAFFEPG,
    ENVIRON,
    INPUT,
    ROOT,
    Lazy,
    dense,
    layer,
    net_text,
    same_weights,
    shell,
    written,
)

TOY = "tests.toys:Sign-v0"


def cli(command, *more):
    return main([*command.split(), *map(str, more)])


def test_train_prints_plain_lines_a_score_and_the_path():
    result = shell(*CAFFEPG, "train", "ppo", "CartPole-v1", "--steps", "1_000")
    score, place = result.stdout.splitlines()
    assert score.startswith("mean return") and place == "run saved in runs/ppo-CartPole-v1-seed0"
    lines = [" ".join(line.split()) for line in result.stderr.splitlines()]
    assert lines[:2] == ["training ppo for 1,000 steps, seed 0", "env CartPole-v1, 8 slots"]
    assert lines[2].startswith("observes Box(") and lines[3] == "acts in Discrete(2)"
    assert lines[4] == "net separate, 9,155 weights, predicts logits, value"
    assert lines[5] == "settings the preset for CartPole-v1" and lines[7].endswith(" left")
    assert "may take 6,024" in lines[6]
    assert all(line.startswith("step ") for line in lines[7:])


def test_a_terminal_gets_a_progress_bar_and_caffes_log_can_be_asked_for():
    ours, theirs = pty.openpty()
    shell("stty", "cols", 100, "rows", 20, stdin=theirs)
    command = [*CAFFEPG, "train", "a2c", TOY, "--steps", "200"]
    subprocess.run(command, stderr=theirs, env=ENVIRON, check=True)
    assert b"100%|" in os.read(ours, 10_000)
    os.close(ours), os.close(theirs)
    assert "Creating layer" in shell(*command, "--caffe-log").stderr


@pytest.mark.extended
@pytest.mark.parametrize("algorithm", algorithms.NAMES)
def test_each_driver_trains_and_its_help_has_every_option(algorithm, capsys, monkeypatch):
    arguments = [toys.id_for(algorithm), "--steps", "50", "--out", "run"]
    monkeypatch.setattr(sys, "argv", ["driver", *arguments])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_path(str(ROOT / "scripts" / f"{algorithm}.py"), run_name="__main__")
    assert stopped.value.code == 0
    assert config_file.read("run").algorithm == algorithm
    with pytest.raises(SystemExit):
        cli(f"train {algorithm} --help")
    text = capsys.readouterr().out
    for name in options.declared(algorithms.find(algorithm).Settings):
        assert f"--{name.replace('_', '-')} " in text


def test_flags_of_every_kind_reach_the_settings():
    flags = "--n-envs 2 --steps 1e1 --v-min -1e1 --normalize-obs --no-fast --max-grad-norm none"
    more = ["--env-kwargs", '{"length": 2}', "centre=1e-1"]
    more += ["--wrappers", "{ClipReward: {max_reward: 1}}"]
    assert cli(f"train c51 {TOY} --out run {flags}", *more) == 0
    expected = {"n_envs": 2, "steps": 10, "v_min": -10, "normalize_obs": True, "fast": False}
    expected.update(max_grad_norm=None, env_kwargs={"length": 2, "centre": 0.1})
    expected.update(wrappers=[{"ClipReward": {"max_reward": 1}}])
    assert {key: config_file.read("run").options[key] for key in expected} == expected
    assert cli("train --config run/config.yaml --out again --seed 0") == 0
    assert config_file.read("again").options == config_file.read("run").options


def test_a_flags_value_is_never_taken_for_the_algorithm():
    assert cli(f"train --out ppo --n-eval-episodes 0 dqn {TOY} --buffer-size 10 --steps 4") == 0
    assert config_file.read("ppo").algorithm == "dqn"


@pytest.mark.parametrize(
    "command, cause",
    [
        ("", "COMMAND"),
        ("trian", "did you mean 'train'"),
        ("train", "ALGO and ENV"),
        ("train pp0 CartPole-v1 --n-steps 4", "did you mean 'ppo'"),
        ("train ppo CartPol-v1", "did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --n-epoch 3", "did you mean '--n-epochs'"),
        ("train ppo CartPole-v1 --n_envs 3", "did you mean '--n-envs'"),
        ("train ppo CartPole-v1 --gamma 2", "gamma must be"),
        ("train ppo CartPole-v1 --env-kwargs nonsense", "KEY=VALUE"),
        ("train ppo CartPole-v1 --seeds 1 1", "seeds that all differ"),
        ("train ppo CartPole-v1 --out /dev/null/run", "cannot write"),
        ("resume nowhere", "not a run"),
        ("eval nowhere", "not a run"),
        ("plot nowhere", "not a run"),
        ("export nowhere --out x", "not a run"),
        ("check nowhere.prototxt", "cannot read"),
    ],
)
def test_bad_input_gives_status_2_and_one_line(command, cause, capsys):
    assert cli(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.extended
def test_eval_as_json_and_as_a_video(train, capsys):
    run = train(env="CartPole-v1")
    assert cli("eval --json --episodes 3 --seed 7 --video a/b.mp4", run.path) == 0
    returns = caffepg.evaluate(run.policy, "CartPole-v1", 3, 7)
    expected = {"mean": returns.mean(), "std": returns.std(), "returns": returns.tolist()}
    assert json.loads(capsys.readouterr().out) == expected
    assert (
        pytest.importorskip("imageio_ffmpeg").count_frames_and_secs("a/b.mp4")[0] == returns[0] + 1
    )
    assert cli("eval --episodes 0", run.path) == cli("eval --video b.txt", run.path) == 2


@pytest.mark.extended
def test_a_gif_shows_what_the_env_rendered(train):
    assert cli("eval --episodes 1 --video a.gif", train(env="CartPole-v1").path) == 0
    env = gym.make("CartPole-v1", render_mode="rgb_array")
    env.reset(seed=0)
    first = np.asarray(Image.open("a.gif").convert("RGB"), float)
    assert np.abs(first - env.render()).mean() < 0.1


@pytest.mark.extended
def test_seeds_train_in_parallel_and_plot_as_one_band():
    shell(*CAFFEPG, *f"train a2c {TOY} --steps 400 --seeds 0 1 2 --out all".split())
    alone = caffepg.train("a2c", TOY, steps=400, seed=2, out="alone")
    assert same_weights(caffepg.load("all/seed2"), alone.policy)
    assert list(plots._groups([Path("all")])) == [f"a2c {TOY} (3 seeds)"]
    assert cli("plot all --out curves.png") == 0
    assert np.ptp(imread("curves.png")[..., :3], axis=2).max() > 0.3  # Some pixel is coloured.


def test_a_band_is_the_median_within_the_range():
    axes = plots.figure(1, 1).add_subplot()
    plots.band(axes, [(np.array([0, 1]), np.array([0, y])) for y in (1, 2, 9)], "", "C0")
    assert axes.lines[0].get_ydata().tolist() == [0, 2]
    assert {(1, 1), (1, 9)} <= set(map(tuple, axes.collections[0].get_paths()[0].vertices))


def test_tensorboard_events_hold_the_metrics(train):
    run = train(tensorboard=True)
    data, found = next((run.path / "tensorboard").iterdir()).read_bytes(), {}
    while data:  # A record is an 8-byte length, a 4-byte checksum, the event and a checksum.
        size = int.from_bytes(data[:8], "little")
        event, data = (
            Lazy("tensorboardX.proto.event_pb2").Event.FromString(data[12 : 12 + size]),
            data[16 + size :],
        )
        found.update({(event.step, value.tag): value.simple_value for value in event.summary.value})
    assert found[128, "train/approx_kl"] == pytest.approx(run.metrics[-1]["train/approx_kl"])


def test_check_shows_the_net_and_all_that_it_would_refuse(capsys):
    assert cli("check --env Acrobot-v1", written(net_text())) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["logits", "InnerProduct", "logits", "20", "x", "3", "15"] in rows
    assert ["48", "weights", "in", "all"] in rows

    both = layer("d", "Dropout", "fc", "fc") + layer("b", "BatchNorm", "fc", "fc")
    assert cli("check", written(net_text(both))) == 2
    shown = capsys.readouterr()
    assert "Dropout" in shown.out and "layer 'd'" in shown.err and "layer 'b'" in shown.err


def test_check_refuses_and_accepts_what_train_does(capsys):
    unfilled = net_text().replace('weight_filler { type: "xavier" }', "", 1)
    parts = (
        dense("a", "obs", 2)
        + dense("b", "obs", 1)
        + layer("logits", "Concat", "a", more='bottom: "b"')
    )
    for text, flags in [
        (unfilled, ""),
        (unfilled, "--ortho-init"),
        (INPUT + parts, ""),
        (net_text(), "--net-arch 8"),
        (net_text(), "--frame-stack 2 --normalize-obs"),
    ]:
        flags += " --steps 1 --n-eval-episodes 0"
        checked = cli(f"check --env CartPole-v1 {flags}", written(text)), capsys.readouterr().err
        algorithm = "ppo" if "value" in text else "reinforce"
        trained = cli(f"train {algorithm} CartPole-v1 {flags} --net", written(text))
        assert checked[0] == trained == (0 if "-init" in flags or "stack" in flags else 2)
        assert not trained or capsys.readouterr().err.split("error: ")[1] in checked[1]
    assert cli("check --env CartPole-v1 --algorithm sac", written(net_text())) == 2


@pytest.mark.parametrize("flags", ["", "--env CartPole-v1"])
def test_check_asks_for_an_outputs_name_and_blames_no_loss_that_training_drops(capsys, flags):
    label = INPUT.replace("obs", "label")
    text = (
        INPUT
        + label
        + dense("fc", "obs")
        + layer("loss", "SoftmaxWithLoss", "fc", more='bottom: "label"')
    )
    assert cli(f"check {flags}", written(text)) == 2
    error = capsys.readouterr().err
    assert "logits=" in error and "layer 'loss'" not in error
    assert cli(f"check {flags} --blobs logits=fc --", written(text)) == 0


LOUD = """
import os
import gymnasium as gym
from tests import toys

print("imported")
class Loud(toys.Sign):
    def reward(self, action):
        os.write(1, b"from native code")
        return 1.0
gym.register("Loud-v0", Loud)
"""


@pytest.mark.extended
def test_an_envs_prints_leave_the_json_alone_and_a_video_needs_its_mode(train):
    written(LOUD, "loud.py")
    command = [*CAFFEPG, "eval", train().path, "--env", "loud:Loud-v0"]
    assert json.loads(shell(*command, "--json").stdout)["mean"] == 4
    assert "needs the render mode rgb_array" in shell(*command, "--video", "a.gif", status=2).stderr
