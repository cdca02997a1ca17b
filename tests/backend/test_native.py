"""The tuned layers and solvers against numpy and the stock ones."""

import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special
from threadpoolctl import threadpool_limits

from caffepg.backend.net import Net
from caffepg.backend.prototxt import heads, spec
from caffepg.backend.tuned import native, rewriting
from tests.helpers import (
    CAFFEPG,
    ENVIRON,
    INPUT,
    ROOT,
    dense,
    distance,
    examples,
    flat,
    layer,
    shell,
    written,
)


def both_passes(net):
    """Run both passes on the values that the inputs hold, with all losses of the graph."""
    last = len(net.handle.layer_names) - 1
    net.handle.forward(0, last)
    net.handle.backward(last, 0)


@pytest.mark.binding
def test_it_compiles_here_and_replaces_the_layers():
    assert native.available()
    graph = spec.read_net(spec.shipped("nets")["policy"])
    heads.categorical(graph, "logits", [2])
    types = {layer.type for layer in rewriting.tuned(graph).layers}
    assert {"TunedInnerProductTanH", "TunedInnerProduct", "TunedLogSoftmax"} <= types
    assert not {"TanH", "InnerProduct", "Pooling"} & types


def test_tanh_is_accurate_to_1e_6():
    x = np.concatenate([np.linspace(-12, 12, 200_001), [1e-30, 1e38, -np.inf, np.nan]])
    graph = spec.parse_net(INPUT + layer("y", "TanH", "obs"), "test").bind(len(x))
    net = Net.load(graph, fast=True)
    net.inputs["obs"][:, 0] = x
    net.forward(net.inputs)
    assert_allclose(net.view("y")[:, 0], np.tanh(net.inputs["obs"][:, 0].astype(float)), atol=1e-6)


@pytest.mark.parametrize("top", ["h", "y"])
def test_relu_in_place_and_not(top):
    relu = layer("relu", "ReLU", "h", top, "relu_param { negative_slope: 0.25 }")
    text = INPUT + dense("h", "obs", 37) + relu + dense("out", top, 1, "loss_weight: 1")
    tuned, stock = (Net.load(spec.parse_net(text, "test"), fast) for fast in (True, False))
    for net in (tuned, stock):
        net.inputs["obs"][:, 0] = np.linspace(-1, 2, 20)
        both_passes(net)
    assert_allclose(tuned.view(top), stock.view(top))
    assert distance(tuned.blobs["h.0"].diff, stock.blobs["h.0"].diff) < 1e-6


SIZES = st.sampled_from([1, 2, 3, 5, 8, 13, 16, 24, 64, 72, 136])


@settings(max_examples=examples(20))
@given(SIZES, SIZES, SIZES, SIZES)
def test_inner_products_of_any_shape(rows, inputs, hidden, outputs):
    text = INPUT + dense("h", "obs", hidden) + dense("y", "h", outputs, "loss_weight: 1")
    net = Net.load(spec.parse_net(text, "test").bind(rows, {"obs": (inputs,)}), fast=True)
    rng = np.random.default_rng(0)
    x, dy = net.inputs["obs"], net.handle.blob("y").diff
    for array in (x, dy, *net.params.values()):
        array[...] = rng.normal(size=array.shape)
    for _ in range(2):  # gradients must add up
        both_passes(net)
    w1, b1, w2, b2 = (array.astype(float) for array in net.params.values())
    h, dh = x @ w1.T + b1, dy @ w2
    assert distance(net.view("y"), h @ w2.T + b2) < 1e-5
    ones = np.ones(rows)
    for blob, (left, right) in zip(
        net.blobs.values(), [(dh.T, x), (dh.T, ones), (dy.T, h), (dy.T, ones)]
    ):
        expected = 2 * left @ right
        # Where a sum nearly cancels, float32 leaves the rounding of its terms.
        rounding = np.finfo(np.float32).eps * np.linalg.norm(2 * np.abs(left) @ np.abs(right))
        assert np.linalg.norm(blob.diff - expected) < 1e-5 * np.linalg.norm(expected) + rounding


