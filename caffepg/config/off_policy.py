"""The options that algorithms with a replay buffer share. They are Stable-Baselines3's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from caffepg.config.kinds import File, TrainFreq
from caffepg.config.options import Trait, built_in, option
from caffepg.config.settings import DEFAULT_BATCH, Settings
from caffepg.errors import CaffePGError

ACTION_NOISES = ("normal", "ornstein-uhlenbeck")
LEARNS = (
    "the run gets past it, so steps must be higher. To only collect, set gradient_steps to 0",
    lambda s: s.learning_starts < s.steps or not s.gradient_steps,
)
_FIRST_STEPS = 10_000  # Up to this step, metrics are by default recorded ten times as often.


@dataclass
class OffPolicySettings(Settings):
    """`Settings` for an algorithm that alternates between a few steps and a few replayed batches.

    Such an algorithm may update after every step, so its metrics are recorded, shown and given to
    the callback only every `log_freq` steps. Each metric then has its latest value.

    Attributes:
        buffer_size: The capacity of the replay buffer.
        learning_starts: The env steps, over all slots, of random actions before learning.
        train_freq: The steps of each slot between updates, or "episode".
        gradient_steps: The batches in each update, or -1 for one for each collected transition.
        n_steps: The number of rewards in a target before it bootstraps.
        tau: The share of the way that a target net moves in one of its updates.
        log_freq: The env steps between rows of metrics.
    """

    buffer_size: int = option(
        1_000_000, "The number of transitions that the replay buffer holds.", at_least=1
    )
    learning_starts: int = option(
        100,
        "The number of env steps with random actions before learning starts.",
        at_least=0,
        only_if=LEARNS,
    )
    train_freq: TrainFreq = option(
        1,
        "The number of steps that each env takes between updates, or `episode` for one whole "
        "episode.",
    )
    gradient_steps: int = option(
        1,
        "The number of minibatches in each update. With -1 there is one for each transition that "
        "was collected.",
        at_least=-1,
    )
    n_steps: int = option(1, "The length of the n-step return.", at_least=1, at_most=1024)
    tau: float = option(
        0.005,
        "The share of the way to the online net that a target net moves in one update.",
        at_least=0,
        at_most=1,
    )
    log_freq: int | None = option(
        None,
        "The number of env steps between rows of metrics. The default is 100, and 1,000 from "
        "step 10,000 on.",
        at_least=1,
    )
    update: str = option("sequential", only_if=("there is no replay buffer", lambda s: False))
    n_envs: int = 1
    solver: File = "torch_adam"
    max_grad_norm: float | None = None
    pytorch_init: bool = True

    def __post_init__(self) -> None:
        self.batch_size = self.batch_size or DEFAULT_BATCH  # None would mean a whole rollout.
        self.pytorch_init = self.pytorch_init and not self.ortho_init

    def steps_per_rollout(self) -> int | None:
        """Tell how many steps each slot takes between two updates.

        Returns:
            `train_freq`, or None if each slot plays a whole episode.
        """
        return self.train_freq if isinstance(self.train_freq, int) else None

    def rows_in_net(self) -> int:
        """Tell the batch size of the training net, which does not depend on a rollout's size.

        Returns:
            The rows of one batch, summed over all ranks.
        """
        return self.batch_size or DEFAULT_BATCH

    def count_gradient_steps(self, before: int, after: int) -> int:
        """Compute how many batches to learn from after a rollout.

        Args:
            before: The env steps before the rollout.
            after: The env steps after it.

        Returns:
            0 until `learning_starts` has been passed, and then what `gradient_steps` asks for.
        """
        if after <= self.learning_starts:
            return 0
        return self.gradient_steps if self.gradient_steps >= 0 else after - before

    def records_metrics(self, before: int, after: int) -> bool:
        """Tell whether an update gets a row of metrics.

        Args:
            before: The env steps before the update.
            after: The env steps after it.

        Returns:
            Whether the update has reached a multiple of `log_freq`.
        """
        every = self.log_freq or (100 if before < _FIRST_STEPS else 1000)
        return before // every < after // every


@dataclass
class ContinuousControlSettings(OffPolicySettings):
    """`OffPolicySettings` for an actor in a bounded Box that learns from `Agent.critic`.

    Attributes:
        n_critics: The number of Q-functions in the critic.
        action_noise: "normal" or "ornstein-uhlenbeck", for `Agent.collect`.
        noise_std: The scale of that noise, for actions that are scaled to [-1, 1].
    """

    n_critics: int = built_in(
        2,
        "The number of Q-functions. Targets use the lowest of their values.",
        Trait.NET,
        at_least=1,
        at_most=64,
    )
    action_noise: str | None = option(
        None, "The kind of noise that is added to actions for exploration.", choices=ACTION_NOISES
    )
    noise_std: float = option(
        0.1,
        "The standard deviation of `action_noise`, for actions that are scaled to [-1, 1].",
        at_least=0,
        only_if=("action_noise is set", lambda s: s.action_noise),
    )
    squash: bool = True
    separate_critic: ClassVar[bool] = True

    def check_spaces(self, observation_space: Any, action_space: Any) -> None:
        """Refuse actions that cannot be scaled to [-1, 1].

        Args:
            observation_space: The env's observation space.
            action_space: The env's action space.

        Raises:
            CaffePGError: The actions are not a bounded Box, or `squash` is off.
        """
        if not hasattr(action_space, "is_bounded"):
            raise CaffePGError(
                "this algorithm follows the critic's gradient with respect to the action, so it "
                f"needs a Box of continuous actions, not {action_space}. dqn takes Discrete "
                "actions, and ppo and trpo take any"
            )
        if not action_space.is_bounded():
            raise CaffePGError(
                "this algorithm scales actions to their bounds, so it needs a bounded Box, not "
                f"the unbounded {action_space}. Give the env finite bounds, or use ppo or trpo"
            )
        if not self.squash:
            raise CaffePGError("this algorithm bounds its actions by tanh, so it needs squash")
