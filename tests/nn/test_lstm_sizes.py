"""Tests the options lstm_hidden_size and n_lstm_layers."""

import json
from pathlib import Path

import numpy as np
import pytest

import caffepg
from caffepg import cli
from tests.helpers import randomize, recurrent_text, refused, same_weights, written


def hidden_shapes(policy):
    """Return the shape of each LSTM's matrix for its own output."""
    return [w.shape for name, w in policy.params().items() if name.endswith(".2")]


def test_a_stack_trains_exports_and_is_inherited_by_a_fine_tune(train):
    run = train(net="lstm", lstm_hidden_size=5, n_lstm_layers=2, steps=1)
    assert hidden_shapes(run.policy) == [(20, 5)] * 4
    tuned = train(start_from=run.path, learning_rate=0, steps=1)
    assert same_weights(tuned.policy, run.policy)
    assert cli.main(["export", str(run.path), "--out", "out"]) == 0
    assert json.loads(Path("out/manifest.json").read_text())["inputs"][1]["shape"] == [1, 20]


def test_a_stack_computes_what_pytorchs_lstm_does():
    torch = pytest.importorskip("torch")
    sizes = {"lstm_hidden_size": 5, "n_lstm_layers": 2, "net_arch": []}
    with caffepg.Agent("tests.toys:Sign-v0", net="lstm", **sizes) as agent:
        policy = agent.policy
    randomize(policy, scale=1)
    params, lstm = policy.params(), torch.nn.LSTM(1, 5, num_layers=2)
    for number, layer in enumerate(["pi_lstm1", "pi_lstm"]):
        for index, name in enumerate(["weight_ih", "bias_ih", "weight_hh"]):
            i, f, o, g = np.split(params[f"{layer}.{index}"], 4)
            getattr(lstm, f"{name}_l{number}").data = torch.tensor(np.concatenate([i, f, g, o]))
        getattr(lstm, f"bias_hh_l{number}").data.zero_()
    steps, state = np.float32([[0.5], [-1], [2]]), None
    logits = lstm(torch.tensor(steps))[0].detach().numpy() @ params["logits.0"].T
    for obs, expected in zip(steps, logits + params["logits.1"]):
        probs = np.exp(expected) / np.exp(expected).sum()
        assert np.allclose(policy.probs(obs, state=state), probs, atol=1e-5)
        copied = policy.to_torch()(obs, state)["logits"].detach()
        assert np.allclose(copied, expected, atol=1e-5)
        state = policy.step(obs, state)[1]


def test_the_default_sizes_give_the_shipped_net():
    with caffepg.Agent("tests.toys:Sign-v0", net="lstm") as plain:
        sizes = {"lstm_hidden_size": 64, "n_lstm_layers": 1}
        with caffepg.Agent("tests.toys:Sign-v0", net="lstm", **sizes) as sized:
            assert same_weights(plain.policy, sized.policy)


def test_the_sizes_are_refused_for_any_other_net(train):
    with refused("for the shipped net lstm, and the net is separate"):
        train(lstm_hidden_size=8)
    with refused("for the shipped net lstm"):
        train(net=written(recurrent_text()), n_lstm_layers=2)
