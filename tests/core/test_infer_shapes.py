"""`infer_shapes`, compared with `jax.eval_shape`, with CANN's cases and with known examples."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_ascend_ops as jao
from tests.core.operators import OPERATORS
from tests.support import cann_cases

UNKNOWN_EXTENT, UNKNOWN_RANK = -1, (-2,)


@pytest.mark.parametrize("case", cann_cases("embedding_bag_cases.json", "infershape_cases"))
def test_canns_cases(case):
    arguments = {name: x for name, x in case.items() if name not in ("id", "source", "expect")}
    shapes = jao.infer_shapes("embedding_bag", **arguments)
    assert {name: list(shapes[name]) for name in case["expect"]} == case["expect"]


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [(operator.name, *example) for operator in OPERATORS for example in operator.shape_examples],
)
def test_examples_with_unknown_extents(name, arguments, expected):
    assert jao.infer_shapes(name, **arguments) == expected


def test_an_elewise_name_may_have_its_prefix():
    assert jao.infer_shapes("elewise.less", x=(2, 1), y=(3,)) == {"y": (2, 3)}


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("tan", {}, "must be one of .*embedding_bag, .*; got 'tan'"),
        ("sin", {}, "missing a required .*argument: 'x'"),
        ("sin", {"x": (1,), "mode": "sum"}, "unexpected keyword argument 'mode'"),
        ("sin", {"x": (None, 3)}, "x must be a shape"),
        ("sin", {"x": (-2, 3)}, r"-1 or more, or be \(-2,\)"),
        *((operator.name, *error) for operator in OPERATORS for error in operator.shape_errors),
    ],
)
def test_bad_input(name, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jao.infer_shapes(name, **arguments)


@pytest.mark.parametrize("name", [each.name for each in OPERATORS if not each.draw_shape_call])
def test_an_operator_that_draws_no_calls_has_no_shape_rule(name):
    with pytest.raises(ValueError, match="operator must be one of"):
        jao.infer_shapes(name)


@pytest.mark.parametrize(
    ("name", "draw_call"),
    [
        pytest.param(name, operator.draw_shape_call, id=name)
        for operator in OPERATORS
        if operator.draw_shape_call
        for name in (operator.name, *operator.variants)
    ],
)
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_inferred_extents_are_correct_whichever_inputs_are_unknown(name, draw_call, data):
    call = draw_call(data.draw)
    infer = functools.partial(jao.infer_shapes, name, **call.attributes)
    inputs = {argument: x.shape for argument, x in call.arrays.items()}
    true_shapes = infer(**inputs)
    traced = jax.eval_shape(functools.partial(call.function, **call.attributes), **call.arrays)
    assert list(true_shapes.values()) == [x.shape for x in jax.tree.leaves(traced)]

    # Hide every extent and every rank, one after another in random order. None stands for the rank.
    extents = [(argument, axis) for argument, x in inputs.items() for axis in range(len(x))]
    ranks = [(argument, None) for argument in inputs if argument not in call.keeps_rank]
    for argument, axis in data.draw(st.permutations(extents + ranks)):
        shape = inputs[argument]
        if axis is None:
            inputs[argument] = UNKNOWN_RANK
        elif shape != UNKNOWN_RANK:
            inputs[argument] = (*shape[:axis], UNKNOWN_EXTENT, *shape[axis + 1 :])
        for output, inferred in infer(**inputs).items():
            if inferred != UNKNOWN_RANK:
                pairs = zip(inferred, true_shapes[output], strict=True)
                assert all(extent in (UNKNOWN_EXTENT, true) for extent, true in pairs)


@pytest.mark.parametrize(
    ("operator", "arguments", "y"),
    [
        (
            "embedding_bag",
            {"weight": (9, 4), "indices": (2, 3), "per_sample_weights": (5,)},
            (2, 4),
        ),
        ("quant_per_channel", {"x": (2, 4), "scale": np.float32(0.5), "offset": (7,)}, (2, 4)),
        ("dynamic_quant", {"x": (2, 0)}, (2, 0)),
        ("lightning_indexer", {"q": (2, 3, 4, 32), "cache": None, "top_k": 5}, (2, 3, 5)),
        ("matmul", {"x1": (3, 2), "x2": (2, 4), "bias": (2, 4)}, (3, 4)),
    ],
)
def test_what_the_result_does_not_depend_on_is_not_checked(operator, arguments, y):
    """The first release answered these, so programs may rely on it."""
    assert jao.infer_shapes(operator, **arguments)["y"] == y
