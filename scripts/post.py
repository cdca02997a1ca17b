"""The method of Erik Gärtner's post "Implementing Policy Gradients in Caffe", in bare pycaffe.

    scripts/run python scripts/post.py

The task: a point starts anywhere in [-1, 1], each action moves it 0.1 left or right, and it loses
its distance from 0 at every step. It is learnt twice from the same seed: with the post's update,
and with the one that the post wished for. docs/explanation/post.md explains this file.
"""

import argparse
import os
import tempfile
from pathlib import Path
from typing import Callable

os.environ.setdefault("GLOG_minloglevel", "2")

import caffe
import numpy as np

NET = Path(__file__).resolve().parent.parent / "prototxt" / "nets" / "post.prototxt"
BATCH, STEPS, RATE, ROLLOUTS = 20, 15, 0.002, 201
SLOTS = np.arange(BATCH)


def play(net: caffe.Net, rng: np.random.Generator) -> list:
    """Play one episode in each row, and return the states, actions and rewards by time step.

    This solves the post's problem 3, the fixed batch size: each of the 20 rows holds a trajectory.
    """
    x, steps = rng.uniform(-1, 1, BATCH), []
    for _ in range(STEPS):
        net.blobs["obs"].data[:, 0] = x
        probs = net.forward(end="probs")["probs"]
        actions = (rng.random(BATCH) < probs[:, 1]).astype(int)
        moved = x + np.where(actions == 1, 0.1, -0.1)
        steps.append((x, actions, -np.abs(moved)))
        x = moved
    return [np.array(column) for column in zip(*steps)]


def feed(net: caffe.Net, states: np.ndarray, actions: np.ndarray, advantages: np.ndarray) -> None:
    """Put a batch of stored states and their advantages into the net's inputs.

    This solves the post's problem 1: the advantages are known only after the episode, so the states
    go through the net a second time.
    """
    net.blobs["obs"].data[:, 0] = states
    # Problem 2 is that the graph cannot index, so a mask selects the action that each row took.
    mask = net.blobs["advantage_mask"].data
    mask[...] = 0
    mask[SLOTS, actions] = advantages


def sequential(solver: caffe.SGDSolver, batches: list) -> None:
    """Update as the post does, once for each batch. Later batches see changed parameters."""
    for batch in batches:
        feed(solver.net, *batch)
        solver.step(1)


def accumulated(solver: caffe.SGDSolver, batches: list) -> None:
    """Add up the gradients of all batches and apply them once, which MatCaffe could not do."""
    net = solver.net
    net.clear_param_diffs()
    for batch in batches:
        feed(net, *batch)
        net.forward()
        net.backward()
    for blobs in net.params.values():
        for blob in blobs:
            blob.data[...] -= RATE * blob.diff


def train(update: Callable[[caffe.SGDSolver, list], None]) -> list:
    """Train with the given kind of update, and return the mean return of each rollout."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(f'net: "{NET}" base_lr: {RATE} lr_policy: "fixed" random_seed: 0')
        file.flush()
        solver = caffe.SGDSolver(file.name)
    rng, returns = np.random.default_rng(0), []
    for _ in range(ROLLOUTS):
        states, actions, rewards = play(solver.net, rng)
        to_go = rewards[::-1].cumsum(axis=0)[::-1]
        advantages = to_go - to_go.mean(axis=1, keepdims=True)
        update(solver, list(zip(states, actions, advantages)))  # Each time step is one batch.
        returns.append(to_go[0].mean())
    return returns


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    the_posts, added_up = train(sequential), train(accumulated)
    for n in range(0, ROLLOUTS, 40):
        print(f"rollout {n:3}: mean return {the_posts[n]:6.2f}, accumulated {added_up[n]:6.2f}")


if __name__ == "__main__":
    main()
