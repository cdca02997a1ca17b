"""Tests config files in RL Baselines3 Zoo's form, and the options net_arch and activation."""

from collections import OrderedDict
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium import spaces

import caffepg
from caffepg import algorithms, cli
from caffepg.config import config_file
from caffepg.report import plots
from caffepg.training.opening import in_memory
from tests import toys
from tests.helpers import net_text, refused, settings_of, written

ENTRY = """
  n_timesteps: !!float 3e2
  policy: 'MlpPolicy'
  normalize: "{'norm_obs': False, 'norm_reward': True}"
  learning_rate: lin_2e-4
  use_sde: True
  policy_kwargs: "dict(log_std_init=-1.5, ortho_init=False,
                       activation_fn=nn.ELU, net_arch=dict(pi=[5], vf=[6, 7]))"
"""
FILE = f"""
default:
  n_timesteps: 11
  policy: 'MlpPolicy'
atari:
  env_wrapper:
    - stable_baselines3.common.atari_wrappers.AtariWrapper
  frame_stack: 4
  policy: CnnPolicy
Other-v0: &shared{ENTRY}
Pendulum-v1:
  <<: *shared
  n_steps: 32
  learning_rate: 0.01
  env_wrapper:
    - gymnasium.wrappers.ClipReward:
        min_reward: -1
"""


def settings(text, env="Pendulum-v1", algorithm="ppo"):
    return settings_of(algorithms.find(algorithm), env, {}, written(text, "ppo.yml"), True)


def test_a_whole_file_trains_its_envs_entry_with_the_zoos_defaults():
    written(FILE, "ppo.yml")
    assert cli.main("train ppo Pendulum-v1 --config ppo.yml --out run --n-epochs 1".split()) == 0
    options = config_file.read("run").options
    expected = {"steps": 300, "n_envs": 1, "n_steps": 32, "learning_rate": 0.01, "gamma": 0.99}
    expected.update(normalize_obs=False, normalize_reward=True, use_sde=True, ortho_init=False)
    assert {name: options[name] for name in expected} == expected
    assert options["pytorch_init"] and not settings(FILE, "Acrobot-v1").pytorch_init
    assert options["wrappers"][1:] == [{"gymnasium.wrappers.ClipReward": {"min_reward": -1}}]
    shapes = {name: w.shape for name, w in caffepg.load("run").params().items()}
    assert [shapes[f"{name}.0"] for name in ("mean", "vf_fc2", "value")] == [(1, 5), (7, 6), (1, 7)]
    assert Path("run/net.prototxt").read_text().count('"ELU"') == 3


def test_one_entry_or_its_lines_alone_and_the_fallbacks(caplog):
    assert settings(ENTRY) == settings(f"Pendulum-v1:{ENTRY}") == settings(FILE, "mine:Other-v0")
    assert settings(ENTRY).n_steps == 2048 and not caplog.messages
    assert settings(FILE, "CartPole-v1").steps == 11 and "entry default" in caplog.text
    adam = settings("n_timesteps: 5\nuse_rms_prop: False", algorithm="a2c")
    assert (adam.solver, adam.learning_rate) == ("adam", 7e-4)
    with refused("did you mean 'Pendulum-v1'"):
        settings(FILE.replace("default:", "Another-v0:"), "Pendulum-v2")


def test_the_entry_atari_is_chosen_by_the_envs_class(caplog):
    gym.register("Game-v0", "ale_py.env:AtariEnv")
    gym.register("PoleNoFrameskip-v0", toys.Sign)
    assert settings(FILE, "Game-v0").frame_stack == 4 and "not with zeros" in caplog.text
    assert settings(FILE, "PoleNoFrameskip-v0").steps == 11


def test_an_option_outside_the_entries_is_named(caplog):
    assert settings(f"ent_coef: 0.25\nOther-v0:{ENTRY}").ent_coef == 0
    assert "outside the entries is ignored: ent_coef" in caplog.text


