"""What an agent's net predicts: a distribution over actions, perhaps a critic, and extra blobs."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

import numpy as np
from gymnasium import spaces

from caffepg.backend.prototxt import recurrent
from caffepg.backend.prototxt.graph import Graph
from caffepg.distributions import DISTRIBUTIONS, Distribution, for_space
from caffepg.distributions.deterministic import Deterministic
from caffepg.distributions.greedy import Atoms, Greedy, GreedyAtoms
from caffepg.errors import CaffePGError
from caffepg.spaces.observations import Observations

ACTION = "action"  # A net that is given the action has an input of this name.
CRITICS = ("value", "q")


def known_blobs() -> list[str]:
    """Return the names of the blobs that mean something to an agent."""
    of_policies = [blob for kind in DISTRIBUTIONS.values() for blob in kind.blob_names]
    return list(dict.fromkeys(["logits", *of_policies, *CRITICS, "atom_logits"]))


class Outputs(NamedTuple):
    """An agent's `outputs`, resolved for an action space and a net."""

    distribution: Distribution
    critic: str | None = None  # one of CRITICS
    extras: tuple[str, ...] = ()
    takes_action: bool = False  # whether the net has the input ACTION
    q_takes_action: bool = False  # If `q` does not depend on it, `q` has a value for each action.

    @classmethod
    def named(cls, names: Any, distribution: Distribution) -> Outputs:
        """Resolve names such as ("policy", "value"). `distribution` is the one for "policy"."""
        names = names if isinstance(names, (tuple, list)) else [names]
        atoms = [name for name in names if isinstance(name, Atoms)]
        words = [name for name in names if isinstance(name, str)]
        ours = sorted(name for name in words if name in ("policy", *CRITICS))
        is_deterministic = not ours and "mean" in words
        allowed = (
            [[]]
            if atoms or is_deterministic
            else [["policy"], ["policy", "q"], ["policy", "value"], ["q"]]
        )
        if ours not in allowed or len(words) + bool(atoms) < len(names):
            raise CaffePGError(
                "outputs must be 'policy', alone or with 'value' or 'q'; or 'q', 'mean' or Atoms "
                f"without it; and then any other blobs of the net. These are {names!r:.200}"
            )
        if atoms:
            distribution = GreedyAtoms(distribution.actions, atoms[0].support)
        elif is_deterministic:
            distribution = Deterministic(distribution)
        elif "policy" not in ours:
            distribution = Greedy(distribution.actions)
        extras = dict.fromkeys(x for x in words if x not in (*ours, *distribution.sizes))
        return cls(distribution, next((x for x in ours if x in CRITICS), None), tuple(extras))

    @property
    def critic_width(self) -> int:
        is_table = self.critic == "q" and not self.q_takes_action
        return self.distribution.actions.width if is_table else 1

    @property
    def sizes(self) -> dict[str, int]:
        """The number of values in a row of each blob whose size follows from the env."""
        of_critic = {self.critic: self.critic_width} if self.critic else {}
        return {**self.distribution.sizes, **of_critic}

    @property
    def blobs(self) -> tuple[str, ...]:
        return (*self.sizes, *self.extras)

    def wired(self, graph: Graph, observations: Observations) -> Outputs:
        """Return these outputs with what `graph` says about the input ACTION."""
        takes_action = ACTION in graph.inputs and ACTION not in observations.shapes

        def needs_action(*blobs: str) -> bool:
            return takes_action and ACTION in graph.pruned(blobs).inputs

        if needs_action(*self.distribution.sizes, "value", *recurrent.states(graph).values()):
            cause = f"only `q` and extra outputs may depend on the input {ACTION!r}"
            raise CaffePGError(f"{graph.origin}: {cause}, and a recurrent layer may not")
        space, q_takes_action = self.distribution.actions.space, needs_action("q")
        if self.critic == "q" and not (q_takes_action or isinstance(space, spaces.Discrete)):
            raise CaffePGError(
                f"{graph.origin}: for {space}, `q` needs an input {ACTION!r}; "
                "critic_net=action_value is such a critic"
            )
        return self._replace(takes_action=takes_action, q_takes_action=q_takes_action)

    def rescaled(self) -> Outputs:
        """Return these outputs with the option `rescale_actions`."""
        described = self.describe()
        space = self.distribution.actions.space
        distribution = for_space(space, described.get("distributions", {}), rescale=True)
        return self._replace(
            distribution=self.from_description(described, distribution).distribution
        )

    def action_inputs(self, actions: np.ndarray) -> dict[str, np.ndarray]:
        """Return the input ACTION for these raw actions, if the net has that input."""
        return {ACTION: self.distribution.actions.features(actions)} if self.takes_action else {}

    def critic_estimates(self, blob: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return V(s) or Q(s, a) for each row of the critic's blob."""
        return blob[:, 0] if blob.shape[1] == 1 else blob[np.arange(len(blob)), actions[:, 0]]

    def describe(self) -> dict[str, Any]:
        """Return the entries of model.json that `from_description` reads."""
        distribution, extras = self.distribution, {"extra_outputs": list(self.extras)}
        if isinstance(distribution, GreedyAtoms):
            return {"critic": "atom_logits", "support": distribution.support.tolist(), **extras}
        described = {"critic": self.critic, "support": None, **extras}
        if isinstance(distribution, Greedy):
            return {**described, "greedy": True}
        if isinstance(distribution, Deterministic):
            return {**described, "deterministic": True}
        return {**described, "distributions": {x.part: x.name for x in distribution.leaves}}

    @classmethod
    def from_description(cls, saved: Mapping[str, Any], distribution: Distribution) -> Outputs:
        names = [None if saved.get("greedy") else "policy", saved["critic"]]
        if saved.get("deterministic"):
            names = ["mean"]
        if saved["support"] is not None:
            names = [Atoms(saved["support"])]
        return cls.named([*filter(None, names), *saved["extra_outputs"]], distribution)
