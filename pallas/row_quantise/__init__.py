"""Quantises each row by its own range."""
