"""Trains a run. `api.train` and `api.resume` are the entry points."""