def test_the_config_that_the_zoo_saves_is_read_as_data():
    saved = OrderedDict(gamma=0.9, normalize={"norm_obs": False, "gamma": 0.9}, n_timesteps=1e3)
    saved.update(train_freq=(4, "step"), policy_kwargs={"activation_fn": "ELU"})
    text = yaml.dump(saved).replace("ELU", "!!python/name:torch.nn.modules.activation.ELU ''")
    found = settings(text, algorithm="dqn")
    assert (found.gamma, found.steps, found.train_freq, found.activation) == (0.9, 1000, 4, "elu")
    with refused("python/object/apply:os.getcwd"):
        settings(text.replace("collections.OrderedDict", "os.getcwd"))
    with refused("is Python"):
        config_file.read(written("hyperparams = {}", "ppo.py"))


@pytest.mark.parametrize("recorded", [lambda env: env, gym.wrappers.RecordEpisodeStatistics])
def test_the_monitor_is_inside_the_wrappers(train, recorded):
    text = """
      monitor_kwargs: "dict(info_keywords=('depth',))"
      env_wrapper: [gymnasium.wrappers.ClipReward: {max_reward: 0.1}]
    """

    def make():
        return recorded(toys.Counter(info=lambda: {"depth": 2}))

    run = train(env=make, config=written(text, "ppo.yml"), steps=1)
    assert [run.metrics[-1][f"rollout/{name}"] for name in ("ep_rew_mean", "depth")] == [3, 2]
    assert caffepg.evaluate(run.policy, make, 1) == pytest.approx([3])


def of_bytes(*shape, low=0):
    return spaces.Box(low, 255, shape, np.uint8)


@pytest.mark.parametrize(
    "algorithm, policy, space",
    [
        ("ppo", "MlpPolicy", of_bytes(6, 5, 3)),
        ("ppo", "MlpPolicy", of_bytes(6, 5, 3, low=1)),
        ("ppo", "CnnPolicy", of_bytes(36, 36, 1)),
        ("a2c", "MultiInputPolicy", spaces.Dict(a=of_bytes(36, 36, 1), b=of_bytes(4, 4))),
        ("a2c", "MultiInputPolicy", spaces.Dict(a=spaces.Box(0, 1, (8, 8, 3)))),
        ("dqn", "MlpPolicy", of_bytes(2, 6, 5, 3)),
        ("td3", "MlpPolicy", of_bytes(3, 6, 5)),
    ],
    ids=str,
)
def test_an_entry_gives_the_net_and_the_inputs_of_stable_baselines3(algorithm, policy, space):
    """With the same constant in each matrix, the outputs agree only if the scales and sizes do."""
    sb3, torch = pytest.importorskip("stable_baselines3"), pytest.importorskip("torch")
    actions = spaces.Box(-1, 1) if algorithm == "td3" else spaces.Discrete(2)
    env = toys.Random(observation_space=space, action_space=actions)
    more = {"buffer_size": 8} if algorithm in ("dqn", "td3") else {}
    arguments = {"net_arch": [3], "activation_fn": torch.nn.ReLU}
    model = getattr(sb3, algorithm.upper())(policy, env, policy_kwargs=arguments, **more).policy
    theirs = {"dqn": "q_net", "td3": "actor"}.get(algorithm, "")
    params = list(model.get_submodule(theirs).parameters())
    for param in params:
        param.data[:] = 1 / param[0].numel() if param.ndim > 1 else 0

    text = f"policy: {policy}\npolicy_kwargs: dict(net_arch=[3], activation_fn=nn.ReLU)"
    found = {**vars(settings(text, algorithm=algorithm)), **more}
    with in_memory(algorithm, env, **found) as trainer:
        ours, obs = trainer.agent.policy, env.reset(seed=0)[0]
        arrays = ours.params()
        ours.set_params({n: 0 * w + (w.ndim > 1) / w[0].size for n, w in arrays.items()})
        assert sorted(w.size for w in arrays.values()) == sorted(p.numel() for p in params)
        if algorithm == "td3":
            assert np.allclose(ours.act(obs), model.predict(obs)[0], atol=1e-5)
        else:
            value = model.q_net if algorithm == "dqn" else model.predict_values
            expected = value(model.obs_to_tensor(obs)[0]).max().item()
            assert ours.value(obs) == pytest.approx(expected, rel=1e-4)


