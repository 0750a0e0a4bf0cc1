"""The bag functions, described for the tests that cover every operator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st

import jax_ascend_ops as jao
from tests.bag import oracle
from tests.core.programs import (
    BATCH_SHAPES,
    EXTENTS,
    FLOATS,
    Operand,
    OperatorUnderTest,
    Probe,
    Program,
    ShapeCall,
    exact_values,
    integers,
    nonempty_cases,
    normal,
    with_gradients,
)
from tests.support import spec

WIDTH = 6
OUTPUTS = ("y", "offset2bag", "bag_size", "max_indices")


# Which check cases the kernels support.


def has_work(table, indices, *others):
    """Whether there are rows, columns, indices and bags.

    The one case without bags has indices and a single offset, which is a last offset.
    """
    has_no_bags = indices.ndim == 1 and indices.size > 1 and others[0].size == 1
    return nonempty_cases(table, indices, *others) and not has_no_bags


def gpu_supports(table, *lists):
    """A row must fill a multiple of 16 bytes, or of 4 if it is quantised."""
    unit = 4 if table.dtype == np.uint8 else 16
    return has_work(table, *lists) and table.shape[1] * table.dtype.itemsize % unit == 0


def tpu_supports(table, *lists):
    is_loadable = table.dtype not in (np.float16, np.uint8)
    return has_work(table, *lists) and table.shape[1] % 128 == 0 and is_loadable


# Programs for export and sharding.


def cotangent_and_table(sizes):
    return [normal((sizes.batch, WIDTH), split=True), normal((sizes.rows, WIDTH))]


def rectangular(sizes):
    return [integers((sizes.batch, sizes.length), sizes.rows, split=True)]


def ragged(sizes, include_last_offset=False):
    count = sizes.batch + 1 if include_last_offset else sizes.batch

    def draw_offsets(rng):
        return np.sort(np.append(rng.integers(0, sizes.count, count - 1), 0))

    return [
        integers((sizes.count,), sizes.rows, split=True),
        # With the last offset, there are too many to divide evenly among the devices.
        Operand((count,), np.int32, draw_offsets, split=not include_last_offset),
    ]


def bag_program(mode, layout, **options):
    """All four outputs, and the table's gradient. `layout` is `ragged` or `rectangular`."""
    name = ", ".join([f"bag {mode}", layout.__name__, *options])
    layout_options = {"include_last_offset": True} if options.get("include_last_offset") else {}
    options["mode"] = mode

    def function(cotangent, table, *lists):
        y, gradient = with_gradients(
            lambda table: jao.embedding_bag(table, *lists, **options), cotangent, table
        )
        return y, tuple(jao.embedding_bag_with_aux(table, *lists, **options)), gradient

    def expected(cotangent, table, *lists):
        outputs = oracle.forward(table, *lists, **options)
        return outputs[0], outputs, oracle.gradients(cotangent, table, *lists, **options)[0]

    def operands(sizes):
        return cotangent_and_table(sizes) + layout(sizes, **layout_options)

    return Program(name, function, expected, operands, may_gather=layout is ragged)


def weighted_bag_program(layout):
    """The result, and the gradients of the table and the weights."""

    def function(cotangent, table, weights, *lists):
        def bag(table, weights):
            return jao.embedding_bag(
                table, *lists, mode="sum", per_sample_weights=weights, scale_grad_by_freq=True
            )

        return with_gradients(bag, cotangent, table, weights)

    def expected(cotangent, table, weights, *lists):
        options = {"mode": "sum", "per_sample_weights": weights}
        gradients = oracle.gradients(cotangent, table, *lists, scale_grad_by_freq=True, **options)
        return oracle.forward(table, *lists, **options)[0], gradients

    def operands(sizes):
        lists = layout(sizes)
        return [*cotangent_and_table(sizes), normal(lists[0].shape, split=True), *lists]

    name = f"bag with weights, {layout.__name__}"
    return Program(name, function, expected, operands, may_gather=layout is ragged)


