"""Division that rounds on a GPU as it does on a CPU, for code that XLA compiles."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_ascend_ops.core import floats
from jax_ascend_ops.pallas.backends.gpu import arithmetic

# `divide`, or what stands for it in a kernel, where its primitive cannot be lowered.
Divide: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]


def divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """a / b in the dtype of `a`, rounded once. The operands broadcast.

    It is `floats.divide`, except in a program that is lowered for a GPU.
    """
    return _divide(jnp.asarray(a), jnp.asarray(b).astype(a.dtype))


def divide_on_gpu(a: jax.Array, b: jax.Array) -> jax.Array:
    """What `divide` is on a GPU. A GPU kernel can call it too. It has no derivative."""
    if a.dtype == jnp.float64:
        return floats.divide(a, b)
    # Float32 has more than twice the digits of a 16-bit float, so rounding twice does no harm.
    operands = jnp.broadcast_arrays(a.astype(jnp.float32), b.astype(jnp.float32))
    return arithmetic.divide(*operands).astype(a.dtype)


@jax.custom_jvp
def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    return _divide_p.bind(a, b)


def _differentiate(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The derivative is that of plain division, by the operands that have a tangent."""
    moving = {k: each for k, each in enumerate(tangents) if not isinstance(each, SymbolicZero)}

    def quotient(moved: dict[int, jax.Array]) -> jax.Array:
        return floats.divide(*(moved.get(k, each) for k, each in enumerate(primals)))

    _, tangent = jax.jvp(quotient, ({k: primals[k] for k in moving},), (moving,))
    return _divide(*primals), tangent


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[jax.Array, int]:
    rank = max(x.ndim - (axis is not None) for x, axis in zip(operands, axes, strict=True))

    def align(x: jax.Array, axis: int | None) -> jax.Array:
        if axis is None:
            return x
        return jnp.expand_dims(jnp.moveaxis(x, axis, 0), range(1, rank + 2 - x.ndim))

    return _divide_p.bind(*map(align, operands, axes)), 0


_divide.defjvp(_differentiate, symbolic_zeros=True)
_divide_p = Primitive("ascend_divide")
# Under `disable_jit`, a plain `jit` of the primitive would call itself.
_divide_p.def_impl(jax.disable_jit(False)(jax.jit(_divide_p.bind)))
_divide_p.def_abstract_eval(lambda a, b: jax.make_jaxpr(floats.divide)(a, b).out_avals[0])
batching.primitive_batchers[_divide_p] = _batch
mlir.register_lowering(_divide_p, mlir.lower_fun(floats.divide, multiple_results=False))
mlir.register_lowering(
    _divide_p, mlir.lower_fun(divide_on_gpu, multiple_results=False), platform="cuda"
)
