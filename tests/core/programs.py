"""The records in which a family describes its operators to the tests that cover every operator.

Each `tests/<family>/programs.py` has a list `OPERATORS` of `OperatorUnderTest`, and
`tests/core/operators.py` finds those lists. Nothing in `tests/core` lists the operators.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax.typing import DTypeLike

from jax_ascend_ops.core.types import Extent, Shape
from jax_ascend_ops.testing.comparison import Tolerance
from tests.support import assert_matches

CLOSE = Tolerance(ulps=8, absolute=5e-5)
FLOATS = (np.float32, np.float16, jnp.bfloat16)


class Sizes(NamedTuple):
    """The extents that a program's operands are made from. They are symbolic in an export.

    Attributes:
        rows: Of a table, or the blocks of a cache.
        count: The length of a flat list, such as the indices of ragged bags.
        batch: The leading axis, which the sharding test splits over four devices.
        length: The second axis of a batch, such as the indices in each bag.
        width: The last axis.
    """

    rows: Extent
    count: Extent
    batch: Extent
    length: Extent
    width: Extent


SHARDING_SIZES = Sizes(rows=13, count=44, batch=8, length=11, width=7)


class Operand(NamedTuple):
    """One argument of a program.

    Attributes:
        draw: `(rng) -> values`. It is called only when the shape is concrete.
        split: Whether the sharding test splits its first axis. If not, every device gets all of it.
    """

    shape: Shape
    dtype: DTypeLike
    draw: Callable[[np.random.Generator], np.ndarray]
    split: bool = False


def normal(shape, dtype=np.float32, *, split=False):
    """An operand of standard normal values."""
    return Operand(shape, dtype, lambda rng: rng.standard_normal(shape), split)


def integers(shape, below, dtype=np.int32, *, split=False):
    """An operand of uniform integers in [0, below)."""
    return Operand(shape, dtype, lambda rng: rng.integers(0, below, shape), split)


@dataclasses.dataclass(frozen=True)
class Program:
    """A use of an operator at any size, for the tests of symbolic export and of sharding.

    Attributes:
        function: `(*arrays) -> results`, with the automatic choice of implementation.
        expected: The same function in NumPy.
        operands: Describes the arrays at the given sizes.
        may_gather: Whether XLA may gather the split operands. docs/sharding.md lists these.
        sharding_sizes: The sizes at which the sharding test runs it.
    """

    name: str
    function: Callable[..., object]
    expected: Callable[..., object]
    operands: Callable[[Sizes], Sequence[Operand]]
    tolerance: Tolerance = CLOSE
    may_gather: bool = False
    sharding_sizes: Sizes = SHARDING_SIZES

    def arrays(self, sizes):
        rng = np.random.default_rng(0)
        return [np.asarray(each.draw(rng)).astype(each.dtype) for each in self.operands(sizes)]

    def assert_correct(self, results, arrays):
        results, expected = jax.tree.leaves(results), jax.tree.leaves(self.expected(*arrays))
        rounded = [np.asarray(y).astype(x.dtype) for x, y in zip(results, expected, strict=True)]
        assert_matches(results, rounded, self.tolerance)


def with_gradients(function, cotangent, *arrays):
    """`function(*arrays)`, and its gradient with respect to each array."""

    def loss(*arrays):
        y = function(*arrays)
        return (y * cotangent).sum(), y

    gradients, y = jax.grad(loss, range(len(arrays)), has_aux=True)(*arrays)
    return y, gradients


class Probe(NamedTuple):
    """The call behind one operator and dtype in docs/support.md, at a size that kernels support.

    Attributes:
        row: The first column of the table.
        function: `(*arrays, implementation) -> results`. Its last operator call is the one probed.
    """

    row: str
    dtype: DTypeLike
    function: Callable[..., object]
    arrays: Sequence[object]


def exact_values(dtype, *shape):
    """Values so small that their sums and products are exact in any order. None is zero."""
    values = np.random.default_rng(shape).choice([-2, -1, 1, 2], shape)
    return (values if np.dtype(dtype).kind in "biu" else values / 8).astype(dtype)


class ShapeCall(NamedTuple):
    """A valid call, on which `infer_shapes` is compared with `jax.eval_shape`.

    Attributes:
        function: `(**arrays, **attributes) ->` all the outputs that `infer_shapes` names.
        keeps_rank: The arrays that cannot be given as (-2,), since their rank selects a variant.
    """

    function: Callable[..., object]
    arrays: Mapping[str, jax.ShapeDtypeStruct]
    attributes: Mapping[str, object]
    keeps_rank: tuple[str, ...] = ()


EXTENTS = st.integers(0, 4)
BATCH_SHAPES = st.lists(EXTENTS, max_size=2).map(tuple)


def draw_broadcastable(draw, shape):
    """Draws a shape that broadcasts to `shape`."""
    trailing = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([extent, 1])) for extent in trailing)


def every_case(*arrays):
    """For `OperatorUnderTest.kernels`: the kernel declines no check case."""
    return True


def nonempty_cases(*arrays):
    """For `OperatorUnderTest.kernels`: the kernel declines only a case with an empty array."""
    return all(x.size for x in arrays)


@dataclasses.dataclass(frozen=True)
class OperatorUnderTest:
    """What the tests that cover every operator need to know about one of them.

    Attributes:
        name: Of its public function, and of its `Suite` of check cases.
        kernels: For each platform that has a kernel, `(*arrays) ->` whether the kernel must support
            the check case with these arrays. It must decline every other case.
        programs: For the tests of symbolic export and of sharding.
        probes: Makes its rows of docs/support.md.
        draw_shape_call: `(draw) -> ShapeCall`, with Hypothesis's `draw`. None for an operator that
            `infer_shapes` does not accept.
        shape_examples: Pairs of arguments of `infer_shapes`, and its result.
        shape_errors: Pairs of arguments of `infer_shapes`, and a pattern of the error message.
        method: The public method that runs it, for an operator that is no function.
        variants: Other public functions that run the same operator and share its shape rule.
        transformed_like: An operator with the same code path and derivative rule, which the tests
            of transformations run in the place of this one.
        gpu_kernel_has_barriers: If so, the GPU interpreter cannot run it inside `shard_map`.
        reference_is_plain_jax: Whether its cases answer "reference" without calling the operator.
            Transforming those would only test JAX.
        is_quick: Whether it is so cheap that the default test run includes all its tests.
    """

    name: str
    kernels: Mapping[str, Callable[..., bool]]
    programs: Sequence[Program]
    probes: Callable[[], Iterable[Probe]]
    draw_shape_call: Callable[..., ShapeCall] | None
    shape_examples: Sequence[tuple[Mapping[str, object], Mapping[str, Shape]]] = ()
    shape_errors: Sequence[tuple[Mapping[str, object], str]] = ()
    method: Callable[..., object] | None = None
    variants: tuple[str, ...] = ()
    transformed_like: str | None = None
    gpu_kernel_has_barriers: bool = False
    reference_is_plain_jax: bool = False
    is_quick: bool = False
