"""A policy's weights mean the same wherever they go on, or the change is refused or named."""

import functools
import logging

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import caffepg
from caffepg.config import config_file
from tests import toys
from tests.helpers import refused

BOX = spaces.Box(-1, 1, (2,))
TINY = {"n_envs": 2, "net_arch": [2]}


def env_with(observation_space=BOX, action_space=BOX):
    spaces_of = {"observation_space": observation_space, "action_space": action_space}
    return functools.partial(toys.Random, **spaces_of, reward=lambda action: 0.0)


def keys(*names, part=BOX):
    return spaces.Dict([(name, part) for name in names])


@pytest.mark.parametrize(
    "one, other, options, cause",
    [
        (env_with(keys("a", "b")), env_with(keys("b", "a")), [{}, {}], "keys in the order"),
        (
            env_with(BOX, keys("a", "b")),
            env_with(BOX, keys("b", "a")),
            [{}, {}],
            "keys in the order",
        ),
        (env_with(), env_with(), [{"squash": True}, {"squash": False}], "squash"),
        (env_with(), env_with(), [{"distribution": x} for x in ("von_mises", "gaussian")], "angle"),
        (env_with(), env_with(BOX, spaces.Box(0, 9, (2,))), [{"squash": True}] * 2, "bounds"),
    ],
    ids=["observation keys", "action keys", "squash", "angle", "bounds"],
)
def test_another_encoding_is_refused_by_under_and_by_start_from(one, other, options, cause):
    with caffepg.Agent(one, **TINY, **options[0]) as first:
        first.save("first")
        with caffepg.Agent(other, **TINY, **options[1]) as second:
            rollout = second.collect(2)
            for call in (
                lambda: second.log_probs(rollout, under=first.policy),
                lambda: first.log_probs(rollout),
                lambda: caffepg.Agent(other, start_from="first", **options[1]),
            ):
                with refused(cause):
                    call()


def test_evaluation_reads_observation_keys_by_their_names():
    def env(*names):
        space = spaces.Dict([(name, spaces.Box(-9, 9, (1,))) for name in names])
        return gym.wrappers.TransformObservation(toys.Aim(), lambda x: {"a": x, "b": 0 * x}, space)

    with caffepg.Agent(lambda: env("a", "b"), ortho_init=False) as agent:
        returns = [caffepg.evaluate(agent.policy, env(*order), 3) for order in ("ab", "ba")]
    assert_allclose(*returns)


def test_other_bounds_get_a_warning_where_the_policy_keeps_its_own(train, caplog):
    run, wide = train(env=env_with()), env_with(BOX, spaces.Box(-2, 2, (2,)))
    for call in (
        lambda: caffepg.evaluate(run.policy, wide, 1),
        lambda: train(env=wide, start_from=run),
        lambda: caffepg.resume(run, 192, wide),
    ):
        caplog.clear()
        call()
        assert caplog.text.count("trained with the bounds") == 1


@pytest.mark.parametrize(
    "one, other, cause",
    [
        (*(env_with(spaces.Box(0, top, (8, 8, 1))) for top in (1, 255)), "another range"),
        (
            *(env_with(BOX, keys(*x, part=spaces.Discrete(2))) for x in ("ab", "ba")),
            "order of keys",
        ),
    ],
)
def test_what_evaluation_would_misread_is_refused(one, other, cause):
    with caffepg.Agent(one, n_envs=1) as agent, refused(cause):
        caffepg.evaluate(agent.policy, other)


def test_a_new_env_argument_adds_to_those_of_the_earlier_run(train, caplog):
    own = {"length": 5, "truncates": True}
    for env, again in [("tests.toys:Counter-v0", "Counter-v0"), (toys.Counter, toys.Counter)]:
        source = train(env=env, env_kwargs=own)
        tuned = train(env=again, start_from=source, env_kwargs={"truncates": False})
        assert config_file.read(tuned.path).options["env_kwargs"] == {
            "length": 5,
            "truncates": False,
        }
    assert not caplog.messages
    train(env=lambda: toys.Counter(), start_from=source)
    assert "['length', 'truncates'] are left out" in caplog.text


def test_the_atoms_and_the_number_of_critics_go_on(train, caplog):
    source = train("c51", n_atoms=5, v_min=0, v_max=4)
    tuned = train("c51", start_from=source, learning_rate=0)
    assert tuned.policy.value([0.5]) == source.policy.value([0.5])
    with refused("5 atoms from 0 to 8"):
        train("c51", start_from=source, v_max=8)
    source = train("sac", toys.Aim, n_critics=3, squash=True)
    with caplog.at_level(logging.WARNING):
        train("sac", toys.Aim, start_from=source)
    assert not caplog.messages


def test_what_undoes_some_learning_is_named(train, caplog):
    source = train(env=env_with(), gamma=0.5, wrappers=["ClipAction"], squash=False)
    train(env=env_with(), start_from=source, log_std_init=0, gamma=0.99, wrappers=["ClipAction"])
    assert "gamma 0.5, and this run has 0.99" in caplog.text and "log_std_init" in caplog.text


@pytest.mark.parametrize("toy", [toys.Sign, toys.Aim])
def test_a_policy_that_has_diverged_does_not_act(toy):
    with caffepg.Agent(toy, solver="sgd", learning_rate=1e38, max_grad_norm=None) as agent:
        (batch,) = agent.batches(agent.collect(4))
        batch.backward(np.full(len(batch), 1e30))
        agent.step()
    policy = agent.policy
    for call in (policy.act, policy.value, lambda _: caffepg.evaluate(policy, toy)):
        with refused("weights NaN or infinite"):
            call([0.5])


@pytest.mark.parametrize("name", ["obs", "actions", "next_obs", "inputs", "action_masks"])
def test_what_the_net_would_not_see_cannot_be_assigned(name):
    with caffepg.Agent(toys.Sign) as agent, pytest.raises(AttributeError):
        setattr(agent.collect(2), name, None)


def test_normalize_obs_is_refused_for_an_image_alone():
    with refused("no effect", "images"):
        caffepg.Agent(toys.Square, normalize_obs=True, n_envs=1)


@pytest.mark.parametrize(
    "names", [list(np.arange(2)), [(np.int8(0), "a"), 1.5], [np.str_("a"), "b"]]
)
def test_keys_of_other_types_than_text_are_stored(train, names):
    env = env_with(keys(*names), keys(*names))
    assert len(caffepg.evaluate(caffepg.load(train(env=env).path), env, 1)) == 1


def test_keys_that_cannot_be_stored_or_told_apart_are_named():
    with refused("b'a'", "cannot store"):
        caffepg.Agent(env_with(keys(b"a")))
    with refused("'a/b'"):
        caffepg.Agent(env_with(BOX, spaces.Dict({"a/b": BOX, "a": keys("b")})))
