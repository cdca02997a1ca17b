"""Tests the exports of policies with mixed actions, angles, recurrent state and tokens."""

import logging

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces

import caffepg
from caffepg.interop.export import export
from tests import toys
from tests.helpers import INPUT, ROOT, dense, layer, randomize, recurrent_text, written


@pytest.fixture
def exported(tmp_path, caplog):
    """Return a function that exports a random policy, and checks that no runtime objects."""

    def make(env, scale=0.5, **options):
        with caffepg.Agent(env, outputs=options.pop("outputs", ("policy",)), **options) as agent:
            agent.collect(3)
        randomize(agent.policy, scale)
        caplog.clear()
        export(agent.policy, tmp_path, onnx=True)
        assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
        assert "Python" not in (tmp_path / "deploy.prototxt").read_text()
        return agent.policy, onnxruntime.InferenceSession(str(tmp_path / "policy.onnx"))

    return make


@pytest.mark.parametrize("distribution", ["von_mises", "sde"])
def test_a_box(exported, distribution):
    space = spaces.Box(np.float32([0, -1]), np.float32([2 * np.pi, 1]))
    policy, session = exported(toys.Random(action_space=space), 2, distribution=distribution)
    obs = np.random.default_rng(0).normal(size=(200, 1)).astype(np.float32)
    assert np.allclose(session.run(None, {"obs": obs})[0], policy.act(obs), atol=1e-3)


def test_the_parts_stand_side_by_side(exported):
    options = {"distribution": {"aim": "von_mises", "stop": "bernoulli"}}
    policy, session = exported(toys.Parts, **options)
    obs = np.random.default_rng(0).normal(size=(50, 1)).astype(np.float32)
    aim, pick, stop = np.split(session.run(None, {"obs": obs})[0], [2, 5], axis=1)
    action = policy.act(obs)
    assert np.allclose(aim, action["aim"], atol=1e-4)
    assert np.array_equal(pick.argmax(1), action["pick"])
    assert np.array_equal(stop.argmax(1), action["stop"][:, 0])


@pytest.mark.parametrize("kind, size", [("lstm", 128), ("LSTM", 16), ("RNN", 8)])
def test_the_state_goes_in_and_out(exported, kind, size):
    net = kind if kind == "lstm" else written(recurrent_text(kind))
    options = {"net": net, "outputs": ("policy", "value"), "normalize_obs": True, "squash": True}
    policy, session = exported(toys.Aim, 0.2, **options)
    ours, theirs = None, np.zeros((2, size), np.float32)  # The export omits the critic's state.
    for obs in np.random.default_rng(0).normal(size=(9, 2, 1)).astype(np.float32):
        expected, ours = policy.step(obs, ours)
        action, theirs = session.run(["action", "state_out"], {"obs": obs, "state_in": theirs})
        assert np.allclose(action, expected, atol=1e-5)


def test_tokens_count_from_their_spaces_start(exported):
    env = toys.Random(observation_space=spaces.Discrete(20, start=-3))
    policy, session = exported(env, net=ROOT / "examples" / "sort.prototxt")
    tokens = np.arange(-3, 17)
    given = {"obs": np.float32(tokens[:, None]), "state_in": np.zeros((20, 128), np.float32)}
    scores = np.exp(session.run(["action"], given)[0])
    expected = policy.probs(tokens, state=None)
    assert np.allclose(scores / scores.sum(1, keepdims=True), expected, atol=1e-5)


def test_a_constant_follows_the_batch(exported):
    constant = "dummy_data_param { shape { dim: 20 dim: 1 } data_filler { value: 3 } }"
    text = INPUT + f'layer {{ name: "three" type: "DummyData" top: "three" {constant} }}\n'
    text += dense("fc", "obs", 1) + layer("tanh", "TanH", "fc")
    text += layer(
        "mean", "Eltwise", "tanh", more='bottom: "three" eltwise_param { operation: PROD }'
    )
    policy, session = exported(toys.Seam, net=written(text), distribution="von_mises")
    obs = np.float32([[-1], [0], [2]])
    assert np.allclose(session.run(None, {"obs": obs})[0], policy.act(obs), atol=1e-5)
