"""An agent's parts, its lock and its state. `Agent` adds the public interface to this class."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Collection, Mapping, Sequence, TypeVar

import numpy as np

from caffepg import tracing
from caffepg.agent import build
from caffepg.agent.action_values import ActionValues
from caffepg.agent.buffers import BufferFactory
from caffepg.agent.collector import Collector
from caffepg.agent.env_access import EnvAccess
from caffepg.agent.env_advice import Advisor
from caffepg.agent.env_journal import EnvJournal
from caffepg.agent.learner import Learner
from caffepg.agent.networks import NetworkFactory
from caffepg.agent.policy import Policy
from caffepg.agent.restraint import Restraint
from caffepg.agent.state import StateReader
from caffepg.backend import blas
from caffepg.backend.prototxt import solver_spec
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.prototxt.python_layers import as_written
from caffepg.data.episodes import EpisodeStats
from caffepg.data.rollout import Rollout
from caffepg.distributions.exploration import Exploration
from caffepg.envs import global_random
from caffepg.envs.vec_env import VecEnv
from caffepg.errors import CaffePGError, log
from caffepg.nn.network import Network, RunContext
from caffepg.runs.checkpoints import Checkpoint

Self = TypeVar("Self", bound="BaseAgent")


class BaseAgent:
    """The parts of an agent, and what the training loop asks of them. Nothing here is public.

    Args:
        setup: The settings and the envs.
        outputs: As for `Agent`.
        keeps_journal: Whether the state has the changes that are made through `agent.envs`.

    Attributes:
        model: The net with its spaces, outputs and normaliser.
        vec_env: This rank's envs.
        pretrained: The caffemodel of the option `weights`, in a new run.
        chosen: The value of each option that the settings have left open.
    """

    def __init__(self, setup: build.Setup, outputs: Sequence[Any], keeps_journal: bool) -> None:
        settings = self._settings = setup.settings
        comm = self._comm = setup.comm
        self._stack = contextlib.ExitStack()  # It has what closing the agent closes.
        self._lock = threading.RLock()  # Each call holds it, and each pass in the training net.
        self._is_closed = False
        self._warm_start = setup.warm_start
        self.pretrained = setup.pretrained
        self._rng = np.random.default_rng([settings.seed, 2, comm.rank])
        self._advisor: Advisor | None = None
        self._restraint: Restraint | None = None
        self._warm_start = setup.warm_start
        self._before_rollout: Callable[[int | None], None] | None = None
        stats = self._stats = EpisodeStats(settings.steps)

        self.vec_env = setup.vec_env
        self.model, self.chosen = build.model_for(setup, outputs)
        model = self.model
        self._locks = [self._lock, model.parameters.lock]
        solver = build.solver_for(setup)
        self._policy = Policy(model, setup.env_source.stored(), settings.seed + comm.rank)

        slots = build.own_slots(settings, comm)
        normalize_reward = self.chosen.get("normalize_reward", settings.normalize_reward)
        self._collector = Collector(model, self.vec_env, slots, settings, normalize_reward, comm)
        self._has_new_normalizer = not (model.normalizer and model.normalizer.count)
        if source := setup.pretrained or setup.warm_start:
            self._collector.restore_reward_statistics(source.reward_statistics(normalize_reward))
        is_new = not (setup.checkpoint or setup.warm_start)
        if model.normalizer and self._has_new_normalizer and is_new:
            model.normalizer.centre(self._collector.slots.obs, comm.allreduce)
        self._journal = EnvJournal(self._collector)
        self._envs = EnvAccess(
            self._collector, self._lock, self._journal if keeps_journal else None
        )

        has_mask = any(comm.allgather(self._collector.slots.action_mask is not None, "masks"))
        self._run_context = RunContext(comm, lambda: stats.remaining, model.observations)
        self._learner = Learner(model, solver, settings, has_mask, self._run_context)
        self._networks = NetworkFactory(settings, self._run_context, setup.warm_start)
        self._buffers = BufferFactory(setup, model, self._collector, self._rng)
        threads = build.threads_for(setup, model, self._learner.sampler.capacity)
        if threads > 1:
            setup.stack.enter_context(blas.threads(threads))

    @classmethod
    def for_run(cls: type[Self], setup: build.Setup, outputs: Sequence[Any]) -> Self:
        """Return the agent of a run, whose envs the owner of `setup.stack` closes."""
        agent = cls.__new__(cls)
        BaseAgent.__init__(agent, setup, outputs, keeps_journal=True)
        return agent

    def _require_open(self) -> None:
        if tracing.watch(self, "_is_closed"):
            raise CaffePGError("this agent is closed; only its policy can still be used")

    def _collect(
        self, n_steps: int | None, exploration: Exploration, info_keys: Sequence[str]
    ) -> Rollout:
        self._require_open()
        stats = self._stats
        self.model.parameters.check_finite()
        if self._before_rollout:
            self._before_rollout(n_steps)
            self._before_rollout = None
        stats.read_schedules()
        self.model.follow_schedules(self._settings, stats.remaining)
        rollout, ended, *of_infos = self._collector.collect(n_steps, exploration, info_keys)
        for of_rank in self._comm.allgather((len(rollout.next_row), ended, *of_infos), "rollout"):
            stats.add(*of_rank)
        if self._restraint:
            self._restraint.follow(stats.steps)
        if self._advisor and not self._advisor.is_done:
            self._advisor.see(rollout, ended)
        return rollout

    def _critic(self, count: int, size: int) -> Network:
        settings: Any = self._settings
        critic = self._networks.critic(self.model, count, size, self._learner.sampler.capacity)
        self._note_network(critic)
        is_trained = settings.start_from or settings.weights
        warmup = getattr(settings, "critic_warmup", 0)
        if is_trained and warmup and self._networks.has_new_critic and not self._restraint:
            self._restraint = Restraint(self._policy.params(), settings.learning_starts, warmup)
            if self.model.normalizer:  # Other statistics would change the actor's actions too.
                self.model.normalizer.freeze()
            if self._comm.rank == 0:
                log.info("the new critic learns alone for %d steps (critic_warmup)", warmup)
        elif warmup and self._warm_start and not self._restraint:
            self._restraint = self._warm_start.unfinished_restraint(self._policy.params())
        return critic

    def _note_network(self, network: Network) -> None:
        if self._policy.action_values is None:
            self._policy.action_values = ActionValues.of(network)

    # Around the updates

    def start_advice(self) -> None:
        """Let the coming rollouts be checked for anything that makes learning hard."""
        self._advisor = Advisor(self.model, self.vec_env, self._settings)

    def finish_advice(self) -> None:
        if self._advisor:
            self._advisor.finish()

    def before_next_rollout(self, function: Callable[[int | None], None]) -> None:
        """Have the next `collect` call `function` with its `n_steps`, before it takes a step."""
        self._before_rollout = function

    def read_schedules(self) -> None:
        self._stats.read_schedules()

    def renew_first_episodes(self) -> None:
        """Start the first episodes again, if the envs have been changed since their reset."""
        self._collector.renew_first_episodes()

    def lend_envs(self) -> VecEnv:
        """Return the envs for an evaluation. The next rollout replays their episodes."""
        self._collector.give_up_envs()
        return self.vec_env

    @property
    def episodes(self) -> int:
        return self._stats.episodes

    def rollout_metrics(self) -> dict[str, float]:
        """Return the means over the latest episodes, and the learning rate."""
        return {
            **self._stats.episode_means,
            **self._stats.info_means,
            "train/learning_rate": self._learner.optimizer.learning_rate(),
        }

    def take_loss_metrics(self) -> dict[str, float]:
        return self._learner.take_metrics()

    def drop_loss_metrics(self) -> None:
        self._learner.records = []

    def critic_graphs(self) -> list[Graph]:
        return self._networks.critic_graphs

    def prototxts(self) -> dict[str, str]:
        """Return the net, the training net and the solver, as files that stock Caffe loads."""
        solver = self._learner.optimizer.solver.param
        return {
            "net.prototxt": as_written(self.model.graph).text(),
            "train.prototxt": as_written(self._learner.network.graph).text(),
            "solver.prototxt": solver_spec.text(solver, net="train.prototxt"),
        }

    # Checkpoints

    def checkpoint_files(self) -> dict[str, bytes]:
        """Return the files of the model and of the solver, which are the same on all ranks."""
        solver = self._learner.optimizer.solver
        return {
            **self.model.to_files(),
            "solver.prototxt": solver_spec.text(solver.param).encode(),
            "solver.solverstate": solver.state(),
        }

    def shared_state(self) -> dict[str, Any]:
        """Return the state that is the same on all ranks."""
        return {**self._stats.state(), "env_name": self._buffers.env_name}

    def rank_state(self) -> dict[str, Any]:
        """Return the state that each rank has of its own."""
        return {
            "rng": self._rng.bit_generator.state,
            "policy_rng": self._policy.rng.bit_generator.state,
            "global_random": global_random.state(),
            "networks_made": self._networks.count,
            "collector": self._collector.state(),
            "gradients": self._learner.optimizer.unapplied(),
            "env_changes": self._journal.entries,
            "restraint": self._restraint and self._restraint.state(),
        }

    def restore(
        self, checkpoint: Checkpoint, state: Mapping[str, Any], begin: Callable[[], None]
    ) -> Mapping[str, Any]:
        """Restore all but the model, which the agent was built with.

        Args:
            checkpoint: The checkpoint, which may be from another number of ranks.
            state: The shared state, with each rank's state under "ranks".
            begin: May make the run's first networks again, which then get the same seeds.

        Returns:
            The state of the rank that this rank continues.
        """
        comm = self._comm
        optimizer = self._learner.optimizer
        ranks = state["ranks"]
        self._stats.restore(state)
        optimizer.solver.restore(checkpoint.files["solver.solverstate"], str(checkpoint.path))
        if len(ranks) == comm.size:
            own = ranks[comm.rank]
            self._rng.bit_generator.state = own["rng"]
            self._policy.rng.bit_generator.state = own["policy_rng"]
            self._collector.restore(own["collector"])
            if own["global_random"]:
                global_random.restore(own["global_random"])
        else:
            own = ranks[0]
            self._collector.restart([rank["collector"] for rank in ranks])
            if comm.rank == 0:
                log.warning(
                    f"the run was saved by {len(ranks)} process(es), and {comm.size} resume it, "
                    "so its unfinished episodes start again"
                )
        self._journal.restore(own["env_changes"], self.state_reader(ranks))
        for rank in ranks[comm.rank :: comm.size]:  # The next step sums over the ranks.
            optimizer.add_unapplied(rank["gradients"])
        optimizer.has_gradients = ranks[0]["gradients"] is not None
        begin()
        self._restraint = Restraint(**own["restraint"]) if own.get("restraint") else None
        self._networks.count = own["networks_made"]
        return own

    def state_reader(self, ranks: Sequence[Any]) -> StateReader:
        """Return a reader that attaches stored networks and replay buffers to this agent."""
        seed = self._settings.seed
        return StateReader(seed, self._run_context, self._buffers.empty, self._note_network, ranks)

    def refuse_lost_changes(self, without: Collection[str]) -> None:
        self._journal.refuse_lost(without)

    def plan_replay(self, is_wanted: bool) -> int:
        """Decide whether unfinished episodes are replayed. Return all ranks' steps for that."""
        if not is_wanted:
            self._collector.skip_replay()
        return sum(self._comm.allgather(self._collector.steps_to_replay(), "replay"))
