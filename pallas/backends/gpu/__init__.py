"""Mosaic GPU kernels. A block is one warpgroup of 128 threads."""
