"""Tests that an imported run plays the episodes of its Stable-Baselines3 model, or says why not."""

import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import caffepg
from caffepg import algorithms, cli
from caffepg.agent.policy import Policy
from caffepg.config import config_file
from tests import toys
from tests.helpers import examples, refused, settings_of
from tests.interop.sb3_models import BOX, model_of, named_env, replaying, sb3, torch, vec

NUMBERS = itertools.count()


def of_bytes(*shape, low=0):
    return spaces.Box(low, 255, shape, np.uint8)


def registered(limit=None, **attributes):
    """Register a `toys.Random` with these attributes, and return its id."""
    name = f"Drawn{next(NUMBERS)}-v0"
    gym.register(name, lambda: toys.Random(**attributes), max_episode_steps=limit)
    return name


class Shifted(gym.ObservationWrapper):
    """Does not record its argument, as most users' wrappers do not."""

    def __init__(self, env, shift):
        super().__init__(env)
        self.shift = shift

    def observation(self, obs):
        return obs + self.shift


class Twice(gym.Wrapper):
    def step(self, action):
        first = self.env.step(action)
        return first if first[2] or first[3] else self.env.step(action)


def score_of(model, seed):
    """Return the score of one episode in the model's env: its Monitor's, or else the return."""
    env = model.get_env()
    wrapper = env
    while hasattr(wrapper, "venv"):
        if isinstance(wrapper, vec.VecNormalize):
            wrapper.training = wrapper.norm_reward = False
        wrapper = wrapper.venv
    env.seed(seed)
    obs, total, done = env.reset(), 0, [False]
    while not done[0]:
        obs, reward, done, infos = env.step(model.predict(obs, deterministic=True)[0])
        total += reward[0]
    return infos[0].get("episode", {"r": total})["r"]


def assert_scores_alike(run, model, env=None):
    (ours,) = caffepg.evaluate(run.policy, env or run.policy.env_source.id, 1, seed=7)
    assert ours == pytest.approx(score_of(model, 7), abs=1e-3)


SPACES = [
    spaces.Box(2, 6, (3,)),
    spaces.Box(-6, -2, (2, 2)),
    *(of_bytes(6, 5, 3), of_bytes(3, 6, 5), of_bytes(8, 4, 4), of_bytes(5, 2, 4)),
    *(of_bytes(4, 4), of_bytes(2, 4, 5, 3), of_bytes(5, 4, 3, low=1)),
    spaces.Dict(eye=of_bytes(8, 4, 4, low=1), far=spaces.Box(50, 60, (2,))),
]
GYM_WRAPPERS = {
    "monitor": lambda env: (
        env if env.has_wrapper_attr("needs_reset") else sb3.common.monitor.Monitor(env)
    ),
    "clip": lambda env: gym.wrappers.ClipReward(env, -0.1, 0.1),
    "limit": lambda env: gym.wrappers.TimeLimit(env, 5),
    "twice": Twice,
    "rescale": lambda env: gym.wrappers.RescaleAction(env, -1.0, 1.0),
}
VEC_WRAPPERS = {
    "stack": lambda env: vec.VecFrameStack(env, 3),
    "stack first": lambda env: vec.VecFrameStack(env, 2, "first"),
    "normalize": lambda env: vec.VecNormalize(env, clip_obs=2.0),
    "rewards": lambda env: vec.VecNormalize(env, norm_obs=False),
    "transpose": lambda env: vec.VecTransposeImage(env) if has_channels_last(env) else env,
}


