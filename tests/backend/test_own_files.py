"""Tests users' own nets, solvers and caffemodels, in the many forms that such files have."""

import shutil

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import caffepg
from caffepg.backend.prototxt import solver_spec, spec
from caffepg.backend.runtime import caffe, proto
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import (
    CAFFEPG,
    INPUT,
    UNSCALED,
    dense,
    flat,
    layer,
    needs_pycaffe,
    net_text,
    refused,
    same_weights,
    shell,
    written,
)

V1 = """name: "old"
input: "data" input_dim: 32 input_dim: 1 input_dim: 1 input_dim: 1
layers { name: "fc" type: INNER_PRODUCT bottom: "data" top: "fc" blobs_lr: 1 blobs_lr: 1
  inner_product_param { num_output: 4 weight_filler { type: "xavier" } } }
layers { name: "t" type: TANH bottom: "fc" top: "fc" }
layers { name: "d" type: DROPOUT bottom: "fc" top: "fc" include { phase: TEST } }
layers { name: "logits" type: INNER_PRODUCT bottom: "fc" top: "scores"
  inner_product_param { num_output: 18 weight_filler { type: "xavier" } } }
layers { name: "value" type: INNER_PRODUCT bottom: "fc" top: "logits"
  inner_product_param { num_output: 1 weight_filler { type: "xavier" } } }
layers { name: "p" type: SOFTMAX bottom: "scores" top: "p" }
"""
MODERN = net_text(layer("t", "TanH", "fc", "fc"))


@pytest.mark.binding
def test_v1_syntax_with_other_blob_names_trains_as_the_modern_net_does(train):
    old = train(net=written(V1, "old.prototxt"), blobs={"logits": "scores", "value": "logits"})
    assert same_weights(old.policy, train(net=written(MODERN)).policy)


@pytest.mark.parametrize(
    "source",
    [
        'input: "obs" input_shape { dim: 5 dim: 7 }',
        'layer { type: "MemoryData" top: "obs" top: "label" memory_data_param { batch_size: 5 } }',
        'layer { type: "HDF5Data" top: "obs" hdf5_data_param { source: "gone.txt" } }',
        'layer { type: "DummyData" top: "obs" dummy_data_param { shape { dim: 5 dim: 1 } } }',
    ],
)
def test_other_ways_to_declare_the_input(train, source):
    run = train(net=written(MODERN.replace(INPUT, source), "other.prototxt"))
    assert same_weights(run.policy, train(net=written(MODERN)).policy)


SAVED_AS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: "# comment\r" + text.replace("\n", "\r"),
    "tabs": lambda text: text.replace(": ", ":\t"),
    "no-break spaces": lambda text: text.replace(" ", "\xa0"),
    "latin-1 comment": lambda text: ("# Gärtner\n" + text).encode("latin-1"),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS.keys())
def test_files_as_people_save_them(train, save):
    files = {
        "net": MODERN,
        "solver": 'type: "Adam"\nmomentum: 0.9\nbase_lr: 1e-3\nlr_policy: "fixed"\n',
        "config": "gamma: 9e-1\neval_freq: 100_000\nenv_kwargs:\n  length: 3\n",
    }
    clean = train(**{key: written(text, f"clean.{key}") for key, text in files.items()})
    odd = train(**{key: written(save(text), f"odd.{key}") for key, text in files.items()})
    assert same_weights(clean.policy, odd.policy)


@pytest.mark.binding
def test_odd_paths_and_names_cannot_change_what_we_write(train):
    name = r"f\" } layer { name: \"ö\n"
    folder = 'it\'s "a" földer #1'
    run = train(
        net=written(MODERN.replace('"fc"', f'"{name}"'), f"{folder}/n.prototxt"), out=f"{folder}/r"
    )
    assert same_weights(caffepg.resume(run.path, steps=192).policy, caffepg.load(run.path))
    assert 'f" } layer { name: "ö\n.0' in run.policy.params()
    assert len(spec.read_net(run.path / "net.prototxt").layers) == 5


def test_a_dict_observation_feeds_several_inputs_and_a_convolution(train):
    parts = {"eye": spaces.Box(0, 255, (6, 6, 2), np.uint8), "gear": spaces.Discrete(3, start=1)}
    text = (
        'input: "eye" input: "gear"\n'
        + layer(
            "c",
            "Convolution",
            "eye",
            "c",
            "convolution_param { num_output: 2 kernel_size: 3 "
            'weight_filler { type: "gaussian" std: 0.001 } }',
        )
        + layer("flat", "Flatten", "c")
        + layer("both", "Concat", "flat", "both", 'bottom: "gear"')
        + dense("logits", "both")
        + dense("value", "both")
    )
    run = train(
        env=lambda: toys.Random(observation_space=spaces.Dict(parts)), net=written(text), **UNSCALED
    )
    params, policy = run.policy.params(), caffepg.load(run.path)
    assert (params["c.0"].shape, params["value.0"].shape) == ((2, 2, 3, 3), (1, 2 * 4 * 4 + 3))
    dark = np.zeros((6, 6, 2), np.uint8)
    gap = policy.value({"eye": dark, "gear": 3}) - policy.value({"eye": dark, "gear": 1})
    assert gap == pytest.approx(params["value.0"][0, -1] - params["value.0"][0, -3], abs=1e-6)


