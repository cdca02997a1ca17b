"""Translates the PyTorch modules of a Stable-Baselines3 policy to Caffe layers and parameters."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from caffepg.backend.params import Params
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import proto
from caffepg.config.settings import ACTIVATION_OF_TORCH, ACTIVATIONS
from caffepg.errors import CaffePGError, optional_import
from caffepg.interop.sb3.envs import parts
from caffepg.nn.outputs import ACTION
from caffepg.spaces.images import channels_last, is_byte_image
from caffepg.spaces.observations import input_shape, width

_FILLER = {"weight_filler": {"type": "xavier"}}
_STEPS, _STREAMS, _CONT = 3, 2, "cont"  # A recurrent net's file has a batch of this form.


class Translated(NamedTuple):
    text: str
    params: Params
    options: dict[str, Any]  # the options that choose the action distribution
    critics: list[Params]  # of each Q(s, a). The text has the layers of one of them.


def outputs_of(model: Any) -> tuple[str, ...]:
    """Return the `outputs` of the agent that corresponds to a model, or refuse the model."""
    sb3, policy = optional_import("stable_baselines3", "sb3"), getattr(model, "policy", None)
    outputs = {
        sb3.common.policies.ActorCriticPolicy: ("policy", "value"),
        sb3.sac.policies.SACPolicy: ("policy",),
        sb3.td3.policies.TD3Policy: ("mean",),
        sb3.dqn.policies.DQNPolicy: ("q",),
    }
    for kind, names in outputs.items():
        if isinstance(policy, kind):
            return names
    if is_maskable(policy):
        return ("policy", "value")
    if any(kind.__name__ == "TQCPolicy" for kind in type(policy).__mro__):
        return ("policy",)
    raise CaffePGError(
        "from_sb3 takes a PPO, MaskablePPO, RecurrentPPO, A2C, TRPO, SAC, TQC, TD3, DDPG or DQN "
        f"model, as PPO.load returns, not a {_name(model if policy is None else policy)}"
    )


def is_maskable(policy: Any) -> bool:
    """Return whether a policy is MaskablePPO's. sb3-contrib need not be installed."""
    return any(kind.__name__ == "MaskableActorCriticPolicy" for kind in type(policy).__mro__)


def is_recurrent(policy: Any) -> bool:
    return hasattr(policy, "lstm_actor")


def translate(
    policy: Any, outputs: tuple[str, ...], space: Any, transposed: set[Any]
) -> Translated:
    """Return the policy as a net. `space` and `transposed` are those of an `EnvSetup`."""
    net, options, critics = _Net(policy, space, transposed), {}, []
    if outputs == ("policy", "value"):
        options = _add_actor_and_value(net, policy)
    elif outputs == ("q",):
        features = net.features(policy.q_net.features_extractor, "features")
        net.mlp(policy.q_net.q_net, features, "q", "q")
    else:
        add_actor = _add_gaussian_actor if outputs == ("policy",) else _add_deterministic_actor
        features = net.features(policy.actor.features_extractor, "pi_features")
        options = {"squash": True, **add_actor(net, policy.actor, features)}
        count = len(policy.critic.q_networks)
        nets = [net, *(_Net(policy, space, transposed) for _ in range(count - 1))]
        critics = [_add_critic(own, policy.critic, n) for n, own in enumerate(nets)]
    return Translated(net.graph.text(), net.params, options, critics)


