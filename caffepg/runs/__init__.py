"""A run on disk: its settings, metrics and checkpoints, and the ways to look at them."""
