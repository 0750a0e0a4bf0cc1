"""`tensor_equal`, described for the tests that cover every operator."""

import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from tests.core.programs import (
    BATCH_SHAPES,
    FLOATS,
    OperatorUnderTest,
    Probe,
    Program,
    ShapeCall,
    every_case,
    exact_values,
    normal,
)
from tests.support import spec

DTYPES = (*FLOATS, np.bool_, np.int8, np.int16, np.int32, np.uint8, np.uint16, np.uint32)


def probes():
    for dtype in (*DTYPES, jnp.float8_e4m3fn, jnp.float8_e5m2):
        yield Probe("tensor_equal", dtype, jao.tensor_equal, [exact_values(dtype, 32, 128)] * 2)


def draw_shape_call(draw):
    def as_in_cann(x, y):
        """`infer_shapes` gives CANN's shape (1,), where the function returns a scalar."""
        return jao.tensor_equal(x, y)[None]

    return ShapeCall(as_in_cann, {"x": spec(draw(BATCH_SHAPES)), "y": spec(draw(BATCH_SHAPES))}, {})


OPERATORS = [
    OperatorUnderTest(
        "tensor_equal",
        kernels={"cpu": every_case, "cuda": every_case, "tpu": every_case},
        programs=[
            Program(
                "tensor_equal",
                lambda x, y: (jao.tensor_equal(x, x + 0), jao.tensor_equal(x, y)),
                lambda x, y: (True, False),
                lambda sizes: [normal((sizes.batch, sizes.count), split=True)] * 2,
            )
        ],
        probes=probes,
        draw_shape_call=draw_shape_call,
        shape_examples=[({"x": (-2,), "y": ()}, {"output_z": (1,)})],
    )
]
