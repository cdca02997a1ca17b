"""Showing a run to a person: progress, plots and video."""
