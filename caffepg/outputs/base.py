"""The two roles of an output: a policy output acts, and a critic estimates returns."""

from __future__ import annotations

import abc
from typing import Any, Iterator, Mapping, Protocol, Sequence, Union

import numpy as np

from caffepg.backend.net import Net
from caffepg.backend.params import Params
from caffepg.backend.prototxt import heads
from caffepg.backend.prototxt.builder import Builder
from caffepg.backend.prototxt.graph import Graph
from caffepg.config.settings import AgentSettings
from caffepg.data.rollout import Rollout
from caffepg.errors import CaffePGError
from caffepg.outputs.sampling import Sampling
from caffepg.spaces.observations import Inputs

BLOBS = ("logits", "mean", "log_std", "value", "q", "atom_logits")
ACTION = "action"  # the input of a critic that is given the action
Places = Union[np.ndarray, slice]


def blob_of(part: str, name: str) -> str:
    """The name of a net's blob, such as "logits", for one part of a Dict or Tuple action."""
    return f"{part}/{name}" if part else name


class Nets(Protocol):
    """What an output asks of the model that it belongs to."""

    def read(self, blobs: tuple[str, ...], inputs: Inputs, rows: int) -> list[np.ndarray]: ...

    def choose(
        self, inputs: Inputs, action_mask: np.ndarray | None, rng: np.random.Generator | None = None
    ) -> np.ndarray: ...


class Output(abc.ABC):
    can_be_recurrent = True
    sizes: dict[str, int]  # its blobs in the user's net, and the values in one row of each
    gain: float  # of its last layer's orthogonal weights

    def describe(self) -> dict[str, Any]:
        """Its entries in model.json."""
        return {}

    def state_values(self, nets: Nets, inputs: Inputs, rows: int) -> np.ndarray:
        """(rows,): the expected return from each observation."""
        raise CaffePGError("this policy has no value: it was trained without a critic")


