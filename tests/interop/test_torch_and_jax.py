"""Tests that the copies from `to_torch` and `to_jax` have Caffe's outputs and gradients."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import Phase, event, given, settings
from hypothesis import strategies as st

import caffepg
from tests import toys
from tests.helpers import (
    INPUT,
    Lazy,
    dense,
    distance,
    examples,
    flat,
    gradient,
    layer,
    net_text,
    randomize,
    refused,
    same_weights,
    written,
)
from tests.interop.export import nets

torch = Lazy("torch")
pytestmark = pytest.mark.extended


@pytest.fixture(autouse=True, scope="module")
def _import_jax():
    """Collecting must not import JAX, since every later env worker would be a new interpreter."""
    global jax
    import jax


@pytest.fixture
def quick_compilation():
    """Turn off XLA's optimisations, which take far longer than one pass through a small net."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def in_torch(policy, obs, loss):
    module = policy.to_torch()
    outputs = module(obs)
    loss(outputs, torch.tensor).backward()
    found = {name: p.grad for name, p in module.named_parameters(remove_duplicate=False)}
    grads = {n: 0 * w if found[n] is None else found[n].numpy() for n, w in policy.params().items()}
    return {name: array.detach().numpy() for name, array in outputs.items()}, grads


def in_jax(policy, obs, loss):
    apply, params = policy.to_jax()

    def with_outputs(params):
        outputs = apply(params, obs)
        return loss(outputs, jax.numpy.array), outputs

    grads, outputs = jax.jit(jax.grad(with_outputs, has_aux=True))(params)
    return outputs, {name: np.array(grads[name]) for name in policy.params()}


def assert_copies_match(agent):
    """Compare the critic's estimates, and the gradient of their squared errors, with Caffe's."""
    randomize(agent.policy)
    played = agent.collect(4)
    rollout = agent.samples(played.obs, played.actions)  # with the latest normaliser
    targets = np.random.default_rng(0).normal(size=len(rollout)).astype(np.float32)
    ours = gradient(agent, rollout, 0 * targets, targets, vf_coef=1.0)
    values = agent.policy.value(rollout.obs)

    def loss(outputs, array):
        return ((outputs["value"][:, 0] - array(targets)) ** 2).mean()

    for framework in (in_torch, in_jax):
        outputs, grads = framework(agent.policy, rollout.obs, loss)
        assert distance(np.array(outputs["value"][:, 0]), values) < 1e-5
        assert distance(flat(grads), ours) < 1e-5


@pytest.mark.usefixtures("quick_compilation")
@settings(max_examples=examples(7), phases=[Phase.generate])
@given(st.integers(0, 10**6))
def test_a_random_net_has_caffes_outputs_and_gradients(seed):
    text = nets.random_net(seed).replace('"mean"', '"value"') + dense("logits", "c")
    env = toys.Random(observation_space=spaces.Box(-3, 3, nets.SHAPE))
    try:
        with caffepg.Agent(env, net=written(text), batch_size=4) as agent:
            assert_copies_match(agent)
    except caffepg.CaffePGError as error:
        assert "layer '" in str(error)
        event("refused")


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(4, start=-1),
        spaces.Box(0, 255, (9, 9, 3), np.uint8),
        spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2, 2))]),
        spaces.Dict(eye=spaces.Box(0, 255, (3, 9, 9), np.uint8), level=spaces.Discrete(3)),
    ],
    ids=lambda space: type(space).__name__,
)
def test_raw_observations_go_in_and_the_normaliser_is_inside(space):
    with caffepg.Agent(toys.Random(observation_space=space)) as agent:
        assert_copies_match(agent)
    one = space.sample()
    logits = agent.policy.to_torch()(one)["logits"]
    assert np.allclose(logits.softmax(0).detach(), agent.policy.probs(one), atol=1e-5)


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize(
    "output, net, names",
    [("mean", "td3", ["mean"]), ("policy", "sac", ["mean", "log_std"]), ("q", "dqn", ["q"])],
)
def test_an_actor_or_a_greedy_policy_with_an_image_in_a_dict(output, net, names):
    space = spaces.Dict(eye=spaces.Box(0, 255, (9, 9, 3), np.uint8), level=spaces.Discrete(3))
    action_space = spaces.Discrete(3) if output == "q" else toys.Aim.action_space
    env = toys.Random(observation_space=space, action_space=action_space)
    squash = {} if output == "q" else {"squash": True}
    with caffepg.Agent(env, outputs=[output], net=net, net_arch=[5], **squash) as agent:
        rollout = agent.collect(4)
        (batch,) = agent.batches(rollout)
        batch.backward(grads={name: 2 * batch.outputs[name] for name in names})
        ours, expected = flat(agent.gradients()), batch.outputs

    def loss(outputs, _):
        return sum((outputs[name] ** 2).sum() for name in names) / 4

    for framework in (in_torch, in_jax):
        outputs, grads = framework(agent.policy, rollout.obs, loss)
        assert sorted(outputs) == sorted(names) and distance(flat(grads), ours) < 1e-5
        assert all(np.allclose(outputs[name], expected[name], atol=1e-5) for name in names)
    if output != "q":
        assert np.allclose(agent.policy.act(rollout.obs), 2.25 + 1.75 * np.tanh(outputs["mean"]))


