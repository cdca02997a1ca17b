# Tuned options by env id, or by a pattern. They start from those of the RL Baselines3 Zoo.
Pendulum-v1:
  steps: 20_000
  gamma: 0.98
  learning_starts: 1_000
  action_noise: normal
  net_arch: [64, 64]
  batch_size: 128

LunarLanderContinuous-v*:
  steps: 300_000
  n_envs: 4
  gamma: 0.995
  learning_rate: lin_1e-3
  tau: 0.02
  learning_starts: 10_000
  action_noise: normal
  noise_std: 0.3
  n_steps: 5
  net_arch: [128, 128]
  batch_size: 128

HalfCheetah-v*: &mujoco
  steps: 1_000_000
  learning_starts: 10_000
  action_noise: normal
Hopper-v*: *mujoco
Walker2d-v*: *mujoco
Ant-v*: *mujoco
