"""The kernels: tile boundaries, broadcasting, and every op of an epilogue."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core.implementations import IMPLEMENTATIONS
from jax_ascend_ops.fusion import ops
from jax_ascend_ops.testing.comparison import EXACT, Tolerance
from tests.fusion import oracle
from tests.fusion.support import BF16, SAME_VALUE, integers
from tests.support import ACCELERATOR_KERNELS, CPU_KERNEL, assert_matches, thorough, tiled

pytestmark = pytest.mark.usefixtures("no_races")

KERNELS = [CPU_KERNEL, *ACCELERATOR_KERNELS]
# These give several tiles along every axis. On the GPU each block also gets several tiles, the ring
# of stages wraps around, and the last band is partial.
SMALL_TILES = {
    "cpu": {"rows": 48, "columns": 64, "depth": 128},
    "cuda": {"teams": 2, "tile_n": 128, "stages": 2, "blocks": 2, "band": 2},
    "tpu": {"tile": (128, 128, 128)},
}
# The dtype other than bfloat16 that each kernel multiplies.
OTHER_DTYPE = {"cpu": np.float32, "cuda": np.float16, "tpu": np.float32}


def platform_of(implementation):
    return IMPLEMENTATIONS[implementation].platform


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize(
    ("m", "n", "k", "transposed"),
    [
        (328, 192, 320, False),
        thorough(130, 131, 257, True),
        thorough(384, 256, 384, True),
        thorough(1, 1, 1, False),
    ],
)
def test_tiles_tails_and_every_kind_of_operand(implementation, m, n, k, transposed):
    a, b, full, row = integers(
        (k, m) if transposed else (m, k), (n, k) if transposed else (k, n), (m, n), (n,)
    )
    column, scalar = integers((m, 1), (), dtype=np.int8)
    mask = integers((m, n))[0] > 1

    def function(xp, product, full, row, column, scalar, mask):
        y = (product + full) * row - column.astype(np.float32) + scalar
        return xp.where(mask, y, 0), y > 0

    def traced(a, b, *operands):
        product = jnp.matmul(
            *((a.T, b.T) if transposed else (a, b)), preferred_element_type=jnp.float32
        )
        return function(jnp, product, *operands)

    operands = full, row, column, scalar, mask
    request = tiled(implementation, **SMALL_TILES[platform_of(implementation)])
    got = jao.fuse(traced, template="UBFuse", implementation=request)(a, b, *operands)
    a, b, full, row = (x.astype(np.float64) for x in (a, b, full, row))
    y, positive = function(np, a.T @ b.T if transposed else a @ b, full, row, column, scalar, mask)
    assert_matches(got, (y.astype(np.float32), positive), SAME_VALUE)


@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize(
    ("x2_shape", "operand_shape"),
    [
        ((64, 64), (3, 1, 64)),
        thorough((64, 64), (2, 1, 8, 1)),
        thorough((2, 3, 64, 64), (1, 3, 1, 1)),
    ],
)
def test_operands_broadcast_along_batch_axes(implementation, x2_shape, operand_shape):
    operands = integers((2, 3, 8, 64), x2_shape, operand_shape)
    fused = jao.fuse(
        lambda a, b, c: jnp.matmul(a, b, preferred_element_type=jnp.float32) + c,
        template="UBFuse",
        implementation=implementation,
    )
    a, b, c = map(np.float64, operands)
    assert_matches(fused(*operands), np.float32(a @ b + c), SAME_VALUE)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", KERNELS)
def test_one_vector_as_both_a_row_and_a_column(implementation):
    def function(product, vector):
        return product * vector[:, None] + vector[None, :]

    a, b, vector = integers((64, 64), (64, 64), (64,))
    fused = jao.fuse(
        lambda a, b, vector: function(jnp.matmul(a, b, preferred_element_type=jnp.float32), vector),
        template="UBFuse",
        implementation=implementation,
    )
    expected = function(np.float64(a) @ np.float64(b), np.float64(vector))
    assert_matches(fused(a, b, vector), np.float32(expected), SAME_VALUE)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", KERNELS)
def test_the_other_dtype_of_each_kernel(implementation):
    dtype = OTHER_DTYPE[platform_of(implementation)]
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64)).astype(dtype)
    with jax.default_matmul_precision("highest"):
        got = jao.matmul(a, b, implementation=implementation)
    assert_matches(
        got, (np.float64(a) @ np.float64(b)).astype(dtype), Tolerance(ulps=1, absolute=2e-5)
    )


def test_every_op_has_an_example():
    assert {example.op for example in oracle.FLOAT_EXAMPLES} == set(ops.OPERAND_DTYPES)
    on_integers = {op for op, dtypes in ops.OPERAND_DTYPES.items() if np.int8 in dtypes}
    assert {example.op for example in oracle.INTEGER_EXAMPLES} == on_integers


def example_inputs(dtype):
    """`y` and `c`, both [32, 64]. They are equal in every seventh column."""
    if jnp.issubdtype(dtype, jnp.floating):
        ties = [0.49999997, 0.5, 1.5, 2.5, 127.5]
        limits = [0, 1, 128, 129, 2**23 + 1, 2**31, 3e9, np.inf, np.nan]
        values = np.concatenate([ties, limits, np.geomspace(1e-7, 80, 600), np.linspace(0, 9, 410)])
        y = np.float32([values, -values])
    else:
        y = np.arange(2048) - 999
    y = y.reshape(32, 64).astype(dtype)
    return y, np.where(np.arange(64) % 7 == 0, y, np.roll(y, 5).T.reshape(y.shape))


def as_epilogue(examples):
    """A function of two zero matrices, `y` and `c`, in which the examples follow a matmul."""

    def function(a, b, y, c):
        y = jnp.where(a @ b == 0, y, c)
        return {example.label: example.in_jax(y, c) for example in examples}

    return function


ZEROS = np.zeros((32, 64), BF16), np.zeros((64, 64), BF16)
# These magnify the rounding error of an exponent, such as -x² or x·log(2).
EXPONENTIAL_OPS = {"erfc", "exp2", "pow", "logistic"}
INEXACT_OPS = {
    *EXPONENTIAL_OPS,
    *("mul", "div", "square", "integer_pow", "one_minus_square", "sqrt", "rsqrt"),
    *("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"),
}


def tolerance_of(op, dtype):
    if op not in INEXACT_OPS:
        return SAME_VALUE if op in ("max", "min", "clamp") else EXACT
    ulps = 80 if op in EXPONENTIAL_OPS else 6
    # The absolute term allows for subnormals, which are flushed to zero.
    return Tolerance(ulps=ulps if dtype == np.float32 else 1, absolute=2e-38)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", KERNELS)
@pytest.mark.parametrize("dtype", [np.float32, BF16, np.int32, np.int8])
def test_every_op_in_each_kernel(implementation, dtype):
    y, c = example_inputs(dtype)
    exact = (np.float64(y), np.float64(c)) if jnp.issubdtype(dtype, jnp.floating) else (y, c)
    # Ten results are as many as fit in a GPU's shared memory.
    for examples in oracle.example_groups(implementation, dtype, 10):
        fused = jao.fuse(as_epilogue(examples), template="UBFuse", implementation=implementation)
        assert not fused.plan(*ZEROS, y, c).left_to_xla
        results = fused(*ZEROS, y, c)
        for example in examples:
            label, got = example.label, results[example.label]
            with np.errstate(all="ignore"):
                expected = example.in_numpy(*exact).astype(got.dtype)
            assert_matches({label: got}, {label: expected}, tolerance_of(example.op, dtype))


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ["reference", "xla"])
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_without_a_kernel_every_op_is_exactly_jaxs_own(implementation, dtype):
    arrays = *ZEROS, *example_inputs(dtype)
    for examples in oracle.example_groups(implementation, dtype, 20):
        function = as_epilogue(examples)
        fused = jao.fuse(function, implementation=implementation)
        assert not fused.plan(*arrays).left_to_xla
        assert_matches(fused(*arrays), jax.jit(function)(*arrays))
