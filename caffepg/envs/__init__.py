"""Batch slots over Gymnasium: spaces as arrays, pools of envs, and normalisers."""
