"""Network against closed forms, and each misuse of it. test_against_torch.py has random nets."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

import caffepg
from tests.helpers import (
    INPUT,
    UNSCALED,
    dense,
    flat,
    layer,
    needs_pycaffe,
    randomize,
    recurrent_text,
    refused,
    same_weights,
    shell,
    written,
)

pytestmark = pytest.mark.binding
BOTH_PATHS = pytest.mark.parametrize("fast", [True, False])
RNG = np.random.default_rng(0)
X, G = RNG.normal(size=(45, 3)), RNG.normal(size=(45, 4))
BATCH_NORM = layer("n", "BatchNorm", "h", more="batch_norm_param { moving_average_fraction: 0.5 }")


def network(text=None, **options):
    net = caffepg.Network(
        written(text or INPUT + dense("y", "obs")), **{"shapes": {"obs": (3,)}, **options}
    )
    randomize_learnable(net)
    return net


def randomize_learnable(net):
    statistics = {name: array for name, array in net.params().items() if name.startswith("n.")}
    randomize(net)
    net.set_params(statistics)


def around(middle, top):
    return INPUT + dense("h", "obs") + middle + dense("y", top)


def learn(net, steps, rows=20):
    for _ in range(steps):
        net.backward({"y": net.forward({"obs": X[:rows]})["y"] - G[:rows]})
        net.step()


@BOTH_PATHS
@pytest.mark.parametrize("rows", [0, 1, 4, 19, 20, 45])
def test_a_linear_layer_on_any_number_of_rows(rows, fast):
    net = network(fast=fast, solver="sgd", learning_rate=0.1)
    (w, b), x, g = net.params().values(), X[:rows], G[:rows]
    assert_allclose(net.forward({"obs": x})["y"], x @ w.T + b, atol=1e-6)
    assert_allclose(net.backward({"y": g}, ["obs"], params=False)["obs"], g @ w, atol=1e-6)
    assert not flat(net.gradients()).any()
    assert net.backward({"y": g}) == {}
    assert_allclose(net.backward({"y": g}, inputs="obs")["obs"], g @ w, atol=1e-6)
    assert_allclose(net.gradients()["y.0"], 2 * g.T @ x, atol=1e-5)
    net.step()
    assert_allclose(net.params()["y.1"], b - 0.2 * g.sum(0), atol=1e-5)
    assert not flat(net.gradients()).any()


def test_a_critic_learns_and_its_slope_is_that_of_the_action():
    critic = caffepg.Network(
        "action_value", shapes={"obs": (3,), "action": (1,)}, batch_size=45, learning_rate=3e-3
    )
    inputs, targets = {"obs": X, "action": G[:, :1]}, 0.5 * G[:, :1]
    for _ in range(400):
        q = critic.forward(inputs)["q"]
        critic.backward({"q": 2 * (q - targets) / len(q)})
        critic.step()
    assert_allclose(critic.forward(inputs)["q"], targets, atol=0.05)
    slopes = critic.backward({"q": np.ones_like(q)}, inputs=["action"], params=False)["action"]
    assert np.median(slopes) == pytest.approx(0.5, abs=0.05)


def test_arrays_belong_to_the_caller():
    net, x = network(), X.astype(np.float32)
    first = net.forward({"obs": x})["y"]
    kept = first.copy()
    x[...] = 0
    net.backward({"y": G})
    assert_allclose(net.gradients()["y.0"], G.T @ X, atol=1e-5)
    net.forward({"obs": x})
    assert_array_equal(first, kept)


def test_outputs_and_shapes():
    text = around(layer("t", "TanH", "h", "h"), "h") + dense("z", "h") + dense("v", "z")
    assert list(network(text).forward({"obs": X})) == ["y", "v"]
    net = network(text, outputs=["h", "z"], shapes={"obs": 3, "z": (7,)})
    assert [x.shape for x in net.forward({"obs": X}).values()] == [(45, 4), (45, 7)]
    assert list(net.params()) == ["h.0", "h.1", "z.0", "z.1"]


def test_an_old_loss_is_left_out_with_its_label():
    text = 'layer { type: "Input" top: "label" input_param { shape { dim: 20 dim: 4 } } }\n'
    text += INPUT + dense("y", "obs") + layer("loss", "EuclideanLoss", "y", more='bottom: "label"')
    with refused("layer 'loss'", r"outputs=\['y'\]"):
        network(text)
    net = network(text, outputs=["y"])
    net.forward({"obs": X, "label": G})
    net.backward({"y": 0 * G})
    assert not flat(net.gradients()).any()


def test_the_gradient_is_clipped_only_on_request():
    for limit in (None, 0.5):
        net = network(solver="sgd", learning_rate=1, max_grad_norm=limit)
        before = flat(net.params())
        net.forward({"obs": X}), net.backward({"y": G})
        norm = np.linalg.norm(flat(net.gradients()))
        net.step()
        assert np.linalg.norm(flat(net.params()) - before) == pytest.approx(limit or norm, 1e-5)


def test_copy_and_polyak_update_with_a_shared_parameter():
    text = INPUT + dense("h", "obs") + dense("a", "h", more='param { name: "w" }')
    net = network(text + dense("y", "a", more='param { name: "w" }'))
    target, before = net.copy(), flat(net.params())
    learn(net, 3)
    assert_array_equal(flat(target.params()), before)
    target.polyak_update(net, tau=0.25)
    assert_allclose(flat(target.params()), 0.75 * before + 0.25 * flat(net.params()), atol=1e-7)
    target.polyak_update(net.params(), 1)
    assert same_weights(target, net)
    assert_array_equal(target.forward({"obs": X})["y"], net.forward({"obs": X})["y"])


def test_the_seed_decides_the_fillers():
    first, again, other = (caffepg.Network("value", seed=seed) for seed in (1, 1, 2))
    assert same_weights(first, again) and not same_weights(first, other)


@pytest.mark.parametrize(
    "options", [{}, {"fast": False}, {"solver": "rmsprop"}, {"solver": "sgd"}], ids=str
)
def test_a_pickle_goes_on_exactly_with_its_history_its_gradients_and_its_dropout(options):
    net = network(around(BATCH_NORM + layer("d", "Dropout", "n"), "d"), **options)
    learn(net, 3)
    net.forward({"obs": X[:20]}), net.backward({"y": G[:20]})
    other = pickle.loads(pickle.dumps(net))
    learn(net, 3), learn(other, 3)
    assert same_weights(net, other)


@BOTH_PATHS
def test_batch_statistics_need_a_full_batch_and_count_each_pass_once(fast):
    net = network(around(BATCH_NORM, "n"), outputs=["h", "n", "y"], fast=fast)
    for rows in (19, 40):
        with refused("layer 'n'", "padding would change"):
            net.forward({"obs": X[:rows]})
    assert not net.params()["n.2"].any()
    h, n, _ = net.forward({"obs": X[:20]}).values()
    assert_allclose(n, (h - h.mean(0)) / np.sqrt(h.var(0) + 1e-5), atol=1e-5)
    for _ in range(2):
        net.backward({"y": G[:20]}, ["obs"])
    net.step()
    assert net.params()["n.2"] == 1
    assert_allclose(net.params()["n.0"], h.mean(0), atol=1e-6)


def test_the_test_phase_runs_a_deploy_net():
    text = around(BATCH_NORM + layer("d", "Dropout", "n", "n"), "n") + layer("a", "ArgMax", "y")
    with refused("layer 'a'", "backward pass"):
        network(text)
    net = network(text, phase="test", outputs=["h", "n", "y", "a"])
    net.set_params({"n.0": [2, 2, 2, 2], "n.1": [8, 8, 8, 8], "n.2": [2]})
    h, n, y, best = net.forward({"obs": X}).values()
    assert_allclose(n, (h - 1) / 2, atol=1e-5)
    assert_array_equal(best.ravel(), y.argmax(1))
    with refused("layer 'a'", "backward pass"):
        net.backward({"y": G})


def test_each_backward_pass_sees_the_dropout_of_its_forward_pass():
    net = network(INPUT + layer("y", "Dropout", "obs"))
    first, y = (net.forward({"obs": X})["y"] for _ in range(2))
    assert 0.3 < (y == 0).mean() < 0.7 and not np.array_equal(first, y)
    assert_array_equal(net.backward({"y": np.ones_like(y)}, ["obs"])["obs"], 2 * (y != 0))


def test_a_caffemodel_is_loaded_and_a_layer_without_weights_is_named(train, caplog):
    run = train(**UNSCALED)
    options = {"outputs": ["value"], "weights": run.path / "model.caffemodel", "phase": "test"}
    values = caffepg.Network(run.path / "net.prototxt", **options).forward({"obs": X[:, :1]})
    assert_allclose(values["value"][:, 0], run.policy.value(X[:, :1]), atol=1e-6)
    assert not caplog.text
    text = around("", "h").replace('weight_filler { type: "xavier" }', "")
    caffepg.Network(written(text)).forward({"obs": X[:, :1]})
    assert "layer 'h': its weights are all zero" in caplog.text


def test_indices_are_checked_before_they_reach_an_embed_layer():
    text = INPUT + layer("s", "Slice", "obs", "id", 'top: "rest" slice_param { slice_point: 1 }')
    net = network(
        text + layer("y", "Embed", "id", more="embed_param { input_dim: 5 num_output: 2 }")
    )
    table, bias = net.params().values()
    assert_allclose(net.forward({"obs": [[4, -1, 9.5]]})["y"][0, 0], table[4] + bias)
    with refused("holds indices"):
        net.backward({"y": np.ones((1, 1, 2))}, ["obs"])
    for index in (5, -1, 0.5):
        with refused("layer 'y'", "from 0 to 4"):
            net.forward({"obs": [[index, 0, 0]]})


@BOTH_PATHS
@pytest.mark.parametrize("kind", ["LSTM", "RNN"])
def test_a_recurrent_net_backpropagates_through_time(kind, fast):
    net = caffepg.Network(written(recurrent_text(kind)), outputs=["value"], fast=fast)
    randomize(net)
    x, g, start = X[:15, 0].reshape(5, 3, 1), G[:15, 0].reshape(5, 3, 1), net.params()

    def loss(x):
        return (g * net.forward({"data": x, "clip": np.ones((5, 3))})["value"]).sum()

    assert loss(x) == loss(x)  # No state is left from the pass before.
    at_input = net.backward({"value": g}, ["data"])["data"]
    at_weights, step = net.gradients()["memory.2"], np.zeros_like(x)
    with refused("no gradient at 'clip'"):
        net.backward({"value": g}, ["clip"])
    step[0] = 0.01
    assert at_input[0].sum() == pytest.approx((loss(x + step) - loss(x - step)) / 0.02, abs=1e-3)
    sides = []
    for shift in (0.003, -0.003):
        net.set_params({"memory.2": start["memory.2"] + shift})
        sides.append(loss(x))
    assert at_weights.sum() == pytest.approx((sides[0] - sides[1]) / 0.006, rel=0.01, abs=1e-3)
    with refused("steps and streams"):
        net.forward({"data": x[:4], "clip": np.ones((4, 3))})


DOUBLING = """
import caffe

