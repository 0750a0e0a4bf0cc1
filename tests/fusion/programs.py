"""`fuse` and `matmul`, described for the tests that cover every operator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jax_ascend_ops as jao
from tests.core.programs import (
    BATCH_SHAPES,
    EXTENTS,
    FLOATS,
    OperatorUnderTest,
    Probe,
    Program,
    ShapeCall,
    draw_broadcastable,
    exact_values,
    normal,
    with_gradients,
)
from tests.support import spec

EIGHT_BIT = (np.int8, jnp.float8_e4m3fn, jnp.float8_e5m2)
KERNELS = {
    "cpu": lambda x, *others: x.dtype in (*FLOATS, np.int8),
    "cuda": lambda x, *others: x.dtype in (jnp.bfloat16, np.float16, *EIGHT_BIT),
    "tpu": lambda x, *others: x.dtype in (jnp.bfloat16, np.float32),
}


def gated_layer(x, w, bias):
    return (x @ w + bias[None]) * x


def expected_gated_layer(x, w, bias):
    """The result, and the gradients of its sum."""
    x = np.asarray(x, np.float64)
    return gated_layer(x, w, bias), x @ w + bias + x @ w.T, x.T @ x, x.sum(0)


FUSE = Program(
    "fuse",
    functools.partial(with_gradients, jao.fuse(gated_layer), 1.0),
    expected_gated_layer,
    lambda sizes: [normal((sizes.batch, 8), split=True), normal((8, 8)), normal((8,))],
)
MATMUL = Program(
    "matmul",
    functools.partial(jao.matmul, relu=True),
    lambda x, w, bias: np.maximum(np.asarray(x, np.float64) @ w + bias, 0),
    lambda sizes: [
        normal((sizes.batch, sizes.length, sizes.width), split=True),
        normal((sizes.width, sizes.rows)),
        normal((sizes.rows,)),
    ],
)


def fused_residual(a, b, implementation):
    """Its reference is the same function without fusion."""

    def layer(a, b):
        return jax.nn.relu(jnp.matmul(a, b)) + a

    if implementation == "reference":
        return layer(a, b)
    return jao.fuse(layer, implementation=implementation)(a, b)


def fused_scale(a, b, implementation):
    """For a kernel that lacks the 8-bit dtype, `fuse` would use XLA. So `matmul` runs too."""

    def layer(a, b):
        return jax.nn.relu(jao.matmul(a, b).astype(jnp.float32) * 0.5)

    sums = jao.matmul(a, b, implementation=implementation)
    if implementation == "reference":
        return sums, layer(a, b)
    return sums, jao.fuse(layer, implementation=implementation)(a, b)


def probes(row, of_floats, of_8_bits):
    functions = dict.fromkeys(FLOATS, of_floats) | dict.fromkeys(EIGHT_BIT, of_8_bits)
    return [
        Probe(row, dtype, function, [exact_values(dtype, 128, 128)] * 2)
        for dtype, function in functions.items()
    ]


def draw_matmul_call(draw):
    m, k, n, batch = draw(EXTENTS), draw(EXTENTS), draw(EXTENTS), draw(BATCH_SHAPES)
    transpose_x1, transpose_x2 = draw(st.booleans()), draw(st.booleans())
    arrays = {
        "x1": spec(draw_broadcastable(draw, batch) + ((k, m) if transpose_x1 else (m, k))),
        "x2": spec(draw_broadcastable(draw, batch) + ((n, k) if transpose_x2 else (k, n))),
    }
    if draw(st.booleans()):
        arrays["bias"] = spec((n,))
    attributes = {"transpose_x1": transpose_x1, "transpose_x2": transpose_x2}
    return ShapeCall(jao.matmul, arrays, attributes)


OPERATORS = [
    OperatorUnderTest(
        "matmul",
        kernels=KERNELS,
        gpu_kernel_has_barriers=True,
        reference_is_plain_jax=True,
        programs=[MATMUL],
        probes=functools.partial(probes, "matmul", jao.matmul, jao.matmul),
        draw_shape_call=draw_matmul_call,
        shape_examples=[({"x1": (4, -1, 8), "x2": (-1, -1), "bias": (1, 6)}, {"y": (4, -1, 6)})],
        shape_errors=[({"x1": (-1, 2), "x2": (3, 4)}, "K of x1 and x2 must agree; got 2 and 3")],
    ),
    OperatorUnderTest(
        "fuse",
        kernels=KERNELS,
        gpu_kernel_has_barriers=True,
        reference_is_plain_jax=True,
        programs=[FUSE],
        probes=functools.partial(probes, "fuse", fused_residual, fused_scale),
        draw_shape_call=None,
    ),
]
