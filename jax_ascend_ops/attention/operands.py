"""The operands that every implementation of sparse attention receives."""

from typing import Generic, NamedTuple, TypeVar

import jax

from jax_ascend_ops.core.types import ArrayType, Extent

# Implementations get arrays; tilings and result types get only shapes and dtypes.
_Leaf = TypeVar("_Leaf", jax.Array, ArrayType)

LATENT_GROUP = 128  # Latent elements that share a scale.


class LatentKeys(NamedTuple, Generic[_Leaf]):
    """The arrays of a `LatentCache`. A key is its `groups` runs of codes, and then its rope.

    Attributes:
        codes: E4M3 as uint8 [slots * groups, 128]. Slot n has the rows from n * groups on.
        scales: float32 [slots * groups, 1], by which each row of codes is multiplied.
        rope: The bits of bfloat16, as uint16 [slots, rope_dim].
    """

    codes: _Leaf
    scales: _Leaf
    rope: _Leaf

    @property
    def slots(self) -> Extent:
        return self.rope.shape[0]

    @property
    def groups(self) -> int:
        return int(self.codes.shape[0] // self.slots)

    @property
    def width(self) -> Extent:
        return self.groups * LATENT_GROUP + self.rope.shape[1]


class AttentionInputs(NamedTuple, Generic[_Leaf]):
    """The operands of sparse attention. None of their extents is 0.

    Keys are stored in pools: one for each sequence, or a single one that all share, as in a paged
    cache. `LatentKeys` are a single pool with one group of heads.

    Attributes:
        q: Floats [B, Sq, H, Dk].
        keys: Floats [B or 1, slots, G, Dk], or `LatentKeys`.
        values: Floats [B or 1, slots, G, Dv], or None if a value is the start of its key.
        slots: int32 [B, Sq, K], where in its pool each kept key is, and -1 for a skipped entry.
        sinks: [H] in the dtype of the sums, with -inf for none.
    """

    q: _Leaf
    keys: _Leaf | LatentKeys[_Leaf]
    values: _Leaf | None
    slots: _Leaf
    sinks: _Leaf

    @property
    def groups(self) -> Extent:
        """G, the number of key heads."""
        return 1 if isinstance(self.keys, LatentKeys) else self.keys.shape[2]


class AttentionResults(NamedTuple, Generic[_Leaf]):
    """The results of sparse attention, or their cotangents.

    Attributes:
        out: [B, Sq, H, Dv] in the dtype of q.
        lse: [B, Sq, H] in the dtype of the sums.
    """

    out: _Leaf
    lse: _Leaf


class AttentionGradients(NamedTuple, Generic[_Leaf]):
    """The gradients of `AttentionInputs`. Those of keys and values are None unless asked for."""

    q: _Leaf
    keys: _Leaf | None
    values: _Leaf | None
    sinks: _Leaf
