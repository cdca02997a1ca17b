# What `caffepg tune` searches, in the form that its --space takes: a list of choices, or
# a range {low, high}, which with `log: true` is evenly spread in magnitude.

# For any algorithm.
common: &common
  learning_rate: {low: 1.0e-4, high: 1.0e-2, log: true}
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995, 0.999]
  max_grad_norm: [0.5, 1, 5]
  net_arch: [[64], [64, 64], [128, 128]]
  activation: [tanh, relu]

reinforce:
  <<: *common
  n_envs: [4, 8, 16, 32]
  baseline: [mean, value, per_step]
  ent_coef: &ent_coef [0, 0.001, 0.01, 0.03]

qac:
  <<: *common
  n_steps: [4, 8, 16, 32]
  normalize_advantage: [false, true]
  ent_coef: *ent_coef

a2c:
  <<: *common
  n_steps: [4, 8, 16, 32]
  gae_lambda: &gae_lambda [0.8, 0.9, 0.95, 1]
  normalize_advantage: [false, true]
  ent_coef: *ent_coef

ppo:
  <<: *common
  learning_rate: {low: 1.0e-4, high: 5.0e-3, log: true}
  n_steps: [32, 64, 128, 256, 512]
  batch_size: [64, 128, 256]
  n_epochs: [4, 10, 20]
  gae_lambda: *gae_lambda
  clip_range: &clip_range [0.1, 0.2, 0.3]
  ent_coef: *ent_coef

rloo: &rloo
  <<: *common
  gamma: [0.99, 1]
  n_envs: [8, 16, 32]
  group_size: [2, 4, 8]
  ent_coef: *ent_coef

grpo:
  <<: *rloo
  n_epochs: [1, 2, 4, 8]
  clip_range: *clip_range
  kl_coef: [0, 0.001, 0.01, 0.1]

c51:
  <<: *common
  batch_size: [32, 64, 128]
  gradient_steps: [2, 4, 8, 16]
  target_update_interval: [100, 500, 2000]
  exploration_fraction: {low: 0.05, high: 0.5}

trpo:
  <<: *common
  learning_rate: {low: 3.0e-4, high: 1.0e-2, log: true}
  n_steps: [512, 1024, 2048]
  gae_lambda: *gae_lambda
  target_kl: [0.005, 0.01, 0.02, 0.05]
  cg_damping: [0.001, 0.01, 0.1]
  n_critic_updates: [5, 10, 20]

dqn:
  <<: *common
  learning_rate: &off_policy_rate {low: 1.0e-4, high: 3.0e-3, log: true}
  max_grad_norm: [1, 10]
  batch_size: [32, 64, 128]
  train_freq: [1, 4, 8]
  n_steps: &n_step_returns [1, 3, 5]
  target_update_interval: [100, 500, 2000]
  exploration_fraction: {low: 0.05, high: 0.5}
  double_q: [false, true]

sac: &continuous
  learning_rate: *off_policy_rate
  gamma: [0.9, 0.95, 0.98, 0.99, 0.995]
  net_arch: [[64, 64], [128, 128], [256, 256]]
  batch_size: [64, 128, 256]
  tau: [0.005, 0.01, 0.02, 0.05]
  n_steps: *n_step_returns

tqc:
  <<: *continuous
  top_quantiles_to_drop_per_net: [0, 2, 5]

ddpg: &deterministic
  <<: *continuous
  action_noise: [normal, ornstein-uhlenbeck]
  noise_std: {low: 0.05, high: 0.6}

td3:
  <<: *deterministic
  target_policy_noise: [0.1, 0.2, 0.3]
