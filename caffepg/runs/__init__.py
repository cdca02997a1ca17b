"""Reads and writes a run on disk: its directory, its checkpoints and its metrics."""
