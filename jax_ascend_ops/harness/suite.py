"""The records that describe an operator's check cases and benchmark workloads."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Literal, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ascend_ops.core.device import local_device
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.types import Array, PyTree, Shape
from jax_ascend_ops.harness import host
from jax_ascend_ops.testing.comparison import EXACT, Tolerance, compare

# The `implementation` argument of a case or workload. None is the automatic choice.
RequestedImplementation: TypeAlias = ImplementationName | None
# Several sets of arguments for one function, all with the same shapes and dtypes.
InputSets: TypeAlias = Sequence[Sequence[jax.Array]]
# Does some work once, and returns when the work has finished.
Timed: TypeAlias = Callable[[], object]
# `(torch, the input sets as tensors)` sets up a baseline, or returns None if it cannot run here.
Peer: TypeAlias = Callable[[ModuleType, Sequence[Sequence[Any]]], Timed | None]
# What a speed is stated against: a share of a copy's bandwidth, a speedup over a baseline or over
# the vendor's product of the first two arrays, or a rate of arithmetic.
Yardstick: TypeAlias = Literal["copy", "jnp", "torch", "bare matmul", "TFLOP/s"]

_BYTES_TO_EVICT_CACHES = 2**27
_MAX_INPUT_SETS = 4096
_MAX_INTERPRETED_ELEMENTS = 2**18
_MAX_RANDOM_DRAWS = 4_000_037  # Prime, so that repeated values do not line up with rows.


class Repeatable(Protocol):
    """Queues some work `times` times over, and returns the last result once all has finished."""

    def __call__(self, times: int = 1) -> object: ...


@dataclasses.dataclass(frozen=True)
class Case:
    """A small seeded input on which every implementation must agree with the reference.

    Attributes:
        name: Files of `check --save` refer to it, so a released case keeps its name and function.
        function: `(*arrays, implementation) -> results`. The first result is differentiated.
        make: Draws the arrays from a random generator.
        tolerance: How far the results may be from the reference's.
        differentiable: The positions of the arrays that have a gradient.
        gradient_tolerance: How far the gradients may be from the reference's.
        transformed: Whether the tests also run the case under vmap, scan, shard_map and so on.
    """

    name: str
    function: Callable[..., PyTree]
    make: Callable[[np.random.Generator], Sequence[np.ndarray]]
    tolerance: Tolerance = EXACT
    differentiable: tuple[int, ...] = ()
    gradient_tolerance: Tolerance = EXACT
    transformed: bool = False

    @property
    def is_too_large_to_interpret(self) -> bool:
        """Such a case exists to reach a strategy on a CPU, and takes an interpreter minutes."""
        return any(x.size > _MAX_INTERPRETED_ELEMENTS for x in self.make(generator(self.name, 0)))

    def arrays(self, seed: int = 0) -> list[jax.Array]:
        """The case's inputs, on the default device."""
        return [jnp.asarray(x) for x in self.make(generator(self.name, seed))]

    def gradient(
        self, *arrays: jax.Array, implementation: RequestedImplementation
    ) -> tuple[jax.Array, ...]:
        """The gradients of the first result, for a fixed cotangent whose elements vary."""

        def first_result(*varied: jax.Array) -> jax.Array:
            by_position = dict(zip(self.differentiable, varied, strict=True))
            operands = (by_position.get(i, x) for i, x in enumerate(arrays))
            return jax.tree.leaves(self.function(*operands, implementation=implementation))[0]

        y, pull_back = jax.vjp(first_result, *(arrays[i] for i in self.differentiable))
        cotangent = (np.arange(y.size) * 7 % 11 - 5).reshape(y.shape) / 4
        # Adding it to zeros like y gives it y's sharding, and the axes that y varies over.
        return pull_back(jnp.zeros_like(y) + cotangent.astype(y.dtype))


