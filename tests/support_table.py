"""Makes docs/support.md, a column at a time: `python -m tests.support_table COLUMN`.

Each cell is the outcome of a check, and one that fails stops the run. `.ci/support` runs them all.
"""

import functools
import importlib.util
import itertools
import os
import pathlib
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from jax_ascend_ops.core.device import NAMED_DEVICES, declare_tpu_kind, local_device
from jax_ascend_ops.core.implementations import COMPILED_KERNELS
from tests.compile.targets import GPUS, TPUS, Target
from tests.elewise import oracle as elewise_oracle
from tests.support import ROOT, spec

PAGE = ROOT / "docs/support.md"
INTERPRETERS = {"interpret_gpu": "h100", "interpret_tpu": "v5e"}
ON_THE_CPU = ("xla", "pallas_cpu")
COLUMNS = (*ON_THE_CPU, "interpret_gpu", *GPUS, "interpret_tpu", *TPUS)
NO_KERNEL = "-"


def eighths(dtype, *shape):
    """Small enough for sums and products to be exact in any order. Never 0, so they can divide."""
    values = np.random.default_rng(shape).choice([-2, -1, 1, 2], shape)
    return (values if np.dtype(dtype).kind in "biu" else values / 8).astype(dtype)


def table_gradient(cotangent, table, indices, implementation):
    bag = functools.partial(jao.embedding_bag, indices=indices, implementation=implementation)
    return jax.vjp(bag, table)[1](cotangent)


def fused(a, b, implementation):
    def layer(a, b):
        return jax.nn.relu(jnp.matmul(a, b)) + a

    return (
        layer if implementation == "reference" else jao.fuse(layer, implementation=implementation)
    )(a, b)


@functools.cache
def probes():
    """By operator and dtype, a function and arrays of a size that the kernels take."""
    found, indices = {}, np.int32([[0, 5], [5, 7]])
    empty = jao.IndexerCache.empty(2, 64, 128)
    cache = empty.write(eighths(np.float32, 128, 128), np.arange(128))
    for dtype in elewise_oracle.FLOATS:
        table, pair = eighths(dtype, 8, 128), [eighths(dtype, 128, 128)] * 2
        reading = [eighths(dtype, 1, 1, 8, 128), eighths(dtype, 1, 1, 8), cache]
        reading += [np.int32([[1, 0]]), np.int32([100])]
        for name, call in {
            "embedding_bag": (jao.embedding_bag, [table, indices]),
            "embedding_bag, its gradient": (table_gradient, [table[:2], table, indices]),
            "embedding_bag_sparse_grad": (
                jao.embedding_bag_sparse_grad,
                [table[:2], table, indices],
            ),
            "embedding_renorm": (jao.embedding_renorm, [table, indices, np.float32(1)]),
            "indexer_quant_cache": (jao.IndexerCache.write, [empty, table[:2], indices[0]]),
            "indexer_scores": (jao.indexer_scores, reading),
            "lightning_indexer": (functools.partial(jao.lightning_indexer, top_k=4), reading),
            "matmul": (jao.matmul, pair),
            "fuse": (fused, pair),
        }.items():
            found[name, str(dtype)] = call
    for dtype in (
        *elewise_oracle.FLOATS,
        "bool",
        *(f"{s}int{n}" for s in ("", "u") for n in (8, 16, 32)),
    ):
        found["tensor_equal", str(dtype)] = jao.tensor_equal, [eighths(dtype, 32, 128)] * 2
    for name, dtypes, options in elewise_oracle.CALLS:
        arrays = [eighths(dtypes[0], 32, 128), *(eighths(each, 128) for each in dtypes[1:])]
        function = functools.partial(getattr(jao.elewise, name), **options)
        dtype = dtypes[name == "dequant_per_channel"]
        found.setdefault((f"elewise.{name}", str(dtype)), (function, arrays))
    return found


def kernel_for(device):
    return COMPILED_KERNELS[NAMED_DEVICES[device].platform].name


def has_kernel(function, arrays, column):
    device = "cpu" if column in ON_THE_CPU else INTERPRETERS.get(column, column)
    kernel = kernel_for(device)
    try:
        named = functools.partial(function, implementation=kernel)
        return jao.explain(named, *arrays, device=device)[-1].implementation == kernel and (
            function is not table_gradient or device not in TPUS
        )
    except jao.UnsupportedError:
        return False


@functools.cache
def compiler(name):
    folder = tempfile.mkdtemp()
    os.environ.update(MOSAIC_GPU_DUMP_TO=folder)
    return Target(name, pathlib.Path(folder))


def cell(function, arrays, column):
    if column != "xla" and not has_kernel(function, arrays, column):
        return NO_KERNEL
    if column in (*ON_THE_CPU, *INTERPRETERS):
        jao.testing.assert_agree(function, *arrays, implementations=column)
        return "interpreted" if column in INTERPRETERS else "run"
    kernel = kernel_for(column)
    if NAMED_DEVICES[column].kind in local_device().kind:
        jao.testing.assert_agree(function, *arrays, implementations=kernel)
        return "run"
    named = functools.partial(function, implementation=kernel)
    types = jax.tree.map(lambda x: spec(x.shape, x.dtype), arrays)
    if column in TPUS and importlib.util.find_spec("libtpu") is None:
        with declare_tpu_kind(NAMED_DEVICES[column]):
            lowered = jax.jit(named).trace(*types).lower(lowering_platforms=("tpu",))
        assert "tpu_custom_call" in lowered.as_text()
        return "lowered"
    assert compiler(column).custom_call in compiler(column).compile(named, *types).text
    return "compiled"


def read():
    """The page's cells by operator and dtype."""
    rows = [line.split("|")[1:-1] for line in PAGE.read_text().splitlines() if line[:3] == "| `"]
    return {
        (name.strip(" `"), dtype): dict(zip(COLUMNS, map(str.strip, cells), strict=True))
        for name, dtypes, *cells in rows
        for dtype in dtypes.strip().split(", ")
    }


def write(cells):
    """Dtypes with the same outcomes share a row."""
    rows = {}
    for (name, dtype), outcomes in cells.items():
        rows.setdefault((name, *(outcomes.get(c, "?") for c in COLUMNS)), []).append(dtype)
    order = list(dict.fromkeys(name for name, _ in cells))
    lines = [f"| Operator | Dtypes | {' | '.join(COLUMNS)} |", "|---" * (2 + len(COLUMNS)) + "|"]
    for (name, *outcomes), dtypes in sorted(rows.items(), key=lambda row: order.index(row[0][0])):
        lines.append(f"| `{name}` | {', '.join(dtypes)} | {' | '.join(outcomes)} |")
    prose = itertools.takewhile(lambda x: x[:10] != "| Operator", PAGE.read_text().splitlines())
    PAGE.write_text("\n".join([*prose, *lines, ""]))


if __name__ == "__main__":
    import fcntl

    column = sys.argv[1]
    outcomes = {key: cell(*probe, column) for key, probe in probes().items()}
    with PAGE.open() as lock:  # columns are made side by side
        fcntl.flock(lock, fcntl.LOCK_EX)
        before = read()
        write({key: before.get(key, {}) | {column: outcomes[key]} for key in outcomes})
