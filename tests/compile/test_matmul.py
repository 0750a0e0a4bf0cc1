"""Compiles the matmul kernels with the real compilers. Nothing here is run."""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core.casts import cast_tile
from jax_ascend_ops.fusion.kernels import functions
from tests.compile.sass import Code
from tests.fusion import oracle
from tests.fusion.gpu_forms import E4M3, E5M2, INT8, Form
from tests.sampling import sample_product
from tests.support import spec, tiled

BF16 = jnp.bfloat16


@pytest.fixture
def compile_fused(target):
    def compile_fused(function, *operands, **knobs):
        """Returns the program and the kernel's tiling."""
        request = tiled(target.kernel, **knobs) if knobs else target.kernel
        fused = jao.fuse(function, template="UBFuse", implementation=request)
        plan = fused.plan(*operands, device=target.name)
        assert not plan.left_to_xla
        program = target.compile(fused, *operands)
        assert target.custom_call in program.text
        return program, plan.regions[0].tiling

    if target.is_gpu and target.name != "h100":
        pytest.skip("the kernel is for Hopper")
    return compile_fused


@pytest.fixture
def without_dumps(target, monkeypatch):
    """For a test that reads no machine code. This saves assembling it a second time."""
    monkeypatch.delenv("MOSAIC_GPU_DUMP_MLIR_PASSES", raising=False)
    monkeypatch.delenv("MOSAIC_GPU_DUMP_PTX", raising=False)


def assert_efficient(target, program, *, wgmmas_in_flight=1, stores_by_tma=True):
    """No large temporaries. On a GPU also no spills, pipelined wgmma, and stores only by TMA."""
    assert program.temporary_bytes < 2**20
    if target.is_gpu:
        assert program.spilled_bytes == 0
        # These are ptxas's warnings when it serialises wgmma, and when it drops setmaxnreg.
        assert "Performance Loss" not in program.assembler_report
        assert "ignored" not in program.assembler_report
        waits = re.findall(r"wgmma\.wait_group\.sync\.aligned (\d+)", program.ptx[0])
        assert max(map(int, waits)) == wgmmas_in_flight
        for instruction in ("wgmma.mma_async", "setmaxnreg.inc"):
            assert instruction in program.ptx[0]
        assert "cp.async.bulk.tensor" in program.ptx[0]
        assert bool(re.search(r"\bst\.global", program.ptx[0])) != stores_by_tma


def assert_strategy(program, strategy, tile, products=1):
    """With ping-pong, and only then, one consumer's epilogue overlaps the other's products.

    For that a consumer multiplies a whole tile by itself, waits for its turn ahead of the loop
    along K, and passes the turn on before it even waits for its last products.
    """
    (code,) = program.sass_of("matmul")
    # A wait that fails sleeps at the end of the code, and its branch back only looks like a loop.
    loops = [loop for loop in code.loops if loop.matching(".GMMA") and not loop.matching("NANO")]
    k_loop, tile_loop = loops[0], loops[-1]
    start = next(at for at, each in enumerate(tile_loop) if each is k_loop[0])
    before = Code(tile_loop[:start])
    after = Code(tile_loop[start + len(k_loop) :]).matching("SYNCS|WARPGROUP.DEPBAR|STS")

    shapes = (each.opcode.split(".")[1].split("x") for each in k_loop.matching(".GMMA"))
    multiply_adds = sum(math.prod(map(int, shape)) for shape in shapes)
    is_ping_pong = strategy == "ping_pong"
    assert multiply_adds * (1 if is_ping_pong else 2) == products * math.prod(tile)
    assert len(before.matching("SYNCS.PHASECHK")) == is_ping_pong
    assert after[0].opcode.startswith("SYNCS.ARRIVE") == is_ping_pong


