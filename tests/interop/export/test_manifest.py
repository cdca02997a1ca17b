"""Tests that the manifest tells enough to use an export, and that the C++ example works."""

import json
import re
import sys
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
from tests.helpers import ENVIRON, ROOT, dense, layer, randomize, shell, written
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


WARM = spaces.Box(np.float32([2, -1, -6]), np.float32([6, 1, -3]))
ZERO_PADDED = {"FrameStackObservation": {"stack_size": 3, "padding_type": "zero"}}


def policy_on(space, **options):
    return caffepg.Agent(lambda: toys.Random(observation_space=space), **options).policy


@pytest.mark.parametrize(
    "space, wrapper, oldest",
    [
        (WARM, ZERO_PADDED, lambda obs: obs[0].tolist()),
        (
            spaces.Dict(heat=WARM, gear=spaces.Discrete(3, start=1)),
            ZERO_PADDED,
            lambda obs: {key: frames[0].tolist() for key, frames in obs.items()},
        ),
        (
            WARM,
            {"caffepg.envs.stacking.JoinedFrames": {"stack_size": 2, "axis": -1}},
            lambda obs: obs[:3].tolist(),
        ),
    ],
    ids=["Box", "Dict", "joined"],
)
def test_the_padding_is_what_the_policy_saw_where_a_space_excludes_zero(space, wrapper, oldest):
    policy = policy_on(space, wrappers=[wrapper])
    obs, _ = (
        policy.env_source.for_evaluation(lambda: toys.Random(observation_space=space))
        .make()
        .reset(seed=0)
    )
    stated = manifest_of(policy)["frame_stack"]["padding_at_reset"]
    assert ([0, 0, 0] if stated == "zeros" else stated) == oldest(obs)


SENSORS = spaces.Box(100, 200, (4,))


@pytest.mark.parametrize(
    "space, normalize",
    [
        (SENSORS, False),
        (spaces.Box(1000, np.inf, (4,)), False),
        (spaces.Box(-np.inf, -50, (4,)), False),
        (spaces.Tuple([spaces.Discrete(2), SENSORS]), True),
    ],
    ids=["bounded", "above", "below", "normalised in a Tuple"],
)
def test_the_examples_catch_a_port_that_swaps_two_columns_or_ignores_its_input(space, normalize):
    options = {"net": written('input: "obs"\n' + dense("logits", "obs")), "outputs": ["policy"]}
    env = toys.Random(observation_space=space)
    with caffepg.Agent(env, normalize_obs=normalize, **options) as agent:
        agent.collect(20)
    examples = manifest_of(agent.policy)["examples"]

    def passes(change):
        batch = np.concatenate([np.float32(example["inputs"]["obs"]) for example in examples])
        found = readers.in_onnxruntime(OUT, {"obs": change(batch)})
        expected = np.concatenate([example["outputs"]["action"] for example in examples])
        return np.abs(found - expected).max() <= examples[0]["tolerance"]

    assert passes(lambda obs: obs)
    assert not passes(lambda obs: np.hstack([obs[:, :-2], obs[:, :-3:-1]]))
    assert not passes(lambda obs: obs[[0] * len(obs)])


def test_examples_that_cannot_differ_come_with_a_warning(caplog):
    policy = policy_on(SENSORS)
    randomize(policy, 0)
    export(policy, OUT)
    assert "the same output for all 64" in caplog.text


def test_keys_may_have_the_names_of_the_exports_own_blobs():
    keys = ["action", "obs_action", "state_in", "state_out"]
    space = spaces.Dict({key: spaces.Box(-1, 1, (2,)) for key in keys})
    text = "".join(f'input: "{key}"\n' for key in keys)
    text += layer("all", "Concat", "action", more=f"bottom: {keys[1:]}") + dense("logits", "all")
    policy = policy_on(space, net=written(text), outputs=["policy"])
    manifest = manifest_of(policy)
    assert [entry["name"] for entry in manifest["outputs"]] == ["action"]
    obs = dict(zip(keys, np.random.default_rng(0).uniform(-1, 1, (4, 5, 2)).astype(np.float32)))
    batch = {entry["name"]: obs[entry["key"]] for entry in manifest["inputs"]}
    for scores in readers.outputs(OUT, batch):
        assert np.diff(scores) == pytest.approx(np.diff(np.log(policy.probs(obs))), abs=1e-5)


@pytest.mark.binding  # Each binding has its own installation of Caffe to link.
def test_the_cpp_example_builds_as_the_docs_say_and_carries_the_state(train):
    policy = train("ppo", toys.Aim, net="lstm", squash=True).policy
    manifest = manifest_of(policy)
    assert [entry["name"] for entry in manifest["inputs"]] == ["obs", "state_in"]
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/how-to/export.md").read_text(), re.DOTALL)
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


class Authorized(gym.Wrapper):
    def __init__(self, env, password, pin):
        super().__init__(env)


def test_an_export_holds_no_argument_of_a_users_env_or_wrapper(train):
    own = f"{__name__}:Authorized"
    wrappers = [{own: {"password": "open sesame", "pin": 90210417}}]
    wrappers.append({"ClipReward": {"max_reward": 2}})
    run = train(env_kwargs={"token": "made-up-token"}, wrappers=wrappers)
    for path in export(run, OUT, onnx=True, c=sys.version_info >= (3, 10)):
        assert not re.search(rb"made-up-token|open sesame|90210417", path.read_bytes()), path
    manifest = json.loads((OUT / "manifest.json").read_text())
    assert manifest["env_kwarg_names"] == ["token"]
    assert manifest["wrappers_not_inside"] == [{own: ["password", "pin"]}, wrappers[1]]
