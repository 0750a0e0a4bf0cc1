"""Connects partitioned graphs to the Pallas matmul kernels."""
