"""Connects the indexer's operators to their Pallas kernels."""
