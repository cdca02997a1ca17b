"""Converts the observations and actions of Gymnasium spaces to and from arrays."""
