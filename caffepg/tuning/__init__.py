"""Searches for good settings. `study.tune` is the entry point."""
