"""Tests that `caffepg gradcheck` and `check` pass sound nets, and name what is wrong in others."""

import importlib.util
import math
import re

import numpy as np
import pytest

import caffepg
from caffepg import cli
from caffepg.backend.params import to_caffemodel
from caffepg.backend.prototxt import spec
from caffepg.distributions.gaussian import Gaussian
from caffepg.interop.gradcheck import losses as loss_table
from caffepg.interop.gradcheck.references import FiniteDifferences
from tests.helpers import (
    INPUT,
    ROOT,
    dense,
    layer,
    needs_pycaffe,
    net_text,
    recurrent_text,
    written,
)

REFERENCES = ["torch"] * bool(importlib.util.find_spec("torch")) + ["differences"]
JAX = pytest.param("jax", marks=pytest.mark.extended)
SQUARE = """
import caffe

class Square(caffe.Layer):
    def setup(self, bottom, top): pass
    def reshape(self, bottom, top): top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top): top[0].data[...] = bottom[0].data ** 2
    def backward(self, top, down, bottom): bottom[0].diff[...] = %s * bottom[0].data * top[0].diff
"""


@pytest.fixture
def gradcheck(capsys):
    """Return a function that runs the command and returns its status and the layers that differ."""

    def run(net, env="tests.toys:Sign-v0", *flags):
        status = cli.main(["gradcheck", str(net), "--env", env, *flags])
        run.out, run.err = capsys.readouterr()
        return status, [line.split()[0] for line in run.out.splitlines() if "DIFFERS" in line]

    return run


@pytest.mark.parametrize(
    "net, env, flags, losses",
    [
        ("shared", "tests.toys:Masked-v0", "", "kl, entropy, value, q, dqn"),
        ("c51", "CartPole-v1", "", "c51"),
        (
            "policy",
            "Pendulum-v1",
            "--distribution sde --critic-net action_value",
            "entropy, q, sac.",
        ),
        (
            ROOT / "examples" / "sphere.prototxt",
            "examples.sphere:Sphere-v0",
            "--blobs aim=angles stop=stop_chance --distribution von_mises",
            "kl, entropy.",
        ),
        (None, "tests.toys:Ragged-v0", "", "value"),
    ],
    ids=["shared", "c51", "sde", "sphere", "recurrent"],
)
@pytest.mark.parametrize("references", [" ".join(REFERENCES), JAX])
def test_a_sound_net_agrees_with_every_reference(gradcheck, net, env, flags, losses, references):
    net = net or written(recurrent_text())
    assert gradcheck(net, env, *flags.split(), "--with", *references.split()) == (0, [])
    assert losses in gradcheck.out
    assert all(f"{name}, tuned  {name}, stock" in gradcheck.out for name in references.split())


@pytest.mark.parametrize("reference", [*REFERENCES, JAX])
def test_a_stock_layer_with_a_wrong_backward_pass_fails(gradcheck, reference):
    """Caffe's MVN leaves its eps out of the backward pass."""
    mvn = layer("mvn", "MVN", "fc", more="mvn_param { across_channels: true eps: 1 }")
    net = written(net_text(mvn, "mvn"))
    assert gradcheck(net, "CartPole-v1", "--with", reference) == (1, ["fc"])


@pytest.fixture
def one_attempt(monkeypatch):
    """Save the time of the further attempts, which a planted fault would spoil too."""
    monkeypatch.setattr("caffepg.interop.gradcheck._ATTEMPTS", 1)


def wrong_after(bottom):
    return layer("mvn", "MVN", bottom, more="mvn_param { across_channels: true eps: 1 }")


def critic_text(middle="", action="action", hidden=""):
    text = INPUT + INPUT.replace("obs", "action") + middle
    text += layer("both", "Concat", "obs", more=f'bottom: "{action}"') + dense("fc", "both")
    return text + hidden + dense("q", "mvn" if hidden else "fc")


