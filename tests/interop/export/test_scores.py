"""Tests that a net has the same scores in every runtime, or that the export names the layer."""

import os
import re
import signal
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import caffepg
from caffepg.interop.export import export, runtimes
from caffepg.interop.portable import layers, operators
from tests import toys
from tests.helpers import UNSCALED, randomize, refused, written
from tests.interop.export import readers
from tests.interop.export.nets import FILL, SHAPE, around, random_net, wired

OUT = Path("out")
OBS = np.random.default_rng(1).normal(size=(5, *SHAPE)).astype(np.float32)
TANH = wired("h", "TanH", "c")
UNKNOWN = wired("g", "Threshold", "obs") + wired("h", "Eltwise", "c g")  # OpenCV and ONNX lack it.


def policy_of(text, scale=0.3):
    """Return a policy whose action space is so wide that `act` does not clip the net's outputs."""
    sizes = {
        "observation_space": spaces.Box(-3, 3, SHAPE),
        "action_space": spaces.Box(-1e9, 1e9, (3,)),
    }
    net = written(text + wired("log_std", "Power", "mean"))
    policy = caffepg.Agent(
        lambda: toys.Random(**sizes), net=net, outputs=("policy",), **UNSCALED
    ).policy
    randomize(policy, scale)
    return policy


def assert_same_scores(policy, runs):
    expected = policy.act(OBS)
    for run in runs:
        for rows in (1, len(OBS)):
            found = run(OUT, {"obs": OBS[:rows]})
            assert_allclose(found, expected[:rows], rtol=0, atol=1e-4 * np.abs(expected).max())


def one(kind, settings):
    return wired("h", kind, "c", settings)


def conv(kind, settings):
    return one(kind, f"convolution_param {{ num_output: 4 {settings} {FILL} }}")


REWRITTEN = {
    "LRN with k": one("LRN", "lrn_param { k: 2 alpha: 0.5 }"),
    "LRN within": one("LRN", "lrn_param { alpha: 0.005 norm_region: WITHIN_CHANNEL }"),
    "transpose": one(
        "InnerProduct", f"inner_product_param {{ num_output: 5 transpose: true {FILL} }}"
    ),
    "Log with shift": one("Log", "log_param { shift: 30 scale: 2 base: 10 }"),
    "old axes": wired("s", "Slice", "c", "slice_param { slice_dim: 2 }", "a b")
    + wired("h", "Concat", "b a", "concat_param { concat_dim: 3 }"),
    "Bias in place": wired("b", "Bias", "c", tops="c") + TANH,
    "Scale over all axes": one("Scale", "scale_param { num_axes: -1 }"),
    "pad_h alone": conv("Convolution", "kernel_size: 3 pad_h: 1"),
    "kernel past the input": conv("Convolution", "kernel_size: 8 stride: 3"),
    "dilated Deconvolution": conv("Deconvolution", "kernel_size: 3 dilation: 2"),
    "padded 1 × 1 Deconvolution": conv("Deconvolution", "kernel_size: 1 pad: 1"),
    "Scale after Deconvolution": wired(
        "d", "Deconvolution", "c", f"convolution_param {{ num_output: 2 kernel_size: 2 {FILL} }}"
    )
    + wired("h", "Scale", "d"),
    "overhanging mean": one(
        "Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"
    ),
    "window past the input": one("Pooling", "pooling_param { kernel_size: 8 stride: 3 }"),
    "maximum with coefficients": wired("t", "TanH", "c")
    + wired("h", "Eltwise", "c t", "eltwise_param { operation: MAX coeff: [2, -3] }"),
    "global pooling of no kind": one("Pooling", "pooling_param { global_pooling: true }"),
    "MVN": one("MVN", ""),
    "MVN on two axes": wired("f", "Flatten", "c")
    + wired("m", "MVN", "f", "mvn_param { across_channels: true }")
    + wired("h", "Bias", "m", "bias_param { axis: 3 }"),
}


@pytest.mark.parametrize("middle", REWRITTEN.values(), ids=REWRITTEN)
def test_a_form_that_a_runtime_would_misread_is_rewritten(middle, caplog):
    policy = policy_of(around(middle))
    export(policy, OUT, onnx=True)
    assert not caplog.messages
    assert_same_scores(policy, readers.READERS)


