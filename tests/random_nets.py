"""A Hypothesis strategy for nets of stock layers, from an image to `logits` and `value`."""

from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

from tests import toys

SHAPE = (2, 5, 5)
_FILLER = 'weight_filler { type: "xavier" }'
_CONVOLUTION = "convolution_param { num_output: 4 %s " + _FILLER + " }"
# Each entry is a layer's type and settings. These layers keep the shape, and may work in place.
SAME_SHAPE = [
    *((kind, "") for kind in ("TanH", "Sigmoid", "ReLU", "ELU", "BNLL", "AbsVal", "PReLU")),
    *((kind, "") for kind in ("Scale", "Bias", "Softmax", "Dropout", "Split", "Concat")),
    ("ReLU", "relu_param { negative_slope: 0.2 }"),
    ("PReLU", "prelu_param { channel_shared: true }"),
    ("Scale", "scale_param { bias_term: true }"),
    ("Scale", "scale_param { num_axes: 0 }"),
    ("Scale", "scale_param { num_axes: -1 }"),
    ("Bias", "bias_param { num_axes: 0 }"),
    ("Bias", "bias_param { axis: 0 }"),
    ("Power", "power_param { scale: 0.5 shift: 1 }"),
    ("Power", "power_param { power: 2 scale: 0.5 }"),
    ("Exp", "exp_param { scale: 0.2 }"),
    ("LRN", "lrn_param { local_size: 3 alpha: 0.5 }"),
    ("LRN", "lrn_param { local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL }"),
    ("MVN", "mvn_param { across_channels: true eps: 1e-6 }"),
    ("MVN", "mvn_param { normalize_variance: false across_channels: true }"),
]
RESHAPING = [
    ("Convolution", _CONVOLUTION % "kernel_size: 3 pad: 1 group: 2"),
    ("Convolution", _CONVOLUTION % "kernel_size: 2 stride: 2 bias_term: false"),
    ("Convolution", _CONVOLUTION % "kernel_size: 2 dilation: 2 pad: 1"),
    ("Deconvolution", _CONVOLUTION % "kernel_size: 2"),
    ("Pooling", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }"),
    ("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
    ("Pooling", "pooling_param { pool: AVE global_pooling: true }"),
    ("InnerProduct", f"inner_product_param {{ num_output: 8 {_FILLER} }}"),
    ("InnerProduct", f"inner_product_param {{ num_output: 6 transpose: true {_FILLER} }}"),
    ("Flatten", ""),
    ("Reshape", "reshape_param { shape { dim: 0 dim: 2 dim: -1 dim: 1 } }"),
    ("Tile", "tile_param { tiles: 2 }"),
    ("Reduction", "reduction_param { operation: MEAN axis: 2 }"),
]
# These layers join a blob with a branch that starts from that blob.
JOINING = [
    *(("Eltwise", f"eltwise_param {{ operation: {name} }}") for name in ("SUM", "PROD", "MAX")),
    ("Eltwise", "eltwise_param { coeff: 0.5 coeff: -2 }"),
    ("Concat", ""),
    ("Scale", "scale_param { axis: 0 }"),
    ("Bias", "bias_param { axis: 0 }"),
]


class RandomNet(NamedTuple):
    """A net's prototxt. The names of the layers that only `value` depends on start with v."""

    text: str
    critic_is_stopped: bool  # whether `propagate_down: false` keeps its gradient from the trunk


def env():
    box = spaces.Box(-1, 1, SHAPE, np.float32)
    return toys.Random(observation_space=box, action_space=spaces.Discrete(3))


@st.composite
def nets(draw):
    dims = " ".join(f"dim: {size}" for size in (2, *SHAPE))
    lines = [
        f'layer {{ name: "obs" type: "Input" top: "obs" input_param {{ shape {{ {dims} }} }} }}'
    ]

    def add(prefix, kind, settings, *bottoms, top=None):
        name = prefix if top == prefix else f"{prefix}{len(lines)}"
        wiring = "".join(f'bottom: "{bottom}" ' for bottom in bottoms) + f'top: "{top or name}"'
        lines.append(f'layer {{ name: "{name}" type: "{kind}" {wiring} {settings} }}')
        return top or name

    def blocks(prefix, blob, most):
        for _ in range(draw(st.integers(most // 3, most))):
            form = draw(st.sampled_from(["same", "same", "in place", "reshaping", "joining"]))
            one = draw(st.sampled_from(RESHAPING if form == "reshaping" else SAME_SHAPE))
            made = add(prefix, *one, blob, top=blob if form == "in place" else None)
            if form == "joining":
                made = add(prefix, *draw(st.sampled_from(JOINING)), blob, made)
            blob = made
        return blob

    trunk = blocks("t", add("t", "Convolution", _CONVOLUTION % "kernel_size: 2", "obs"), 3)
    output = f"inner_product_param {{ num_output: 1 {_FILLER} }}"
    add("logits", "InnerProduct", output, trunk, top="logits")
    kind, settings = draw(st.sampled_from(SAME_SHAPE + RESHAPING))
    stopped = draw(st.booleans())
    branch = add("v", kind, settings + " propagate_down: false" * stopped, trunk)
    add("value", "InnerProduct", output, blocks("v", branch, 1), top="value")
    return RandomNet("\n".join(lines), stopped)