class Doubling(caffe.Layer):
    def setup(self, bottom, top): pass
    def reshape(self, bottom, top): top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top): top[0].data[...] = 2 * bottom[0].data
    def backward(self, top, down, bottom): bottom[0].diff[...] = 2 * top[0].diff
"""


@needs_pycaffe
def test_a_python_layer_beside_the_file_survives_a_pickle():
    written(DOUBLING, "doubling.py")
    own = layer("y", "Python", "obs", more='python_param { module: "doubling" layer: "Doubling" }')
    written(pickle.dumps(network(INPUT + own)), "elsewhere/net.pickle")
    code = "import pickle; net = pickle.load(open('net.pickle', 'rb'));"
    code += "print(net.forward({'obs': [[1, 2, 3]]})['y'], net.backward({'y': [[1] * 3]}, 'obs'))"
    output = shell(sys.executable, "-c", code, cwd="elsewhere").stdout
    assert "[[2. 4. 6.]]" in output and "[[2., 2., 2.]]" in output


def test_threads_each_go_back_through_their_own_forward_pass():
    net, before = network(around(layer("t", "TanH", "h"), "t")), sys.getswitchinterval()

    def work(first):
        found = []
        for row in range(first, first + 25):
            found.append(net.forward({"obs": X[row : row + 9]})["y"])
            found.append(net.backward({"y": G[:9]}, ["obs"], params=False)["obs"])
        return np.hstack(found)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert_array_equal(list(pool.map(work, range(4))), list(map(work, range(4))))
    finally:
        sys.setswitchinterval(before)


def test_the_first_networks_of_a_process_can_come_from_two_threads():
    code = "import caffepg, concurrent.futures as f; make = caffepg.Network;"
    code += "print(len(list(f.ThreadPoolExecutor(2).map(make, ['value', 'policy']))))"
    assert shell(sys.executable, "-c", code).stdout == "2\n"


def test_the_blas_has_its_threads_for_as_long_as_it_exists():
    def most():
        return max(each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas")

    network()
    before, net = most(), network(threads=5)
    assert most() == 5
    del net
    assert most() == before


NAN = np.where(np.eye(45, 4), np.nan, G)


@pytest.mark.parametrize(
    "misuse, cause",
    [
        (lambda n: n.forward(X), "takes a dict"),
        (lambda n: n.forward({}), "'obs' is missing"),
        (lambda n: n.forward({"obs": X, "ob": X}), "unknown input 'ob'"),
        (lambda n: n.forward({"obs": G}), r"shape \(45, 4\), not \(45, 3\)"),
        (lambda n: n.forward({"obs": X[0]}), r"shape \(3,\)"),
        (lambda n: n.forward({"obs": 1.0}), "has shape"),
        (lambda n: n.forward({"obs": [["a"] * 3]}), "array of numbers"),
        (lambda n: n.forward({"obs": NAN[:, :3]}), "'obs' holds NaN"),
        (lambda n: n.forward({"obs": 1e4 * X}), "output 'y' holds NaN or infinity"),
        (lambda n: n.backward(G), "must be a dict"),
        (lambda n: n.backward({}), "must be a dict"),
        (lambda n: n.backward({"y": G, "h": G}), "unknown output 'h'"),
        (lambda n: n.backward({"y": G[:20]}), r"shape \(20, 4\), not \(45, 4\)"),
        (lambda n: n.backward({"y": G[:, :1]}), "has shape"),
        (lambda n: n.backward({"y": NAN}), "holds NaN"),
        (lambda n: n.backward({"y": G}, inputs=["y"]), "unknown input 'y'"),
        (lambda n: n.step(), "no gradient"),
        (lambda n: n.set_params({"h.1": G[0], "y.1": X[0]}), "has shape"),
        (lambda n: n.polyak_update(n, 1.5), "tau must be between"),
        (lambda n: n.polyak_update({"h.1": G[0]}, 0.5), "lack"),
        (lambda n: n.polyak_update(caffepg.Network("value"), 0.5), "unknown param"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_misuse_is_refused_and_changes_nothing(misuse, cause):
    net, clean = (network(around(layer("e", "Exp", "h"), "e")) for _ in range(2))
    net.forward({"obs": X}), clean.forward({"obs": X})
    with refused(cause):
        misuse(net)
    net.backward({"y": G}), clean.backward({"y": G})
    assert same_weights(net, clean)
    assert_array_equal(flat(net.gradients()), flat(clean.gradients()))


def test_backward_needs_a_forward_pass_with_the_current_weights():
    net = network()
    with refused("call forward first"):
        net.backward({"y": G})
    for change in (net.step, lambda: net.set_params({}), lambda: net.polyak_update(net, 0.5)):
        net.forward({"obs": X}), net.backward({"y": G})
        change()
        with refused("weights have changed"):
            net.backward({"y": G})


IN_PLACE = layer("t", "TanH", "h", "h") + layer("p", "Power", "h", "h", "power_param { shift: 1 }")


@pytest.mark.parametrize(
    "text, options, cause",
    [
        (None, {"outputs": ["z"]}, "unknown output 'z'"),
        (None, {"outputs": []}, "at least one output"),
        (None, {"outputs": ["obs"]}, "comes from a data layer"),
        (None, {"shapes": {"ob": (3,)}}, "unknown blob 'ob'"),
        (None, {"shapes": {"obs": (0,)}}, "at least 1"),
        (None, {"shapes": {"obs": (2**20, 2**20)}}, "limit"),
        (None, {"shapes": {"y": (2, 2)}}, r"cannot be made \(2, 2\)"),
        (None, {"shapes": (3,)}, "must be a dict"),
        (None, {"batch_size": 0}, "batch_size must be at least 1"),
        (None, {"batch_size": 10**9}, "limit"),
        (None, {"solver": "adamm"}, "did you mean 'adam'"),
        (None, {"learning_rate": "lin_0.1"}, "needs agent.network"),
        (None, {"max_grad_norm": 0}, "above 0"),
        (None, {"phase": "deploy"}, "unknown phase"),
        ('layer { type: "HDF5Data" top: "x" }' + dense("y", "x"), {"shapes": {}}, "no shape"),
        (around(IN_PLACE, "h"), {}, "layer '[tp]'.*in place"),
        (around(layer("c", "Eltwise", "h", more='bottom: "obs"'), "c"), {}, "layer 'c'.*refuses"),
    ],
    ids=lambda value: "" if not isinstance(value, str) or "{" in value else value,
)
def test_bad_arguments_and_files(text, options, cause):
    with refused(cause):
        network(text, **options)
