"""The bag's gradients and `embedding_renorm`, against float64 formulas and PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.bag import oracle as bag_oracle
from tests.support import CPU_KERNEL, KERNELS, assert_matches, on_cpu_only, spec, tiled

pytestmark = pytest.mark.usefixtures("no_races")

CLOSE = Tolerance(ulps=1, absolute=2e-5)
FORMS = [
    "reference",
    pytest.param(tiled("xla", chunk=4), id="xla-small-chunks"),
    pytest.param(tiled("xla", strategy="sort"), id="xla-sort"),
    pytest.param(tiled("xla", strategy="tree"), id="xla-tree"),
    CPU_KERNEL,
]
SETTINGS = [
    pytest.param("sum", np.float32, 9, False, id="weighted-sum"),
    pytest.param("mean", jnp.bfloat16, 200, True, id="mean-by-frequency"),
    pytest.param("max", np.float16, 9, False, id="max"),
]


def draw(mode, dtype, rows, by_frequency, width=5):
    """A cotangent, the operands and the options. A few rows are hit often, with ties for max."""
    rng = np.random.default_rng(0)
    table = (rng.standard_normal((rows, width)) * 2).round().astype(dtype)
    indices = rng.choice([0, 1, 1, 1, 1, 2, 5, rows - 1], 45).astype(np.int32)
    offsets = np.int32([0, 0, 20, 21, 41, 41])
    options = {
        "mode": mode,
        "include_last_offset": True,
        "padding_idx": 2,
        "scale_grad_by_freq": by_frequency,
        "per_sample_weights": rng.standard_normal(45).astype(dtype) if mode == "sum" else None,
    }
    return rng.standard_normal((5, width)).astype(dtype), (table, indices, offsets), options


def pull_back(cotangent, table, *lists, per_sample_weights=None, **options):
    def bag(table, scales):
        return jao.embedding_bag(table, *lists, per_sample_weights=scales, **options)

    return jax.jit(lambda *x: jax.vjp(bag, *x)[1](cotangent))(table, per_sample_weights)


def assert_gradients_like_oracle(cotangent, operands, options, implementation):
    d_table, d_scales = pull_back(cotangent, *operands, **options, implementation=implementation)
    expected = bag_oracle.gradients(cotangent, *operands, **options)
    assert_matches(d_table, expected[0].astype(cotangent.dtype), CLOSE)
    if options["mode"] == "sum":
        assert_matches(d_scales, expected[1].astype(cotangent.dtype), CLOSE)


@pytest.mark.parametrize("implementation", FORMS)
@pytest.mark.parametrize(("mode", "dtype", "rows", "by_frequency"), SETTINGS)
def test_dense_gradient(implementation, mode, dtype, rows, by_frequency):
    assert_gradients_like_oracle(*draw(mode, dtype, rows, by_frequency), implementation)


@pytest.mark.parametrize("implementation", KERNELS)
def test_gradient_behind_a_kernel(implementation):
    assert_gradients_like_oracle(*draw("max", np.float32, 9, True, width=128), implementation)


@pytest.mark.parametrize("implementation", FORMS)
@pytest.mark.parametrize(("mode", "dtype", "rows", "by_frequency"), SETTINGS)
def test_sparse_gradient(implementation, mode, dtype, rows, by_frequency):
    cotangent, operands, options = draw(mode, dtype, rows, by_frequency)
    touched, values = jao.embedding_bag_sparse_grad(
        cotangent, *operands, **options, implementation=implementation
    )
    expected_rows, seen = np.full(45, rows, np.int32), {2}
    for position, row in enumerate(operands[1][:41]):
        if row not in seen:
            seen.add(row)
            expected_rows[position] = row
    assert_matches(touched, expected_rows)
    dense = bag_oracle.gradients(cotangent, *operands, **options)[0]
    assert_matches(values, np.vstack([dense, np.zeros(5)])[expected_rows].astype(dtype), CLOSE)


def test_worked_example():
    weight = np.float32([[1, 8], [3, 2], [3, 5], [-1, -4], [7, 0]])
    operands = np.ones((4, 2), np.float32), weight, [2, 1, 0, 4, 4, 3], [0, 3, 3, 5]
    d_sum, d_max = (pull_back(*operands, mode=m, padding_idx=4)[0] for m in ("sum", "max"))
    assert d_sum.tolist() == [[1, 1]] * 4 + [[0, 0]]
    assert d_max.tolist() == [[0, 1], [0, 0], [1, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize("implementation", ["xla", "reference", CPU_KERNEL])
def test_where_pytorch_is_wrong(implementation):
    options = {"mode": "sum", "implementation": implementation}
    ones = np.ones((4, 1), np.float32)
    by_frequency = pull_back(ones[:1], ones, [[1, 1, 3]], scale_grad_by_freq=True, **options)[0]
    assert by_frequency.ravel().tolist() == [0, 1, 0, 1]
    halves = np.ones((2000, 1), jnp.bfloat16)
    assert pull_back(halves[:1], halves, np.zeros((1, 1000), int), **options)[0][0, 0] == 1000


def test_traced_bad_index_sends_no_gradient():
    def loss(table, indices):
        return jao.embedding_bag(table, indices, mode="sum").sum()

    d_table = jax.jit(jax.grad(loss))(np.ones((3, 1), np.float32), np.int32([[-1, 3], [1, 1]]))
    assert d_table.ravel().tolist() == [0, 2, 0]


@pytest.mark.usefixtures("x64")
def test_float64():
    cotangent, operands, options = draw("sum", np.float64, 9, True)
    expected = bag_oracle.gradients(cotangent, *operands, **options)
    assert_matches(pull_back(cotangent, *operands, **options), expected, Tolerance(absolute=1e-13))


def test_forward_mode_of_the_reference_and_second_derivatives():
    table, indices = np.float32([[1, 2], [3, 5]]), [[0, 1, 1]]
    reference = functools.partial(jao.embedding_bag, indices=indices, implementation="reference")
    assert_matches(jax.jvp(reference, (table,), (3 * table,))[1], np.float32([[7, 12]]), CLOSE)

    def loss(table):
        return (jao.embedding_bag(table, indices, mode="sum") ** 2).sum() / 2

    expected = np.einsum("rs,cd->rcsd", [[1, 2], [2, 4]], np.eye(2)).astype(np.float32)
    assert_matches(jax.jit(jax.hessian(loss))(table), expected, CLOSE)


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_no_residual_has_a_row_for_each_position(mode):
    positions, width = 4096, 32

    def residuals(table, indices, offsets, scales):
        def bag(table, scales):
            scales = scales if mode == "sum" else None
            return jao.embedding_bag(table, indices, offsets, mode=mode, per_sample_weights=scales)

        return jax.tree.leaves(jax.vjp(bag, table, scales)[1])

    lists = spec((positions,), jnp.int32), spec((8,), jnp.int32), spec((positions,))
    kept = jax.eval_shape(residuals, spec((16, width)), *lists)
    assert max(x.size for x in kept) == positions


@on_cpu_only
@pytest.mark.thorough
def test_backward_pass_writes_out_no_gathered_rows():
    def loss(table, scales, indices, offsets):
        options = {"mode": "sum", "per_sample_weights": scales}
        return (jao.embedding_bag(table, indices, offsets, **options) ** 2).sum()

    lists = spec((131072,)), spec((131072,), jnp.int32), spec((4096,), jnp.int32)
    program = jax.jit(jax.grad(loss, (0, 1))).lower(spec((500_000, 128)), *lists).compile()
    assert program.memory_analysis().temp_size_in_bytes < 16e6


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_values_and_sgd_step_agree_with_pytorch(mode):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(1)
    table, cotangent = (rng.standard_normal(s, np.float32) for s in ((50, 7), (4, 7)))
    indices, offsets = rng.integers(0, 50, 90), np.array([0, 0, 31, 88])
    options = {"mode": mode, "padding_idx": int(indices[3])}
    theirs = torch.tensor(table, requires_grad=True)
    y = torch.nn.functional.embedding_bag(
        torch.tensor(indices), theirs, torch.tensor(offsets), **options
    )
    y.backward(torch.tensor(cotangent))

    assert_matches(jao.embedding_bag(table, indices, offsets, **options), y.detach().numpy(), CLOSE)
    rows, values = jao.embedding_bag_sparse_grad(cotangent, table, indices, offsets, **options)
    stepped = jnp.asarray(table).at[rows].add(-0.5 * values, mode="drop")
    assert_matches(stepped, table - 0.5 * theirs.grad.numpy(), CLOSE)


@pytest.mark.parametrize("implementation", ["reference", tiled("xla", chunk=2)], ids=str)
@pytest.mark.parametrize("norm_type", [0.5, 1, 2.0, 3.0, np.inf])
def test_renorm(implementation, norm_type):
    table = np.float32([[3, -4], [0.1, 0.2], [30, 40], [0, 0], [1e30, 1e30], [-0.0, 1e-40]])
    indices = [[0, 0, 1], [3, 4, 5]]
    norms = np.linalg.norm(table.astype(np.float64), norm_type, axis=1, keepdims=True)
    shrinks = (norms > 2) & (np.arange(6) != 2)[:, None]
    expected = np.where(shrinks, table * (2 / (norms + 1e-7)), table).astype(np.float32)
    got = jao.embedding_renorm(
        table, indices, 2.0, norm_type=norm_type, implementation=implementation
    )
    assert_matches(got, expected, Tolerance(ulps=4))
    assert_matches(np.asarray(got)[~shrinks[:, 0]], table[~shrinks[:, 0]])


def test_renorm_skips_traced_bad_indices_and_takes_a_traced_norm():
    table = np.float32([[3, 4], [6, 8], [9, 12]])
    got = jax.jit(jao.embedding_renorm)(table, np.int32([-1, 1, 3]), 5)
    assert_matches(got, np.float32([[3, 4], [3, 4], [9, 12]]), Tolerance(ulps=1))


def test_mixed_second_derivative_of_a_bfloat16_table():
    def d_scales(table):
        bag = functools.partial(jao.embedding_bag, table, [[0, 1]], mode="sum")
        return jax.grad(lambda s: bag(per_sample_weights=s).sum())(table[:1]).sum()

    assert (jax.jit(jax.grad(d_scales))(jnp.ones((2, 2), jnp.bfloat16)) == 1).all()


def test_frequencies_are_counted_within_each_element_of_a_vmap():
    def loss(table):
        bag = functools.partial(jao.embedding_bag, table, mode="sum", scale_grad_by_freq=True)
        return (jax.vmap(bag)(np.int32([[[0, 1]]] * 2)) ** 2).sum()

    assert (jax.jit(jax.hessian(loss))(jnp.ones((2, 1))) == 4).all()
