"""The Hopper kernel on gated layers, 8-bit operands and odd extents, and what its tiling says."""

import re

import jax
import numpy as np
import pytest

from jax_ascend_ops.pallas.matmul.tiling import GPU_SWEEP, gpu_matmul, tpu_matmul
from jax_ascend_ops.pallas.tiling import Declined
from tests.fusion.gpu_forms import BF16, E4M3, EIGHT_BIT, GATED, INT8, ODD, SMALLEST, Form
from tests.fusion.support import SAME_VALUE
from tests.sampling import sample_product
from tests.support import assert_matches, needs_gpu_kernels

pytestmark = pytest.mark.usefixtures("no_races")

# A block gets several tiles, and the ring of stages wraps around.
SMALL_TILES = {"tile_n": 128, "stages": 2, "blocks": 2, "band": 2}


def assert_exact(form, **knobs):
    inputs = form.inputs()
    got = jax.jit(form.kernel(interpret=True, **knobs))(*inputs)
    assert_matches(list(got), form.expected(*inputs), SAME_VALUE)


@needs_gpu_kernels
def test_a_packed_weight_with_odd_extents():
    assert_exact(GATED[0], **SMALL_TILES, teams=1)


@needs_gpu_kernels
@pytest.mark.thorough
def test_ping_pong_with_an_odd_number_of_tiles():
    """Three stages and two steps put each consumer's barriers out of step with the stages."""
    form, knobs = Form(64, 192, 128), {"teams": 2, "tile_n": 64, "stages": 3, "blocks": 1}
    assert form.tiling(**knobs).tile == (64, 64, 64)
    assert_exact(form, **knobs)


@needs_gpu_kernels
@pytest.mark.thorough
@sample_product(5, form=GATED[1:] + EIGHT_BIT + ODD, teams=[1, 2])
def test_layouts_dtypes_and_edges(form, teams):
    assert_exact(form, **SMALL_TILES, teams=teams)


@needs_gpu_kernels
@pytest.mark.thorough
@sample_product(1, tile=[(64, 256, 128), (128, 64, 128)])
def test_fp8_in_two_partial_sums(tile):
    form, knobs = Form(*tile[:2], 256, E4M3), {"teams": 2, "tile_n": tile[1]}
    assert form.tiling(**knobs).tile == tile
    assert_exact(form, **knobs)


@needs_gpu_kernels
@pytest.mark.thorough
@sample_product(2, form=SMALLEST, knobs=[{}, *GPU_SWEEP])
def test_every_tiling_of_the_sweep_on_the_smallest_shapes(form, knobs):
    assert_exact(form, **knobs)


@needs_gpu_kernels
def test_int8_sums_are_exact_beyond_the_precision_of_float32():
    form, rng = Form(64, 64, 1280, INT8, results=(np.int32,)), np.random.default_rng(0)
    x1, x2 = rng.integers(-128, -120, (2, 64, 1280)).astype(INT8)
    expected = np.int64(x1) @ np.int64(x2).T
    assert (np.float32(expected) != expected).any()
    (got,) = form.kernel(lambda sums, *_: sums, interpret=True)(x1, [x2], form.inputs()[2])
    assert_matches(got[0], np.int32(expected))


@needs_gpu_kernels
def test_the_copies_of_ragged_matrices_lower(x64):
    """The interpreter never sees them, and the compile checks use only one version of JAX."""
    form = Form(67, 68, 72, matrix=np.float32, results=(np.float32, BF16))
    device = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=1, platform="cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        traced = jax.jit(form.kernel(interpret=False, teams=2)).trace(*form.specs)
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("knobs", GPU_SWEEP)
def test_a_result_of_one_chunk_has_tiles_of_one_chunk(knobs):
    """On a GPU a second chunk would overwrite the first. The interpreter does not show that."""
    assert Form(128, 64, 64).tiling(**knobs).tile[1] == 64


