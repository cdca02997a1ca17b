# Tuned options by env id, or by a pattern. They start from those of the RL Baselines3 Zoo.
Pendulum-v1:
  steps: 20_000
  gamma: 0.98
  learning_starts: 1_000
  action_noise: normal
  net_arch: [64, 64]
  batch_size: 128
