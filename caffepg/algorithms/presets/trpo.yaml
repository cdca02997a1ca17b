# Tuned options by env id, or by a pattern. They start from those of the RL Baselines3 Zoo.
CartPole-v1:
  steps: 100_000
  n_envs: 2
  n_steps: 512
  batch_size: 512
  cg_damping: 1.0e-3
  gae_lambda: 0.98
  n_critic_updates: 20

Pendulum-v1:
  steps: 100_000
  n_envs: 2
  n_steps: 1024
  gamma: 0.9
  n_critic_updates: 15
  use_sde: true
  sde_sample_freq: 4