@dataclasses.dataclass(frozen=True)
class Workload:
    """An input of realistic size, to be timed.

    Attributes:
        name: As printed, as matched by `--match`, and as stored by `bench --json`.
        make: `(rng, scale)` draws sets of arrays, `scale` times the usual size. Successive calls
            use different sets, so that they do not find their inputs in the processor's caches.
        ours: `(*arrays, implementation) -> results`.
        plain: The same work as a competent user would write it in jnp. With None, the reference
            is timed in its place, and summaries leave the workload out.
        torch: `(torch, *tensors)`, the same work in PyTorch; None if PyTorch lacks the formats.
        bytes_moved: The least that must be read and written; None if memory is not the limit.
        tolerance: How far the results may be from the reference's.
        headline: Whether `python -m jax_ascend_ops` runs it when given no command.
        donated: How many leading arrays are updated in place; the results replace them.
        tuned: Whether `tune` and `bench --quick` include it by default.
        peers: Baselines in PyTorch that keep state of their own, by their `baselines.NAMES`.
        operations: The floating-point operations of its matrix products, if those are the limit.
        targets: The speeds that its kernel should reach on an H100. `trial` times these first.
        judge: `(actual, expected) ->` what is wrong, or None. It replaces `tolerance`.
    """

    name: str
    make: Callable[[np.random.Generator, int], InputSets]
    ours: Callable[..., PyTree]
    plain: Callable[..., PyTree] | None
    torch: Callable[..., object] | None
    bytes_moved: int | None
    tolerance: Tolerance = EXACT
    headline: bool = False
    donated: int = 0
    tuned: bool = False
    peers: Mapping[str, Peer] = dataclasses.field(default_factory=dict, hash=False)
    operations: int | None = None
    targets: Mapping[Yardstick, float] = dataclasses.field(default_factory=dict, hash=False)
    judge: Callable[[PyTree, PyTree], str | None] | None = None

    def inputs(self, scale: int = 1) -> InputSets:
        return self.make(generator(self.name, 0), scale)

    def program(self, implementation: RequestedImplementation) -> jax.stages.Wrapped:
        """`ours` under jit."""
        function = functools.partial(self.ours, implementation=implementation)
        return jax.jit(function, donate_argnums=range(self.donated))

    def expected(self, arrays: Sequence[jax.Array]) -> PyTree:
        """The reference's results, computed on the host."""
        return host.run(jax.jit(functools.partial(self.ours, implementation="reference")), arrays)

    def mismatch(self, actual: PyTree, expected: PyTree) -> str | None:
        """What is wrong with the results, or None."""
        if self.judge is not None:
            return self.judge(actual, expected)
        return compare(actual, expected, self.tolerance).mismatch

    def plain_program(self) -> jax.stages.Wrapped:
        """`plain` under jit, or the reference if there is none."""
        if self.plain is None:
            return self.program("reference")
        return jax.jit(self.plain, donate_argnums=range(self.donated))


@dataclasses.dataclass(frozen=True)
class Suite:
    """Everything that the commands run for one operator.

    Attributes:
        host_work: Python overheads to time, which have no baseline, by name. Each value does its
            set-up and returns the function to time.
    """

    operator: str
    cases: Sequence[Case]
    workloads: Sequence[Workload] = ()
    host_work: Mapping[str, Callable[[], Timed]] = dataclasses.field(default_factory=dict)


def on_accelerator() -> bool:
    """Whether to add the workloads that keep an accelerator busy for far longer than a launch."""
    return local_device().platform != "cpu"


def generator(name: str, seed: int) -> np.random.Generator:
    """A generator that gives each case its own values, and the same ones in every process."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def normal(rng: np.random.Generator, shape: Shape, dtype: DTypeLike = np.float32) -> jax.Array:
    """Standard normal values. They repeat after a few million, since drawing more takes seconds."""
    size = math.prod(shape)
    values = rng.standard_normal(min(size, _MAX_RANDOM_DRAWS), np.float32).astype(dtype)
    return jnp.array(np.resize(values, size).reshape(shape))


def rotating(
    draw: Callable[[], Sequence[Array]], bytes_read: int, at_least: int = 1
) -> list[list[jax.Array]]:
    """Draws enough input sets that each has left the processor's caches before it is used again.

    Args:
        draw: Returns one set.
        bytes_read: How much of a set one call reads.
        at_least: The smallest number of sets.
    """
    count = min(max(math.ceil(_BYTES_TO_EVICT_CACHES / bytes_read), at_least), _MAX_INPUT_SETS)
    return [[x if isinstance(x, jax.Array) else jnp.array(x) for x in draw()] for _ in range(count)]


def eager_call(
    function: Callable[..., PyTree], *arrays: object, **options: object
) -> Callable[[], Timed]:
    """A value for `Suite.host_work` that times `function(*arrays, **options)` outside any jit."""

    def prepare() -> Timed:
        operands = jax.tree.map(jnp.asarray, arrays)

        def call() -> None:
            results = function(*operands, **options)
            (results[-1] if isinstance(results, tuple) else results).block_until_ready()

        return call

    return prepare
