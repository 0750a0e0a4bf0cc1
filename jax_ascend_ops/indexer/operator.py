"""The family's operators, and the jitted functions through which the public API calls them."""

import functools
from typing import Generic, NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_ascend_ops.core import inputs, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import REFERENCE
from jax_ascend_ops.core.indexing import saturate_to_int32
from jax_ascend_ops.core.operator import Operator, Request, TuningKey
from jax_ascend_ops.core.pieces import Piece, Pieces, device_count, scan_pieces
from jax_ascend_ops.core.tangents import tangent_of
from jax_ascend_ops.core.types import Array
from jax_ascend_ops.indexer import gradient, reference, sequences, xla
from jax_ascend_ops.indexer.kernels import scores as score_kernels
from jax_ascend_ops.indexer.kernels import top_k as top_k_kernels
from jax_ascend_ops.indexer.kernels import write as write_kernels
from jax_ascend_ops.indexer.operands import ScoreInputs, WriteInputs, as_bytes, from_bytes
from jax_ascend_ops.indexer.quantiser import Quantiser

# What a piece of `select` may cost. The reference needs more, even for a single query.
_PIECE = 2**23
_REFERENCE_PIECE = 2**25

WRITE = Operator(
    name="indexer_quant_cache",
    result_types=lambda operands, *, quantiser: (operands.cache, operands.scales),
    reference=reference.write,
    xla=xla.WRITE,
    kernels=write_kernels.WRITE,
    tuning_key=TuningKey(byte_operands=2),
)

READ = Operator(
    name="indexer_cache_read",
    result_types=lambda codes, scales, slots, *, quantiser: jax.ShapeDtypeStruct(
        (*slots.shape, codes.shape[1] * quantiser.codes_per_byte), jnp.float32
    ),
    reference=reference.read,
    xla=xla.READ,
)

SCORES = Operator(
    name="indexer_scores",
    result_types=lambda operands, *, quantiser, block_size: jax.ShapeDtypeStruct(
        (*operands.limits.shape, operands.block_table.shape[1] * block_size), jnp.float32
    ),
    reference=reference.scores,
    xla=xla.SCORES,
    kernels=score_kernels.SCORES,
    tuning_key=TuningKey(sizes=("block_size",)),
)

BEST_POSITIONS = Operator(
    name="best_positions",
    result_types=lambda scores, limits, *, top_k: jax.ShapeDtypeStruct(
        (*limits.shape, top_k), jnp.int32
    ),
    reference=reference.best_positions,
    xla=xla.BEST_POSITIONS,
    kernels=top_k_kernels.BEST_POSITIONS,
    is_internal=True,
    tuning_key=TuningKey(sizes=("top_k",)),
)


@jax.custom_jvp
def forbid_gradient(x: jax.Array) -> jax.Array:
    """The identity, which raises if it is differentiated."""
    return x


@forbid_gradient.defjvp
def _raise_for_gradient(*_: object) -> NoReturn:
    raise TypeError(
        "indexer_quant_cache has no gradient, and nor has a cache's write, as they round to codes; "
        "pass jax.lax.stop_gradient(x)"
    )


