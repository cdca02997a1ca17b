"""Runs the other libraries that the benchmarks compare caffepg with."""
