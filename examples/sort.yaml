# For rloo or grpo.
env: examples.sort:Sort-v0
steps: 1_500_000
net: sort.prototxt
n_envs: 64
group_size: 8
sequence_length: 7
batch_size: 448
learning_rate: lin_1e-2
ent_coef: lin_0.03
normalize_obs: false
normalize_reward: false
