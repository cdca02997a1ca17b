"""Neural networks on Caffe: parameters, passes and optimizers, and building a net for an env."""