class Distribution(Output):
    """Its head makes LOG_PROBS, with `width` columns, of which an action picks `picks`.

    Sampling is a function of blobs and of noise, which can then be drawn for many steps at once.
    Actions are raw here: (rows, entries), before the env's offsets, shapes and bounds.
    """

    gain = 0.01
    default_net = "separate"  # for observations that are no image
    max_critics = 1
    epsilon: float | None = None  # for an output that is greedy: how often a sample is random
    acts_on: tuple[str, ...]  # the blobs that `choose` takes
    deployed_blobs: tuple[str, ...]  # those that `deploy` starts from
    width: int
    picks: int
    parts: Sequence[str] = ()  # the names of a Dict or Tuple action's parts
    part_of_pick: np.ndarray  # with parts: (picks,)

    @property
    def aliases(self) -> dict[str, str]:
        """The shorter names that a user may call its blobs by."""
        return {}

    def fitted(self, graph: Graph, settings: AgentSettings) -> Distribution:
        """Give a net what it lacks of this output's blobs, and return the output as it has it."""
        return self

    @abc.abstractmethod
    def attach(self, graph: Graph, has_mask: bool) -> None:
        """Append the head that makes LOG_PROBS, and ENTROPY if there is one."""

    def attach_for_acting(self, graph: Graph) -> Params:
        """Append what makes `acts_on`, if the net does not. Returns the new layers' constants."""
        return {}

    def initialize(self, graph: Graph, params: Params, settings: AgentSettings) -> None:
        """Set the starting weights that an option decides."""

    def scheduled(self, graph: Graph, settings: AgentSettings, remaining: float) -> Params:
        """The weights that a schedule decides, when that share of the run is still to come."""
        return {}

    @abc.abstractmethod
    def head_inputs(self, actions: np.ndarray, action_mask: np.ndarray | None) -> Inputs:
        """What the head takes besides the net's blobs."""

    @abc.abstractmethod
    def columns(self, actions: np.ndarray) -> np.ndarray:
        """(rows, picks): the columns of LOG_PROBS that each row picks."""

    def combine(self, picked: np.ndarray) -> np.ndarray:
        """What an algorithm weighs, from the (rows, picks) columns that were picked."""
        return picked[:, 0] if self.picks == 1 else picked.sum(1)

    @abc.abstractmethod
    def noise(self, sampling: Sampling) -> Iterator[Any]:
        """What `choose` takes, for each step."""

    @abc.abstractmethod
    def choose(
        self, blobs: Sequence[np.ndarray], action_mask: np.ndarray | None, noise: Any
    ) -> np.ndarray:
        """A sample for each row; without noise, the likeliest action."""

    @abc.abstractmethod
    def deploy(self, net: Builder, blobs: Mapping[str, str]) -> str:
        """Append the stock layers that make an export's output, and return their blob. `blobs` has
        `net`'s name for each of `deployed_blobs`, which are flat."""

    def exported(self, blobs: Sequence[np.ndarray]) -> np.ndarray:
        """(rows, values): what that output must hold, from the blobs of `acts_on`."""
        return blobs[0]

    def log_probs(
        self, nets: Nets, inputs: Inputs, action_mask: np.ndarray | None, actions: np.ndarray
    ) -> np.ndarray:
        """What a batch of these rows would show as its `log_probs`."""
        inputs = {**inputs, **self.head_inputs(actions, action_mask)}
        (table,) = nets.read((heads.LOG_PROBS,), inputs, len(actions))
        return self.combine(np.take_along_axis(table, self.columns(actions), 1))

    def action_log_probs(
        self, nets: Nets, inputs: Inputs, action_mask: np.ndarray | None, actions: np.ndarray
    ) -> np.ndarray:
        """(rows,): log π(a|s) of the policy that samples."""
        return self.log_probs(nets, inputs, action_mask, actions)

    def probs(
        self, nets: Nets, inputs: Inputs, action_mask: np.ndarray | None, rows: int
    ) -> np.ndarray:
        """(rows, choices): π(·|s) of the policy that samples."""
        raise CaffePGError(
            "probs needs discrete actions; log_prob gives the density of one in a Box"
        )

    def best_atoms(
        self, nets: Nets, inputs: Inputs, action_mask: np.ndarray | None, rows: int
    ) -> np.ndarray:
        """(rows, atoms): the distribution of the return after each row's best action."""
        raise CaffePGError("only an agent whose output is Atoms has a return distribution")

    def metrics(self, net: Net) -> dict[str, float]:
        """From the training net, as its latest forward pass left it."""
        return {}


class Critic(Output):
    """One blob, `width` values wide, of which each row's estimate is one."""

    gain = 1.0
    own_net: str | None = None  # the shipped net that it needs beside a shipped policy
    blob: str
    width = 1

    @property
    def sizes(self) -> dict[str, int]:  # type: ignore[override]
        return {self.blob: self.width}

    def describe(self) -> dict[str, Any]:
        return {"critic": self.blob}

    def wired(self, takes_action: bool, origin: str) -> Critic:
        """The critic for a net that has the input ACTION, or has not."""
        if takes_action:
            raise CaffePGError(f"{origin}: only `q` may depend on the input {ACTION!r}")
        return self

    def attach_loss(self, graph: Graph) -> None:
        heads.critic_loss(graph, self.blob, self.width)

    def net_inputs(self, actions: np.ndarray) -> Inputs:
        """What the net takes besides the observations."""
        return {}

    def cells(self, actions: np.ndarray, rows: np.ndarray, places: Places) -> Places:
        """Where the estimates are in the flat blob, when these rows of `actions` have these places
        in the batch."""
        return places

    @abc.abstractmethod
    def of_rollout(self, nets: Nets, rollout: Rollout, rng: np.random.Generator) -> np.ndarray:
        """An estimate for each row of `rollout.inputs`, the last observations among them."""