def _add_actor_and_value(net: _Net, policy: Any) -> dict[str, Any]:
    """Append the layers of an ActorCriticPolicy, and return the options for its distribution."""
    from stable_baselines3.common.torch_layers import MlpExtractor

    if not isinstance(policy.mlp_extractor, MlpExtractor):
        raise CaffePGError(
            f"the mlp_extractor {_name(policy.mlp_extractor)} cannot be carried over"
        )
    if policy.share_features_extractor:
        of_policy = of_critic = net.features(policy.features_extractor, "features")
    else:
        of_policy = net.features(policy.pi_features_extractor, "pi_features")
        of_critic = net.features(policy.vf_features_extractor, "vf_features")

    if is_recurrent(policy):
        of_policy, of_critic = _add_lstms(net, policy, of_policy, of_critic)

    is_box = isinstance(policy.action_space, spaces.Box)
    latent = net.add(policy.mlp_extractor.policy_net, of_policy, "pi")
    net.add(policy.action_net, latent, "mean" if is_box else "logits")
    net.add(policy.value_net, net.add(policy.mlp_extractor.value_net, of_critic, "vf"), "value")

    if is_maskable(policy):  # It has two logits for each bit, as our categorical has.
        return {}
    if policy.use_sde:
        return {**_copy_sde(net, policy, latent), "squash": policy.squash_output}
    if is_box:
        net.params["log_std/log_std.0"] = _array(policy.log_std)
    is_bits = isinstance(policy.action_space, spaces.MultiBinary)
    return {"distribution": "bernoulli"} if is_bits else {}


def _add_lstms(net: _Net, policy: Any, of_policy: str, of_critic: str) -> tuple[str, str]:
    """Append what a recurrent policy has after its features, for the actor and for the critic."""
    of_policy = net.lstm(policy.lstm_actor, of_policy, "pi_lstm")
    if policy.lstm_critic is not None:
        return of_policy, net.lstm(policy.lstm_critic, of_critic, "vf_lstm")
    if policy.shared_lstm:
        return of_policy, net.detached(of_policy, "vf_detached")
    return of_policy, net.add(policy.critic, of_critic, "vf_in")


def _add_gaussian_actor(net: _Net, actor: Any, features: str) -> dict[str, Any]:
    """Append the layers of SAC's actor, and return the options for its distribution."""
    from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN

    latent = net.add(actor.latent_pi, features, "pi")
    if actor.use_sde and actor.clip_mean > 0:
        mean = net.add(actor.mu[0], latent, "unclipped_mean")
        net.clip(mean, -actor.clip_mean, actor.clip_mean, "mean")
    else:
        net.add(actor.mu, latent, "mean")
    if actor.use_sde:
        return _copy_sde(net, actor, latent)
    log_std = net.add(actor.log_std, latent, "unclipped_log_std")
    net.clip(log_std, LOG_STD_MIN, LOG_STD_MAX, "log_std")
    return {}


def _add_deterministic_actor(net: _Net, actor: Any, features: str) -> dict[str, Any]:
    """Append the layers of TD3's actor. The option `squash` takes the place of its final Tanh."""
    net.mlp(actor.mu[:-1], features, "pi", "mean")
    return {}


def _add_critic(net: _Net, critic: Any, number: int) -> Params:
    """Append one Q(s, a) with its features extractor, and take its parameters out of `net`."""
    of_actor, net.params = net.params, {}
    features = net.features(critic.features_extractor, "q_features")
    joined = net.with_action(features, math.prod(critic.action_space.shape), "q_input")
    net.mlp(critic.q_networks[number], joined, "q", "q")
    of_critic, net.params = net.params, of_actor
    return of_critic


def _copy_sde(net: _Net, actor: Any, latent: str) -> dict[str, Any]:
    """Copy the parameter of state-dependent noise, and return the option that adds its layers."""
    log_stds = _array(actor.action_dist.get_std(actor.log_std).log()).T
    net.params["sde/log_stds.0"] = net.reordered(log_stds, latent)
    return {"use_sde": True}


def _name(module: Any) -> str:
    return type(module).__name__


