"""Networks, agents and all algorithms give the same bits recorded and plain."""

import autograd
import autograd.numpy as anp
import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import caffepg
from caffepg import estimators
from caffepg.training.opening import in_memory
from tests.helpers import (
    INPUT,
    caches_of,
    dense,
    examples,
    is_replayed,
    layer,
    refused,
    same_bits,
    written,
)

SHAPES = {"obs": (3,), "action": (1,)}


def rows(seed, count=16):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, 3)), rng.normal(size=(count, 1)), rng.normal(size=(count, 1))


def critic_and_fit(decorate, **options):
    critic = caffepg.Network("action_value", shapes=SHAPES, batch_size=16, **options)
    target = critic.copy()

    @decorate
    def fit(obs, actions, targets, tau):
        errors = critic.forward({"obs": obs, "action": actions})["q"] - targets
        found = critic.backward({"q": 2 * errors / len(obs)}, inputs=["action"])
        critic.step()
        target.polyak_update(critic, tau)
        return {"loss": (errors**2).mean(), **found}

    return critic, target, fit


def plain(function):
    return function


@pytest.mark.binding
@pytest.mark.parametrize(
    "count, options",
    [(16, {}), (2, {"max_grad_norm": 0.1}), (40, {"solver": "sgd"}), (16, {"fast": False})],
)
def test_a_network_learns_the_same(count, options):
    *ours, recorded = critic_and_fit(caffepg.jit, **options)
    *theirs, fit = critic_and_fit(plain, **options)
    for seed in range(7):
        assert same_bits(recorded(*rows(seed, count), seed / 9), fit(*rows(seed, count), seed / 9))
    assert is_replayed(recorded)
    assert same_bits([x.params() for x in ours], [x.params() for x in theirs])
    assert ours[0].to_state()["solver"] == theirs[0].to_state()["solver"]


@pytest.mark.binding
@pytest.mark.parametrize("argument, words", [(0, "input 'obs'"), (2, "grads"), (3, "tau")])
def test_a_replay_refuses_nan_before_it_reaches_the_parameters(argument, words):
    critic, target, fit = critic_and_fit(caffepg.jit)
    for seed in range(5):
        fit(*rows(seed), 0.5)
    unchanged = target if words == "tau" else critic
    before, arguments = unchanged.params(), [*rows(9), 0.5]
    arguments[argument] *= np.nan
    with refused(words):
        fit(*arguments)
    assert same_bits(unchanged.params(), before) and is_replayed(fit)
    fit(*rows(0), 0.5)


@pytest.mark.parametrize("recorded", ["forward", "backward", "forward backward"])
def test_a_pass_with_dropout_may_begin_or_end_outside_a_recording(recorded):
    text = INPUT + dense("fc", "obs", 8) + layer("drop", "Dropout", "fc") + dense("out", "drop")
    path = written(text)

    def results(names):
        net = caffepg.Network(path, batch_size=4)

        def forward(obs):
            return net.forward({"obs": obs})["out"]

        def backward(out):
            found = net.backward({"out": out}, inputs=["obs"])
            net.step()
            return found

        steps = [caffepg.jit(f) if f.__name__ in names else f for f in (forward, backward)]
        found = [steps[1](steps[0](rows(seed, 6)[1])) for seed in range(7)]
        with refused("stale"):
            steps[1](np.ones((6, 4), np.float32))
        assert all(is_replayed(f) for f in steps if f.__name__ in names)
        return found, net.params()

    assert same_bits(results(recorded), results(""))


def test_a_method_that_cannot_be_recorded_is_named(caplog):
    critic = caffepg.Network("action_value", shapes=SHAPES)

    @caffepg.jit
    def reset(bias):
        critic.set_params({"q.1": bias})

    for value in range(6):
        reset(np.full(1, float(value)))
        assert critic.params()["q.1"] == value
    assert caplog.text.count("uses Network.set_params") == 1