def has_channels_last(env):
    space, rules = env.observation_space, sb3.common.preprocessing
    return rules.is_image_space(space) and not rules.is_image_space_channels_first(space)


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=examples(5), phases=[Phase.explicit, Phase.generate])
@given(
    st.sampled_from(SPACES),
    st.lists(st.sampled_from(list(GYM_WRAPPERS)), max_size=3),
    st.lists(st.sampled_from(list(VEC_WRAPPERS)), max_size=3, unique=True),
)
@example(SPACES[0], ["monitor", "clip", "twice"], ["stack", "normalize", "rewards"])
@example(SPACES[2], ["twice", "limit"], ["transpose", "stack"])
@example(SPACES[3], [], ["stack"])
@example(SPACES[6], [], ["normalize"])
@example(SPACES[9], [], ["stack"])
def test_any_stack_of_wrappers_acts_alike_or_is_refused(space, of_gym, of_vec):
    env = gym.make(registered(8, observation_space=space, action_space=BOX, length=20))
    for name in of_gym:
        env = GYM_WRAPPERS[name](env)
    env = vec.DummyVecEnv([lambda env=env: env])
    for name in of_vec:
        env = VEC_WRAPPERS[name](env)
    is_dict = isinstance(space, spaces.Dict)
    model = model_of(env, policy="MultiInputPolicy" if is_dict else "MlpPolicy", net_arch=[])
    env.seed(0), env.reset()
    for _ in range(10):
        env.step(np.float32([[0.5, 0.5]]))
    if not model.get_vec_normalize_env() and not has_channels_last(env):
        model.policy.action_net.weight.data /= 100  # Otherwise every action would be at a bound.

    after = of_vec[of_vec.index("normalize") :] if "normalize" in of_vec else []
    is_image = sb3.common.preprocessing.is_image_space(space)
    if after and (is_image or {"stack", "stack first"} & set(after)):
        with refused("VecNormalize"):
            caffepg.from_sb3(model)
    else:
        assert_scores_alike(caffepg.from_sb3(model), model)


def aiming(**options):
    return model_of(gym.make("tests.toys:Aim-v0", **options), net_arch=[3])


@pytest.mark.parametrize(
    "words, wrong",
    [
        ("observations differ in step 0", {"wrappers": [{f"{__name__}:Shifted": {"shift": 0.01}}]}),
        ("lengths differ.* after 3 steps.* after 4", {"env_kwargs": {"length": 3}}),
        ("is truncated after 4 steps.* terminates", {"env_kwargs": {"truncates": True}}),
        ("the score of the episode", {"wrappers": [{"ClipReward": {"min_reward": -0.1}}]}),
    ],
)
def test_the_check_catches_an_env_that_differs(words, wrong):
    with refused("is not the model's", words):
        caffepg.from_sb3(aiming(), "run", "tests.toys:Aim-v0", **wrong)
    assert not Path("run").exists()


def test_the_check_catches_a_policy_that_acts_otherwise(monkeypatch):
    step = Policy.step
    monkeypatch.setattr(Policy, "step", lambda *x, **named: (1 - step(*x, **named)[0], None))
    pole, pendulum = named_env("CartPole-v1"), named_env("Pendulum-v1")
    for model in (model_of(pole), replaying("DQN", pole), model_of(pendulum)):
        with refused("in step 0 .* the model's action is"):
            caffepg.from_sb3(model, "run")
    assert not Path("run").exists()


def test_an_env_that_cannot_be_made_again_is_named_and_left_out(caplog):
    changed = aiming()
    changed.get_env().envs[0].unwrapped.centre = 0.5
    assert caffepg.from_sb3(changed).policy.env_source.id is None
    assert "observations differ" in caplog.text

    scaled = gym.wrappers.NormalizeObservation(gym.make("tests.toys:Aim-v0"))
    model = model_of(scaled)
    run = caffepg.from_sb3(model)
    assert run.policy.env_source.id is None and "NormalizeObservation" in caplog.text
    assert scaled.obs_rms.count < 1 and scaled.update_running_mean
    scaled.update_running_mean = False
    assert_scores_alike(run, model, scaled)


def test_an_env_that_ignores_its_seed_is_imported_with_a_warning(caplog):
    counter = itertools.count()
    name = registered(observe=lambda: np.float32([next(counter) % 7]))
    assert caffepg.from_sb3(model_of(gym.make(name))).policy.env_source.id.endswith(name)
    assert "does not repeat an episode" in caplog.text


def test_arguments_that_a_wrapper_did_not_record_are_found_and_the_id_has_its_module(caplog):
    model = model_of(Shifted(gym.make("tests.toys:Aim-v0", length=2), 0.25))
    run = caffepg.from_sb3(model)
    assert run.policy.env_source.id == "tests.toys:Aim-v0" and not caplog.messages
    assert_scores_alike(run, model, "Aim-v0")


