"""The Hopper kernel of sparse attention in the interpreter, against float64 NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.pallas.attention.gpu_tiling import GPU_SWEEP
from jax_ascend_ops.testing.comparison import Tolerance
from tests.attention import cache_oracle, oracle
from tests.support import assert_matches, needs_gpu_kernels, spec, thorough, tiled

pytestmark = [needs_gpu_kernels, pytest.mark.usefixtures("no_races")]

SCALE, KEYS, BLOCK_SIZE = 0.15, 40, 8
LSE_CLOSE = Tolerance(ulps=8, absolute=1e-5)


@dataclasses.dataclass
class Problem:
    """A call in the MLA form. `k` holds floats, and `stored` is what the library gets for them."""

    q: np.ndarray
    k: np.ndarray
    stored: object
    indices: np.ndarray
    options: dict

    @classmethod
    def draw(cls, keys, heads, width, value_dim, entries=200, dtype=jnp.bfloat16):
        """Two sequences of two queries. Keys are "plain", "paged" or "latent".

        The lists keep every entry, none, only some after the first 128, and only the first few.
        NaN fills every key that no list keeps, and the query that keeps nothing. The first two
        heads have the sinks -inf and +inf.
        """
        rng = np.random.default_rng(0)
        indices = rng.integers(1, KEYS - 1, (2, 2, entries), np.int32)
        indices[0, 1] = indices[1, 0, : min(128, entries // 2)] = indices[1, 1, 3:] = -1
        indices[1, 0, -2::-3] = -1
        q = rng.standard_normal((2, 2, heads, width)).astype(dtype)
        q[0, 1] = np.nan
        sinks = 3 * rng.standard_normal(heads, np.float32)
        sinks[:2] = [-np.inf, np.inf][:heads]
        options = {"scale": SCALE, "value_dim": value_dim, "sinks": sinks}

        k, table = rng.standard_normal((2, KEYS, 1, width)).astype(dtype), None
        if keys != "plain":
            k = k.reshape(-1, BLOCK_SIZE, 1, width)
            options["block_table"] = table = rng.permutation(len(k)).astype(np.int32).reshape(2, -1)
        is_stale = np.ones(k.shape[:2], bool)
        for _, _, rows in oracle.kept_rows(k, indices, block_table=table):
            is_stale[rows] = False
        if keys != "latent":
            k[is_stale] = np.nan
            return cls(q, k, k, indices, options)

        # Neighbouring groups of a key differ in size, and so in their scales.
        sizes = 0.5 ** rng.integers(0, 4, (2 * KEYS, width // 64)).repeat(64, 1)
        parts = cache_oracle.quantise(k.reshape(-1, width) * sizes, width - 64)
        data = cache_oracle.pack(*parts).reshape(*k.shape[:2], -1)
        data[is_stale] = 0xFF  # Its codes, scales and rotated elements are all NaN.
        cache = jao.LatentCache.from_bytes(data, latent_dim=width - 64)
        return cls(q, cache_oracle.dequantise(*parts).reshape(k.shape), cache, indices, options)

    def attend(self, implementation):
        arrays = self.q, self.stored, None, self.indices
        return jao.sparse_attention(
            *arrays, **self.options, return_lse=True, implementation=implementation
        )

    def expected(self):
        return oracle.attend(self.q, self.k, None, self.indices, **self.options)

    def assert_correct(self, implementation):
        """The weights are rounded to the dtype of q, and the values are near 1."""
        (out, lse), (wanted_out, wanted_lse) = self.attend(implementation), self.expected()
        close = Tolerance(ulps=1, absolute=float(jnp.finfo(self.q.dtype).eps))
        assert_matches(out, wanted_out.astype(self.q.dtype), close)
        assert_matches(lse, wanted_lse.astype(np.float32), LSE_CLOSE)
        is_zero = (wanted_out == 0).all(3)
        assert not np.asarray(out)[is_zero].any()


# The arguments of `Problem.draw`, and knobs.
CASES = [
    (("plain", 8, 192, 128), {}),
    (("latent", 64, 576, 512), {}),
    thorough(("paged", 70, 512, 512), {"splits": 2}),
    thorough(("latent", 20, 192, 128, 321), {"splits": 3}),
    thorough(("plain", 33, 128, 100, 65, jnp.float16), {}),
    thorough(("paged", 64, 384, 320, 1), {}),
    thorough(("plain", 1, 64, 1, 7, jnp.float16), {}),
]


@pytest.mark.parametrize(("problem", "knobs"), CASES, ids=str)
def test_skipped_entries_stale_keys_empty_lists_and_infinite_sinks(problem, knobs):
    Problem.draw(*problem).assert_correct(tiled("interpret_gpu", **knobs))


@pytest.mark.thorough
@pytest.mark.parametrize("knobs", [*GPU_SWEEP, {"heads": 16, "splits": 4}], ids=str)
def test_every_tiling_of_the_sweep(knobs):
    problem = Problem.draw("plain", 35, 64, 40, entries=300)
    # One list is enough, and the interpreter's time goes by the number of blocks.
    k = problem.k[1:]
    problem = Problem(problem.q[1:, :1], k, k, problem.indices[1:, :1], problem.options)
    problem.assert_correct(tiled("interpret_gpu", **knobs))


@pytest.mark.thorough
@pytest.mark.parametrize(("heads", "splits"), [(64, 1), (8, 2)])
def test_scores_that_rise_or_fall_steeply_from_chunk_to_chunk(heads, splits):
    """The scale is negative, and the scores span more than exp can hold."""
    rng = np.random.default_rng(0)
    q, k = np.zeros((1, 2, heads, 320)), rng.standard_normal((1, 192, 1, 320))
    q[..., -1], k[0, :, 0, -1] = rng.uniform(-2, 2, heads), np.linspace(-400, 400, 192)
    q, k = q.astype(jnp.bfloat16), k.astype(jnp.bfloat16)
    indices = np.int32([[np.arange(192), np.arange(192)[::-1]]])
    problem = Problem(q, k, k, indices, {"scale": -0.5, "value_dim": 319})
    problem.assert_correct(tiled("interpret_gpu", splits=splits))


@pytest.mark.thorough
def test_a_kept_nan_reaches_only_its_own_query():
    problem = Problem.draw("plain", 8, 192, 128)
    wanted_out, wanted_lse = problem.attend("interpret_gpu")
    problem.indices[1, 1, 150] = 0
    out, lse = problem.attend("interpret_gpu")
    assert_matches(out, wanted_out.at[1, 1].set(np.nan))
    assert_matches(lse, wanted_lse.at[1, 1].set(np.nan))


@pytest.mark.thorough
def test_a_scale_that_is_no_power_of_two_is_applied_before_keys_are_rounded():
    """Each query keeps one key, so `out` is that key's value, rounded once to bfloat16."""
    rng = np.random.default_rng(0)
    codes, _, rope = cache_oracle.quantise(rng.standard_normal((2, 320)), 256)
    parts = codes, rng.uniform(0.001, 0.01, (2, 2)).astype(np.float32), rope
    cache = jao.LatentCache.from_bytes(cache_oracle.pack(*parts)[None], latent_dim=256)
    q, indices = np.ones((1, 2, 1, 320), jnp.bfloat16), np.int32([[[0], [1]]])
    options = {"scale": SCALE, "block_table": np.int32([[0]])}
    out, _ = Problem(q, None, cache, indices, options).attend("interpret_gpu")
    assert_matches(out[0, :, 0], cache_oracle.dequantise(*parts)[:, :256].astype(jnp.bfloat16))


