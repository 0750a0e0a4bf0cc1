"""Benchmark workloads of the cache write and the lightning indexer."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

import jax_ascend_ops as jao
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.types import Array
from jax_ascend_ops.harness.suite import Workload, normal, on_accelerator, rotating
from jax_ascend_ops.indexer.formats import ElementFormat
from jax_ascend_ops.indexer.quantiser import Mode
from jax_ascend_ops.testing.comparison import Tolerance

if TYPE_CHECKING:
    from torch import Tensor

_WIDTH, _BLOCK, _HEADS, _TOP_K = 128, 64, 64, 2048


def draw_cache(
    rng: np.random.Generator, blocks: int, size: int, width: int, mode: Mode, spare: int = 0
) -> list[np.ndarray]:
    """CANN's two arrays, filled with random finite keys, with `spare` unused columns in each."""
    codes = rng.integers(
        0, 0x60, (blocks, size, 1, width // (2 if mode == 3 else 1) + spare), np.uint8
    )
    if mode in (0, 3):
        return [codes, rng.integers(120, 124, (blocks, size, 1, width // 32 + spare), np.uint8)]
    return [codes, rng.uniform(0.01, 0.1, (blocks, size, 1, 1 + spare)).astype(np.float32)]


def _plain_write(
    mode: Mode, cache: jax.Array, scales: jax.Array, x: jax.Array, slots: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x = x.astype(jnp.float32).reshape(len(x), scales.shape[-1], -1)
    exponents = jnp.ceil(jnp.log2(jnp.abs(x).max(2) / 448))
    codes = (x / jnp.exp2(exponents)[..., None]).astype(jnp.float8_e4m3fn).reshape(-1, _WIDTH)
    stored = jnp.exp2(exponents) if mode == 1 else (exponents + 127).astype(jnp.uint8)
    at = slots // _BLOCK, slots % _BLOCK, 0
    return cache.at[at].set(codes.view(cache.dtype)), scales.at[at].set(stored)


def _torch_write(mode: Mode) -> Callable[..., None]:
    def write(
        torch: ModuleType, cache: "Tensor", scales: "Tensor", x: "Tensor", slots: "Tensor"
    ) -> None:
        x = x.float().view(len(x), scales.shape[-1], -1)
        exponents = torch.ceil(torch.log2(x.abs().amax(2) / 448))
        scale = torch.exp2(exponents)
        codes = (x / scale[..., None]).to(torch.float8_e4m3fn).view(torch.uint8)
        cache.view(-1, _WIDTH)[slots] = codes.view(-1, _WIDTH)
        scales.view(-1, scale.shape[1])[slots] = scale if mode == 1 else (exponents + 127).byte()

    return write


def _write(
    tokens: int = 16384,
    log_slots: int = 18,
    mode: Mode = 1,
    element_format: ElementFormat = "e4m3",
    dtype: DTypeLike = jnp.bfloat16,
    *,
    headline: bool = False,
    tuned: bool = False,
) -> Workload:
    """Writes to random slots among 2^log_slots. Only E4M3 has baselines in jnp and PyTorch."""
    key_bytes, has_baselines = _WIDTH * np.dtype(dtype).itemsize, element_format == "e4m3"

    def make(rng: np.random.Generator, scale: int) -> Sequence[Sequence[jax.Array]]:
        count, slots = scale * tokens, scale << log_slots
        stored = list(map(jnp.array, draw_cache(rng, slots // _BLOCK, _BLOCK, _WIDTH, mode)))

        def draw() -> list[Array]:
            slot_mapping = rng.choice(slots, count, replace=False).astype(np.int32)
            return [*stored, normal(rng, (count, _WIDTH), dtype), slot_mapping]

        return rotating(draw, count * key_bytes)

    source = "" if dtype == jnp.bfloat16 else f", {np.dtype(dtype)}"
    return Workload(
        f"write {tokens} into 2^{log_slots}, mode {mode} {element_format}{source}",
        make,
        functools.partial(jao.indexer_quant_cache, quant_mode=mode, element_format=element_format),
        functools.partial(_plain_write, mode) if has_baselines else None,
        _torch_write(mode) if has_baselines else None,
        tokens * (key_bytes + 4 + _WIDTH // (2 if mode == 3 else 1) + 4 * (mode != 2)),
        headline=headline,
        donated=2,
        tuned=tuned,
    )


def _latent_write(tokens: int, log_slots: int) -> Workload:
    """Writes bfloat16 keys of 512 + 64 to a `LatentCache`, whose arrays come first."""
    width, slot_bytes = 576, 656

    def empty(scale: int) -> jao.LatentCache:
        return jao.LatentCache.empty((scale << log_slots) // _BLOCK, _BLOCK)

    def make(rng: np.random.Generator, scale: int) -> Sequence[Sequence[jax.Array]]:
        count, stored = scale * tokens, jax.tree.leaves(empty(scale))

        def draw() -> list[Array]:
            slot_mapping = rng.choice(scale << log_slots, count, replace=False).astype(np.int32)
            return [*stored, normal(rng, (count, width), jnp.bfloat16), slot_mapping]

        return rotating(draw, count * 2 * width)

    def ours(*arrays: jax.Array, implementation: ImplementationName | None) -> list[jax.Array]:
        *stored, x, slots = arrays
        structure = jax.tree.structure(jax.eval_shape(lambda: empty(len(x) // tokens)))
        cache = jax.tree.unflatten(structure, stored)
        return jax.tree.leaves(cache.write(x, slots, implementation=implementation))

    name = f"write {tokens} into 2^{log_slots}, LatentCache"
    moved = tokens * (2 * width + 4 + slot_bytes)
    return Workload(name, make, ours, None, None, moved, donated=3, tuned=True)


WRITES = [
    _write(headline=True, tuned=True),
    _write(mode=0),
    *(_write(dtype=dtype) for dtype in (np.float16, np.float32)),
    *(_write(tokens) for tokens in (1, 1024)),
    *(_write(64, log_slots) for log_slots in (16, 20)),
    _write(2**18, 20, tuned=True),
    _write(mode=1, element_format="hifloat8"),
    _write(mode=2, element_format="hifloat8"),
    _write(mode=3, element_format="e2m1"),
    _write(mode=3, element_format="e1m2"),
]
if on_accelerator():
    WRITES.append(dataclasses.replace(_write(2**20, 21, tuned=True), targets={"copy": 0.8}))
    WRITES.append(dataclasses.replace(_latent_write(2**17, 18), targets={"copy": 0.8}))


def _draw_score_inputs(
    batch: int, queries: int, keys: int, q_dtype: DTypeLike, rng: np.random.Generator, scale: int
) -> Sequence[Sequence[jax.Array]]:
    """Sets of (q, weights, codes, scales, block_table, lengths), with every block in use.

    A larger `scale` lengthens the context.
    """
    keys *= scale
    blocks = batch * keys // _BLOCK

    def draw() -> list[Array]:
        codes = normal(rng, (blocks, _BLOCK, 1, _WIDTH)) * 64
        return [
            normal(rng, (batch, queries, _HEADS, _WIDTH), q_dtype),
            normal(rng, (batch, queries, _HEADS)),
            codes.astype(jnp.float8_e4m3fn).view(jnp.uint8),
            rng.uniform(0.01, 0.1, (blocks, _BLOCK, 1, 1)).astype(np.float32),
            rng.permutation(np.arange(blocks, dtype=np.int32)).reshape(batch, -1),
            np.full(batch, keys, np.int32),
        ]

    return rotating(draw, batch * keys * _WIDTH * queries)


def _ours(
    indexer: Callable[..., jax.Array],
    q: jax.Array,
    weights: jax.Array,
    codes: jax.Array,
    scales: jax.Array,
    table: jax.Array,
    lengths: jax.Array,
    *,
    implementation: ImplementationName | None,
) -> jax.Array:
    cache = jao.IndexerCache.from_arrays(codes, scales, element_format="e4m3")
    return indexer(q, weights, cache, table, lengths, implementation=implementation)


def _plain_scores(
    q: jax.Array,
    weights: jax.Array,
    codes: jax.Array,
    scales: jax.Array,
    table: jax.Array,
    lengths: jax.Array,
) -> jax.Array:
    keys = codes[table].view(jnp.float8_e4m3fn).reshape(len(q), -1, _WIDTH).astype(jnp.float32)
    logits = jax.nn.relu(jnp.einsum("bqhd,bkd->bqhk", q.astype(jnp.float32), keys))
    scores = jnp.einsum("bqh,bqhk->bqk", weights, logits) * scales[table].reshape(len(q), 1, -1)
    limits = lengths[:, None] - jnp.arange(q.shape[1])[None, ::-1]
    return jnp.where(jnp.arange(keys.shape[1]) < limits[..., None], scores, -jnp.inf)


def _torch_scores(
    torch: ModuleType,
    q: "Tensor",
    weights: "Tensor",
    codes: "Tensor",
    scales: "Tensor",
    table: "Tensor",
    lengths: "Tensor",
) -> "Tensor":
    batch, queries = q.shape[:2]
    keys = codes[table].view(torch.float8_e4m3fn).reshape(batch, -1, _WIDTH).float()
    logits = (q.float().flatten(1, 2) @ keys.mT).relu_().view(batch, queries, _HEADS, -1)
    scores = (weights[:, :, None] @ logits)[:, :, 0] * scales[table].reshape(batch, 1, -1)
    limits = lengths[:, None] - torch.arange(queries - 1, -1, -1, device=q.device)
    masked = torch.arange(keys.shape[1], device=q.device) >= limits[..., None]
    return scores.masked_fill_(masked, -torch.inf)


def _sizes(batch: int, queries: int, keys: int, fp8: bool) -> str:
    return f"{batch} x {keys} keys" + f", {queries} queries" * (queries > 1) + ", FP8 queries" * fp8


def _scores(
    batch: int, queries: int, keys: int, *, fp8: bool = False, headline: bool = False
) -> Workload:
    q_dtype = jnp.float8_e4m3fn if fp8 else jnp.float32
    return Workload(
        f"indexer_scores, {_sizes(batch, queries, keys, fp8)}",
        functools.partial(_draw_score_inputs, batch, queries, keys, q_dtype),
        functools.partial(_ours, jao.indexer_scores),
        _plain_scores,
        _torch_scores,
        batch * keys * (_WIDTH + 4 + 4 * queries),
        # FP8 tensor cores keep fewer bits of their sums than float32 has.
        tolerance=Tolerance(of_largest=2**-8) if fp8 else Tolerance(ulps=8, absolute=5e-3),
        headline=headline,
        tuned=True,
        operations=2 * batch * queries * keys * _HEADS * _WIDTH,
    )


def _judge_selection(actual: jax.Array, expected: np.ndarray) -> str | None:
    """Rounding may swap positions that nearly tie, so the lists need only be nearly the same."""
    rows = (np.asarray(x).reshape(-1, _TOP_K) for x in (actual, expected))
    missing = max(len(np.setdiff1d(right, ours)) for ours, right in zip(*rows, strict=True))
    return f"a list lacks {missing} of the best {_TOP_K} keys" if missing > _TOP_K // 100 else None


def _selection(batch: int, queries: int, keys: int, *, fp8: bool = False) -> Workload:
    scores = _scores(batch, queries, keys, fp8=fp8)
    return Workload(
        f"lightning_indexer, {_TOP_K} of {_sizes(batch, queries, keys, fp8)}",
        scores.make,
        functools.partial(_ours, functools.partial(jao.lightning_indexer, top_k=_TOP_K)),
        lambda *arrays: lax.top_k(_plain_scores(*arrays), _TOP_K)[1],
        lambda *tensors: _torch_scores(*tensors).topk(_TOP_K).indices,
        scores.bytes_moved,
        tuned=on_accelerator(),
        operations=scores.operations,
        judge=_judge_selection,
    )


# The headline is the scores and not their top-k, because its results are checked, and rounding may
# swap two positions that nearly tie.
SCORES = [_scores(4, 1, 32768, headline=True), _scores(1, 128, 4096)]
SELECTIONS = [_selection(4, 1, 32768), _selection(1, 128, 4096)]
if on_accelerator():
    SCORES.append(dataclasses.replace(_scores(64, 1, 32768, fp8=True), targets={"copy": 0.7}))
    SELECTIONS.append(dataclasses.replace(_selection(64, 1, 32768, fp8=True), targets={"jnp": 1}))
