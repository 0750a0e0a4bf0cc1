"""infer_shapes, against upstream's table and jax.eval_shape."""

import functools

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jax_ascend_ops as jao
from tests.elewise import oracle as elewise_oracle
from tests.support import spec, upstream_cases

BAG_OUTPUTS = ("y", "offset2bag", "bag_size", "max_indices")


@pytest.mark.parametrize("case", upstream_cases("embedding_bag_cases.json", "infershape_cases"))
def test_upstreams_cases(case):
    given = {name: x for name, x in case.items() if name not in ("id", "source", "expect")}
    shapes = jao.infer_shapes("embedding_bag", **given)
    assert {name: list(shapes[name]) for name in case["expect"]} == case["expect"]


@pytest.mark.parametrize(
    ("weight", "indices", "offsets", "wanted"),
    [
        ((-1, 16), (30,), (7,), [(6, -1), (30,), (7,), (6, -1)]),
        ((9, 16), (-2,), (-2,), [(-1, 16), (-1,), (-1,), (-1, 16)]),
        ((-2,), (3, 5), None, [(3, -1), (15,), (3,), (3, -1)]),
        ((9, 16), (3, -1), (4,), [(-1, 16), (-1,), (-1,), (-1, 16)]),
    ],
)
def test_the_bag_judges_each_input_apart(weight, indices, offsets, wanted):
    inputs = {"weight": weight, "indices": indices, "offsets": offsets}
    shapes = jao.infer_shapes("embedding_bag", **inputs, mode="max", include_last_offset=True)
    assert shapes == dict(zip(BAG_OUTPUTS, wanted, strict=True))


@pytest.mark.parametrize(
    ("operator", "arguments", "wanted"),
    [
        ("add", {"x": (-1, 1, 5, -1), "y": (-1, -1, 1)}, {"y": (-1, -1, 5, -1)}),
        ("elewise.less", {"x": (-2,), "y": (3,)}, {"y": (-2,)}),
        ("dynamic_quant", {"x": (-2,)}, {"y": (-2,), "scale": (-2,)}),
        ("tensor_equal", {"x": (-2,), "y": ()}, {"output_z": (1,)}),
        ("matmul", {"x1": (4, -1, 8), "x2": (-1, -1), "bias": (1, 6)}, {"y": (4, -1, 6)}),
        ("lightning_indexer", {"q": (-2,), "lengths": (3,), "top_k": 9}, {"y": (3, -1, 9)}),
        (
            "indexer_quant_cache",
            {"cache": (-1, 4, 1, 32), "cache_scale": (-2,)},
            {"cache": (-1, 4, 1, 32), "cache_scale": (-2,)},
        ),
        (
            "indexer_scores",
            {"q": (-1, 1, 4, 32), "cache": jao.IndexerCache.empty(2, 4, 32), "block_table": (2, 3)},
            {"y": (2, 1, 12)},
        ),
    ],
)
def test_what_stays_known(operator, arguments, wanted):
    assert jao.infer_shapes(operator, **arguments) == wanted


