"""Tests the C export as a user's program does: it is compiled, and then plays whole episodes."""

import ctypes
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import caffepg
from caffepg import cli
from caffepg.interop.export import export, plain_c
from caffepg.spaces.structure import leaf_values, leaves
from tests import toys
from tests.helpers import (
    INPUT,
    ROOT,
    dense,
    layer,
    randomize,
    recurrent_text,
    refused,
    shell,
    written,
)

pytest.importorskip("emx_onnx_cgen")

OUT = Path("out")
STRICT = ["cc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wdouble-promotion", "-Werror"]
BOX = spaces.Box(-3, 3, (3,))
PICTURE = spaces.Box(0, 255, (6, 7, 3), np.uint8)
PARTS = spaces.Dict(
    aim=spaces.Box(-1, 2, (2,)),
    gears=spaces.MultiDiscrete([3, 2], start=[-1, 5]),
    stop=spaces.MultiBinary(2),
)
# These keys are a keyword in two cases, the end of a comment, not ASCII, and an output's name.
KEYS = ["int", "Int", "*/ #error ??/", "速度", "action"]
ODD_KEYS = spaces.Dict([(key, BOX) for key in KEYS])
CONVOLUTION = 'convolution_param { num_output: 2 kernel_size: 3 weight_filler { type: "xavier" } }'
KEYED_CNN = (
    'input: "eye" input: "gear"\n'
    + layer("bytes", "Power", "eye", more="power_param { scale: 0.004 }")
    + layer("conv", "Convolution", "bytes", more=CONVOLUTION)
    + layer("relu", "ReLU", "conv")
    + layer("pool", "Pooling", "relu", more="pooling_param { kernel_size: 2 stride: 2 }")
    + layer("flat", "Flatten", "pool")
    + layer("both", "Concat", "flat", more='bottom: "gear"')
    + dense("mean", "both")
)
ODD_NET = (
    'name: "*/ #error"\n'
    + "".join(f'input: "{key}"\n' for key in KEYS)
    + layer("*/ #error", "Concat", KEYS[0], more=f"bottom: {KEYS[1:]}")
    + dense("logits", "*/ #error")
)
CASES = {
    "MLP": (BOX, spaces.Discrete(4, start=-1), {"net_arch": [8], "normalize_obs": True}),
    "LSTM": (BOX, BOX, {"net": recurrent_text(), "squash": True}),
    "convolution in a Dict": (
        spaces.Dict(eye=PICTURE, gear=spaces.Discrete(3)),
        spaces.Box(-9, 9, (2, 2)),
        {"net": KEYED_CNN},
    ),
    "Dict actions": (
        spaces.Dict(gear=spaces.Discrete(3), speed=BOX),
        PARTS,
        {"net_arch": [8], "distribution": {"aim": "von_mises", "stop": "bernoulli"}},
    ),
    "odd keys": (ODD_KEYS, spaces.Discrete(3), {"net": ODD_NET}),
}


def policy_on(env, **options):
    if "net" in options:
        options["net"] = written(options["net"])
    with caffepg.Agent(env, outputs=["policy"], **options) as agent:
        agent.collect(3)
    randomize(agent.policy, 0.7)
    return agent.policy


@pytest.fixture
def small():
    return policy_on(toys.Sign, net=INPUT + dense("logits", "obs"))


def library(folder):
    shell(*STRICT, "-shared", "-fPIC", folder / "policy.c", "-lm", "-o", folder / "policy.so")
    return ctypes.CDLL(str(folder.resolve() / "policy.so"))


def call(function, *arrays):
    return function(*(x if x is None else x.ctypes.data_as(ctypes.c_void_p) for x in arrays))


def flat(space, value):
    return np.concatenate([np.ravel(part) for part in leaf_values(space, value)], dtype=np.float32)


@pytest.mark.parametrize("obs_space, action_space, options", CASES.values(), ids=CASES)
def test_the_c_acts_as_the_policy_does_over_whole_episodes(obs_space, action_space, options):
    env = toys.Random(observation_space=obs_space, action_space=action_space, reward=lambda _: 0)
    policy = policy_on(env, **options)
    export(policy, OUT, c=True)
    code, manifest = library(OUT), json.loads((OUT / "manifest.json").read_text())
    assert code.policy_self_test() == 0
    sizes = dict(re.findall(r"#define POLICY_(\w+) (\d+)", (OUT / "policy.h").read_text()))
    action, choices, mask_size, state_size = (
        int(sizes.get(name, 0)) for name in ("ACTION_SIZE", "CHOICES", "MASK_SIZE", "STATE_IN_SIZE")
    )
    action, choices = np.zeros(action, np.float32), np.zeros(choices, np.intc)
    keys = [entry["key"] for entry in manifest["inputs"] if "key" in entry]
    parts = manifest["outputs"][0]["parts"]
    rng, seen = np.random.default_rng(0), set()

    for seed in range(4):
        (obs, _), state, over = env.reset(seed=seed), None, False
        memory = [np.zeros(state_size, np.float32)] * bool(state_size)  # It is updated in place.
        while not over:
            inputs = [flat(obs_space[key], obs[key]) for key in keys] or [flat(obs_space, obs)]
            call(code.policy_forward, *inputs, *memory, action, *memory)
            mask = None
            if mask_size and seed:  # One choice of each entry is forbidden.
                entries = [size for part in parts for size in part.get("sizes", [])]
                mask = np.concatenate([rng.permutation(size) > 0 for size in entries])
            assert not mask_size or call(code.policy_pick, action, mask, choices) == 0
            expected, state = policy.step(obs, state, action_mask=mask)
            picked = iter(choices)
            values = leaf_values(action_space, expected)
            for part, space, value in zip(parts, leaves(action_space), values):
                if isinstance(space, spaces.Box):
                    assert_allclose(action[slice(*part["columns"])], value.ravel(), atol=1e-4)
                else:
                    assert_array_equal([next(picked) for _ in part["sizes"]], np.ravel(value))
            seen.add(flat(action_space, expected).tobytes())
            obs, _, terminated, truncated, _ = env.step(expected)
            over = terminated or truncated
    assert len(seen) > 2


