"""The CPU kernels among threads, devices and processes."""

import concurrent.futures
import functools
import os
import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ascend_ops as jao
from jax_ascend_ops.pallas.backends.cpu import ffi, launch, primitives
from jax_ascend_ops.pallas.backends.cpu.launch import Stage
from tests.bag import oracle as bag_oracle
from tests.pallas.cpu_support import run_python
from tests.support import assert_matches, cpu_kernels, spec, tiled

pytestmark = cpu_kernels
on_linux_only = pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_call_frame_is_laid_out_as_in_jaxlibs_header(tmp_path):
    major, minor = ffi.KNOWN_VERSIONS[-1]
    facts = [
        f"XLA_FFI_API_MAJOR == {major} && XLA_FFI_API_MINOR <= {minor}",
        f"XLA_FFI_Extension_Metadata == {ffi.METADATA_EXTENSION}",
        f"XLA_FFI_Error_Code_OUT_OF_RANGE == {ffi.OUT_OF_RANGE}",
        f"XLA_FFI_Error_Code_RESOURCE_EXHAUSTED == {ffi.RESOURCE_EXHAUSTED}",
    ]
    for name, structure in ffi.STRUCTURES.items():
        for field in (field for field, _ in structure._fields_ if not field.startswith("_")):
            is_inherited = name == "Metadata_Extension" and field != "metadata"
            member = f"extension_base.{field}" if is_inherited else field
            facts.append(f"offsetof(XLA_FFI_{name}, {member}) == {ffi.offset(f'{name}.{field}')}")
            size = getattr(structure, field).size
            facts.append(f"sizeof(((XLA_FFI_{name} *)0)->{member}) == {size}")
        if name.endswith("_Args"):  # which the runtime fills in, so it must know all of them
            facts.append(f"sizeof(XLA_FFI_{name}) == {ffi.size(name)}")
    source = tmp_path / "layout.c"
    assertions = [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    source.write_text("\n".join([f'#include "{ffi.header()}"', *assertions]))
    done = subprocess.run(["cc", "-fsyntax-only", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_each_block_runs_once_and_after_the_whole_stage_before():
    size, rounds = 64, 40

    def rotate(block, counts_ref):
        """Each round adds one to what another block wrote in the round before."""
        number, cell = lax.div(block, size), lax.rem(block, size)
        counts_ref[(number + 1) & 1, cell] = counts_ref[number & 1, size - 1 - cell] + 1

    @jax.jit
    def call(counts):
        stages = [Stage(rotate, range(n * size, (n + 1) * size)) for n in range(rounds)]
        return launch.launch(stages, name="k", threads=8, in_place=[counts])[0][0]

    counts = jnp.arange(2 * size).reshape(2, size)
    for _ in range(200):
        assert call(counts).tolist() == list(range(rounds, rounds + size))


@pytest.mark.parametrize("threads", [1, 8])
def test_skipping_stops_every_thread(threads):
    def mark(block, ran_ref):
        ran_ref[block] = jnp.bool_(True)
        # From block 10 on, whichever block a thread has already claimed is its last.
        lax.cond(block >= 10, primitives.skip_remaining_blocks, lambda: None)

    call = functools.partial(launch.launch, [Stage(mark, range(10_000))], name="k", threads=threads)
    (ran,) = jax.jit(lambda ran: call(in_place=[ran]))(np.zeros(10_000, bool))
    assert ran[:11].all()
    assert not ran[10 + threads :].any()


def draw_bags(seed, bags=64):
    """Whole numbers, whose sums are exact in any order."""
    rng = np.random.default_rng(seed)
    return np.float32(rng.integers(-9, 9, (50, 24))), rng.integers(0, 50, (bags, 9), np.int32)


THREADED = tiled("pallas_cpu", threads=8, bags_per_block=1)


def test_shard_map_over_four_devices_with_a_collective():
    def total(table, indices):
        y = jao.embedding_bag(table, indices, mode="sum", implementation=THREADED)
        return lax.psum(y.sum(), "x"), y

    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
    mapped = jax.shard_map(total, mesh=mesh, in_specs=(P(), P("x")), out_specs=(P(), P("x")))
    step = jax.jit(jax.value_and_grad(mapped, has_aux=True))
    assert "jax_ascend_ops_bag_dense_gradient" in step.lower(*draw_bags(0)).as_text()
    for seed in range(50):
        table, indices = draw_bags(seed)
        (loss, y), gradient = step(table, indices)
        assert_matches((loss, y), (table[indices].sum(), table[indices].sum(1)))
        expected = bag_oracle.gradients(np.ones(y.shape), table, indices, mode="sum")[0]
        assert_matches(gradient, np.float32(expected))


def test_many_python_threads_compile_and_call_at_once():
    def work(number):
        table, indices = draw_bags(number, bags=100 + number % 4)
        bag = jax.jit(functools.partial(jao.embedding_bag, mode="sum", implementation=THREADED))
        return all(np.array_equal(bag(table, indices), table[indices].sum(1)) for _ in range(100))

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert all(pool.map(work, range(16)))


EVERY_KERNEL = """
    import hashlib, os
    if sys.argv[1] == "1":
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    rng = np.random.default_rng(0)
    table, cotangent = rng.standard_normal((2, 3000, 32), np.float32)
    table[::7] *= 1e-39  # every thread must treat subnormals alike
    indices = np.int32(3000 ** rng.random(100_000))
    offsets = np.int32([0, *np.sort(rng.integers(50_000, 100_000, 2999))])
    scales = rng.standard_normal(100_000, np.float32)

    @jax.jit
    def everything(table, scales, cotangent, indices, offsets):
        def bag(table, scales):
            return jao.embedding_bag(table, indices, offsets, mode="sum", per_sample_weights=scales)

        y, pull_back = jax.vjp(bag, table, scales)
        sparse = jao.embedding_bag_sparse_grad(cotangent, table, indices, offsets)
        cache = jao.IndexerCache.empty(50, 64, 32).write(table, jnp.arange(3000))
        others = jao.elewise.sin(table), jao.elewise.dynamic_quant(table), jao.tensor_equal(y, y)
        return y, pull_back(cotangent), sparse, cache, others

    arrays = table, scales, cotangent, indices, offsets
    assert {call.implementation for call in jao.explain(everything, *arrays)} == {"pallas_cpu"}
    for _ in range(5):
        leaves = jax.tree.leaves(everything(*arrays))
        print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in leaves)).hexdigest())
"""


@on_linux_only
@pytest.mark.thorough
def test_results_are_the_same_on_one_core_and_on_any_number_of_threads():
    outputs = [run_python(EVERY_KERNEL, threads, PJRT_NPROC=threads) for threads in "137"]
    assert len({digest for output in outputs for digest in output.split()}) == 1


@on_linux_only
@pytest.mark.thorough
@pytest.mark.parametrize(("asked", "expected"), [(1, 1), (3, 3), (100, 5)])
def test_it_uses_as_many_of_xlas_threads_as_it_asks_for(asked, expected):
    script = """
        import pathlib
        from jax_ascend_ops.core.operator import Request

        def busy_nanoseconds():
            tasks = pathlib.Path("/proc/self/task").iterdir()
            return {t.name: int((t / "schedstat").read_text().split()[0]) for t in tasks}

        request = Request("pallas_cpu", (("threads", int(sys.argv[1])), ("block", 4096)))
        x = jnp.full(2**26, 1e30)
        sin = jax.jit(lambda x: jao.elewise.sin(x, implementation=request)).lower(x).compile()
        sin(x).block_until_ready()  # The first call's page faults would burden one thread.
        before = busy_nanoseconds()
        sin(x).block_until_ready()
        after = busy_nanoseconds()
        spent = [after[task] - before[task] for task in before.keys() & after.keys()]
        print(after.keys() <= before.keys(), sum(time > max(spent) / 20 for time in spent))
    """
    assert run_python(script, asked, PJRT_NPROC="5") == f"True {expected}"


@pytest.mark.thorough
def test_the_persistent_compilation_cache_serves_a_second_process(tmp_path):
    script = """
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        table = np.arange(12, dtype=np.float32).reshape(6, 2)
        y = jao.embedding_bag(table, [1, 5, 2], [0, 2], mode="sum", implementation="pallas_cpu")
        print(y.tolist(), events.count("/jax/compilation_cache/cache_hits"))
    """
    outputs = [run_python(script, tmp_path) for _ in range(2)]
    assert outputs == [f"[[12.0, 14.0], [4.0, 5.0]] {hits}" for hits in (0, 1)]


@on_linux_only
@pytest.mark.thorough
def test_memory_stays_flat_over_20000_calls():
    script = """
        import os
        from jax_ascend_ops.core.operator import Request

        request = Request("pallas_cpu", (("threads", 4), ("block", 64)))
        equal = jax.jit(lambda x: jao.tensor_equal(x, x, implementation=request))
        x, resident = jnp.ones(1024), []
        for calls in (5_000, 20_000):
            assert all(equal(x) for _ in range(calls))
            resident.append(int(open("/proc/self/statm").read().split()[1]))
        print((resident[1] - resident[0]) * os.sysconf("SC_PAGE_SIZE"))
    """
    assert int(run_python(script, PJRT_NPROC="4")) < 20_000 * 32  # a job that leaked has 64 bytes


@pytest.mark.thorough
def test_with_the_switch_off_a_saved_executable_loads_in_another_process(tmp_path):
    save = """
        import pathlib, pickle
        from jax.experimental.serialize_executable import serialize

        program = jax.jit(jao.embedding_bag)
        for enabled in (True, False):
            jao.use_cpu_kernels(enabled)
            compiled = program.lower(np.ones((3, 2), np.float32), np.int32([[0, 2]])).compile()
            pathlib.Path(sys.argv[1], str(enabled)).write_bytes(pickle.dumps(serialize(compiled)))
    """
    load = """
        import pathlib, pickle
        from jax.experimental.serialize_executable import deserialize_and_load

        for enabled in (False, True):
            saved = pickle.loads(pathlib.Path(sys.argv[1], str(enabled)).read_bytes())
            try:
                program = deserialize_and_load(*saved)
                print(program(np.float32([[1, 2], [9, 9], [3, 4]]), np.int32([[0, 2]])).tolist())
            except jax.errors.JaxRuntimeError as error:
                print(error)
    """
    run_python(save, tmp_path)
    without_kernel, with_kernel = run_python(load, tmp_path).split("\n", 1)
    assert without_kernel == "[[2.0, 3.0]]"
    assert "jax_ascend_ops_bag_" in with_kernel


@pytest.mark.thorough
def test_llvmlite_is_loaded_only_for_a_kernel_and_may_be_missing():
    script = """
        x = np.zeros(512, np.float32)
        jao.elewise.add(x, x), jao.elewise.cos(x, implementation="xla")
        assert "llvmlite" not in sys.modules
        sys.modules["llvmlite"] = None
        print(jao.elewise.cos(x).sum(), jao.explain(jao.elewise.cos, x)[0].declined["pallas_cpu"])
    """
    assert re.match("512.0 the CPU kernels need llvmlite, which cannot be", run_python(script))


@pytest.mark.thorough
@pytest.mark.parametrize("order", ["numba ours numba", "ours numba ours"])
@pytest.mark.needs_package("numba")
def test_beside_numba_in_either_order(order):
    script = """
        for size, library in enumerate(sys.argv[1].split(), 500):
            if library == "numba":
                import numba
                assert numba.njit(lambda x: np.cos(x).sum())(np.zeros(size)) == size
            else:
                assert jao.elewise.cos(np.zeros(size), implementation="pallas_cpu").sum() == size
        print("done")
    """
    assert run_python(script, order) == "done"


def test_a_large_fresh_result_asks_for_huge_pages_and_a_donated_cache_does_not():
    def text_of(function, *operands):
        programs = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launch.native, "register", lambda p, _: programs.append(p.text) or "k")
            jax.jit(function).lower(*operands)
        return "".join(programs)

    request, cache = (
        "call void @request_huge_pages",
        jax.eval_shape(lambda: jao.IndexerCache.empty(2**14, 64, 128)),
    )
    assert request in text_of(jao.elewise.sin, spec((2**24 + 3,)))
    written = text_of(jao.IndexerCache.write, cache, spec((3, 128)), spec((3,), jnp.int32))
    assert "@handler" in written
    assert request not in written
