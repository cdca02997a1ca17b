"""The options that all algorithms share. Each algorithm declares its own options in its file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from caffepg import limits
from caffepg.config.kinds import File, NetArch, OneOrByKey, Schedule, Wrappers
from caffepg.config.options import option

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


@dataclass
class AgentSettings:
    """The options for the envs, the net and the solver. Each field has its own help text."""

    steps: int = option(100_000, "env steps to train for, over all slots", at_least=1)
    seed: int = option(0, "seeds the weights, the envs and all sampling", at_least=0)
    n_envs: int = option(8, "batch slots, each with an env", at_least=1, at_most=limits.SLOTS)
    gamma: float = option(0.99, "the discount", at_least=0, at_most=1)

    # The net
    net: File | None = option(
        None, "a prototxt, or a shipped net's name; by default, one that suits the observations"
    )
    critic_net: File | None = option(None, "a second net for the critic, if `net` has none")
    blobs: dict[str, str] = option({}, "the net's own names for ours, as in obs=data logits=fc3")
    net_arch: NetArch | None = option(
        None, "the widths of a shipped net's hidden layers: 128 128, or pi=[64] vf=[256,256]"
    )
    activation: str | None = option(None, "of those layers", choices=tuple(ACTIVATIONS))
    lstm_hidden_size: int | None = option(
        None, "the units in each LSTM of the shipped net lstm; by default, 64", at_least=1
    )
    n_lstm_layers: int | None = option(
        None, "stacked LSTMs in each trunk of that net; by default, 1", at_least=1, at_most=16
    )
    features_extractor: str | None = option(
        None,
        "treat images as Stable-Baselines3 does: only three axes of bytes from 0 to 255 are an "
        "image, which a shipped MLP gets flattened or through the Nature CNN",
        choices=("flatten", "nature_cnn"),
    )
    weights: File | None = option(None, "a caffemodel to start from")
    start_from: File | None = option(None, "a run whose net, weights and normalisers to start from")
    ortho_init: bool | None = option(
        None, "orthogonal weights in place of the fillers'; by default, for shipped nets only"
    )
    pytorch_init: bool = option(False, "weights and biases that start as PyTorch's layers' do")
    sequence_length: int | None = option(
        None,
        f"the steps that a recurrent net's gradient goes through; by default, {DEFAULT_SEQUENCE} "
        "at most",
        at_least=1,
        at_most=1024,
    )

    # The actions
    distribution: OneOrByKey | None = option(
        None,
        "gaussian, von_mises or sde for a Box, and categorical or bernoulli for bits; for one "
        "part of the action, as in aim=von_mises",
    )
    squash: bool = option(False, "squash Box actions into their bounds by tanh; otherwise clip")
    log_std_init: float | None = option(
        None, "the first log_std of a Box; by default, the net's", at_least=-20, at_most=20
    )
    concentration: list[float] | None = option(
        None,
        "of von_mises: one value, or the first and last of a linear schedule; by default, learnt",
        above=0,
        at_most=10**6,
    )
    use_sde: bool = option(False, "state-dependent noise: the same as distribution=sde")
    sde_sample_freq: int = option(
        -1, "draw sde's noise anew every so many steps; -1 for once in a rollout", at_least=-1
    )
    part_rewards: dict[str, str] = option(
        {}, "the key in info of a part's own reward, as in stop=stop_reward"
    )

    # The update
    solver: File = option("adam", "a solver prototxt, or adam, torch_adam, rmsprop or sgd")
    learning_rate: Schedule | None = option(
        None, "lin_1e-3 falls linearly to 0; by default, the solver's base_lr", at_least=0
    )
    max_grad_norm: float | None = option(0.5, "clip the gradient to this norm", above=0)
    batch_size: int | None = option(
        DEFAULT_BATCH, "rows in a batch; none for the whole rollout", at_least=1
    )
    select: str = option("mask", "how sample weights enter the net", choices=("mask", "gather"))
    update: str = option(
        "sequential",
        "update after each batch, or add all batches' gradients up and update once",
        choices=("sequential", "accumulate"),
    )

    # The envs
    env_kwargs: dict[str, Any] = option({}, "arguments for the env, as in gravity=-5")
    wrappers: Wrappers = option([], "wrappers for each env: Name, module:Name, {Name: {arguments}}")
    frame_stack: int = option(1, "how many observations to stack", at_least=1, at_most=1024)
    info_keys: list[str] = option([], "numbers in an episode's last info, to log as rollout/KEY")
    normalize_obs: bool = option(False, "scale observations by their running mean and deviation")
    normalize_reward: bool = option(False, "scale rewards by the running deviation of the return")
    reward_scale: float = option(1.0, "multiply the rewards that are learnt from", above=0)
    clip_reward: float | None = option(None, "clip the rewards that are learnt from", above=0)

    # Speed
    fast: bool = option(True, "use the tuned layers and solvers; otherwise stock Caffe alone")
    workers: int = option(0, "step the envs in this many other processes", at_least=0, at_most=1024)
    native_vector: bool = option(False, "use the env's own vector form, if it registers one")
    envpool: bool = option(False, "train on envpool's C++ version of the env, in threads")
    threads: int | None = option(
        None, "BLAS threads; by default, 1 unless the net is large", at_least=1, at_most=1024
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

    def check(self) -> None:
        """Raise CaffePGError if options conflict. A subclass overrides this method."""

    def check_spaces(self, observation_space: Any, action_space: Any) -> None:
        """Raise CaffePGError if the algorithm cannot work on an env, before any net is built.

        Args:
            observation_space: The env's observation space.
            action_space: The env's action space.
        """

    def has_separate_critic(self) -> bool:
        """Tell whether the option `critic_net` is meant for `Agent.critic`.

        Returns:
            False, so that `critic_net` is a part of the agent's own net.
        """
        return False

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
        None, "evaluate every so many steps, and keep the best model", at_least=1
    )
    n_eval_episodes: int = option(
        10, "episodes in each evaluation; 0 skips the one that ends the command", at_least=0
    )
    eval_env: str | None = option(None, "the env id to evaluate on; by default, the run's own env")
    eval_env_kwargs: dict[str, Any] = option(
        {}, "arguments for the env of an evaluation, on top of env_kwargs if it is the same env"
    )
    best_by: str = option(
        "mean_reward",
        "the evaluation metric whose highest value picks the best model: success_rate, or one of "
        "info_keys; -KEY for its lowest value",
    )
    target_score: float | None = option(None, "stop once an evaluation's mean reaches this")
    checkpoint_freq: int | None = option(
        None, "checkpoint every so many steps; by default, about every 10 seconds", at_least=1
    )
    tensorboard: bool = option(False, "write TensorBoard event files")
    callbacks: list[str] = option([], "subclasses of caffepg.Callback, each as module:Class")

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
        0.0, "the coefficient of the entropy bonus; lin_0.01 falls linearly to 0", at_least=0
    )
    normalize_advantage: bool = option(False, "standardise the advantages of each batch")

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

    group_size: int = option(4, "episodes from each start state", at_least=2)
    baseline: str = option(
        "leave_one_out",
        "subtract the mean of the group's others, or of all, or also divide by their deviation",
        choices=("leave_one_out", "mean", "normalized"),
    )
    n_envs: int = 16
    gamma: float = 1.0
