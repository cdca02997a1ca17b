"""The method of Erik Gärtner's post "Implementing Policy Gradients in Caffe", in bare pycaffe.

    scripts/run python scripts/post.py

The task: a point starts anywhere in [-1, 1], each action moves it 0.1 left or right, and it loses
its distance from 0 at every step. docs/post.md walks through this file.
"""

import os
from pathlib import Path

os.environ.setdefault("GLOG_minloglevel", "2")

import caffe
import numpy as np

NET = Path(__file__).resolve().parent.parent / "prototxt" / "nets" / "post.prototxt"
BATCH, STEPS, RATE = 20, 15, 0.002
SLOTS = np.arange(BATCH)


def play(net: caffe.Net, rng: np.random.Generator) -> list:
    """Problem 3, the fixed batch: each of its 20 slots holds a trajectory of its own."""
    x, steps = rng.uniform(-1, 1, BATCH), []
    for _ in range(STEPS):
        net.blobs["obs"].data[:, 0] = x
        probs = net.forward(end="probs")["probs"]
        actions = (rng.random(BATCH) < probs[:, 1]).astype(int)
        moved = x + np.where(actions == 1, 0.1, -0.1)
        steps.append((x, actions, -np.abs(moved)))
        x = moved
    return [np.array(column) for column in zip(*steps)]


def learn(net: caffe.Net, states: np.ndarray, actions: np.ndarray, advantages: np.ndarray) -> None:
    """Problem 1, advantages come late: the stored states go through the net a second time."""
    net.clear_param_diffs()  # from here on, the batches' gradients add up
    for t in range(STEPS):
        net.blobs["obs"].data[:, 0] = states[t]
        # Problem 2, no indexing in the graph: a mask picks out the action that each row took.
        mask = net.blobs["advantage_mask"].data
        mask[...] = 0
        mask[SLOTS, actions[t]] = advantages[t]
        net.forward()
        net.backward()
    for blobs in net.params.values():
        for blob in blobs:
            blob.data[...] -= RATE * blob.diff


def main() -> None:
    caffe.set_random_seed(0)
    net, rng = caffe.Net(str(NET), caffe.TRAIN), np.random.default_rng(0)
    for update in range(201):
        states, actions, rewards = play(net, rng)
        to_go = rewards[::-1].cumsum(axis=0)[::-1]
        learn(net, states, actions, to_go - to_go.mean(axis=1, keepdims=True))
        if update % 40 == 0:
            print(f"update {update:3}: mean return {to_go[0].mean():.2f}")


if __name__ == "__main__":
    main()
