"""Benchmark workloads of sparse attention, at the sizes of DeepSeek-V3.2."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

import jax_ascend_ops as jao
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.types import Array
from jax_ascend_ops.harness.suite import (
    InputSets,
    Workload,
    Yardstick,
    normal,
    on_accelerator,
    rotating,
)
from jax_ascend_ops.testing.comparison import Tolerance

if TYPE_CHECKING:
    from torch import Tensor

_LATENT, _ROPE, _GROUP, _BLOCK, _SCALE = 512, 64, 128, 64, 0.1352
_WIDTH = _LATENT + _ROPE
_CLOSE = Tolerance(ulps=2, absolute=1e-2)

# The baselines take every entry of a list as kept. On a CPU they multiply in float32, which without
# bfloat16 instructions is the faster, and on an accelerator in the dtype of the queries.


def _plain(q: jax.Array, keys: jax.Array) -> jax.Array:
    """Attention from q [B, Sq, H, D] to the gathered keys [B, Sq, K, D]."""
    keys = keys.astype(jnp.float32 if jax.default_backend() == "cpu" else q.dtype)
    weights = jax.nn.softmax(_SCALE * jnp.einsum("bqhd,bqkd->bqhk", q.astype(keys.dtype), keys))
    return jnp.einsum("bqhk,bqkd->bqhd", weights, keys[..., :_LATENT]).astype(q.dtype)


def _torch(q: "Tensor", keys: "Tensor") -> "Tensor":
    keys = keys.float() if q.is_cpu else keys.to(q.dtype)
    weights = (q.to(keys.dtype) @ keys.mT * _SCALE).softmax(-1)
    return (weights @ keys[..., :_LATENT]).to(q.dtype)


def _plain_slots(table: jax.Array, indices: jax.Array) -> jax.Array:
    blocks = jnp.take_along_axis(table[:, None], indices // _BLOCK, 2)
    return blocks * _BLOCK + indices % _BLOCK


def _torch_rows(table: "Tensor", indices: "Tensor", *arrays: "Tensor") -> list["Tensor"]:
    slots = table[:, None].gather(2, (indices // _BLOCK).long()) * _BLOCK + indices % _BLOCK
    return [x.index_select(0, slots.ravel()).view(*slots.shape, -1) for x in arrays]


def _ours_paged(
    q: jax.Array,
    table: jax.Array,
    indices: jax.Array,
    keys: "jax.Array | jao.LatentCache",
    *,
    implementation: ImplementationName | None,
) -> object:
    attend = functools.partial(jao.sparse_attention, scale=_SCALE, value_dim=_LATENT)
    return attend(q, keys, None, indices, block_table=table, implementation=implementation)


def _plain_paged(q: jax.Array, table: jax.Array, indices: jax.Array, keys: jax.Array) -> jax.Array:
    # Gathering bits keeps XLA on a CPU from widening all the keys first.
    rows = keys.reshape(-1, _WIDTH).view(jnp.uint16)[_plain_slots(table, indices)]
    return _plain(q, rows.view(jnp.bfloat16))


def _torch_paged(
    torch: ModuleType, q: "Tensor", table: "Tensor", indices: "Tensor", keys: "Tensor"
) -> "Tensor":
    return _torch(q, *_torch_rows(table, indices, keys.view(-1, _WIDTH)))


def _ours_latent(
    q: jax.Array,
    table: jax.Array,
    indices: jax.Array,
    *leaves: jax.Array,
    implementation: ImplementationName | None,
) -> object:
    like = jax.eval_shape(lambda: jao.LatentCache.empty(len(leaves[2]) // _BLOCK, _BLOCK))
    cache = jax.tree.unflatten(jax.tree.structure(like), leaves)
    return _ours_paged(q, table, indices, cache, implementation=implementation)


def _plain_latent(
    q: jax.Array, table: jax.Array, indices: jax.Array, *leaves: jax.Array
) -> jax.Array:
    slots = _plain_slots(table, indices)
    codes, scales, rope = (x.reshape(len(leaves[2]), -1)[slots] for x in leaves)
    latent = codes.view(jnp.float8_e4m3fn).astype(jnp.float32) * scales.repeat(_GROUP, axis=-1)
    return _plain(q, jnp.concatenate([latent, rope.view(jnp.bfloat16).astype(jnp.float32)], -1))


def _torch_latent(
    torch: ModuleType, q: "Tensor", table: "Tensor", indices: "Tensor", *leaves: "Tensor"
) -> "Tensor":
    codes, scales, rope = leaves[0], leaves[1], leaves[2].view(torch.bfloat16)
    by_slot = (x.view(len(rope), -1) for x in (codes, scales, rope))
    codes, scales, rope = _torch_rows(table, indices, *by_slot)
    latent = codes.view(torch.float8_e4m3fn).float().unflatten(-1, (-1, _GROUP)) * scales[..., None]
    return _torch(q, torch.cat([latent.flatten(-2), rope.float()], -1))


def _draw_bfloat16_cache(rng: np.random.Generator, slots: int) -> list[jax.Array]:
    return [normal(rng, (slots // _BLOCK, _BLOCK, 1, _WIDTH), jnp.bfloat16)]


def _draw_latent_cache(rng: np.random.Generator, slots: int) -> list[jax.Array]:
    keys = normal(rng, (slots, _WIDTH), jnp.bfloat16)
    cache = jao.LatentCache.empty(slots // _BLOCK, _BLOCK)
    # A faulty kernel of the write must not spoil the inputs of attention.
    return jax.tree.leaves(cache.write(keys, np.arange(slots), donate=True, implementation="xla"))


def _draw_lists(rng: np.random.Generator, lists: int, keys: int, chosen: int) -> np.ndarray:
    return np.stack([rng.choice(keys, chosen, replace=False) for _ in range(lists)]).astype("i4")


def _products(queries: int, heads: int, chosen: int, widths: int) -> int:
    return 2 * queries * heads * chosen * widths


def _decode(
    cache: str,
    draw_cache: Callable[[np.random.Generator, int], Sequence[jax.Array]],
    functions: tuple[Callable[..., object], Callable[..., jax.Array], Callable[..., object]],
    *,
    batch: int = 8,
    keys: int = 32768,
    headline: bool = False,
    targets: Mapping[Yardstick, float] | None = None,
) -> Workload:
    """One query for each sequence. A larger `scale` lengthens the context, and not the lists."""
    heads, chosen = 128, 2048

    def make(rng: np.random.Generator, scale: int) -> InputSets:
        stored = draw_cache(rng, batch * keys * scale)
        table = rng.permutation(np.arange(batch * keys * scale // _BLOCK, dtype=np.int32))

        def draw() -> list[Array]:
            q = normal(rng, (batch, 1, heads, _WIDTH), jnp.bfloat16) / 2
            indices = _draw_lists(rng, batch, keys * scale, chosen)[:, None]
            return [q, table.reshape(batch, -1), indices, *stored]

        return rotating(draw, batch * chosen * _WIDTH)

    return Workload(
        f"attention, {chosen} of {batch} x {keys}, {cache}",
        make,
        *functions,
        bytes_moved=None,
        operations=_products(batch, heads, chosen, _WIDTH + _LATENT),
        tolerance=_CLOSE,
        headline=headline,
        tuned=True,
        targets=targets or {},
    )


def _with_gradients(
    attend: Callable[[jax.Array, jax.Array], object], q: jax.Array, k: jax.Array, d_out: jax.Array
) -> object:
    out, pull_back = jax.vjp(attend, q, k)
    return out, *pull_back(d_out)


def _ours_training(
    q: jax.Array,
    k: jax.Array,
    indices: jax.Array,
    d_out: jax.Array,
    *,
    implementation: ImplementationName | None,
) -> object:
    def attend(q: jax.Array, k: jax.Array) -> object:
        return jao.sparse_attention(
            q, k, None, indices, scale=_SCALE, value_dim=_LATENT, implementation=implementation
        )

    return _with_gradients(attend, q, k, d_out)


def _plain_training(q: jax.Array, k: jax.Array, indices: jax.Array, d_out: jax.Array) -> object:
    return _with_gradients(lambda q, k: _plain(q, k[0, :, 0][indices]), q, k, d_out)


def _torch_training(
    torch: ModuleType, q: "Tensor", k: "Tensor", indices: "Tensor", d_out: "Tensor"
) -> object:
    def attend(q: "Tensor", k: "Tensor") -> "Tensor":
        return _torch(q, k[0, :, 0].index_select(0, indices.ravel()).view(*indices.shape, -1))

    out, pull_back = torch.func.vjp(attend, q, k)
    return out, *pull_back(d_out)


def _training() -> Workload:
    """The forward and backward pass for one sequence, in float32."""
    queries, heads, chosen, keys = 512, 16, 512, 4096

    def make(rng: np.random.Generator, scale: int) -> InputSets:
        def draw() -> list[Array]:
            return [
                normal(rng, (1, queries, heads, _WIDTH)) / 2,
                normal(rng, (1, keys * scale, 1, _WIDTH)),
                _draw_lists(rng, queries, keys * scale, chosen)[None],
                normal(rng, (1, queries, heads, _LATENT)),
            ]

        return rotating(draw, 4 * _WIDTH * (keys + 2 * queries * heads))

    return Workload(
        f"attention and grad, {queries} x {chosen} of {keys}",
        make,
        _ours_training,
        _plain_training,
        _torch_training,
        bytes_moved=None,
        # Two products forward and four backward. Computing the scores again is not counted.
        operations=_products(queries, heads, chosen, 3 * (_WIDTH + _LATENT)),
        tolerance=_CLOSE,
    )


_bfloat16_decode = functools.partial(
    _decode, "bfloat16", _draw_bfloat16_cache, (_ours_paged, _plain_paged, _torch_paged)
)
_fp8_decode = functools.partial(
    _decode, "FP8", _draw_latent_cache, (_ours_latent, _plain_latent, _torch_latent)
)
WORKLOADS = [_bfloat16_decode(headline=True), _fp8_decode(), _training()]
if on_accelerator():
    # The target is the rate that FlashMLA reports for sparse decoding.
    WORKLOADS += [
        decode(batch=64, keys=8192, targets={"TFLOP/s": 410})
        for decode in (_bfloat16_decode, _fp8_decode)
    ]
