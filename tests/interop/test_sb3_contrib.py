"""Tests `from_sb3` with sb3-contrib's MaskablePPO and RecurrentPPO."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import caffepg
from caffepg import cli
from tests import toys
from tests.helpers import Lazy, refused
from tests.interop.sb3_models import BOX, perturbed

contrib = Lazy("sb3_contrib")
wrappers = Lazy("sb3_contrib.common.wrappers")
gym.register("MaskedByMethod-v0", toys.MaskedByMethod)
SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0}


def played(model, env, masked=False):
    """Return the actions and the return of the model's episode with the seed 7."""
    obs, state, over, actions, total = env.reset(seed=7)[0], None, False, [], 0
    while not over:
        masks = {"action_masks": env.get_wrapper_attr("action_masks")()} if masked else {}
        action, state = model.predict(obs, state, deterministic=True, **masks)
        obs, reward, over, _, _ = env.step(action)
        actions, total = [*actions, action], total + reward
    return actions, total


def test_a_maskable_model_scores_alike_and_is_fine_tuned_under_its_masks(caplog):
    env = gym.make("MaskedByMethod-v0", length=12)  # It raises an error for a masked action.
    model = perturbed(contrib.MaskablePPO("MlpPolicy", env, **SMALL))
    run = caffepg.from_sb3(model, "run")
    assert caffepg.evaluate(run.policy, "MaskedByMethod-v0", 1, 7) == played(model, env, True)[1]
    assert not caplog.messages
    assert cli.main("train --from run --steps 8 --n-eval-episodes 0".split()) == 0


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(3)], ids=str)
def test_a_model_behind_an_action_masker(space):
    def mask_of(env):
        return np.arange(6) != env.unwrapped.t

    env = wrappers.ActionMasker(
        gym.make("tests.toys:Aim-v0", action_space=space, reward=np.sum), mask_of
    )
    model = perturbed(contrib.MaskablePPO("MlpPolicy", env, **SMALL))
    env.unwrapped.step = lambda action: toys.Toy.step(env.unwrapped, action.astype(space.dtype))
    policy = caffepg.from_sb3(model).policy
    assert caffepg.evaluate(policy, env, 1, 7) == played(model, env, True)[1]


def test_an_env_without_the_models_masks_is_refused():
    env = wrappers.ActionMasker(gym.make("tests.toys:Sign-v0"), lambda _: [True, False])
    with refused("action masks differ", "ActionMasker"):
        caffepg.from_sb3(contrib.MaskablePPO("MlpPolicy", env), env="tests.toys:Sign-v0")


@pytest.mark.parametrize(
    "kind, space, options",
    [
        ("Mlp", spaces.Box(-1, 1), {"n_lstm_layers": 2}),
        ("Mlp", spaces.Box(0, 255, (8, 4, 4), np.uint8), {"enable_critic_lstm": False}),
        (
            "MultiInput",
            spaces.Dict(a=spaces.Discrete(3), b=BOX),
            {"enable_critic_lstm": False, "shared_lstm": True},
        ),
    ],
    ids=["stacked", "no LSTM for the critic", "shared"],
)
def test_a_recurrent_model_takes_the_same_actions_and_is_fine_tuned(kind, space, options):
    env = toys.Random(observation_space=space, action_space=BOX)
    options = {"lstm_hidden_size": 5, "net_arch": [4], **options}
    model = contrib.RecurrentPPO(f"{kind}LstmPolicy", env, policy_kwargs=options, **SMALL)
    run = caffepg.from_sb3(perturbed(model), "run")
    expected, env.received = played(model, env)[0], []
    caffepg.evaluate(run.policy, env, 1, 7)
    assert np.allclose(env.received, expected, atol=1e-5) and np.ptp(expected, 0).any()

    before, after = (
        run.policy.params(),
        caffepg.train("ppo", env, 8, start_from="run").policy.params(),
    )
    assert all(0 < np.abs(after[name] - before[name]).max() < 0.01 for name in before)
    assert cli.main("export run --out out".split()) == 0


def test_the_check_catches_a_wrong_recurrent_weight(monkeypatch):
    """The first step of an episode does not show this fault, since its state is zero."""
    model = perturbed(
        contrib.RecurrentPPO("MlpLstmPolicy", toys.Sign(), policy_kwargs={"lstm_hidden_size": 4})
    )
    lstm = model.policy.lstm_critic
    wrong = [[-x if x is lstm.weight_hh_l0 else x for x in lstm.all_weights[0]]]
    real = type(lstm).all_weights.fget
    monkeypatch.setattr(
        type(lstm), "all_weights", property(lambda x: wrong if x is lstm else real(x))
    )
    with refused("computes something that its layers do not show"):
        caffepg.from_sb3(model)