# The size M = N, the size K, and a function of the product y, a matrix c and a bias.
USUAL_EPILOGUES = {
    "none": (4096, 4096, lambda y, c, bias: y),
    "swiglu, (y + c) * c": (8192, 512, lambda y, c, bias: (jax.nn.silu(y) * c + c) * c),
    "bias, exact gelu": (8192, 512, lambda y, c, bias: jax.nn.gelu(y + bias, approximate=False)),
    "bias, tanh gelu, and y": (8192, 512, lambda y, c, bias: (jax.nn.gelu(y + bias), y)),
}


@pytest.mark.parametrize(("n", "k", "epilogue"), USUAL_EPILOGUES.values(), ids=USUAL_EPILOGUES)
def test_usual_epilogues(target, compile_fused, n, k, epilogue):
    operands = (spec(shape, BF16) for shape in [(n, k), (k, n), (n, n), (n,)])
    program, _ = compile_fused(lambda a, b, *rest: epilogue(a @ b, *rest), *operands)
    assert_efficient(target, program)
    if target.is_gpu and k == 512:
        assert_strategy(program, "ping_pong", (128, 128, 64))
    elif target.is_gpu:
        assert_strategy(program, "cooperative", (128, 256, 64))


def scaled_activation(sums, column, row, *matrix):
    """Row and column scales, a bias if there is one, and SiLU, which gates a second product."""
    y, *gated = (cast_tile(x, jnp.float32) * column * cast_tile(row, jnp.float32) for x in sums)
    y = sum((cast_tile(x, jnp.float32) for x in matrix), y)
    return [functools.reduce(jnp.multiply, gated, y * functions.logistic(y)).astype(BF16)]


# For each form, its instruction and how many of them stay in flight while the next stage arrives.
# None does for FP8, since each stage's sums are promoted to float32.
HOPPER_FORMS = {
    Form(4096, 11008, 4096, layout="kn", columns=(0, 11008)): ("k16.f32.bf16", 2),
    Form(4096, 4096, 4096, INT8): ("k32.s32.s8.s8", 1),
    Form(4096, 4096, 4096, INT8, columns=(0, 0)): ("k32.s32.s8.s8", 2),
    Form(4096, 4096, 4096, E5M2): ("k32.f32.e5m2.e5m2", 0),
    Form(4096, 4096, 4096, E4M3, columns=(0, 4096)): ("k32.f32.e4m3.e4m3", 0),
    Form(4099, 50257, 776): ("k16.f32.bf16", 1),
    Form(4099, 3000, 776, layout="kn", columns=(0, 3000), matrix=BF16): ("k16.f32.bf16", 2),
}
TEAMS = {"cooperative": 1, "ping_pong": 2}


@pytest.mark.parametrize("strategy", TEAMS)
@pytest.mark.parametrize("form", HOPPER_FORMS, ids=str)
def test_gated_8_bit_and_odd_forms_on_hopper(target, form, strategy):
    if target.name != "h100":
        pytest.skip("the kernel is for Hopper")
    instruction, in_flight = HOPPER_FORMS[form]
    form, teams = dataclasses.replace(form, results=(BF16,)), TEAMS[strategy]
    kernel = form.kernel(scaled_activation, interpret=False, teams=teams)
    program = target.compile(kernel, *form.specs)
    assert_efficient(target, program, wgmmas_in_flight=in_flight, stores_by_tma=form.n % 8 == 0)
    assert_strategy(program, strategy, form.tiling(teams=teams).tile, len(form.columns))
    assert program.temporary_bytes < 1024  # XLA keeps a few pointers, and copies no array.
    assert re.search(f"m64n(128|256){instruction}", program.ptx[0])


