"""Random nets, each written twice: as a prototxt, and as calls of PyTorch's own functions."""

import math

import numpy as np
import pytest

import caffepg
from tests.helpers import Lazy, distance, refused, written

torch = Lazy("torch")
F = Lazy("torch.nn.functional")
ACTIVATIONS = ("TanH", "ReLU", "Sigmoid", "ELU")
SHAPES = {"image": (2, 6, 6), "vector": (5,), "action": (2,)}
WIDTH = 9


class RandomNet:
    """Each method appends layers to the text, and computes their top in PyTorch, in float64."""

    def __init__(self, seed):
        rng = self.rng = np.random.default_rng(seed)
        self.batch_size, self.rows = rng.choice([1, 3, 8, 20]), rng.choice([1, 2, 8, 13, 30])
        self.lines, self.blobs, self.params, self.kinds = [], {}, {}, set()
        for name, shape in SHAPES.items():
            dims = " ".join(f"dim: {size}" for size in (2, *shape))
            self.lines.append(f'input: "{name}" input_shape {{ {dims} }}')
            self.blobs[name] = self.tensor((self.rows, *shape), 1)

        image = self.activation(self.convolution("image"))
        if rng.random() < 0.5:
            image = self.pooled(self.convolution(image))
        joined = self.add("Concat", ["vector", "action"], lambda *both: torch.cat(both, 1))
        pool = [self.activation(self.dense(blob)) for blob in (image, joined, "action")]
        for _ in range(rng.integers(3, 9)):
            block = rng.choice([self.shared, self.product, self.total, self.stopped, self.scaled])
            pool.append(block(*map(str, rng.choice(pool, 2, replace=False))))
        last = self.add("Concat", pool, lambda *parts: torch.cat(parts, 1))
        # Two outputs are tops that no layer reads, and other layers read the third.
        self.outputs = [self.dense(last, 3), self.dense(pool[-1], 1), str(rng.choice(pool))]

    def tensor(self, shape, scale):
        values = np.float32(scale * self.rng.normal(size=shape))
        return torch.tensor(values, dtype=torch.float64, requires_grad=True)

    def add(self, kind, bottoms, function, settings="", params=(), top=None):
        name = f"layer{len(self.lines)}"
        wiring = "".join(f'bottom: "{bottom}" ' for bottom in bottoms) + f'top: "{top or name}"'
        self.lines.append(f'layer {{ name: "{name}" type: "{kind}" {wiring} {settings} }}')
        self.params.update({f"{name}.{index}": param for index, param in enumerate(params)})
        self.blobs[top or name] = function(*map(self.blobs.get, bottoms), *params)
        return top or name

    def weights(self, *shape):
        """A matrix and a bias with their `param` lines. Either of them may be frozen."""
        params = [self.tensor(shape, math.prod(shape[1:]) ** -0.5), self.tensor(shape[:1], 0.3)]
        for param in params:
            param.requires_grad_(bool(self.rng.random() < 0.8))
            self.kinds.add("learnt" if param.requires_grad else "frozen")
        return params, "".join(f"param {{ lr_mult: {int(p.requires_grad)} }} " for p in params)

    def dense(self, bottom, size=WIDTH, given=None):
        params, text = given or self.weights(size, self.blobs[bottom][0].numel())
        text += f"inner_product_param {{ num_output: {size} }}"
        return self.add(
            "InnerProduct", [bottom], lambda x, *p: F.linear(x.flatten(1), *p), text, params
        )

    def convolution(self, bottom):
        size, pad = self.rng.choice([4, 8]), int(self.rng.integers(2))
        params, text = self.weights(size, self.blobs[bottom].shape[1], 3, 3)
        text += f"convolution_param {{ num_output: {size} kernel_size: 3 pad: {pad} }}"
        return self.add("Convolution", [bottom], lambda *a: F.conv2d(*a, padding=pad), text, params)

    def pooled(self, bottom):
        text = "pooling_param { pool: MAX kernel_size: 2 stride: 2 }"
        return self.add("Pooling", [bottom], lambda x: F.max_pool2d(x, 2), text)

    def activation(self, bottom):
        kind = self.rng.choice(ACTIVATIONS)
        is_in_place = kind != "ELU" and self.rng.random() < 0.5
        return self.add(
            kind, [bottom], getattr(F, kind.lower()), top=bottom if is_in_place else None
        )

    def shared(self, one, other):
        self.kinds.add("shared")
        params, text = self.weights(WIDTH, WIDTH)
        for index in range(2):
            text = text.replace("param { lr", f'param {{ name: "p{len(self.lines)}_{index}" lr', 1)
        return self.total(
            *(self.activation(self.dense(x, given=(params, text))) for x in (one, other))
        )

    def product(self, one, other):
        return self.add("Eltwise", [one, other], torch.mul, "eltwise_param { operation: PROD }")

    def total(self, one, other):
        text = "eltwise_param { coeff: 0.5 coeff: -1 }"
        return self.add("Eltwise", [one, other], lambda a, b: 0.5 * a - b, text)

    def stopped(self, one, other):
        self.kinds.add("stopped")
        return self.total(self.scaled(one, None, "propagate_down: false"), other)

    def scaled(self, one, _, stop=""):
        params = [self.tensor((WIDTH,), 1)]
        return self.add("Scale", [one], lambda x, s: (x.detach() if stop else x) * s, stop, params)


