"""`QuantizedTable`: PyTorch's bytes, and bags that are pooled from them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.bag import oracle
from tests.bag.support import CLOSE, draw_bags, weights_if_sum
from tests.core.meshes import AXIS_TYPES, mesh_of
from tests.sampling import sample_cases
from tests.support import (
    CPU_KERNEL,
    GPU_KERNELS,
    ROOT,
    assert_matches,
    on_cpu_only,
    thorough,
    tiled,
)

ROW = np.float32([[0, 1, 2, -1, 0.5, 0.25, 1.5, 2]])
ROW_BYTES = {8: "55aaff00806ad4ff c1c0403c 000080bf", 4: "a50f68fd 6632 00bc"}
quantize = jao.QuantizedTable.quantize


def unpack(data, bits):
    """The format, read in float64."""
    trailer = 8 if bits == 8 else 4
    scale, bias = data[:, -trailer:].copy().view(f"<f{trailer // 2}").astype(np.float64).T
    code_bits = np.unpackbits(data[:, :-trailer], 1, bitorder="little").reshape(len(data), -1, bits)
    return (code_bits @ 2 ** np.arange(bits)) * scale[:, None] + bias[:, None]


def varied_rows():
    """Spreads from 1e-9 to 1e3 around several centres, and constant rows."""
    rng = np.random.default_rng(0)
    spreads, centres = 10 ** rng.uniform(-9, 3, (4000, 1)), rng.choice([0, 1, -30.01], (4000, 1))
    spreads[::100] = 0
    return np.float32(centres + spreads * rng.standard_normal((4000, 64)))


@pytest.mark.parametrize("bits", ROW_BYTES)
def test_the_bytes_of_a_known_row(bits):
    table = quantize(ROW, bits)
    assert table.to_torch().tobytes() == bytes.fromhex(ROW_BYTES[bits])
    assert (table.shape, table.bits, table.nbytes) == ((1, 8), bits, 2 * bits)
    assert repr(table) == f"QuantizedTable(1 x 8, bits={bits})"


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_the_first_zero_of_a_row_gives_the_bias_its_sign(bits):
    rows = np.float32([[0.0, -0.0, 1, 2], [-0.0, 0.0, 1, 2]])
    assert quantize(rows, bits).to_torch()[:, -1].tolist() == [0, 0x80]


@pytest.mark.parametrize(("bits", "name"), [(8, "byte"), (4, "4bit"), (2, "2bit")])
@pytest.mark.needs_package("torch")
@pytest.mark.thorough
def test_pytorchs_bytes_and_sums(bits, name):
    import torch

    rows, ops = varied_rows(), torch.ops.quantized
    theirs = getattr(ops, f"embedding_bag_{name}_prepack")(torch.tensor(rows))
    assert_matches(quantize(rows, bits).to_torch(), theirs.numpy())
    indices, offsets = np.flatnonzero(abs(rows).max(1) < 2)[:50], np.int64([0, 7, 7, 30])
    bag = getattr(ops, f"embedding_bag_{name}_rowwise_offsets")
    y = jao.embedding_bag(jao.QuantizedTable.from_torch(theirs, bits), indices, offsets, mode="sum")
    assert_matches(y, bag(theirs, torch.tensor(indices), torch.tensor(offsets)).numpy(), CLOSE)


@on_cpu_only
@pytest.mark.parametrize("bits", [thorough(8), 4, thorough(2)])
def test_traced_quantisation_gives_the_same_bytes_and_nan_for_a_bad_row(bits):
    rows = varied_rows()
    expected = quantize(rows, bits).to_torch()
    rows[0, 5], rows[1, 0] = np.nan, np.inf
    table = jax.jit(functools.partial(quantize, bits=bits))(rows)
    assert_matches(table.to_torch()[2:], expected[2:])
    values = np.asarray(table.dequantize())
    assert np.isnan(values[:2]).all()
    np.testing.assert_allclose(values[2:], unpack(expected[2:], bits), atol=1e-3, rtol=1e-6)


def assert_pools_correctly(bits, width, mode, implementation, lengths=(0, 3, 1, 19, 0, 8)):
    table, indices, offsets = draw_bags(lengths, 9, width)
    table, weights = quantize(table, bits), weights_if_sum(mode, len(indices), np.float32)
    options = {"mode": mode, "per_sample_weights": weights, "padding_idx": 2}
    y = jao.embedding_bag(table, indices, offsets[:-1], **options, implementation=implementation)
    expected = oracle.forward(unpack(table.to_torch(), bits), indices, offsets[:-1], **options)[0]
    assert_matches(y, np.float32(expected), CLOSE)


@pytest.mark.parametrize("implementation", [thorough("reference"), thorough("xla"), CPU_KERNEL])
@sample_cases(
    2,
    ("bits", "width", "mode"),
    [
        (8, 1, "sum"),
        (8, 100, "mean"),
        (4, 6, "sum"),
        (4, 270, "mean"),
        (2, 4, "mean"),
        (2, 92, "sum"),
    ],
)
def test_bags(bits, width, mode, implementation):
    assert_pools_correctly(bits, width, mode, implementation)


@pytest.mark.cpu_kernels
@pytest.mark.thorough
def test_long_bags_on_the_cpu_kernel():
    request = tiled("pallas_cpu", columns=16, segment=8, compensate_every=2, bags_per_block=2)
    assert_pools_correctly(4, 38, "sum", request)


@pytest.mark.parametrize("implementation", GPU_KERNELS)
@pytest.mark.parametrize(
    ("bits", "width", "mode", "knobs"),
    [
        (8, 40, "sum", {}),  # The last load of 16 bytes holds the scale and the bias too.
        (4, 512, "mean", {"segment": 3}),
        (2, 16, "sum", {}),
    ],
)
@pytest.mark.usefixtures("no_races")
@pytest.mark.thorough
def test_bags_on_the_gpu_kernel(bits, width, mode, knobs, implementation):
    forced = tiled(implementation, rows_in_flight=2, **knobs)
    assert_pools_correctly(bits, width, mode, forced, lengths=(0, 10, 2))


@pytest.mark.parametrize("implementation", [thorough("xla"), CPU_KERNEL])
def test_a_traced_index_outside_the_table_makes_its_bag_nan(implementation):
    bag = functools.partial(jao.embedding_bag, quantize(np.float32([[0, 3, 1, 2]]), 2))
    y = jax.jit(functools.partial(bag, implementation=implementation))(np.int32([[0], [1], [-1]]))
    assert_matches(y, np.float32([[0, 3, 1, 2], [np.nan] * 4, [np.nan] * 4]))


@on_cpu_only
@pytest.mark.thorough
def test_a_quantised_table_that_is_split_by_rows():
    table, indices, offsets = draw_bags((4, 0, 9), 8, 6)
    table, mesh = quantize(table, 4), mesh_of(AXIS_TYPES[0], rows=4)
    y = jao.sharded.embedding_bag(table, indices, offsets[:-1], mesh=mesh, axis_name="rows")
    expected = oracle.forward(unpack(table.to_torch(), 4), indices, offsets[:-1], mode="mean")[0]
    assert_matches(y, np.float32(expected), CLOSE)


def test_files(tmp_path):
    quantize(ROW, 4).save(tmp_path / "table")
    for path in (tmp_path / "table", ROOT / "tests/data/quantized_table_v1.npz"):
        table = jao.QuantizedTable.load(path)
        assert (table.bits, table.to_torch().tobytes()) == (4, bytes.fromhex(ROW_BYTES[4]))
    with pytest.raises(ValueError, match="not written by QuantizedTable"):
        jao.QuantizedTable.load(ROOT / "tests/data/indexer_cache_saved_v1.npz")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(ROW, 3), "bits must be 8, 4 or 2"),
        (lambda: quantize(ROW[:, :6], 2), "multiple of 4 columns"),
        (lambda: quantize(ROW[0]), "weight must have 2 axes"),
        (lambda: quantize([[0, 1], [np.nan, 1]]), r"weight\[1\] runs from nan"),
        (lambda: quantize([[-3e38, 3e38]]), "finite in float32"),
        (lambda: quantize([[0, 7e4]], 4), "finite in float16"),
        (lambda: jao.QuantizedTable.from_torch(ROW), "data must be uint8"),
        (lambda: jao.QuantizedTable.from_torch(np.uint8(ROW)), "more than 8 bytes"),
        (lambda: jao.embedding_bag(quantize(ROW), [[0]], mode="max"), "'sum' or 'mean' for a"),
        (lambda: jao.embedding_bag(quantize(ROW), [[1]]), "outside the table"),
        (lambda: jao.embedding_bag_sparse_grad(ROW, quantize(ROW), [[0]]), "only for serving"),
        (lambda: jao.embedding_renorm(quantize(ROW), [0], 1), "only for serving"),
        (lambda: jax.tree.map(jnp.float32, quantize(ROW)).dequantize(), "must be uint8"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
