"""The Elewise functions, described for the tests that cover every operator."""

import functools

import jax
import numpy as np
from hypothesis import strategies as st

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.core.programs import (
    BATCH_SHAPES,
    EXTENTS,
    SHARDING_SIZES,
    Operand,
    OperatorUnderTest,
    Probe,
    Program,
    ShapeCall,
    draw_broadcastable,
    exact_values,
    integers,
    nonempty_cases,
    normal,
)
from tests.elewise import oracle
from tests.support import spec

PER_CHANNEL = ("quant_per_channel", "dequant_per_channel")
WITH_CPU_KERNEL = ("sin", "cos", "dynamic_quant")
# All other types share the operator, the kernels and the derivative rule of `mul`, and differ only
# in the arithmetic of a tile. `quant_per_channel` stands for those with integer results.
TRANSFORMED = ("mul", "quant_per_channel", "sin", "cos", "dynamic_quant")


def calls_of(name):
    """The dtypes and options of each of the oracle's calls of this type."""
    return [(dtypes, options) for each, dtypes, options in oracle.CALLS if each == name]


# Programs for export and sharding.


def program(name, dtypes, options, label=""):
    def operand(shape, dtype, split):
        if np.issubdtype(dtype, np.integer):
            return integers(shape, 3, dtype, split=split)
        return normal(shape, dtype, split=split)

    def operands(sizes):
        first = operand((sizes.batch, sizes.length, sizes.width), dtypes[0], split=True)
        shape = (sizes.width,) if name in PER_CHANNEL else (sizes.batch, 1, sizes.width)
        return [first, *(operand(shape, dtype, name not in PER_CHANNEL) for dtype in dtypes[1:])]

    return Program(
        name + label,
        functools.partial(getattr(jao.elewise, name), **options),
        functools.partial(oracle.expected, name, **options),
        operands,
        Tolerance(ulps=5),
    )


def angles_of_every_magnitude(sizes):
    shape = (sizes.batch, sizes.count)
    return [Operand(shape, np.float32, lambda rng: 10 ** rng.uniform(-3, 8, shape), split=True)]


SINE_AND_GRADIENT = Program(
    "sin, gradient",
    lambda x: (jao.elewise.sin(x), jax.grad(lambda x: jao.elewise.sin(x).sum())(x)),
    lambda x: (np.sin(np.asarray(x, np.float64)), np.cos(np.asarray(x, np.float64))),
    angles_of_every_magnitude,
    # So many that on one device XLA's path would take its strategy for large arrays.
    sharding_sizes=SHARDING_SIZES._replace(count=9000),
)


def programs(name):
    if name == "cast":  # the oracle's first cast is from float32 to itself
        return [program(name, [np.float32], {"out_tensor_type": np.float16})]
    others = {
        "sin": [SINE_AND_GRADIENT],
        "dynamic_quant": [program(name, [np.float16], {"asymmetric": True}, ", asymmetric")],
    }
    return [program(name, *calls_of(name)[0]), *others.get(name, [])]


def probes(name):
    """The first call in each dtype. `dequant_per_channel` is listed by the dtype of its scale."""
    by_dtype = {}
    for dtypes, options in calls_of(name):
        dtype = dtypes[1] if name == "dequant_per_channel" else dtypes[0]
        arrays = [exact_values(dtypes[0], 32, 128), *(exact_values(d, 128) for d in dtypes[1:])]
        function = functools.partial(getattr(jao.elewise, name), **options)
        by_dtype.setdefault(dtype, Probe(f"elewise.{name}", dtype, function, arrays))
    return by_dtype.values()


def draw_shape_call(name, draw):
    dtypes, options = draw(st.sampled_from(calls_of(name)))
    shape = (*draw(BATCH_SHAPES), draw(EXTENTS), draw(EXTENTS) + 1)
    if name in PER_CHANNEL:
        shapes = {"x": shape, "scale": shape[-1:], "offset": shape[-1:]}
    elif len(dtypes) == 2:
        shapes = {"x": draw_broadcastable(draw, shape), "y": draw_broadcastable(draw, shape)}
    else:
        shapes = {"x": shape}
    arrays = dict(zip(shapes, map(spec, shapes.values(), dtypes), strict=True))
    return ShapeCall(getattr(jao.elewise, name), arrays, options)


SHAPE_EXAMPLES = {
    "add": [({"x": (-1, 1, 5, -1), "y": (-1, -1, 1)}, {"y": (-1, -1, 5, -1)})],
    "less": [({"x": (-2,), "y": (3,)}, {"y": (-2,)})],
    "dynamic_quant": [({"x": (-2,)}, {"y": (-2,), "scale": (-2,)})],
}
SHAPE_ERRORS = {"add": [({"x": (-1, 2), "y": (3,)}, "must broadcast")]}


def describe(name):
    platforms = ["cpu", "cuda", "tpu"] if name in WITH_CPU_KERNEL else ["cuda", "tpu"]
    return OperatorUnderTest(
        name,
        kernels=dict.fromkeys(platforms, nonempty_cases),
        programs=programs(name),
        probes=functools.partial(probes, name),
        draw_shape_call=functools.partial(draw_shape_call, name),
        shape_examples=SHAPE_EXAMPLES.get(name, ()),
        shape_errors=SHAPE_ERRORS.get(name, ()),
        transformed_like=None if name in TRANSFORMED else "mul",
        is_quick=name == "mul",
    )


OPERATORS = [describe(name) for name in dict.fromkeys(name for name, _, _ in oracle.CALLS)]