def test_a_batch_size_written_into_a_reshape_follows_the_slots(train):
    reshape = layer("r", "Reshape", "fc", "r", "reshape_param { shape { dim: 20 dim: 2 dim: 2 } }")
    run = train(net=written(net_text(reshape, "r"), "r.prototxt"))
    assert same_weights(run.policy, train(net=written(net_text())).policy)


@pytest.mark.binding
@needs_pycaffe
def test_a_python_layer_trains_and_travels_with_its_run(train):
    module = """import caffe
class Double(caffe.Layer):
    def setup(self, bottom, top): pass
    def reshape(self, bottom, top): top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top): top[0].data[...] = 2 * bottom[0].data
    def backward(self, top, down, bottom): bottom[0].diff[...] = 2 * top[0].diff
"""
    written(module, "mine/doubling.py")
    own = layer("x", "Python", "fc", "x", 'python_param { module: "doubling" layer: "Double" }')
    stock = layer("x", "Power", "fc", "x", "power_param { scale: 2 }")
    run = train(net=written(net_text(own, "x"), "mine/net.prototxt"))
    assert same_weights(run.policy, train(net=written(net_text(stock, "x"))).policy)
    shutil.rmtree("mine")
    assert "--trust-code" in shell(*CAFFEPG, "eval", run.path, status=2).stderr
    assert "mean return" in shell(*CAFFEPG, "eval", run.path, "--trust-code").stdout
    exporting = [*CAFFEPG, "export", run.path, "--out", "d", "--trust-code"]
    assert "Python layer" in shell(*exporting, status=2).stderr


@pytest.mark.binding
@needs_pycaffe
def test_two_runs_whose_layers_modules_share_a_name_each_use_their_own(train):
    module = """import caffe
class Times(caffe.Layer):
    def setup(self, bottom, top): pass
    def reshape(self, bottom, top): top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top): top[0].data[...] = FACTOR * bottom[0].data
    def backward(self, top, down, bottom): bottom[0].diff[...] = FACTOR * top[0].diff
"""
    own = layer("x", "Python", "fc", "x", 'python_param { module: "times" layer: "Times" }')
    runs = {}
    for factor in (1, -1):
        written(module.replace("FACTOR", str(factor)), "times.py")
        runs[factor] = train(net=written(net_text(own, "x")))
    for factor, run in runs.items():
        stock = layer("x", "Power", "fc", "x", f"power_param {{ scale: {factor} }}")
        expected = train(net=written(net_text(stock, "x"))).policy.value([0.5])
        loaded = caffepg.load(run.path, trust_code=factor == 1)  # The other is the user's own now.
        assert run.policy.value([0.5]) == loaded.value([0.5]) == expected
        assert 'module: "times"' in (run.path / "net.prototxt").read_text()


@pytest.mark.parametrize("fast", [True, False])
def test_weights_are_loaded_and_frozen_layers_stay(train, caplog, fast):
    first = train(net=written(net_text()))
    frozen = dense("fc", "obs", more="param { lr_mult: 0 } param { lr_mult: 0 }")
    text = (
        INPUT
        + frozen
        + dense("logits", "fc")
        + dense("new", "fc").replace('top: "new"', 'top: "value"')
    )
    options = {
        "weights": first.path / "model.caffemodel",
        "learning_rate": "lin_1e-2",
        "fast": fast,
    }
    before, after = first.policy.params(), train(net=written(text), **options).policy.params()
    assert "loaded fc, logits; it has no weights for new" in caplog.text
    assert_array_equal(after["fc.0"], before["fc.0"])
    assert_array_equal(after["fc.1"], before["fc.1"])
    assert not np.array_equal(after["logits.0"], before["logits.0"])


@pytest.mark.binding
def test_a_v1_caffemodel_loads(train):
    model = proto().NetParameter()
    blobs = model.layers.add(name="fc", type="INNER_PRODUCT").blobs
    blobs.add(num=1, channels=1, height=4, width=1, data=[1, 2, 3, 4])
    blobs.add(num=1, channels=1, height=1, width=4, data=[0] * 4)
    weights = written(model.SerializeToString(), "old.caffemodel")
    run = train(net=written(net_text()), weights=weights, learning_rate=0)
    assert_array_equal(run.policy.params()["fc.0"].ravel(), [1, 2, 3, 4])


