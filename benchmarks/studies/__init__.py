"""Measures the post's claims, and the size of an export on a microcontroller."""
