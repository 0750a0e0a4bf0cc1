"""Building the CPU kernels for other processors, and declining where they cannot run."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core.choice import choose
from jax_ascend_ops.core.device import NAMED_DEVICES
from jax_ascend_ops.core.dispatch import operator_p
from jax_ascend_ops.core.explain import equations_of
from jax_ascend_ops.pallas.backends.cpu import ffi, host, launch, native, runtime
from jax_ascend_ops.pallas.backends.cpu.host import Processor
from jax_ascend_ops.pallas.backends.cpu.ir import DTYPES
from tests.pallas import test_cpu_primitives
from tests.support import cpu_kernels, spec, tiled

pytestmark = cpu_kernels

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# Each with its prefetch instruction, and a register of its full width.
PROCESSORS = {
    "AVX2": (Processor(X86, "haswell"), "prefetcht0", "%ymm"),
    "AVX-512": (Processor(X86, "skylake-avx512"), "prefetcht0", "%zmm"),
    "AArch64": (Processor(ARM, "generic"), "prfm", r"\.(4s|8h)"),
    "Apple": (Processor("arm64-apple-darwin", "apple-m1"), "prfm", r"\.(4s|8h)"),
}


def programs_in(function, *operands):
    """The LLVM modules of the kernels that the automatic choice gives `function`."""
    for equation in equations_of(jax.make_jaxpr(function)(*operands).jaxpr):
        if equation.primitive is operator_p:
            call = equation.params["call"]
            chosen = choose(call, NAMED_DEVICES["cpu"]).function
            yield from programs_in(chosen, *call.array_types)
        elif equation.primitive is launch.kernel_p:
            yield equation.params["program"]


@functools.cache
def real_programs():
    def every_kernel(table, indices, offsets, scales, keys):
        def bag(table, scales):
            return jao.embedding_bag(table, indices, offsets, mode="sum", per_sample_weights=scales)

        y, pull_back = jax.vjp(bag, table, scales)
        sparse = jao.embedding_bag_sparse_grad(y, table, indices, offsets, mode="max")
        cache = jao.IndexerCache.empty(1024, 64, 128, quant_mode=3).write(keys, offsets)
        elementwise = jao.elewise.sin(y), jao.elewise.cos(keys), jao.elewise.dynamic_quant(keys)
        q, latent = jnp.resize(keys, (8, 1, 64, 576)), jao.LatentCache.empty(1024, 64)
        blocks = offsets.reshape(8, -1)
        best = jao.lightning_indexer(
            q[..., :128], q[..., 0], cache, blocks, blocks[:, 0], top_k=2048
        )
        attend = functools.partial(
            jao.sparse_attention, scale=0.1, value_dim=512, block_table=blocks
        )
        stored = jnp.resize(table, (1024, 64, 1, 576))
        out, pull_back_out = jax.vjp(lambda q, k: attend(q, k, None, best), q, stored)
        attention = attend(q, latent, None, best), pull_back_out(out)
        codes = elementwise[2][0]
        gelu = jao.fuse(lambda x: jax.nn.gelu(x @ x.T), implementation="pallas_cpu")(keys)
        layers = gelu, jao.matmul(codes, codes, transpose_x2=True, implementation="pallas_cpu")
        return pull_back(y), sparse, cache, elementwise, jao.tensor_equal(y, y), attention, layers

    lists = spec((131072,), jnp.int32), spec((4096,), jnp.int32), spec((131072,), jnp.float16)
    operands = spec((500_000, 128), jnp.float16), *lists, spec((4096, 128), jnp.bfloat16)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch.settings, "checked", False)
        return list(dict.fromkeys(programs_in(every_kernel, *operands)))


def called_functions(assembly):
    return set(re.findall(r"^\s+(?:callq|bl|jmp|b)\s+_?([a-z_]\w+)", assembly, re.MULTILINE))


def assert_needs_no_library(assembly):
    unknown = called_functions(assembly) - {*runtime.EXPORTS, *runtime.C_FUNCTIONS}
    assert not {name for name in unknown if not re.search(f"^_?{name}:", assembly, re.MULTILINE)}


@pytest.mark.thorough
@pytest.mark.parametrize("name", PROCESSORS)
def test_every_kernel_compiles_at_a_real_size(name):
    processor, prefetch, register = PROCESSORS[name]
    assert len({program.name for program in real_programs()}) == 14
    assembly = native.machine_code(runtime.module_text(), processor, as_assembly=True)
    assert "sched_yield" in called_functions(assembly)
    assert_needs_no_library(assembly)
    for program in real_programs():
        assembly = native.machine_code(program.text, processor, as_assembly=True)
        assert_needs_no_library(assembly)
        assert re.search(register, assembly) or program.name == "bag_bounds", program.name
        is_sequential = program.name in ("bag_bounds", "map", "search", "top_k")
        assert (prefetch in assembly) != is_sequential
        assert name != "AVX2" or "%zmm" not in assembly


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["AVX2", "AArch64"])
@pytest.mark.usefixtures("x64")
def test_no_primitive_needs_a_library(name):
    def kernel(*operands):
        def body(block, input_refs, output_refs):
            results = test_cpu_primitives.elementwise_results(*(ref[...] for ref in input_refs))
            jax.tree.map(lambda ref, x: ref.set(x), output_refs, results)

        outputs = [jax.eval_shape(test_cpu_primitives.elementwise_results, *operands)]
        stages = [launch.Stage(body, range(1))]
        return launch.launch(stages, name="k", threads=1, inputs=[operands], outputs=outputs)

    for dtype in DTYPES:
        (program,) = programs_in(kernel, *[spec((4,), dtype)] * 3, spec((4,), jnp.int32))
        assert_needs_no_library(
            native.machine_code(program.text, PROCESSORS[name][0], as_assembly=True)
        )


def matmul_assembly(processor, function, *operands):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch.settings, "checked", False)
        (program,) = programs_in(function, *operands)
    return native.machine_code(program.text, processor, as_assembly=True)


def innermost_loops(assembly):
    """The code from each label to a jump back to it, with no other label between."""
    return [body for _, body in re.findall(r"(\.LBB\w+):((?:\n\t.*)*?)\n\tj\w+\t\1\n", assembly)]


AVX512_VNNI = "+avx512f,+avx512vl,+avx512vnni"


@pytest.mark.parametrize(
    ("name", "features", "register", "sums"),
    [
        ("cascadelake", AVX512_VNNI, "zmm", 24),
        ("znver4", AVX512_VNNI, "zmm", 24),
        ("alderlake", "+avxvnni", "ymm", 12),
        ("haswell", "+avx2", None, 0),
    ],
    ids=["cascadelake", "znver4", "alderlake", "haswell"],
)
def test_int8_sums_stay_in_registers_with_vnni(monkeypatch, name, features, register, sums):
    if name == "znver4" and host.llvm().llvm_version_info < (16,):
        pytest.skip("LLVM knows Zen 4 from version 16")
    processor = Processor(X86, name, features)
    monkeypatch.setattr(host, "has_512_bit_vectors", lambda: register == "zmm")
    request = tiled("pallas_cpu", int8_terms=4)
    operands = spec((512, 2048), np.int8), spec((2048, 2048), np.int8)
    assembly = matmul_assembly(
        processor, functools.partial(jao.matmul, implementation=request), *operands
    )
    assert_needs_no_library(assembly)
    assert ("vpdpbusd" in assembly) == bool(sums)
    if sums:
        loop = max(innermost_loops(assembly), key=lambda loop: loop.count("vpdpbusd"))
        unsigned, totals = zip(*re.findall(r"vpdpbusd\t.*, (%\w+), (%\w+)", loop), strict=True)
        assert len({each for each in totals if register in each}) == sums
        # The instruction's middle operand is the unsigned one, which must be a word of x1.
        assert set(unsigned) == set(re.findall(r"broadcast\w+\t.*, (%\w+)", loop))
        assert not re.search(r"\(%r[sb]p\)|\t%[xyz]mm\d+, .*\)$", loop, re.MULTILINE)


def test_a_cube_written_with_pow_is_only_multiplied():
    def assembly(exponent):
        fused = jao.fuse(lambda x: (x @ x) ** exponent, implementation="pallas_cpu")
        return matmul_assembly(PROCESSORS["AVX2"][0], fused, spec((16, 16)))

    assert ["vdivps" in assembly(exponent) for exponent in (3.0, 3.5)] == [False, True]


@pytest.fixture
def patch(monkeypatch):
    """Lets a test pose as another machine."""

    def forget():
        host.unsupported_reason.cache_clear()
        ffi.unsupported_version_reason.cache_clear()

    forget()
    yield monkeypatch.setattr
    forget()


def assert_declined(reason):
    x = np.zeros(300 + len(reason), np.float32)  # a shape that JAX has not compiled for
    (call,) = jao.explain(jao.elewise.cos, x)
    assert call.implementation == "xla"
    assert re.search(reason, call.declined["pallas_cpu"])
    assert "custom_call @jax_ascend_ops" not in jax.jit(jao.elewise.cos).lower(x).as_text()
    assert (jao.elewise.cos(x) == 1).all()
    with pytest.raises(jao.UnsupportedError, match=reason):
        jao.elewise.cos(x, implementation="pallas_cpu")


@pytest.mark.parametrize(("major", "minor"), [(0, 2), (0, 99), (1, 3)])
def test_an_unknown_ffi_version(patch, tmp_path, major, minor):
    header = tmp_path / "c_api.h"
    header.write_text(f"#define XLA_FFI_API_MAJOR {major}\n#define XLA_FFI_API_MINOR {minor}\n")
    patch(ffi, "header", lambda: header)
    assert_declined(f"has FFI version {major}.{minor}, and the CPU kernels know 0.3 to")


def test_a_missing_ffi_header(patch, tmp_path):
    patch(ffi, "header", lambda: tmp_path / "c_api.h")
    assert_declined("FFI version is unknown")


def test_a_processor_without_avx2(patch):
    patch(host.platform, "machine", lambda: "x86_64")
    patch(host, "processor", lambda: Processor(X86, "ivybridge", "+avx,-avx2,+f16c"))
    assert_declined("need AVX2, which this processor lacks")


def test_an_unknown_architecture(patch):
    patch(host.platform, "machine", lambda: "ppc64le")
    assert_declined("need Linux or macOS on x86-64 or AArch64; this is .* on ppc64le")


def test_an_old_llvmlite(patch):
    patch("llvmlite.__version__", "0.43.0")
    assert_declined("need llvmlite 0.44 or later")


def test_on_an_untested_architecture_kernels_run_only_by_name(patch):
    patch(host.platform, "machine", lambda: "aarch64")
    (call,) = jao.explain(jao.elewise.sin, spec((512,)))
    assert "have not been tested on" in call.declined["pallas_cpu"]
    named = functools.partial(jao.elewise.sin, implementation="pallas_cpu")
    assert jao.explain(named, spec((512,)))[0].implementation == "pallas_cpu"
