# Tuned options by env id, or by a pattern.
CartPole-v1:
  steps: 500_000
  n_envs: 64
  n_steps: 16
  gamma: 0.98
  ent_coef: 0.01
  normalize_advantage: true
  normalize_obs: true
  normalize_reward: true
  learning_rate: lin_3e-3
