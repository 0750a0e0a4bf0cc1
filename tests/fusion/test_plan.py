"""`Fused.plan`: what it prints, and that it agrees with what is lowered."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_ascend_ops as jao
from tests.fusion.support import SQUARE, A, B, shared_input
from tests.support import assert_matches, needs_gpu_kernels, spec

pytestmark = pytest.mark.usefixtures("no_races")


def test_the_shared_input_case_has_the_tasks_of_canns_test():
    (region,) = jao.fuse(shared_input).plan(A, B).regions
    assert [(task.template, len(task.graphs)) for task in region.tasks] == [
        ("UBFuse", 2),
        ("Common", 2),
    ]
    vector, cube = region.tasks[0].graphs
    assert vector.find_data(0).name == cube.find_data(0).name == "data0"
    assert len(vector.consumers()[vector.find_data(0)]) == 2
    assert_matches(jao.fuse(shared_input)(A, B), shared_input(A, B))


@pytest.mark.parametrize(
    ("device", "platform", "kernel", "custom_call"),
    [
        pytest.param("h100", "cuda", "pallas_gpu", "@mosaic_gpu", marks=needs_gpu_kernels),
        ("v5e", "tpu", "pallas_tpu", "@tpu_custom_call"),
    ],
)
@pytest.mark.parametrize(
    ("function", "template", "why_not"),
    [
        (shared_input, None, None),
        (
            lambda a, b: jnp.where(a[0] > 0, jax.nn.gelu(a.T @ b.T * a[:, :1], False), b).astype(
                jnp.int8
            ),
            None,
            None,
        ),
        (shared_input, "Common", "XLA's own matmul"),
        (jnp.matmul, None, "XLA's own matmul"),
        (lambda a, b: a[:, :100] @ b[:100] + 1, None, "100"),
    ],
)
def test_the_plan_says_what_is_lowered(
    device, platform, kernel, custom_call, function, template, why_not
):
    fused = jao.fuse(function, template=template)
    (region,) = fused.plan(SQUARE, SQUARE, device=device).regions
    assert region.implementation == ("xla" if why_not else kernel)
    assert why_not is None or why_not in region.declined[kernel]
    assert region.bytes_saved == (0 if why_not else 2 * 2 * 128 * 128)
    text = jax.jit(fused).trace(SQUARE, SQUARE).lower(lowering_platforms=(platform,)).as_text()
    assert (text.count(custom_call), "dot_general" in text) == (
        (0, True) if why_not else (1, False)
    )


def fourteen_results(y):
    return [y + i for i in range(14)]


@needs_gpu_kernels
@pytest.mark.parametrize(
    ("function", "operand", "device", "reason"),
    [
        (shared_input, SQUARE, "a100", "needs a Hopper GPU"),
        (shared_input, spec((128, 128)), "h100", "bfloat16 or float16; got float32"),
        (lambda a, b: (a @ b) ** a, SQUARE, "h100", "the epilogue uses pow"),
        (lambda a, b: fourteen_results(a @ b), SQUARE, "h100", "shared memory"),
    ],
)
def test_what_the_gpu_kernel_declines(function, operand, device, reason):
    (region,) = jao.fuse(function).plan(operand, operand, device=device).regions
    assert region.implementation == "xla"
    assert reason in region.declined["pallas_gpu"]
    with pytest.raises(jao.UnsupportedError, match=reason):
        jao.fuse(function, template="UBFuse", implementation="pallas_gpu").plan(
            operand, operand, device=device
        )


def test_a_named_kernel_uses_common_if_it_does_not_support_the_epilogue():
    def function(a, b):
        return (a @ b).astype(jnp.float16) * 2

    fused = jao.fuse(function, implementation="interpret_tpu")
    (region,) = fused.plan(A, B).regions
    assert (region.template, region.bytes_saved) == ("Common", 0)
    assert "float16" in region.declined["UBFuse"]
    assert_matches(fused(A, B), function(A, B))


def test_a_fused_layer_in_a_loop_keeps_its_kernel():
    layer = jao.fuse(lambda x, w: jax.nn.relu(x @ w + 1))
    network = jao.fuse(lambda x, ws: lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0])
    operands = SQUARE, spec((3, 128, 128), SQUARE.dtype)
    assert [call.implementation for call in jao.explain(network, *operands, device="v5e")] == [
        "pallas_tpu"
    ]
    assert "has its own plan" in str(network.plan(*operands))


def test_a_product_that_is_also_a_result_saves_only_the_read():
    plan = jao.fuse(lambda a, b: (y := a @ b, y + 1)).plan(SQUARE, SQUARE, device="v5e")
    assert plan.bytes_saved == 2 * 128 * 128


@pytest.mark.parametrize(
    ("function", "template", "declined"),
    [
        (shared_input, None, {"UBFuse"}),
        (shared_input, "UBFuse", {"UBFuse", "on chip"}),
        (jnp.matmul, None, {"a kernel"}),
    ],
)
def test_a_cpu_saves_nothing_and_says_why(function, template, declined):
    (region,) = jao.fuse(function, template=template).plan(A, B, device="cpu").regions
    assert (region.implementation, region.tiling, region.bytes_saved) == ("xla", None, 0)
    assert region.declined.keys() == declined


def test_the_report_and_the_drawing():
    fused = jao.fuse(lambda a, b: shared_input(a, b).max(), template="ubfuse")
    plan = fused.plan(SQUARE, SQUARE, device="v5e")
    assert str(plan).splitlines() == [
        "1 region on TPU v5 lite, saving 65,536 bytes of memory traffic",
        "(A region is a matmul and its epilogue: the elementwise ops on its result.)",
        "region 0: matmul(bfloat16[128, 128], bfloat16[128, 128], graph=MatMul add mul)",
        "  implementation: pallas_tpu",
        "  template: UBFuse (the epilogue runs inside the matmul kernel)",
        "  available templates: UBFuse (2 subgraphs), Common (2 subgraphs)",
        f"  tiling: {plan.regions[0].tiling}",
        "  memory traffic saved: 65,536 bytes",
        "not fused, and left to XLA:",
        "  reduce_max: reduce_max is not one of the elementwise ops that can be fused",
    ]
    assert "\n  why not pallas_gpu: " in str(fused.plan(SQUARE, SQUARE, device="t4"))
    assert plan._repr_html_().count("<svg") == 3
