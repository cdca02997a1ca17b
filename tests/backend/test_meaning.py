"""A setting that changes Caffe's result is honoured or refused. An ignored setting is logged."""

import logging
import signal

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import caffepg
from caffepg import files
from caffepg.backend import sandbox
from caffepg.backend.prototxt import spec
from caffepg.backend.runtime import as_file, caffe, proto
from caffepg.cli.check import check
from tests import toys
from tests.helpers import (
    INPUT,
    dense,
    distance,
    gradient,
    layer,
    needs_pycaffe,
    net_text,
    refused,
    written,
)

SOLVER = 'base_lr: 0.01\nlr_policy: "fixed"\n'
NORM = "batch_norm_param { use_global_stats: true }"


@pytest.fixture(autouse=True)
def _capture_notices(caplog):
    caplog.set_level(logging.INFO, "caffepg")


def agent_on(text, env=toys.Sign, **options):
    return caffepg.Agent(env, net=written(text), **{"n_envs": 1, "batch_size": 3, **options})


def gradients_of(agent, weight=1.0):
    gradient(agent, agent.collect(3), np.full(3, weight), np.full(3, 5.0))
    return agent.gradients()


def pictures():
    return toys.Random(observation_space=spaces.Box(0, 255, (2, 3, 3), np.uint8))


def after_data(settings, kind="Data"):
    source = f'layer {{ name: "d" type: "{kind}" top: "x" top: "label" {settings} }}\n'
    return source + dense("logits", "x") + dense("value", "x")


V1_DATA = """layers { name: "d" type: DATA top: "x" data_param { scale: 0.5 } }
layers { name: "logits" type: INNER_PRODUCT bottom: "x" top: "logits" }
layers { name: "value" type: INNER_PRODUCT bottom: "x" top: "value" }
""".replace('" }', '" inner_product_param { num_output: 1 weight_filler { } } }')


@pytest.mark.parametrize(
    "text, seen",
    [
        (after_data("transform_param { scale: 0.25 mean_value: 128 }"), [18, 18]),
        (after_data("transform_param { mean_value: 100 mean_value: 50 }"), [100, 150]),
        (after_data("transform_param { scale: 0.25 }", "Input"), [200, 200]),  # as in Caffe
        (V1_DATA, [100, 100]),
    ],
    ids=["one mean", "a mean for each channel", "on an Input", "V1"],
)
def test_transform_param_is_applied_and_kept_with_the_run(train, text, seen):
    policy = caffepg.load(
        train("a2c", pictures, net=written(text), steps=1, normalize_reward=False)
    )
    for channel in (0, 1):
        picks = np.eye(18)[[9 * channel]]
        policy.set_params({"value.0": picks, "value.1": [0]})
        assert policy.value(np.full((2, 3, 3), 200, np.uint8)) == seen[channel]


@pytest.mark.parametrize(
    "setting", ["mirror: true", "crop_size: 2", 'mean_file: "m"', "mean_value: [1, 2, 3]"]
)
def test_a_transform_that_cannot_be_applied_is_named(setting):
    with refused("line 1", setting.partition(":")[0]):
        agent_on(after_data(f"transform_param {{ {setting} }}"), pictures)


@pytest.mark.parametrize("ripple, words", [(0, "same effect"), (1, "wrapper")])
def test_the_error_for_a_mean_file_gives_the_mean_values_that_replace_it(ripple, words):
    image = np.repeat([100, 50], 9) + ripple * np.tile([-1, 0, 1], 6)
    blob = proto().BlobProto(num=1, channels=2, height=3, width=3, data=image.tolist())
    written(blob.SerializeToString(), "mean.binaryproto")
    with refused("line 1", "`mean_value: 100 mean_value: 50`", words):
        agent_on(after_data('transform_param { mean_file: "gone/mean.binaryproto" }'), pictures)


@pytest.mark.binding
def test_the_nets_state_chooses_its_layers_and_their_phase():
    rules = {"a": 'include { stage: "deep" }', "b": "include { phase: TRAIN }"}
    middle = "".join(layer(name, "TanH", "fc", "fc", rule) for name, rule in rules.items())
    middle += layer("c", "Dropout", "fc", "fc") + layer("d", "BatchNorm", "fc", "fc")
    graph = spec.parse_net('state { phase: TEST stage: "deep" }' + net_text(middle), "net")
    assert [one.name for one in graph.layers] == ["obs", "fc", "a", "d", "logits", "value"]
    assert graph.layers[3].batch_norm_param.use_global_stats


