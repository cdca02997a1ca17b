# Tuned options by env id, or by a pattern. They start from those of the RL Baselines3 Zoo.
CartPole-v1:
  steps: 100_000
  learning_rate: lin_2.3e-3
  batch_size: 64
  buffer_size: 100_000
  learning_starts: 1_000
  target_update_interval: 10
  train_freq: 256
  gradient_steps: 128
  exploration_fraction: 0.16
  exploration_final_eps: 0.04
  n_steps: 3

Acrobot-v1:
  steps: 100_000
  learning_rate: lin_1e-3
  batch_size: 64
  buffer_size: 50_000
  learning_starts: 0
  target_update_interval: 250
  gradient_steps: 2
  exploration_fraction: 0.12
  exploration_final_eps: 0.1
  n_steps: 3
