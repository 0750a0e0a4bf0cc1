"""`Fused.plan`: what it prints, and that it agrees with what is lowered."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_ascend_ops as jao
from tests.fusion.support import SQUARE, A, B, shared_input
from tests.support import assert_matches, needs_gpu_kernels, spec

pytestmark = pytest.mark.usefixtures("no_races")


def test_the_shared_input_case_has_the_tasks_of_canns_test():
    (region,) = jao.fuse(shared_input).plan(A, B, device="v5e").regions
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
    assert "\n  inside: a scan of 3 steps\n" in str(network.plan(*operands, device="v5e"))


def test_a_fused_layer_that_is_out_of_reach_keeps_its_kernel():
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    layer = jao.fuse(lambda x: jax.nn.relu(x @ x + 1))
    network = jao.fuse(jax.shard_map(layer, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()))
    (call,) = jao.explain(network, SQUARE, device="v5e")
    assert call.implementation == "pallas_tpu"
    assert "has its own plan" in str(network.plan(SQUARE, device="v5e"))


def test_a_product_that_is_also_a_result_saves_only_the_read():
    plan = jao.fuse(lambda a, b: (y := a @ b, y + 1)).plan(SQUARE, SQUARE, device="v5e")
    assert plan.bytes_saved == 2 * 128 * 128


@pytest.mark.parametrize(
    ("function", "template", "declined"),
    [
        (shared_input, None, {"pallas_gpu"}),
        (shared_input, "UBFuse", {"pallas_gpu", "on chip"}),
        (jnp.matmul, None, {"pallas_gpu"}),
    ],
)
def test_an_older_gpu_saves_nothing_and_says_why(function, template, declined):
    (region,) = jao.fuse(function, template=template).plan(A, B, device="t4").regions
    assert (region.implementation, region.tiling, region.bytes_saved) == ("xla", None, 0)
    assert region.declined.keys() == declined


def test_the_report_and_the_drawing():
    fused = jao.fuse(lambda a, b: shared_input(a, b).max(), template="ubfuse")
    plan = fused.plan(SQUARE, SQUARE, device="v5e")
    assert str(plan).splitlines() == [
        "1 region on TPU v5 lite, saving 65,536 bytes of memory traffic",
        "(A region is a matmul and its epilogue: the elementwise ops on its result.)",
        "(UBFuse keeps the product on chip, in what Ascend calls the unified buffer.)",
        "(Common passes the product to the epilogue through memory.)",
        "region 0: matmul(bfloat16[128, 128], bfloat16[128, 128], graph=MatMul add mul)",
        "  implementation: pallas_tpu",
        "  template: UBFuse (the epilogue runs inside the matmul kernel)",
        "  available templates: UBFuse (2 subgraphs), Common (2 subgraphs)",
        f"  tiling: {plan.regions[0].tiling}",
        "  memory traffic saved: 65,536 bytes",
        "not fused, and left to XLA:",
        "  reduce_max: reduce_max is not one of the elementwise ops that can be fused",
        f"    at test_plan.py:{fused.__wrapped__.__code__.co_firstlineno} (<lambda>)",
    ]
    assert "\n  why not pallas_gpu: " in str(fused.plan(SQUARE, SQUARE, device="t4"))
    assert plan._repr_html_().count("<svg") == 3
    assert "cube: a matmul" in plan._repr_html_()
    assert "(Fixpip is a matmul alone" in str(jao.fuse(jnp.matmul).plan(A, B, device="v5e"))


def test_each_op_that_is_left_has_the_users_line():
    def function(a, b):
        y = jnp.cumsum(a) @ b.reshape(-1, 1)
        y = jnp.ptp(jnp.cumsum(a).reshape(8, 8), 0) + y * b  # This cumsum is a cached trace.
        return jax.vmap(jnp.sort)(y)

    plan = jao.fuse(function).plan(A, B, device="cpu")
    first = function.__code__.co_firstlineno
    found = [(op, place) for (op, _), place in zip(plan.left_to_xla, plan.locations, strict=True)]
    assert [each for each in found if each[0] in ("cumsum", "reduce_max", "sort")] == [
        (op, f"{__file__}:{first + line} (function)")
        for op, line in [("cumsum", 1), ("cumsum", 2), ("reduce_max", 2), ("sort", 3)]
    ]
    assert f"    at test_plan.py:{first + 1} (function): reshape (2 times), cumsum" in str(plan)


@needs_gpu_kernels
@pytest.mark.parametrize(
    ("rows", "dtype", "implementation", "line"),
    [
        (4096, jnp.int8, "pallas_gpu", "extra copies: XLA must transpose x2"),
        (8, jnp.bfloat16, "xla", "why not pallas_gpu: .* only M = 8 rows"),
    ],
)
def test_copies_and_few_rows_are_reported(rows, dtype, implementation, line):
    fused = jao.fuse(lambda x, w: jnp.dot(x, w, preferred_element_type=sums) * 2)
    sums = jnp.int32 if dtype == jnp.int8 else dtype
    plan = fused.plan(spec((rows, 256), dtype), spec((256, 256), dtype), device="h100")
    assert plan.regions[0].implementation == implementation
    assert re.search(f"\n  {line}", str(plan))
    assert str(plan).count("must transpose") == (plan.regions[0].copies is not None)


def test_another_operator_is_listed_by_its_name():
    def layer(x, w):
        return jnp.dot(jao.elewise.dynamic_quant(x)[0], w, preferred_element_type=jnp.int32) + 1

    plan = jao.fuse(layer).plan(spec((8, 8)), spec((8, 8), jnp.int8), device="cpu")
    assert [name for name, _ in plan.left_to_xla] == ["dynamic_quant"]
