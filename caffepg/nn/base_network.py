"""Forward and backward passes over any number of rows.

The rule behind all of caffepg is here: numpy computes the gradient of a loss with respect to a
net's outputs, and Caffe backpropagates it. `Network` adds reading files and checking arguments.
`Agent` checks its data where that enters, and so uses this class directly.
"""

from __future__ import annotations

from typing import Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from caffepg import kernels
from caffepg.backend.net import Net
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import caffe
from caffepg.data.samplers import Chunk, chunks_of
from caffepg.errors import CaffePGError
from caffepg.nn.optimizer import Optimizer
from caffepg.nn.parameters import Parameters
from caffepg.spaces.observations import Inputs

_LARGE_ROW = 2**12  # Nets whose inputs have more values in a row predict in small batches.


class ForwardPass(NamedTuple):
    """The outputs of a forward pass, and all that is needed to repeat it."""

    outputs: Inputs  # (rows, values) arrays that belong to the caller
    inputs: Mapping[str, np.ndarray]
    chunks: Sequence[Chunk]
    version: int  # of the parameters


class BaseNetwork:
    """A graph with its parameters. With an optimizer, the graph ends in loss heads and can learn.

    Args:
        graph: The layers. A net for prediction has only those that its outputs need.
        parameters: The parameters, which other networks may share.
        optimizer: Owns the training net, which it has built from `graph`.
        outputs: The blobs that `run` returns.
    """

    def __init__(
        self,
        graph: Graph,
        parameters: Parameters,
        optimizer: Optimizer | None = None,
        outputs: Sequence[str] = (),
    ) -> None:
        self.graph, self.parameters = graph, parameters
        row_size = sum(array[0].size for array in parameters.owner.inputs.values())
        self.batch_sizes = [1, 16] if row_size > _LARGE_ROW else [1, 16, 64, 256]
        self._nets: dict[tuple[tuple[str, ...], int], tuple[Net, Inputs]] = {}
        self._lock = parameters.lock  # A net's blobs hold one batch at a time.
        self._loaded: ForwardPass | None = None  # the pass whose values the training net holds
        if optimizer:
            self.optimizer, self._net = optimizer, optimizer.solver.net
            self._views = {name: self._net.view(name) for name in outputs}

    def make_net(self, outputs: Sequence[str], batch_size: int) -> tuple[Net, Inputs]:
        """Return a new net that computes only `outputs`, and a view of each of them."""
        parameters = self.parameters
        net = Net.load_part(self.graph, outputs, batch_size, parameters.fast, parameters.owner)
        return net, {name: net.view(name) for name in outputs}

    def predict(self, outputs: tuple[str, ...], inputs: Inputs, rows: int) -> list[np.ndarray]:
        """Return each of `outputs` as a (rows, values) array, for the first `rows` of `inputs`.

        Each chunk goes through the smallest net that holds it. The training net is left alone.
        """
        parts = []
        with self._lock:
            for sources, _, size, _ in chunks_of(range(rows), self.batch_sizes[-1]):
                key = outputs, next(n for n in self.batch_sizes if n >= size)
                if key not in self._nets:
                    self._nets[key] = self.make_net(*key)
                net, views = self._nets[key]
                net.forward(inputs, sources)
                parts.append([views[name][:size].copy() for name in outputs])
        return parts[0] if len(parts) == 1 else [np.concatenate(part) for part in zip(*parts)]

    def run(self, inputs: Mapping[str, np.ndarray], chunks: Sequence[Chunk]) -> ForwardPass:
        """Run chunks of `inputs` forward in the training net."""
        parts = []
        for sources, places, _, seed in chunks:
            if seed is not None:
                caffe().set_random_seed(seed)
            self._net.forward(inputs, sources)
            parts.append(kernels.read(self._views, places))
        outputs = parts[0]
        if len(parts) > 1:
            outputs = {name: np.concatenate([part[name] for part in parts]) for name in outputs}
        forward_pass = ForwardPass(outputs, inputs, chunks, self.parameters.version)
        self._loaded = forward_pass if len(parts) == 1 else None
        return forward_pass

    def check_current(self, forward_pass: ForwardPass, latest: ForwardPass | None) -> None:
        """Refuse to go back through a pass unless it is `latest` and its parameters still hold."""
        if forward_pass.version != self.parameters.version:
            raise CaffePGError(
                "this forward pass is stale: the weights have changed since it. Call backward "
                "before step, or call forward again"
            )
        if forward_pass is not latest:
            raise CaffePGError(
                "this forward pass is stale: a later one has taken its place in the net. Call "
                "backward inside the loop over agent.batches()"
            )

    def backpropagate(self, forward_pass: ForwardPass, loss_inputs: Inputs) -> None:
        """Add to the parameters' gradients. Each loss input has a row for each row of the pass."""
        if forward_pass is self._loaded:
            self._net.backward(loss_inputs, forward_pass.chunks[0].places)
        else:
            for _ in self._repeat(self._net, forward_pass, loss_inputs):
                pass
        self._loaded = None  # A backward pass may overwrite values that a second one would need.
        self.optimizer.has_gradients = True

    def _repeat(self, net: Net, forward_pass: ForwardPass, loss_inputs: Inputs) -> Iterator[Chunk]:
        """Run each chunk forward again and then backward, and yield it while `net` holds it."""
        start, statistics = 0, [array.copy() for array in net.statistics]
        for chunk in forward_pass.chunks:
            if chunk.seed is not None:
                caffe().set_random_seed(chunk.seed)
            net.forward(forward_pass.inputs, chunk.sources)
            for array, before in zip(net.statistics, statistics):
                array[...] = before  # These rows have been counted already.
            rows = slice(start, start := start + chunk.size)
            net.backward({name: array[rows] for name, array in loss_inputs.items()}, chunk.places)
            yield chunk
