"""Small calls of sparse attention that share their shapes, and so their compiled programs."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.attention import cache_oracle, oracle
from tests.support import assert_matches, tiled

BATCH, QUERIES, HEADS, ENTRIES = 4, 5, 4, 7
BLOCK_SIZE, CAPACITY, NUM_BLOCKS = 3, 12, 18
SCALE = 0.3


class Form(NamedTuple):
    """The static part of a call. `keys` is "plain", "paged" or "latent"."""

    keys: str
    groups: int
    width: int
    value_dim: int
    has_values: bool
    causal: bool

    def __str__(self):
        return f"{self.keys} {'GQA' if self.has_values else 'MLA'}"

    def pieces_of(self, queries, **knobs):
        """The XLA path, in pieces of so many queries in all."""
        gathered = self.groups * (self.width + self.has_values * self.value_dim)
        per_query = ENTRIES * (gathered + HEADS) + HEADS * (self.width + self.value_dim)
        return tiled("xla", elements=queries * per_query, **knobs)


MLA = Form("plain", 1, 10, 6, has_values=False, causal=True)
PAGED_MLA = MLA._replace(keys="paged", causal=False)
GQA = Form("plain", 2, 5, 9, has_values=True, causal=True)
PAGED_GQA = GQA._replace(keys="paged", causal=False)
LATENT = Form("latent", 1, 264, 256, has_values=False, causal=True)


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields="q k v sinks indices block_table lengths query_lengths d_out d_lse".split(),  # noqa: SIM905
    meta_fields=["form"],
)
@dataclasses.dataclass
class Problem:
    """The arguments of a call, and the cotangents of its results. Tests edit them in place.

    The keys of a `LatentCache` are held as the floats that it stores exactly.
    """

    form: Form
    q: Any
    k: Any
    v: Any
    sinks: Any
    indices: Any
    block_table: Any
    lengths: Any
    query_lengths: Any
    d_out: Any
    d_lse: Any

    @classmethod
    def draw(cls, form, dtype=np.float32, *, key_dtype=None, value_dtype=None, seed=0):
        """Ragged sequences, whose lists have negative, repeated and too large entries."""
        rng = np.random.default_rng(seed)
        sums = np.float64 if dtype == np.float64 else np.float32
        rows = (BATCH, CAPACITY) if form.keys == "plain" else (NUM_BLOCKS, BLOCK_SIZE)
        k = rng.standard_normal((*rows, form.groups, form.width))
        if form.keys == "latent":
            stored = cache_oracle.quantise(k.reshape(-1, form.width) / 4, form.value_dim)
            k, key_dtype = cache_oracle.dequantise(*stored).reshape(k.shape), np.float32
        v = rng.standard_normal((*rows, form.groups, form.value_dim))
        # The first and the last block, to which a wrong slot would be clamped, are not in use.
        table = 1 + rng.permutation(NUM_BLOCKS - 2).astype(np.int32).reshape(BATCH, -1)
        return cls(
            form,
            q=rng.standard_normal((BATCH, QUERIES, HEADS, form.width)).astype(dtype),
            k=k.astype(key_dtype or dtype),
            v=v.astype(value_dtype or dtype) if form.has_values else None,
            sinks=rng.standard_normal(HEADS).astype(sums),
            indices=rng.integers(-2, CAPACITY + 2, (BATCH, QUERIES, ENTRIES), np.int32),
            block_table=None if form.keys == "plain" else table,
            lengths=np.int32([CAPACITY, 7, 3, 10]),
            query_lengths=np.int32([QUERIES, 2, QUERIES, 4]),
            d_out=rng.standard_normal((BATCH, QUERIES, HEADS, form.value_dim)).astype(dtype),
            d_lse=rng.standard_normal((BATCH, QUERIES, HEADS)).astype(sums),
        )

    @property
    def lists(self):
        """The keywords that say which entries are kept."""
        names = "block_table", "lengths", "query_lengths"
        return {name: getattr(self, name) for name in names} | {"causal": self.form.causal}

    @property
    def options(self):
        value_dim = None if self.form.has_values else self.form.value_dim
        return self.lists | {"scale": SCALE, "value_dim": value_dim, "sinks": self.sinks}

    def with_nan_in_all_that_is_skipped(self):
        """Also takes out position 0, which stands in for skipped entries in a gather."""
        self.indices[self.indices == 0] = -1
        is_read = np.zeros(self.k.shape[:2], bool)
        keeps_a_key = np.zeros(self.q.shape[:2], bool)
        for b, i, rows in oracle.kept_rows(self.k, self.indices, **self.lists):
            is_read[rows] = keeps_a_key[b, i] = True
        assert not keeps_a_key.all()
        for x in jax.tree.leaves((self.k, self.v)):
            x[~is_read] = np.nan
        for x in (self.q, self.d_out, self.d_lse):
            x[~keeps_a_key] = np.nan
        return self

    def stored(self):
        """The same problem with `k` as the library takes it."""
        if self.form.keys != "latent":
            return self
        keys, latent_dim = self.k.reshape(-1, self.form.width), self.form.value_dim
        data = cache_oracle.pack(*cache_oracle.quantise(keys, latent_dim))
        data[np.isnan(keys).all(1)] = 0xFF  # Its codes, scales and rotated elements are all NaN.
        widths = {"latent_dim": latent_dim, "rope_dim": self.form.width - latent_dim}
        cache = jao.LatentCache.from_bytes(data.reshape(*self.k.shape[:2], -1), **widths)
        return dataclasses.replace(self, k=cache)

    def attend(self, implementation=None, **changes):
        """`(out, lse)`, with the given fields replaced."""
        self = dataclasses.replace(self, **changes)
        arrays = self.q, self.k, self.v, self.indices
        return jao.sparse_attention(
            *arrays, **self.options, return_lse=True, implementation=implementation
        )

    def both_passes(self, implementation=None):
        """`out`, `lse`, and the gradients of all that has one, by name."""
        names = ("q", "sinks") if self.form.keys == "latent" else ("q", "k", "v", "sinks")
        varied = {name: getattr(self, name) for name in names}
        (out, lse), pull_back = jax.vjp(lambda x: self.attend(implementation, **x), varied)
        return {"out": out, "lse": lse, **pull_back((self.d_out, self.d_lse))[0]}

    def expected(self):
        """What `both_passes` should give, in float64."""
        arrays = self.q, self.k, self.v, self.indices
        out, lse = oracle.attend(*arrays, **self.options)
        gradients = oracle.gradients(*arrays, self.d_out, self.d_lse, **self.options)
        return {"out": out, "lse": lse, **gradients._asdict()}

    def assert_correct(self, results, precision=None):
        """`precision` is the coarsest dtype on the way, by default that of q."""
        expected = self.expected()
        dtypes = {"out": self.q.dtype, "lse": self.d_lse.dtype}
        for name, actual in results.items():
            if actual is None:
                assert getattr(self, name) is None
                continue
            wanted = expected[name].astype(dtypes.get(name) or getattr(self, name).dtype)
            close = tolerance(self.d_lse.dtype if name == "lse" else precision or self.q.dtype)
            assert_matches({name: actual}, {name: wanted}, close)


def tolerance(dtype):
    """Sums of a few terms near 1 cancel. In 16 bits, gradients start from a rounded `out`."""
    epsilon = float(jnp.finfo(dtype).eps)
    is_short = np.dtype(dtype).itemsize == 2
    return Tolerance(ulps=2, absolute=epsilon * (1 if is_short else 64), of_largest=epsilon)


_both_passes = jax.jit(Problem.both_passes, static_argnums=1)


def solve(problem, implementation):
    """`both_passes` with every array traced."""
    return jax.device_get(_both_passes(problem.stored(), implementation))
