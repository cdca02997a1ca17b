# Tuned options by env id, or by a pattern.
CartPole-v1:
  steps: 1_000_000
  n_envs: 16
  n_steps: 8
  gamma: 0.98
  normalize_obs: true
  normalize_reward: true
  learning_rate: lin_1e-3
