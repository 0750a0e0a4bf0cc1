"""Shape checks that serve both the public functions and `infer_shapes`.

An extent is an int, a symbolic dimension, or CANN's -1 for one that is unknown. The shape (-2,)
has an unknown rank. A check passes unless what is known already breaks it, so each family writes
its checks once and applies them to real and partly known shapes alike.
"""

import itertools
import math
from collections.abc import Iterable

from jax_ascend_ops.core.inputs import as_integer, is_static
from jax_ascend_ops.core.types import Extent, Shape

UNKNOWN = -1
ANY_RANK = (-2,)


def as_shape(name: str, value: object) -> Shape:
    """Checks an argument of `infer_shapes` that stands for an array."""
    wrong_type = TypeError(f"{name} must be a shape, a sequence of integers; got {value!r}")
    if not isinstance(value, Iterable):
        raise wrong_type
    try:
        shape = tuple(as_integer(name, extent) for extent in value)
    except TypeError:
        raise wrong_type from None
    if shape != ANY_RANK and min(shape, default=0) < UNKNOWN:
        raise ValueError(f"{name} must have extents of -1 or more, or be (-2,); got {shape}")
    return shape


def check_rank(name: str, shape: Shape, *ranks: int, at_least: int = 0) -> Shape:
    """Returns `shape` if its rank is unknown, or is one of `ranks` and no less than `at_least`."""
    if shape != ANY_RANK and (len(shape) < at_least or (ranks and len(shape) not in ranks)):
        wanted = " or ".join(map(str, ranks)) or f"{at_least} or more"
        raise ValueError(f"{name} must have {wanted} axes; got {shape}")
    return shape


def with_rank(name: str, shape: Shape, rank: int) -> Shape:
    """`check_rank` for one rank. A shape of unknown rank becomes so many unknown extents."""
    return (UNKNOWN,) * rank if check_rank(name, shape, rank) == ANY_RANK else shape


def is_known(*extents: Extent) -> bool:
    """Whether every extent is known. A symbolic one counts as known."""
    return all(extent >= 0 for extent in filter(is_static, extents))


def product(*extents: Extent) -> Extent:
    return math.prod(extents) if is_known(*extents) else UNKNOWN


def common_extent(what: str, *extents: Extent) -> Extent:
    """The value on which all known `extents` agree, or UNKNOWN if none is known."""
    known = set(extents) - {UNKNOWN}
    if len(known) > 1:
        raise ValueError(f"{what} must agree; got {' and '.join(map(str, extents))}")
    return next(iter(known), UNKNOWN)


def broadcast(what: str, first: Shape, second: Shape) -> Shape:
    """NumPy's broadcasting. An unknown extent may be 1, so any known extent but 1 overrides it."""
    if ANY_RANK in (first, second):
        return ANY_RANK
    extents = []
    for pair in itertools.zip_longest(first[::-1], second[::-1], fillvalue=1):
        known = set(pair) - {1, UNKNOWN}
        if len(known) > 1:
            raise ValueError(f"{what} must broadcast; got shapes {first} and {second}")
        extents.append(next(iter(known), UNKNOWN if UNKNOWN in pair else 1))
    return tuple(extents[::-1])