@settings(max_examples=examples(13))
@given(SIZES, SIZES, SIZES, st.sampled_from(["TanH", "ReLU"]), st.sampled_from([0, 0.25]))
@example(7, 300, 20, "TanH", 0)  # The product goes through several panels before its activation.
def test_a_product_with_its_activation_for_any_shape(rows, inputs, hidden, kind, slope):
    activation = layer("f", kind, "h", "h", f"relu_param {{ negative_slope: {slope} }}")
    text = INPUT + layer("x", "Bias", "obs") + dense("h", "x", hidden) + activation
    graph = spec.parse_net(text + dense("y", "h", 3, "loss_weight: 1"), "test")
    assert f"TunedInnerProduct{kind}" in {x.type for x in rewriting.tuned(graph).layers}
    check_against_stock(graph.bind(rows, {"obs": (inputs,)}), ["h"], scale=inputs**-0.25)


@pytest.mark.parametrize(
    "product, activation",
    [
        ("", layer("f", "TanH", "h", "h", "propagate_down: false")),
        ("", layer("f", "TanH", "h", "g") + layer("sum", "Eltwise", "g", "y", 'bottom: "h"')),
        ("transpose: true", layer("f", "TanH", "h", "h")),
    ],
)
def test_an_activation_stays_apart_where_fusing_it_would_change_the_result(product, activation):
    first = dense("h", "obs").replace("num_output", f"{product} num_output")
    last = dense("out", "y" if "sum" in activation else "h", 1, "loss_weight: 1")
    graph = spec.parse_net(INPUT + first + activation + last, "test")
    assert "TunedTanH" in {x.type for x in rewriting.tuned(graph).layers}
    check_against_stock(graph, ["h"])


CONVOLUTIONS = st.fixed_dictionaries(
    {
        "num_output": st.sampled_from([8, 8, 16, 24, 72, 6]),
        "group": st.sampled_from([1, 1, 1, 2]),
        "bias_term": st.sampled_from(["true", "false"]),
        "dilation": st.integers(1, 2),
        **{f"kernel_{axis}": st.integers(1, 4) for axis in "hw"},
        **{f"stride_{axis}": st.integers(1, 3) for axis in "hw"},
        **{f"pad_{axis}": st.integers(0, 2) for axis in "hw"},
    }
)


def convolution_passes(fields, rows, image, fast, frozen=""):
    """Return the output, and the gradients of the image and the parameters after two passes."""
    param = " ".join(f"{key}: {value}" for key, value in fields.items())
    text = INPUT + layer("x", "Bias", "obs", "x", "bias_param { num_axes: 0 }")
    text += layer("y", "Convolution", "x", "y", f"{frozen} convolution_param {{ {param} }}")
    text += dense("out", "y", 1, "loss_weight: 1")
    net = Net.load(spec.parse_net(text, "test").bind(rows, {"obs": image}), fast)
    rng = np.random.default_rng(0)
    for array in (net.inputs["obs"], net.handle.blob("out").diff, *net.params.values()):
        array[...] = rng.normal(size=array.shape)
    for _ in range(2):
        both_passes(net)
    gradients = [blob.diff for name, blob in net.blobs.items() if name.startswith("y.")]
    return [array.copy() for array in (net.view("y"), net.handle.blob("x").diff, *gradients)]


@settings(max_examples=examples(20))
@given(
    CONVOLUTIONS,
    st.sampled_from([1, 3, 11]),
    st.tuples(st.sampled_from([8, 8, 24, 4]), st.integers(7, 13), st.integers(7, 13)),
    st.sampled_from(["", "", "param { lr_mult: 0 }"]),
)
@example({"num_output": 8, "kernel_size": 4, "stride": 3}, 2, (8, 3, 3), "")  # it overhangs
@example({"num_output": 8, "kernel_size": 3, "pad": 2}, 2, (8, 1, 1), "")
def test_convolutions_of_any_shape(fields, rows, image, frozen):
    both = (convolution_passes(fields, rows, image, fast, frozen) for fast in (True, False))
    for tuned, stock in zip(*both):
        assert_allclose(tuned, stock, rtol=0, atol=1e-5 * np.abs(stock).max())


