# DroQ (Hiraoka et al., 2022): caffepg train sac ENV --config examples/droq.yaml
layer_norm: true
dropout_rate: 0.01
gradient_steps: 20
policy_delay: 20