@pytest.mark.extended
def test_a_random_net_has_the_same_scores_everywhere_or_its_layer_is_named(caplog):
    agreed = 0
    for seed in range(16):
        caplog.clear()
        try:
            policy = policy_of(random_net(seed))
        except caffepg.CaffePGError:  # The net cannot be trained.
            continue
        try:
            export(policy, OUT, onnx=True)
        except caffepg.CaffePGError as error:
            assert re.search(r"layer '\w+'", str(error)), seed
            continue
        warned = re.search(r"layer '\w+': OpenCV", caplog.text)
        assert_same_scores(policy, set(readers.READERS) - {warned and readers.in_opencv})
        agreed += not warned
    assert agreed >= 8


@pytest.mark.binding  # Only pycaffe can run these files.
def test_a_layer_that_only_caffe_has_is_named_and_caffe_gets_its_files(caplog):
    policy = policy_of(around(UNKNOWN))
    with refused("line 3, layer 'g'", "Threshold", "ONNX"):
        export(policy, OUT, onnx=True)
    assert not OUT.exists()
    assert all(path.exists() for path in export(policy, OUT))
    assert "line 3, layer 'g': OpenCV cannot run it" in caplog.text
    assert_same_scores(policy, readers.READERS[:-2])


def test_the_first_layer_that_opencv_misreads_is_named(monkeypatch, caplog):
    monkeypatch.delattr(layers._Rewriter, "_lrn")
    export(policy_of(around(REWRITTEN["LRN with k"] + wired("t", "TanH", "h"), "t")), OUT)
    assert "layer 'h': OpenCV gives" in caplog.text


def test_an_error_of_a_thousandth_in_scores_of_a_hundredth_is_caught(monkeypatch):
    def tanh(self, x):
        return self.op("Mul", self.op("Tanh", x), 1.001)

    policy = policy_of(around(TANH))
    policy.set_params({"mean.0": policy.params()["mean.0"] / 1000, "mean.1": np.zeros(3)})
    assert np.abs(policy.act(OBS)).max() < 0.01
    monkeypatch.setattr(operators._Converter, "_tanh", tanh, raising=False)
    with refused("layer 'h': onnxruntime gives"):
        export(policy, OUT, onnx=True)
    assert not OUT.exists()


def test_rounding_in_scores_that_nearly_cancel_is_no_error(train, caplog):
    export(train("c51", steps=1, v_min=-1000, v_max=1000).policy, OUT, onnx=True)
    assert "OpenCV" not in caplog.text


def test_an_exception_of_onnxruntime_becomes_an_error_with_the_layer(monkeypatch):
    monkeypatch.setitem(operators._PLAIN, "TanH", "NoSuchOperator")
    with refused("layer 'h': onnxruntime cannot run it", "NoSuchOperator"):
        export(policy_of(around(TANH)), OUT, onnx=True)


def test_a_crash_of_opencv_becomes_a_warning_with_the_layer(monkeypatch, caplog):
    load = runtimes.OpenCV.load

    def crashing(self, net, *more):
        if "TanH" in net.graph.text():
            os.kill(os.getpid(), signal.SIGSEGV)
        return load(self, net, *more)

    monkeypatch.setattr(runtimes.OpenCV, "load", crashing)
    export(policy_of(around(TANH)), OUT)
    assert "layer 'h': OpenCV crashes" in caplog.text


@pytest.mark.parametrize(
    "module, stand_in, notice",
    [
        ("cv2", None, "not checked in OpenCV: cannot import cv2"),
        ("cv2", types.SimpleNamespace(__version__="5.0.0"), "not checked in OpenCV: OpenCV 5.0.0"),
        ("onnxruntime", None, "not checked in onnxruntime"),
    ],
)
def test_a_runtime_that_is_missing_is_said_to_be_unchecked(
    module, stand_in, notice, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, module, stand_in)
    assert len(export(policy_of(around(TANH)), OUT, onnx=True)) == 4
    assert len(caplog.messages) == 1 and notice in caplog.text
