"""Ascend Transformer Boost's Elewise operators."""

from jax_ascend_ops.elewise._api import cos, sin

__all__ = ["cos", "sin"]
