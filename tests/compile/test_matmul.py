"""Compiles the matmul kernels with the real compilers. Nothing here is run."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core.casts import cast_tile
from jax_ascend_ops.fusion.kernels import functions
from tests.fusion import oracle
from tests.fusion.gpu_forms import E4M3, E5M2, INT8, Form
from tests.sampling import sample_product
from tests.support import spec

BF16 = jnp.bfloat16


@pytest.fixture
def compile_fused(target):
    def compile_fused(function, *operands):
        fused = jao.fuse(function, template="UBFuse", implementation=target.kernel)
        plan = fused.plan(*operands, device=target.name)
        assert not plan.left_to_xla
        program = target.compile(fused, *operands)
        assert target.custom_call in program.text
        return program

    if target.is_gpu and target.name != "h100":
        pytest.skip("the kernel is for Hopper")
    return compile_fused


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


# The size M = N, the size K, and a function of the product y, a matrix c and a bias.
USUAL_EPILOGUES = {
    "none": (4096, 4096, lambda y, c, bias: y),
    "(y + c) * c": (8192, 512, lambda y, c, bias: (y + c) * c),
    "bias, relu": (8192, 512, lambda y, c, bias: jax.nn.relu(y + bias)),
    "bias, exact gelu": (8192, 512, lambda y, c, bias: jax.nn.gelu(y + bias, approximate=False)),
    "bias, tanh gelu, and y": (8192, 512, lambda y, c, bias: (jax.nn.gelu(y + bias), y)),
    "swiglu": (8192, 512, lambda y, c, bias: jax.nn.silu(y) * c),
}


@pytest.mark.parametrize(("n", "k", "epilogue"), USUAL_EPILOGUES.values(), ids=USUAL_EPILOGUES)
def test_usual_epilogues(target, compile_fused, n, k, epilogue):
    shapes = (n, k), (k, n), (n, n), (n,)
    program = compile_fused(
        lambda a, b, *rest: epilogue(a @ b, *rest), *(spec(shape, BF16) for shape in shapes)
    )
    assert_efficient(target, program)
    assert not target.is_gpu or "m64n256k16.f32.bf16" in program.ptx[0]


def scaled_activation(sums, column, row, *matrix):
    """Row and column scales, a bias if there is one, and SiLU, which gates a second product."""
    y, *gated = (cast_tile(x, jnp.float32) * column * cast_tile(row, jnp.float32) for x in sums)
    y = sum((cast_tile(x, jnp.float32) for x in matrix), y)
    return [functools.reduce(jnp.multiply, gated, y * functions.logistic(y)).astype(BF16)]


# For each form, its instruction and how many of them stay in flight while the next stage arrives.
# None does for FP8, since each stage's sums are promoted to float32.
HOPPER_FORMS = {
    Form(4096, 11008, 4096, layout="kn", columns=(0, 11008)): ("n128k16.f32.bf16", 2),
    Form(4096, 4096, 4096, INT8): ("n256k32.s32.s8.s8", 1),
    Form(4096, 4096, 4096, INT8, columns=(0, 0)): ("n128k32.s32.s8.s8", 2),
    Form(4096, 4096, 4096, E5M2): ("n128k32.f32.e5m2.e5m2", 0),
    Form(4096, 4096, 4096, E4M3, columns=(0, 4096)): ("n128k32.f32.e4m3.e4m3", 0),
    Form(4099, 50257, 776): ("n256k16.f32.bf16", 1),
    Form(4099, 3000, 776, layout="kn", columns=(0, 3000), matrix=BF16): ("n128k16.f32.bf16", 2),
}


@sample_product(3, form=list(HOPPER_FORMS))
def test_gated_8_bit_and_odd_forms_on_hopper(target, form):
    if target.name != "h100":
        pytest.skip("the kernel is for Hopper")
    instruction, in_flight = HOPPER_FORMS[form]
    form = dataclasses.replace(form, results=(BF16,))
    program = target.compile(form.kernel(scaled_activation, interpret=False), *form.specs)
    assert_efficient(target, program, wgmmas_in_flight=in_flight, stores_by_tma=form.n % 8 == 0)
    assert program.temporary_bytes == 0
    assert instruction in program.ptx[0]


@sample_product(1, dtype=[INT8, E4M3], is_gated=[False, True])
def test_quantised_layers_on_hopper(target, compile_fused, dtype, is_gated):
    def layer(x, weights, x_scale, w_scale, bias):
        wide = jnp.int32 if dtype == INT8 else jnp.float32
        y, *gated = (jnp.dot(x, w.T, preferred_element_type=wide) * x_scale for w in weights)
        y = jax.nn.gelu(y * w_scale + bias, approximate=False)
        return functools.reduce(jnp.multiply, gated, y).astype(BF16)

    if not target.is_gpu:
        pytest.skip("the TPU kernel declines 8-bit operands")
    x, vector = spec((4096, 4096), dtype), spec((4096,))
    program = compile_fused(layer, x, [x] * (1 + is_gated), spec((4096, 1)), vector, vector)
    assert len(program.ptx) == 1
    assert_efficient(target, program, wgmmas_in_flight=(1 + is_gated) * (dtype == INT8))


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
    assert compile_fused(function, *operands).spilled_bytes == 0


@pytest.mark.parametrize(("m", "n", "k"), [(256, 256, 256), (5, 70, 33), (1000, 200, 1100)])
def test_small_and_odd_sizes(target, compile_fused, m, n, k):
    function = functools.partial(jao.matmul, relu=True)
    compile_fused(function, spec((m, k), BF16), spec((k, n), BF16), spec((n,)))


def test_past_2_to_the_32_elements_in_64_bit_mode(target, compile_fused, x64):
    function = functools.partial(jao.matmul, relu=True, implementation=target.kernel)
    operands = spec((2**16 + 8, 128), BF16), spec((128, 2**16), BF16), spec((2**16,), BF16)
    assert_efficient(target, target.compile(function, *operands))


@pytest.mark.parametrize("dtype", [BF16, jnp.int8])
def test_every_op_on_narrow_dtypes(target, compile_fused, dtype):
    """Most ops widen a narrow dtype, so this compiles their 32-bit forms too."""
    compile_every_op(target, compile_fused, dtype)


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
