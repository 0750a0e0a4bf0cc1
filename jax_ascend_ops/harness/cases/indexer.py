"""Cases and workloads of the cache write and the lightning indexer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ascend_ops as jao
from jax_ascend_ops.harness.compare import Tolerance
from jax_ascend_ops.harness.suite import Case, Suite, Workload


def _draw_cache(
    rng: np.random.Generator, blocks: int, size: int, width: int, mode: int, spare: int = 0
) -> list[np.ndarray]:
    """Upstream's two arrays, full of old contents that hold no NaN, with `spare` extra columns."""
    codes = rng.integers(
        0, 0x60, (blocks, size, 1, width // (2 if mode == 3 else 1) + spare), np.uint8
    )
    if mode in (0, 3):
        return [codes, rng.integers(120, 124, (blocks, size, 1, width // 32 + spare), np.uint8)]
    return [codes, rng.uniform(0.01, 0.1, (blocks, size, 1, 1 + spare)).astype(np.float32)]


def _write_case(
    mode: int,
    element_format: str,
    dtype: Any,
    tokens: int,
    width: int,
    *,
    spare: int = 0,
    transformed: bool = False,
    **options: Any,
) -> Case:
    def make(rng: np.random.Generator) -> list[np.ndarray]:
        x = rng.standard_normal((tokens, width)) * 10 ** rng.uniform(-5, 3, (tokens, 1))
        x[1:2], x[2:3, 5], x[3:4, 40:41] = 0, np.inf, np.nan
        slots = rng.permutation(np.arange(150, dtype=np.int32))[:tokens]
        slots[4::5] = -1
        return [*_draw_cache(rng, 30, 5, width, mode, spare), x.astype(dtype), slots]

    function = functools.partial(
        jao.indexer_quant_cache, quant_mode=mode, element_format=element_format, **options
    )
    name = f"mode {mode} {element_format}, {np.dtype(dtype)}[{tokens}, {width}]"
    return Case(name, function, make, transformed=transformed)


def _typed_write_case() -> Case:
    """The cache and its scales have FP8 dtypes, where the other cases have bytes."""
    case = _write_case(0, "e4m3", jnp.bfloat16, 5, 64)

    def make(rng: np.random.Generator) -> list[np.ndarray]:
        codes, scales, *tokens = case.make(rng)
        return [codes.view(jnp.float8_e4m3fn), scales.view(jnp.float8_e8m0fnu), *tokens]

    return Case(f"{case.name}, FP8", case.function, make)


_WRITE_CASES = [
    _write_case(1, "e4m3", jnp.bfloat16, 7, 128, transformed=True),
    _write_case(0, "e5m2", np.float16, 1, 32, spare=3, transformed=True),
    _write_case(0, "e4m3", np.float32, 0, 64, transformed=True),
    _write_case(1, "hifloat8", np.float32, 9, 96, spare=2, round_scale=False),
    _write_case(2, "hifloat8", np.float16, 6, 64, x_scale=-0.3),
    _write_case(3, "e2m1", np.float16, 6, 128),
    _write_case(3, "e1m2", jnp.bfloat16, 6, 64, spare=1),
    _typed_write_case(),
]


def _reader_case(
    mode: int, queries: int, table: int, *, top_k: int = 0, transformed: bool = False, **rule: Any
) -> Case:
    def make(rng: np.random.Generator) -> list[np.ndarray]:
        q, weights = (rng.standard_normal((2, queries, 3, *d), np.float32) for d in ([32], []))
        lists = (
            rng.integers(0, 6, (2, table), np.int32),
            rng.integers(0, 3 * table + 1, 2, np.int32),
        )
        return [q, weights, *_draw_cache(rng, 6, 3, 32, mode), *lists]

    def function(q: Any, weights: Any, *others: Any, implementation: Any) -> jax.Array:
        element_format = "e4m3" if mode == 1 else None
        cache = jao.IndexerCache.from_arrays(
            *others[:2], quant_mode=mode, element_format=element_format
        )
        read = (
            functools.partial(jao.lightning_indexer, top_k=top_k) if top_k else jao.indexer_scores
        )
        return read(q, weights, cache, *others[2:], **rule, implementation=implementation)

    close = Tolerance(ulps=8, absolute=2e-5)
    name = f"mode {mode}, {queries} queries, {3 * table} keys"
    gradients = () if top_k else (0, 1)
    return Case(name, function, make, close, gradients, close, transformed)


_SCORE_CASES = [
    _reader_case(1, 2, 5, transformed=True),
    _reader_case(0, 5, 3, compress_ratio=4, residual=1),
    _reader_case(3, 1, 1, causal=False),
    _reader_case(1, 0, 2, transformed=True),
]
_TOP_K_CASES = [
    _reader_case(1, 3, 5, top_k=4, transformed=True),
    _reader_case(2, 1, 1, top_k=9),
    _reader_case(1, 1, 0, top_k=1),
]

_WIDTH, _BLOCK = 128, 64


def _draw_write(rng: np.random.Generator, *, tokens: int, slots: int, mode: int) -> list[Any]:
    stored = list(map(jnp.array, _draw_cache(rng, slots // _BLOCK, _BLOCK, _WIDTH, mode)))
    return [
        [
            *stored,
            jnp.array(rng.standard_normal((tokens, _WIDTH), np.float32).astype(jnp.bfloat16)),
            jnp.array(rng.choice(slots, tokens, replace=False).astype(np.int32)),
        ]
        for _ in range(8)
    ]


def _plain_write(cache: Any, scales: Any, x: Any, slots: Any) -> Any:
    x = x.astype(jnp.float32)
    scale = jnp.exp2(jnp.ceil(jnp.log2(jnp.abs(x).max(1, keepdims=True) / 448)))
    at = slots // _BLOCK, slots % _BLOCK, 0
    return cache.at[at].set((x / scale).astype(cache.dtype)), scales.at[at].set(scale)


def _torch_write(torch: Any, cache: Any, scales: Any, x: Any, slots: Any) -> None:
    x = x.float()
    scale = torch.exp2(torch.ceil(torch.log2(x.abs().amax(1, keepdim=True) / 448)))
    cache.view(-1, _WIDTH)[slots] = (x / scale).to(torch.float8_e4m3fn).view(torch.uint8)
    scales.view(-1, 1)[slots] = scale


def _write_workload(mode: int, element_format: str, tokens: int, log_slots: int) -> Workload:
    """Plain jnp and PyTorch are timed for the one format that both have types for."""
    has_peers = (mode, element_format, tokens) == (1, "e4m3", 16384)
    return Workload(
        f"write {tokens} into 2^{log_slots}, mode {mode} {element_format}",
        functools.partial(_draw_write, tokens=tokens, slots=2**log_slots, mode=mode),
        functools.partial(jao.indexer_quant_cache, quant_mode=mode, element_format=element_format),
        _plain_write if has_peers else None,
        _torch_write if has_peers else None,
        tokens * (2 * _WIDTH + 4 + _WIDTH // (2 if mode == 3 else 1) + 4 * (mode != 2)),
        headline=has_peers,
        donated=2,
        for_plain=lambda cache, *rest: (
            cache.view(jnp.float8_e4m3fn) if has_peers else cache,
            *rest,
        ),
        compile_torch=has_peers,
    )


_BATCH, _HEADS, _KEYS, _TOP_K = 4, 64, 32768, 2048


def _draw_read(rng: np.random.Generator) -> list[Any]:
    blocks = _BATCH * _KEYS // _BLOCK
    codes = rng.standard_normal((blocks, _BLOCK, 1, _WIDTH), np.float32) * 64
    arrays = [
        rng.standard_normal((_BATCH, 1, _HEADS, _WIDTH), np.float32),
        rng.standard_normal((_BATCH, 1, _HEADS), np.float32),
        codes.astype(jnp.float8_e4m3fn).view(np.uint8),
        rng.uniform(0.01, 0.1, (blocks, _BLOCK, 1, 1)).astype(np.float32),
        rng.permutation(np.arange(blocks, dtype=np.int32)).reshape(_BATCH, -1),
        np.full(_BATCH, _KEYS, np.int32),
    ]
    return [list(map(jnp.array, arrays))]


def _our_top_k(q: Any, weights: Any, codes: Any, scales: Any, *lists: Any, **options: Any) -> Any:
    cache = jao.IndexerCache.from_arrays(codes, scales, element_format="e4m3")
    return jao.lightning_indexer(q, weights, cache, *lists, top_k=_TOP_K, **options)


def _our_scores(q: Any, weights: Any, codes: Any, scales: Any, *lists: Any, **options: Any) -> Any:
    cache = jao.IndexerCache.from_arrays(codes, scales, element_format="e4m3")
    return jao.indexer_scores(q, weights, cache, *lists, **options)


def _plain_scores(q: Any, weights: Any, codes: Any, scales: Any, table: Any, lengths: Any) -> Any:
    keys = codes[table].view(jnp.float8_e4m3fn).reshape(_BATCH, _KEYS, _WIDTH).astype(jnp.float32)
    logits = jax.nn.relu(jnp.einsum("bqhd,bkd->bqhk", q, keys))
    scores = jnp.einsum("bqh,bqhk->bqk", weights, logits) * scales[table].reshape(_BATCH, 1, _KEYS)
    return jnp.where(jnp.arange(_KEYS) < lengths[:, None, None], scores, -jnp.inf)


def _torch_scores(torch: Any, q: Any, weights: Any, codes: Any, scales: Any, *lists: Any) -> Any:
    table, lengths = lists
    keys = codes[table].view(torch.float8_e4m3fn).reshape(_BATCH, _KEYS, _WIDTH).float()
    logits = (q[:, 0] @ keys.mT).relu_()
    scores = (weights @ logits) * scales[table].reshape(_BATCH, 1, _KEYS)
    hidden = torch.arange(_KEYS, device=q.device) >= lengths[:, None, None]
    return scores.masked_fill_(hidden, -torch.inf)


_READ_BYTES = _BATCH * _KEYS * (_WIDTH + 4)
# The main job checks scores, as rounding may swap two positions that nearly tie.
_SCORES_WORKLOAD = Workload(
    "indexer_scores, 4 x 32768 keys",
    _draw_read,
    _our_scores,
    _plain_scores,
    _torch_scores,
    _READ_BYTES,
    tolerance=Tolerance(ulps=8, absolute=5e-3),
    headline=True,
)
_TOP_K_WORKLOAD = Workload(
    "lightning_indexer, 2048 of 4 x 32768 keys",
    _draw_read,
    _our_top_k,
    lambda *arrays: lax.top_k(_plain_scores(*arrays), _TOP_K)[1],
    lambda *tensors: _torch_scores(*tensors).topk(_TOP_K).indices,
    _READ_BYTES,
)
_FORMATS = [(1, "e4m3"), (1, "hifloat8"), (0, "e4m3"), (2, "hifloat8"), (3, "e2m1"), (3, "e1m2")]
_WRITE_WORKLOADS = [
    *(_write_workload(*each, tokens=16384, log_slots=18) for each in _FORMATS),
    *(_write_workload(1, "e4m3", tokens=64, log_slots=n) for n in (16, 20)),
]

SUITES = [
    Suite("indexer_quant_cache", _WRITE_CASES, _WRITE_WORKLOADS),
    Suite("indexer_scores", _SCORE_CASES, [_SCORES_WORKLOAD]),
    Suite("lightning_indexer", _TOP_K_CASES, [_TOP_K_WORKLOAD]),
]
