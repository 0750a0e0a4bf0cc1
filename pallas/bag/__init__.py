"""Gathers the rows of each bag and pools them."""
