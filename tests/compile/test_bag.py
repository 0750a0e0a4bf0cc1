"""Compiles the bag's kernels with the real compilers, at real sizes. Nothing here is run."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jax_ascend_ops as jao
from tests.compile.support import MB, assert_in_flight, compile_kernel, wide_loads
from tests.support import spec


def bag(mode, table, indices, offsets=None, weights=None, *, implementation):
    function = jao.embedding_bag_with_aux if mode == "max" else jao.embedding_bag
    return function(
        table,
        indices,
        offsets,
        mode=mode,
        per_sample_weights=weights,
        padding_idx=0,
        implementation=implementation,
    )


def bag_operands(mode, table, dtype, positions=2**18, bags=4096):
    operands = [spec(table, dtype), spec((positions,), jnp.int32), spec((bags,), jnp.int32)]
    return [*operands, spec((positions,), dtype)] if mode == "sum" else operands


@pytest.mark.parametrize(
    ("mode", "width", "dtype"),
    [
        ("sum", 128, jnp.float32),
        ("mean", 128, jnp.bfloat16),
        ("max", 128, jnp.float32),
        ("sum", 16, jnp.float32),
        ("max", 32, jnp.bfloat16),
        ("sum", 64, jnp.float32),
        ("max", 64, jnp.bfloat16),
        ("mean", 192, jnp.float16),
        ("sum", 256, jnp.float16),
        ("mean", 384, jnp.float32),
        ("sum", 512, jnp.float32),
        ("max", 1024, jnp.bfloat16),
        ("sum", 2304, jnp.bfloat16),
    ],
)
def test_bag(target, mode, width, dtype):
    function, operands = functools.partial(bag, mode), bag_operands(mode, (500_001, width), dtype)
    if not target.is_gpu and (width % 128 or dtype == jnp.float16):
        with pytest.raises(jao.UnsupportedError, match="would copy the table"):
            compile_kernel(target, function, *operands)
        return
    program, tiling = compile_kernel(target, function, *operands)
    assert program.temporary_bytes < max(operands[0].size * operands[0].dtype.itemsize / 16, 4 * MB)
    if target.is_gpu and tiling.vector * operands[0].dtype.itemsize == 16:
        assert wide_loads(program) >= tiling.rows_in_flight
    if target.is_gpu:  # A block loads one row at a time, so rows under 256 bytes get a lower bar.
        row = tiling.columns * operands[0].dtype.itemsize
        assert_in_flight(program, tiling.rows_in_flight * row, min(64 * row, 24 * 1024))


@pytest.mark.parametrize(
    ("mode", "bits", "width"), [("sum", 8, 64), ("mean", 4, 512), ("sum", 2, 128)]
)
def test_quantised_bag(target, mode, bits, width):
    if not target.is_gpu:
        pytest.skip("only a GPU has this kernel")

    def quantised(data, *lists, implementation):
        table = jao.QuantizedTable.from_torch(data, bits)
        return bag(mode, table, *lists, implementation=implementation)

    data = spec((5_000_001, width * bits // 8 + (8 if bits == 8 else 4)), jnp.uint8)
    _, *lists = bag_operands(mode, data.shape, jnp.float32)
    program, _ = compile_kernel(target, quantised, data, *lists)
    # Below 8 bits, the kernel's result is a temporary, whose columns XLA then puts in order.
    result_bytes = lists[1].size * width * 4
    assert program.temporary_bytes < result_bytes * (bits < 8) + MB


def test_a_step_on_many_tables_works_in_place(target):
    if not target.is_gpu:
        pytest.skip("only a GPU has this kernel")
    optimizer = jao.optim.adam(rowwise=True)

    def make():
        tables = jao.EmbeddingTables.from_arrays([jnp.zeros((500_001, 64), jnp.bfloat16)] * 26)
        return tables, optimizer.init(tables)

    def train(*arrays, implementation):
        trained, batch = jax.tree.unflatten(structure, arrays[:-2]), arrays[-2:]
        y = trained[0].lookup(*batch, implementation=implementation)
        options = {"key": jax.random.key(0), "implementation": implementation}
        return jax.tree.leaves(optimizer.step(*trained, jnp.tanh(y), *batch, **options))

    arrays, structure = jax.tree.flatten(jax.eval_shape(make))
    batch = spec((2**12,), jnp.int32), spec((26 * 16 + 1,), jnp.int32)
    program, _ = compile_kernel(target, train, *arrays, *batch, donated=len(arrays))
    assert program.temporary_bytes < 8 * MB


def test_float32_weights_on_a_16_bit_table_with_negative_padding(target):
    def weighted(table, indices, weights, implementation):
        options = {"mode": "sum", "skip_negative": True, "implementation": implementation}
        return jao.embedding_bag(table, indices, per_sample_weights=weights, **options)

    table, bags = spec((500_001, 128), jnp.bfloat16), (64, 64, 32)
    program, _ = compile_kernel(target, weighted, table, spec(bags, jnp.int32), spec(bags))
    assert program.temporary_bytes < 4 * MB


@pytest.mark.parametrize(
    ("mode", "width", "dtype"),
    [("sum", 128, jnp.float32), ("max", 512, jnp.bfloat16), ("mean", 16, jnp.float16)],
)
def test_bag_gradient(target, mode, width, dtype):
    if not target.is_gpu:
        pytest.skip("only a GPU has this kernel")

    def gradient(cotangent, table, indices, offsets, implementation):
        return jao.embedding_bag_sparse_grad(
            cotangent, table, indices, offsets, mode=mode, implementation=implementation
        )

    operands = bag_operands("mean", (500_001, width), dtype, positions=2**12, bags=256)
    program, tiling = compile_kernel(target, gradient, spec((256, width), dtype), *operands)
    # Without atomics, the order of each sum is fixed.
    assert not any(re.search(r"\b(atom|red)\.", ptx) for ptx in program.ptx)
    assert program.temporary_bytes < 4 * MB
    if width >= 128:
        assert_in_flight(program, tiling.rows_in_flight * tiling.columns * 4)


@pytest.mark.parametrize(
    "operands",
    [
        bag_operands("mean", (5, 128), jnp.bfloat16, positions=40, bags=3),
        bag_operands("mean", (1, 128), jnp.float32, positions=1, bags=1),
        [spec((500_000, 128)), spec((4096, 32), jnp.int32)],
    ],
    ids=["small", "one element", "2-D"],
)
def test_bag_of_other_sizes(target, operands):
    program, _ = compile_kernel(target, functools.partial(bag, "mean"), *operands)
    assert program.temporary_bytes < 16 * MB


def test_bag_past_2_to_the_32_elements(target):
    operands = bag_operands("mean", (2**25 + 8, 128), jnp.bfloat16)
    program, tiling = compile_kernel(target, functools.partial(bag, "mean"), *operands)
    assert program.temporary_bytes < 16 * MB
    if target.is_gpu:  # Each index is widened to 64 bits as it is multiplied by a row's 256 bytes.
        widened = re.findall(r"mul\.wide\.[us]32\s+%rd\d+, %r\d+, 256;", program.ptx[0])
        assert len(widened) >= tiling.rows_in_flight


@pytest.mark.parametrize("width", [128, 100])
def test_a_training_step_with_the_automatic_choice(target, width):
    def step(table, indices, offsets, weights):
        def loss(table, weights):
            return jao.elewise.sin(
                bag("sum", table, indices, offsets, weights, implementation=None)
            )

        return jax.grad(lambda *x: loss(*x).sum(), (0, 1))(table, weights)

    operands = bag_operands("sum", (100_000, width), jnp.float32, positions=2**12, bags=256)
    chosen = jao.explain(step, *operands, device=target.name)[0].implementation
    uses_kernel = target.is_gpu and width == 128  # The TPU kernel runs only when it is requested.
    assert chosen == (target.kernel if uses_kernel else "xla")
    assert (target.custom_call in target.compile(step, *operands).text) == uses_kernel


def test_kernels_in_64_bit_mode(target, x64):
    x = spec((4099, 384))
    compile_kernel(target, functools.partial(bag, "mean"), x, spec((64, 5), jnp.int64))
    compile_kernel(target, jao.tensor_equal, x, x)
    compile_kernel(target, jao.elewise.sin, spec((4099,)))