def explain(q, k, v=None, *, device="h100", implementation=None, entries=2048, value_dim=None):
    def attend(q, k, v, indices, table):
        options = {"value_dim": value_dim, "implementation": implementation}
        return jao.sparse_attention(q, k, v, indices, block_table=table, scale=SCALE, **options)

    lists = spec((*q.shape[:2], entries), np.int32), spec((q.shape[0], 512), np.int32)
    (call,) = jao.explain(attend, q, k, v, *lists, device=device)
    return call


def floats(heads, width, dtype=jnp.bfloat16, rows=(8, 64)):
    return spec((*rows, heads, width), dtype)


@pytest.mark.parametrize(
    ("queries", "heads", "value_dim", "expected"),
    [
        (4096, 128, 512, ("heads_as_rows", 64, (256, 256), 1)),
        (8, 128, 512, ("heads_as_rows", 64, (256, 256), 8)),
        (256, 8, 512, ("keys_as_rows", 8, (512,), 1)),
        (64, 20, 512, ("keys_as_rows", 24, (512,), 2)),
        (256, 64, 576, ("keys_as_rows", 32, (576,), 1)),
    ],
)
def test_it_is_the_automatic_choice_and_splits_only_few_lists(queries, heads, value_dim, expected):
    call = explain(floats(heads, 576, rows=(1, queries)), floats(1, 576), value_dim=value_dim)
    tiling = call.tiling
    assert call.implementation == "pallas_gpu"
    assert (tiling.strategy, tiling.heads, tiling.columns, tiling.splits) == expected


def test_no_knob_splits_the_lists_of_a_long_prompt():
    """Their parts' results would take 16 GiB."""
    options = {"value_dim": 512, "implementation": tiled("pallas_gpu", splits=16)}
    assert explain(floats(128, 576, rows=(1, 4096)), floats(1, 576), **options).tiling.splits == 1


CACHE = jax.eval_shape(lambda: jao.LatentCache.empty(8, 64))


@pytest.mark.thorough
@pytest.mark.parametrize(("heads", "k", "splits"), [(64, CACHE, 1), (8, floats(1, 576), 2)])
def test_the_gathers_that_the_interpreter_replaces_lower(heads, k, splits):
    """The compiler's tests run on one version of JAX, and Mosaic's rules change between them."""
    options = {"scale": SCALE, "value_dim": 512, "block_table": np.int32([[0, 1]])}
    options["implementation"] = tiled("pallas_gpu", splits=splits)
    attend = jax.jit(lambda q, k, indices: jao.sparse_attention(q, k, None, indices, **options))
    h100 = jax.sharding.AbstractDevice(device_kind="NVIDIA H100", num_cores=1, platform="cuda")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=h100)):
        traced = attend.trace(floats(heads, 576, rows=(1, 1)), k, spec((1, 1, 128), np.int32))
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("operands", "device", "reason"),
    [
        ((floats(8, 576), floats(1, 576)), "a100", "needs a Hopper GPU"),
        ((floats(8, 128), floats(1, 128), floats(1, 128)), "h100", "only the MLA form"),
        ((floats(8, 128), floats(2, 128)), "h100", "only the MLA form"),
        ((floats(8, 576, np.float32), floats(1, 576, np.float32)), "h100", "bfloat16 or float16"),
        ((floats(8, 576), floats(1, 576, np.float16)), "h100", "the same dtype"),
        ((floats(8, 576, np.float16), CACHE), "h100", "q must be bfloat16"),
        ((floats(8, 136), floats(1, 136)), "h100", "a multiple of 64; got 136"),
        ((floats(8, 896), floats(1, 896)), "h100", "do not fit in shared memory"),
    ],
)
def test_what_it_declines(operands, device, reason):
    options = {"device": device, "value_dim": 128}
    assert explain(*operands, **options).implementation == "xla"
    with pytest.raises(jao.UnsupportedError, match=reason):
        explain(*operands, **options, implementation="pallas_gpu")
