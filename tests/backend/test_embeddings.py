"""Tests Embed layers on integer observations."""

import numpy as np
import pytest
from gymnasium import spaces

import caffepg
from tests import toys
from tests.helpers import INPUT, dense, layer, randomize, refused, written


def embed(name="table", bottom="obs", rows=5):
    fillers = 'weight_filler { type: "xavier" }'
    return layer(
        name, "Embed", bottom, more=f"embed_param {{ input_dim: {rows} num_output: 3 {fillers} }}"
    )


NET = INPUT + embed() + dense("logits", "table")


def agent_on(space, text=NET, **options):
    env = toys.Random(observation_space=space)
    return caffepg.Agent(env, outputs=("policy",), net=written(text), **options)


@pytest.mark.parametrize(
    "space, obs, indices",
    [
        (spaces.Discrete(5), 4, [4]),
        (spaces.Discrete(5, start=-2), -1, [1]),
        (spaces.MultiDiscrete([2, 5]), [1, 3], [1, 3]),
        (spaces.Box(1, 4, (2, 2), np.uint8), [[1, 4], [2, 2]], [1, 4, 2, 2]),
        (spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(1)]), (0, [1]), [0, 1]),
    ],
    ids=str,
)
def test_embed_looks_up_the_observation_which_is_never_normalised(space, obs, indices):
    with agent_on(space) as agent:
        randomize(agent.policy)
        rollout = agent.collect(20)
        expected = agent.log_probs(rollout)
        agent.save("run")
    policy = caffepg.load("run")
    w = policy.params()
    logits = w["logits.0"] @ (w["table.0"][indices] + w["table.1"]).ravel() + w["logits.1"]
    assert np.allclose(policy.probs(obs), np.exp(logits) / np.exp(logits).sum(), atol=1e-6)
    assert np.allclose(policy.log_prob(rollout.obs, rollout.actions), expected, atol=1e-6)


@pytest.mark.parametrize("obs", [[5], [-1], [1.5]])
def test_a_value_outside_the_space_never_reaches_caffe(obs):
    with agent_on(spaces.Box(0, 4, (1,), int)) as agent, refused(f"{obs[0]} is not one of its"):
        agent.policy.act(obs)


def test_each_table_needs_rows_for_its_own_column_alone():
    split = INPUT + layer("split", "Slice", "obs", "a", 'top: "b"') + embed("of_a", "a", 2)
    rest = layer("both", "Concat", "of_a", more='bottom: "of_b"') + dense("logits", "both")
    agent_on(spaces.MultiDiscrete([2, 5]), split + embed("of_b", "b", 5) + rest).close()
    with refused("layer 'of_b'", "at least 5, and it is 4"):
        agent_on(spaces.MultiDiscrete([2, 5]), split + embed("of_b", "b", 4) + rest)


@pytest.mark.parametrize(
    "space, text, words",
    [
        (spaces.Box(0, 4, (1,)), NET, "Box of integers"),
        (spaces.Box(-1, 4, (1,), int), NET, "from 0 up"),
        (spaces.Box(0, np.inf, (1,), int), NET, "with bounds"),
        (spaces.Box(0, 255, (4, 4), np.uint8), NET, "at least 256"),
        (
            spaces.Discrete(5),
            INPUT + dense("fc", "obs") + embed(bottom="fc") + dense("logits", "table"),
            "through the InnerProduct layer 'fc'",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_refused(space, text, words):
    with refused(words):
        agent_on(space, text)