def test_the_atari_wrappers_are_carried_over(caplog):
    pytest.importorskip("ale_py"), pytest.importorskip("cv2")
    from stable_baselines3.common.env_util import make_atari_env

    options = {"env_kwargs": {"max_episode_steps": 60}, "wrapper_kwargs": {"screen_size": 36}}
    env = vec.VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4", **options), 2)
    small = {"features_extractor_kwargs": {"features_dim": 4}}
    factory = caffepg.from_sb3(model_of(env, "A2C", "CnnPolicy", **small)).policy.env_source
    assert factory.id == "BreakoutNoFrameskip-v4" and not caplog.messages
    assert {"RecordEpisodeStatistics", "EpisodicLifeEnv"} <= set(factory.wrapper_names())


def test_the_models_statistics_and_logs_stay_as_they_are():
    env = sb3.common.monitor.Monitor(gym.make("tests.toys:Aim-v0"), "log")
    normalized = vec.VecNormalize(vec.DummyVecEnv([lambda: env]))
    model = sb3.A2C("MlpPolicy", normalized, seed=0).learn(10)

    def state():
        counts = (normalized.obs_rms.count, normalized.ret_rms.count, normalized.training)
        logs = (list(env.episode_returns), Path("log.monitor.csv").read_text())
        return counts, logs, np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = state()
    caffepg.from_sb3(model)
    assert state() == before
    model.learn(5, reset_num_timesteps=False)
    assert env.episode_lengths == [4, 4, 4]


def test_a_model_that_was_saved_without_its_normalizer_is_refused(caplog):
    env = vec.VecNormalize(named_env(registered(observation_space=SPACES[0], action_space=BOX)))
    for model in (sb3.A2C("MlpPolicy", env), sb3.TD3("MlpPolicy", env, buffer_size=9)):
        model.learn(5).save("model.zip")
        loaded = type(model).load("model.zip")
        with refused("trained behind a VecNormalize"):
            caffepg.from_sb3(loaded)
    with refused("must be a VecNormalize, not 'stats.pkl'"):
        caffepg.from_sb3(loaded, vec_normalize="stats.pkl")
    assert caffepg.from_sb3(loaded, vec_normalize=False).policy.model.normalizer is None
    caffepg.from_sb3(type(model).load("model.zip", env.venv))
    assert "does not say whether it had a VecNormalize" in caplog.text


def test_masks_that_the_model_never_saw_stay_ignored():
    name = registered(info=lambda: {"action_mask": np.int8([1, 0])})
    model = model_of(gym.make(name))
    model.policy.action_net.bias.data[1] = 99
    with caffepg.Agent(name, start_from=caffepg.from_sb3(model)) as agent:
        rollout = agent.collect(3)
    assert rollout.action_masks is None and rollout.actions.all()


def test_a_fine_tune_has_the_models_algorithm_and_settings(caplog):
    own = {"gamma": 0.9, "gae_lambda": 0.7, "ent_coef": 0.02, "n_steps": 8, "batch_size": 4}
    schedules = {"learning_rate": lambda left: 0.01 * left, "clip_range": lambda left: left**2}
    caffepg.from_sb3(sb3.PPO("MlpPolicy", "CartPole-v1", **own, **schedules), "run")
    assert "a fine-tune will not have the model's clip_range" in caplog.text
    flags = "--from run --out tuned --steps 8 --n-epochs 1 --n-eval-episodes 0"
    assert cli.main(["train", *flags.split()]) == 0
    tuned = config_file.read("tuned")
    expected = {**own, "learning_rate": "lin_0.01", "n_envs": 1, "n_epochs": 1}
    assert tuned.algorithm == "ppo" and expected.items() <= tuned.options.items()

    other = settings_of(algorithms.find("a2c"), "CartPole-v1", {"start_from": "run"}, None, False)
    assert (other.gamma, other.n_steps) == (0.9, 5)
    with refused("imported.*--from"):
        caffepg.resume("run")


def test_a_fine_tune_has_the_settings_of_a_model_with_a_replay_buffer():
    noise = sb3.common.noise.NormalActionNoise(np.zeros(1), np.full(1, 0.3))
    own = {"tau": 0.5, "policy_delay": 3, "buffer_size": 9, "learning_starts": 7}
    options = {**own, "action_noise": noise, "train_freq": (1, "episode")}
    caffepg.from_sb3(replaying("TD3", gym.make("tests.toys:Aim-v0"), options=options), "run")
    tuned = settings_of(algorithms.find("td3"), "Aim-v0", {"start_from": "run"}, None, True)
    expected = {**own, "action_noise": "normal", "noise_std": 0.3, "train_freq": "episode"}
    assert expected.items() <= vars(tuned).items()
