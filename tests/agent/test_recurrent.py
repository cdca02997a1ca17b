"""Recurrent policies. tests/distributions/test_against_torch.py has their gradients."""

import pickle
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import caffepg
from caffepg.data.samplers import sequence_starts
from tests import toys
from tests.helpers import (
    INPUT,
    UNSCALED,
    dense,
    distance,
    gradient,
    layer,
    randomize,
    recurrent_text,
    refused,
    same_weights,
    written,
)

RAGGED = "tests.toys:Ragged-v0"
FILLED = 'recurrent_param { num_output: 8 weight_filler { type: "xavier" } %s }'


def stepped(policy, rollout):
    """Each whole episode's log-probabilities and values, through the policy's own methods."""
    found = []
    for start, length in zip(rollout.starts, rollout.lengths):
        state = None
        for obs, action in zip(rollout.obs[start:][:length], rollout.actions[start:]):
            found.append(
                (policy.log_prob(obs, action, state=state), policy.value(obs, state=state))
            )
            _, state = policy.step(obs, state)
    return np.transpose(found)


@pytest.mark.parametrize("algorithm", ["reinforce", "a2c", "ppo", "rloo", "grpo"])
def test_it_learns_what_only_memory_can(train, algorithm):
    options = {"steps": 8000, "n_envs": 16, "learning_rate": 0.01, "solver": "adam"}
    run = train(algorithm, "tests.toys:Recall-v0", net="lstm", **options, **UNSCALED)
    assert caffepg.evaluate(caffepg.load(run.path), toys.Recall).mean() == 1


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
@pytest.mark.parametrize("fast", [True, False])
def test_the_first_ratio_is_1_and_each_row_comes_once(fast, mode):
    env = RAGGED
    if mode:
        vector = gym.vector.SyncVectorEnv([toys.Ragged] * 3, autoreset_mode=mode)
        env = gym.vector.VectorWrapper(vector)
    options = {"n_envs": 3, "batch_size": 14, "sequence_length": 7, "normalize_obs": True}
    with caffepg.Agent(env, net="lstm", fast=fast, **options) as agent:
        for _ in range(3):
            randomize(agent.policy, 0.2 + agent.steps / 1000)
            rollout, rows = agent.collect(20), []
            old, (values, _) = agent.log_probs(rollout), agent.values(rollout)
            for batch in agent.batches(rollout):
                assert np.allclose(np.exp(batch.log_probs - old[batch.rows]), 1, atol=1e-5)
                assert np.allclose(batch.values, values[batch.rows], atol=1e-5)
                rows += batch.rows.tolist()
            assert sorted(rows) == list(range(len(rollout)))


@pytest.mark.parametrize("steps", [4, 5])  # the rollout's end cuts it, or a time limit does
def test_a_truncation_bootstraps_with_the_state_after_its_last_step(steps):
    with caffepg.Agent(toys.Counter(length=5, truncates=True), net="lstm", **UNSCALED) as agent:
        randomize(agent.policy)
        _, next_values = agent.values(agent.collect(steps))
        following, _ = agent.values(agent.collect(1))
    policy, state = agent.policy, None
    for t in range(steps):
        _, state = policy.step([t], state)
    expected = policy.value([steps], state=state)
    assert next_values[-1] == pytest.approx(expected, abs=1e-5)
    assert abs(expected - policy.value([steps], state=None)) > 0.01
    fresh = policy.value([0], state=None)
    assert following[0] == pytest.approx(expected if steps == 4 else fresh, abs=1e-5)


def test_other_weights_come_to_their_own_states():
    with caffepg.Agent(RAGGED, net=written(recurrent_text("RNN")), seed=1, **UNSCALED) as other:
        randomize(other.policy)
    with caffepg.Agent(RAGGED, net="lstm", **UNSCALED) as agent:
        rollout, before = agent.collect(), pickle.loads(pickle.dumps(agent.policy))
        randomize(agent.policy)
        for under, policy in [(None, agent.policy), (before.params(), before), (other.policy,) * 2]:
            ours = agent.log_probs(rollout, under=under), agent.values(rollout, under=under)[0]
            assert np.allclose(ours, stepped(policy, rollout), atol=1e-5)
        agent.collect(1)
        with refused("has whole episodes"):
            agent.log_probs(agent.collect(1), under=other.policy)


