"""Measures caffepg's speed, memory and scaling."""
