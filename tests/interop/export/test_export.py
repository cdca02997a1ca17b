"""Tests that exported models act as their policies do in other runtimes."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import caffepg
from caffepg.interop.export import export
from caffepg.interop.portable import trunk
from tests import toys
from tests.helpers import (
    dense,
    layer,
    needs_pycaffe,
    randomize,
    refused,
    shell,
    written,
)
from tests.interop.export.readers import in_opencv, outputs

BOX = spaces.Box(-3, 3, (3,))
BOUNDS = spaces.Box(np.float32([[0, -3], [-0.1, 1]]), np.float32([[0.1, 5], [0, 2]]))
MIXED = spaces.Tuple([spaces.Discrete(3, start=2), BOX, spaces.MultiDiscrete([2, 3])])
REPLAY = {"steps": 8, "buffer_size": 16, "batch_size": 4, "net_arch": [16], "activation": "tanh"}
CASES = {
    "discrete": ("ppo", BOX, spaces.Discrete(4, start=1), {}),
    "normalised": ("ppo", spaces.Box(999, 1001, (3,)), spaces.Discrete(4), {"normalize_obs": True}),
    "clipped": ("a2c", BOX, BOUNDS, {"normalize_obs": True}),
    "half open": ("a2c", BOX, spaces.Box(0, np.inf, (2,)), {}),
    "squashed": ("reinforce", BOX, BOUNDS, {"squash": True}),
    "index in": ("qac", spaces.Discrete(5, start=-1), spaces.MultiDiscrete([3, 2]), {}),
    "tuple in": ("ppo", MIXED, spaces.MultiBinary(2), {"normalize_obs": True}),
    "matrix in": ("ppo", spaces.Box(-1, 1, (2, 3)), spaces.Discrete(3), {"normalize_obs": True}),
    "channels last": ("a2c", spaces.Box(0, 255, (8, 9, 3), np.uint8), BOX, {}),
    "grey": ("a2c", spaces.Box(0, 255, (8, 9), np.uint8), BOX, {}),
    "c51": ("c51", BOX, spaces.Discrete(3), {}),
    "sac": ("sac", MIXED, BOUNDS, {**REPLAY, "normalize_obs": True}),
    "dqn": ("dqn", BOX, spaces.Discrete(4, start=1), REPLAY),
}


@pytest.mark.binding  # pycaffe is one of the three runtimes.
@pytest.mark.parametrize("algorithm, obs_space, action_space, options", CASES.values(), ids=CASES)
def test_three_runtimes_act_as_the_policy_does(
    train, tmp_path, algorithm, obs_space, action_space, options
):
    env = lambda: toys.Random(observation_space=obs_space, action_space=action_space)  # noqa: E731
    policy = train(algorithm, env, **options).policy
    randomize(policy, 0.2)
    export(policy, tmp_path / "out", onnx=True)
    obs_space.seed(0)
    obs = [obs_space.sample() for _ in range(40)]
    raw = np.float32(
        obs
        if isinstance(obs_space, spaces.Box)
        else [
            np.hstack([np.hstack([o]).ravel() for o in (x if isinstance(x, tuple) else [x])])
            for x in obs
        ]
    )
    expected = policy.act(obs)
    assert len(np.unique(expected)) > 1
    for found in outputs(tmp_path / "out", {"obs": raw}):
        if isinstance(action_space, spaces.Box):
            assert_allclose(found, expected, atol=1e-4)
        else:
            actions = policy.model.actions
            indices = [part.argmax(1) for part in np.split(found, actions.offsets[1:], axis=1)]
            assert_array_equal(np.transpose(indices) + actions.starts, expected.reshape(40, -1))


@pytest.mark.parametrize("algorithm, action_space", [("ddpg", BOUNDS), ("dqn", spaces.Discrete(3))])
def test_an_image_in_a_dict_and_the_manifest_of_a_policy_that_does_not_sample(
    train, tmp_path, algorithm, action_space
):
    space = spaces.Dict(eye=spaces.Box(0, 255, (8, 9, 3), np.uint8), speed=BOX)
    env = lambda: toys.Random(observation_space=space, action_space=action_space)  # noqa: E731
    policy = train(algorithm, env, **REPLAY).policy
    export(policy, tmp_path / "out", onnx=True)
    manifest = json.loads((tmp_path / "out" / "manifest.json").read_text())
    (action,), example = manifest["outputs"], manifest["examples"][0]
    assert action["shape"] == [1, *(action_space.shape or [3])]
    batch = {key: np.float32(value) for key, value in example["inputs"].items()}
    for found in outputs(tmp_path / "out", batch):
        assert_allclose(found.reshape(1, -1), example["outputs"]["action"], atol=1e-5)
        is_scores = "sizes" in action["parts"][0]
        assert_allclose(found.argmax(1) if is_scores else found, policy.act(batch), atol=1e-5)


def test_a_normaliser_near_1000_acts_the_same_trained_loaded_and_exported(train, tmp_path):
    env = lambda: toys.Sign(centre=1000)  # noqa: E731
    run = train(env=env, normalize_obs=True, steps=2000, learning_rate=3e-3)
    obs = np.float32([[999], [999.5], [1000.5], [1001], [5000], [-1e9]])
    loaded = caffepg.load(run.path)
    values = loaded.value(obs)
    assert caffepg.evaluate(loaded, env).mean() == 4
    assert_array_equal(loaded.value(obs), values)
    export(loaded, tmp_path / "out", onnx=True)
    exported = [scores.argmax(1) for scores in outputs(tmp_path / "out", {"obs": obs})]
    for actions in (run.policy.act(obs), loaded.act(obs), *exported):
        assert_array_equal(actions, [0, 0, 1, 1, 1, 0])


@pytest.mark.binding
def test_a_net_of_many_layer_types_with_two_inputs(train, tmp_path):
    conv = "convolution_param { num_output: 4 kernel_h: 3 kernel_w: 2 pad: 1 "
    conv += 'weight_filler { type: "xavier" } }'
    chain = [
        ("Convolution", conv),
        ("PReLU", ""),
        ("Pooling", "pooling_param { pool: MAX kernel_size: 3 stride: 2 }"),
        ("LRN", "lrn_param { local_size: 3 }"),
        ("Scale", "scale_param { bias_term: true }"),
        ("ELU", ""),
        ("Pooling", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }"),
        ("ReLU", "relu_param { negative_slope: 0.1 }"),
        ("Sigmoid", ""),
        ("Power", "power_param { power: 2 shift: 1 }"),
        ("Flatten", ""),
    ]
    text = 'input: "x0" input: "speed"\n'
    text += "".join(
        layer(f"x{i + 1}", kind, f"x{i}", more=more) for i, (kind, more) in enumerate(chain)
    )
    text += layer("both", "Concat", f"x{len(chain)}", more='bottom: "speed"')
    text += dense("mean", "both") + dense("log_std", "both")
    space = spaces.Dict(x0=spaces.Box(-1, 1, (2, 9, 9)), speed=BOX)
    env = lambda: toys.Random(observation_space=space, action_space=spaces.Box(-9, 9, (2,)))  # noqa: E731
    policy = train("reinforce", env, net=written(text)).policy
    export(policy, tmp_path / "out", onnx=True)
    space.seed(0)
    batch = {key: np.array([space[key].sample() for _ in range(5)]) for key in ("x0", "speed")}
    for found in outputs(tmp_path / "out", batch):
        assert_allclose(found, policy.act(batch), atol=1e-4)


@needs_pycaffe
def test_bare_pycaffe_needs_nothing_of_ours(train, tmp_path):
    policy = train(env=toys.Aim, normalize_obs=True, steps=1000, squash=True).policy
    export(policy, tmp_path)
    script = (
        "import sys; sys.modules['caffepg'] = None; import caffe, numpy;"
        "net = caffe.Net('deploy.prototxt', caffe.TEST, weights='deploy.caffemodel');"
        "print(net.forward(obs=numpy.array([[0.7]]))['action'][0, 0])"
    )
    assert float(shell(sys.executable, "-c", script).stdout) == pytest.approx(policy.act([0.7])[0])


def test_an_export_that_disagrees_writes_nothing(train, tmp_path, monkeypatch):
    policy = train(env=lambda: toys.Aim(centre=50), normalize_obs=True, squash=True).policy
    randomize(policy)
    monkeypatch.setattr(trunk, "_preprocessed", lambda net, model, name: name)
    with refused("does not act as the policy does"):
        export(policy, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_run_its_directory_and_its_policy_can_be_exported_and_so_can_its_best_model(train):
    run = train(env=toys.Aim, squash=True, eval_freq=64, n_eval_episodes=1, steps=64)
    saved = run.policy.act([[0.5]])
    randomize(run.policy)
    changed = run.policy.act([[0.5]])
    assert abs(changed - saved) > 0.01
    for given, best, expected in [
        (str(run.path), False, saved),
        (run, False, changed),
        (run, True, saved),
        (run.policy, False, changed),
    ]:
        paths = caffepg.export(given, "out", best=best)
        assert sorted(paths) == sorted(Path("out").glob("[!.]*"))
        assert_allclose(in_opencv(Path("out"), {"obs": np.float32([[0.5]])}), expected, atol=1e-5)


def test_arguments_that_would_have_no_effect_or_are_no_run_are_refused():
    policy = caffepg.Agent(toys.Sign).policy
    with refused("best needs a run"):
        caffepg.export(policy, "out", best=True)
    with refused("no C is asked for"):
        caffepg.export(policy, "out", c_prefix="walk")
    with refused("3 is not a path"):
        caffepg.export(3, "out")
    with refused("cannot write"):
        caffepg.export(policy, written("mine", "file"))
