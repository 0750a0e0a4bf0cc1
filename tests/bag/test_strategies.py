"""Which strategy each call gets, and XLA's forward strategies around their boundaries."""

import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jax_ascend_ops as jao
from tests.bag.support import (
    MODES,
    XLA_SCATTER,
    XLA_TREE,
    assert_like_oracle,
    draw_bags,
    each_thorough,
    strategies,
)
from tests.sampling import sample_product
from tests.support import CPU_KERNEL, on_cpu_only, spec, tiled

RAGGED = spec((2**17,), jnp.int32), spec((4096,), jnp.int32)
RECTANGULAR = (spec((4096, 32), jnp.int32),)


def strategies_of_a_step(implementation, rows, bags, device):
    """The strategies of the forward pass and of the dense gradient."""

    def loss(table, *bags):
        return jao.embedding_bag(table, *bags, implementation=implementation).sum()

    found = strategies(jax.grad(loss), spec((rows, 128)), *bags, device=device)
    return found["embedding_bag"], found["embedding_bag_grad"]


@pytest.mark.parametrize(
    ("device", "rows", "bags", "expected"),
    [
        ("cpu", 500_000, RAGGED, ("scatter", "lookup")),
        ("cpu", 50_000_000, RECTANGULAR, ("columns", "sort")),
        ("h100", 500_000, RAGGED, ("tree", "tree")),
        ("v5e", 500_000, RECTANGULAR, ("columns", "tree")),
    ],
)
def test_xla_strategies_at_real_sizes(device, rows, bags, expected):
    assert strategies_of_a_step("xla", rows, bags, device) == expected


@pytest.mark.parametrize("bags", [RAGGED, RECTANGULAR], ids=["ragged", "2-D"])
def test_tests_can_force_a_strategy(bags):
    for forced in ("tree", "scatter"):
        bag = functools.partial(jao.embedding_bag, implementation=tiled("xla", strategy=forced))
        assert strategies(bag, spec((9, 4)), *bags, device="cpu") == {"embedding_bag": forced}
    for forced in ("tree", "sort"):
        assert strategies_of_a_step(tiled("xla", strategy=forced), 9, bags, "cpu")[1] == forced


def assert_2d_bags_like_oracle(mode, length, strategy):
    table, indices, _ = draw_bags([length] * 3, 50, 65)
    operands, options = (table, indices.reshape(3, -1)), {"mode": mode, "implementation": "xla"}
    (call,) = jao.explain(functools.partial(jao.embedding_bag_with_aux, **options), *operands)
    assert (call.tiling.strategy, call.tiling.group) == (strategy, 8)
    assert_like_oracle(*operands, **options)


@pytest.mark.parametrize("mode", ["sum", "max"])
@sample_product(1, length=[8, 9, 17, 24])
def test_2d_lengths_around_the_group_size(mode, length):
    """One group, one more column, and two steps of the loop after a short or a full group."""
    assert_2d_bags_like_oracle(mode, length, "columns")


@on_cpu_only
@pytest.mark.thorough
@pytest.mark.parametrize(("length", "strategy"), [(1024, "columns"), (1025, "scatter")])
def test_long_2d_bags_are_pooled_as_ragged_ones(length, strategy):
    assert_2d_bags_like_oracle("mean", length, strategy)


@pytest.mark.parametrize(
    "implementation", [*each_thorough("xla"), XLA_TREE, XLA_SCATTER, CPU_KERNEL]
)
@pytest.mark.parametrize("mode", [*each_thorough("sum"), "mean", *each_thorough("max")])
def test_long_and_uneven_bags(implementation, mode):
    table, indices, bounds = draw_bags([0, 513, 7, 8, 9, 0, 1025, 16, 17, 128, 129, 0], 300, 33)
    assert_like_oracle(
        table,
        indices,
        bounds[:-1],
        mode=mode,
        padding_idx=7,
        absolute=3e-4,
        implementation=implementation,
    )


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ["xla", XLA_SCATTER, CPU_KERNEL])
@pytest.mark.parametrize("mode", MODES)
@hypothesis.settings(max_examples=40, derandomize=True, deadline=None, database=None)
@hypothesis.given(
    cuts=st.lists(st.integers(0, 40), min_size=5, max_size=5),
    indices=st.lists(st.integers(0, 5), min_size=40, max_size=40),
)
def test_any_offsets_and_tail(implementation, mode, cuts, indices):
    table = draw_bags([], 6, 3)[0].round()  # Rounding makes many ties.
    assert_like_oracle(
        table,
        np.int32(indices),
        np.int32([0, *sorted(cuts)]),
        mode=mode,
        include_last_offset=True,
        padding_idx=1,
        implementation=implementation,
    )


def test_the_tree_makes_enough_passes_for_its_longest_bag():
    """A pass merges 8 groups, so the 9th and the 65th each need one more. Groups have 2 rows."""
    table, indices, _ = draw_bags([140], 140, 3)
    for groups in (8, 9, 64, 65):
        assert_like_oracle(
            table,
            indices,
            [0, 2 * groups],
            mode="sum",
            include_last_offset=True,
            implementation=tiled("xla", strategy="tree", group=2),
        )
