"""Installs conda-forge's Caffe on this machine, and compiles code against it."""
