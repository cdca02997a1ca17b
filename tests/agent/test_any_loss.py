"""Extra outputs, gradients from numpy, greedy policies, and an agent's further networks."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import caffepg
from caffepg import distributions
from caffepg.backend.prototxt import heads
from caffepg.cli import main
from caffepg.distributions.gaussian import Gaussian
from tests import toys
from tests.helpers import (
    HAS_PYCAFFE,
    INPUT,
    UNSCALED,
    dense,
    distance,
    flat,
    layer,
    net_text,
    randomize,
    recurrent_text,
    refused,
    same_weights,
    written,
)

AUX = ("policy", "value", "aux")
NETS = {
    "plain": net_text() + dense("mean", "fc") + dense("aux", "fc", 3),
    "recurrent": recurrent_text()
    + dense("aux", "memory", 3).replace("num_output", "axis: 2 num_output"),
}
KEYS = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.Discrete(3))


def agent_on(text, env=toys.Ragged, **options):
    options = {"outputs": AUX, "n_envs": 3, "batch_size": 8, **options}
    agent = caffepg.Agent(env, net=written(text), **options)
    randomize(agent.policy)
    return agent


def gradient_of(agent, rollout, arguments):
    agent.clear_gradients()
    for batch in agent.batches(rollout):
        batch.backward(**arguments(batch), divisor=len(rollout))
    return flat(agent.gradients())


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("update", ["sequential", "accumulate"])
@pytest.mark.parametrize("net", NETS)
def test_gradients_from_numpy_equal_those_of_the_mask_the_critic_and_the_bonus(net, update, fast):
    with agent_on(NETS[net], update=update, fast=fast) as agent:
        rollout = agent.collect(7)
        w, targets = np.random.default_rng(0).normal(size=(2, 21))

        def built_in(batch):
            return {"weights": w[batch.rows], "targets": targets[batch.rows], "ent_coef": 0.3}

        def by_hand(batch):
            log_pi = special.log_softmax(batch.outputs["logits"], axis=1)
            pi, taken = np.exp(log_pi), np.eye(2)[rollout.actions[batch.rows]]
            logits = w[batch.rows, None] * (pi - taken) + 0.3 * pi * (
                log_pi + batch.entropies[:, None]
            )
            value = batch.outputs["value"] - targets[batch.rows, None]
            return {"grads": {"logits": logits, "value": value}}

        expected = gradient_of(agent, rollout, built_in)
        assert distance(gradient_of(agent, rollout, by_hand), expected) < 1e-5
        both = gradient_of(agent, rollout, lambda batch: {**built_in(batch), **by_hand(batch)})
        assert distance(both, 2 * expected) < 1e-5
        assert_allclose(gradient_of(agent, rollout, built_in), expected, atol=1e-6)


@pytest.mark.parametrize("net", NETS)
def test_an_extra_output_trains_the_trunk_by_its_gradient(net):
    with agent_on(NETS[net], sequence_length=8 if net == "recurrent" else None) as agent:
        rollout, start = agent.collect(4), agent.policy.params()
        g, whole = np.random.default_rng(0).normal(size=(12, 3)), agent.forward(rollout)
        assert [(x, v.shape[1]) for x, v in whole.items()] == [
            ("logits", 2),
            ("value", 1),
            ("aux", 3),
        ]
        for batch in agent.batches(rollout):
            for name, array in batch.outputs.items():
                assert_allclose(array, whole[name][batch.rows], atol=1e-6)
            assert_array_equal(batch.inputs["obs"], rollout.inputs["obs"][batch.rows])
        found = gradient_of(agent, rollout, lambda batch: {"grads": {"aux": g[batch.rows]}})
        shifted = [{name: x + h for name, x in start.items()} for h in (1e-3, -1e-3)]
        up, down = ((g * agent.forward(rollout, under=p)["aux"]).sum() / 12 for p in shifted)
        assert found.sum() == pytest.approx((up - down) / 2e-3, rel=0.01)


def test_an_extra_output_is_saved_and_stays_out_of_the_export():
    with agent_on(NETS["plain"], toys.Aim) as agent:
        assert list(agent.forward(agent.collect(1))) == ["mean", "log_std", "value", "aux"]
        agent.save("saved")
    assert same_weights(caffepg.load("saved"), agent.policy) and "aux.0" in agent.policy.params()
    assert main(["export", "saved", "--out", "deploy"]) == 0
    assert "aux" not in Path("deploy/deploy.prototxt").read_text()


def test_an_extra_output_may_take_the_action_keep_its_shape_and_be_in_the_critics_file():
    critic = INPUT + INPUT.replace('"obs"', '"action"') + dense("value", "obs")
    critic += layer("aux", "Reshape", "action", more="reshape_param { shape { dim: [0, 1, 2] } }")
    options = {"critic_net": written(critic, "critic.prototxt")}
    with agent_on(INPUT + dense("logits", "obs"), **options) as agent:
        rollout = agent.collect(2)
        assert_array_equal(agent.forward(rollout)["aux"][:, 0], np.eye(2)[rollout.actions])
        assert next(agent.batches(rollout)).outputs["aux"].shape == (6, 1, 2)
        assert agent.policy.value([0.5]).shape == () and len(agent.advantages(rollout)[0]) == 6


@pytest.mark.parametrize(
    "grads, cause",
    [
        ({"auxx": np.ones((8, 3))}, "did you mean 'aux'"),
        ({"aux": np.ones((8, 2))}, r"shape \(8, 2\), not \(8, 3\)"),
        ({"value": np.ones(8)}, r"not \(8, 1\)"),
        ({"aux": np.full((8, 3), np.inf)}, "holds NaN"),
        (np.ones((8, 3)), "must be a dict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_grads_add_nothing(grads, cause):
    with agent_on(NETS["plain"]) as agent:
        batch = next(agent.batches(agent.collect(4)))
        with refused(cause):
            batch.backward(np.ones(8), grads=grads)
        with refused("needs weights, targets"):
            batch.backward()
        assert not flat(agent.gradients()).any()


@pytest.mark.parametrize("select", ["mask", "gather"])
def test_q_alone_is_greedy_over_legal_actions_and_learns_in_three_ways(select):
    with caffepg.Agent(
        toys.Masked, outputs=("q",), select=select, batch_size=16, **UNSCALED
    ) as agent:
        randomize(agent.policy)
        rollout = agent.collect(5)
        q = agent.forward(rollout)["q"]
        assert_array_equal(rollout.actions, np.where(rollout.action_mask[:40], q, -99).argmax(1))
        assert_allclose(agent.policy.value(rollout.obs), q.max(1), atol=1e-6)
        rollout, targets = agent.collect(5, epsilon=1), np.linspace(-1, 1, 40)
        taken = np.eye(3)[rollout.actions]
        errors = agent.values(rollout)[0] - targets
        assert_allclose(errors + targets, (agent.forward(rollout)["q"] * taken).sum(1), atol=1e-6)
        first, *others = (
            gradient_of(agent, rollout, arguments)
            for arguments in [
                lambda batch: {"targets": targets[batch.rows]},
                lambda batch: {"weights": targets[batch.rows] - batch.values},
                lambda batch: {"grads": {"q": (taken * errors[:, None])[batch.rows]}},
            ]
        )
        assert all(distance(other, first) < 1e-5 for other in others)
        assert next(agent.batches(rollout)).log_probs is None
        with refused("no log_probs"):
            agent.log_probs(rollout)
        agent.save("saved")
    assert_array_equal(caffepg.load("saved").act(rollout.obs), agent.policy.act(rollout.obs))
    assert main(["export", "saved", "--out", "deploy"]) == 0


class Costly(toys.Counter):
    """It uses one dict for every info, as some envs do."""

    def info(self):
        info = vars(self).setdefault("shared", {})
        info.update(cost=10 * self.t, where=np.array([self.t, self.length]), name="toy")
        return info


def costly_vector(mode):
    envs = [lambda: Costly(length=2), lambda: Costly(truncates=True)]
    return VectorWrapper(SyncVectorEnv(envs, autoreset_mode=mode))


@pytest.mark.parametrize("n_steps", [7, None])
@pytest.mark.parametrize("way", ["plain", "workers", "lstm", *AutoresetMode])
def test_next_obs_and_infos_have_a_row_for_each_step(way, n_steps):
    env, options = Costly, {"workers": {"workers": 2}, "lstm": {"net": "lstm"}}.get(way, {})
    if isinstance(way, AutoresetMode):
        env = costly_vector(way)
        for one in env.unwrapped.envs:  # Gymnasium itself would lose a final info that is reused.
            one.info = lambda one=one: dict(Costly.info(one))
    with caffepg.Agent(env, normalize_obs=True, **options) as agent:
        rollout = agent.collect(n_steps, info_keys=["cost", "where"])
        assert_array_equal(rollout.next_obs, rollout.obs + 1)
        assert_array_equal(rollout.infos["cost"], 10 * rollout.next_obs[:, 0])
        assert_array_equal(rollout.infos["where"][:, 0], rollout.next_obs[:, 0])
        goes_on = ~rollout.ended[:-1]
        assert list(rollout.inputs) == ["obs"] and len(rollout.inputs["obs"]) == len(rollout)
        assert_array_equal(
            rollout.next_inputs["obs"][:-1][goes_on], rollout.inputs["obs"][1:][goes_on]
        )
        assert agent.collect(1).infos == {}
        for key in ("name", "absent"):
            with refused(r"slot \d, step", f"no finite number as info.'{key}'"):
                agent.collect(2, info_keys=[key])


def test_old_log_probs_and_values_come_from_one_pass(monkeypatch):
    with agent_on(NETS["plain"]) as agent:
        rollout, calls, network = agent.collect(5), [], agent.policy.model.network
        expected, predict = agent.values(rollout, under=agent.policy.params()), network.predict
        monkeypatch.setattr(network, "predict", lambda *args: calls.append(1) or predict(*args))
        agent.log_probs(rollout)
        agent.values(rollout)[0][:] = 0
        assert_allclose(agent.values(rollout), expected, atol=1e-6)
        assert len(calls) == 1
        agent.policy.set_params({"value.1": agent.policy.params()["value.1"] + 1})
        assert_allclose(agent.values(rollout), np.add(expected, 1), atol=1e-6)


@pytest.mark.binding
def test_under_reads_the_arrays_as_they_are_now_and_leaves_them_alone():
    with agent_on(NETS["plain"]) as agent:
        rollout, params = agent.collect(5), agent.policy.params()
        before = agent.values(rollout, under=params)[0]
        params["value.1"] += 1
        assert_allclose(agent.values(rollout, under=params)[0], before + 1, atol=1e-6)
        blob = agent.policy.model.with_params(params).parameters.owner.blobs["value.0"]
        assert np.shares_memory(blob.data, params["value.0"]) != HAS_PYCAFFE
        params["value.1"] = params["value.1"].astype(float) + 1
        params["fc.0"] = np.repeat(params["fc.0"], 2, axis=1)[:, ::2]
        for shift in (2, 3):
            assert_allclose(agent.values(rollout, under=params)[0], before + shift, atol=1e-6)
            params["value.1"] += 1
        assert_allclose(agent.values(rollout)[0], before, atol=1e-6)
        params = agent.policy.params()
        agent.log_probs(rollout, under=params)
        params["logits.1"][0] = np.nan
        with refused("NaN"):
            agent.log_probs(rollout, under=params)


def key_input(name):
    return INPUT.replace('"obs"', f'"{name}"')


BY_KEY = key_input("a") + key_input("b") + layer("x", "Concat", "a", more='bottom: "b"')


@pytest.mark.parametrize("own", [BY_KEY, key_input("data") + layer("x", "Flatten", "data")])
@pytest.mark.parametrize("net", [None, "lstm", BY_KEY], ids=["flat", "lstm", "by key"])
def test_an_agents_network_takes_its_inputs_for_a_dict_observation(net, own):
    net = written(net + dense("logits", "x") + dense("value", "x")) if net == BY_KEY else net
    with caffepg.Agent(lambda: toys.Random(observation_space=KEYS), net=net, **UNSCALED) as agent:
        rollout, network = agent.collect(2), agent.network(written(own, "own.prototxt"))
        for inputs, obs in [(rollout.inputs, rollout.obs), (rollout.next_inputs, rollout.next_obs)]:
            expected = np.hstack([obs["a"], np.eye(3)[obs["b"]]])
            assert_array_equal(network.forward(inputs)["x"], expected)
        at_inputs = network.backward({"x": expected}, inputs=list(inputs))
        assert_array_equal(np.hstack(list(at_inputs.values())), expected)


def test_an_agents_network_takes_images_and_only_the_inputs_that_it_needs():
    with caffepg.Agent(toys.Square, **UNSCALED) as agent:
        rollout = agent.collect(1)
        network = agent.network("small_cnn", outputs=["value"])
        network.set_params({x: agent.policy.params()[x] for x in network.params()})
        assert_allclose(
            network.forward(rollout.inputs)["value"], agent.forward(rollout)["value"], 1e-4
        )
    net = written(BY_KEY + dense("logits", "x"))
    with caffepg.Agent(
        toys.Random(observation_space=KEYS), net=net, outputs=["policy"], **UNSCALED
    ) as agent:
        rollout, network = (
            agent.collect(2),
            agent.network(written(key_input("b") + dense("y", "b"))),
        )
        assert network.forward(rollout.inputs)["y"].shape == (2, 4)
        embed = layer("y", "Embed", "b", more="embed_param { input_dim: 3 num_output: 2 }")
        with refused("takes 'b' as indices"):
            agent.network(written(key_input("b") + embed))


def test_an_agents_networks_have_seeds_of_their_own_and_follow_its_schedule():
    def made(seed):
        with caffepg.Agent(toys.Sign, seed=seed) as agent:
            return [agent.network("value") for _ in range(2)]

    (first, second), (again, _), (other, _) = made(0), made(0), made(1)
    assert same_weights(first, again)
    assert not same_weights(first, second) and not same_weights(first, other)

    with caffepg.Agent(toys.Sign, n_envs=2, steps=16, learning_rate="lin_1") as agent:
        networks = [
            agent.network("value", solver="sgd"),
            agent.network("value", solver="sgd", learning_rate=2),
        ]
        for rate in (1, 0.5):
            inputs = agent.collect(4).inputs
            for network, expected in zip(networks, (rate, 2)):
                before = network.params()["value.1"]
                network.forward(inputs), network.backward({"value": np.full((8, 1), 1 / 8)})
                network.step()
                assert before - network.params()["value.1"] == pytest.approx(expected)


class Laplace(Gaussian):
    """For actions with one entry."""

    name = "laplace"

    def add_head(self, graph, has_mask):
        graph.add_input(heads.SAMPLE, (graph.batch, self.actions.width))
        graph.append("Eltwise", [heads.SAMPLE, "mean"], ["pg/d"], eltwise_param={"coeff": [1, -1]})
        graph.append("AbsVal", ["pg/d"], ["pg/abs"])
        graph.append("Exp", ["log_std"], ["pg/rate"], exp_param={"scale": -1})
        graph.append(
            "Eltwise", ["pg/abs", "pg/rate"], ["pg/z"], eltwise_param={"operation": "PROD"}
        )
        graph.append("Eltwise", ["pg/z", "log_std"], ["pg/sum"])
        shift = {"scale": -1, "shift": -np.log(2)}
        graph.append("Power", ["pg/sum"], [heads.LOG_PROBS], power_param=shift)
        graph.append("Power", ["log_std"], ["pg/h"], power_param={"shift": 1 + np.log(2)})
        graph.append("Reduction", ["pg/h"], [heads.ENTROPY], reduction_param={"axis": 1})

    def reference(self, xp, floats, outputs, actions, mask):
        log_z = outputs["log_std"] + np.log(2).item()
        z = abs(floats(actions) - outputs["mean"]) / xp.exp(outputs["log_std"])
        return (-z - log_z).sum(1), (1 + log_z).sum(1)

    def noise(self, sampling):
        return sampling.in_blocks(1, lambda shape: np.float32(sampling.rng.laplace(size=shape)))


def test_a_new_distribution_is_one_class_and_one_entry(train, monkeypatch):
    monkeypatch.setitem(distributions.DISTRIBUTIONS, "laplace", Laplace)
    env, options = "tests.toys:Aim-v0", {"distribution": "laplace", "learning_rate": 0.01}
    run = train(env=env, steps=2000, **options)
    assert caffepg.evaluate(caffepg.load(run.path), gym.make(env)).mean() > -1
    assert main(["export", str(run.path), "--out", "deploy"]) == 0
    flags = ["--env", env, "--distribution", "laplace", "--with", "differences"]
    assert main(["gradcheck", "shared", *flags]) == 0
