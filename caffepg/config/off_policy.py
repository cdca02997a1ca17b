"""The options that algorithms with a replay buffer share. They are Stable-Baselines3's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from caffepg.config.kinds import File, Schedule, TrainFreq
from caffepg.config.options import Trait, built_in, option
from caffepg.config.settings import DEFAULT_BATCH, AgentSettings, Settings
from caffepg.errors import CaffePGError

ACTION_NOISES = ("normal", "ornstein-uhlenbeck")
LEARNS = (
    "the run gets past it, so steps must be higher. To only collect, set gradient_steps to 0",
    lambda s: s.learning_starts < s.steps or not s.gradient_steps,
)
_LOW_ALPHA = 0.01
_FIRST_STEPS = 10_000  # Up to this step, metrics are by default recorded ten times as often.


@dataclass
class ReplayOptions(AgentSettings):
    """The options that `Agent.replay_buffer` applies."""

    demos: File | None = built_in(
        None,
        "Logged transitions to learn from: an .npz file, or the id or folder of a Minari dataset.",
        Trait.OF_ENV,
    )
    demo_ratio: float = option(
        0.5,
        "The share of each batch that comes from `demos`.",
        above=0,
        at_most=1,
        only_if=("demos is set", lambda s: s.demos),
    )
    her: bool = option(False, "Use hindsight replay, on an env with Gymnasium's goal interface.")
    n_sampled_goal: int = option(
        4,
        "The number of transitions with a new goal for each one with its own.",
        at_least=0,
        only_if=("her is on", lambda s: s.her),
    )
    goal_selection_strategy: str = option(
        "future",
        "A new goal is one that was achieved later in the episode, at its end, or anywhere in it.",
        choices=("future", "final", "episode"),
        only_if=("her is on", lambda s: s.her),
    )
    keep_replay: bool | None = option(
        None,
        "Whether a fine-tune keeps the replay buffer. By default it does if the env is the same.",
        only_if=("start_from is set", lambda s: s.start_from),
    )


@dataclass
class ReplaySettings(ReplayOptions, Settings):
    """`Settings` with the options for demonstrations and for hindsight replay."""

    def explores_at_first(self) -> bool:
        """Tell whether the first actions are to be random.

        Returns:
            False if the run starts from a trained policy.
        """
        return not (self.start_from or self.weights)


@dataclass
class OffPolicySettings(ReplaySettings):
    """`ReplaySettings` for an algorithm that alternates between a few steps and a few batches.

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
        layer_norm: Whether the critic's hidden layers have LayerNorm.
        dropout_rate: The share of their units that Dropout removes.
        critic_learning_rate: The critic's learning rate, if that is not `learning_rate`.
        critic_warmup: The env steps for which a trained actor waits for a new critic.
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
    layer_norm: bool = built_in(False, "Put LayerNorm into the critic's hidden layers.", Trait.NET)
    dropout_rate: float = built_in(
        0.0,
        "The share of the critic's hidden units that Dropout removes.",
        Trait.NET,
        at_least=0,
        below=1,
    )
    critic_learning_rate: Schedule | None = option(
        None, "The critic's learning rate. The default is `learning_rate`.", above=0
    )
    critic_warmup: int = option(
        1000,
        "If a trained actor comes without a critic, the critic learns alone for this many env "
        "steps. For 20 times as many, the actor then stays near its start. 0 frees it at once.",
        at_least=0,
        only_if=("start_from or weights is set", lambda s: not s.explores_at_first()),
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


@dataclass
class MaxEntropySettings(ContinuousControlSettings):
    """`ContinuousControlSettings` for a stochastic actor with a temperature α, as in SAC and TQC.

    Attributes:
        ent_coef: α, or "auto" to learn it.
        target_entropy: The entropy towards which a learned α steers, or "auto".
        target_update_interval: The gradient steps between updates of the target critic.
        policy_delay: The critic's steps for each step of the actor.
    """

    ent_coef: float | str = option(
        "auto",
        "The temperature α. `auto_0.1` learns it starting from 0.1. `auto` starts from 1, or from "
        "0.01 with `her`, `demos` or a trained actor.",
    )
    target_entropy: float | str = option(
        "auto",
        "The entropy towards which a learned α steers the policy. `auto` is minus the number "
        "of values in an action.",
        only_if=("ent_coef is learnt", lambda s: isinstance(s.ent_coef, str)),
    )
    target_update_interval: int = option(
        1, "The number of gradient steps between updates of the target critic.", at_least=1
    )
    policy_delay: int = option(
        1, "The number of the critic's steps for each step of the actor.", at_least=1
    )
    learning_rate: Schedule | None = 3e-4
    net: str | None = "sac"

    def initial_alpha(self) -> float:
        """Read `ent_coef`.

        Returns:
            The first α. It is low for a trained actor, whose actions then stay precise. It is also
                low with `her` or `demos` and scaled rewards, because the entropy bonus would
                outweigh a rare reward.
        """
        is_scaled = self.normalize_reward in (None, "reward_rms")  # None selects that too.
        has_rare_rewards = (self.her or self.demos) and is_scaled
        if self.ent_coef == "auto" and (has_rare_rewards or not self.explores_at_first()):
            return _LOW_ALPHA
        if not isinstance(self.ent_coef, str):
            return self.ent_coef
        word, _, number = self.ent_coef.partition("_")
        try:
            return float(number or 1) if word == "auto" else math.nan
        except ValueError:
            return math.nan

    def suited_reward_normalization(self) -> bool | str:
        """Choose how rewards are normalised by default.

        Returns:
            False if α is a fixed number, which is in the units of the env's rewards.
        """
        is_in_envs_units = not isinstance(self.ent_coef, str) and self.ent_coef > 0
        return False if is_in_envs_units else "reward_rms"

    def check(self) -> None:
        """Check the two options that may be text.

        Raises:
            CaffePGError: One of them is neither a number nor a known word.
        """
        if not (0 < self.initial_alpha() < math.inf or self.ent_coef == 0):
            raise CaffePGError(
                "ent_coef must be a number from 0 up, auto, or auto_ and a first value above 0 "
                f"such as auto_0.1, not {self.ent_coef!r}"
            )
        if isinstance(self.target_entropy, str) and self.target_entropy != "auto":
            cause = f"must be a number or auto, not {self.target_entropy!r}"
            raise CaffePGError(f"target_entropy {cause}")