def quantised_bag_program(bits):
    """Traced quantisation too. Each row holds the lowest and highest code, so none is rounded."""
    top = 2**bits - 1

    def draw(rows, rng):
        return np.pad(rng.integers(0, top, (rows, 6)), ((0, 0), (1, 1)), constant_values=(0, top))

    return Program(
        f"{bits}-bit bag",
        lambda table, *lists: jao.embedding_bag(jao.QuantizedTable.quantize(table, bits), *lists),
        lambda *arrays: oracle.forward(*arrays, mode="mean")[0],
        lambda sizes: [
            Operand((sizes.rows, 8), np.float32, functools.partial(draw, sizes.rows)),
            *ragged(sizes),
        ],
        may_gather=True,
    )


def sparse_gradient_program(mode, layout):
    """The sparse gradient, scattered into a dense one."""

    def function(cotangent, table, *lists):
        rows, values = jao.embedding_bag_sparse_grad(cotangent, table, *lists, mode=mode)
        zeros = jnp.zeros_like(table)
        sharding = jax.typeof(zeros).sharding
        out_sharding = sharding if sharding.mesh.explicit_axes else None
        return zeros.at[rows].set(values, mode="drop", out_sharding=out_sharding)

    return Program(
        f"sparse gradient {mode}, {layout.__name__}",
        function,
        lambda *arrays: oracle.gradients(*arrays, mode=mode)[0],
        lambda sizes: cotangent_and_table(sizes) + layout(sizes),
        may_gather=True,
    )


def renorm_program(max_norm):
    def expected(table, indices):
        norms = np.linalg.norm(np.asarray(table, np.float64), axis=1, keepdims=True)
        shrinks = np.isin(np.arange(len(table)), indices)[:, None] & (norms > max_norm)
        return np.where(shrinks, table * max_norm / (norms + 1e-7), table)

    return Program(
        "renorm",
        functools.partial(jao.embedding_renorm, max_norm=max_norm),
        expected,
        lambda sizes: [normal((sizes.rows, WIDTH)), ragged(sizes)[0]],
        may_gather=True,
    )


# Rows of the support table.

PROBE_INDICES = np.int32([[0, 5], [5, 7]])


def table_gradient(cotangent, table, indices, implementation):
    bag = functools.partial(jao.embedding_bag, indices=indices, implementation=implementation)
    return jax.vjp(bag, table)[1](cotangent)


def bag_probes():
    for dtype in FLOATS:
        table = exact_values(dtype, 8, 128)
        yield Probe("embedding_bag", dtype, jao.embedding_bag, [table, PROBE_INDICES])
        arrays = [table[:2], table, PROBE_INDICES]
        yield Probe("embedding_bag, its gradient", dtype, table_gradient, arrays)
    for bits in (8, 4, 2):
        # With codes from 0 to the top, the scale is 1.
        table = np.arange(8 * 256, dtype=np.float32).reshape(8, 256) * 7 % 2**bits
        bag = functools.partial(quantised_bag, bits)
        arrays = [jao.QuantizedTable.quantize(table, bits).to_torch(), PROBE_INDICES]
        yield Probe(f"embedding_bag, {bits}-bit table", np.uint8, bag, arrays)


def quantised_bag(bits, data, indices, implementation):
    table = jao.QuantizedTable.from_torch(data, bits)
    return jao.embedding_bag(table, indices, implementation=implementation)


def sparse_gradient_probes():
    for dtype in FLOATS:
        table = exact_values(dtype, 8, 128)
        arrays = [table[:2], table, PROBE_INDICES]
        yield Probe("embedding_bag_sparse_grad", dtype, jao.embedding_bag_sparse_grad, arrays)


def renorm_probes():
    for dtype in FLOATS:
        arrays = [exact_values(dtype, 8, 128), PROBE_INDICES, np.float32(1)]
        yield Probe("embedding_renorm", dtype, jao.embedding_renorm, arrays)


