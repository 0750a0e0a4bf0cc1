"""Applies an elementwise function."""