def test_an_lstm_entry_has_the_sizes_and_the_defaults_of_recurrent_ppo(caplog):
    contrib = pytest.importorskip("sb3_contrib")
    text = "policy: MlpLstmPolicy\npolicy_kwargs: dict(n_lstm_layers=2, lstm_hidden_size=3)"
    sizes = {"n_lstm_layers": 2, "lstm_hidden_size": 3}
    model, found = (
        contrib.RecurrentPPO("MlpLstmPolicy", toys.Sign(), policy_kwargs=sizes),
        settings(text),
    )
    with in_memory("ppo", toys.Sign, **vars(found)) as trainer:
        ours = sorted(w.shape for w in trainer.agent.policy.params().values() if w.ndim == 2)
    assert ours == sorted(tuple(p.shape) for p in model.policy.parameters() if p.ndim == 2)
    assert (found.n_steps, found.batch_size) == (model.n_steps, model.batch_size)
    assert found.activation == "tanh" and not caplog.messages

    found = settings("policy: CnnLstmPolicy\npolicy_kwargs: dict(enable_critic_lstm=False)")
    assert (found.lstm_hidden_size, found.net_arch) == (256, [])
    assert "enable_critic_lstm=False is ignored" in caplog.text


def test_a_cnn_that_is_given_as_the_net_replaces_an_entrys_mlp():
    options = {**vars(settings("policy: MlpPolicy")), "net": "small_cnn"}
    with in_memory("ppo", toys.Square, **options) as trainer:
        assert any(w.ndim == 4 for w in trainer.agent.policy.params().values())


def test_one_error_lists_what_has_no_counterpart_and_no_snippet_runs():
    text = ENTRY.replace("nn.ELU", "nn.GELU, full_std=False") + "  callback: a.B\n  device: cpu"
    with refused("activation_fn=GELU; .*full_std=False; callback; device"):
        settings(text)
    calls = ["open('ran', 'w')", "dict(a=open('ran', 'w').name)", "dict(**{})"]
    for snippet in [*calls, "dict(", "(" * 500]:
        with refused("policy_kwargs, since"):
            settings(f'policy_kwargs: "{snippet}"')
    assert not Path("ran").exists()


def test_an_entry_of_an_algorithm_with_replay_trains():
    text = """
      n_timesteps: 40
      policy: MlpPolicy
      learning_starts: 8
      batch_size: 4
      buffer_size: 50
      train_freq: [1, "episode"]
      gradient_steps: -1
      noise_type: ornstein-uhlenbeck
      noise_std: 0.5
      optimize_memory_usage: True
      policy_kwargs: "dict(net_arch=dict(pi=[3], qf=[4, 5]), n_critics=3)"
    """
    run = caffepg.train("td3", toys.Aim, config=written(text, "td3.yml"), out="run")
    options = config_file.read("run").options
    expected = {"net": "td3", "net_arch": {"pi": [3], "vf": [4, 5]}, "n_critics": 3}
    expected.update(action_noise="ornstein-uhlenbeck", noise_std=0.5, train_freq="episode")
    assert {name: options[name] for name in expected} == expected
    assert run.metrics[-1]["train/n_updates"] == 32


@pytest.mark.parametrize(
    "algorithm, nets, after_cnn",
    [
        ("sac", ["sac"] * 3, None),
        ("td3", ["td3"] * 3, [256, 256]),
        ("ddpg", ["td3"] * 3, [256, 256]),
        ("dqn", ["dqn", "nature_cnn", None], None),
        ("trpo", ["separate", "nature_cnn", None], None),
    ],
)
def test_each_algorithm_has_its_own_net_for_a_policy(algorithm, nets, after_cnn):
    policies = ("MlpPolicy", "CnnPolicy", "MultiInputPolicy")
    found = [settings(f"policy: {name}", algorithm=algorithm) for name in policies]
    assert [own.net for own in found] == nets
    assert [own.net_arch for own in found] == [None, after_cnn, None]
    given = "policy_kwargs: dict(net_arch=[9])\npolicy: CnnPolicy"
    assert settings(given, algorithm=algorithm).net_arch == [9]


def test_sacs_log_std_init_is_for_state_dependent_noise_alone(caplog):
    assert settings("policy_kwargs: dict(log_std_init=-2)", algorithm="sac").log_std_init is None
    assert not caplog.messages
    assert settings("policy: MlpPolicy\nuse_sde: True", algorithm="sac").log_std_init == -3
    assert "differs from Stable-Baselines3's" in caplog.text


