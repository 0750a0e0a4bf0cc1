"""Both passes against NumPy. Each pair of a form and an implementation is compiled once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.attention.support import (
    BATCH,
    BLOCK_SIZE,
    CAPACITY,
    ENTRIES,
    GQA,
    LATENT,
    MLA,
    NUM_BLOCKS,
    PAGED_GQA,
    PAGED_MLA,
    QUERIES,
    Problem,
    solve,
    tolerance,
)
from tests.sampling import sample_cases
from tests.support import CPU_KERNEL, assert_matches, cpu_kernels, thorough


def run(form, name, implementation=None, *, by_default=False):
    marks = [cpu_kernels] * (name == "pallas_cpu") + [pytest.mark.thorough] * (not by_default)
    return pytest.param(form, implementation or name, id=f"{form}-{name}", marks=marks)


PLAIN_RUNS = [
    run(MLA, "reference", by_default=True),
    run(MLA, "pallas_cpu", by_default=True),
    run(MLA, "by sequences, tree", MLA.pieces_of(2, strategy="tree"), by_default=True),
    run(GQA, "by single queries", GQA.pieces_of(1)),
]
PAGED_RUNS = [
    run(PAGED_GQA, "reference"),
    run(PAGED_GQA, "pallas_cpu", by_default=True),
    run(PAGED_GQA, "by sequences", PAGED_GQA.pieces_of(2), by_default=True),
    run(PAGED_GQA, "by queries, tree", PAGED_GQA.pieces_of(2 * BATCH, strategy="tree")),
    run(LATENT, "reference"),
    run(LATENT, "pallas_cpu"),
    run(LATENT, "xla", by_default=True),
]
every_run = pytest.mark.parametrize(("form", "implementation"), PLAIN_RUNS + PAGED_RUNS)
paged_runs = pytest.mark.parametrize(("form", "implementation"), PAGED_RUNS)


def check(problem, implementation, precision=None):
    results = solve(problem, implementation)
    problem.assert_correct(results, precision)
    return results


def test_the_knob_cuts_the_pieces_that_these_tests_count_on():
    """Runs of 2 queries overlap at the end, since there are 5."""
    problem = Problem.draw(GQA)
    for queries, pieces in [(2 * BATCH, (1, 2)), (2, (2, 1)), (1, (BATCH, 1))]:
        request = GQA.pieces_of(queries, strategy="tree")
        forward, backward = jao.explain(lambda x, request=request: x.both_passes(request), problem)
        assert forward.tiling.pieces == backward.tiling.pieces == pieces
        assert backward.tiling.strategy == "tree"


@every_run
def test_ragged_sequences(form, implementation):
    for seed in range(3):
        check(Problem.draw(form, seed=seed), implementation)


@every_run
def test_nan_in_what_is_skipped_reaches_nothing(form, implementation):
    results = check(Problem.draw(form).with_nan_in_all_that_is_skipped(), implementation)
    assert not any(np.isnan(x).any() for x in jax.tree.leaves(results))


@every_run
def test_a_query_that_keeps_nothing(form, implementation):
    """Its list is all padding or all too far, its sequence is empty, or it is padding itself."""
    problem = Problem.draw(form)
    problem.indices[0, ::2], problem.indices[0, 1::2] = -1, CAPACITY
    problem.indices[1], problem.lengths[2], problem.query_lengths[3] = problem.lengths[1], 0, 0
    problem.sinks[:2] = -np.inf, np.inf
    results = solve(problem, implementation)
    assert (results.pop("lse") == -np.inf).all()
    assert not any(x.any() for x in jax.tree.leaves(results))


@every_run
def test_extreme_indices_are_skipped_wherever_they_stand(form, implementation):
    problem = Problem.draw(form)
    problem.indices[:, :, [0, 2, 3]] = -(2**31), 2**31 - 1, -CAPACITY
    check(problem, implementation)


@every_run
def test_a_key_counts_as_often_as_it_is_listed(form, implementation):
    """All queries list one key, so its gradient is a sum of the greatest length."""
    problem = Problem.draw(form)
    problem.indices[:], problem.lengths[:] = 1, CAPACITY
    problem.query_lengths[:] = QUERIES
    if problem.block_table is not None:
        problem.block_table[:] = 5  # Sequences may share a block.
    often = check(problem, implementation)["lse"]
    problem.indices[:, :, 1:] = -1
    once = check(problem, implementation)["lse"]
    assert_matches(often, once + np.float32(np.log(ENTRIES)), tolerance(np.float32))


@every_run
def test_which_positions_each_query_sees(form, implementation):
    """With q = 0 every score is 0, so lse is the logarithm of their number."""
    problem = Problem.draw(form)
    problem.q[:], problem.indices[:] = 0, np.arange(ENTRIES)
    problem.lengths[:], problem.query_lengths[:] = [6, 7, 2, 9], [5, 2, 4, 4]
    expected = [[6] * 5, [7, 7, 0, 0, 0], [2, 2, 2, 2, 0], [7, 7, 7, 7, 0]]
    if form.causal:
        expected = [[2, 3, 4, 5, 6], [6, 7, 0, 0, 0], [0, 0, 1, 2, 0], [6, 7, 7, 7, 0]]
    assert np.exp(check(problem, implementation)["lse"][..., 0]).round().tolist() == expected


@every_run
def test_traced_lengths_are_clipped(form, implementation):
    problem = Problem.draw(form)
    problem.lengths[:2], problem.query_lengths[2:] = (2**31 - 1, -(2**31)), (QUERIES + 3, -1)
    results = solve(problem, implementation)
    problem.lengths[:2], problem.query_lengths[2:] = (CAPACITY, 0), (QUERIES, 0)
    problem.assert_correct(results)


@every_run
def test_infinite_and_huge_sinks(form, implementation):
    problem = Problem.draw(form)
    lse = solve(problem, implementation)["lse"]
    problem.sinks[:] = -np.inf, np.inf, -3e38, 3e38
    results = check(problem, implementation)
    assert not results["out"][:, :, 1::2].any()
    assert_matches(results["lse"], lse)


@every_run
def test_scores_whose_exponentials_overflow_or_vanish(form, implementation):
    """All keys are equal, so that the scores' rounding does not change the weights."""
    problem = Problem.draw(form)
    problem.k[:], problem.sinks[:] = 1, -np.inf
    problem.q[:, :, :2], problem.q[:, :, 2:] = 1024, -1024
    results = solve(problem, implementation)
    problem.assert_correct({name: results[name] for name in ("out", "lse")})
    assert np.isfinite(results["q"]).all()


