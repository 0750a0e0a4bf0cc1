"""Sums the gradients of each table row, after sorting the positions by row."""
