"""`Network`: any prototxt as a function that can be trained with any loss."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import weakref
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
from numpy.typing import ArrayLike

from caffepg import kernels, tracing
from caffepg.backend import blas, probe
from caffepg.backend.net import ALL_ROWS, Net
from caffepg.backend.prototxt import adapt, embeddings, heads, recurrent, solver_spec
from caffepg.backend.prototxt.graph import Graph
from caffepg.comm import Comm
from caffepg.config import kinds
from caffepg.config.convert import converted
from caffepg.config.options import Option, scheduled
from caffepg.config.settings import AgentSettings
from caffepg.data.samplers import chunks_of
from caffepg.errors import CaffePGError, log, optional_import, unknown
from caffepg.estimators.checks import floats, singles
from caffepg.interop.portable.program import PortableNetwork
from caffepg.nn import initialization, net_file
from caffepg.nn.base_network import BaseNetwork, ForwardPass
from caffepg.nn.network_spec import NetworkSpec, fit_graph, names_in
from caffepg.nn.optimizer import Optimizer
from caffepg.nn.parameters import Parameters, polyak_update
from caffepg.spaces.observations import Inputs, Observations

_MAPPING = (dict, Mapping)  # The test for a dict is much quicker, so it comes first.
FORMAT_VERSION = 1  # of a network in a checkpoint or a pickle


class RunContext(NamedTuple):
    """What a network shares with the agent that has made it."""

    comm: Comm = Comm()
    remaining: Callable[[], float] | None = None  # the share of the run that is still to come
    observations: Observations | None = None


_NO_RUN = RunContext()


class _OfThread(threading.local):
    """Each thread has its own latest forward pass, and so needs its own recordings."""

    latest: ForwardPass | None = None

    def __init__(self) -> None:
        self.number = threading.get_ident()


@tracing.recordable("forward", "backward", "step", "clear_gradients", "polyak_update")
class Network(BaseNetwork):
    """A Caffe net and its solver. Numpy gives the gradient at its outputs, and Caffe does the rest.

    Example:
        critic = caffepg.Network("action_value", shapes={"obs": (3,), "action": (1,)})
        q = critic.forward({"obs": obs, "action": actions})["q"]
        critic.backward({"q": 2 * (q - targets) / len(q)})
        critic.step()

    The public methods are `forward`, `backward`, `step`, `gradients`, `clear_gradients`, `params`,
    `set_params`, `copy`, `polyak_update`, `to_torch` and `to_jax`. A call that is refused changes
    nothing. A network can be pickled, and can be part of an algorithm's `state()`.

    Args:
        prototxt: The path of a net, or the name of a shipped net.
        shapes: The shape of one row of an input, or of an output that an InnerProduct layer makes.
            Any other blob keeps the shape that it has in the file.
        outputs: The blobs that `forward` returns and `backward` accepts. By default they are the
            tops that no layer reads. Layers that no output depends on are left out.
        batch_size: The rows that Caffe computes in one pass; by default, as many as in the file.
        solver: "adam", "rmsprop", "sgd", or the path of a solver prototxt.
        learning_rate: Replaces the solver's `base_lr`.
        max_grad_norm: Clips the gradient to this norm in each step. Without it, a shipped solver
            does not clip.
        phase: "train", or "test" for a deploy net, in which Dropout does nothing and BatchNorm uses
            its stored statistics.
        weights: The path of a caffemodel. The layers whose names match start from it.
        seed: Seeds the fillers, and any layer that draws random numbers.
        fast: Whether to use the tuned layers and solvers in place of the stock ones.
        threads: Sets the BLAS threads of the whole process, for as long as this network exists.

    Raises:
        CaffePGError: An argument or a file is wrong, or Caffe would abort or compute wrong
            gradients with this net.
    """

    def __init__(
        self,
        prototxt: str | os.PathLike[str] | NetworkSpec,
        *,
        shapes: Mapping[str, Sequence[int]] | None = None,
        outputs: Sequence[str] | None = None,
        batch_size: int | None = None,
        solver: str | os.PathLike[str] = "adam",
        learning_rate: float | str | None = None,
        max_grad_norm: float | None = None,
        phase: str = "train",
        weights: str | os.PathLike[str] | None = None,
        seed: int = 0,
        fast: bool = True,
        threads: int | None = None,
        _run: RunContext = _NO_RUN,
    ) -> None:
        given = {"solver": solver, "learning_rate": learning_rate, "max_grad_norm": max_grad_norm}
        given.update(batch_size=batch_size, weights=weights, seed=seed, fast=fast, threads=threads)
        options = converted(AgentSettings, given)
        if not isinstance(prototxt, NetworkSpec):
            prototxt = _read_spec(prototxt, shapes, outputs, phase, options, _run)
        self.spec, self._run = prototxt, _run
        found = probe.shapes(prototxt.graph).blobs
        self._shapes = {name: tuple(shape) for name, shape in found.items()}
        graph = self._trunk = recurrent.with_zero_state(prototxt.graph, found)
        filler_seed = int(np.random.SeedSequence(prototxt.seed).generate_state(1)[0] >> 1)
        smallest = graph if prototxt.fixed_size else graph.bind(1)
        parameters = Parameters(smallest, prototxt.fast, filler_seed)
        if options["weights"]:
            initialization.load_weights(graph, parameters.arrays, Path(options["weights"]))

        graph = self._with_loss_heads(graph)
        schedule = _run.remaining if prototxt.is_scheduled else None
        optimizer = Optimizer(prototxt.solver, graph, parameters, _run.comm, schedule, average=True)
        super().__init__(graph, parameters, optimizer, prototxt.outputs)
        self._index_limits = list(net_file.index_columns(graph))
        self._input_nets: dict[tuple[str, ...], tuple[Net, Inputs]] = {}
        self._checked_backward: set[tuple[tuple[str, ...], ...]] = set()
        self._thread = _OfThread()
        self._locks = [self._lock]
        self._chunks_run = 0
        self.number: int | None = None  # An agent numbers the networks that it makes.
        if options["threads"]:
            stack = contextlib.ExitStack()
            stack.enter_context(blas.threads(options["threads"]))
            weakref.finalize(self, stack.close)

    def forward(
        self, inputs: Mapping[str, ArrayLike], *, gradients_for: Sequence[str] = ()
    ) -> dict[str, np.ndarray]:
        """Compute the outputs.

        Args:
            inputs: An array for each input of the net, with the rows on its first axis. Any number
                of rows works, except in a net with batch statistics or recurrent layers.
            gradients_for: The `inputs` of the `backward` with `params=False` that is to follow.
                This changes no result, but it saves that call a second forward pass.

        Returns:
            A new float32 array for each output, with a row for each row of the inputs.

        Raises:
            CaffePGError: An input is unknown, is missing, has the wrong shape or is not finite, or
                an output is not finite.
        """
        arrays, rows = self._checked_inputs(inputs)
        spec = self.spec
        wanted = self._input_names(gradients_for)
        chunks = chunks_of(range(rows), self.net.batch)
        if spec.fixed_size:
            latest = ForwardPass(arrays, [chunks[0]._replace(sources=ALL_ROWS)])
        else:
            latest = ForwardPass(arrays, chunks)
        with self._lock:
            tracing.call(self._start, latest, len(chunks))
            if spec.fixed_size:
                outputs = self.run(latest, self.net, self.views)
            elif wanted and len(chunks) == 1:
                outputs = self.run(latest, *self._input_net(wanted))
            elif rows <= min(self.net.batch // 4, 16) and not spec.is_random:
                names = tuple(self.views)  # A smaller net is quicker.
                outputs = dict(zip(names, self.predict(names, arrays, rows)))
                latest.outputs = tracing.untraced(outputs)
                latest.note_recording()
            else:
                outputs = self.run(latest, self.net, self.views)
        for name, array in outputs.items():
            tracing.call(kernels.require_finite, array, self._refuse_output, name)
        tracing.watch(self._thread, "number")
        tracing.call(setattr, self._thread, "latest", latest)
        return {name: x.reshape(self._shape(name, rows)) for name, x in outputs.items()}

    def _start(self, forward_pass: ForwardPass, chunks: int) -> None:
        spec = self.spec
        if not self._chunks_run:
            params = self.parameters.arrays
            for cause in initialization.unfilled_layers(
                spec.graph, params, spec.outputs, "weights"
            ):
                log.warning("%s", cause)
        if spec.is_random:
            forward_pass.seed = 7919 * (spec.seed + 104729 * self._run.comm.rank) + self._chunks_run
        self._chunks_run += chunks
        forward_pass.version = self.parameters.version

    def _refuse_output(self, name: str) -> None:
        self.parameters.check_finite()
        raise CaffePGError(f"the output {name!r} holds NaN or infinity for these inputs")

    def backward(
        self, grads: Mapping[str, ArrayLike], inputs: Sequence[str] = (), params: bool = True
    ) -> dict[str, np.ndarray]:
        """Backpropagate from the outputs of the latest `forward`. This may be done several times.

        Args:
            grads: ∂loss/∂output for some of the outputs, in their shapes. Nothing is divided by
                the number of rows.
            inputs: The inputs whose gradients to return.
            params: Whether to add to the gradients of the parameters.

        Returns:
            ∂loss/∂input for each of `inputs`.

        Raises:
            CaffePGError: There was no forward pass since the parameters last changed, a name is
                unknown, or a gradient has the wrong shape or is not finite.
        """
        latest = self._thread.latest
        tape = tracing.state.tape
        if tape and not (latest and latest.is_recorded_now()):
            return tape.apply(self.backward, (grads, inputs, params), {})  # Its pass may be any.
        with self._lock:
            if latest is None:
                raise CaffePGError(
                    "there is no forward pass to go back through; call forward first"
                )
            self.check_current(latest, latest)
            if not (isinstance(grads, _MAPPING) and grads):
                raise CaffePGError(
                    f"grads must be a dict from outputs to arrays, not {grads!r:.80}"
                )
            rows, masks = sum(chunk.size for chunk in latest.chunks), {}
            for name in names_in("output", grads, self.spec.outputs):
                values = singles(f"grads[{name!r}]", grads[name], self._shape(name, rows))
                masks[heads.mask_of(name)] = -values.reshape(latest.outputs[name].shape)
            wanted = self._input_names(inputs)
            self._check_backward(wanted, tuple(grads))
            found = self._input_gradients(wanted, latest, masks) if wanted else {}
            if params:
                self.backpropagate(latest, masks)
        return found

    def step(self) -> None:
        """Clip the gradients that have been added up, update the parameters, and clear them.

        Under MPI, a network from `agent.network` uses the mean of the ranks' gradients.

        Raises:
            CaffePGError: No gradient has been added since the last step.
        """
        with self._lock:
            tracing.call(self.optimizer.step)

    def gradients(self) -> dict[str, np.ndarray]:
        """Read the gradients that `step` would clip and apply.

        Returns:
            A copy of the gradient of each parameter, named as in `params`.
        """
        with self._lock:
            return self.optimizer.gradients()

    def clear_gradients(self) -> None:
        """Drop the gradients that have been added up, without a step."""
        with self._lock:
            tracing.call(self.optimizer.clear_gradients)

    def params(self) -> dict[str, np.ndarray]:
        """Read the parameters.

        Returns:
            A copy of each parameter. LAYER.0 is a layer's first blob, and LAYER.1 is its bias.
        """
        with self._lock:
            return self.parameters.copies()

    def set_params(self, params: Mapping[str, ArrayLike]) -> None:
        """Replace some or all of the parameters.

        Args:
            params: Arrays with the names and shapes that `params` returns.

        Raises:
            CaffePGError: A name is unknown, or an array has the wrong shape or is not finite.
        """
        with self._lock:
            self.parameters.assign(params)

    def copy(self) -> Network:
        """Make a second network with the same layers, options and parameter values.

        Returns:
            A network with parameters of its own, whose solver has no history.
        """
        other = Network(dataclasses.replace(self.spec, seed=self.spec.seed + 1), _run=self._run)
        other.set_params(self.params())
        return other

    def polyak_update(self, source: Network | Mapping[str, ArrayLike], tau: float) -> None:
        """Set each parameter to (1 − tau) times its value plus tau times that of `source`.

        Args:
            source: A network with the same parameters, or a dict like the one from `params`.
            tau: A number from 0, which changes nothing, to 1, which copies `source`.

        Raises:
            CaffePGError: `source` has other parameters, or `tau` is out of range.
        """
        tracing.call(self._polyak_update, source, tau)

    def _polyak_update(self, source: Network | Mapping[str, ArrayLike], tau: float) -> None:
        if isinstance(source, Network) and source.parameters.shapes == self.parameters.shapes:
            source.parameters.check_finite()
            theirs = source.parameters.arrays
        else:
            given = source.parameters.arrays if isinstance(source, Network) else source
            theirs = self.parameters.checked(given, complete=True)
        with self._lock:
            polyak_update(self.parameters.unique, theirs, tau)
            self.parameters.version += 1

    def to_torch(self) -> Any:
        """Copy the net to PyTorch. `set_params(module.state_dict())` brings its parameters back.

        Returns:
            An `nn.Module` that takes and returns the same dicts as `forward`. Its parameters have
                the names of `params`. Dropout does nothing in it.

        Raises:
            CaffePGError: PyTorch is not installed, a layer has no counterpart there, or the net
                takes only full batches.
        """
        optional_import("torch", "torch")
        from caffepg.interop.portable.in_torch import TorchNet

        return TorchNet(self._portable(), self.params())

    def to_jax(self) -> tuple[Callable[..., Any], dict[str, Any]]:
        """Copy the net to JAX.

        Returns:
            `apply` and `params`, for which `apply(params, inputs)` does what `forward(inputs)`
                does. Dropout does nothing in it.

        Raises:
            CaffePGError: JAX is not installed, a layer has no counterpart there, or the net takes
                only full batches.
        """
        optional_import("jax", "jax")
        from caffepg.interop.portable.in_jax import function

        return function(self._portable(), self.params())

    def _portable(self) -> PortableNetwork:
        spec = self.spec
        if spec.fixed_size:
            cause = f"only a net whose rows are independent can be copied. {spec.fixed_size}"
            raise CaffePGError(cause)
        shapes = {name: self._shapes[name][1:] for name in spec.outputs}
        return PortableNetwork(spec.graph, self.parameters.arrays, shapes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Network.from_state, (self.to_state(),)

    def to_state(self) -> dict[str, Any]:
        """Describe the network for a checkpoint or a pickle. This is not public.

        Returns:
            All of the network's state, as plain data.
        """
        self.parameters.check_finite()
        solver = self.optimizer.solver
        return {
            "format_version": FORMAT_VERSION,
            "spec": self.spec.state(),
            "has_run": self._run.remaining is not None,
            "params": self.params(),
            "solver": solver.state() if solver.steps else None,
            "gradients": self.optimizer.unapplied(),
            "chunks_run": self._chunks_run,
            "number": self.number,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], run: RunContext = _NO_RUN) -> Network:
        """Return the network that `to_state` described. If an agent has made it, it joins `run`."""
        if state["format_version"] > FORMAT_VERSION:
            raise CaffePGError("this network was saved by a later caffepg; upgrade caffepg")
        self = cls(NetworkSpec.from_state(state["spec"]), _run=run if state["has_run"] else _NO_RUN)
        self.set_params(state["params"])
        if state["solver"]:
            self.optimizer.solver.restore(state["solver"], "a saved network's solver")
        self.optimizer.add_unapplied(state["gradients"])
        self._chunks_run = state["chunks_run"]
        self.number = state["number"]
        return self

    def _shape(self, blob: str, rows: int) -> tuple[int, ...]:
        shape = self._shapes[blob]
        return shape if self.spec.fixed_size else (rows, *shape[1:])

    def _checked_inputs(self, inputs: Any) -> tuple[Inputs, int]:
        """Return copies of the inputs, from which the pass can be repeated, and their rows."""
        if not isinstance(inputs, _MAPPING):
            raise CaffePGError(f"forward takes a dict from inputs to arrays, not {inputs!r:.80}")
        needed, arrays = self.net.inputs, {}
        for name in inputs.keys() - needed.keys():
            if name not in self.spec.unused_inputs:
                raise CaffePGError(unknown("input", name, needed))
        for name in needed:
            if name not in inputs:
                raise CaffePGError(f"the input {name!r} is missing; the net takes {list(needed)}")
            arrays[name] = _input_copy(name, inputs[name])
        rows = len(arrays[next(iter(needed))])
        for name, array in arrays.items():
            if array.shape != self._shape(name, rows):
                cause = f"the input {name!r} has shape {array.shape}, not {self._shape(name, rows)}"
                raise CaffePGError(". ".join(filter(None, [cause, self.spec.fixed_size])))
        for layer, name, columns in self._index_limits:
            indices = arrays[name].reshape(len(arrays[name]), needed[name][0].size)[:, columns]
            tracing.call(self._check_indices, indices, layer, name)
        return arrays, rows

    def _check_indices(self, indices: np.ndarray, layer: Any, name: str) -> None:
        size = layer.embed_param.input_dim
        if ((indices < 0) | (indices >= size) | (indices % 1 != 0)).any():
            cause = f"must hold whole numbers from 0 to {size - 1}"
            raise CaffePGError(f"{self.graph.where(layer.name)}: the input {name!r} {cause}")

    def _with_loss_heads(self, graph: Graph) -> Graph:
        graph = graph.copy()
        for name in self.spec.outputs:
            heads.mask_loss(graph, name, self._shapes[name])
        return adapt.with_whole_gradients(graph)

    def _input_names(self, given: Any) -> tuple[str, ...]:
        if type(given) is tuple and not given:
            return ()
        return tuple(names_in("input", given, list(self.net.inputs)))

    def _check_backward(self, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> None:
        """Refuse a backward pass that would abort or be wrong, after a trial in a child."""
        if (inputs, outputs) not in self._checked_backward:
            _check_differentiable(self._trunk, inputs, outputs)
            probe.behaviour(self._trunk_for(inputs), self.spec.outputs)
            self._checked_backward.add((inputs, outputs))

    def _trunk_for(self, inputs: tuple[str, ...]) -> Graph:
        graph = self._trunk
        return adapt.for_input_gradients(graph, inputs, self.parameters.arrays) if inputs else graph

    def _input_net(self, inputs: tuple[str, ...]) -> tuple[Net, Inputs]:
        """Return the net that gives only the gradients of `inputs`, and views of its outputs."""
        if inputs not in self._input_nets:
            _check_differentiable(self._trunk, inputs, ())
            graph = self._with_loss_heads(self._trunk_for(inputs))
            net = Net.load(graph, self.spec.fast, self.parameters.owner)
            self._input_nets[inputs] = net, {name: net.view(name) for name in self.views}
        return self._input_nets[inputs]

    def _input_gradients(
        self, names: tuple[str, ...], latest: ForwardPass, masks: Inputs
    ) -> Inputs:
        net = self._input_net(names)[0]
        chunks: Any = self._repeat(net, latest, masks)
        if net.holds is latest:
            self._go_back(net, masks, latest.chunks[0])
            chunks = latest.chunks
        parts = [
            {name: tracing.live(net.diff(name))[chunk.places].copy() for name in names}
            for chunk in chunks
        ]
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts]) for name in names}


def _input_copy(name: str, values: Any) -> np.ndarray:
    """Return a finite copy in float32, or in bytes if the values are bytes, which take less RAM."""
    if isinstance(values, np.ndarray) and values.ndim:
        if values.itemsize == 1 and values.dtype == np.uint8:
            return tracing.traced(values).copy()
        return singles(f"the input {name!r}", values, values.shape)
    return floats(f"the input {name!r}", values, None, np.float32).copy()


def _check_differentiable(graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Refuse the gradients that Caffe aborts on, or silently takes to be zero."""
    for name in embeddings.inputs(graph) & set(inputs):
        raise CaffePGError(f"the input {name!r} holds indices, so it has no gradient")
    for layer in graph.pruned(outputs).layers:
        if layer.type in recurrent.STATES:
            states = len(recurrent.STATES[layer.type])
            fixed = graph.pruned([layer.bottom[1], *layer.bottom[-states:]]).inputs
            read = {*outputs, *(x for other in graph.pruned(outputs).layers for x in other.bottom)}
            for name in [*(fixed.keys() & set(inputs)), *read.intersection(layer.top[1:])]:
                raise CaffePGError(
                    f"{graph.where(layer.name)}: Caffe passes no gradient at {name!r}"
                )


