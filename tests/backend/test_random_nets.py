"""A random net of stock layers is refused by name, or has the gradients of finite differences."""

import re

import numpy as np
from hypothesis import event, given, settings
from hypothesis import strategies as st

import caffepg
from tests import random_nets
from tests.helpers import examples, gradient, written


@settings(max_examples=examples(10))
@given(random_nets.nets(), st.sampled_from([1, 4]), st.booleans())
def test_a_random_net_is_refused_by_name_or_has_right_gradients(net, batch_size, fast):
    options = {"net": written(net.text), "n_envs": 1, "batch_size": batch_size, "fast": fast}
    try:
        agent = caffepg.Agent(random_nets.env, **options)
    except caffepg.CaffePGError as error:
        assert re.search(r"net.prototxt, line \d+, layer '", str(error))
        event("refused")
        return
    with agent:
        rng, policy = np.random.default_rng(0), agent.policy
        start = {k: v + 0.1 * rng.normal(size=v.shape) for k, v in policy.params().items()}
        policy.set_params(start)
        rollout, (weights, targets) = agent.collect(3), rng.normal(size=(2, 3))
        gradient(agent, rollout, weights, targets)

        for name, found in agent.gradients().items():
            has_critic = name.startswith("v") or not net.critic_is_stopped
            direction = rng.normal(size=found.shape)
            direction /= np.linalg.norm(direction)

            def loss(step, name=name, direction=direction, has_critic=has_critic):
                policy.set_params({**start, name: start[name] + step * direction})
                errors = agent.values(rollout)[0] - targets
                return np.mean(-weights * agent.log_probs(rollout) + has_critic * errors**2 / 2)

            # A long step can cross a kink, and a short step has a large rounding error.
            slopes = np.array([(loss(h) - loss(-h)) / (2 * h) for h in (3e-2, 3e-3, 3e-4)])
            slope = np.vdot(found, direction)
            assert abs(slopes - slope).min() < 1e-3 + 0.02 * abs(slope), (name, slope, slopes)
