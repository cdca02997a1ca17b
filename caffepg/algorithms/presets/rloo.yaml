# Tuned options by env id, or by a pattern.
CartPole-v1:
  steps: 1_000_000
  n_envs: 16
  learning_rate: lin_5e-3