def _read_spec(
    prototxt: Any, shapes: Any, outputs: Any, phase: str, options: dict[str, Any], run: RunContext
) -> NetworkSpec:
    if phase not in ("train", "test"):
        raise CaffePGError(unknown("phase", phase, ("train", "test")))
    rate = options["learning_rate"]
    if isinstance(rate, str) and not run.remaining:
        raise CaffePGError("a schedule follows a run's steps, so it needs agent.network")
    solver = solver_spec.read(options["solver"], scheduled(rate, 1), options["max_grad_norm"])
    whole = prototxt  # `Agent.critic` gives a graph.
    if not isinstance(whole, Graph):
        name = Option("prototxt", kinds.FILE).convert(prototxt)
        whole = net_file.read_file(name, phase == "test")
    batch_size = options["batch_size"]
    graph, outputs, unused = fit_graph(whole, shapes, outputs, batch_size, run.observations)
    # A deploy net may end in a layer that has no backward pass, such as ArgMax.
    trunk = recurrent.with_zero_state(graph, probe.shapes(graph).blobs)
    found = probe.behaviour(trunk, outputs, backward=phase == "train")
    mixing = found.mixes_rows and f"{found.mixes_rows}, so padding would change the result"
    fixed_size = found.fixed_size or mixing
    return NetworkSpec(
        graph=graph,
        solver=solver,
        outputs=outputs,
        unused_inputs=unused,
        fixed_size=fixed_size,
        is_random=bool(found.random),
        is_scheduled=isinstance(rate, str),
        fast=options["fast"],
        seed=options["seed"],
    )
