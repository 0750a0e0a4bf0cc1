"""Kernels that apply an elementwise function, which the caller supplies."""
