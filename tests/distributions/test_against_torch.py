"""Gradients beside those of PyTorch's own distributions and recurrent cells."""

import numpy as np
import pytest
from gymnasium import spaces

import caffepg
from tests import toys
from tests.helpers import (
    INPUT,
    UNSCALED,
    Lazy,
    dense,
    distance,
    flat,
    gradient,
    layer,
    randomize,
    recurrent_text,
    written,
)

torch = Lazy("torch")
dist = Lazy("torch.distributions")
WAYS = [{}, {"fast": False}, {"select": "gather"}]
ENT, VF = 0.3, 0.7


def tensor(array):
    return torch.tensor(np.array(array), dtype=torch.float64)


def tracked(policy):
    return {name: tensor(array).requires_grad_() for name, array in policy.params().items()}


def linear(w, name, x):
    return x @ w[f"{name}.0"].T + w[f"{name}.1"]


def gradient_of(loss, w):
    grads = torch.autograd.grad(loss, list(w.values()))
    return flat({name: grad.numpy() for name, grad in zip(w, grads)})


def torch_von_mises(*arguments, **named):
    class VonMises(dist.VonMises):
        """PyTorch's own has no entropy, and fits log I0 only to 1e-7."""

        def log_prob(self, value):
            k = self.concentration
            return k * (torch.cos(value - self.loc) - 1) - torch.log(
                2 * np.pi * torch.special.i0e(k)
            )

        def entropy(self):
            k, scaled_i0 = self.concentration, torch.special.i0e(self.concentration)
            return torch.log(2 * np.pi * scaled_i0) + k * (1 - torch.special.i1e(k) / scaled_i0)

    return VonMises(*arguments, **named)


def gaussian(w, features, part=""):
    log_std = w[f"{part}log_std/log_std.0"]
    return dist.Normal(linear(w, "mean", features), log_std.exp())


def von_mises(w, features, part=""):
    return torch_von_mises(linear(w, "mean", features), (-2 * w[f"{part}log_std/log_std.0"]).exp())


def sde(w, features):
    variance = features.detach() ** 2 @ (2 * w["sde/log_stds.0"].T).exp()
    return dist.Normal(linear(w, "mean", features), (variance + 1e-6).sqrt())


def bernoulli(w, features):
    return dist.Bernoulli(logits=linear(w, "logits", features))


def own_net(more=""):
    trunk = INPUT + dense("fc", "obs", 8) + layer("tanh", "TanH", "fc", "fc")
    return written(trunk + dense("mean", "fc") + dense("logits", "fc") + more)


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("reference", [gaussian, von_mises, sde, bernoulli])
def test_a_distribution(reference, way):
    space = spaces.MultiBinary(3) if reference is bernoulli else spaces.Box(-np.pi, np.pi, (3,))
    options = {"net": own_net(), "distribution": reference.__name__, "batch_size": 16, **way}
    env = toys.Random(action_space=space, observation_space=spaces.Box(-1, 1, (4,)))
    with caffepg.Agent(env, outputs=("policy",), **options, **UNSCALED) as agent:
        randomize(agent.policy, 0.7)
        rollout, w = agent.collect(40), tracked(agent.policy)
        weights = np.random.default_rng(0).normal(size=40)
        ours, log_probs = gradient(agent, rollout, weights, ent_coef=ENT), agent.log_probs(rollout)
    theirs = reference(w, linear(w, "fc", tensor(rollout.obs)).tanh())
    expected = theirs.log_prob(tensor(rollout.actions)).sum(1)
    loss = -(tensor(weights) * expected + ENT * theirs.entropy().sum(1)).mean()
    assert np.allclose(log_probs, expected.detach(), atol=1e-5)
    assert distance(ours, gradient_of(loss, w)) < 1e-5


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("by_part", [False, True])
def test_a_dict_of_three_kinds_with_a_mask(by_part, way):
    net = own_net(dense("bit", "fc", 1) + layer("chance", "Sigmoid", "bit"))
    options = {"blobs": {"stop": "chance"}, "distribution": {"aim": "von_mises"}, **way}
    with caffepg.Agent(
        toys.Parts, outputs=("policy",), net=net, batch_size=16, **options, **UNSCALED
    ) as agent:
        randomize(agent.policy, 0.7)
        rollout, w = agent.collect(5), tracked(agent.policy)
        weights = np.random.default_rng(0).normal(size=(40, 3 if by_part else 1))
        ours = gradient(agent, rollout, weights if by_part else weights[:, 0], ent_coef=ENT)
    features, actions = linear(w, "fc", tensor(rollout.obs)).tanh(), rollout.actions
    aim = von_mises(w, features, "aim/")
    pick = dist.Categorical(logits=linear(w, "logits", features)[:, 1:])
    stop = dist.Bernoulli(logits=linear(w, "bit", features)[:, 0])
    log_probs = [
        aim.log_prob(tensor(actions["aim"])).sum(1),
        pick.log_prob(tensor(actions["pick"] - 1)),
        stop.log_prob(tensor(actions["stop"][:, 0])),
    ]
    entropy = aim.entropy().sum(1) + pick.entropy() + stop.entropy()
    loss = -((tensor(weights) * torch.stack(log_probs, 1)).sum(1) + ENT * entropy).mean()
    assert distance(ours, gradient_of(loss, w)) < 1e-5


