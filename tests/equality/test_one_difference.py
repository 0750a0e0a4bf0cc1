"""`tensor_equal` finds a single differing element, wherever it lies in each tiling."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jax_ascend_ops as jao
from tests.equality.support import FLOATS, INTEGERS, equal, with_bits_flipped
from tests.sampling import sample_product
from tests.support import (
    ACCELERATOR_KERNELS,
    GPU_KERNELS,
    TPU_KERNELS,
    cpu_kernels,
    on_cpu_only,
    tiled,
)

pytestmark = pytest.mark.usefixtures("no_races")

EVERY_DTYPE = [*FLOATS, np.float64, *INTEGERS, np.bool_]
# Each position of 70 comes twice, so that both its lowest and its highest bit are flipped.
EVERY_POSITION = np.repeat(np.arange(70), 2)


def assert_finds_each(x, positions, implementation):
    """Flips one bit at each position in turn: alternately the element's lowest and its highest."""
    assert equal(x, x.copy(), implementation)
    for turn, position in enumerate(positions):
        byte, mask = (-1, 0x80) if turn % 2 and x.dtype != np.bool_ else (0, 1)
        assert not equal(x, with_bits_flipped(x, position, byte, mask), implementation), position


def around(boundaries, size):
    """The positions on both sides of each boundary, and the first and the last."""
    inner = {b + side for b in boundaries for side in (-1, 0) if 0 < b < size}
    return sorted({0, size - 1} | inner)


def draw(shape, dtype):
    return np.asarray(np.random.default_rng(0).integers(1, 100, shape)).astype(dtype)


def tiling_of(x, implementation):
    function = functools.partial(jao.tensor_equal, implementation=implementation)
    return jao.explain(function, x, x)[0].tiling


@sample_product(7, dtype=EVERY_DTYPE)
def test_xla_at_every_position(dtype):
    assert_finds_each(draw(70, dtype), EVERY_POSITION, tiled("xla", tile=5))


@pytest.mark.parametrize("implementation", ["reference", "xla"])
@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.float64])
@pytest.mark.usefixtures("x64")
def test_every_position_in_64_bit_mode(dtype, implementation):
    assert_finds_each(draw(70, dtype), EVERY_POSITION, implementation)


@on_cpu_only
@sample_product(1, dtype=[np.int16, np.int32])
def test_xla_at_each_default_span(dtype):
    """CANN once missed differences beyond its first chunk, in integer arrays of over 4 MB."""
    x = draw(2_100_001, dtype)
    tiling = tiling_of(x, "xla")
    assert tiling.strategy == "early_exit"
    assert len(tiling.span_ends) > 3
    # XLA reduces rows of 32 elements, and then what is left over.
    assert_finds_each(x, around([*tiling.span_ends, x.size // 32 * 32], x.size), "xla")


@on_cpu_only
def test_xla_with_one_reduction():
    """Accelerators get this strategy. On a CPU, sharded arrays do."""
    sharding = NamedSharding(
        jax.sharding.Mesh(jax.devices()[:2], "devices"), PartitionSpec("devices")
    )
    x = draw(70, np.float32)
    sharded = jax.device_put(x, sharding)
    assert tiling_of(sharded, "xla").strategy == "one_reduction"
    assert equal(sharded, sharded, "xla")
    for position in around([35], x.size):
        assert not equal(sharded, jax.device_put(with_bits_flipped(x, position), sharding), "xla")


@cpu_kernels
@sample_product(7, dtype=EVERY_DTYPE)
@pytest.mark.usefixtures("x64")
def test_the_cpu_kernel_at_every_position(dtype):
    forced = tiled("pallas_cpu", tile=8, block=20, threads=4)
    assert_finds_each(draw(70, dtype), EVERY_POSITION, forced)


@cpu_kernels
@pytest.mark.parametrize("shape", [(), (3,), (7, 300_001)], ids=str)
def test_the_cpu_kernel_at_each_default_block(shape):
    x = draw(shape, np.int16)
    block = tiling_of(x, "pallas_cpu").block
    assert_finds_each(x, around(range(0, x.size, block), x.size), "pallas_cpu")


@pytest.mark.parametrize("implementation", GPU_KERNELS)
@sample_product(1, dtype=[np.int8, np.int16, np.int32, np.int64, np.float32])
def test_the_gpu_kernel_at_each_tile(implementation, dtype):
    words = max(np.dtype(dtype).itemsize // 4, 1)  # The kernel gets int64 as pairs of int32.
    x, forced = draw((7 * 256 + 38) // words, dtype), tiled(implementation, tile=256, max_blocks=2)
    tiling = tiling_of(draw(x.size * words, np.int32), forced)
    assert (tiling.blocks, tiling.tiles_per_block, tiling.tail) == (2, 4, 38)
    boundaries = [*range(0, x.size, 256 // words), x.size - 256 // words]
    assert_finds_each(x, around(boundaries, x.size), forced)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", TPU_KERNELS)
@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.float32])
def test_the_tpu_kernel_at_each_flat_block(implementation, dtype):
    block = 4096 // np.dtype(dtype).itemsize
    x, forced = draw(9 * block + 37, dtype), tiled(implementation, tile=block)
    assert tiling_of(x, forced).grid == (10,)
    assert_finds_each(x, around(range(0, x.size, block), x.size), forced)


@pytest.mark.parametrize("implementation", TPU_KERNELS)
def test_the_tpu_kernel_at_each_corner_of_a_block(implementation):
    """The interpreter fills a block with NaN beyond the array's end, and that must not count."""
    x, forced = draw((19, 384), np.float32), tiled(implementation, tile=2048)
    assert tiling_of(x, forced).block == (8, 256)
    rows, columns = around([8, 16], 19), around([256], 384)
    assert_finds_each(x, [r * 384 + c for r in rows for c in columns], forced)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
@pytest.mark.parametrize("dtype", [np.uint16, np.uint64, np.bool_])
def test_the_accelerator_kernels_at_their_default_tiling(implementation, dtype):
    x = draw(140_001 if implementation in TPU_KERNELS else 5001, dtype)  # more than one block
    assert_finds_each(x, [x.size // 2, x.size - 1], implementation)


@pytest.mark.slow
def test_a_difference_past_2_to_the_31_elements():
    x = jnp.zeros((2**16 + 1, 2**15), jnp.int8)
    assert not equal(x, x.at[-1, -1].set(1))
    assert equal(x, x)
