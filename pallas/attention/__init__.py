"""Kernels of sparse attention: each query attends to its own list of keys."""