def test_a_separate_critic_net(train):
    assert "vf_fc1.0" in train(net="post", critic_net="value").policy.params()
    old = train(net=written(V1), blobs={"logits": "scores"}, critic_net="value")
    assert "vf_fc1.0" in old.policy.params()
    with refused("has that name too"):
        train(
            net="separate",
            critic_net=written(INPUT + dense("pi_fc1", "obs") + dense("value", "pi_fc1")),
        )


@pytest.mark.parametrize(
    "policy",
    [
        '"step" gamma: 0.5 stepsize: 2',
        '"multistep" gamma: 0.5 stepvalue: 1 stepvalue: 3',
        '"multistep" gamma: 0.5 stepvalue: 2 stepvalue: 1 stepvalue: 1',
        '"exp" gamma: 0.9',
        '"inv" gamma: 0.1 power: 2',
        '"poly" power: 1 max_iter: 3',
        '"sigmoid" gamma: -1 stepsize: 2',
    ],
)
def test_the_reported_rate_is_the_one_that_caffe_applied(policy):
    text = f'net: "gone" snapshot: 1 snapshot_prefix: "no/where" base_lr: 0.25 lr_policy: {policy}'
    with in_memory(
        "a2c", toys.Sign, solver=written(text, "s.prototxt"), max_grad_norm=1e-2
    ) as trainer:
        for _ in range(5):
            before = flat(trainer.agent.policy.params())
            rate = trainer.update()["train/learning_rate"]
            moved = np.linalg.norm(flat(trainer.agent.policy.params()) - before)
            assert moved == pytest.approx(rate * 1e-2, rel=0.01)


@pytest.mark.binding
@pytest.mark.parametrize("kind", solver_spec.TYPES)
def test_every_solver_type_resumes_exactly(train, kind):
    text = f'solver_type: {kind.upper()} base_lr: 0.01 lr_policy: "fixed" weight_decay: 0.01'
    solver = written(text + " momentum: 0.9" * (kind not in ("AdaGrad", "RMSProp")), "s.prototxt")
    resumed = caffepg.resume(train(solver=solver, steps=64).path, steps=128)
    assert same_weights(resumed.policy, train(solver=solver).policy)
    assert resumed.metrics[-1]["train/learning_rate"] == 0.01


def test_shipped_nets_start_orthogonal():
    with in_memory("ppo", "CartPole-v1") as trainer:
        for name, gain in [("pi_fc2.0", 2**0.5), ("logits.0", 0.01), ("value.0", 1)]:
            matrix = trainer.agent.model.params[name] / gain
            assert_allclose(matrix @ matrix.T, np.eye(len(matrix)), atol=1e-5)


def test_pytorch_init_is_uniform_within_the_root_of_each_layers_inputs():
    with in_memory("ppo", "CartPole-v1", pytorch_init=True, net_arch=[400, 900]) as trainer:
        for name, bound in [("pi_fc1", 1 / 2), ("pi_fc2", 1 / 20)]:
            for index in (0, 1):
                values = trainer.agent.model.params[f"{name}.{index}"]
                quartiles = np.quantile(values / bound, [0, 0.25, 0.5, 0.75, 1])
                assert_allclose(quartiles, [-1, -0.5, 0, 0.5, 1], atol=0.12)
    with pytest.raises(caffepg.CaffePGError, match="pytorch_init and ortho_init"):
        caffepg.Agent("CartPole-v1", pytorch_init=True, ortho_init=True)


@pytest.mark.binding
@pytest.mark.parametrize("kind", ["nets", "heads"])
def test_stock_caffe_loads_every_shipped_file(kind):
    for path in spec.shipped(kind).values():
        net = caffe().net(str(path))
        net.forward(0, len(net.layer_names) - 1)
        assert len(net.layer_names) >= path.read_text().count("layer {")


@pytest.mark.binding
@needs_pycaffe
def test_stock_caffe_loads_a_runs_own_files(train, monkeypatch):
    import caffe

    run = train(**UNSCALED)
    monkeypatch.chdir(run.path)
    net = caffe.Net("net.prototxt", caffe.TEST, weights="model.caffemodel")
    net.blobs["obs"].data[...] = 0.5
    assert net.forward()["value"][0, 0] == pytest.approx(run.policy.value([0.5]), abs=1e-5)
    assert caffe.get_solver("solver.prototxt").net.blobs["pg/mask"].data.shape == (32, 2)
