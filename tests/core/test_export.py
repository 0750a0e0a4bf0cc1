"""`jax.export` with symbolic extents, for three platforms in one artifact."""

import functools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.core.operators import FAMILIES
from tests.core.programs import Sizes
from tests.support import ROOT, assert_matches, on_cpu_only, spec

SMALLEST = Sizes(rows=1, count=1, batch=1, length=1, width=1)
LARGER = Sizes(rows=12, count=700, batch=5, length=11, width=3)

# Runs serialised exports on lists of arrays, in a process that cannot import this package.
LOADER = """
import pickle, sys
sys.modules["jax_ascend_ops"] = None
import jax
results = [
    [jax.device_get(jax.export.deserialize(data).call(*arrays)) for arrays in inputs]
    for data, inputs in pickle.load(sys.stdin.buffer)
]
pickle.dump(results, sys.stdout.buffer)
"""


def export(function, *operands, platforms=("cpu", "cuda", "tpu")):
    return jax.export.export(jax.jit(function), platforms=platforms)(*operands)


def serialise(program):
    """The program's export, with every extent of `Sizes` symbolic."""
    sizes = Sizes(*jax.export.symbolic_shape(", ".join(Sizes._fields)))
    types = [spec(operand.shape, operand.dtype) for operand in program.operands(sizes)]
    return export(program.function, *types).serialize()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.thorough
def test_a_process_without_the_package_runs_each_export_at_two_sizes(family, tmp_path):
    """A whole family shares the process, because starting one takes longer than most programs."""
    programs = [program for operator in FAMILIES[family] for program in operator.programs]
    inputs = [[program.arrays(SMALLEST), program.arrays(LARGER)] for program in programs]
    jobs = pickle.dumps(list(zip(map(serialise, programs), inputs, strict=True)))
    command = [sys.executable, "-I", "-c", LOADER]
    process = subprocess.run(command, input=jobs, capture_output=True, cwd=tmp_path)
    assert process.returncode == 0, process.stderr.decode()
    outputs = pickle.loads(process.stdout)
    for program, at_each_size, results_at_each_size in zip(programs, inputs, outputs, strict=True):
        for arrays, results in zip(at_each_size, results_at_each_size, strict=True):
            try:
                program.assert_correct(results, arrays)
            except AssertionError as error:
                error.add_note(f"in {program.name}, with shapes {[x.shape for x in arrays]}")
                raise


@pytest.mark.parametrize(
    "program", [operators[0].programs[0] for operators in FAMILIES.values()], ids=lambda p: p.name
)
@pytest.mark.thorough
def test_the_exporting_process_runs_an_export(program):
    arrays = program.arrays(LARGER)
    program.assert_correct(jax.export.deserialize(serialise(program)).call(*arrays), arrays)


def decode_step(cache, x, slots):
    cache = cache.write(x, slots)
    return cache, jao.embedding_bag_with_aux(cache.read(slots), jnp.int32([[0, 1]]), mode="max")


def empty_cache(blocks):
    return jao.IndexerCache.empty(blocks, 4, 32, quant_mode=2, x_scale=0.5)


def export_decode_step():
    blocks, tokens = jax.export.symbolic_shape("blocks, tokens")
    cache = jax.eval_shape(functools.partial(empty_cache, blocks))
    return export(decode_step, cache, spec((tokens, 32)), spec((tokens,), jnp.int32)).serialize()


@pytest.mark.parametrize("released", [False, True])
def test_the_packages_own_types_are_serialised(released):
    """The stored export was made by an earlier release, and must still load."""
    data = (ROOT / "tests/data/export_v1.bin").read_bytes() if released else export_decode_step()
    x = np.float32([[2], [-8], [4]]).repeat(32, 1)
    loaded = jax.export.deserialize(bytearray(data))
    cache, result = loaded.call(empty_cache(3), x, np.int32([11, 0, 5]))
    assert (cache.num_blocks, cache.element_format) == (3, "hifloat8")
    assert_matches(cache.read([0, 5, 1]), np.float32([[-8], [4], [0]]).repeat(32, 1))
    assert_matches((result.y, result.bag_size), (x[:1], np.int32([2])))


def call_with_a_symbolic_first_axis(function, *arrays):
    (first,) = jax.export.symbolic_shape("first")
    return export(function, *(spec((first, *x.shape[1:]), x.dtype) for x in arrays)).call(*arrays)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_table_with_symbolic_rows_is_quantised_and_read_back(bits):
    def round_trip(weight):
        table = jao.QuantizedTable.quantize(weight, bits)
        return table.to_torch(), table.dequantize()

    weight = np.float32([[-3, 2 * (2**bits - 1) - 3]])  # The scale is 2 and the bias -3.
    data, values = call_with_a_symbolic_first_axis(round_trip, weight)
    codes, dtype = ([0, 255], "f4") if bits == 8 else ([0xF0], "f2")
    assert data.tolist() == [codes + np.array([2, -3], dtype).view("u1").tolist()]
    assert_matches(values, weight)


def test_a_symbolic_number_of_blocks_passes_through_vllms_layout():
    def round_trip(packed):
        cache = jao.IndexerCache.from_vllm(packed)
        return cache.to_vllm(), cache.to_arrays()[1]

    scales = np.float32([[[0.3]], [[-7e20]]])
    packed = np.concatenate([np.ones((2, 1, 128), "u1"), scales.view("u1")], 2)
    result = call_with_a_symbolic_first_axis(round_trip, packed)
    assert_matches(result, (packed, scales[..., None]))


def test_a_cache_of_fp4_dtype_is_written_with_symbolic_blocks():
    x = np.tile(np.float32([6, -0.5, 0, 3]), (1, 8))
    cache = np.full((2, 1, 1, 32), -1.5, np.float32)
    cache[..., ::2] = 4

    def write(cache, scales):
        return jao.indexer_quant_cache(cache, scales, x, np.int32([1]), quant_mode=3)[0]

    typed = cache.astype(jnp.float4_e2m1fn), np.ones((2, 1, 1, 1), jnp.float8_e8m0fnu)
    written = call_with_a_symbolic_first_axis(write, *typed)
    cache[1] = x
    assert_matches(np.asarray(written).astype("f4"), cache)


@on_cpu_only
@pytest.mark.parametrize("width", ["128", "d"])
@pytest.mark.parametrize("lists", [["n", "b"], ["b, l"]], ids=["ragged", "2-D"])
@pytest.mark.thorough
def test_the_exported_bag_keeps_its_bound_on_temporaries(lists, width):
    """Gathering all the rows at once would take 67 MB."""
    scope, sizes = jax.export.SymbolicScope(), {"n": (131_072,), "b": (4096,), "b, l": (4096, 32)}
    shape = functools.partial(jax.export.symbolic_shape, scope=scope)
    symbolic = spec(shape(f"v, {width}")), *(spec(shape(each), jnp.int32) for each in lists)
    static = spec((500_000, 128)), *(spec(sizes[each], jnp.int32) for each in lists)
    compiled = jax.jit(export(jao.embedding_bag, *symbolic).call).lower(*static).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16e6


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_an_export_for_the_cpu_holds_the_threading_attribute(platform):
    """docs/export.md says so."""
    rows, count, bags = jax.export.symbolic_shape("rows, count, bags")
    types = spec((rows, 128)), spec((count,), jnp.int32), spec((bags,), jnp.int32)
    module = export(jao.embedding_bag, *types, platforms=[platform]).mlir_module()
    assert ('xla_cpu_small_call = "false"' in module) == (platform == "cpu")