@pytest.mark.parametrize(
    ("operator", "arguments", "message"),
    [
        ("tan", {}, "must be one of embedding_bag, .*; got 'tan'"),
        ("sin", {}, "missing a required argument: 'x'"),
        ("sin", {"x": (1,), "mode": "sum"}, "unexpected keyword argument 'mode'"),
        ("sin", {"x": (None, 3)}, "x must be a shape"),
        ("sin", {"x": (-2, 3)}, r"-1 or more, or be \(-2,\)"),
        ("add", {"x": (-1, 2), "y": (3,)}, "must broadcast"),
        ("matmul", {"x1": (-1, 2), "x2": (3, 4)}, "K of x1 and x2 must agree; got 2 and 3"),
        ("embedding_bag", {"weight": (3,), "indices": (2, 2)}, "weight must have 2 axes"),
        ("embedding_bag", {"weight": (3, 3), "indices": (-1,)}, "need offsets"),
        ("embedding_bag", {"weight": (3, 3), "indices": (2, 2), "mode": "min"}, "mode must be"),
    ],
)
def test_bad_input(operator, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jao.infer_shapes(operator, **arguments)


EXTENT = st.integers(0, 4)
ELEWISE = {name: (dtypes, options) for name, dtypes, options in elewise_oracle.CALLS}
OPERATORS = [name for name in jao.__all__ if name.startswith(("embedding", "indexer", "light"))]
OPERATORS += ["matmul", "tensor_equal", *jao.elewise.__all__]


def integers(*shape):
    return spec(shape, jnp.int32)


def stretched(draw, shape):
    """A shape that broadcasts to `shape`."""
    return tuple(draw(st.sampled_from([n, 1])) for n in shape[draw(st.integers(0, len(shape))) :])


def draw_call(draw, operator):
    """The arrays and the attributes of a valid call."""
    a, b, c, d = (draw(EXTENT) for _ in range(4))
    first, second = draw(st.booleans()), draw(st.booleans())
    batch = tuple(draw(st.lists(EXTENT, max_size=2)))
    stored = spec((a + 1, b + 1, 1, 32), jnp.float8_e4m3fn)
    if operator == "embedding_renorm":
        return {"weight": spec((a, b)), "indices": integers(*batch)}, {"max_norm": 1.0}
    if operator.startswith("embedding"):
        arrays = {"weight": spec((a, b)), "indices": integers(c, d)}
        if first:
            arrays |= {"indices": integers(d), "offsets": integers(c + second)}
        if "grad" in operator:
            arrays["cotangent"] = spec((c, b))
        return arrays, {
            "mode": draw(st.sampled_from(["sum", "max"])),
            "include_last_offset": second,
        }
    if operator == "indexer_quant_cache":
        scales, tokens = spec((a + 1, b + 1, 1, c + 1)), {"slot_mapping": integers(d)}
        return {"cache": stored, "cache_scale": scales, "x": spec((d, 32)), **tokens}, {}
    if "indexer" in operator:
        arrays = {"q": spec((c, d, 2, 32)), "weights": spec((c, d, 2)), "cache": stored}
        arrays |= {"block_table": integers(c, draw(EXTENT)), "lengths": integers(c)}
        return arrays, {"top_k": a + 1} if "light" in operator else {}
    if operator == "matmul":
        matrices = (a, b)[:: -1 if first else 1], (b, c)[:: -1 if second else 1]
        arrays = {f"x{i}": spec(stretched(draw, batch) + x) for i, x in enumerate(matrices, 1)}
        return arrays | {"bias": spec((c,))} if d else arrays, {
            "transpose_x1": first,
            "transpose_x2": second,
        }
    dtypes, options = ELEWISE.get(operator, ([jnp.float32] * 2, {}))
    shape = (*batch, a, b + 1)
    if len(dtypes) == 2:
        shapes = {"x": stretched(draw, shape), "y": stretched(draw, shape)}
    else:
        shapes = {"x": shape, "scale": shape[-1:], "offset": shape[-1:]}
    arrays = {
        name: spec(x, dtype) for (name, x), dtype in zip(shapes.items(), dtypes, strict=False)
    }
    return arrays, {"asymmetric": first} if operator == "dynamic_quant" else options


def traced_shapes(operator, arrays, attributes):
    name = "embedding_bag_with_aux" if operator == "embedding_bag" else operator
    function = getattr(jao.elewise if name in ELEWISE else jao, name)

    def call(**arrays):
        if "q" in arrays:
            scales = jnp.zeros((*arrays["cache"].shape[:3], 1))
            arrays["cache"] = jao.IndexerCache.from_arrays(arrays["cache"], scales)
        return function(**arrays, **attributes)

    return [x.shape for x in jax.tree.leaves(jax.eval_shape(call, **arrays))]


@pytest.mark.parametrize("operator", OPERATORS)
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_known_extents_are_the_true_ones_whatever_is_hidden(operator, data):
    arrays, attributes = draw_call(data.draw, operator)
    infer = functools.partial(jao.infer_shapes, operator, **attributes)
    inputs = {name: x.shape for name, x in arrays.items()}
    true = infer(**inputs)
    traced = [(1,)] if operator == "tensor_equal" else traced_shapes(operator, arrays, attributes)
    assert list(true.values()) == traced

    places = [(name, axis) for name, x in inputs.items() for axis in (*range(len(x)), None)]
    for name, axis in data.draw(st.permutations(places)):
        if axis is None and (name, len(inputs[name])) != ("indices", 2):  # (-2,) counts as 1-D
            inputs[name] = (-2,)
        elif axis is not None and inputs[name] != (-2,):
            inputs[name] = (*inputs[name][:axis], -1, *inputs[name][axis + 1 :])
        for output, shape in infer(**inputs).items():
            if shape != (-2,):
                assert all(n in (-1, m) for n, m in zip(shape, true[output], strict=True))
