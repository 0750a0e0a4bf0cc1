"""A tiled matrix product with a fused epilogue."""
