"""The kernel of sparse attention's backward pass."""
