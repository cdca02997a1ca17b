"""A file that would abort Caffe or silently ruin training raises an error instead."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffepg
from caffepg import CaffePGError, limits
from caffepg.backend import sandbox
from caffepg.backend.params import load_caffemodel
from caffepg.backend.prototxt import spec
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import INPUT, dense, examples, layer, net_text, refused, same_weights, written


def with_layer(kind, more="", top="fc"):
    return net_text(layer("odd", kind, "fc", top, more), top)


NETS = {
    "empty": ("", "no layers"),
    "no closing brace": (net_text()[:-3], "line 7"),
    "field typo": (net_text().replace("num_output", "num_outputs"), "line 3.*mean 'num_output'"),
    "type typo": (with_layer("InnerProdcut"), "line 4, layer 'odd'.*mean 'InnerProduct'"),
    "curly quotes": (net_text().replace('"fc"', "“fc”"), "line 2.*straight quotes"),
    "bottom typo": (net_text(last="fx"), "layer 'logits'.*unknown bottom 'fx'"),
    "one top twice": (net_text(layer("odd", "TanH", "obs", "fc")), "'odd'.*already made"),
    "one name twice": (net_text(dense("fc", "fc")), "line 4.*of its own"),
    "mixed syntax": (net_text('layers { name: "r" type: RELU }'), "mixes"),
    "shape mismatch": (with_layer("Eltwise", 'bottom: "obs"', "sum"), "layer 'odd'.*shape"),
    "convolution of a vector": (with_layer("Convolution", top="c"), "layer 'odd'"),
    "division by zero": (with_layer("Slice", "slice_param { axis: 9 }", "s"), "layer 'odd'"),
    "huge number": (net_text(dense("x", "fc", 2**31 - 1), "x"), "layer 'x'.*limit"),
    "huge product": (net_text(dense("x", "fc", 2**20) + dense("y", "x", 2**20), "y"), "'y'.*limit"),
    "deep nesting": ("layer { " * 100, "nesting"),
    "too long": (net_text() + "#" * limits.TEXT_BYTES, "bytes.*limit"),
    "binary": (b"\x0a\x00\xff\x01", "not a text file"),
    "unknown filler": (net_text().replace("xavier", "orthogonal"), "layer 'fc'.*filler"),
    "no backward pass": (with_layer("Threshold", top="t"), "layer 'odd'.*backward"),
    "dropout": (with_layer("Dropout"), "layer 'odd'.*Dropout"),
    "batch statistics": (with_layer("BatchNorm"), "layer 'odd'.*batch statistics"),
    "no statistics": (
        with_layer("BatchNorm", "batch_norm_param { use_global_stats: true }"),
        "'odd'.*no statistics",
    ),
    "mixes rows": (with_layer("Softmax", "softmax_param { axis: 0 }", "s"), "'odd'.*mixes"),
    "zero weights": (net_text().replace('weight_filler { type: "xavier" }', ""), "'fc'.*all zero"),
    "all frozen": (
        net_text().replace("inner_p", "param { lr_mult: 0 } param { lr_mult: 0 } inner_p"),
        "nothing to learn",
    ),
    "in-place chain": (
        net_text(
            layer("t", "TanH", "fc", "fc")
            + layer("odd", "Power", "fc", "fc", "power_param { scale: 2 }")
        ),
        "layer 'odd'.*in place",
    ),
    "probabilities": (
        INPUT + dense("value", "obs") + layer("odd", "Softmax", "value", "logits"),
        "before the Softmax",
    ),
    "no output": (INPUT + dense("fc", "obs"), "no blob 'logits'.*fc"),
    "no critic": (INPUT + dense("logits", "obs"), "no blob 'value'.*critic_net"),
    "missing module": (
        with_layer("Python", 'python_param { module: "nowhere" layer: "L" }', "p"),
        "layer 'odd'.*(nowhere|needs pycaffe)",
    ),
}


# These refusals come from protobuf's parser or from Caffe itself, so they run on both bindings.
ON_BOTH = {"field typo", "curly quotes", "type typo", "shape mismatch", "missing module"}
ON_BOTH |= {"no closing brace", "no backward pass", "in-place chain"}


@pytest.mark.parametrize(
    "text, cause",
    [
        pytest.param(*case, id=name, marks=[pytest.mark.binding] * (name in ON_BOTH))
        for name, case in NETS.items()
    ],
)
def test_bad_net(train, tmp_path, text, cause):
    with refused("net.prototxt", cause):
        train(net=written(text), out="run")
    assert not (tmp_path / "run").exists()


SOLVER = 'base_lr: 0.01\nlr_policy: "fixed"\n'
SOLVERS = {
    "wrong case": (SOLVER + 'type: "adam"', "line 3.*mean 'Adam'"),
    "no policy": ("base_lr: 0.1", "no lr_policy"),
    "policy typo": (SOLVER.replace("fixed", "fixd"), "line 2.*mean 'fixed'"),
    "no step size": (SOLVER.replace("fixed", "step") + "gamma: 0.1", "stepsize"),
    "no rate": ('lr_policy: "fixed"', "base_lr"),
    "momentum": (SOLVER + 'type: "RMSProp" momentum: 0.9', "line 3.*no momentum"),
    "train_state": (SOLVER + 'train_state { stage: "a" }', 'line 3.*state { stage: "a" }'),
    "weights": (SOLVER + 'weights: "w.caffemodel"', "line 3.*weights"),
    "clip to zero": (SOLVER + "clip_gradients: 0", "every update zero"),
    "nan": (SOLVER + "weight_decay: nan", "line 3.*nan"),
    "iter_size": (SOLVER + "iter_size: 2", "accumulate"),
    "a net": (net_text(), "line 1.*field 'layer'"),
}


@pytest.mark.binding
@pytest.mark.parametrize("text, cause", SOLVERS.values(), ids=SOLVERS.keys())
def test_bad_solver(train, text, cause):
    with refused("solver.prototxt", cause):
        train(solver=written(text, "solver.prototxt"))


@pytest.mark.binding
def test_bad_caffemodel(train):
    run = train()
    good = (run.path / "model.caffemodel").read_bytes()
    other = train(net=written(net_text().replace("fc", "pi_fc1")))
    nan = np.float32("nan").tobytes()
    first = run.policy.params()["pi_fc1.0"].tobytes()[:8]
    for data, cause in [
        (b"", "matches no layer"),
        (good[: len(good) // 2], "cut short"),
        (b"not a model", "not a caffemodel"),
        ((other.path / "model.caffemodel").read_bytes(), "layer 'pi_fc1'.*shape"),
        (good.replace(first, nan * 2), "layer 'pi_fc1'.*NaN"),
    ]:
        with refused("w.caffemodel", cause):
            train(weights=written(data, "w.caffemodel"))


@pytest.mark.binding
def test_weights_in_the_raw_data_of_nvcaffe():
    graph = spec.parse_net(INPUT + dense("fc", "obs"), "net")
    values = np.array([[0.5, -2, 3]], np.float32)

    def loaded(kind, data):
        net = graph.copy().net
        blob = net.layer[1].blobs.add(shape={"dim": values.shape})
        blob.MergeFromString(bytes([10 << 3, kind, 12 << 3 | 2, len(data)]) + data)
        params = {"fc.0": np.zeros_like(values)}
        load_caffemodel(graph, params, net.SerializeToString(), "nv.caffemodel")
        return params["fc.0"]

    for kind, dtype in enumerate(["<f8", "<f4", "<f2"]):
        assert np.array_equal(loaded(kind, values.astype(dtype).tobytes()), values)
    with refused("raw_data", "does not hold floats"):
        loaded(3, values.astype("<i4").tobytes())
    with refused(r"shape \(1, 3\) holds 2 values"):
        loaded(1, values.tobytes()[:8])


def test_a_net_at_the_limit_of_layers_loads_with_the_layers_that_were_added(train, monkeypatch):
    chain = "".join(layer(f"p{i}", "Power", f"p{i - 1}" if i else "obs") for i in range(20))
    text = INPUT + chain + dense("logits", "p19")
    monkeypatch.setattr(limits, "LAYERS", 22)
    run = train(net=written(text), critic_net="value")
    assert (run.path / "net.prototxt").read_text().count("layer {") > 22
    assert same_weights(caffepg.load(run.path), run.policy)
    with refused("23 layers, and the limit is 22"):
        train(net=written(text + dense("value", "p19")))


@pytest.mark.parametrize("option", ["net", "solver", "weights", "config"])
def test_a_path_that_is_no_file(train, option):
    with refused("missing.txt"):
        train(**{option: "missing.txt"})
    with refused("/dev/null is not a file"):
        train(**{option: "/dev/null"})


@pytest.mark.binding
def test_a_damaged_solverstate():
    with in_memory("a2c", toys.Sign) as trainer:
        solver = trainer.agent._learner.optimizer.solver
        for data in (b"", solver.state()[:500], b"junk"):
            with refused("somewhere"):
                solver.restore(data, "somewhere")


def test_a_child_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "PROBE_SECONDS", 1)
    with refused("the net.*within the limit"):
        sandbox.isolated(lambda _: all(iter(lambda: True, None)), "the net")


TOKEN = re.compile(r'"[^"]*"|[\w.-]+|\S')
SOURCES = [
    TOKEN.findall(re.sub("#.*", "", spec.shipped("nets")[name].read_text()))
    for name in ("shared", "small_cnn")
]
TYPES = "Reshape Pooling Concat Split Exp Log MVN LRN Tile ArgMax Data".split()
SWAPS = {
    "number": ["0", "-1", "1", "7", "40", "99999999", "4294967296", "1e9", "nan"],
    "string": [f'"{word}"' for word in (*TYPES, "", "obs", "fc1", "logits", "value", "\\xff")],
    "other": ["", "{", "}", "top", "bottom", "layers", "group", "axis", "pad", "loss_weight"],
}


@pytest.mark.extended
@settings(max_examples=examples(50))
@given(st.randoms(use_true_random=False))
def test_a_mutated_net_trains_or_is_refused(random):
    source = random.randrange(2)
    tokens = list(SOURCES[source])
    for _ in range(random.randint(1, 2)):
        kind = random.choice(["number", "number", "string", "string", "other"])
        first = {"number": str.isdigit, "string": '"'.__eq__, "other": bool}[kind]
        place = random.choice([i for i, token in enumerate(tokens) if token and first(token[0])])
        tokens[place] = random.choice(SWAPS[kind])
    net = written("\n".join(tokens))
    try:
        with in_memory("a2c", (toys.Sign, toys.Square)[source], net=net, n_envs=2) as trainer:
            assert trainer.update()["time/total_timesteps"] == 10
    except CaffePGError as error:
        assert "net.prototxt" in str(error) or "NaN" in str(error)