def test_the_copies_keep_shared_and_frozen_parameters_and_stop_gradients():
    shared = 'param { name: "w" }'
    middle = dense("float", "fc", more=shared) + dense("a.b", "float", more=shared)
    middle += dense("still", "a.b", more="param { lr_mult: 0 }")
    middle += layer("aside", "TanH", "fc", more="propagate_down: false")
    middle += layer("both", "Eltwise", "still", more='bottom: "aside"')
    with caffepg.Agent(toys.Sign, net=written(net_text(middle, "both"))) as agent:
        randomize(agent.policy)
        played = agent.collect(4)
        rollout = agent.samples(played.obs, played.actions)  # with the latest normaliser
        gradient(agent, rollout, np.zeros(32), np.ones(32), vf_coef=1.0)
        ours = agent.gradients()
    _, theirs = in_torch(agent.policy, rollout.obs, lambda out, _: ((out["value"] - 1) ** 2).mean())
    assert distance(flat(theirs), flat(ours)) < 1e-5 and not theirs["still.0"].any()
    apply, params = agent.policy.to_jax()
    theirs = jax.grad(lambda w: ((apply(w, rollout.obs)["value"] - 1) ** 2).mean())(params)
    assert ours.keys() - theirs.keys() == {"a.b.0"}
    assert all(np.allclose(theirs[name], ours[name], atol=1e-6) for name in theirs)


MAXIMUM = "eltwise_param { operation: MAX %s }"
ODD_OPTIONS = {
    "a maximum with coefficients": dense("other", "obs")
    + layer("h", "Eltwise", "fc", more='bottom: "other"' + MAXIMUM % "coeff: [2, -3]"),
    "a maximum of three with a tie": layer("same", "Power", "fc", more="propagate_down: false")
    + dense("other", "obs")
    + layer("h", "Eltwise", "other", more='bottom: "fc" bottom: "same"' + MAXIMUM % ""),
    "an MVN of flat planes": layer("planes", "MVN", "fc", more="mvn_param { eps: 0.5 }")
    + layer("flat", "Flatten", "planes")
    + layer("h", "Eltwise", "flat", more='bottom: "fc"'),
    "a constant Power": layer("zero", "Power", "fc", more="power_param { scale: 0 power: 0.5 }")
    + layer("h", "Eltwise", "zero", more='bottom: "fc"'),
}


@pytest.mark.usefixtures("quick_compilation")
@pytest.mark.parametrize("middle", ODD_OPTIONS.values(), ids=ODD_OPTIONS)
def test_the_copies_read_an_odd_option_as_caffe_does(middle):
    with caffepg.Agent(toys.Sign, net=written(net_text(middle, "h"))) as agent:
        assert_copies_match(agent)


def test_a_parameter_that_is_shared_in_two_shapes_goes_both_ways():
    shared = 'param { name: "w" share_mode: PERMISSIVE }'
    middle = dense("a", "fc", 6, shared) + dense("b", "a", 4, shared)
    policy = caffepg.Agent(toys.Sign, net=written(net_text(middle, "b"))).policy
    module, obs = policy.to_torch().double(), np.float32([[0.5], [-1]])
    randomize(policy)
    module.load_state_dict({name: torch.tensor(x) for name, x in policy.params().items()})
    assert np.allclose(policy.value(obs), module(obs)["value"][:, 0].detach(), atol=1e-5)
    module(obs)["value"].sum().backward()
    torch.optim.SGD(module.parameters(), 0.1).step()
    policy.set_params(module.state_dict())
    assert np.allclose(policy.value(obs), module(obs)["value"][:, 0].detach(), atol=1e-5)


def test_keys_may_have_the_names_of_the_copys_own_inputs():
    space = spaces.Dict({key: spaces.Box(-1, 1, (2,)) for key in ("action", "state_in")})
    text = 'input: "action" input: "state_in"\n'
    text += layer("both", "Concat", "action", more='bottom: "state_in"')
    net = written(text + dense("logits", "both") + dense("value", "both"))
    with caffepg.Agent(toys.Random(observation_space=space), net=net) as agent:
        assert_copies_match(agent)


def test_parameters_that_were_trained_elsewhere_come_back(train):
    policy, obs = train(normalize_reward=False).policy, np.float32([[0.5], [-1]])
    module = policy.to_torch()
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    (module(obs)["value"] - 3).square().mean().backward()
    optimizer.step()
    assert not np.allclose(policy.value(obs), module(obs)["value"][:, 0].detach(), atol=0.1)
    for params in (module.state_dict(), dict(module.named_parameters())):
        policy.set_params(params)
        assert np.allclose(policy.value(obs), module(obs)["value"][:, 0].detach(), atol=1e-5)
    other = train(seed=1).policy
    other.set_params(policy.to_jax()[1])
    assert same_weights(other, policy)


def test_a_recurrent_copy_takes_and_gives_the_policys_state(train):
    policy = train(env=toys.Aim, net="lstm", use_sde=True, normalize_reward=False).policy
    module, (apply, params) = policy.to_torch().double(), policy.to_jax()
    state = in_module = in_function = None
    for obs in np.random.default_rng(0).normal(size=(4, 2, 1)):
        value = policy.value(obs, state=state)
        _, state = policy.step(obs, state)
        both = module(obs, in_module), apply(params, obs, in_function)
        in_module, in_function = (outputs["state"] for outputs in both)
        assert np.allclose(both[0]["value"][:, 0].detach(), value, atol=1e-5)
        assert np.allclose([in_module.detach(), in_function], state, atol=1e-5)


def test_what_is_refused(train):
    text = INPUT + layer("step", "Threshold", "obs") + dense("logits", "step")
    with refused("line 2, layer 'step': a Threshold layer has no counterpart"):
        train("reinforce", net=written(text)).policy.to_torch()
    with refused(r"shape \(3, 2\) does not fit"):
        train().policy.to_torch()(np.zeros((3, 2)))