def gradient_of(tensor):
    return np.zeros(tensor.shape) if tensor.grad is None else tensor.grad.numpy()


def assert_close(found, expected):
    """Within 1e-5 of the whole vector's length, and of the largest entry in each array."""
    for name, array in expected.items():
        assert np.abs(found[name] - array).max() <= 1e-5 * max(np.abs(array).max(), 1), name
    ours, theirs = (np.concatenate([d[x].ravel() for x in expected]) for d in (found, expected))
    assert distance(ours, theirs) < 1e-5 if theirs.any() else not ours.any()


SEEDS = range(12)


def test_the_seeds_cover_every_kind_of_net():
    nets = list(map(RandomNet, SEEDS))
    assert set().union(*(net.kinds for net in nets)) == {"learnt", "frozen", "shared", "stopped"}
    assert {np.sign(net.rows - net.batch_size) for net in nets} == {-1, 0, 1}
    assert any(net.batch_size == 1 for net in nets)


@pytest.mark.parametrize("seed", SEEDS)
def test_outputs_and_both_kinds_of_gradient(seed):
    net = RandomNet(seed)
    grads = {name: net.rng.normal(size=net.blobs[name].shape) for name in net.outputs}
    sum((net.blobs[name] * torch.tensor(grad)).sum() for name, grad in grads.items()).backward()
    options = {"outputs": net.outputs, "batch_size": net.batch_size}
    for fast in (True, False):
        network = caffepg.Network(written("\n".join(net.lines)), fast=fast, **options)
        network.set_params(net.params)
        found = network.forward({name: net.blobs[name].detach().numpy() for name in SHAPES})
        assert_close(found, {name: net.blobs[name].detach().numpy() for name in net.outputs})
        at_inputs = network.backward(grads, inputs=list(SHAPES), params=False)
        assert_close(at_inputs, {name: gradient_of(net.blobs[name]) for name in SHAPES})
        for name in net.outputs:  # The gradients of several calls add up.
            network.backward({name: grads[name]})
        assert_close(network.gradients(), {x: gradient_of(p) for x, p in net.params.items()})


@pytest.mark.parametrize("framework", ["torch", pytest.param("jax", marks=pytest.mark.extended)])
def test_a_networks_copy_has_its_outputs_and_gradients(framework):
    library = pytest.importorskip(framework)
    shapes = {"obs": (2, 3), "action": (2,), "q": (4,)}
    net = caffepg.Network("action_value", shapes=shapes, batch_size=5)
    rng = np.random.default_rng(0)
    inputs = {"obs": rng.normal(size=(7, 2, 3)), "action": rng.normal(size=(7, 2))}
    q = net.forward(inputs)["q"]
    net.backward({"q": 3 * q**2})
    if framework == "torch":
        module = net.to_torch()
        theirs = module(inputs)["q"]
        (theirs**3).sum().backward()
        theirs = theirs.detach()
        gradients = {name: param.grad for name, param in module.named_parameters()}
        with refused("'action' is missing"):
            module({"obs": inputs["obs"]})
    else:
        apply, params = net.to_jax()
        theirs = apply(params, inputs)["q"]
        gradients = library.grad(lambda params: (apply(params, inputs)["q"] ** 3).sum())(params)
    np.testing.assert_allclose(theirs, q, atol=1e-5)
    for name, gradient in net.gradients().items():
        np.testing.assert_allclose(gradients[name], gradient, rtol=1e-4, atol=1e-4)