# Calls for infer_shapes.


def draw_bag_call(draw, *, sparse_gradient=False):
    rows, width, bags, count = (draw(EXTENTS) for _ in range(4))
    is_ragged, include_last_offset = draw(st.booleans()), draw(st.booleans())
    arrays = {"weight": spec((rows, width))}
    if is_ragged:
        arrays["indices"] = spec((count,), jnp.int32)
        arrays["offsets"] = spec((bags + include_last_offset,), jnp.int32)
    else:
        arrays["indices"] = spec((bags, count), jnp.int32)
    if sparse_gradient:
        arrays["cotangent"] = spec((bags, width))
    return ShapeCall(
        jao.embedding_bag_sparse_grad if sparse_gradient else jao.embedding_bag_with_aux,
        arrays,
        {"mode": draw(st.sampled_from(["sum", "max"])), "include_last_offset": include_last_offset},
        keeps_rank=() if is_ragged else ("indices",),  # indices of unknown rank count as 1-D
    )


def draw_renorm_call(draw):
    table, indices = spec((draw(EXTENTS), draw(EXTENTS))), spec(draw(BATCH_SHAPES), jnp.int32)
    return ShapeCall(jao.embedding_renorm, {"weight": table, "indices": indices}, {"max_norm": 1.0})


def shape_example(weight, indices, offsets, outputs):
    inputs = {"weight": weight, "indices": indices, "offsets": offsets}
    attributes = {"mode": "max", "include_last_offset": True}
    return inputs | attributes, dict(zip(OUTPUTS, outputs, strict=True))


OPERATORS = [
    OperatorUnderTest(
        "embedding_bag",
        variants=("embedding_bag_with_aux",),
        kernels={"cpu": has_work, "cuda": gpu_supports, "tpu": tpu_supports},
        programs=[
            bag_program("max", ragged, padding_idx=0),
            bag_program("mean", ragged),
            bag_program("mean", ragged, include_last_offset=True),
            bag_program("sum", rectangular),
            bag_program("mean", rectangular, padding_idx=0),
            bag_program("max", rectangular),
            weighted_bag_program(ragged),
            weighted_bag_program(rectangular),
            quantised_bag_program(4),
        ],
        probes=bag_probes,
        draw_shape_call=draw_bag_call,
        # As in CANN, one unknown extent makes that input wholly unknown, but no other input.
        shape_examples=[
            shape_example((-1, 16), (30,), (7,), [(6, -1), (30,), (7,), (6, -1)]),
            shape_example((9, 16), (-2,), (-2,), [(-1, 16), (-1,), (-1,), (-1, 16)]),
            shape_example((-2,), (3, 5), None, [(3, -1), (15,), (3,), (3, -1)]),
            shape_example((9, 16), (3, -1), (4,), [(-1, 16), (-1,), (-1,), (-1, 16)]),
        ],
        shape_errors=[
            ({"weight": (3,), "indices": (2, 2)}, "weight must have 2 axes"),
            ({"weight": (3, 3), "indices": (-1,)}, "need offsets"),
            ({"weight": (3, 3), "indices": (2, 2), "mode": "min"}, "mode must be"),
        ],
    ),
    OperatorUnderTest(
        "embedding_bag_sparse_grad",
        kernels={"cpu": has_work, "cuda": gpu_supports},
        programs=[
            sparse_gradient_program("mean", ragged),
            sparse_gradient_program("max", rectangular),
        ],
        probes=sparse_gradient_probes,
        draw_shape_call=functools.partial(draw_bag_call, sparse_gradient=True),
    ),
    OperatorUnderTest(
        "embedding_renorm",
        kernels={},
        programs=[renorm_program(max_norm=1.5)],
        probes=renorm_probes,
        draw_shape_call=draw_renorm_call,
    ),
]
