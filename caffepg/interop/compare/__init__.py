"""Trains caffepg and Stable-Baselines3 with the same settings, and compares them.

Each training run has a process of its own. Only the one that runs `train_sb3` imports PyTorch and
Stable-Baselines3.
"""
