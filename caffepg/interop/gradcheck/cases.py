"""Finds the ways in which a net can be trained on an env, each with the losses that it has."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, Mapping, NamedTuple

import numpy as np
from gymnasium import spaces

from caffepg.agent.agent import Agent
from caffepg.backend.prototxt import recurrent
from caffepg.backend.prototxt.graph import Graph
from caffepg.config import convert
from caffepg.config.resolve import OptionSources
from caffepg.config.settings import AgentSettings
from caffepg.distributions.greedy import Atoms
from caffepg.envs.source import EnvSource
from caffepg.errors import quiet
from caffepg.interop.gradcheck import losses
from caffepg.nn import net_file
from caffepg.nn.network import Network
from caffepg.nn.outputs import ACTION, CRITICS
from caffepg.training.opening import in_memory


class Case(NamedTuple):
    """One agent that can be built from the user's files, and the losses that it can learn from."""

    options: Mapping[str, Any]
    losses: Mapping[str, Any]
    outputs: tuple[Any, ...] = ()
    algorithm: str | None = None  # If there is one, it builds the agent and a separate critic.

    @contextlib.contextmanager
    def build(self, env: str, **more: Any) -> Iterator[tuple[Agent, Network | None]]:
        """Yield the agent, and its separate critic if it has one."""
        options = {**self.options, **more}
        if self.algorithm is None:
            with Agent(env, outputs=self.outputs, **options) as agent:
                yield _unnormalized(agent), None
        else:
            options.update(squash=True, n_critics=2, buffer_size=options["batch_size"])
            with in_memory(self.algorithm, env, **options) as trainer:
                yield _unnormalized(trainer.agent), vars(trainer.algorithm)["critic"]


def _unnormalized(agent: Agent) -> Agent:
    """Drop the normaliser, whose statistics would differ between a rollout and its reference."""
    agent.model.normalizer = None
    return agent


def find(env: str, options: Mapping[str, Any]) -> list[Case]:
    """Return the cases that the outputs of the options' `net` and `critic_net` allow on an env."""
    settings = OptionSources(AgentSettings, options).resolve()
    with contextlib.closing(EnvSource(env).with_options(vars(settings)).make()) as instance:
        space, action_space = instance.observation_space, instance.action_space
    files = filter(None, (settings.net, settings.critic_net))
    with quiet():
        graphs = [net_file.read(name, settings.blobs, [], {}) for name in files]
    net, critic_net = graphs[0], graphs[-1]
    blobs = {blob for graph in graphs for blob in graph.blobs}
    is_discrete = isinstance(action_space, spaces.Discrete)
    is_bounded = isinstance(action_space, spaces.Box) and action_space.is_bounded()
    is_recurrent = recurrent.has_recurrence(net)
    keys = list(space) if isinstance(space, spaces.Dict) else []

    def takes_action(graph: Graph) -> bool:
        return ACTION in graph.pruned(["q"]).inputs and ACTION not in keys

    # For a Dict or Tuple action, the blobs may have the names of its parts.
    has_parts = isinstance(action_space, (spaces.Dict, spaces.Tuple))
    has_policy = has_parts or bool({"logits", "mean"}.intersection(net.blobs))
    if takes_action(net) and not has_policy and not settings.critic_net:  # The file is a critic.
        actor = "sac" if is_bounded else "policy"
        return find(env, {**options, "net": actor, "critic_net": settings.net})

    # A `critic_net` without any critic stays in the options, so that building the agent refuses it.
    alone = {**options, "critic_net": None} if set(CRITICS) & set(critic_net.blobs) else options

    def with_critic(blob: str) -> Case:
        named = {**losses.POLICY_LOSSES, blob: losses.CRITIC_LOSS}
        return Case(options if blob in critic_net.blobs else alone, named, ("policy", blob))

    greedy, actors = [], []
    if is_discrete and "atom_logits" in blobs:
        greedy.append(Case(alone, {"c51": losses.ATOMS_LOSS}, (Atoms(np.linspace(-1, 1, 51)),)))
    if is_discrete and "q" in net.blobs and not takes_action(net) and not is_recurrent:
        greedy.append(Case(alone, {"dqn": losses.HUBER_LOSS}, ("q",)))
    has_actor = is_bounded and "mean" in net.blobs and not is_recurrent and ACTION not in keys
    if has_actor and (takes_action(critic_net) or "value" not in blobs):
        actors = _actor_cases(options, net)
    if greedy and not has_policy:
        return greedy

    found = [with_critic("value")] * ("value" in blobs)
    has_q = "q" in blobs and (is_discrete or ACTION in blobs) and not is_recurrent
    if has_q and (not actors or _fit_in_one_net(settings, graphs)):
        found.append(with_critic("q"))
    policy_alone = Case(alone if actors else options, losses.POLICY_LOSSES, ("policy",))
    return [*(found or [policy_alone]), *greedy, *actors]


def _actor_cases(options: Mapping[str, Any], net: Graph) -> list[Case]:
    """Return the cases of an actor that follows the gradient of a separate critic."""
    distribution = convert.converted(AgentSettings, options).get("distribution")
    of_sac, of_critic = {"sac": losses.SAC_LOSS}, {"q": losses.TWIN_CRITIC_LOSS}
    if distribution:  # A deterministic actor has no distribution.
        is_gaussian = distribution in ("gaussian", "sde")
        return [Case(options, {**of_sac, **of_critic}, algorithm="sac")] * is_gaussian
    td3 = Case(options, {"td3": losses.TD3_LOSS, **of_critic}, algorithm="td3")
    return [td3, Case(options, of_sac, algorithm="sac")] if "log_std" in net.blobs else [td3]


def _fit_in_one_net(settings: AgentSettings, graphs: list[Graph]) -> bool:
    """Return whether the policy and its `q` can also be the outputs of one agent, as in QAC."""
    if len(graphs) == 1:
        return not net_file.is_shipped(settings.net)  # QAC gives a shipped net another critic.
    actor, critic = (
        {name for x in part.layers if x.type != "Input" for name in (x.name, *x.top)}
        for part in (graphs[0].pruned(["mean", "log_std"]), graphs[1].pruned(["q"]))
    )
    return not actor & critic
