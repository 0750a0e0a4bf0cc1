"""Kernels that test whether a predicate holds for any pair of corresponding elements.

A pair for which it holds is a *hit*. Each kernel stops early after finding one.
"""
