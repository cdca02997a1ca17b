"""Measures the figures in the docs. Run each benchmark from the checkout, with `python -m`."""
