import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import hypothesis
import numpy as np
import pytest

import caffepg
from caffepg import CaffePGError
from caffepg.agent import build
from caffepg.config.options import switched_off
from caffepg.training.opening import new_run

ROOT = Path(__file__).resolve().parent.parent
ENVIRON = {**os.environ, "PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"}
ENVIRON.pop("PYTHONDONTWRITEBYTECODE", None)  # Each command would compile the package again.
CAFFEPG = [sys.executable, "-m", "caffepg"]
QUICK_EXAMPLES = 50
# With these options the net sees the env's own numbers, as a closed form or a reference does.
UNSCALED = switched_off(caffepg.Settings)

HAS_PYCAFFE = importlib.util.find_spec("caffe") is not None
needs_pycaffe = pytest.mark.skipif(not HAS_PYCAFFE, reason="this Python has no pycaffe")

INPUT = 'layer { name: "obs" type: "Input" top: "obs" input_param { shape { dim: 20 dim: 1 } } }\n'


class Lazy:
    """Stands for a module until a test uses it. Once PyTorch is loaded, every fork is slower."""

    def __init__(self, name):
        if not importlib.util.find_spec(name.partition(".")[0]):
            pytest.skip(f"{name} is not installed", allow_module_level=True)
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith(("_", "pytest")):  # pytest looks for these while it collects.
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


def examples(count):
    """The examples of a property-based test: `count`, or more with --hypothesis-profile."""
    return count * hypothesis.settings().max_examples // QUICK_EXAMPLES


def dense(name, bottom, size=4, more=""):
    return (
        f'layer {{ name: "{name}" type: "InnerProduct" bottom: "{bottom}" top: "{name}" {more}\n'
        f'  inner_product_param {{ num_output: {size} weight_filler {{ type: "xavier" }} }} }}\n'
    )


def layer(name, kind, bottom, top=None, more=""):
    wiring = f'bottom: "{bottom}" top: "{top or name}"'
    return f'layer {{ name: "{name}" type: "{kind}" {wiring} {more} }}\n'


def recurrent_text(kind="LSTM", units=8):
    """As Caffe's own examples have it: 5 steps of 3 streams, and `axis: 2` after them."""
    fillers = 'weight_filler { type: "xavier" }'
    text = (
        'input: "data" input_shape { dim: 5 dim: 3 dim: 1 }\n'
        'input: "clip" input_shape { dim: 5 dim: 3 }\n'
    )
    settings = f'bottom: "clip" recurrent_param {{ num_output: {units} {fillers} }}'
    text += layer("memory", kind, "data", more=settings)
    for name in ("logits", "mean", "value"):
        settings = f"inner_product_param {{ axis: 2 num_output: 1 {fillers} }}"
        text += layer(name, "InnerProduct", "memory", more=settings)
    return text


def net_text(middle="", last="fc"):
    """obs, a layer fc on lines 2 and 3, `middle` from line 4 on, and the outputs from `last`."""
    return INPUT + dense("fc", "obs") + middle + dense("logits", last) + dense("value", last)


def written(text, name="net.prototxt"):
    path = Path(name).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def refused(*words):
    """Expects a CaffePGError whose message holds each of these patterns."""
    return pytest.raises(CaffePGError, match="(?s)" + "".join(f"(?=.*{word})" for word in words))


def settings_of(algorithm, env, options, config=None, preset=True):
    """The settings that `train` would have."""
    return build.settings_of(new_run(algorithm, env, options, config, preset).sources)


def caches_of(function):
    """The recordings of a function with `caffepg.jit`, for each object that it was a method of."""
    return list(function.recordings.by_owner.values())


def is_replayed(function):
    caches = caches_of(function)
    return bool(caches) and all(cache.replays and not cache.problem for cache in caches)


def same_bits(one, other):
    """Whether two results have the same structure, types and bits. All NaNs count as one."""
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return list(one) == list(other) and same_bits([*one.values()], [*other.values()])
    if isinstance(one, (list, tuple)):
        return len(one) == len(other) and all(map(same_bits, one, other))
    if one is None or isinstance(one, str):
        return one == other
    one, other = np.asarray(one), np.asarray(other)
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    is_number = one == one
    return np.array_equal(is_number, other == other) and (
        one[is_number].tobytes() == other[is_number].tobytes()
    )


def same_weights(one, other):
    ours, theirs = one.params(), other.params()
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[k], theirs[k]) for k in ours)


def untimed(metrics):
    clocks = ("time/fps", "time/time_elapsed")
    return [{key: value for key, value in row.items() if key not in clocks} for row in metrics]


def shell(*command, status=0, **options):
    options = {"env": ENVIRON, "timeout": 120, **options}
    result = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, **options
    )
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def start(*command):
    words = [str(word) for word in command]
    return subprocess.Popen(words, env=ENVIRON, stderr=subprocess.PIPE, text=True)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)


def rows_written(run):
    path = Path(run, "metrics.csv")
    return path.read_text().count("\n") - 1 if path.exists() else 0


def children_of(pid):
    """Without multiprocessing's resource tracker, which stays once any process was spawned."""
    children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return [n for n in children if "resource_tracker" not in Path(f"/proc/{n}/cmdline").read_text()]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays.values()]).astype(float)


def gradient(agent, samples, weights, targets=None, **more):
    """Of one epoch without a step, as one vector."""
    agent.clear_gradients()
    for batch in agent.batches(samples):
        own_targets = None if targets is None else targets[batch.rows]
        batch.backward(weights[batch.rows], own_targets, **{"divisor": len(samples), **more})
    return flat(agent.gradients())


def gradient_of_update(trainer, rollout=None):
    """What an algorithm's own update hands to the solver, perhaps for a rollout made for it."""
    agent = trainer.agent
    collect = agent.collect if rollout is None else mock.Mock(return_value=rollout)
    with mock.patch.multiple(agent, step=mock.Mock(), collect=collect):
        trainer.algorithm.update(agent)
    return flat(agent.gradients())


def randomize(policy, scale=0.3):
    rng = np.random.default_rng(1)
    policy.set_params({k: scale * rng.normal(size=v.shape) for k, v in policy.params().items()})


def distance(ours, reference):
    return np.linalg.norm(ours - reference) / np.linalg.norm(reference)
