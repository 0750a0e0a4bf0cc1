"""Gated layers: two matmuls of one x1 become one region, if their epilogues meet."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ascend_ops as jao
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.fusion.tracing.run import run_schedule
from jax_ascend_ops.fusion.tracing.schedule import make_schedule
from tests.fusion.support import BF16, CLOSE, eighths, straight_through, with_gradients
from tests.sampling import sample_product
from tests.support import ACCELERATOR_KERNELS, assert_matches, needs_gpu_kernels, spec, thorough

pytestmark = pytest.mark.usefixtures("no_races")

# x, two weights, a packed weight and a bias.
ARRAYS = eighths((2, 4, 8), (8, 8), (8, 8), (8, 16), (8,))
silu = jax.nn.silu


def swiglu(x, w1, w2, packed, bias):
    return silu(x @ w1) * (x @ w2)


def gate_written_last(x, w1, w2, packed, bias):
    up = x @ w2 - bias
    return up * jax.nn.relu(x @ w1 + bias)


def halves(x, w1, w2, packed, bias):
    up, gate = packed[:, : x.shape[-1]], packed[:, x.shape[-1] :]
    return silu(x @ gate + bias) * (x @ up)


def a_split_weight(x, w1, w2, packed, bias):
    up, gate = jnp.split(packed, 2, -1)
    return silu(x @ gate) * (x @ up)


def a_weight_split_in_three(x, w1, w2, packed, bias):
    other, gate, up = jnp.split(packed, [8, 12], -1)
    return silu(x @ gate) * (x @ up), other


def halves_of_a_transpose(x, w1, w2, packed, bias):
    weight = packed.reshape(16, 8)
    return silu(x @ weight[:8].T) * (x @ weight.T[:, 8:])


def two_of_four_parts(x, w1, w2, packed, bias):
    return silu(x @ packed[:, 4:8]) * (x @ packed[:, 8:12])


def parts_with_a_gap(x, w1, w2, packed, bias):
    return silu(x @ packed[:, :4]) * (x @ packed[:, 8:12])


def halves_with_heads(x, w1, w2, packed, bias):
    weight = packed.reshape(8, 4, 4)
    return silu(jnp.tensordot(x, weight[:, 2:], 1)) * jnp.tensordot(x, weight[:, :2], 1)


def a_cast_for_each(x, w1, w2, packed, bias):
    def dense(w):
        return jnp.dot(x.astype(BF16), w.astype(BF16), preferred_element_type=jnp.float32)

    return jax.nn.relu(dense(w1)) * dense(w2)


def a_matmul_between(x, w1, w2, packed, bias):
    gate = silu(x @ w1)
    between = (2 * x) @ w1
    return gate * (x @ w2) + between


def the_gate_is_also_reduced(x, w1, w2, packed, bias):
    gate = silu(x @ w1)
    return gate.sum(0), gate * (x @ w2)


def a_weight_needs_the_gate(x, w1, w2, packed, bias):
    gate = silu(x @ w1)
    return gate * (x @ (w2 * gate.mean()))


def a_wrapper_mixes_nothing(x, w1, w2, packed, bias):
    return jax.checkpoint(lambda a, b: (jnp.sin(a), jnp.cos(b)))(x @ w1, x @ w2)


# Each function, with the number of matmuls in each of its regions.
FORMS = {
    swiglu: [2],
    gate_written_last: [2],
    halves: [2],
    a_split_weight: [2],
    a_weight_split_in_three: [2],
    halves_of_a_transpose: [2],
    two_of_four_parts: [2],
    parts_with_a_gap: [2],
    halves_with_heads: [2],
    a_cast_for_each: [2],
    a_matmul_between: [1, 2],
    the_gate_is_also_reduced: [2],
    a_weight_needs_the_gate: [1, 1],
    a_wrapper_mixes_nothing: [1, 1],
}
OTHER_FORMS = {
    "one weight transposed": (lambda x, w1, w2, *_: silu(x @ w1) * (x @ w2.T), [2]),
    "a custom_vjp": (lambda x, w1, w2, *_: straight_through(x @ w1) * (x @ w2), [2]),
    "three products": (lambda x, w1, w2, *_: (x @ w1) * (x @ w2) * (x @ w1.T), [2, 1]),
    "a wider result": (
        lambda x, w1, w2, *_: (jnp.float32(BF16(x) @ BF16(w1)) * (BF16(x) @ BF16(w2))).sum(0),
        [2],
    ),
    "different x1": (lambda x, w1, w2, *_: silu(x @ w1) * (-x @ w2), [1, 1]),
    "different shapes": (lambda x, w1, w2, *_: silu(x @ w1[:, :1]) * (x @ w2), [1, 1]),
    "epilogues apart": (lambda x, w1, w2, *_: (silu(x @ w1), -(x @ w2)), [1, 1]),
}
ALL_FORMS = {function.__name__: (function, n) for function, n in FORMS.items()} | OTHER_FORMS


def nodes_of(region, op):
    return [node for node in region.graph.nodes if node.op == op]


def matmul_counts(plan):
    return [len(nodes_of(region, "MatMul")) for region in plan.regions]


@pytest.mark.parametrize(("function", "counts"), ALL_FORMS.values(), ids=ALL_FORMS)
def test_which_matmuls_share_a_region(function, counts):
    assert matmul_counts(jao.fuse(function).plan(*ARRAYS)) == counts


def check_form(name, implementation):
    function, _ = ALL_FORMS[name]
    fused = jao.fuse(function, implementation=implementation)
    assert_matches(with_gradients(fused)(*ARRAYS), with_gradients(function)(*ARRAYS), CLOSE)


@pytest.mark.parametrize("name", ["gate_written_last", "a_split_weight", "halves_of_a_transpose"])
def test_values_and_gradients(name):
    check_form(name, None)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", [None, "reference", "interpret_tpu"])
@sample_product(2, name=ALL_FORMS)
def test_values_and_gradients_of_every_form(name, implementation):
    check_form(name, implementation)


@pytest.mark.parametrize(
    "function", [halves, a_split_weight, halves_of_a_transpose, halves_with_heads]
)
def test_a_packed_weight_is_multiplied_once_and_never_sliced(function):
    def ops(function):
        text = with_gradients(function).lower(*ARRAYS).compiler_ir("hlo").as_hlo_text()
        return text.count(" dot(")

    fused = jao.fuse(function)
    assert {"slice", "split"}.isdisjoint(name for name, _ in fused.plan(*ARRAYS).left_to_xla)
    assert (ops(fused), ops(function)) == (3, 6)


@pytest.mark.parametrize("in_axes", [(0, None, None), thorough((None, 0, 0)), thorough((0, 0, 0))])
def test_vmap(in_axes):
    def function(x, w, packed):
        return swiglu(x, w, packed[:, :8], None, None), halves(x, w, w, packed, 1)

    shapes = [
        (3,) * (axis == 0) + s for axis, s in zip(in_axes, [(4, 8), (8, 8), (8, 16)], strict=True)
    ]
    arrays = eighths(*shapes)
    got, expected = (jax.jit(jax.vmap(f, in_axes))(*arrays) for f in (jao.fuse(function), function))
    assert_matches(got, expected, CLOSE)


LARGE = [spec(shape, BF16) for shape in [(256, 128), (128, 128), (128, 128), (128, 256), (128,)]]


@needs_gpu_kernels
@pytest.mark.parametrize("function", [swiglu, halves])
def test_only_the_gated_product_is_stored(function):
    (region,) = jao.fuse(function).plan(*LARGE, device="h100").regions
    assert (region.implementation, region.bytes_saved) == ("pallas_gpu", 2 * 2 * (256 * 128 * 2))
    assert len(nodes_of(region, "Output")) == 1
    assert [len(task.graphs) for task in region.tasks] == [2, 2]


def test_a_tpu_fuses_the_epilogue_with_one_product():
    (region,) = jao.fuse(swiglu).plan(*LARGE, device="v5e").regions
    assert (region.implementation, region.bytes_saved) == ("pallas_tpu", 2 * (256 * 128 * 2))
    text = jax.jit(jao.fuse(swiglu)).trace(*LARGE).lower(lowering_platforms=("tpu",)).as_text()
    assert (text.count("stablehlo.dot_general"), text.count("@tpu_custom_call")) == (1, 1)


@pytest.mark.parametrize("template", [None, "UBFuse", "Common"])
def test_a_named_tpu_kernel_runs_two_regions(template):
    fused = jao.fuse(swiglu, template=template, implementation="pallas_tpu")
    plan = fused.plan(*LARGE, device="v5e")
    assert matmul_counts(plan) == [1, 1]
    assert "one product at a time" in plan.regions[1].declined["one kernel for both products"]


@pytest.mark.thorough
def test_the_kernel_that_takes_its_first_product_from_xla():
    """Only the automatic choice runs this, so the region is scheduled for that and then named."""
    arrays = eighths((8, 8), (8, 8), (8, 8), (8, 16), (8,))
    schedule = make_schedule(jax.make_jaxpr(gate_written_last)(*arrays), None)
    (got,) = run_schedule(schedule, Request("interpret_tpu"), *arrays)
    assert_matches(got, gate_written_last(*arrays), CLOSE)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
@pytest.mark.parametrize("template", [None, "Common"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_kernels_against_numpy(implementation, template, is_packed):
    def function(x, w1, w2, packed):
        weights = (packed[:, 64:], packed[:, :64]) if is_packed else (w1, w2)
        gate, up = (lax.dot(x, w, preferred_element_type=jnp.float32) for w in weights)
        return jax.nn.relu(gate) * (up + 1)

    arrays = eighths((64, 64), (64, 64), (64, 64), (64, 128), dtype=BF16)
    x, w1, w2, packed = map(np.float64, arrays)
    w1, w2 = (packed[:, 64:], packed[:, :64]) if is_packed else (w1, w2)
    got = jao.fuse(function, template=template, implementation=implementation)(*arrays)
    assert_matches(got, np.float32(np.maximum(x @ w1, 0) * (x @ w2 + 1)), CLOSE)