def lstm(w, x, state):
    """PyTorch has the gates in the order i, f, g, o, and Caffe in the order i, f, o, g."""
    of_x, bias, of_h = (w[f"memory.{index}"].chunk(4) for index in range(3))
    of_x, bias, of_h = (torch.cat([i, f, g, o]) for i, f, o, g in (of_x, bias, of_h))
    h, c = torch.lstm_cell(x, state.chunk(2, 1), of_x, of_h, bias, 0 * bias)
    return h, torch.cat([h, c], 1)


def rnn(w, x, state):
    h = torch.rnn_tanh_cell(
        x, state, w["memory.0"], w["memory.2"], w["memory.1"], 0 * w["memory.1"]
    )
    return (h @ w["memory.3"].T + w["memory.4"]).tanh(), h


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("cell, units", [(lstm, 8), (lstm, 5), (rnn, 8)])
def test_through_time_from_a_stored_state_and_across_episodes_ends(cell, units, way):
    net, steps = written(recurrent_text(cell.__name__.upper(), units)), 14
    options = {"n_envs": 3, "batch_size": 2 * steps, "sequence_length": steps, **way}
    with caffepg.Agent(toys.Ragged, net=net, **options, **UNSCALED) as agent:
        randomize(agent.policy, 0.7)
        before, rollout, w = agent.collect(steps), agent.collect(steps), tracked(agent.policy)
        weights, targets = np.random.default_rng(0).normal(size=(2, len(rollout)))
        ours = gradient(agent, rollout, weights, targets, vf_coef=VF, ent_coef=ENT)

    def results(rollout, state):
        """Of one rollout's rows, and the state that it leaves in each slot."""
        obs, found = tensor(rollout.obs).reshape(3, steps, 1), []
        ended = rollout.terminated.copy()
        ended[(rollout.starts + rollout.lengths - 1)[rollout.finished]] = True
        for t in range(steps):
            result, state = cell(w, obs[:, t], state)
            state = state * tensor(~ended.reshape(3, steps)[:, t, None])
            found.append(result)
        return torch.stack(found, 1).flatten(0, 1), state.detach()

    _, stored = results(before, tensor(np.zeros((3, 2 * units if cell is lstm else units))))
    assert stored.any() and rollout.finished.sum() > 3
    features, _ = results(rollout, stored)
    policy = dist.Categorical(logits=linear(w, "logits", features))
    errors = linear(w, "value", features)[:, 0] - tensor(targets)
    terms = -tensor(weights) * policy.log_prob(tensor(rollout.actions)) - ENT * policy.entropy()
    assert distance(ours, gradient_of((terms + VF * errors**2).mean(), w)) < 1e-5
