"""The scores in a form whose derivatives take little memory, in either mode and to any order."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_ascend_ops.core import meshes
from jax_ascend_ops.core.cpu_loops import on_all_threads
from jax_ascend_ops.core.indexing import int32, iota
from jax_ascend_ops.core.inputs import is_empty, is_static
from jax_ascend_ops.core.types import Shape
from jax_ascend_ops.indexer import reference
from jax_ascend_ops.indexer.operands import ScoreInputs
from jax_ascend_ops.indexer.quantiser import Quantiser
from jax_ascend_ops.indexer.sequences import slots_of

_CHUNK_ELEMENTS = 2**23
# Each chunk adds to the whole gradient of q, which with fewer keys would take most of the time.
_KEY_MULTIPLE = 128


def _keys_per_chunk(q: Shape) -> int:
    if not is_static(*q):
        return _KEY_MULTIPLE
    batch, queries, heads, width = q
    per_key = max(batch * (queries * heads + width), 1)
    return max(_CHUNK_ELEMENTS // per_key // _KEY_MULTIPLE, 1) * _KEY_MULTIPLE


def scores_in_chunks(
    operands: ScoreInputs[jax.Array], *, quantiser: Quantiser, block_size: int, keys: int | None
) -> jax.Array:
    """`reference.scores`, as a scan over chunks of `keys` keys, or of a suitable number if None.

    A backward pass computes each chunk's products again, so it never holds more than one chunk's.
    Under `shard_map`, the operands must all vary over the same axes.
    """
    span = operands.block_table.shape[1] * block_size
    count = jax.core.min_dim(keys or _keys_per_chunk(operands.q.shape), span)
    if count == span or is_empty(*operands.q.shape):
        return reference.scores(operands, quantiser=quantiser, block_size=block_size)

    def masked(size: int) -> jax.Array:
        scores = jnp.full((*operands.limits.shape, size), -jnp.inf, jnp.float32)
        return meshes.vary_together((operands, scores))[1]

    def score(operands: ScoreInputs[jax.Array], first: jax.Array) -> jax.Array:
        num_blocks = operands.codes.shape[0] // block_size
        slots = slots_of(operands.block_table, first + iota(count), block_size, num_blocks)
        # The chunk's slots serve as its table, with blocks of one key.
        chunk = operands._replace(block_table=slots, limits=operands.limits - first)
        return reference.scores(chunk, quantiser=quantiser, block_size=1)

    # The branch is inside the checkpoint, or the scan would keep a copy of q for every chunk.
    @jax.checkpoint
    def score_if_seen(operands: ScoreInputs[jax.Array], first: jax.Array) -> jax.Array:
        is_seen = first < operands.limits.max()
        return lax.cond(is_seen, score, lambda *_: masked(count), operands, first)

    def step(scores: jax.Array, first: jax.Array) -> tuple[jax.Array, None]:
        chunk = score_if_seen(operands, first)
        return lax.dynamic_update_slice_in_dim(scores, chunk, first, axis=2), None

    # scan needs proof that a symbolic length is not 0.
    chunks = jax.core.max_dim((span + count - 1) // count, 1)
    # The last chunk overlaps the one before it, so that all have the same size.
    starts = jnp.minimum(iota(chunks) * int32(count), int32(span - count))
    with on_all_threads():
        return lax.scan(step, masked(span), starts)[0]