@pytest.mark.parametrize(
    "net, env, losses",
    [
        ("sac", "Pendulum-v1", "entropy, td3, q, sac."),
        ("dqn", "tests.toys:Masked-v0", "losses dqn."),
    ],
    ids=["sac", "dqn"],
)
def test_a_shipped_net_of_an_algorithm_with_replay_agrees(gradcheck, net, env, losses):
    assert gradcheck(net, env, "--net-arch", "6", "--with", REFERENCES[0]) == (0, [])
    assert losses in gradcheck.out and ("input/action" in gradcheck.out) == (net == "sac")


def test_a_fault_in_the_net_of_dqn_is_found(gradcheck, one_attempt):
    net = written(INPUT + dense("fc", "obs") + wrong_after("fc") + dense("q", "mvn"))
    assert gradcheck(net, "CartPole-v1", "--with", REFERENCES[0]) == (1, ["fc"])
    assert "DIFFERS in dqn" in gradcheck.out


def test_a_fault_in_a_critic_shows_in_its_own_loss_and_in_each_actors(gradcheck, one_attempt):
    """The two files have a layer of the same name, which a separate critic allows."""
    actor = written(INPUT + dense("fc", "obs") + dense("mean", "fc") + dense("log_std", "fc"))
    critic = written(critic_text(hidden=wrong_after("fc")), "critic.prototxt")
    flags = ["--critic-net", str(critic), "--with", REFERENCES[0]]
    status, layers = gradcheck(actor, "Pendulum-v1", *flags)
    assert status == 1 and layers == ["fc", "mean", "log_std", "input/action", "q0/fc", "q1/fc"]
    assert all(f"DIFFERS in {loss}" in gradcheck.out for loss in ("td3", "sac", "q"))


def test_a_fault_that_only_the_actions_gradient_has_is_found(gradcheck, one_attempt):
    """The file is a critic alone, and none of its parameters is in front of the fault."""
    middle = layer("pair", "Concat", "action", more='bottom: "obs"') + wrong_after("pair")
    net = written(critic_text(middle + layer("flat", "Flatten", "mvn"), "flat"))
    status, layers = gradcheck(net, "tests.toys:Aim-v0", "--net-arch", "4", "--with", "differences")
    assert status == 1 and layers[-1] == "input/action" and "mean" in layers
    assert "backward pass of 'input/action'" in gradcheck.out


def test_a_wrong_head_fails(gradcheck, monkeypatch):
    inputs = Gaussian.head_inputs
    monkeypatch.setattr(
        Gaussian, "head_inputs", lambda self, a, action_mask: inputs(self, -a, action_mask)
    )
    status, layers = gradcheck("separate", "Pendulum-v1", "--with", REFERENCES[0])
    assert status == 1 and "mean" in layers and "value" not in layers


@pytest.mark.parametrize("loss", ["reinforce", "kl", "entropy"])
def test_a_nan_in_any_one_loss_is_reported(gradcheck, monkeypatch, loss):
    def differences(self, checked, gradients):
        yield "tuned", "logits", math.nan if checked is loss_table.POLICY_LOSSES[loss] else 0.0

    monkeypatch.setattr(FiniteDifferences, "differences", differences)
    assert gradcheck("separate", "CartPole-v1", "--with", "differences") == (1, ["logits"])
    assert f"DIFFERS in {loss}" in gradcheck.out


@pytest.mark.parametrize("results", [[math.nan, 0, 0], [1, math.nan, 0]], ids=str)
def test_a_nan_from_any_attempt_is_reported(gradcheck, monkeypatch, results):
    remaining = iter(results)

    def differences(self, checked, gradients):
        yield "tuned", "q", next(remaining)

    monkeypatch.setattr(FiniteDifferences, "differences", differences)
    assert gradcheck("dqn", "CartPole-v1", "--with", "differences") == (1, ["q"])


