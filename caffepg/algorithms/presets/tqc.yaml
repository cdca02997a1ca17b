# Tuned options by env id, or by a pattern. They are SAC's, which start from the RL Baselines3 Zoo's.
Pendulum-v1:
  steps: 20_000
  learning_rate: 1.0e-3
  net_arch: [64, 64]
  batch_size: 128

LunarLanderContinuous-v*:
  steps: 300_000
  n_envs: 4
  learning_rate: lin_2e-3
  learning_starts: 10_000
  tau: 0.02
  n_steps: 3
  net_arch: [64, 64]
  batch_size: 128

HalfCheetah-v*: &mujoco
  steps: 1_000_000
  learning_starts: 10_000
Hopper-v*:
  <<: *mujoco
  top_quantiles_to_drop_per_net: 5
Walker2d-v*: *mujoco
Ant-v*: *mujoco
