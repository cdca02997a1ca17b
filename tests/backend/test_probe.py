"""What is built without a trial in a child process passes such a trial."""

import os
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffepg
from caffepg.backend import probe
from caffepg.backend.prototxt import spec
from caffepg.backend.runtime import proto
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import HAS_PYCAFFE, examples, refused, written

pytestmark = pytest.mark.binding
MLPS = [name for name in spec.shipped("nets") if name not in ("lstm", "post") and "cnn" not in name]


@pytest.mark.parametrize("name", MLPS)
@settings(max_examples=examples(2))
@given(batch_size=st.integers(1, 300), width=st.integers(1, 40))
def test_a_shipped_mlp_has_the_shapes_and_the_behaviour_that_a_child_finds(name, batch_size, width):
    graph = spec.read_net(spec.shipped("nets")[name])
    graph = graph.bind(batch_size, dict.fromkeys(graph.inputs, (width,)))
    as_users = graph.copy()
    as_users.is_shipped = False
    outputs = [graph.layers[-1].top[0]]
    assert probe.shapes(graph) == probe.shapes(as_users)
    assert probe.behaviour(graph, outputs) == probe.behaviour(as_users, outputs)


@pytest.mark.parametrize(
    "net, options",
    [
        ("value", {"batch_size": 2**16, "shapes": {"vf_fc1": 2**16}}),
        ("value", {"shapes": {"obs": ()}}),
        ("post", {"shapes": {"advantage_mask": 7}}),
        ("nature_cnn", {"shapes": {"obs": (4, 5, 5)}}),
    ],
)
def test_a_shipped_net_in_a_shape_that_aborts_caffe_is_refused(net, options):
    with refused(f"{net}.prototxt"):
        caffepg.Network(net, **options)


@pytest.mark.skipif(HAS_PYCAFFE, reason="pycaffe writes a solver's state in a child")
def test_a_run_of_shipped_mlps_does_not_fork(train):
    train()  # The first use tries the tuned layers in a child.
    with mock.patch.object(os, "fork", side_effect=AssertionError):
        train("sac", toys.Aim, net_arch=[11])


def test_a_solvers_state_is_what_caffe_writes_as_a_snapshot():
    text = 'type: "Adam" momentum: 0.9 base_lr: 0.1 lr_policy: "multistep" gamma: 0.5 stepvalue: 1'
    with in_memory("a2c", toys.Sign, solver=written(text)) as trainer:
        for _ in range(3):
            trainer.update()
        solver = trainer.agent._learner.optimizer.solver
        solver._handle.snapshot()
        (file,) = Path().glob("*.solverstate")
        ours, caffes = map(proto().SolverState.FromString, (solver.state(), file.read_bytes()))
    assert (ours.iter, ours.current_step) == (caffes.iter, caffes.current_step) == (3, 1)
    assert list(ours.history) == list(caffes.history)
