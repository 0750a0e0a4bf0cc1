"""Kernels that quantise each row by its own range, reading it from memory only once."""
