"""Tests that `from_sb3` gives a policy that acts as the Stable-Baselines3 model does."""

import inspect
import json
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import caffepg
from caffepg import algorithms
from caffepg.interop.export import export
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import Lazy, refused, same_weights, settings_of, written
from tests.interop.export import readers
from tests.interop.sb3_models import BOX, model_of, named_env, perturbed, replaying, sb3, torch, vec

nn = Lazy("torch.nn")
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)


def random_env(**attributes):
    return vec.DummyVecEnv([lambda: toys.Random(**attributes)])


def value_of(policy, tensor):
    """Return V(s), the highest Q(s, a), or each critic's Q(s, a) where a is all 0.5."""
    if hasattr(policy, "critic"):
        action = torch.full((1, np.prod(policy.action_space.shape)), 0.5)
        return [q.item() for q in policy.critic(tensor, action)]
    return (
        (policy.q_net if hasattr(policy, "q_net") else policy.predict_values)(tensor).max().item()
    )


def played(model, steps=40):
    """Return raw observations in caffepg's form, with the model's actions and `value_of` them."""
    env, found = model.get_env(), []
    normalizer, seen = model.get_vec_normalize_env(), env.reset()
    for _ in range(steps):
        seen = env.step([env.action_space.sample()])[0]
    if normalizer:
        normalizer.training = False
    for _ in range(8):
        seen = env.step([env.action_space.sample()])[0]
        value = value_of(model.policy, model.policy.obs_to_tensor(seen)[0])
        raw = normalizer.get_original_obs() if normalizer else seen
        found.append((raw, model.predict(seen, deterministic=True)[0][0], value))
    raws, actions, values = zip(*found)

    def joined(arrays):
        is_image = arrays[0].shape[1:] == (3, 36, 40)
        return np.concatenate(arrays).transpose(0, 2, 3, 1) if is_image else np.concatenate(arrays)

    if isinstance(raws[0], dict):
        return {key: joined([raw[key] for raw in raws]) for key in raws[0]}, actions, values
    return joined(raws), np.array(actions), values


def trpo():
    contrib = pytest.importorskip("sb3_contrib")
    options = {"seed": 0, "policy_kwargs": {"net_arch": [5]}}
    return perturbed(contrib.TRPO("MlpPolicy", named_env("Pendulum-v1"), **options))


