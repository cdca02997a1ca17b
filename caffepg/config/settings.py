"""The options that all algorithms share. Each algorithm declares its own options in its file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from caffepg import limits
from caffepg.config.kinds import File, NetArch, OneOrByKey, RewardNormalization, Schedule, Wrappers
from caffepg.config.options import Fact, Trait, built_in, option

DEFAULT_BATCH = 256
DEFAULT_SEQUENCE = 32


class Activation(NamedTuple):
    """An activation function in PyTorch and in Caffe.

    Attributes:
        torch_name: The name of the class in `torch.nn`.
        layer_type: The type of the Caffe layer.
        settings: The Caffe layer's other fields.
        in_place: Whether the layer may overwrite its input, which its backward pass does not need.
    """

    torch_name: str
    layer_type: str
    settings: dict[str, dict[str, Any]] = {}
    in_place: bool = False


ACTIVATIONS = {
    "tanh": Activation("Tanh", "TanH", in_place=True),
    "relu": Activation("ReLU", "ReLU", in_place=True),
    "leaky_relu": Activation("LeakyReLU", "ReLU", {"relu_param": {"negative_slope": 0.01}}),
    "elu": Activation("ELU", "ELU", {"elu_param": {"alpha": 1.0}}),
    "prelu": Activation("PReLU", "PReLU", {"prelu_param": {"channel_shared": True}}),
    "sigmoid": Activation("Sigmoid", "Sigmoid", in_place=True),
    "softplus": Activation("Softplus", "BNLL"),
}
ACTIVATION_OF_TORCH = {kind.torch_name: name for name, kind in ACTIVATIONS.items()}
# The groups in `--help`. Each title is keyed by the first option of its group.
GROUPS = {
    "steps": "the run",
    "net": "the net",
    "distribution": "the actions",
    "solver": "the update",
    "env_kwargs": "the envs",
    "fast": "speed",
    "eval_freq": "evaluation and saving",
}


def _has_minibatches(settings: AgentSettings) -> bool:
    steps, size = settings.steps_per_rollout(), settings.batch_size
    return bool(size and (steps is None or size < steps * settings.n_envs))


@dataclass
class AgentSettings:
    """The options for the envs, the net and the solver. Each field has its own help text."""

    # Whether `critic_net` is meant for `Agent.critic`, and is no part of the agent's own net.
    separate_critic: ClassVar[bool] = False

    steps: int = option(
        100_000, "The number of env steps to train for, summed over all envs.", at_least=1
    )
    seed: int = option(
        0, "The seed of the initial parameters, the envs and all sampling.", at_least=0
    )
    n_envs: int = option(
        8,
        "The number of envs that run side by side. Each fills one row (slot) of the batch.",
        at_least=1,
        at_most=limits.SLOTS,
    )
    gamma: float = option(0.99, "The discount factor.", at_least=0, at_most=1)

    # The net
    net: File | None = built_in(
        None,
        "A prototxt file, or the name of a shipped net. By default, caffepg picks a shipped net "
        "that suits the observations.",
        Trait.NET,
    )
    critic_net: File | None = built_in(
        None, "A prototxt file or a shipped net for the critic, if `net` has no critic.", Trait.NET
    )
    blobs: dict[str, str] = built_in(
        {},
        "The names that your net has for the blobs that caffepg needs, as in `obs=data "
        "logits=fc3`.",
        Trait.NET,
    )
    net_arch: NetArch | None = built_in(
        None,
        "The widths of a shipped net's hidden layers, as in `128 128` or `pi=[64] vf=[256,256]`.",
        Trait.NET | Trait.IN_NET_FILE,
    )
    activation: str | None = built_in(
        None,
        "The activation function of a shipped net's hidden layers.",
        Trait.NET | Trait.IN_NET_FILE,
        choices=tuple(ACTIVATIONS),
    )
    lstm_hidden_size: int | None = built_in(
        None,
        "The number of units in each LSTM of the shipped net `lstm`. The default is 64.",
        Trait.NET | Trait.IN_NET_FILE,
        at_least=1,
    )
    n_lstm_layers: int | None = built_in(
        None,
        "The number of stacked LSTMs in the policy, and in the critic, of the shipped net "
        "`lstm`. The default is 1.",
        Trait.NET | Trait.IN_NET_FILE,
        at_least=1,
        at_most=16,
    )
    features_extractor: str | None = built_in(
        None,
        "Treat observations as Stable-Baselines3 does. Only three axes of bytes from 0 to 255 "
        "then count as an image, which is flattened or goes through the Nature CNN.",
        Trait.NET | Trait.IN_NET_FILE,
        choices=("flatten", "nature_cnn"),
    )
    flatten_grids: bool | None = built_in(
        None,
        "Treat a small array of bytes as numbers for an MLP, and not as an image. By default this "
        "is done if an episode starts with no value above 31.",
        Trait.NET | Trait.AUTOMATIC,
        only_with=Fact.GRID,
    )
    weights: File | None = option(
        None, "A caffemodel whose layers are copied into the layers of the same name."
    )
    start_from: File | None = option(
        None, "A run to fine-tune. The new run takes over its net, parameters and normalisers."
    )
    ortho_init: bool | None = built_in(
        None,
        "Initialise the weights orthogonally instead of by the prototxt's fillers. By default, "
        "only shipped nets are initialised this way.",
        Trait.IN_NET_FILE,
    )
    pytorch_init: bool = built_in(
        False, "Initialise the weights and biases as PyTorch's layers do.", Trait.IN_NET_FILE
    )
    sequence_length: int | None = built_in(
        None,
        "The number of steps through which a recurrent net backpropagates. The default is at "
        "most 32.",
        Trait.NET,
        at_least=1,
        at_most=1024,
        only_with=Fact.RECURRENT,
    )

    # The actions
    distribution: OneOrByKey | None = built_in(
        None,
        "The distribution of the actions: `gaussian`, `von_mises` or `sde` for a Box, and "
        "`categorical` or `bernoulli` for bits. `aim=von_mises` sets it for one part of a Dict "
        "action.",
        Trait.ACTIONS,
    )
    squash: bool = built_in(
        False,
        "Map Box actions into their bounds with tanh, instead of clipping them.",
        Trait.ACTIONS,
        only_with=Fact.BOX,
    )
    rescale_actions: bool | None = built_in(
        None,
        "Map the net's range from -1 to 1 linearly onto the bounds of Box actions. By default this "
        "is done, unless `squash` is set or the net scales its mean itself.",
        Trait.ACTIONS | Trait.AUTOMATIC,
        only_with=Fact.BOX,
    )
    log_std_init: float | None = built_in(
        None,
        "The initial log standard deviation of Box actions. By default, the net's file decides.",
        Trait.IN_NET_FILE,
        at_least=-20,
        at_most=20,
        only_with=Fact.BOX,
    )
    concentration: list[float] | None = built_in(
        None,
        "The concentration of `von_mises`: one fixed value, or the first and last value of a "
        "linear schedule. By default it is learnt.",
        Trait.ACTIONS,
        above=0,
        at_most=10**6,
    )
    use_sde: bool = built_in(
        False,
        "Explore with state-dependent noise. This is the same as `distribution=sde`.",
        Trait.ACTIONS | Trait.IN_NET_FILE,
    )
    sde_sample_freq: int = built_in(
        -1,
        "The number of steps after which state-dependent noise is drawn again. With -1 it is "
        "drawn once for each rollout.",
        Trait.ACTIONS,
        at_least=-1,
        only_with=Fact.SDE,
    )
    action_masks: bool = built_in(True, "Obey the action masks that the env gives.", Trait.ACTIONS)
    part_rewards: dict[str, str] = built_in(
        {},
        "Give a part of a Dict action its own reward, which is read from this key of `info`, as "
        "in `stop=stop_reward`.",
        traits=Trait.OF_ENV,
    )

    # The update
    solver: File = option(
        "adam", "A solver prototxt file, or one of `adam`, `torch_adam`, `rmsprop` and `sgd`."
    )
    learning_rate: Schedule | None = built_in(
        None,
        "The learning rate. `lin_1e-3` falls linearly from 1e-3 to 0. If it is not set, the "
        "solver's `base_lr` is used.",
        Trait.IN_SOLVER_FILE,
        at_least=0,
    )
    max_grad_norm: float | None = built_in(
        0.5,
        "The norm to which the gradient is clipped. `none` turns clipping off.",
        Trait.IN_SOLVER_FILE,
        above=0,
    )
    batch_size: int | None = option(
        DEFAULT_BATCH,
        "The number of samples in a minibatch. With `none`, the whole rollout is one minibatch.",
        at_least=1,
        at_most=2**62,
    )
    select: str = option(
        "mask",
        "Whether the sample weights enter the net as the advantage mask or through a gather "
        "layer. The gradient is the same.",
        choices=("mask", "gather"),
    )
    update: str = option(
        "sequential",
        "`sequential` takes a solver step after each minibatch. `accumulate` adds up the "
        "gradients of all minibatches and takes one step.",
        choices=("sequential", "accumulate"),
        only_if=("a rollout has several minibatches", _has_minibatches),
    )

    # The envs
    env_kwargs: dict[str, Any] = option({}, "Keyword arguments for the env, as in `gravity=-5`.")
    wrappers: Wrappers = built_in(
        [],
        "Wrappers for each env, each given as `Name`, `module:Name` or `{Name: {arguments}}`.",
        Trait.WRAPPING,
    )
    frame_stack: int = built_in(
        1,
        "The number of consecutive observations that are stacked into one.",
        Trait.WRAPPING,
        at_least=1,
        at_most=1024,
    )
    info_keys: list[str] = built_in(
        [],
        "Keys of numbers in an episode's last `info`. Each is logged as `rollout/KEY`.",
        traits=Trait.OF_ENV,
    )
    normalize_obs: bool | None = built_in(
        None,
        "Normalise the observations by their running mean and standard deviation. By default this "
        "is done for a Box of numbers, unless the net scales its input itself.",
        Trait.SCALE | Trait.AUTOMATIC,
        only_with=Fact.NUMBERS,
    )
    normalize_reward: RewardNormalization | None = built_in(
        None,
        "Divide the rewards by the running root mean square of the discounted return "
        "(`return_rms`) or of the reward (`reward_rms`). `balanced_rms` makes steady rewards "
        "smaller than that, and varied ones larger. `true` divides by the return's standard "
        "deviation and clips at 10, as Stable-Baselines3 does. The default suits the algorithm.",
        Trait.SCALE | Trait.AUTOMATIC,
    )
    reward_scale: float = built_in(
        1.0,
        "A factor for the rewards that the algorithm learns from. Scores are not affected.",
        Trait.SCALE,
        above=0,
    )
    clip_reward: float | None = built_in(
        None,
        "Clip the rewards that the algorithm learns from to plus or minus this value.",
        Trait.SCALE,
        above=0,
    )

    # Speed
    fast: bool = option(
        True, "Use caffepg's tuned layers and solvers. `--no-fast` uses only those of stock Caffe."
    )
    jit: bool = option(
        True,
        "Record each update once and replay it. `--no-jit` runs all of it in Python, for a "
        "debugger. The results are the same.",
    )
    workers: int = built_in(
        0,
        "The number of worker processes that step the envs. With 0, this process steps them.",
        at_least=0,
        at_most=1024,
        traits=Trait.ENV_MAKING,
    )
    native_vector: bool = built_in(
        False,
        "Use the env's own vectorised implementation, if it registers one.",
        traits=Trait.OF_ENV,
    )
    envpool: bool = built_in(
        False, "Train on envpool's multithreaded C++ version of the env.", traits=Trait.OF_ENV
    )
    threads: int | None = option(
        None,
        "The number of threads for matrix products. The default is 1, unless the net is large.",
        at_least=1,
        at_most=1024,
    )

    def steps_per_rollout(self) -> int | None:
        """Tell how many steps each slot takes in a rollout.

        An algorithm with rollouts of a fixed length overrides this method. A rollout that is too
        large is then refused at the start, and the training net is no larger than a rollout.

        Returns:
            The number of steps, or None if the number is not fixed.
        """
        return None

    def slots_per_group(self) -> int:
        """Tell how many neighbouring slots start their episodes from the same seeds.

        Returns:
            The option `group_size`, or 1 if there is no such option.
        """
        return getattr(self, "group_size", None) or 1

    def suited_reward_normalization(self) -> bool | str:
        """Choose the option `normalize_reward`, if the user has left it open.

        Returns:
            "reward_rms", which brings the rewards near 1. "return_rms" does that for a critic's
                targets instead. An algorithm that has an option in the units of the rewards returns
                False if that option is set.
        """
        return "reward_rms"

    def check(self) -> None:
        """Raise CaffePGError if options conflict. A subclass overrides this method."""

    def check_spaces(self, observation_space: Any, action_space: Any) -> None:
        """Raise CaffePGError if the algorithm cannot work on an env, before any net is built.

        Args:
            observation_space: The env's observation space.
            action_space: The env's action space.
        """

    def rows_in_net(self) -> int:
        """Compute the batch size of the training net.

        Returns:
            The rows of one batch, summed over all ranks.
        """
        steps = self.steps_per_rollout()
        if steps is None:
            return self.batch_size or DEFAULT_BATCH
        rollout = steps * self.n_envs
        return min(self.batch_size or rollout, rollout)

    def steps_in_sequence(self) -> int:
        """Compute the length of the sequences that make up a recurrent net's batches.

        Returns:
            The option `sequence_length`, or else a length that fits both a batch and a rollout.
        """
        if self.sequence_length:
            return self.sequence_length
        longest = min(DEFAULT_SEQUENCE, self.rows_in_net())
        return min(longest, self.steps_per_rollout() or longest)


@dataclass
class Settings(AgentSettings):
    """The options that every algorithm has. An algorithm's `Settings` dataclass adds its own.

    The class also inherits the options for the envs, the net and the solver. `caffepg train ALGO
    --help` lists all options with their defaults. A subclass may give an inherited option a new
    default, and the option then keeps its help text and its rules.

    Attributes:
        eval_freq: The env steps between evaluations. The model with the best score is kept.
        n_eval_episodes: The episodes in each evaluation.
        eval_env: The env to evaluate on, if it is not the env that the run trains on.
        eval_env_kwargs: The arguments of the env for evaluation.
        best_by: The evaluation metric that picks the best model. The mean return breaks a tie.
        target_score: Training stops once the mean return of an evaluation reaches this score.
        checkpoint_freq: The env steps between checkpoints; by default, about 10 seconds' worth.
        tensorboard: Whether to write TensorBoard event files.
        callbacks: The names of callbacks, which a resumed run makes again.
    """

    eval_freq: int | None = option(
        None,
        "Evaluate the policy after every so many env steps, and keep the best model.",
        at_least=1,
    )
    n_eval_episodes: int = option(
        10,
        "The number of episodes in each evaluation. With 0, the final evaluation is skipped.",
        at_least=0,
    )
    eval_env: str | None = built_in(
        None,
        "The id of the env to evaluate on. The default is the env that the run trains on.",
        traits=Trait.OF_ENV,
        only_if=("n_eval_episodes is above 0", lambda s: s.n_eval_episodes),
    )
    eval_env_kwargs: dict[str, Any] = built_in(
        {},
        "Keyword arguments for the env of an evaluation. If that is the training env, they "
        "override its `env_kwargs`.",
        traits=Trait.OF_ENV,
        only_if=("n_eval_episodes is above 0", lambda s: s.n_eval_episodes),
    )
    best_by: str = built_in(
        "mean_reward",
        "The evaluation metric whose highest value picks the best model: `mean_reward`, "
        "`success_rate` or one of `info_keys`. With `-KEY`, the lowest value is best.",
        traits=Trait.OF_ENV,
    )
    target_score: float | None = built_in(
        None,
        "Stop training once the mean return of an evaluation reaches this score.",
        traits=Trait.OF_ENV,
    )
    checkpoint_freq: int | None = option(
        None,
        "The number of env steps between checkpoints. By default, a checkpoint is written about "
        "every 10 seconds.",
        at_least=1,
    )
    tensorboard: bool = option(False, "Write TensorBoard event files into the run directory.")
    callbacks: list[str] = option(
        [], "Subclasses of `caffepg.Callback`, each given as `module:Class`."
    )

    def evaluates_every(self) -> int | None:
        """Tell how many env steps lie between evaluations.

        Returns:
            `eval_freq`; or 10,000 if only `target_score` is set; or None if neither is set.
        """
        return self.eval_freq or (None if self.target_score is None else 10_000)

    def records_metrics(self, before: int, after: int) -> bool:
        """Tell whether an update gets a row of metrics. An evaluation and the last update do.

        Args:
            before: The env steps before the update.
            after: The env steps after it.

        Returns:
            True. An algorithm whose updates are very short overrides this method.
        """
        return True


@dataclass
class PolicyGradientSettings(Settings):
    """`Settings` with two more options, which an algorithm's `update` has to apply itself.

    Attributes:
        ent_coef: The coefficient of the entropy bonus, as a constant or a schedule.
        normalize_advantage: Whether to standardise the advantages of each batch.
    """

    ent_coef: Schedule = option(
        0.0,
        "The coefficient of the entropy bonus. `lin_0.01` falls linearly from 0.01 to 0.",
        at_least=0,
    )
    normalize_advantage: bool = option(False, "Standardise the advantages of each minibatch.")

    def __post_init__(self) -> None:
        # A rollout of whole episodes has no fixed size that a batch could have.
        if self.batch_size is None and self.steps_per_rollout() is None:
            self.batch_size = DEFAULT_BATCH


@dataclass
class GroupSettings(PolicyGradientSettings):
    """The settings of an algorithm that compares episodes from one start state, such as RLOO.

    Attributes:
        group_size: The number of neighbouring slots whose episodes start from the same seed.
        baseline: "leave_one_out" subtracts the mean return of the group's other episodes, "mean"
            subtracts the whole group's mean, and "normalized" also divides by the group's standard
            deviation.
    """

    group_size: int = option(
        4, "The number of episodes that start from the same state and are compared.", at_least=2
    )
    baseline: str = option(
        "leave_one_out",
        "`leave_one_out` subtracts the mean return of the group's other episodes. `mean` "
        "subtracts the mean of the whole group, and `normalized` also divides by its standard "
        "deviation.",
        choices=("leave_one_out", "mean", "normalized"),
    )
    n_envs: int = 16
    gamma: float = 1.0
