"""Pallas kernels, imported as `jax_ascend_ops.pallas`.

A kernel owns tiling and data movement. The arithmetic on a tile is passed in by the operator, and
nothing here imports from the rest of the package.
"""
