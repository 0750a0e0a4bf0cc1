"""The records in which an operator hands its cases to the harness and the tests."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.testing.comparison import EXACT, Tolerance

_BEYOND_CACHES_BYTES = 2**27
_MOST_SETS = 4096


@dataclasses.dataclass(frozen=True)
class Case:
    """A small seeded input on which every implementation must agree with the reference.

    Attributes:
        name: Files of `check --save` refer to it, so a released case keeps its name and function.
        function: `(*arrays, implementation) -> results`. The first result is differentiated.
        make: Draws the arrays.
        differentiable: The positions of the arrays that have a gradient.
        transformed: Whether the tests also put the case through vmap, scan, shard_map and so on.
    """

    name: str
    function: Callable[..., Any]
    make: Callable[[np.random.Generator], Sequence[np.ndarray]]
    tolerance: Tolerance = EXACT
    differentiable: tuple[int, ...] = ()
    gradient_tolerance: Tolerance = EXACT
    transformed: bool = False

    def arrays(self, seed: int = 0) -> list[jax.Array]:
        return [jnp.asarray(x) for x in self.make(generator(self.name, seed))]

    def gradient(self, *arrays: jax.Array, implementation: Any) -> Any:
        """The gradients of the first result, under a fixed cotangent of uneven values."""

        def loss(*arrays: jax.Array) -> jax.Array:
            y = jax.tree.leaves(self.function(*arrays, implementation=implementation))[0]
            cotangent = (np.arange(y.size) * 7 % 11 - 5).reshape(y.shape) / 4
            return (y * cotangent.astype(y.dtype)).sum()

        return jax.grad(loss, self.differentiable)(*arrays)


@dataclasses.dataclass(frozen=True)
class Workload:
    """A realistic input to time.

    Attributes:
        make: `(rng, scale)` draws sets of arrays, `scale` times the usual size. They are used in
            turn, so that caches do not serve them.
        ours: `(*arrays, implementation) -> results`.
        plain: The same work as a competent user would write it in jnp; None for our reference.
        torch: `(torch, *tensors)`, the same work in PyTorch; None if it has no such formats.
        bytes_moved: What must be read and written at the least; None if that says little.
        headline: Whether the main job runs it.
        donated: How many leading arrays are updated in place; the results take their places.
        tuned: Whether `tune` sweeps it, and `bench --quick` times it.
    """

    name: str
    make: Callable[[np.random.Generator, int], Sequence[Sequence[jax.Array]]]
    ours: Callable[..., Any]
    plain: Callable[..., Any] | None
    torch: Callable[..., Any] | None
    bytes_moved: int | None
    tolerance: Tolerance = EXACT
    headline: bool = False
    donated: int = 0
    tuned: bool = False

    def inputs(self, scale: int = 1) -> Sequence[Sequence[jax.Array]]:
        return self.make(generator(self.name, 0), scale)

    def program(self, implementation: Any) -> Any:
        """`ours` under jit."""
        function = functools.partial(self.ours, implementation=implementation)
        return jax.jit(function, donate_argnums=range(self.donated))

    def plain_program(self) -> Any:
        if self.plain is None:
            return self.program("reference")
        return jax.jit(self.plain, donate_argnums=range(self.donated))


@dataclasses.dataclass(frozen=True)
class Suite:
    """Everything that the harness runs for one operator.

    Attributes:
        host_work: By name, what prepares Python work that has no peer, and is timed alone.
    """

    operator: str
    cases: Sequence[Case]
    workloads: Sequence[Workload] = ()
    host_work: Mapping[str, Callable[[], Callable[[], Any]]] = dataclasses.field(
        default_factory=dict
    )


def generator(name: str, seed: int) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def normal(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any = np.float32) -> jax.Array:
    """Standard normal values. Beyond some millions they repeat, as drawing them takes seconds."""
    size = math.prod(shape)
    values = rng.standard_normal(min(size, 4_000_037), np.float32).astype(dtype)
    return jnp.array(np.resize(values, size).reshape(shape))


def rotating(draw: Callable[[], Sequence[Any]], bytes_read: int, at_least: int = 1) -> list[Any]:
    """So many sets of arrays that a set has left the caches when its turn comes again."""
    count = min(max(-(-_BEYOND_CACHES_BYTES // bytes_read), at_least), _MOST_SETS)
    return [[x if isinstance(x, jax.Array) else jnp.array(x) for x in draw()] for _ in range(count)]


def eager_call(function: Callable[..., Any], *arrays: Any, **options: Any) -> Callable[[], Any]:
    """`host_work` that calls `function` on JAX arrays with no jit around it, and waits."""

    def prepare() -> Callable[[], Any]:
        operands = jax.tree.map(jnp.asarray, arrays)

        def call() -> None:
            results = function(*operands, **options)
            (results[-1] if isinstance(results, tuple) else results).block_until_ready()

        return call

    return prepare
