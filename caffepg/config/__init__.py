"""Declares options, and reads their values from presets, config files and arguments."""
