"""Picks the bags of some features out of a batch, and counts their indices within a stack."""