def test_a_shared_param_keeps_what_a_dropped_layer_says_of_it():
    dropped = dense("old", "obs", more='param { name: "w" lr_mult: 0 }')
    dropped = dropped.replace('type: "xavier"', "value: 0.5")
    text = INPUT + dropped + dense("fc", "obs", more='param { name: "w" }')
    with agent_on(text + dense("logits", "fc") + dense("value", "fc")) as agent:
        assert gradients_of(agent)["fc.1"].all()
        agent.step()
        assert_array_equal(agent.policy.params()["fc.0"], 0.5)


def stopped(kind, more=""):
    stop = layer("stop", kind, "fc", more=f"propagate_down: false {more}")
    after = layer("scale", "Scale", "stop")
    return (
        INPUT + dense("fc", "obs") + dense("logits", "fc") + stop + after + dense("value", "scale")
    )


@pytest.mark.parametrize(
    "kind, more",
    [("Scale", ""), ("Reshape", "reshape_param { shape { dim: 0 dim: -1 } }"), ("Concat", "")],
)
def test_no_gradient_passes_propagate_down_false(kind, more):
    with agent_on(stopped(kind, more)) as agent:
        found = gradients_of(agent, weight=0)
        assert found["scale.0"].all() and not found["fc.0"].any()


def test_force_backward_overrides_propagate_down():
    with agent_on("force_backward: true " + stopped("TanH")) as agent:
        assert gradients_of(agent, weight=0)["fc.0"].all()


@pytest.mark.parametrize("fast", [True, False])
def test_a_shared_scale_adds_up_its_gradient_at_a_batch_of_one(fast):
    shared = 'param { name: "s" }'
    text = net_text(
        layer("a", "Scale", "fc", more=shared) + layer("b", "Scale", "a", more=shared), "b"
    )
    with agent_on(text, batch_size=1, fast=fast) as one, agent_on(text, fast=fast) as three:
        assert_allclose(gradients_of(one)["a.0"], gradients_of(three)["a.0"], rtol=1e-4)


@pytest.mark.binding
@needs_pycaffe
def test_a_python_layer_that_overwrites_its_gradient_still_adds_up():
    module = """import caffe
class Shift(caffe.Layer):
    def setup(self, bottom, top): self.blobs.add_blob(4)
    def reshape(self, bottom, top): top[0].reshape(*bottom[0].shape)
    def forward(self, bottom, top): top[0].data[...] = bottom[0].data + self.blobs[0].data
    def backward(self, top, down, bottom):
        bottom[0].diff[...] = top[0].diff
        self.blobs[0].diff[...] = top[0].diff.sum(0)
"""
    written(module, "shifting.py")
    own = layer("x", "Python", "fc", more='python_param { module: "shifting" layer: "Shift" }')
    with agent_on(net_text(own, "x"), batch_size=2) as agent:
        found = gradients_of(agent)
        assert_allclose(found["x.0"], found["fc.1"], rtol=1e-4)


def test_batchnorm_with_three_old_params_trains(train):
    model = proto().NetParameter()
    blobs = model.layer.add(name="n").blobs
    for values in ([0] * 4, [1] * 4, [1]):
        blobs.add(data=values).shape.dim[:] = [len(values)]
    text = net_text(layer("n", "BatchNorm", "fc", more="param { } " * 3 + NORM), "n")
    run = train(net=written(text), weights=written(model.SerializeToString(), "w"))
    assert_array_equal(run.policy.params()["n.1"], 1)


def test_weights_whose_shape_follows_the_batch_are_refused():
    with refused("layer 'b'", "follows the batch size"):
        agent_on(net_text(layer("b", "Bias", "fc", more="bias_param { axis: 0 }"), "b"))


@pytest.mark.binding
@pytest.mark.parametrize(
    "kind, more, cause",
    [
        ("Cos", "", "unknown layer type 'Cos'"),
        ("Focal", "focal_param { gamma: 2 shape { dim: 1 } }", "unknown layer type 'Focal'"),
        ("ReLU", "relu_param { relu6: true }", "field 'relu6'"),
    ],
)
def test_a_forks_layer_matters_only_where_it_is_needed(caplog, kind, more, cause):
    fork = layer("odd", kind, "fc", more=more)
    agent_on(net_text(fork)).close()
    assert "do not lead to logits or value: odd" in caplog.text
    with refused("line 4", cause):
        agent_on(net_text(fork, "odd"))
    with refused("line 8", "field 'botom'"):
        agent_on(net_text(fork).replace('bottom: "fc" top: "value"', "\n" + 'botom: "fc"'))