KEYS = spaces.Dict(eye=IMAGE, far=spaces.Box(50, 60), near=BOX)
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 6}}
ACTORS = {
    "sac": lambda: replaying(
        "SAC",
        vec.VecNormalize(random_env(action_space=BOX)),
        net_arch={"pi": [6], "qf": [7, 5]},
        options={"ent_coef": "auto_0.2"},
        activation_fn=nn.PReLU,
    ),
    "sac, sde": lambda: replaying(
        "SAC",
        random_env(action_space=BOX),
        options={"use_sde": True, "ent_coef": 0.2},
        clip_mean=0.5,
        n_critics=3,
    ),
    "td3, keys": lambda: replaying(
        "TD3",
        vec.VecNormalize(
            random_env(observation_space=KEYS, action_space=BOX), norm_obs_keys=["far"]
        ),
        "MultiInputPolicy",
        features_extractor_kwargs={"cnn_output_dim": 6},
    ),
    "ddpg, image": lambda: replaying(
        "DDPG",
        random_env(observation_space=IMAGE, action_space=BOX),
        "CnnPolicy",
        net_arch=[],
        share_features_extractor=True,
        **SMALL_CNN,
    ),
}
MODELS = {
    "trpo": trpo,
    "dqn": lambda: replaying("DQN", vec.VecNormalize(named_env("Acrobot-v1"))),
    "dqn, image": lambda: replaying(
        "DQN", random_env(observation_space=IMAGE), "CnnPolicy", net_arch=[], **SMALL_CNN
    ),
    "discrete": lambda: model_of(named_env("CartPole-v1"), "A2C"),
    "continuous, normalised": lambda: model_of(
        vec.VecNormalize(named_env("Pendulum-v1"), clip_obs=1.5, epsilon=0.01),
        net_arch={"pi": [24], "vf": [8, 5, 3]},
        activation_fn=nn.ELU,
    ),
    "image": lambda: model_of(random_env(observation_space=IMAGE), policy="CnnPolicy"),
    "sde, squashed": lambda: model_of(
        random_env(action_space=BOX), use_sde=True, squash_output=True, use_expln=True
    ),
    "bits": lambda: model_of(random_env(action_space=spaces.MultiBinary(3)), net_arch=[]),
    "choices": lambda: model_of(
        random_env(observation_space=spaces.Discrete(4), action_space=spaces.MultiDiscrete([2, 3]))
    ),
    "keys": lambda: model_of(
        vec.VecNormalize(random_env(observation_space=KEYS), norm_obs_keys=["near"]),
        policy="MultiInputPolicy",
        share_features_extractor=False,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_run_and_its_exports_take_the_models_actions(name):
    model = MODELS[name]()
    obs, actions, values = played(model)
    policy = caffepg.load(caffepg.from_sb3(model, out="run").path)
    assert np.allclose(policy.act(obs), actions, rtol=0, atol=1e-5)
    assert np.allclose(policy.value(obs), values, rtol=1e-5, atol=1e-5)

    export(policy, Path("out"), onnx=True)
    (action,) = json.loads(Path("out/manifest.json").read_text())["outputs"][0]["parts"]
    batch = obs if isinstance(obs, dict) else {"obs": obs.reshape(8, *obs.shape[1:] or [1])}
    for found in readers.outputs(Path("out"), {k: np.float32(v) for k, v in batch.items()}):
        if "sizes" in action:
            runs = np.split(found, np.cumsum(action["sizes"])[:-1], axis=1)
            found = np.stack([run.argmax(1) for run in runs], 1).reshape(np.shape(actions))
        assert np.allclose(found, actions, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ACTORS)
def test_an_actor_acts_as_the_model_does_and_a_fine_tune_has_its_critics(name):
    model, algorithm = ACTORS[name](), name.split(",")[0]
    obs, actions, values = played(model)
    policy = caffepg.load(caffepg.from_sb3(model, out="run").path)
    assert np.allclose(policy.act(obs), actions, rtol=0, atol=1e-5) and np.ptp(actions, 0).any()

    env = model.get_env().unwrapped.envs[0]
    options = {"start_from": "run", "buffer_size": 8, "batch_size": 8}
    with in_memory(algorithm, env, **options) as trainer:
        tuned, inputs = trainer.algorithm, trainer.agent.samples(obs, actions).inputs
        assert np.allclose(trainer.agent.policy.act(obs), actions, rtol=0, atol=1e-5)
        for critic in (tuned.critic, tuned.target_critic):
            q = critic.forward({**inputs, "action": np.full((8, 2), 0.5)})["q"]
            assert np.allclose(q, values, rtol=1e-5, atol=1e-5)
        if algorithm == "sac":
            tuned.settings.learning_starts = 0
            assert trainer.algorithm.update(trainer.agent)["train/ent_coef"] == pytest.approx(0.2)


def test_sacs_log_std_stays_within_its_limits_and_the_run_exports():
    model = replaying("SAC", random_env(action_space=BOX))
    model.actor.log_std.bias.data[:] = torch.tensor([9.0, -40.0])
    obs, actions, _ = played(model, 0)
    policy = caffepg.from_sb3(model).policy
    assert np.allclose(policy.to_torch()(obs)["log_std"].detach(), [2, -20])
    export(policy, Path("out"), onnx=True)
    assert np.allclose(readers.outputs(Path("out"), {"obs": obs}), actions, rtol=0, atol=1e-5)


@pytest.mark.parametrize("algorithm", ["dqn", "trpo"])
def test_a_fine_tune_starts_from_the_models_parameters(algorithm):
    run = caffepg.from_sb3(MODELS[algorithm](), out="run")
    with in_memory(algorithm, run.policy.env_source.id, start_from="run") as trainer:
        assert same_weights(trainer.agent.policy, run.policy)


@pytest.mark.parametrize("activation", ["ReLU", "LeakyReLU", "PReLU", "Sigmoid", "Softplus"])
def test_an_activation(activation):
    model = model_of(named_env("Pendulum-v1"), activation_fn=getattr(nn, activation))
    obs, actions, _ = played(model, 0)
    assert np.allclose(caffepg.from_sb3(model).policy.act(obs), actions, rtol=0, atol=1e-5)


def test_the_run_evaluates_on_the_models_own_env_and_starts_a_fine_tune(train):
    def make():
        env = gym.make("Pendulum-v1", g=3.0, max_episode_steps=30)
        return gym.wrappers.RescaleAction(env, -1.0, 1.0)

    env = vec.VecNormalize(vec.VecFrameStack(vec.DummyVecEnv([make]), 3))
    model = model_of(env)
    played(model)
    env.seed(7)
    obs, expected = env.reset(), 0
    for _ in range(30):
        obs = env.step(model.predict(obs, deterministic=True)[0])[0]
        expected += env.get_original_reward()[0]

    run = caffepg.from_sb3(model, out="run")
    assert caffepg.evaluate(run.policy, "Pendulum-v1", 1, 7)[0] == pytest.approx(expected, rel=1e-4)
    assert 'name: "pi_fc2"' in Path("run/net.prototxt").read_text()
    tuned = train("a2c", "Pendulum-v1", start_from="run", learning_rate=0, steps=1).policy
    assert all(np.array_equal(w, run.policy.params()[name]) for name, w in tuned.params().items())


def test_a_model_without_an_env_is_given_one(caplog):
    model = MODELS["continuous, normalised"]()
    obs, actions, _ = played(model)
    model.save("model.zip")
    loaded, statistics = sb3.PPO.load("model.zip"), model.get_vec_normalize_env()
    short = {"env_kwargs": {"max_episode_steps": 5}}
    run = caffepg.from_sb3(loaded, env="Pendulum-v1", vec_normalize=statistics, **short)
    assert np.allclose(run.policy.act(obs), actions, atol=1e-5) and not caplog.messages
    caffepg.from_sb3(loaded)
    assert "no VecNormalize" in caplog.text
    with refused("CartPole-v1 has the space"):
        caffepg.from_sb3(loaded, env="CartPole-v1")


def test_what_cannot_be_carried_over_is_named(caplog):
    class Halved(sb3.common.policies.ActorCriticPolicy):
        def predict_values(self, obs):
            return super().predict_values(obs) / 2

    class Own(sb3.common.torch_layers.FlattenExtractor):
        pass

    class WithBody(sb3.common.policies.ActorCriticPolicy):
        def _build_mlp_extractor(self):
            self.mlp_extractor = nn.Identity()
            self.mlp_extractor.latent_dim_pi = self.mlp_extractor.latent_dim_vf = 4

    env = named_env("CartPole-v1")
    for words, model in [
        ("GELU.* cannot be carried over", model_of(env, activation_fn=nn.GELU)),
        ("features extractor Own", model_of(env, features_extractor_class=Own)),
        ("mlp_extractor Identity", model_of(env, policy=WithBody)),
        ("ignores the start", model_of(random_env(action_space=spaces.Discrete(2, start=1)))),
        ("Halved computes something", model_of(env, policy=Halved)),
        ("VecFrameStack around", model_of(vec.VecFrameStack(vec.VecNormalize(env), 2))),
        ("not a QNetwork", SimpleNamespace(policy=replaying("DQN", env).q_net)),
        ("as PPO.load returns, not a str", "model.zip"),
    ]:
        with refused(words):
            caffepg.from_sb3(model, out="run")
    assert not Path("run").exists()

    doubled = gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda x: 2 * x, None)
    assert caffepg.from_sb3(model_of(doubled)).policy.env_source.id is None
    assert "not carried over: TransformObservation" in caplog.text


@pytest.mark.parametrize(
    "algorithm, part",
    [("SAC", "actor.log_std"), ("TD3", "actor"), ("TD3", "critic.qf1"), ("DQN", "q_net")],
)
def test_a_model_that_computes_more_than_its_layers_is_refused(algorithm, part):
    model = replaying(algorithm, named_env("CartPole-v1" if algorithm == "DQN" else "Pendulum-v1"))
    model.policy.get_submodule(part).register_forward_hook(lambda _, __, output: output / 2)
    with refused("computes something that its layers do not show"):
        caffepg.from_sb3(model, out="run")
    assert not Path("run").exists()


def test_the_zoos_entries_get_the_defaults_of_stable_baselines3():
    contrib = pytest.importorskip("sb3_contrib")
    file = written("policy: MlpPolicy", "zoo.yml")
    for kind in (sb3.SAC, sb3.TD3, sb3.DDPG, sb3.DQN, contrib.TRPO):
        ours = vars(settings_of(algorithms.find(kind.__name__.lower()), "Id", {}, file, True))
        theirs = inspect.signature(kind).parameters
        shared = ours.keys() & theirs.keys() - {"seed"}
        assert len(shared) > 8 and all(ours[name] == theirs[name].default for name in shared)
