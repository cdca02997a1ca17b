# Tuned options by env id, or by a pattern. Most start from RL Baselines3 Zoo's.
CartPole-v1:
  steps: 500_000
  n_envs: 8
  learning_rate: lin_7e-4

Acrobot-v1:
  steps: 500_000
  n_envs: 16
  normalize_obs: true
  normalize_reward: true

Pendulum-v1:
  steps: 1_000_000
  n_envs: 64
  n_steps: 4
  gamma: 0.9
  gae_lambda: 0.9
  vf_coef: 0.4
  learning_rate: lin_3e-3
  normalize_reward: true

ALE/*-v5:
  steps: 10_000_000
  env_kwargs: {frameskip: 1, repeat_action_probability: 0}
  wrappers: [AtariPreprocessing]
  frame_stack: 4
  clip_reward: 1
  n_envs: 16
  ent_coef: 0.01
  vf_coef: 0.25