def test_what_an_algorithm_with_replay_lacks_is_named():
    text = """
      policy: MlpPolicy
      noise_type: adaptive-param
      train_freq: [2, episode]
      replay_buffer_class: HerReplayBuffer
      replay_buffer_kwargs: "dict(handle_timeout_termination=False)"
      use_sde_at_warmup: True
      policy_kwargs: "dict(share_features_extractor=True)"
    """
    words = ["adaptive-param", r"\[2, 'episode'\]", "termination=False"]
    with refused(*words, "use_sde_at_warmup", "share_features_extractor=True"):
        settings(text, algorithm="sac")
    with refused("noise_type; policy_kwargs' n_critics=2"):
        settings("noise_type: normal\npolicy_kwargs: dict(n_critics=2)", algorithm="dqn")


def test_stable_baselines3s_names_get_the_right_hint_everywhere(train, capsys):
    with refused("'n_timesteps'.*here that is 'steps'"):
        train(n_timesteps=10)
    with refused("here that is 'net_arch'"):
        caffepg.Agent(toys.Sign, policy_kwargs={})
    with refused("here that is 'steps'"):
        settings("total_timesteps: 5")
    assert cli.main("train ppo CartPole-v1 --n-timesteps 5".split()) == 2
    assert "here that is '--steps'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "algorithm, options, shapes",
    [
        ("ppo", {"net_arch": []}, [(2, 1), (1, 1)]),
        ("ppo", {"net_arch": ["pi=[3]", "vf=4,5"]}, [(3, 1), (2, 3), (4, 1), (5, 4), (1, 5)]),
        ("ppo", {"net": "shared", "net_arch": 3, "activation": "prelu"}, [(3, 1), (2, 3), (1, 3)]),
        ("rloo", {"activation": "softplus"}, [(64, 1), (64, 64), (2, 64)]),
        (
            "rloo",
            {"net": "lstm", "net_arch": [3, 4]},
            [(256, 1), (256, 64), (3, 64), (4, 3), (2, 4)],
        ),
        ("c51", {"net_arch": [3], "n_atoms": 4}, [(3, 1), (8, 3)]),
    ],
)
def test_net_arch_and_activation(train, algorithm, options, shapes):
    params = caffepg.load(train(algorithm, **options).path).params()
    assert [w.shape for w in params.values() if w.ndim == 2] == shapes


def test_net_arch_and_activation_are_refused_where_they_would_change_nothing(train):
    for words, options in [
        ("for the shipped MLPs", {"net": written(net_text()), "activation": "relu"}),
        ("net is small_cnn", {"env": toys.Square, "net_arch": [8]}),
        ("one trunk", {"net": "shared", "net_arch": {"pi": [3], "vf": [4]}}),
        ("widths above 0", {"net_arch": [64, 0]}),
        ("pi and vf", {"net_arch": {"critic": [3]}}),
    ]:
        with refused(words):
            train(**options)


def test_a_zoo_file_may_be_given_together_with_no_preset():
    file = written("CartPole-v1: {n_timesteps: 100, policy: MlpPolicy}", "dqn.yml")
    assert settings_of("dqn", "CartPole-v1", {}, file, preset=False).steps == 100


def test_a_presets_use_sde_is_overridden_by_a_net_a_distribution_and_a_config_of_version_1():
    def uses_sde(config=None, **options):
        task = (algorithms.find("ppo"), "MountainCarContinuous-v0")
        return settings_of(*task, options, config, True).use_sde

    assert uses_sde() and not uses_sde(net="own.prototxt") and not uses_sde(distribution="gaussian")
    assert not uses_sde(written("format_version: 1", "config.yaml"))


def test_a_plots_legend_has_the_settings_that_differ(train):
    runs = [train(seed=seed, gamma=gamma).path for seed, gamma in [(0, 0.5), (1, 0.5), (0, 0.9)]]
    labels = [label.split("-v0")[1] for label in plots._groups(runs)]
    assert labels == [", gamma=0.5 (2 seeds)", ", gamma=0.9 (1 seed)"]
