"""Kernels that score queries against the keys of a paged, quantised cache."""
