"""jax.export over symbolic extents, for three platforms in one artifact."""

import functools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.core.programs import PROGRAMS
from tests.support import ROOT, assert_matches, on_cpu_only, spec

SIZES = [
    {"v": 1, "n": 1, "b": 1, "t": 1, "k": 1},
    {"v": 12, "n": 700, "b": 5, "t": 11, "k": 3},
]

# A process in which importing the package would fail.
LOADER = """
import pickle, sys
sys.modules["jax_ascend_ops"] = None
import jax
artifacts = pickle.load(sys.stdin.buffer)
results = [
    [jax.device_get(jax.export.deserialize(data).call(*arrays)) for arrays in inputs]
    for data, inputs in artifacts
]
pickle.dump(results, sys.stdout.buffer)
"""


def export(function, *operands):
    return jax.export.export(jax.jit(function), platforms=["cpu", "cuda", "tpu"])(*operands)


def serialised(program):
    scope = jax.export.SymbolicScope()
    operands = [
        spec(jax.export.symbolic_shape(shape, scope=scope), x.dtype)
        for (shape, _), x in zip(program.arrays, program.draw(**SIZES[0]), strict=True)
    ]
    return export(program.function, *operands).serialize()


@pytest.mark.parametrize("first", range(4))
@pytest.mark.thorough
def test_another_process_runs_one_export_at_several_sizes(first, tmp_path):
    programs = list(PROGRAMS.values())[first::4]
    jobs = [(serialised(each), [each.draw(**sizes) for sizes in SIZES]) for each in programs]
    command = [sys.executable, "-I", "-c", LOADER]
    done = subprocess.run(command, input=pickle.dumps(jobs), capture_output=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr.decode()
    for program, (_, inputs), results in zip(
        programs, jobs, pickle.loads(done.stdout), strict=True
    ):
        for arrays, got in zip(inputs, results, strict=True):
            program.assert_right(got, arrays)


@pytest.mark.parametrize("name", ["bag mean, ragged", "write, mode 1", "top k", "fuse"])
@pytest.mark.thorough
def test_an_export_at_a_size_that_it_has_not_seen(name):
    program = PROGRAMS[name]
    arrays = program.draw(**SIZES[1])
    program.assert_right(jax.export.deserialize(serialised(program)).call(*arrays), arrays)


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
def test_our_own_types_are_serialised(released):
    data = (ROOT / "tests/data/export_v1.bin").read_bytes() if released else export_decode_step()
    x = np.float32([[2], [-8], [4]]).repeat(32, 1)
    loaded = jax.export.deserialize(bytearray(data))
    cache, result = loaded.call(empty_cache(3), x, np.int32([11, 0, 5]))
    assert (cache.num_blocks, cache.element_format) == (3, "hifloat8")
    assert_matches(cache.read([0, 5, 1]), np.float32([[-8], [4], [0]]).repeat(32, 1))
    assert_matches((result.y, result.bag_size), (x[:1], np.int32([2])))


@on_cpu_only
@pytest.mark.parametrize("width", ["128", "d"])
@pytest.mark.parametrize("lists", [["n", "b"], ["b, l"]], ids=["ragged", "2-D"])
def test_the_exported_bag_keeps_its_bound_on_temporaries(lists, width):
    scope, sizes = jax.export.SymbolicScope(), {"n": (131_072,), "b": (4096,), "b, l": (4096, 32)}
    shape = functools.partial(jax.export.symbolic_shape, scope=scope)
    symbolic = spec(shape(f"v, {width}")), *(spec(shape(each), jnp.int32) for each in lists)
    static = spec((500_000, 128)), *(spec(sizes[each], jnp.int32) for each in lists)
    compiled = jax.jit(export(jao.embedding_bag, *symbolic).call).lower(*static).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16e6
