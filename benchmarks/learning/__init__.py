"""Measures how well caffepg learns, alone and beside Stable-Baselines3."""