@pytest.mark.binding
def test_scalar_params_train_and_are_saved(train):
    middle = layer("p", "PReLU", "fc", more="prelu_param { channel_shared: true }")
    middle += layer("s", "Scale", "p", more="scale_param { num_axes: 0 bias_term: true }")
    run = train(net=written(net_text(middle, "s")), fast=False)
    params = caffepg.resume(run.path, steps=192).policy.params()
    assert params["s.0"].shape == () and params["s.0"] != 1 and params["p.0"] != 0.25


@pytest.mark.binding
def test_hdf5_weights_load(train):
    sharers = [dense(name, "fc", more='param { name: "w" }') for name in ("a", "b")]
    text = net_text(sharers[0] + sharers[1].replace('bottom: "fc"', 'bottom: "a"'), "b")
    settings = f'{SOLVER} net: "{written(text)}" snapshot_format: HDF5 snapshot_prefix: "w"'
    with as_file(settings + " solver_mode: CPU") as path:
        solver = caffe().solver(path)
    solver.snapshot()
    expected = solver.net.params(solver.net.layer_names.index("b"))[0].data
    # The file's outputs are of another size than this env's.
    renamed = written(
        text.replace('name: "logits"', 'name: "l"').replace('name: "value"', 'name: "v"')
    )
    run = train(net=renamed, weights="w_iter_0.caffemodel.h5", learning_rate=0)
    assert_array_equal(run.policy.params()["b.0"], expected)

    whole = files.read_bytes(renamed.with_name("w_iter_0.caffemodel.h5"), 10**6)
    state = max(run.path.glob("checkpoints/*/*.solverstate"))
    for weights, cause in [
        (written(whole[:-500], "cut.h5"), "HDF5.*cut short"),
        ("w_iter_0.solverstate.h5", "HDF5.*not Caffe's weights"),
        (state, "is a solverstate"),
        (written(b"PK\x03\x04...", "model.pt"), "zip archive"),
    ]:
        with refused(cause):
            agent_on(text, weights=weights)


def test_ignored_settings_are_logged(caplog):
    solver = written(SOLVER + "solver_mode: GPU random_seed: 1 max_iter: 9 display: 5", "s")
    text = net_text(layer("r", "ReLU", "fc", "fc", "relu_param { engine: CUDNN }"))
    text = text.replace('type: "xavier"', 'type: "gaussian" sparse: 4')
    agent_on("debug_info: true " + text, solver=solver).close()
    for word in ("GPU", "random_seed", "max_iter", "display", "CUDNN", "debug_info", "sparse: 4"):
        assert word in caplog.text


def test_check_does_not_blame_the_net_for_a_shape_that_the_env_gives():
    with refused("--env") as error:
        check(caffepg.Settings(), str(written(after_data(""))))
    assert "would refuse" not in str(error.value)


def test_an_output_from_a_data_layer_is_refused():
    text = INPUT + dense("logits", "obs") + 'layer { type: "HDF5Data" top: "value" }'
    with refused("line 4", "'value' comes from a data layer"):
        agent_on(text)


def test_a_program_may_ignore_sigchld():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert sandbox.isolated(lambda _: 7, "here") == 7
        with refused("here.*crashes"):
            sandbox.isolated(lambda _: signal.raise_signal(signal.SIGKILL), "here")
    finally:
        signal.signal(signal.SIGCHLD, before)


def test_a_stray_byte_is_harmless_in_a_comment_and_an_error_in_a_value():
    value = "weights: données.caffemodel"
    text = files.read_text(written(b"# caf\xe9\nname: it's # \xe9\n" + value.encode()))
    assert text.splitlines()[2] == value
    for line in (b"a: donn\xe9es", b'a: "x # \xe9"', b"a: x#\xe9"):
        with refused("line 2", "0xe9 is not UTF-8"):
            files.read_text(written(b"# caf\xe9\n" + line))
    with refused("cut short"):
        files.read_text(written(value.encode("utf-16")[:-1]))


@pytest.mark.parametrize(
    "kind, more", [("Reshape", "reshape_param { shape { dim: [0, 2, -1] } }"), ("Concat", "")]
)
def test_a_flatten_does_not_cut_off_the_gradient_of_a_layer_that_shares_its_diff(kind, more):
    found = []
    for middle in (layer("view", kind, "fc", more=more), layer("view", "Power", "fc")):
        net = written(net_text(middle + layer("flat", "Flatten", "view"), "flat"))
        with caffepg.Agent(toys.Sign, net=net) as agent:
            found.append(gradient(agent, agent.collect(2), np.ones(16), np.ones(16)))
    assert distance(*found) < 1e-6
