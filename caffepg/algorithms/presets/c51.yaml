# Tuned options by env id, or by a pattern.
CartPole-v1:
  steps: 500_000
  v_min: 0
  v_max: 100
  buffer_size: 500_000
  batch_size: 64
  gradient_steps: 4
  exploration_fraction: 0.2
  learning_rate: lin_1e-3

Acrobot-v1:
  steps: 500_000
  v_min: -100
  v_max: 0
  gradient_steps: 4
  learning_rate: lin_1e-3