def _write(
    cache: jax.Array,
    scales: jax.Array,
    x: jax.Array,
    slots: jax.Array,
    *,
    quantiser: Quantiser,
    request: Request,
) -> tuple[jax.Array, jax.Array]:
    def run(
        cache: jax.Array, scales: jax.Array, x: jax.Array, slots: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if inputs.is_empty(*slots.shape, *cache.shape):
            return cache, scales
        operands = WriteInputs(
            # FP8 keeps its dtype, because viewing it as bytes would copy the cache on a CPU.
            cache=as_bytes(cache) if cache.dtype == jnp.float4_e2m1fn else cache,
            scales=forbid_gradient(scales),
            x=forbid_gradient(x).reshape(slots.size, x.shape[-1]),
            slots=saturate_to_int32(slots).ravel(),
        )
        new_cache, new_scales = compute(WRITE, request, operands, quantiser=quantiser)
        return from_bytes(new_cache, cache), new_scales

    specs = tuple(PartitionSpec(*meshes.spec_of(stored)) for stored in (cache, scales))
    return meshes.with_auto_axes(run, specs, cache, scales, x, slots)


write_to_copy = jax.jit(_write, static_argnames=("quantiser", "request"))
write_in_place = jax.jit(_write, static_argnames=("quantiser", "request"), donate_argnums=(0, 1))


@functools.partial(jax.jit, static_argnames=("quantiser", "request"))
def read(
    codes: jax.Array, scales: jax.Array, slots: jax.Array, *, quantiser: Quantiser, request: Request
) -> jax.Array:
    def run(codes: jax.Array, scales: jax.Array, slots: jax.Array) -> jax.Array:
        return compute(READ, request, codes, scales, saturate_to_int32(slots), quantiser=quantiser)

    return meshes.with_auto_axes(run, PartitionSpec(*meshes.spec_of(slots)), codes, scales, slots)


_Leaf = TypeVar("_Leaf", bound=Array)  # NumPy arrays stay on the host until they reach `score`.


class ScoreArguments(NamedTuple, Generic[_Leaf]):
    """The checked arrays of `indexer_scores`, with its cache taken apart."""

    q: _Leaf
    weights: _Leaf
    codes: _Leaf
    scales: _Leaf
    block_table: _Leaf
    lengths: _Leaf
    query_lengths: _Leaf | None
    residual: _Leaf | None


class ScoreOptions(NamedTuple):
    """Its static arguments."""

    quantiser: Quantiser
    block_size: int
    causal: bool
    compress_ratio: int


def _operands(
    arguments: ScoreArguments[jax.Array], options: ScoreOptions
) -> ScoreInputs[jax.Array]:
    q = arguments.q
    limits = sequences.visible_counts(
        arguments.lengths,
        arguments.query_lengths,
        queries=q.shape[1],
        capacity=arguments.block_table.shape[1] * options.block_size,
        causal=options.causal,
        compress_ratio=options.compress_ratio,
        residual=arguments.residual,
    )
    operands = ScoreInputs(
        q=q.astype(jnp.float32) if q.dtype.itemsize > 4 else q,
        weights=arguments.weights.astype(jnp.float32),
        codes=arguments.codes,
        scales=arguments.scales,
        block_table=saturate_to_int32(arguments.block_table),
        limits=limits,
    )
    return meshes.vary_together(operands)


def _scores(operands: ScoreInputs[jax.Array], options: ScoreOptions, request: Request) -> jax.Array:
    return compute(
        SCORES, request, operands, quantiser=options.quantiser, block_size=options.block_size
    )


def _differentiable_scores(
    operands: ScoreInputs[jax.Array], options: ScoreOptions, request: Request
) -> jax.Array:
    """The scores, with the derivative of the reference, which is taken in chunks of keys."""
    if request.implementation is REFERENCE:
        return _scores(operands, options, request)

    @jax.custom_jvp
    def scores(*arrays: jax.Array) -> jax.Array:
        return _scores(ScoreInputs(*arrays), options, request)

    def in_chunks(*arrays: jax.Array) -> jax.Array:
        return gradient.scores_in_chunks(
            ScoreInputs(*arrays),
            quantiser=options.quantiser,
            block_size=options.block_size,
            keys=dict(request.knobs).get("keys"),
        )

    scores.defjvp(
        lambda arrays, tangents: (scores(*arrays), tangent_of(in_chunks, arrays, tangents)),
        symbolic_zeros=True,
    )
    return scores(*operands)


def _by_query_spec(arguments: ScoreArguments[jax.Array]) -> PartitionSpec:
    return PartitionSpec(*meshes.spec_of(arguments.q)[:2])


@functools.partial(jax.jit, static_argnames=("options", "request"))
def score(
    arguments: ScoreArguments[jax.Array], *, options: ScoreOptions, request: Request
) -> jax.Array:
    """float32 [B, Sq, keys]: the scores."""

    def run(arguments: ScoreArguments[jax.Array]) -> jax.Array:
        return _differentiable_scores(_operands(arguments, options), options, request)

    return meshes.with_auto_axes(run, _by_query_spec(arguments), arguments)


def _selection_pieces(
    operands: ScoreInputs[jax.Array], block_size: int, request: Request
) -> Pieces:
    """Costs are counted in elements of four bytes, and each stands for a few such temporaries."""
    batch, queries, heads, width = operands.q.shape
    keys = operands.block_table.shape[1] * block_size
    if request.implementation is REFERENCE:  # It holds every key, and every head's products.
        budget, per_sequence, per_query = _REFERENCE_PIECE, keys * width, keys * heads
    else:  # A kernel may gather every key's scales.
        budget, per_sequence, per_query = _PIECE, keys * operands.scales.shape[1], keys
    return Pieces.within(
        budget,
        batch,
        queries,
        per_query=jax.core.max_dim(per_query, heads * width),
        per_sequence=per_sequence,
        devices=device_count(operands.q),
    )


@functools.partial(jax.jit, static_argnames=("options", "top_k", "request"))
def select(
    arguments: ScoreArguments[jax.Array], *, options: ScoreOptions, top_k: int, request: Request
) -> jax.Array:
    """int32 [B, Sq, top_k]: the positions of the best scores, a piece of the queries at a time."""
    # Naming the GPU kernel of the scores must not limit `top_k`.
    is_too_large = top_k_kernels.is_too_large(request, top_k)
    selection = Request(None) if is_too_large else request.for_step(BEST_POSITIONS)

    def run(arguments: ScoreArguments[jax.Array]) -> jax.Array:
        operands = lax.stop_gradient(_operands(arguments, options))

        def select_piece(_: None, piece: Piece) -> tuple[None, jax.Array]:
            (q, weights, limits), table = piece.by_query, piece.by_sequence
            part = operands._replace(q=q, weights=weights, block_table=table, limits=limits)
            scores = _scores(part, options, request)
            return None, compute(BEST_POSITIONS, selection, scores, limits, top_k=top_k)

        pieces = _selection_pieces(operands, options.block_size, request)
        by_query = operands.q, operands.weights, operands.limits
        _, blank = meshes.vary_together(
            (operands, jnp.zeros((*operands.limits.shape, top_k), jnp.int32))
        )
        with jax.debug_infs(False):  # The -inf of a masked key never reaches the caller.
            # Otherwise XLA may widen all of a bfloat16 or FP8 q, ahead of the loop.
            table = operands.block_table
            return scan_pieces(
                pieces, select_piece, None, blank, by_query, table, bfloat16_as_bits=True
            )[1]

    return meshes.with_auto_axes(run, _by_query_spec(arguments), arguments)
