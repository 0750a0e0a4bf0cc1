"""Differential testing: compares implementations, functions and machines on your own arrays."""

from jax_ascend_ops.testing.api import (
    Report,
    assert_agree,
    compare,
    default_tolerance,
    record,
    replay,
)
from jax_ascend_ops.testing.comparison import Tolerance

__all__ = [
    "Report",
    "Tolerance",
    "assert_agree",
    "compare",
    "default_tolerance",
    "record",
    "replay",
]
