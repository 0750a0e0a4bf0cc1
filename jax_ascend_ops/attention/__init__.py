"""Sparse attention over the positions that the lightning indexer picks, and its FP8 cache."""
