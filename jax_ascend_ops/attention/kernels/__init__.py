"""Connects sparse attention to its Pallas kernels."""
