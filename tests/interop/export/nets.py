"""Makes random nets of stock layers, in the many forms that Caffe accepts."""

import numpy as np

FILL = 'weight_filler { type: "xavier" }'
SHAPE = (4, 6, 7)


def wired(name, kind, bottoms, more="", tops=None):
    """Return a layer's text. `bottoms` and `tops` are names with spaces between them."""
    wires = [f'bottom: "{blob}"' for blob in bottoms.split()]
    wires += [f'top: "{blob}"' for blob in (tops or name).split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(wires)} {more} }}\n'


def around(middle, last="h"):
    """Return a net of `obs`, a 1 × 1 convolution `c`, `middle`, and `mean` on top of `last`."""
    conv = f"convolution_param {{ num_output: 4 kernel_size: 1 {FILL} }}"
    dense = f"inner_product_param {{ num_output: 3 {FILL} }}"
    start = 'input: "obs"\n' + wired("c", "Convolution", "obs", conv)
    return start + middle + wired("mean", "InnerProduct", last, dense)


def block(pick, x, y):
    """Return a few layers that lead from the blob x to y. `pick` chooses one of its arguments."""

    def one(kind, settings="", bottoms=x, name=y, tops=None):
        field = {"InnerProduct": "inner_product", "Deconvolution": "convolution"}.get(kind, kind)
        more = f"{field.lower()}_param {{ {settings} }}" if settings else ""
        return wired(name, kind, bottoms, more, tops)

    def window(*more):
        kernel = pick("kernel_size: 2", "kernel_size: 3", "kernel_h: 3 kernel_w: 2", *more)
        stride = pick("", "stride: 2", "stride: 3", "stride_h: 1 stride_w: 2")
        return f"{kernel} {stride} {pick('', 'pad: 1', 'pad_h: 1 pad_w: 0')}"

    def conv():
        extra = pick("", "", "dilation: 2", "dilation: 1 dilation: 2", "group: 2", "axis: -3")
        sizes = window("kernel_size: 1", "kernel_size: 7", "kernel_size: 1 kernel_size: 3")
        return f"num_output: 4 {sizes} {extra} {pick('', 'bias_term: false')} {FILL}"

    def axis(*more):
        return pick("", "axis: 1", "axis: 2", "axis: -1", *more)

    def span():
        return f"{axis()} {pick('', 'num_axes: 0', 'num_axes: 2', 'num_axes: -1')}"

    def activation(**where):
        choices = [("TanH",), ("Sigmoid",), ("ReLU",), ("ReLU", "negative_slope: -0.3")]
        choices += [("ELU", "alpha: 0.5"), ("PReLU",), ("PReLU", "channel_shared: true")]
        return one(*pick(*choices, ("Power", "scale: 2 shift: 1"), ("Scale",)), **where)

    a, b = f"{y}a", f"{y}b"
    positive, both = one("Sigmoid", name=a), f"{x} {a}"
    return pick(
        activation,
        lambda: one("Convolution", conv()) + activation(bottoms=y, name=a, tops=y),
        lambda: one(pick("BNLL", "AbsVal")),
        lambda: one("Convolution", conv()),
        lambda: one("Deconvolution", conv()),
        lambda: one("Pooling", f"pool: {pick('MAX', 'AVE')} {window('kernel_size: 7')}"),
        lambda: one("Pooling", f"pool: {pick('MAX', 'AVE')} global_pooling: true"),
        lambda: one(
            "LRN",
            f"{pick('', 'k: 2')} {pick('', 'local_size: 3')} {pick('', 'alpha: 0.005')} "
            + pick("", "beta: 0.5", "norm_region: WITHIN_CHANNEL"),
        ),
        lambda: one(
            "InnerProduct",
            f"num_output: 4 {axis()} {pick('', 'transpose: true', 'bias_term: false')} {FILL}",
        ),
        lambda: one("Scale", f"{span()} {pick('', 'bias_term: true')}"),
        lambda: one("Bias", span()),
        lambda: one("Softmax", axis()),
        lambda: one("MVN", pick("", "across_channels: true", "normalize_variance: false")),
        lambda: one("SPP", f"pyramid_height: {pick(1, 2)} pool: {pick('MAX', 'AVE')}"),
        lambda: (
            one("Convolution", f"num_output: 4 kernel_size: 3 {FILL}", name=a)
            + one("Crop", pick("", "offset: 1", "axis: -2 offset: [0, 2]"), both)
        ),
        lambda: one("Tile", f"{axis()} tiles: {pick(1, 2)}"),
        lambda: one("Flatten", pick("", "axis: 2", "end_axis: 2")),
        lambda: one("Reshape", pick("shape { dim: [0, 2, -1] }", "axis: 2 shape { dim: [1, -1] }")),
        lambda: one(
            "Reduction", f"axis: {pick(1, 2, -1)} operation: {pick(1, 2, 3, 4)} coeff: 0.5"
        ),
        lambda: positive + one("Log", pick("", "shift: 1", "base: 2 scale: 3"), a),
        lambda: positive + one("Exp", pick("", "shift: 1", "base: 2 scale: -3 shift: 1"), a),
        lambda: positive + one("Power", f"power: {pick(2, 0.5, -1)} shift: 1", a),
        lambda: positive + one("Concat", axis("concat_dim: 2"), pick(both, f"{a} {a}", a)),
        lambda: (
            pick(positive, one("Convolution", f"num_output: 4 kernel_size: 1 {FILL}", name=a))
            + one(
                "Eltwise",
                pick("", "operation: MAX", "operation: PROD", "coeff: [2, -1]"),
                pick(both, f"{a} {x}", f"{a} {a}"),
            )
        ),
        lambda: positive + one(pick("Scale", "Bias"), "axis: 0", both),
        lambda: (
            one("InnerProduct", f"num_output: 4 {FILL}", name=a)
            + one(pick("Scale", "Bias"), "axis: 0", both)
        ),
        lambda: (
            one(
                "Slice", axis("slice_dim: 2") + pick("", " slice_point: 1"), name=a, tops=f"{a} {b}"
            )
            + one("Concat", axis("concat_dim: 2"), pick(f"{b} {a}", f"{a} {b} {a}"))
        ),
        lambda: one("Split", name=a, tops=f"{a} {b}") + one("Eltwise", "", f"{a} {b}"),
    )()


def random_net(seed, blocks=3):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    names = ["c", *(f"h{index}" for index in range(blocks))]
    return around("".join(block(pick, x, y) for x, y in zip(names, names[1:])), names[-1])