@every_run
def test_the_cotangent_of_lse_alone(form, implementation):
    problem = Problem.draw(form)
    problem.d_out[:] = 0
    assert check(problem, implementation)["q"].any()


@every_run
def test_a_query_does_not_depend_on_the_others(form, implementation):
    problem = Problem.draw(form)
    before = solve(problem, implementation)
    problem.q[0, 3], problem.q[3, 1], problem.d_out[0, 1] = np.nan, 1e30, np.inf
    after = solve(problem, implementation)
    assert np.isnan(after["out"][0, 3]).all()
    others = np.ones((BATCH, QUERIES), bool)
    others[0, 3] = others[3, 1] = others[0, 1] = False
    for name in ("out", "lse", "q"):
        assert_matches(after[name][others], before[name][others])


@every_run
def test_the_results_of_a_split_list_merge_by_lse(form, implementation):
    problem = Problem.draw(form)
    expected, sinks, whole = problem.expected(), problem.sinks, problem.indices
    problem.sinks = np.full_like(sinks, -np.inf)
    parts = []
    for is_in_part in (np.arange(ENTRIES) < 2, np.arange(ENTRIES) >= 2):
        problem.indices = np.where(is_in_part, whole, np.int32(-1))
        parts.append(solve(problem, implementation))
    assert (np.isinf(parts[0]["lse"]) & np.isfinite(parts[1]["lse"])).any()
    lse = np.logaddexp(parts[0]["lse"], parts[1]["lse"])
    out = sum(x["out"] * np.exp(x["lse"] - np.logaddexp(lse, sinks))[..., None] for x in parts)
    wanted = [expected[name].astype(np.float32) for name in ("out", "lse")]
    assert_matches([out, lse], wanted, tolerance(np.float32))


@every_run
def test_every_run_gives_the_same_bits(form, implementation):
    problem = Problem.draw(form)
    problem.indices %= 2
    first = solve(problem, implementation)
    for _ in range(5):
        assert_matches(solve(problem, implementation), first)


