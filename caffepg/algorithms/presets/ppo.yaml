# Tuned options by env id, or by a pattern. Most start from RL Baselines3 Zoo's.
CartPole-v1:
  steps: 100_000
  n_envs: 8
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  learning_rate: lin_1e-3
  clip_range: lin_0.2

Acrobot-v1:
  steps: 500_000
  n_envs: 16
  n_steps: 256
  batch_size: 64
  n_epochs: 4
  gae_lambda: 0.94
  normalize_obs: true
  normalize_reward: true

MountainCar-v0:
  steps: 1_000_000
  n_envs: 16
  n_steps: 16
  batch_size: 64
  n_epochs: 4
  gae_lambda: 0.98
  normalize_obs: true
  normalize_reward: true

Pendulum-v1:
  steps: 200_000
  n_envs: 4
  n_steps: 1024
  batch_size: 64
  gamma: 0.9
  learning_rate: lin_1e-3

MountainCarContinuous-v0:
  steps: 100_000
  n_envs: 8
  n_steps: 128
  batch_size: 256
  gamma: 0.9999
  gae_lambda: 0.9
  learning_rate: lin_3e-4
  use_sde: true
  log_std_init: -1
  normalize_obs: true
  normalize_reward: true

LunarLander-v3:
  steps: 1_000_000
  n_envs: 16
  n_steps: 1024
  batch_size: 64
  n_epochs: 4
  gamma: 0.999
  gae_lambda: 0.98
  ent_coef: 0.01

Hopper-v[45]:
  steps: 1_000_000
  n_envs: 8
  n_steps: 256
  batch_size: 64
  learning_rate: lin_3e-4
  normalize_obs: true
  normalize_reward: true

HalfCheetah-v[45]:
  steps: 1_000_000
  net: wide
  n_envs: 8
  n_steps: 256
  batch_size: 128
  gamma: 0.98
  gae_lambda: 0.92
  learning_rate: lin_2e-4
  log_std_init: -1
  normalize_obs: true
  normalize_reward: true

ALE/*-v5:
  steps: 10_000_000
  env_kwargs: {frameskip: 1, repeat_action_probability: 0}
  wrappers: [AtariPreprocessing]
  frame_stack: 4
  clip_reward: 1
  n_envs: 8
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  ent_coef: 0.01
