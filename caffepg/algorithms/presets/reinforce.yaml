# Tuned options by env id, or by a pattern.
CartPole-v1:
  steps: 500_000
  n_envs: 8
  normalize_advantage: true
  learning_rate: lin_5e-3
