"""Translates the PyTorch modules of a Stable-Baselines3 policy to Caffe layers and parameters."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from caffepg.backend.params import Params
from caffepg.backend.prototxt.graph import Graph
from caffepg.backend.runtime import proto
from caffepg.config.settings import ACTIVATION_OF_TORCH, ACTIVATIONS
from caffepg.errors import CaffePGError
from caffepg.spaces.images import is_byte_image
from caffepg.spaces.observations import input_shape

_FILLER = {"weight_filler": {"type": "xavier"}}


class Translated(NamedTuple):
    text: str
    params: Params
    options: dict[str, Any]  # the options that choose the action distribution


def translate(policy: Any, space: Any) -> Translated:
    """Return the policy as a net. `space` is the env's, so its images may have channels last."""
    net = _Net(policy.normalize_images)
    for name, part in space.items() if isinstance(space, spaces.Dict) else [("obs", space)]:
        if not isinstance(name, str):
            raise CaffePGError(f"the observation's key {name!r} cannot name a net's input")
        net.graph.add_input(name, (1, *input_shape(part)))
    if policy.share_features_extractor:
        of_policy = of_critic = net.features(policy.features_extractor, space, "features")
    else:
        of_policy = net.features(policy.pi_features_extractor, space, "pi_features")
        of_critic = net.features(policy.vf_features_extractor, space, "vf_features")

    is_box = isinstance(policy.action_space, spaces.Box)
    latent = net.add(policy.mlp_extractor.policy_net, of_policy, "pi")
    net.add(policy.action_net, latent, "mean" if is_box else "logits")
    net.add(policy.value_net, net.add(policy.mlp_extractor.value_net, of_critic, "vf"), "value")

    options: dict[str, Any] = {}
    if policy.use_sde:
        options = {"use_sde": True, "squash": policy.squash_output}
        net.params["sde/log_stds.0"] = _array(policy.action_dist.get_std(policy.log_std).log()).T
    elif is_box:
        net.params["log_std/log_std.0"] = _array(policy.log_std)
    elif isinstance(policy.action_space, spaces.MultiBinary):
        options = {"distribution": "bernoulli"}
    return Translated(net.graph.text(), net.params, options)


def _array(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().numpy()


class _Net:
    """A net under construction. Each method appends layers, and returns the last layer's top."""

    def __init__(self, scales_images: bool) -> None:
        self.graph = Graph(proto().NetParameter(name="from_sb3"), "the model's net")
        self.params: Params = {}
        self._scales_images = scales_images

    def features(self, extractor: Any, space: Any, name: str, blob: str = "obs") -> str:
        """Append a features extractor that reads `blob`, which holds a value of `space`."""
        kind = type(extractor).__name__
        if kind == "CombinedExtractor":
            parts = extractor.extractors.items()
            blobs = [self.features(part, space[key], f"{name}_{key}", key) for key, part in parts]
            return self._layer("Concat", blobs, name)
        if self._scales_images and is_byte_image(space) and len(space.shape) == 3:
            blob = self._layer("Power", [blob], f"{name}_scaled", power_param={"scale": 1 / 255})
        if kind == "NatureCNN":
            return self.add(extractor.linear, self.add(extractor.cnn, blob, f"{name}_cnn"), name)
        if kind not in ("FlattenExtractor", "Flatten"):
            raise CaffePGError(
                f"the features extractor {kind} cannot be carried over; those of MlpPolicy, "
                "CnnPolicy and MultiInputPolicy can"
            )
        is_flat = len(input_shape(space)) <= 1
        return blob if is_flat else self._layer("Flatten", [blob], f"{name}_flat")

    def add(self, module: Any, blob: str, name: str) -> str:
        """Append a module that reads `blob`, and copy the module's parameters."""
        kind = type(module).__name__
        if kind == "Sequential":
            count = 0  # An activation gets the number of the layer with parameters before it.
            for part in module:
                own_kind = type(part).__name__
                count += own_kind in ("Linear", "Conv2d")
                word = {"Linear": "fc", "Conv2d": "conv"}.get(own_kind, own_kind.lower())
                blob = self.add(part, blob, f"{name}_{word}{count}")
            return blob
        if kind in ("Identity", "Flatten"):  # An InnerProduct flattens its bottom itself.
            return blob
        for index, param in enumerate(module.parameters()):
            self.params[f"{name}.{index}"] = _array(param)
        layer_type, settings = _as_layer(module)
        if kind == "PReLU" and module.num_parameters == 1:
            self.params[f"{name}.0"] = self.params[f"{name}.0"].reshape(())
        return self._layer(layer_type, [blob], name, **settings)

    def _layer(self, kind: str, bottoms: list[str], name: str, **settings: Any) -> str:
        if name in self.graph.blobs:
            raise CaffePGError(f"the observation's key {name!r} is also a blob's name in the net")
        self.graph.append(kind, bottoms, [name], **settings)
        return name


def _as_layer(module: Any) -> tuple[str, dict[str, Any]]:
    """Return the type and the settings of the Caffe layer that does what `module` does."""
    kind = type(module).__name__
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