PROGRAM = """
#include <math.h>
#include <stdio.h>
#include "left/policy.h"
#include "right/policy.h"

int main(void) {
    const float obs[LEFT_OBS_SIZE] = {0.5f}, broken[] = {NAN, NAN};
    const unsigned char nothing[LEFT_MASK_SIZE] = {0};
    float scores[LEFT_ACTION_SIZE], aim[RIGHT_ACTION_SIZE];
    int choice;
    left_forward(obs, scores);
    right_forward(obs, aim);
    printf("%f %f", (double)(scores[1] - scores[0]), (double)aim[0]);
    if (left_pick(scores, nothing, &choice) != -1) return 2;
    if (left_pick(broken, NULL, &choice) != -1) return 3;
    return left_self_test() || right_self_test();
}
"""


def test_two_policies_link_into_one_program_that_needs_no_heap(small, train):
    run = train(env=toys.Aim, net_arch=[4], squash=True, steps=1)
    export(small, Path("left"), c=True, c_prefix="left")
    assert cli.main(["export", str(run.path), "--out", "right", "--c", "--c-prefix", "right"]) == 0
    sources = [written(PROGRAM, "main.c"), "left/policy.c", "right/policy.c"]
    shell(*STRICT, *sources, "-lm", "-o", "both")
    expected = [*np.diff(np.log(small.probs([0.5]))), *run.policy.act([0.5])]
    assert list(map(float, shell("./both").stdout.split())) == pytest.approx(expected, abs=1e-5)

    shell(*STRICT, "-c", "-fno-stack-protector", "right/policy.c")
    symbols = [line.split()[-2:] for line in shell("nm", "policy.o").stdout.splitlines()]
    names = {kind: {name for other, name in symbols if other == kind} for kind, _ in symbols}
    assert names.keys() == set("UTtr")  # There is no writable data, and the rest is static.
    assert names["T"] == {"right_forward", "right_self_test"}
    assert names["U"] <= {"tanhf", "fmaxf", "memcpy"}


def test_the_program_in_the_docs_obeys_its_mask():
    policy = policy_on("CartPole-v1", net=INPUT + dense("logits", "obs"))
    policy.set_params({"logits.1": [9, 0]})
    export(policy, OUT, c=True)
    (program,) = re.findall(
        r"```c\n(.*?)```", (ROOT / "docs/how-to/export.md").read_text(), re.DOTALL
    )
    shell(*STRICT, "-I", OUT, written(program, "main.c"), OUT / "policy.c", "-lm")
    assert shell("./a.out").stdout == "1\n"


def with_a_wrong_weight(source, weight):
    changed = re.sub(r"-?0x1\.\w+p[-+]\d+f", weight, source, count=1)
    assert changed != source
    return changed


@pytest.mark.parametrize("weight", ["0.125f", "NAN"])
def test_the_self_test_and_the_exports_check_catch_a_wrong_weight(small, monkeypatch, weight):
    export(small, OUT, c=True)
    written(with_a_wrong_weight((OUT / "policy.c").read_text(), weight), OUT / "policy.c")
    assert library(OUT).policy_self_test() > 0

    net = plain_c._net
    monkeypatch.setattr(plain_c, "_net", lambda *given: with_a_wrong_weight(net(*given), weight))
    with refused("policy.c gives .* where the policy has", "nothing was written"):
        export(small, Path("other"), c=True)
    assert not Path("other").exists()


def test_without_a_compiler_the_c_is_said_to_be_unchecked(small, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert {"policy.h", "policy.c"} < {path.name for path in export(small, OUT, c=True)}
    assert "policy.c was not checked" in caplog.text
    export(small, OUT)
    assert not list(OUT.glob("policy.*"))


@pytest.mark.parametrize("prefix", ["", "2nd", "my-policy", "é", "a\n", None])
def test_a_prefix_that_is_no_identifier_is_refused(small, prefix):
    with refused("C prefix"):
        export(small, OUT, c=True, c_prefix=prefix)


def test_without_the_generator_the_extra_is_named(small, monkeypatch):
    monkeypatch.setitem(sys.modules, "emx_onnx_cgen.compiler", None)
    monkeypatch.setattr(plain_c, "_generator", plain_c._generator.__wrapped__)
    with refused(r"\[c\]"):
        export(small, OUT, c=True)