def test_padding_and_the_batch_size_change_no_gradient():
    found = []
    for options in [{"batch_size": 12}, {"batch_size": 600}, {"batch_size": 24, "fast": False}]:
        with caffepg.Agent(RAGGED, net="lstm", sequence_length=12, **options) as agent:
            randomize(agent.policy)
            rollout = agent.collect()
            weights, targets = np.random.default_rng(0).normal(size=(2, len(rollout)))
            found.append(gradient(agent, rollout, weights, targets, ent_coef=0.1))
    assert max(distance(other, found[0]) for other in found[1:]) < 1e-5


@given(st.lists(st.tuples(st.integers(1, 20), st.booleans()), min_size=1), st.integers(1, 9))
def test_sequences_hold_short_episodes_whole_and_never_skip_a_stored_state(pieces, steps):
    lengths, from_start = map(np.array, zip(*pieces))
    starts = lengths.cumsum() - lengths
    firsts = sequence_starts(
        SimpleNamespace(starts=starts, lengths=lengths, from_start=from_start), steps
    )
    sizes = np.diff(firsts, append=lengths.sum())
    assert firsts[0] == 0 and sizes.min() >= 1 and sizes.max() <= steps
    assert set(starts[~from_start]) <= set(firsts)
    for start, length in zip(starts, lengths):
        assert length > steps or not ((start < firsts) & (firsts < start + length)).any()


def test_step_takes_a_batch_and_serves_every_policy(train):
    policy, obs = train(net="lstm").policy, np.float32([[0.5], [-0.5]])
    _, states = policy.step(obs, None)
    states[1] = 0
    _, states = policy.step(obs, states)
    assert np.allclose(states[0], policy.step(obs[0], policy.step(obs[0])[1])[1], atol=1e-6)
    assert np.allclose(states[1], policy.step(obs[1])[1], atol=1e-6)
    plain = train().policy
    assert plain.step(obs[0]) == (plain.act(obs[0]), None)

    for words, misuse in [
        (r"policy.step\(obs, state\)", lambda: policy.act(obs)),
        ("give state=", lambda: policy.value(obs)),
        (r"state has shape \(2, 256\), not \(256,\)", lambda: policy.step(obs[0], states)),
        ("not recurrent", lambda: plain.step(obs, states)),
    ]:
        with refused(words):
            misuse()


@pytest.mark.parametrize("algorithm, options", [("ppo", {"n_steps": 7}), ("grpo", {"fast": False})])
def test_resume_is_exact(train, algorithm, options):
    options = {"net": "lstm", "steps": 150, **options}
    part = train(algorithm, RAGGED, callback=lambda row: row["time/iterations"] < 2, **options)
    assert same_weights(
        caffepg.resume(part.path).policy, train(algorithm, RAGGED, **options).policy
    )


def test_an_image_gets_a_cnn_in_front(train):
    assert {"obs/conv1.0", "pi_lstm.2"} <= train(env=toys.Square, net="lstm").policy.params().keys()


def shaped(name, *dims):
    shape = " ".join(f"dim: {dim}" for dim in dims)
    return INPUT.replace("obs", name).replace("dim: 20 dim: 1", shape)


def reshape(name, bottom, *dims):
    shape = " ".join(f"dim: {dim}" for dim in dims)
    return layer(name, "Reshape", bottom, more=f"reshape_param {{ shape {{ {shape} }} }}")


def lstm(bottom="data", more="", exposed=False):
    settings = FILLED % ("expose_hidden: true" * exposed)
    return layer("memory", "LSTM", bottom, more=f'bottom: "clip" {more} {settings}')


