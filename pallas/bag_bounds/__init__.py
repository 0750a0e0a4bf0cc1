"""Turns offsets of any value into the bounds of bags."""
