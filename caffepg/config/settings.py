"""The options that every algorithm has. Each algorithm's own are in its file."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from caffepg import limits
from caffepg.config.kinds import File, NetArch, OneOrByKey, Schedule, Wrappers
from caffepg.config.options import option

DEFAULT_BATCH = 256
DEFAULT_SEQUENCE = 32


class Activation(NamedTuple):
    """An activation function, as PyTorch and Caffe have it."""

    torch_name: str
    layer_type: str
    settings: dict[str, dict[str, Any]] = {}  # of Caffe's layer
    in_place: bool = False  # It may be, if its backward pass needs only its result.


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
# For `--help`: the first option of each group.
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
    """The options for the envs, the net and the solver."""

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
    solver: File = option("adam", "a solver prototxt, or adam, rmsprop or sgd")
    learning_rate: Schedule | None = option(
        None, "lin_1e-3 falls linearly to 0; by default, the solver's base_lr", at_least=0
    )
    max_grad_norm: float | None = option(0.5, "clip the gradient to this norm", above=0)
    batch_size: int | None = option(
        DEFAULT_BATCH, "rows in a batch; none for the whole rollout", at_least=1
    )
    select: str = option("mask", "how weights reach the graph", choices=("mask", "gather"))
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
        """The steps of each slot in a rollout, where they are fixed. With them, a rollout that is
        too large is refused at once, and the training net is no larger than a rollout."""
        return None

    def slots_per_group(self) -> int:
        """With an option `group_size`, that many neighbouring slots start from the same seeds."""
        return getattr(self, "group_size", None) or 1

    def check(self) -> None:
        """Raise CaffePGError for options that do not go together."""

    def rows_in_net(self) -> int:
        """The batch size of the training net, over all ranks."""
        steps = self.steps_per_rollout()
        if steps is None:
            return self.batch_size or DEFAULT_BATCH
        rollout = steps * self.n_envs
        return min(self.batch_size or rollout, rollout)

    def steps_in_sequence(self) -> int:
        """For a recurrent net, whose batches are made of such sequences."""
        if self.sequence_length:
            return self.sequence_length
        longest = min(DEFAULT_SEQUENCE, self.rows_in_net())
        return min(longest, self.steps_per_rollout() or longest)


@dataclass
class Settings(AgentSettings):
    """The options that every algorithm has. An algorithm's `Settings` adds its own to these."""

    eval_freq: int | None = option(
        None, "evaluate every so many steps, and keep the best model", at_least=1
    )
    n_eval_episodes: int = option(
        10, "episodes in each evaluation; 0 skips the one that ends the command", at_least=0
    )
    target_score: float | None = option(None, "stop once an evaluation's mean reaches this")
    checkpoint_freq: int | None = option(
        None, "checkpoint every so many steps; by default, about every 10 seconds", at_least=1
    )
    tensorboard: bool = option(False, "write TensorBoard event files")

    def evaluates_every(self) -> int | None:
        return self.eval_freq or (None if self.target_score is None else 10_000)


@dataclass
class PolicyGradientSettings(Settings):
    """Adds two options that every shipped policy gradient reads in its `update`."""

    ent_coef: Schedule = option(
        0.0, "the weight of the entropy bonus; lin_0.01 falls linearly to 0", at_least=0
    )
    normalize_advantage: bool = option(False, "standardise the advantages of each batch")

    def __post_init__(self) -> None:
        if (
            self.batch_size is None and self.steps_per_rollout() is None
        ):  # whole episodes have no fixed size
            self.batch_size = DEFAULT_BATCH


@dataclass
class GroupSettings(PolicyGradientSettings):
    """For an algorithm that compares episodes from one start state, as RLOO and GRPO do."""

    group_size: int = option(4, "episodes from each start state", at_least=2)
    baseline: str = option(
        "leave_one_out",
        "subtract the mean of the group's others, or of all, or also divide by their deviation",
        choices=("leave_one_out", "mean", "normalized"),
    )
    n_envs: int = 16
    gamma: float = 1.0
