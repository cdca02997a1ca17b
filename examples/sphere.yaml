algorithm: reinforce
env: examples.sphere:Sphere-v0
steps: 200_000
net: sphere.prototxt
n_envs: 40
batch_size: 40
update: sequential
gamma: 1
learning_rate: lin_3e-4

blobs: {aim: angles, stop: stop_chance}
distribution: {aim: von_mises}
concentration: [2, 50]
part_rewards: {aim: gain}
baseline: per_step
normalize_obs: false
