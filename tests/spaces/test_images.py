"""An image is learnt alike as bytes or floats, alone or in a Dict, with channels first or last."""

import functools

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

import caffepg
from tests import toys
from tests.helpers import INPUT, dense, flat, layer, written


class Shown(toys.Square):
    """Shows the picture of `toys.Square` with another range, dtype, axis order or nesting."""

    def __init__(self, top=255, dtype=np.uint8, first=False, in_dict=False):
        super().__init__(top=top, dtype=dtype, first=first, in_dict=in_dict)
        self.observation_space = spaces.Box(0, top, (3, 10, 10) if first else (10, 10, 3), dtype)
        if in_dict:
            self.observation_space = spaces.Dict(
                eye=self.observation_space, turn=spaces.Discrete(2)
            )

    def observe(self):
        picture = (super().observe() / 255 * self.top).astype(self.dtype)
        picture = np.moveaxis(picture, -1, 0) if self.first else picture
        return {"eye": picture, "turn": 1} if self.in_dict else picture


@pytest.mark.extended
@pytest.mark.parametrize("in_dict", [False, True])
def test_every_form_trains_to_the_same_parameters_and_reopens(train, in_dict):
    forms = [(255, np.uint8, False), (1, np.float32, False), (255, np.float64, True)]
    envs = [functools.partial(Shown, *form, in_dict) for form in forms]
    runs = [train(env=env) for env in envs]
    assert runs[0].policy.params()["eye/conv1.0" if in_dict else "conv1.0"].shape == (16, 3, 3, 3)
    for run, env in zip(runs, envs):
        assert_allclose(flat(run.policy.params()), flat(runs[0].policy.params()), atol=1e-4)
        obs, _ = env().reset(seed=0)
        assert_allclose(caffepg.load(run.path).value(obs), run.policy.value(obs), atol=1e-6)


def test_an_image_in_a_dict_is_learnt(train):
    env = functools.partial(Shown, in_dict=True)
    assert caffepg.evaluate(train(env=env, steps=1024, learning_rate=1e-3).policy, env).mean() == 1


@pytest.mark.parametrize(
    "algorithm, actions", [("c51", spaces.Discrete(2)), ("qac", toys.Aim.action_space)]
)
def test_two_images_in_a_dict_with_other_outputs(train, algorithm, actions):
    space = spaces.Dict(a=spaces.Box(0, 255, (9, 9), np.uint8), b=spaces.Box(0, 1, (8, 8, 1)))
    run = train(algorithm, lambda: toys.Random(observation_space=space, action_space=actions))
    assert {"a/conv1.0", "b/conv1.0"} <= run.policy.params().keys()


def test_a_users_net_gets_the_channels_of_a_float_image_first(train):
    text = INPUT.replace("dim: 1", "dim: 3 dim: 10 dim: 10")
    text += layer(
        "c", "Convolution", "obs", "c", "convolution_param { num_output: 2 kernel_size: 3 }"
    )
    env = functools.partial(Shown, 1, np.float32)
    with caffepg.Agent(
        env, net=written(text + dense("logits", "c")), outputs="policy", ortho_init=True
    ) as agent:
        rollout = agent.collect(1)
    assert_allclose(rollout.net_inputs["obs"][:8], np.moveaxis(rollout.obs, -1, 1))
    assert rollout.obs[..., 0].any() and not rollout.obs[..., 1:].any()


def test_an_image_that_is_nested_deeper_gets_a_notice(train, caplog):
    space = spaces.Tuple([toys.Square.observation_space, spaces.Discrete(2)])
    train(env=lambda: toys.Random(observation_space=space))
    assert "reaches the net flat" in caplog.text
