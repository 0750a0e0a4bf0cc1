"""The operands of the scores' kernels."""

from typing import Any, Generic, NamedTuple, TypeVar

import jax

_Operand = TypeVar("_Operand", jax.Array, jax.Ref)


class PagedScoreOperands(NamedTuple):
    """The arrays of the CPU and GPU kernels, which follow the block table. Inside they are refs.

    Attributes:
        q: float32 [B, Sq, H, d] on a CPU. The GPU kernel describes its own.
        weights: float32 [B, Sq, H].
        codes: [slots, bytes]. The CPU kernel sees them as words of 32 bits.
        scales: [slots, groups].
        block_table: int32 [B, blocks], of any value.
        limits: int32 [B, Sq], how many keys each query sees.
    """

    q: Any
    weights: Any
    codes: Any
    scales: Any
    block_table: Any
    limits: Any


class ScoreOperands(NamedTuple, Generic[_Operand]):
    """The arrays that the TPU kernel scores, padded to its tiling.

        score[b, i, j] = Σ_head weight · max(0, Σ_group factor · (q · key))    for j < limits[b, i]

    Every other score is -inf. A group is a run of a key's elements that share a scale.

    Attributes:
        q: bfloat16 [B, groups, pieces, Sq, heads, width / groups]. The sum over `pieces` is the
            query, exactly.
        weights: float32 [B, Sq, heads].
        limits: int32 [B, Sq], how many keys each query sees.
        codes: uint8 [slots, width], the whole cache.
        pages: int32 [B, keys / page], where in the cache each page of a sequence is, in pages.
        factors: float32 [B, groups, keys], the decoded scales.
    """

    q: _Operand
    weights: _Operand
    limits: _Operand
    codes: _Operand
    pages: _Operand
    factors: _Operand
