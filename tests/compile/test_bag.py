"""Compiles the bag's kernels with the real compilers, at real sizes. Nothing here is run."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jax_ascend_ops as jao
from tests.compile.support import MB, assert_in_flight, compile_kernel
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


def loop_over_rows(code):
    """It is the one in which the lanes hand indices to each other."""
    return code.innermost_loop_with("SHFL")


def instructions_per_row(code, tiling):
    """Warp instructions for a table's row, of which a warp reads several if they are narrow."""
    return len(loop_over_rows(code)) / tiling.rows_in_flight * tiling.threads / 32


@pytest.mark.parametrize(
    ("mode", "width", "dtype", "most_instructions"),
    [
        ("sum", 128, jnp.float32, 16),
        ("max", 128, jnp.float32, 20),
        ("mean", 16, jnp.float32, 8),
        ("sum", 16, jnp.float32, 8),
        ("max", 32, jnp.bfloat16, 8),
        ("sum", 64, jnp.float32, 10),
        ("mean", 384, jnp.float32, 3 * 20),
        ("sum", 512, jnp.float32, 4 * 20),
        # To convert and add 512 bytes of 16-bit floats takes 16 instructions by itself. These
        # bags also have padding, and a sum has weights.
        ("sum", 256, jnp.float16, 21),
        ("mean", 128, jnp.bfloat16, 10.5),
        ("mean", 192, jnp.float16, 18),
        ("sum", 2304, jnp.bfloat16, 9 * 21),
        # With its argmax, a maximum takes four for each element, which is 32.
        ("max", 64, jnp.bfloat16, 10),
        ("max", 1024, jnp.bfloat16, 4 * 40),
    ],
)
def test_bag(target, mode, width, dtype, most_instructions):
    # The table has over 2³² elements if its rows have 128.
    # Only those are given enough indices for a long bag, which needs a second kernel.
    shape, positions = (2**32 // max(width, 128) + 8, width), 2**18 if width == 128 else 128
    operands = bag_operands(mode, shape, dtype, positions)
    function = functools.partial(bag, mode)
    if not target.is_gpu and (width % 128 or dtype == jnp.float16):
        with pytest.raises(jao.UnsupportedError, match="would copy the table"):
            compile_kernel(target, function, *operands)
        return
    program, tiling = compile_kernel(target, function, *operands)
    # Each segment of a long bag leaves a float32 row, and perhaps an argmax.
    assert program.temporary_bytes < 4 * MB + 2**18 // 128 * width * 8
    if not target.is_gpu:
        return
    assert len(program.sass_of("bag_segments")) == (width == 128)
    for code in program.sass:
        loop = loop_over_rows(code)
        assert len(loop.matching(r"LDG\.E\.128")) == tiling.rows_in_flight * tiling.vectors
        assert not loop.matching(r"BAR|FSETP.*FTZ")  # A maximum must tell subnormals apart.
        assert len(loop.matching(r"IMAD\.WIDE")) >= tiling.rows_in_flight  # 64-bit addresses.
        if target.name == "h100":
            assert instructions_per_row(code, tiling) <= most_instructions
    assert_in_flight(program, 128 * 16 * tiling.rows_in_flight * tiling.vectors)


def test_a_plain_sum_of_512_bytes_of_bfloat16(target):
    if target.name != "h100":
        pytest.skip("the count is for an H100")
    function = functools.partial(jao.embedding_bag, mode="sum")
    operands = spec((500_001, 256), jnp.bfloat16), spec((4096, 32), jnp.int32)
    program, tiling = compile_kernel(target, function, *operands)
    assert instructions_per_row(program.sass[0], tiling) <= 20


@pytest.mark.parametrize(
    ("mode", "bits", "width", "load"),
    [
        ("mean", 8, 128, r"LDG\.E\.64"),
        ("sum", 4, 120, r"LDG\.E\.128"),
        ("sum", 2, 16, r"LDG\.E"),
    ],
)
def test_quantised_bag(target, mode, bits, width, load):
    """The scale and bias make these rows 136, 64 and 8 bytes long, which limits their loads."""
    if not target.is_gpu:
        pytest.skip("only a GPU has this kernel")

    def quantised(data, indices, implementation):
        table = jao.QuantizedTable.from_torch(data, bits)
        return bag(mode, table, indices, implementation=implementation)

    data = spec((5_000_001, width * bits // 8 + (8 if bits == 8 else 4)), jnp.uint8)
    program, tiling = compile_kernel(target, quantised, data, spec((4096, 32), jnp.int32))
    assert program.temporary_bytes < 1024  # XLA keeps a few pointers, and copies no array.
    loop = program.sass[0].innermost_loop_with("LDG")
    assert len(loop.matching(load)) >= tiling.rows_in_flight
    assert not loop.matching(r"I2F|BAR|LDG\.E\.U8")
    # A code takes 4 instructions: it is extracted, converted, scaled and added.
    assert len(loop) / tiling.rows_in_flight <= 6 * tiling.load_bytes * 8 // bits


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
    batch = spec((2**7,), jnp.int32), spec((26 * 4 + 1,), jnp.int32)
    program, _ = compile_kernel(target, train, *arrays, *batch, donated=len(arrays))
    assert program.temporary_bytes < 8 * MB


def test_float32_weights_on_a_16_bit_table_with_negative_padding(target):
    def weighted(table, indices, weights, implementation):
        options = {"mode": "sum", "skip_negative": True, "implementation": implementation}
        return jao.embedding_bag(table, indices, per_sample_weights=weights, **options)

    table, bags = spec((500_001, 128), jnp.bfloat16), (64, 64, 32)
    program, _ = compile_kernel(target, weighted, table, spec(bags, jnp.int32), spec(bags))
    assert program.temporary_bytes < 4 * MB


def sparse_gradient(mode, *operands, implementation):
    options = {"mode": mode, "scale_grad_by_freq": mode == "mean", "implementation": implementation}
    return jao.embedding_bag_sparse_grad(*operands, **options)


@pytest.mark.parametrize(
    ("mode", "width", "dtype"), [("max", 512, jnp.bfloat16), ("mean", 16, jnp.float32)]
)
def test_bag_gradient(target, mode, width, dtype):
    if not target.is_gpu:
        pytest.skip("only a GPU has this kernel")
    operands = spec((64, width), dtype), spec((10**8, width), dtype), spec((64, 32), jnp.int32)
    program, tiling = compile_kernel(target, functools.partial(sparse_gradient, mode), *operands)
    # Without atomics, the order of each sum is fixed.
    assert not any(re.search(r"\b(atom|red)\.", ptx) for ptx in program.ptx)
    assert program.temporary_bytes < 4 * MB  # An integer for each row would be 382 MB.
    first_pass, last_pass = program.sass_of("segments")
    for loop in map(loop_over_rows, (first_pass, last_pass)):
        assert not loop.matching("BAR")
        assert len(loop.matching(r"LDG\.E\.128")) >= tiling.rows_in_flight
        assert len(loop.matching(r"STG\.E\.(64|128)")) >= tiling.rows_in_flight
    assert_in_flight(program, 128 * 16 * tiling.rows_in_flight)


def test_the_sparse_gradient_in_xla_needs_no_array_of_the_tables_size(target):
    function = functools.partial(sparse_gradient, "mean", implementation="xla")
    program = target.compile(function, spec((64, 3)), spec((10**8, 3)), spec((64, 32), jnp.int32))
    assert program.temporary_bytes < 4 * MB


@pytest.mark.parametrize(
    "operands",
    [
        bag_operands("mean", (5, 128), jnp.bfloat16, positions=40, bags=3),
        bag_operands("mean", (1, 128), jnp.float32, positions=1, bags=1),
    ],
    ids=["small", "one element"],
)
def test_bag_of_other_sizes(target, operands):
    program, _ = compile_kernel(target, functools.partial(bag, "mean"), *operands)
    assert program.temporary_bytes < 16 * MB


@pytest.mark.parametrize("width", [128, 101])
def test_a_training_step_with_the_automatic_choice(target, width):
    def step(table, indices, offsets, weights):
        def loss(table, weights):
            return jao.elewise.sin(
                bag("sum", table, indices, offsets, weights, implementation=None)
            )

        return jax.grad(lambda *x: loss(*x).sum(), (0, 1))(table, weights)

    operands = bag_operands("sum", (100_000, width), jnp.float32, positions=64, bags=8)
    chosen = jao.explain(step, *operands, device=target.name)[0].implementation
    uses_kernel = target.is_gpu and width == 128  # The TPU kernel runs only when it is requested.
    assert chosen == (target.kernel if uses_kernel else "xla")
    assert (target.custom_call in target.compile(step, *operands).text) == uses_kernel


def test_no_kernel_gets_a_pointer_into_a_larger_array(target):
    """Both slices start 64 bytes into their arrays, and Mosaic needs an alignment of 256."""
    if not target.is_gpu:
        pytest.skip("about a GPU")

    def sliced(table, indices, into, implementation):
        y = jao.embedding_bag(table[1:], indices, implementation=implementation)
        return jax.lax.dynamic_update_slice(into * 2, y, (1, 0))

    operands = spec((1001, 16)), spec((4, 2), jnp.int32), spec((9, 16))
    program, _ = compile_kernel(target, sliced, *operands)
    assert "mosaic_gpu" in program.text.partition("\nENTRY ")[2]
    assert "dynamic-slice-fusion" not in program.text


def test_kernels_in_64_bit_mode(target, x64):
    x = spec((4099, 384))
    compile_kernel(target, functools.partial(bag, "mean"), x, spec((64, 5), jnp.int64))
    compile_kernel(target, jao.tensor_equal, x, x)
    compile_kernel(target, jao.elewise.sin, spec((4099,)))

    def write(keys, slots, implementation):
        return jao.IndexerCache.empty(4, 64, 128).write(keys, slots, implementation=implementation)

    compile_kernel(target, write, spec((70, 128)), spec((70,), jnp.int64))
