"""Tests that the manifest tells enough to use an export, and that the C++ example works."""

import json
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import pytest
from gymnasium import spaces

import caffepg
from caffepg.backend import runtime
from caffepg.interop.export import export
from tests import toys
from tests.helpers import ENVIRON, ROOT, randomize, shell
from tests.interop.export import readers

OUT = Path("out")


def manifest_of(policy):
    randomize(policy)
    export(policy, OUT, onnx=True)

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((OUT / "manifest.json").read_text(), parse_constant=refuse)


@pytest.mark.parametrize(
    "options",
    [
        {"frame_stack": 3},
        {"wrappers": [{"FrameStackObservation": {"stack_size": 2, "padding_type": "zero"}}]},
    ],
    ids=["reset", "zero"],
)
def test_a_port_that_follows_the_manifest_scores_as_the_policy_does(train, options):
    policy = train("ppo", "CartPole-v1", normalize_obs=True, **options).policy
    manifest = manifest_of(policy)
    stack, (given,), (action,) = (manifest[key] for key in ("frame_stack", "inputs", "outputs"))
    assert given["shape"] == [1, stack["frames"], 4] and stack["order"].startswith("oldest first")
    assert manifest["wrappers_not_inside"] == options.get("wrappers", [])

    env, total, over = gym.make(manifest["env"]), 0, False
    obs, _ = env.reset(seed=0)
    padding = {"zeros": 0 * obs, "copies of the episode's first frame": obs}
    frames = [padding[stack["padding_at_reset"]]] * stack["frames"]
    while not over:
        frames = [*frames[1:], obs]
        scores = readers.in_onnxruntime(OUT, {given["name"]: np.float32([frames])})
        expected = np.log(policy.probs(frames))
        assert np.diff(scores[0]) == pytest.approx(np.diff(expected), abs=1e-4)
        obs, reward, over, _, _ = env.step(scores.argmax() + action["parts"][0]["starts"][0])
        total += reward
    assert total == caffepg.evaluate(policy, "CartPole-v1", 1)[0]


@pytest.mark.binding
def test_the_manifest_has_the_order_of_keys_and_examples_that_hold_everywhere(train):
    space = spaces.Dict([("z", spaces.Discrete(3)), ("a", spaces.Box(-np.inf, np.inf, (2,)))])

    def env():
        return toys.Random(
            observation_space=space, action_space=toys.Parts.action_space, reward=len
        )

    manifest = manifest_of(train(env=env).policy)
    parts = [(part["key"], part["columns"]) for part in manifest["inputs"][0]["parts"]]
    assert parts == [(["z"], [0, 1]), (["a"], [1, 3])]
    parts = [(part["key"], part["columns"]) for part in manifest["outputs"][0]["parts"]]
    assert parts == [(["aim"], [0, 2]), (["pick"], [2, 5]), (["stop"], [5, 7])]
    assert len(manifest["examples"]) == 3
    for example in manifest["examples"]:
        for found in readers.outputs(OUT, {"obs": np.float32(example["inputs"]["obs"])}):
            assert np.abs(found - example["outputs"]["action"]).max() < example["tolerance"] < 0.01
    (entry,) = onnx.load(str(OUT / "policy.onnx")).metadata_props
    assert json.loads(entry.value) == manifest


@pytest.mark.binding  # Each binding has its own installation of Caffe to link.
def test_the_cpp_example_builds_as_the_docs_say_and_carries_the_state(train):
    policy = train("ppo", toys.Aim, net="lstm", squash=True).policy
    manifest = manifest_of(policy)
    assert [entry["name"] for entry in manifest["inputs"]] == ["obs", "state_in"]
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "runs.md").read_text(), re.DOTALL)
    (command,) = [block for block in blocks if "run_export.cpp" in block]
    for folder in ("examples", "caffepg"):
        Path(folder).symlink_to(ROOT / folder)
    environ = {**ENVIRON, "CAFFE": str(runtime.caffe().home)}
    shell("bash", "-ec", command, env=environ)

    observations, expected, state = [0.5, -1.0, 0.25], [], None
    for obs in observations:
        action, state = policy.step([obs], state)
        expected += action.tolist()
    printed = shell("./run_export", OUT, input=" ".join(map(str, observations))).stdout
    assert list(map(float, printed.split())) == pytest.approx(expected, abs=1e-4)
