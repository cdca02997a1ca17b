"""Forward and backward passes over any number of rows.

The rule behind all of caffepg is here: numpy computes the gradient of a loss with respect to a
net's outputs, and Caffe backpropagates it. `Network` adds reading files and checking arguments.
`Agent` checks its data where that enters, and so uses this class directly.
"""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

import numpy as np

from caffepg import kernels, tracing
from caffepg.backend.net import Net
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import caffe
from caffepg.data.samplers import Chunk, chunks_of
from caffepg.errors import CaffePGError
from caffepg.nn.optimizer import Optimizer
from caffepg.nn.parameters import Parameters
from caffepg.spaces.observations import Inputs

_LARGE_ROW = 2**12  # Nets whose inputs have more values in a row predict in small batches.


class ForwardPass:
    """All that is needed to repeat a forward pass. Each replay of a recorded pass renews it.

    Attributes:
        outputs: The (rows, values) arrays that it has computed.
        version: The version of the parameters that it has used.
        seed: For layers that draw random numbers, the seed of its first chunk.
        recording: The recording of `caffepg.jit` that has run it, if any.
    """

    outputs: Inputs
    version = -1
    seed: int | None = None
    recording: object = None

    def __init__(self, inputs: Mapping[str, np.ndarray], chunks: Sequence[Chunk]) -> None:
        self.inputs = inputs
        self.chunks = chunks

    def note_recording(self) -> None:
        tape = tracing.state.tape
        if tape is not None:
            self.recording = tape.recording
            self.inputs, self.chunks = tracing.untraced((self.inputs, self.chunks))

    def is_recorded_now(self) -> bool:
        """Return whether no recording is being made, or else whether that has run this pass."""
        tape = tracing.state.tape
        return tape is None or self.recording is tape.recording

    def reseed(self, chunk: int) -> None:
        assert self.seed is not None
        caffe().set_random_seed((self.seed + chunk) % 2**31)


class BaseNetwork:
    """A graph with its parameters. With an optimizer, the graph ends in loss heads and can learn.

    Args:
        graph: The layers. A net for prediction has only those that its outputs need.
        parameters: The parameters, which other networks may share.
        optimizer: Owns the training net, which it has built from `graph`.
        outputs: The blobs of the training net, `net`, that `views` has.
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
        if optimizer:
            self.optimizer = optimizer
            self.net = optimizer.solver.net
            self.views = {name: self.net.view(name) for name in outputs}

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
            for sources, _, size in chunks_of(range(rows), self.batch_sizes[-1]):
                key = outputs, next(n for n in self.batch_sizes if n >= size)
                if key not in self._nets:
                    self._nets[key] = self.make_net(*key)
                net, views = self._nets[key]
                net.forward(inputs, sources)
                parts.append([tracing.live(views[name])[:size].copy() for name in outputs])
        return parts[0] if len(parts) == 1 else [np.concatenate(part) for part in zip(*parts)]

    def run(self, forward_pass: ForwardPass, net: Net, views: Inputs) -> Inputs:
        """Run a pass in a net that can go back through it, and return copies of the `views`."""
        inputs = tracing.reference(forward_pass, "inputs")
        parts = []
        for index, (sources, places, _) in enumerate(forward_pass.chunks):
            if forward_pass.seed is not None:
                tracing.call(forward_pass.reseed, index)
            net.forward(inputs, sources)
            parts.append(tracing.keep(forward_pass, "outputs", kernels.read, views, places))
        outputs = tracing.keep(forward_pass, "outputs", _joined, parts) if parts[1:] else parts[0]
        tracing.call(self._note_pass, forward_pass, net)
        forward_pass.note_recording()
        return outputs

    def _note_pass(self, forward_pass: ForwardPass, net: Net) -> None:
        forward_pass.version = self.parameters.version
        net.holds = forward_pass if len(forward_pass.chunks) == 1 else None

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
        net = self.net
        if net.holds is forward_pass:
            self._go_back(net, loss_inputs, forward_pass.chunks[0])
        else:
            for _ in self._repeat(net, forward_pass, loss_inputs):
                pass
        tracing.call(setattr, self.optimizer, "has_gradients", True)

    @staticmethod
    def _go_back(net: Net, loss_inputs: Inputs, chunk: Chunk) -> None:
        net.backward(loss_inputs, chunk.places)
        tracing.call(setattr, net, "holds", None)  # It may have overwritten the pass's values.

    def _repeat(self, net: Net, forward_pass: ForwardPass, loss_inputs: Inputs) -> Iterator[Chunk]:
        """Run each chunk forward again and then backward, and yield it while `net` holds it."""
        statistics = [tracing.live(array) for array in net.statistics]
        counted = [array.copy() for array in statistics]
        start = 0
        for index, chunk in enumerate(forward_pass.chunks):
            if forward_pass.seed is not None:
                tracing.call(forward_pass.reseed, index)
            net.forward(forward_pass.inputs, chunk.sources)
            for array, before in zip(statistics, counted):
                array[...] = before  # These rows have been counted already.
            rows = slice(start, start := start + chunk.size)
            self._go_back(net, {name: array[rows] for name, array in loss_inputs.items()}, chunk)
            yield chunk


def _joined(parts: list[Inputs]) -> Inputs:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