@paged_runs
@pytest.mark.parametrize("block", [-1, NUM_BLOCKS, 2**31 - 1])
def test_a_traced_block_outside_the_cache_spoils_only_the_queries_that_keep_it(
    form, implementation, block
):
    problem = Problem.draw(form)
    problem.indices[0][problem.indices[0] // BLOCK_SIZE == 1] = -1
    problem.indices[0, 2, 4] = BLOCK_SIZE
    expected = problem.expected()
    problem.block_table[0, 1] = problem.block_table[1, 3] = problem.block_table[2, 1:] = block
    results = solve(problem, implementation)
    for name in ("out", "lse"):
        expected[name][0, 2] = np.nan
        assert_matches(results[name], expected[name].astype(np.float32), tolerance(np.float32))


@pytest.mark.parametrize("implementation", ["reference", "xla", CPU_KERNEL])
@pytest.mark.thorough
@sample_cases(
    1,
    ("form", "q", "k", "v"),
    [
        (PAGED_MLA, jnp.bfloat16, None, None),
        (GQA, jnp.bfloat16, None, None),
        (MLA, np.float16, None, None),
        (LATENT, jnp.bfloat16, None, None),
        (LATENT, np.float16, None, None),
        (PAGED_GQA, np.float32, jnp.bfloat16, np.float16),
        (GQA, jnp.bfloat16, np.float16, np.float32),
    ],
)
def test_short_and_mixed_dtypes(implementation, form, q, k, v):
    problem = Problem.draw(form, q, key_dtype=k, value_dtype=v)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        check(problem.with_nan_in_all_that_is_skipped(), implementation)


@pytest.mark.parametrize(
    ("form", "products"), [(PAGED_MLA, jnp.bfloat16), thorough(GQA, None)], ids=str
)
def test_bfloat16_in_pieces(form, products):
    """Off the CPU the products' operands are bfloat16, which the knob forces here."""
    problem = Problem.draw(form, jnp.bfloat16).with_nan_in_all_that_is_skipped()
    check(problem, form.pieces_of(2 * BATCH, products=products))


@pytest.mark.parametrize(
    ("device", "key_dtype", "products"),
    [("cpu", None, "float32"), ("a100", None, "bfloat16"), ("a100", np.float32, "float32")],
)
def test_products_are_bfloat16_only_on_an_accelerator_and_if_all_operands_are(
    device, key_dtype, products
):
    problem = Problem.draw(MLA, jnp.bfloat16, key_dtype=key_dtype)
    (choice,) = jao.explain(lambda x: x.attend("xla"), problem, device=device)
    assert choice.tiling.products == products


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", [None, "reference"])
def test_float64(x64, implementation):
    problem = Problem.draw(PAGED_GQA, np.float64, value_dtype=np.float32)
    problem.indices = problem.indices.astype(np.int64)
    problem.indices[:, :, 0] = 2**32 + 1
    check(problem, implementation)


@pytest.mark.parametrize("implementation", ["reference", "xla", CPU_KERNEL])
def test_a_lone_key_has_a_weight_of_one_in_both_passes_whatever_its_score(implementation):
    q = np.float32([1e5, 1e7, 1e9, 1e11]).reshape(4, 1, 1, 1)
    one, indices = np.ones_like(q), np.zeros((4, 1, 1), np.int32)

    def total(v):
        options = {"scale": 0.1352, "implementation": implementation}
        return jao.sparse_attention(q, one, v, indices, **options).sum()

    assert_matches(jax.jit(jax.value_and_grad(total))(one), (np.float32(4), one))


@pytest.mark.parametrize("implementation", ["reference", "xla", CPU_KERNEL])
@pytest.mark.thorough
def test_a_nan_query_with_a_long_list_is_nan_and_not_empty(implementation):
    q, k = np.ones((1, 2, 64, 32), np.float32), np.ones((1, 512, 1, 32), np.float32)
    q[0, 0, 3, 0] = np.nan
    indices = np.tile(np.arange(512), (1, 2, 1))
    out = jao.sparse_attention(q, k, k, indices, scale=1.0, implementation=implementation)
    assert np.argwhere(np.isnan(out).any(-1)).tolist() == [[0, 0, 3]]
