"""Translates a net for use outside Caffe. Exports and the PyTorch and JAX copies share this code.

trunk.py puts the preprocessing in front of a policy's layers, and layers.py rewrites each layer in
a canonical form. operators.py turns the canonical layers into ONNX operators. An ONNX file stores
those operators, and program.py runs them in PyTorch or JAX.
"""