@pytest.mark.parametrize(
    ("form", "strategy", "tile"),
    [
        (Form(8192, 8192, 512), "ping_pong", (128, 128)),
        (Form(8192, 8192, 512, columns=(0, 0)), "ping_pong", (64, 128)),
        (Form(8192, 8192, 512, matrix=np.float32), "ping_pong", (64, 128)),
        (Form(8192, 8192, 4096, INT8), "ping_pong", (128, 128)),
        (Form(8192, 8192, 1024, E4M3), "ping_pong", (64, 128)),
        (Form(8192, 8192, 512, E4M3, columns=(0, 0)), "ping_pong", (64, 128)),
        (Form(2**16, 64, 512, E4M3, columns=(0, 0)), "ping_pong", (64, 64)),
        (Form(8192, 8192, 4096), "cooperative", (128, 256)),
        (Form(8192, 8192, 4096, E4M3), "cooperative", (128, 128)),
        (Form(8192, 8192, 1024, E4M3, columns=(0, 0)), "cooperative", (128, 128)),
        (Form(1024, 2048, 512), "cooperative", (128, 128)),
    ],
    ids=str,
)
def test_consumers_take_turns_unless_k_is_long_or_tiles_are_few(form, strategy, tile):
    assert (form.tiling().strategy, form.tiling().tile[:2]) == (strategy, tile)


def test_an_epilogue_that_fits_only_one_consumer_is_still_fused():
    form = Form(64, 2**16, 64, results=(np.float32,) * 8)
    with pytest.raises(Declined, match="must fit in shared memory"):
        form.tiling(teams=2)
    assert form.tiling().strategy == "cooperative"


def test_two_products_share_the_registers():
    assert Form(4096, 4096, 512).tiling(tile_n=256).tile[1] == 256
    assert Form(4096, 4096, 512, columns=(0, 0)).tiling(tile_n=256).tile[1] == 128
    with pytest.raises(Declined, match="at most two products at once; got 3"):
        gpu_matmul(Form(64, 64, 64, columns=(0, 0, 0)).problem, 132)


@pytest.mark.parametrize(
    "form",
    [
        Form(1001, 50257, 776),
        Form(1001, 3000, 776, layout="kn", columns=(0, 3000), matrix=BF16),
        Form(1000, 3000, 777, layout="mn"),
        Form(1001, 3001, 784, INT8, columns=(0, 3001)),
    ],
    ids=str,
)
def test_odd_extents_need_no_copy_where_rows_are_aligned(form):
    assert form.tiling().copies is None
    assert form.tiling().reason_to_avoid is None


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (Form(512, 50257, 768, layout="kn"), "pad x2, .* N = 50257 is not a multiple of 8"),
        (Form(512, 512, 776, INT8), "pad x1, .* K = 776 is not a multiple of 16; XLA must pad x2"),
        (Form(515, 512, 512, layout="mk"), "pad x1, .* M = 515 is not"),
        (Form(512, 515, 512, matrix=np.float32), "float32 matrix, .* N = 515 .* multiple of 4"),
        (Form(512, 68, 512, layout="kn", columns=(0, 68)), "columns of x2 from 68 on"),
        (Form(512, 67, 512, layout="kn", columns=(0, 67)), "pad x2, .* its width = 134"),
    ],
    ids=str,
)
def test_a_padded_copy_is_named_and_avoided(form, message):
    tiling = form.tiling()
    assert re.search(message, tiling.copies)
    assert tiling.copies in tiling.reason_to_avoid


@pytest.mark.parametrize(("dtype", "enough_rows"), [(INT8, 512), (E4M3, 1024)])
def test_transposing_8_bit_weights_pays_for_many_rows(dtype, enough_rows):
    many, few = (Form(m, 4096, 2048, dtype, "kn").tiling() for m in (enough_rows, enough_rows - 1))
    assert re.search(r"transpose x2, .* as \[N, K\] instead of \[K, N\]", many.copies)
    assert many.reason_to_avoid is None
    assert "transposing moves 16,777,216 bytes" in few.reason_to_avoid


def test_a_few_rows_are_left_to_the_vendor():
    assert Form(63, 4096, 4096).tiling().copies is None
    assert "x1 has only M = 63 rows" in Form(63, 4096, 4096).tiling().reason_to_avoid
    assert Form(64, 4096, 4096).tiling().reason_to_avoid is None


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (Form(128, 128, 128, columns=(0, 0)), "one product at a time"),
        (Form(128, 128, 128, columns=(128,)), "packed weight"),
        (Form(128, 128, 128, INT8), "8-bit operands; got int8"),
        (Form(128, 128, 128, E4M3), "8-bit operands; got float8_e4m3fn"),
    ],
    ids=str,
)
def test_the_tpu_kernel_declines_these_forms(form, message):
    with pytest.raises(Declined, match=message):
        tpu_matmul(form.problem)
