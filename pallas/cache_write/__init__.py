"""Quantises keys into the slots of a cache."""