def _array(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().numpy()


class _Net:
    """A net under construction. Each method appends layers, and returns the last layer's top."""

    def __init__(self, policy: Any, space: Any, transposed: set[Any]) -> None:
        self.graph = Graph(proto().NetParameter(name="from_sb3"), "the model's net")
        self.params: Params = {}
        self._policy, self._spaces, self._transposed = policy, parts(space), transposed
        # For each value in a blob of features, this has the position that the value has in the
        # model. The two differ if only one of the libraries moves an array's channels.
        self._columns: dict[str, np.ndarray] = {}
        rows = _STEPS * _STREAMS if is_recurrent(policy) else 1
        for name, part in space.items() if isinstance(space, spaces.Dict) else [("obs", space)]:
            if not isinstance(name, str):
                raise CaffePGError(f"the observation's key {name!r} cannot name a net's input")
            self.graph.add_input(name, (rows, *input_shape(part)))
        if is_recurrent(policy):
            self._check_free(_CONT)
            self.graph.add_input(_CONT, (_STEPS, _STREAMS))

    def features(self, extractor: Any, name: str, key: str | None = None) -> str:
        """Append a features extractor that reads the observation, or one key of it."""
        from stable_baselines3.common import preprocessing, torch_layers
        from torch import nn

        if type(extractor) is torch_layers.CombinedExtractor:
            found = extractor.extractors.items()
            return self._joined([self.features(x, f"{name}_{k}", k) for k, x in found], name)
        if type(extractor) not in (
            torch_layers.NatureCNN,
            torch_layers.FlattenExtractor,
            nn.Flatten,
        ):
            raise CaffePGError(
                f"the features extractor {_name(extractor)} of {type(extractor).__module__} cannot "
                "be carried over; those of MlpPolicy, CnnPolicy and MultiInputPolicy can"
            )
        blob, space, columns = key or "obs", self._spaces[key], self._input_columns(key)
        theirs = parts(self._policy.observation_space)[key]
        if self._policy.normalize_images and preprocessing.is_image_space(theirs):
            blob = self._layer("Power", [blob], f"{name}_scaled", power_param={"scale": 1 / 255})
        if type(extractor) is torch_layers.NatureCNN:
            if input_shape(space) != theirs.shape or (np.diff(columns) != 1).any():
                raise CaffePGError(
                    f"a CNN that reads an image of the shape {space.shape} as {theirs.shape} "
                    "cannot be carried over, since caffepg takes another axis for the channels"
                )
            blob = self.add(extractor.linear, self.add(extractor.cnn, blob, f"{name}_cnn"), name)
            columns = np.arange(extractor.features_dim)
        elif len(input_shape(space)) > 1:
            blob = self._layer("Flatten", [blob], f"{name}_flat")
        self._columns[blob] = columns
        return blob

    def _input_columns(self, key: str | None) -> np.ndarray:
        """Return the position that each value of an input has in the model's flat observation."""
        space = self._spaces[key]
        columns = np.arange(width(space))
        if key in self._transposed:
            height, across, channels = space.shape
            columns = np.moveaxis(columns.reshape(channels, height, across), 0, -1)
        if is_byte_image(space) and channels_last(space):
            columns = np.moveaxis(columns.reshape(space.shape), -1, -3)
        return columns.ravel()

    def add(self, module: Any, blob: str, name: str) -> str:
        """Append a module that reads `blob`, and copy the module's parameters."""
        kind = _name(module)
        if kind == "Sequential":
            count = 0  # An activation gets the number of the layer with parameters before it.
            for part in module:
                own_kind = _name(part)
                count += own_kind in ("Linear", "Conv2d")
                word = {"Linear": "fc", "Conv2d": "conv"}.get(own_kind, own_kind.lower())
                blob = self.add(part, blob, f"{name}_{word}{count}")
            return blob
        if kind in ("Identity", "Flatten"):  # An InnerProduct flattens its bottom itself.
            return blob
        for index, param in enumerate(module.parameters()):
            self.params[f"{name}.{index}"] = _array(param)
        layer_type, settings = _as_layer(module)
        if kind == "Linear":
            self.params[f"{name}.0"] = self.reordered(self.params[f"{name}.0"], blob)
        if kind == "PReLU" and module.num_parameters == 1:
            self.params[f"{name}.0"] = self.params[f"{name}.0"].reshape(())
        return self._layer(layer_type, [blob], name, **settings)

    def mlp(self, modules: Any, blob: str, name: str, output: str) -> str:
        """Append a Sequential whose last module makes the blob `output`."""
        return self.add(modules[-1], self.add(modules[:-1], blob, name), output)

    def lstm(self, module: Any, features: str, name: str) -> str:
        """Append an nn.LSTM. Caffe's LSTM has one bias, and its last two gates the other way."""
        if module.proj_size or module.bidirectional:
            raise CaffePGError(f"{module} cannot be carried over, since Caffe has no such LSTM")
        shape = {"shape": {"dim": [_STEPS, _STREAMS, -1]}}
        blob = self._layer("Reshape", [features], f"{name}_steps", reshape_param=shape)
        for number, params in enumerate(module.all_weights, 1):
            of_input, of_state, *biases = map(_array, params)
            of_input = self.reordered(of_input, features) if number == 1 else of_input
            param = {"num_output": module.hidden_size, **_FILLER}
            blob = self._layer("LSTM", [blob, _CONT], f"{name}{number}", recurrent_param=param)
            for index, array in enumerate([of_input, sum(biases, 0 * of_state[:, 0]), of_state]):
                i, f, g, o = np.split(array, 4)
                self.params[f"{blob}.{index}"] = np.concatenate([i, f, o, g])
        return self._layer(
            "Flatten", [blob], f"{name}_rows", flatten_param={"axis": 0, "end_axis": 1}
        )

    def detached(self, blob: str, name: str) -> str:
        """Append a copy of `blob` through which no gradient passes."""
        return self._layer("Power", [blob], name, propagate_down=[False])

    def clip(self, blob: str, low: float, high: float, name: str) -> str:
        """Append low + relu(high − low − relu(high − x)), because Caffe 1.0 has no Clip layer."""
        for side, shift in (("high", high), ("low", high - low)):
            mirror = {"scale": -1, "shift": shift}
            blob = self._layer("Power", [blob], f"{name}_to_{side}", power_param=mirror)
            blob = self._layer("ReLU", [blob], f"{name}_within_{side}")
        return self._layer("Power", [blob], name, power_param={"shift": low})

    def with_action(self, features: str, size: int, name: str) -> str:
        """Append an input for the action, and a layer that puts the action after the features."""
        self._check_free(ACTION)
        self.graph.add_input(ACTION, (1, size))
        self._columns[ACTION] = np.arange(size)
        return self._joined([features, ACTION], name)

    def reordered(self, matrix: np.ndarray, blob: str) -> np.ndarray:
        """Return a matrix that reads `blob` as `matrix` reads the model's form of that blob."""
        return matrix[:, self._columns[blob]] if blob in self._columns else matrix

    def _joined(self, blobs: list[str], name: str) -> str:
        columns = [self._columns[blob] for blob in blobs]
        starts = np.cumsum([0, *map(len, columns)])
        self._columns[name] = np.concatenate([x + start for x, start in zip(columns, starts)])
        return self._layer("Concat", blobs, name)

    def _layer(self, kind: str, bottoms: list[str], name: str, **settings: Any) -> str:
        self._check_free(name)
        self.graph.append(kind, bottoms, [name], **settings)
        return name

    def _check_free(self, name: str) -> None:
        if name in self.graph.blobs:
            raise CaffePGError(f"the observation's key {name!r} is also a blob's name in the net")


def _as_layer(module: Any) -> tuple[str, dict[str, Any]]:
    """Return the type and the settings of the Caffe layer that does what `module` does."""
    kind = _name(module)
    if kind == "Linear":
        param = {"num_output": module.out_features, **_FILLER}
        return "InnerProduct", {"inner_product_param": param}
    if kind == "Conv2d":
        window = {"kernel_size": module.kernel_size, "stride": module.stride}
        param = {"num_output": module.out_channels, **window, **_FILLER}
        return "Convolution", {"convolution_param": param}
    if kind not in ACTIVATION_OF_TORCH or getattr(module, "beta", 1) != 1:  # Softplus has a beta.
        known = ", ".join(ACTIVATION_OF_TORCH)
        raise CaffePGError(f"{module} cannot be carried over. Caffe has the activations {known}")
    activation = ACTIVATIONS[ACTIVATION_OF_TORCH[kind]]
    given = {**vars(module), "channel_shared": getattr(module, "num_parameters", 1) == 1}
    groups = activation.settings.items()
    return activation.layer_type, {x: {name: given[name] for name in own} for x, own in groups}
