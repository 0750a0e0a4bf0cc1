"""The rule of `infer_shapes`."""

from typing import Any

from jax_ascend_ops.core import shapes
from jax_ascend_ops.core.inputs import as_flag
from jax_ascend_ops.core.shapes import ANY_RANK, UNKNOWN
from jax_ascend_ops.core.types import Shape


def matmul(
    x1: Any, x2: Any, bias: Any, transpose_x1: Any, transpose_x2: Any, **_: Any
) -> dict[str, Shape]:
    x1, x2 = (
        shapes.check_rank("x1", shapes.as_shape("x1", x1), at_least=2),
        shapes.check_rank("x2", shapes.as_shape("x2", x2), at_least=2),
    )
    columns = (
        UNKNOWN
        if bias is None
        else max(shapes.check_rank("bias", shapes.as_shape("bias", bias), 1, 2)[-1], UNKNOWN)
    )
    if ANY_RANK in (x1, x2):
        return {"y": ANY_RANK}
    m, k1 = x1[-2:][:: -1 if as_flag("transpose_x1", transpose_x1) else 1]
    k2, n = x2[-2:][:: -1 if as_flag("transpose_x2", transpose_x2) else 1]
    shapes.common_extent("K of x1 and x2", k1, k2)
    batch = shapes.broadcast("the batch axes of x1 and x2", x1[:-2], x2[:-2])
    return {"y": (*batch, m, shapes.common_extent("N of x2 and bias", n, columns))}