FAULTS = {
    "half zeros": lambda gradient: gradient[::2].fill(0),
    "one unit of 64 negated": lambda gradient: gradient[abs(gradient).sum(1).argmax()].__imul__(-1),
    "a tenth too large": lambda gradient: gradient.__imul__(1.1),
    "one NaN": lambda gradient: gradient[0, :1].fill(math.nan),
    "one infinity": lambda gradient: gradient[0, :1].fill(math.inf),
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("references", [" ".join(REFERENCES), JAX])
def test_every_reference_finds_a_fault_in_a_wide_layer(
    gradcheck, one_attempt, monkeypatch, fault, references
):
    sound = caffepg.Agent.gradients

    def faulty(agent):
        gradients = sound(agent)
        fault(gradients["wide.0"])
        return gradients

    monkeypatch.setattr(caffepg.Agent, "gradients", faulty)
    text = INPUT + dense("fc", "obs", 64) + layer("tanh", "TanH", "fc") + dense("wide", "tanh", 64)
    net = written(text + dense("q", "wide"))
    assert gradcheck(net, "CartPole-v1", "--with", *references.split()) == (1, ["wide"])
    (row,) = [line.split() for line in gradcheck.out.splitlines() if line.startswith("wide")]
    assert not any(float(number) < 0.03 for number in row[1 : 1 + 2 * len(references.split())])


def test_finite_differences_do_not_pass_a_net_of_which_they_check_nothing(gradcheck):
    text = (
        INPUT + dense("fc", "obs", 2) + layer("logits", "TanH", "fc", more="propagate_down: false")
    )
    assert gradcheck(written(text), "CartPole-v1", "--with", "differences") == (2, [])
    assert "nothing was checked" in gradcheck.err


def test_a_deploy_net_passes_once_it_follows_the_errors_advice(gradcheck, capsys):
    text = net_text(layer("norm", "BatchNorm", "fc") + layer("drop", "Dropout", "norm"), "drop")
    assert cli.main(["check", str(written(text)), "--env", "CartPole-v1"]) == 2
    advice = re.findall("layer '(norm|drop)'.*`(state .*?)`", capsys.readouterr().err)
    assert [name for name, _ in advice] == ["norm", "drop"]
    net = written(advice[0][1] + text)
    statistics = {"norm.0": np.ones(4), "norm.1": np.full(4, 3), "norm.2": np.ones(1)}
    weights = written(to_caffemodel(spec.read_net(net), statistics), "net.caffemodel")
    flags = ["--weights", str(weights)]
    assert cli.main(["check", str(net), "--env", "CartPole-v1", *flags]) == 0
    assert gradcheck(net, "CartPole-v1", *flags, "--with", "differences") == (0, [])


@needs_pycaffe
@pytest.mark.parametrize("slope, result", [(2, (0, [])), (1, (1, ["fc"]))])
def test_finite_differences_check_a_python_layer(gradcheck, slope, result):
    written(SQUARE % slope, "square.py")
    square = layer(
        "square", "Python", "fc", more='python_param { module: "square" layer: "Square" }'
    )
    assert gradcheck(written(net_text(square, "square"))) == result


@pytest.mark.skipif("torch" not in REFERENCES, reason="this Python has no PyTorch")
def test_a_layer_that_pytorch_lacks_is_named(gradcheck):
    middle = layer("step", "Threshold", "obs")
    middle += layer("both", "Concat", "fc", more='bottom: "step"')
    net = written(net_text(middle, "both"))
    assert gradcheck(net, "CartPole-v1", "--with", "torch") == (2, [])
    assert "layer 'step': a Threshold layer has no counterpart" in gradcheck.err
    assert gradcheck(net, "CartPole-v1") == (0, []) and "finite differences" in gradcheck.err


@pytest.mark.parametrize(
    "net, env, shown",
    [
        ("sac", "Pendulum-v1", "outputs: mean, log_std, q"),
        ("td3", "Pendulum-v1", "outputs: mean, q"),
        ("dqn", "CartPole-v1", "outputs: q"),
        ("dqn", "Pendulum-v1", "dqn needs Discrete actions"),
        (critic_text(), "Pendulum-v1", "outputs: mean, log_std, q"),
        (
            re.sub("logits|mean", r"\g<0>_", recurrent_text()).replace("value", "q"),
            None,
            "cannot be",
        ),
    ],
    ids=["sac", "td3", "dqn", "dqn in a Box", "critic", "recurrent q"],
)
def test_check_knows_actors_and_critics(capsys, net, env, shown):
    net = written(net) if "\n" in net else net
    status = cli.main(["check", str(net), *(["--env", env] if env else [])])
    assert shown in "".join(capsys.readouterr()) and status == (0 if "outputs" in shown else 2)