def on_policy_results(decorate, use):
    @decorate
    def step(agent, batch, weights):
        before = batch.log_probs, batch.entropies, batch.outputs, batch.inputs, batch.rows
        grads = {"logits": batch.outputs["logits"]}
        batch.backward(weights, batch.values + 1, ent_coef=agent.scheduled("lin_0.1"), grads=grads)
        agent.step()
        return before, agent.mean(weights)

    found = []
    with caffepg.Agent("CartPole-v1", n_envs=2, batch_size=8, steps=500) as agent:
        for _ in range(3):
            rollout = agent.collect(16)
            weights = agent.advantages(rollout)[0]
            done = []
            for batch in agent.batches(rollout):
                found.append(batch.values if use == "before" else None)
                found.append(step(agent, batch, weights[batch.rows]))
                done.append(batch)
            found += [(x.log_probs, x.values, x.outputs, x.mask) for x in done]
            found.append(agent.take_loss_metrics())
        with refused("stale"):
            step(agent, batch, weights[batch.rows])
        params = agent.policy.params()
    with refused("closed"):
        step(agent, batch, weights[batch.rows])
    return (found, params), step


@pytest.mark.parametrize("use", ["before", "after"])
def test_a_batch_may_be_an_argument_and_still_be_used_outside(use):
    ours, step = on_policy_results(caffepg.jit, use)
    assert same_bits(ours, on_policy_results(plain, use)[0]) and is_replayed(step)


def test_a_batch_keeps_the_values_of_the_parameters_that_it_was_drawn_with():
    with caffepg.Agent("CartPole-v1", n_envs=1, batch_size=None) as agent:
        rollout = agent.collect(8)
        expected = agent.log_probs(rollout)
        for batch in agent.batches(rollout):
            agent.policy.set_params({name: x + 1 for name, x in agent.policy.params().items()})
            np.testing.assert_allclose(batch.log_probs, expected, atol=1e-6)


def test_drawn_transitions_may_be_an_argument():
    def results(decorate):
        @decorate
        def step(agent, drawn):
            samples, rewards, terminated, next_samples = drawn
            targets = rewards + drawn.discounts * agent.forward(next_samples)["q"].max(axis=1)
            for batch in agent.batches(samples):
                batch.backward(targets[batch.rows] - batch.values)
                agent.step()
            return drawn.indices * terminated, samples.action_inputs, agent.steps

        with caffepg.Agent("CartPole-v1", outputs=["q"], n_envs=1, batch_size=8) as agent:
            replay, found = agent.replay_buffer(50), []
            for _ in range(2):
                replay.add(agent.collect(40, epsilon=1.0))
                found += [step(agent, replay.sample(16, n_steps=2)) for _ in range(6)]
            return (found, agent.policy.params()), step

    ours, step = results(caffepg.jit)
    assert same_bits(ours, results(plain)[0]) and len(caches_of(step)[0].replays) == 2


@pytest.mark.binding
def test_autograd_is_recorded_with_its_indexing(caplog):
    def loss(logits, actions, old_log_probs, advantages):
        log_probs = logits - anp.log(anp.sum(anp.exp(logits), axis=1, keepdims=True))
        ratio = anp.exp(log_probs[np.arange(len(actions)), actions] - old_log_probs)
        surrogate = anp.minimum(ratio * advantages, anp.clip(ratio, 0.8, 1.2) * advantages)
        return -anp.mean(surrogate) + 0 * anp.sum(logits[:, 0] ** 2 + anp.tanh(logits[:, 1]))

    @caffepg.jit
    def gradient(*arguments):
        return autograd.grad(loss)(*arguments)

    for seed in range(6):
        logits, noise, advantages = rows(seed)
        actions = np.random.default_rng(seed).integers(3, size=16)
        arguments = (logits, actions, noise[:, 0] / 4 - 1, advantages[:, 0])
        found = gradient(*arguments)
        assert same_bits(found, gradient.__wrapped__(*arguments))
        probs = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
        ratio = probs[np.arange(16), actions] / np.exp(arguments[2])
        weights = estimators.ppo_weights(ratio, arguments[3], clip_range=0.2)
        expected = weights[:, None] * (probs - np.eye(3)[actions]) / 16
        np.testing.assert_allclose(found, expected, atol=1e-12)
    assert is_replayed(gradient) and not caplog.text


