"""The tuned layers and solvers against numpy and the stock ones."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from caffepg.backend import heads, native, spec
from caffepg.backend.net import Net
from tests.helpers import CAFFEPG, ENVIRON, INPUT, dense, distance, layer, shell


def test_it_compiles_here_and_replaces_the_layers():
    assert native.available()
    graph = spec.read_net(spec.shipped("nets")["policy"])
    heads.categorical(graph, "logits", [2])
    types = {layer.type for layer in native.tuned(graph).layers}
    assert {"TunedTanH", "TunedInnerProduct", "TunedLogSoftmax"} <= types
    assert not {"TanH", "InnerProduct", "Pooling"} & types


def test_tanh_is_accurate_to_1e_6():
    x = np.concatenate([np.linspace(-12, 12, 200_001), [1e-30, 1e38, -np.inf, np.nan]])
    graph = spec.parse_net(INPUT + layer("y", "TanH", "obs"), "test").bind(len(x))
    net = Net.load(graph, fast=True)
    net.inputs["obs"][:, 0] = x
    net.forward()
    assert_allclose(net.view("y")[:, 0], np.tanh(net.inputs["obs"][:, 0].astype(float)), atol=1e-6)


@pytest.mark.parametrize("top", ["h", "y"])
def test_relu_in_place_and_not(top):
    relu = layer("relu", "ReLU", "h", top, "relu_param { negative_slope: 0.25 }")
    text = INPUT + dense("h", "obs", 37) + relu + dense("out", top, 1, "loss_weight: 1")
    tuned, stock = (Net.load(spec.parse_net(text, "test"), fast) for fast in (True, False))
    for net in (tuned, stock):
        net.inputs["obs"][:, 0] = np.linspace(-1, 2, 20)
        net.forward()
        net.backward()
    assert_allclose(tuned.view(top), stock.view(top))
    assert_allclose(tuned.blobs["h.0"].diff, stock.blobs["h.0"].diff, rtol=1e-6)


SIZES = st.sampled_from([1, 2, 3, 5, 8, 13, 16, 24, 64, 72, 136])


@settings(max_examples=60)
@given(SIZES, SIZES, SIZES, SIZES)
def test_inner_products_of_any_shape(rows, inputs, hidden, outputs):
    text = INPUT + dense("h", "obs", hidden) + dense("y", "h", outputs, "loss_weight: 1")
    net = Net.load(spec.parse_net(text, "test").bind(rows, {"obs": (inputs,)}), fast=True)
    rng = np.random.default_rng(0)
    x, dy = net.inputs["obs"], net.handle.blobs["y"].diff
    for array in (x, dy, *net.params.values()):
        array[...] = rng.normal(size=array.shape)
    for _ in range(2):  # gradients must add up
        net.forward()
        net.backward()
    w1, b1, w2, b2 = (array.astype(float) for array in net.params.values())
    h, dh = x @ w1.T + b1, dy @ w2
    assert distance(net.view("y"), h @ w2.T + b2) < 1e-5
    for blob, expected in zip(net.blobs.values(), [dh.T @ x, dh.sum(0), dy.T @ h, dy.sum(0)]):
        assert distance(blob.diff, 2 * expected) < 1e-5


@pytest.mark.parametrize("solver", ["adam", "rmsprop", "sgd"])
def test_a_scheduled_run_ends_where_the_stock_one_does(train, solver):
    options = {"solver": solver, "learning_rate": "lin_1e-3", "steps": 256}
    tuned, stock = (train(fast=fast, **options).policy.params() for fast in (True, False))
    for name in stock:
        assert_allclose(tuned[name], stock[name], atol=2e-6)


def test_saved_files_hold_stock_layers_only(train):
    files = [path for path in train().path.rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"Tuned" in path.read_bytes()]


def test_without_a_compiler_it_trains_on_stock_layers_and_says_so():
    script = (
        "import sys, shutil; from caffepg.backend import native; from caffepg.cli import main;"
        "native._FLAGS.append('-DNOT_CACHED'); shutil.which = lambda name: None;"
        "sys.exit(main('train a2c tests.toys:Sign-v0 --steps 40'.split()))"
    )
    assert "using stock layers" in shell(CAFFEPG[0], "-c", script, env=ENVIRON).stderr