def test_an_inner_product_rounds_alike_on_any_number_of_threads():
    text = INPUT + dense("h", "obs", 301) + dense("y", "h", 299, "loss_weight: 1")
    results = []
    for threads in (1, 3):
        net = Net.load(spec.parse_net(text, "test").bind(307, {"obs": (5,)}), fast=True)
        net.inputs["obs"][...] = np.random.default_rng(0).normal(size=(307, 5))
        with threadpool_limits(threads, "blas"):
            both_passes(net)
        results.append([net.view("y"), *(blob.diff for blob in net.blobs.values())])
    assert all(map(np.array_equal, *results))


@pytest.mark.parametrize("top", ["h", "y"])
@pytest.mark.parametrize("axes", ["", "num_axes: 2", "axis: -1", "num_axes: 0"])
def test_a_bias_on_any_axes(axes, top):
    text = (
        INPUT + layer("h", "Scale", "obs") + layer("b", "Bias", "h", top, f"bias_param {{{axes}}}")
    )
    graph = spec.parse_net(text + dense("out", top, 1, "loss_weight: 1"), "test")
    check_against_stock(graph.bind(7, {"obs": (3, 5)}), [top])


def check_against_stock(graph, blobs, scale=1.0):
    """Compare these blobs and all gradients, from random inputs and parameters."""
    results = []
    for fast in (True, False):
        net, rng = Net.load(graph, fast), np.random.default_rng(0)
        for array in (*net.inputs.values(), *net.loss_inputs.values(), *net.params.values()):
            array[...] = scale * rng.normal(size=array.shape)
        for _ in range(2):
            both_passes(net)
        results.append([*map(net.view, blobs), flat({n: b.diff for n, b in net.blobs.items()})])
    for tuned, stock in zip(*results):
        assert np.linalg.norm(tuned - stock) <= 1e-5 * np.linalg.norm(stock)


@settings(max_examples=examples(7))
@given(SIZES, st.lists(SIZES, min_size=1, max_size=3), st.integers(0, 2), st.booleans())
def test_concat_for_any_shape_and_axis(rows, widths, axis, joins_the_input):
    text, names = INPUT, [f"part{i}" for i in range(len(widths))]
    for name, width in zip(names, widths):
        dims = [-1, 2, 3]
        dims[axis or 1] = width if axis else 2
        shape = " ".join(f"dim: {dim}" for dim in dims)
        text += dense(f"{name}_flat", "obs", dims[1] * dims[2])
        text += layer(
            name, "Reshape", f"{name}_flat", more=f"reshape_param {{ shape {{ {shape} }} }}"
        )
    if joins_the_input:  # The input takes no gradient.
        text += layer(
            "rows", "Reshape", "obs", more="reshape_param { shape { dim: 0 dim: 2 dim: 3 } }"
        )
        names.insert(0, "rows")
    more = "".join(f'bottom: "{name}" ' for name in names[1:]) + f"concat_param {{ axis: {axis} }}"
    text += layer("joined", "Concat", names[0], more=more) + layer("bent", "TanH", "joined")
    graph = spec.parse_net(text + dense("y", "bent", 2, "loss_weight: 1"), "test")
    assert ("TunedConcat" in {x.type for x in rewriting.tuned(graph).layers}) == (len(names) > 1)
    check_against_stock(graph.bind(rows, {"obs": (6,)}), ["joined"], scale=0.5)


@settings(max_examples=examples(10))
@given(SIZES, st.lists(SIZES.filter(lambda size: size > 1), min_size=1, max_size=3), st.booleans())
def test_the_heads_for_any_shape(rows, sizes, is_gaussian):
    width = sum(sizes) - is_gaussian
    text = INPUT + "".join(dense(name, "obs", width) for name in ("a", "b", "q"))
    graph = spec.parse_net(text, "test").bind(rows, {"obs": (3,)})
    if is_gaussian:
        heads.density(graph, "gaussian", width, "", mean="a", log_std="b")
    else:
        heads.categorical(graph, "a", sizes)
    heads.mask_loss(graph, heads.LOG_PROBS, (rows, 1 if is_gaussian else width))
    heads.mask_loss(graph, "q", (rows, width))
    heads.mask_loss(graph, heads.ENTROPY, (rows,))
    assert not {"Eltwise", "Reduction"} & {x.type for x in rewriting.tuned(graph).layers}
    check_against_stock(graph, [heads.LOG_PROBS, heads.ENTROPY], scale=0.5)