DISCRETE = ["CartPole-v1", "FrozenLake-v1", next(x for x in gym.registry if x[:5] == "Taxi-")]
SHARED = {
    "normalize_obs": [False],
    "normalize_reward": [False, True, "return_rms"],
    "reward_scale": [0.5],
    "clip_reward": [0.5],
    "learning_rate": ["lin_0.01"],
    "max_grad_norm": [0.1],
    "select": ["gather"],
}
ON_POLICY = {"ent_coef": [0.01, "lin_0.1"], "normalize_advantage": [True, False]}
REPLAY = {"n_steps": [3], "gradient_steps": [2], "train_freq": [2], "buffer_size": [20]}
CONTROL = {**REPLAY, "action_noise": ["normal", "ornstein-uhlenbeck"], "n_critics": [1, 3]}
CONTROL.update(layer_norm=[True], dropout_rate=[0.1], critic_learning_rate=["lin_0.1"])
EARLY = {"learning_starts": 4, "batch_size": 8, "net_arch": [8]}
ANY = [*DISCRETE, "Pendulum-v1"]
# Each algorithm has its envs, its fixed options, and the values that other options may take.
ALGORITHMS = {
    "ppo": (
        ANY,
        {"n_steps": 8, "batch_size": 8, "n_epochs": 2},
        {**ON_POLICY, "target_kl": [1e-4], "clip_range_vf": [0.01], "clip_range": ["lin_0.2"]},
    ),
    "a2c": (ANY, {}, {**ON_POLICY, "advantage": ["td"]}),
    "qac": (DISCRETE, {}, {**ON_POLICY, "baseline": ["none"]}),
    "trpo": (ANY, {"n_steps": 8, "batch_size": 8, "n_critic_updates": 1, "cg_max_steps": 1}, {}),
    "c51": (DISCRETE, {**EARLY, "gradient_steps": 2, "train_freq": 2}, {"n_atoms": [5]}),
    "dqn": (DISCRETE, {**EARLY, "target_update_interval": 8}, {**REPLAY, "double_q": [True]}),
    "sac": (ANY[-1:], EARLY, {**CONTROL, "ent_coef": [0.1], "target_update_interval": [2]}),
    "tqc": (ANY[-1:], EARLY, {**CONTROL, "n_quantiles": [3], "policy_delay": [2]}),
    "td3": (ANY[-1:], EARLY, {**CONTROL, "policy_delay": [1]}),
    "ddpg": (ANY[-1:], EARLY, CONTROL),
}


def trained(algorithm, env, options):
    with in_memory(algorithm, env, n_envs=2, steps=400, **options) as trainer:
        metrics = [trainer.update() for _ in range(14)]
        for row in metrics:
            row.pop("time/time_elapsed", None)
            row.pop("time/fps", None)
        steps = [x for x in vars(type(trainer.algorithm)).values() if hasattr(x, "recordings")]
        caches = [x.recordings.by_owner.get(id(trainer.algorithm)) for x in steps]
        solver = trainer.agent.checkpoint_files()["solver.solverstate"]
        return (metrics, trainer.agent.policy.params(), solver.hex()), caches


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=examples(3))
@given(st.integers(0, 2**32))
def test_an_algorithm_gives_the_same_bits_with_any_options(algorithm, seed):
    envs, fixed, varied = ALGORITHMS[algorithm]
    rng = np.random.default_rng(seed)
    env = envs[rng.integers(len(envs))]
    options = {**fixed, "seed": seed % 100}
    for name, values in {**SHARED, **varied}.items():
        if rng.random() < 0.4:
            options[name] = values[rng.integers(len(values))]
    if "buffer_size" in varied:
        options["log_freq"] = 1
    ours, caches = trained(algorithm, env, options)
    theirs, unused = trained(algorithm, env, {**options, "jit": False})
    assert same_bits(ours, theirs), (env, options)
    assert caches and all(cache.replays and not cache.problem for cache in caches)
    assert not any(unused)
