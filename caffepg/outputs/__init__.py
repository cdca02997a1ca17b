"""What a net can predict. An output owns its blobs, their sizes and first gain, its head, its
sampling and its export, so that nothing else asks which kind it is."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from caffepg.errors import CaffePGError, unknown
from caffepg.outputs.atoms import Atoms, ReturnDistribution
from caffepg.outputs.base import Critic, Distribution
from caffepg.outputs.distributions import policy_for
from caffepg.outputs.q import Q
from caffepg.outputs.value import Value
from caffepg.spaces.composite import Actions

_CRITICS = {"value": Value, "q": Q}


class Outputs(NamedTuple):
    policy: Distribution  # what acts
    critic: Critic | None

    @property
    def present(self) -> list[Distribution | Critic]:
        return [self.policy, self.critic] if self.critic else [self.policy]

    @property
    def sizes(self) -> dict[str, int]:
        """The number of values in one row of each blob."""
        return {blob: size for output in self.present for blob, size in output.sizes.items()}

    def describe(self) -> dict[str, Any]:
        """The entries of model.json that `from_description` reads."""
        description: dict[str, Any] = {"critic": None, "support": None}
        for output in self.present:
            description.update(output.describe())
        return description


def named(
    names: Sequence[str | Atoms], actions: Actions, distributions: Mapping[str, str]
) -> Outputs:
    """From an agent's `outputs`, such as ("policy", "value")."""
    policies: list[Distribution] = []
    critics: list[Critic] = []
    for name in names if isinstance(names, (tuple, list)) else [names]:
        if isinstance(name, Atoms):
            policies.append(ReturnDistribution(actions, name.support))
        elif name == "policy":
            policies.append(policy_for(actions, distributions))
        elif isinstance(name, str) and name in _CRITICS:
            critics.append(_CRITICS[name](actions))
        else:
            raise CaffePGError(unknown("output", name, ["policy", *_CRITICS]))
    if len(policies) != 1 or len(critics) > policies[0].max_critics:
        raise CaffePGError(
            f"outputs must be 'policy', alone or with 'value' or 'q', or Atoms alone, not {names!r}"
        )
    return Outputs(policies[0], critics[0] if critics else None)


def from_description(description: Mapping[str, Any], actions: Actions) -> Outputs:
    if description["support"] is not None:
        return Outputs(ReturnDistribution(actions, description["support"]), None)
    names = ["policy", description["critic"]] if description["critic"] else ["policy"]
    return named(names, actions, description.get("distributions", {}))