@sample_product(4, dtype=[INT8, E4M3], is_gated=[False, True], k=[512, 1024, 8192])
def test_quantised_layers_on_hopper(target, compile_fused, dtype, is_gated, k):
    def layer(x, weights, x_scale, w_scale, bias):
        wide = jnp.int32 if dtype == INT8 else jnp.float32
        y, *gated = (jnp.dot(x, w.T, preferred_element_type=wide) * x_scale for w in weights)
        y = jax.nn.gelu(y * w_scale + bias, approximate=False)
        return functools.reduce(jnp.multiply, gated, y).astype(BF16)

    if not target.is_gpu:
        pytest.skip("the TPU kernel declines 8-bit operands")
    x, vector, products = spec((4096, k), dtype), spec((4096,)), 1 + is_gated
    program, tiling = compile_fused(layer, x, [x] * products, spec((4096, 1)), vector, vector)
    assert_efficient(target, program, wgmmas_in_flight=products * (dtype == INT8))
    assert_strategy(program, tiling.strategy, tiling.tile, products)


def test_batch_transposes_tails_and_every_kind_of_operand(target, compile_fused):
    def function(a, b, row, column, scalar, mask):
        y = jnp.where(mask, (a.mT @ b.mT + row) * column + scalar, 0)
        return y.astype(jnp.int8), y > 0

    dtype = jnp.float16 if target.is_gpu else jnp.float32
    operands = [
        spec((3, 1152, 2176), dtype),
        spec((3, 1408, 1152), dtype),
        spec((3, 1, 1408), BF16),
    ]
    operands += [spec((2176, 1), jnp.int8), spec(()), spec((2176, 1408), bool)]
    program, tiling = compile_fused(function, *operands)
    assert program.spilled_bytes == 0
    if target.is_gpu:
        assert_strategy(program, "ping_pong", tiling.tile)


@pytest.mark.usefixtures("without_dumps")
@pytest.mark.parametrize(("m", "n", "k"), [(5, 70, 33), (1000, 200, 1100)])
def test_small_and_odd_sizes(compile_fused, m, n, k):
    function = functools.partial(jao.matmul, relu=True)
    compile_fused(function, spec((m, k), BF16), spec((k, n), BF16), spec((n,)))


def test_a_result_of_one_chunk_is_stored_once_whatever_the_knobs(target, compile_fused):
    """TMA would not clip a second chunk, but store it over the first."""
    knobs = {"tile_n": 256} if target.is_gpu else {}
    program, _ = compile_fused(jnp.matmul, spec((256, 256), BF16), spec((256, 64), BF16), **knobs)
    if target.is_gpu:
        assert len(program.sass_of("matmul")[0].matching("UTMASTG")) == 1


def test_past_2_to_the_32_elements_in_64_bit_mode(target, compile_fused, x64):
    function = functools.partial(jao.matmul, relu=True, implementation=target.kernel)
    operands = spec((2**16 + 8, 128), BF16), spec((128, 2**16), BF16), spec((2**16,), BF16)
    assert_efficient(target, target.compile(function, *operands))


@pytest.mark.usefixtures("without_dumps")
@pytest.mark.parametrize("dtype", [BF16, jnp.int8])
def test_every_op_on_narrow_dtypes(target, compile_fused, dtype):
    """Most ops widen a narrow dtype, so this compiles their 32-bit forms too."""
    compile_every_op(target, compile_fused, dtype)


@pytest.mark.usefixtures("without_dumps")
@sample_product(1, dtype=[jnp.float32, jnp.float16, jnp.int32])
def test_every_op_on_the_other_dtypes(target, compile_fused, dtype):
    if dtype == jnp.float16 and not target.is_gpu:
        pytest.skip("Mosaic TPU has no float16")
    compile_every_op(target, compile_fused, dtype)


def compile_every_op(target, compile_fused, dtype):
    for examples in oracle.example_groups(target.kernel, dtype, 14):

        def function(a, b, c, examples=examples):
            y = jnp.matmul(a, b, preferred_element_type=jnp.float32).astype(dtype)
            return sum(example.in_jax(y, c).astype(jnp.float32) for example in examples)

        compile_fused(function, spec((64, 64), BF16), spec((64, 64), BF16), spec((64, 64), dtype))