TIME_MAJOR = shaped("data", 5, 3, 1) + shaped("clip", 5, 3)
FIRST_STATE = shaped("h0", 1, 3, 8) + shaped("c0", 1, 3, 8)
EXPOSED = 'bottom: "h0" bottom: "c0" top: "hT" top: "cT"'
ROWS = reshape("rows", "memory", 15, 8) + dense("logits", "rows", 2)
SPELLINGS = {
    "rows, reshaped for it": shaped("obs", 15, 1)
    + shaped("marks", 15)
    + reshape("data", "obs", 5, 3, -1)
    + reshape("clip", "marks", 5, 3)
    + lstm()
    + reshape("rows", "memory", -1, 8)
    + dense("logits", "rows", 2),
    "an exposed state": TIME_MAJOR + FIRST_STATE + lstm(more=EXPOSED, exposed=True) + ROWS,
    "one step of one stream": shaped("data", 1, 1, 1)
    + shaped("clip", 1, 1)
    + lstm()
    + dense("logits", "memory", 2),
    "a data layer": 'layer { name: "d" type: "HDF5Data" top: "data" top: "clip" }\n'
    + lstm()
    + reshape("rows", "memory", -1, 8)
    + dense("logits", "rows", 2),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_of_one_net_is_that_net(name):
    found = []
    for text in (recurrent_text(), SPELLINGS[name]):
        with caffepg.Agent(RAGGED, outputs=("policy",), net=written(text)) as agent:
            randomize(agent.policy)
            rollout = agent.collect(9)
            found.append(gradient(agent, rollout, rollout.rewards))
    assert distance(*found) < 1e-6


def test_a_layer_in_place_on_its_top_leaves_the_state_alone():
    states = []
    for middle in ("", layer("relu", "ReLU", "memory", "memory")):
        net = written(TIME_MAJOR + lstm() + middle + ROWS)
        with caffepg.Agent(RAGGED, outputs=("policy",), net=net, fast=False) as agent:
            states.append(agent.policy.step([1.0])[1])
    assert np.array_equal(*states) and (states[0][:8] < 0).any()


@pytest.mark.parametrize(
    "text, words",
    [
        (TIME_MAJOR + shaped("s", 3, 2) + lstm(more='bottom: "s"') + ROWS, "static input"),
        (INPUT + layer("memory", "LSTM", "obs", more=FILLED % "") + ROWS, "needs 2 bottoms"),
        (
            TIME_MAJOR + FIRST_STATE + lstm(more=EXPOSED, exposed=True) + dense("logits", "hT"),
            "no g",
        ),
        (
            TIME_MAJOR
            + dense("h0", "data")
            + shaped("c0", 1, 3, 8)
            + lstm(more=EXPOSED, exposed=True)
            + ROWS,
            "'h0' must be an input",
        ),
        (TIME_MAJOR + lstm().replace('weight_filler { type: "xavier" }', "") + ROWS, "all zero"),
        (TIME_MAJOR + lstm().replace("num_output: 8", "") + ROWS, "needs a num_output"),
        (TIME_MAJOR + lstm().replace("num_output: 8", "num_output: 100000") + ROWS, "limit"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_a_net_that_is_refused(train, text, words):
    with refused("layer 'memory'", words):
        train("reinforce", net=written(text))


def test_a_runs_own_net_is_no_net_to_train(train):
    with refused("--from"):
        train(net=train(net="lstm").path / "net.prototxt")


def test_what_cannot_be_recurrent(train):
    net = written(TIME_MAJOR + lstm() + ROWS + dense("q", "rows") + dense("atom_logits", "rows"))
    for algorithm in ("qac", "c51"):
        for name in (net, "lstm"):
            with refused("is recurrent", "reinforce, a2c, ppo"):
                train(algorithm, net=name)
    with caffepg.Agent(RAGGED, net="lstm") as agent:
        with refused("replay buffer"):
            agent.replay_buffer(10)
        with refused("single samples"):
            agent.samples([[0.0]], [0])


def above_a_layer_that_learns(params):
    """Return a net whose LSTM has these `param` settings."""
    settings = 'inner_product_param { axis: 2 num_output: 4 weight_filler { type: "xavier" } }'
    below = layer("fc", "InnerProduct", "data", more=settings)
    memory = 'layer { name: "memory" type: "LSTM" bottom: '
    text = recurrent_text().replace(f'{memory}"data"', f'{below}{memory}"fc" {params}')
    return written(text)


@pytest.mark.parametrize("rates", [(0, 0, 0), (1, 0, 1)], ids=str)
def test_a_frozen_lstm_counts_in_the_clipped_norm_as_in_stock_caffe(train, rates):
    net = above_a_layer_that_learns("".join(f"param {{ lr_mult: {rate} }}" for rate in rates))
    options = {"net": net, "solver": "sgd", "learning_rate": 10, "max_grad_norm": 0.01, "steps": 1}
    tuned, stock = (train("a2c", fast=fast, **options).policy.params() for fast in (True, False))
    for name, expected in stock.items():
        assert tuned[name] == pytest.approx(expected, abs=1e-5), name


def test_trpo_does_not_move_a_frozen_lstm(train):
    net = above_a_layer_that_learns("param { lr_mult: 0 }" * 3)
    early, late = (train("trpo", net=net, steps=steps).policy.params() for steps in (64, 128))
    moved = {name.partition(".")[0] for name in early if (early[name] != late[name]).any()}
    assert moved == {"fc", "logits", "value"}
