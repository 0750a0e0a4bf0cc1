"""Inputs, example functions and helpers that the fusion tests share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ascend_ops as jao
from jax_ascend_ops.fusion import Graph, partition
from jax_ascend_ops.testing.comparison import Tolerance
from tests.support import spec

BF16 = jnp.bfloat16
CLOSE = Tolerance(ulps=64, absolute=2e-5)
SAME_VALUE = Tolerance(ulps=0.1)  # Exact, except that 0.0 matches -0.0.
SQUARE = spec((128, 128), BF16)


def eighths(*shapes, seed=0, dtype=np.float32):
    """Multiples of 1/8. Their products are exact, so comparisons agree in all implementations."""
    rng = np.random.default_rng(seed)
    return [(rng.integers(-4, 5, shape) / 8).astype(dtype) for shape in shapes]


def integers(*shapes, dtype=BF16):
    """Small integers, for which a matmul is exact in float32."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]


A, B, C = eighths((8, 8), (8, 8), (8, 8))


def shared_input(a, b):
    return (a @ b + a) * a


def epilogue_ops(plan):
    """For each region, its elementwise ops as one string."""
    return [
        " ".join(node.op for node in region.graph.nodes if node.kind == "elementwise")
        for region in plan.regions
    ]


def with_gradients(function):
    """A jitted function that returns the results, and the gradients for a fixed cotangent."""

    def both(*arrays):
        results, pull_back = jax.vjp(function, *arrays)
        cotangents = jax.tree.map(
            lambda y: jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) % 3, results
        )
        return results, pull_back(cotangents)

    return jax.jit(both)


# The custom derivatives below are deliberately not the true ones, so that a lost rule shows.
@jax.custom_vjp
def straight_through(x):
    return jnp.round(x)


straight_through.defvjp(lambda x: (jnp.round(x), x), lambda x, g: (g * (x + 2),))


@jax.custom_jvp
def scaled(x, scale, slope):
    return x * (2 * scale[None, :])


scaled.defjvp(lambda p, t: (scaled(*p), t[0] * p[2] + 5 * t[1][None]))


@jax.custom_vjp
def dense(a, b):
    return jnp.tanh(a @ b)


dense.defvjp(lambda a, b: (dense(a, b), None), lambda _, g: (g, 2 * g))


def checkpointed_matmul(a, b, c):
    return jax.checkpoint(shared_input)(a, b)


# Functions of three 8 x 8 matrices, each with the `epilogue_ops` that its plan must have.
FUSED = {
    "bias and relu": (lambda a, b, c: jax.nn.relu(a @ b + c[0]), ["add max"]),
    "column and scalar": (lambda a, b, c: (a @ b) * c[:, :1] - c[0, 0], ["mul sub"]),
    "silu": (lambda a, b, c: jax.nn.silu(a @ b), ["logistic mul"]),
    "exact gelu": (lambda a, b, c: jax.nn.gelu(a @ b, False), ["mul neg mul erfc mul"]),
    "tanh gelu": (lambda a, b, c: jax.nn.gelu(a @ b), ["integer_pow mul add mul tanh add mul mul"]),
    "where and clip": (lambda a, b, c: jnp.where(c > 0, a @ b, 0).clip(0, 1), ["select_n max min"]),
    "casts": (
        lambda a, b, c: (a @ b).astype(jnp.bfloat16) + c.astype(jnp.bfloat16),
        ["Cast Cast add"],
    ),
    "transposes": (lambda a, b, c: a.T @ b.T + c, ["add"]),
    "einsum": (lambda a, b, c: jnp.einsum("km,nk->nm", a, b) + c, ["add"]),
    "batch": (lambda a, b, c: a.reshape(2, 4, 8) @ b.reshape(2, 8, 4) + c[0, :4], ["add"]),
    "two contracted axes": (
        lambda a, b, c: -jnp.tensordot(a.reshape(8, 2, 4), b.reshape(2, 4, 8)),
        ["neg"],
    ),
    "vectors": (
        lambda a, b, c: (a[0] @ b + 1, a @ b[0] * 2, -(a[0] @ b[0])),
        ["add", "mul", "neg"],
    ),
    "several outputs": (lambda a, b, c: (y := a @ b, y * y, y, a), ["mul"]),
    "a product written twice": (
        lambda a, b, c: jnp.where(a @ b.T > 0, a @ b.T, 0),
        ["gt select_n"],
    ),
    "mlp": (lambda a, b, c: jax.nn.relu(a @ b) @ c + a, ["max", "add"]),
    "swiglu": (lambda a, b, c: (jax.nn.silu(a @ b) * (a @ c)) @ b, ["logistic mul mul", ""]),
    "stop_gradient": (lambda a, b, c: jnp.sqrt(lax.stop_gradient(abs(a @ b)).sum(0)), ["abs"]),
    "custom_vjp": (lambda a, b, c: straight_through(a @ b) * c, ["round mul"]),
    "custom_jvp": (lambda a, b, c: scaled(a @ b, c[0], c), ["mul mul"]),
    "checkpoint": (lambda a, b, c: jax.checkpoint(jax.nn.relu)(a @ b), ["max"]),
    "inside checkpoint": (checkpointed_matmul, ["add mul"]),
    "inside custom_vjp": (lambda a, b, c: dense(a, b), ["tanh"]),
    "inner fuse": (lambda a, b, c: jao.fuse(shared_input)(a, b) - c, ["add mul sub"]),
    "inner matmul": (lambda a, b, c: jao.matmul(a, b, c[0], relu=True) * c, ["add max mul"]),
    "a gradient": (
        lambda a, b, c: jax.grad(lambda a: jnp.sin(a @ b).sum())(a) + c,
        ["cos mul", "add"],
    ),
}


class Builder:
    """Shorthand for building a graph that starts with data0 and data1, over axes of size 64."""

    def __init__(self):
        self.graph = Graph("g", {"m": 64, "n": 64, "k": 64, "unused": 3})
        self.full = self.graph.layout("m", "n")
        self.data0, self.data1 = (self.graph.data(f"data{i}", "float32", index=i) for i in (0, 1))

    def name(self, stem):
        return f"{stem}{len(self.graph.nodes)}"

    def load(self, data, *axes, **options):
        return self.graph.load(self.name("load"), data, self.graph.layout(*axes or "mn", **options))

    def matmul(self, x1=None, x2=None, name="mm", layout=None):
        x1, x2 = x1 or self.load(self.data0, *"mk"), x2 or self.load(self.data1, *"kn")
        return self.graph.matmul(name, x1, x2, layout or self.full)

    def op(self, op, *inputs, **options):
        return self.graph.vector(self.name(op), op, *inputs, **options)

    def finish(self, *results):
        for index, result in enumerate(results):
            self.graph.output(f"y{index}", self.graph.store(f"store{index}", result), index=index)
        return self.graph

    def tasks(self, *results):
        return partition(self.finish(*results))
