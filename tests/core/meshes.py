"""Meshes of CPU devices, and what a compiled program exchanges between them."""

import math
import re

import jax
from jax.sharding import AxisType

AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]
COLLECTIVES = "all-gather|all-to-all|collective-permute|all-reduce|reduce-scatter"


def mesh_of(axis_type, **sizes):
    """A mesh with the given size for each axis name."""
    devices = jax.devices()[: math.prod(sizes.values())]
    types = (axis_type,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)


def collectives(compiled):
    """A pair (kind, shape) for each array that a collective in the compiled program produces."""
    found = re.findall(rf"= (\S+|\(.*?\)) ({COLLECTIVES})(?:-start)?\(", compiled.as_text())
    return [
        (kind, tuple(map(int, re.findall(r"\d+", shape))))
        for types, kind in found
        for shape in re.findall(r"\[(.*?)\]", types)
    ]
