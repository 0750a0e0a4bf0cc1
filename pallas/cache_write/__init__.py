"""Kernels that quantise keys and store each in its slot of a cache, in place."""
