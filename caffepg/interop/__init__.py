"""Connects caffepg to other software: exports, PyTorch, JAX and Stable-Baselines3."""