def test_the_log_softmax_is_accurate_at_any_gap_and_keeps_nan():
    logits = np.random.default_rng(0).normal(size=(400, 5)) * np.geomspace(1e-3, 1e4, 400)[:, None]
    graph = spec.parse_net(INPUT, "test").bind(len(logits), {"obs": (5,)})
    heads.categorical(graph, "obs", [5])
    net = Net.load(graph, fast=True)
    net.inputs["obs"][...] = logits
    expected = special.log_softmax(net.inputs["obs"].astype(float), axis=1)
    net.inputs["obs"][0, 1] = expected[0] = np.nan
    net.forward(net.inputs)
    assert_allclose(net.view(heads.LOG_PROBS), expected, rtol=3e-7, atol=3e-7)


def test_a_convolution_rounds_alike_on_any_number_of_threads():
    results, fields = [], {"num_output": 32, "kernel_size": 3, "pad": 1}
    for threads in (1, 3):
        with threadpool_limits(threads, "blas"):
            results.append(convolution_passes(fields, 37, (16, 20, 20), True))
    stock = convolution_passes(fields, 37, (16, 20, 20), False)
    assert all(map(np.array_equal, *results))
    assert all(distance(ours, theirs) < 1e-5 for ours, theirs in zip(results[0], stock))
    assert not np.array_equal(results[0][2], stock[2])  # so the tuned layer did run


DECAYING = 'type: "Adam" base_lr: 1e-3 momentum: 0.9 lr_policy: "fixed" weight_decay: 0.1'


@pytest.mark.binding
@pytest.mark.parametrize("solver", ["adam", "rmsprop", "sgd", DECAYING + " clip_gradients: 0.1"])
def test_a_scheduled_run_ends_where_the_stock_one_does(train, solver):
    solver = written(solver, "solver.prototxt") if ":" in solver else solver
    options = {"solver": solver, "learning_rate": "lin_1e-3", "steps": 256}
    tuned, stock = (train(fast=fast, **options).policy.params() for fast in (True, False))
    for name in stock:
        assert_allclose(tuned[name], stock[name], atol=2e-6)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["AVX2", "SSE2"])
def test_each_narrower_instruction_set_passes_too(name):
    if name not in native.instruction_sets()[1:]:
        pytest.skip(f"the other tests use {name}, or this CPU lacks it")
    script = (
        "import sys, pytest; from caffepg.backend.tuned import native;"
        f"native.instruction_sets = lambda: [{name!r}]; sys.exit(pytest.main(sys.argv[1:]))"
    )
    lstm = ROOT / "tests" / "agent" / "test_recurrent.py"
    chosen = "test_padding_and_the_batch_size or (test_native and not narrower and not compiler)"
    shell(sys.executable, "-c", script, __file__, lstm, "-k", chosen, "-pno:cacheprovider")


def test_saved_files_hold_stock_layers_only(train):
    files = [path for path in train().path.rglob("*") if path.is_file()]
    assert files and not [path for path in files if b"Tuned" in path.read_bytes()]


@pytest.mark.binding
def test_without_a_compiler_it_trains_on_stock_layers_and_says_so():
    script = (
        "import sys, shutil; from caffepg.backend import runtime; runtime.caffe();"
        "from caffepg.backend.install import compiler; from caffepg.cli import main;"
        "compiler._FLAGS.append('-DNOT_CACHED'); shutil.which = lambda name: None;"
        "sys.exit(main('train a2c tests.toys:Sign-v0 --steps 40'.split()))"
    )
    assert "using stock layers" in shell(CAFFEPG[0], "-c", script, env=ENVIRON).stderr
