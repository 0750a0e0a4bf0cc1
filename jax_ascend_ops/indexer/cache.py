"""`IndexerCache`: a paged cache that knows its own format."""

import dataclasses
import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jax_ascend_ops.core import inputs, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.indexing import saturate_to_int32
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.indexer import checks, write_api
from jax_ascend_ops.indexer.quantiser import MX_FP4, ROW_SCALED, Quantiser
from jax_ascend_ops.indexer.reader import READ
from jax_ascend_ops.indexer.writer import as_bytes

_VLLM_HEAD_DIM = 128
_VLLM_FORMATS = {ROW_SCALED: "e4m3", MX_FP4: "e2m1"}
_SERIALISED_VERSION = 1
_SERIALISED_FIELDS = ("mode", "element_format", "round_scale", "x_scale")


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_codes", "_scales"],
    meta_fields=["_quantiser", "block_size"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class IndexerCache:
    """Quantised keys in blocks of slots. A pytree: it goes through jit, scan and donation.

    Make one with `empty`, `from_arrays` or `from_vllm`. It holds one row of bytes for each slot,
    a shape that every device updates in place.
    """

    _codes: jax.Array  # uint8 [slots, bytes]
    _scales: jax.Array  # [slots, columns]
    _quantiser: Quantiser
    block_size: int

    @property
    def num_blocks(self) -> int:
        return self._codes.shape[-2] // self.block_size

    @property
    def head_dim(self) -> int:
        return self._codes.shape[-1] * self._quantiser.per_byte

    @property
    def quant_mode(self) -> int:
        return self._quantiser.mode

    @property
    def element_format(self) -> str:
        return self._quantiser.element_format

    def __repr__(self) -> str:
        if np.ndim(self._codes) < 2:  # JAX puts placeholders into pytrees
            return f"IndexerCache({self._quantiser})"
        shape = f"{self.num_blocks} blocks of {self.block_size} x {self.head_dim}"
        return f"IndexerCache({shape}, {self._quantiser})"

    @classmethod
    def empty(
        cls,
        num_blocks: int,
        block_size: int,
        head_dim: int,
        *,
        quant_mode: int | str = 1,
        element_format: str | None = None,
        round_scale: bool = True,
        x_scale: float = 1.0,
    ) -> "IndexerCache":
        """A cache whose every slot reads as zeros.

        The keywords are those of `indexer_quant_cache`; `element_format` is "e4m3" by default in
        modes 0 and 1.
        """
        quantiser = checks.check_quantiser(quant_mode, element_format, round_scale, x_scale)
        for name, extent in (("num_blocks", num_blocks), ("block_size", block_size)):
            if inputs.is_static(extent) and inputs.as_integer(name, extent) < 1:
                raise ValueError(f"{name} must be at least 1; got {extent}")
        checks.check_head_dim("head_dim", inputs.as_integer("head_dim", head_dim))
        checks.check_slot_count(slots := num_blocks * int(block_size))
        codes = jnp.zeros((slots, head_dim // quantiser.per_byte), jnp.uint8)
        scales = jnp.zeros((slots, quantiser.scale_columns(head_dim)), quantiser.scale_dtype)
        return cls(codes, scales, quantiser, int(block_size))

    def write(
        self,
        x: Any,
        slot_mapping: Any,
        donate: bool = False,
        *,
        implementation: ImplementationName | None = None,
    ) -> "IndexerCache":
        """The cache with keys `x` [..., head_dim] in their slots, as `indexer_quant_cache` does it.

        With `donate`, the write is in place and this cache can no longer be used.
        """
        x = checks.check_keys(x)
        if x.shape[-1] != self.head_dim:
            raise ValueError(f"x must have shape [..., {self.head_dim}]; got {x.shape}")
        codes, scales = write_api.write(
            self._codes, self._scales, x, slot_mapping, self._quantiser, donate, implementation
        )
        return dataclasses.replace(self, _codes=codes, _scales=scales)

    def read(self, slots: Any, *, implementation: ImplementationName | None = None) -> jax.Array:
        """The keys in `slots`, as float32 [..., head_dim]. A slot that is skipped gives zeros."""
        slots = checks.check_slots("slots", slots, self._codes.shape[0], distinct=False)
        return _read(self, slots, request=Request.of(implementation))

    def to_arrays(self) -> tuple[jax.Array, jax.Array]:
        """Upstream's `(cache, cache_scale)`, typed as FP8 and E8M0 where they are, else uint8."""
        code_dtype = checks.FP8_DTYPES.get(self.element_format, jnp.uint8)
        scale_dtype = jnp.float8_e8m0fnu if self._quantiser.group else jnp.float32
        codes, scales = (
            lax.bitcast_convert_type(x, dtype).reshape(self.num_blocks, self.block_size, 1, -1)
            for x, dtype in ((self._codes, code_dtype), (self._scales, scale_dtype))
        )
        return codes, scales

    @classmethod
    def from_arrays(
        cls,
        cache: Any,
        cache_scale: Any,
        *,
        quant_mode: int | str = 1,
        element_format: str | None = None,
        round_scale: bool = True,
        x_scale: float = 1.0,
        head_dim: int | None = None,
    ) -> "IndexerCache":
        """From upstream's two arrays, with the keywords of `indexer_quant_cache`.

        Give `head_dim` if the rows are wider than the keys; what lies beyond it is left behind.
        """
        cache, scales = inputs.as_array("cache", cache), inputs.as_array("cache_scale", cache_scale)
        quantiser = checks.check_quantiser(
            quant_mode, element_format, round_scale, x_scale, cache.dtype
        )
        if head_dim is not None:
            checks.check_head_dim("head_dim", inputs.as_integer("head_dim", head_dim))
        head_dim = checks.check_arrays(cache, scales, quantiser, head_dim)
        if inputs.is_empty(*cache.shape):
            raise ValueError(f"cache must have at least one slot; got shape {cache.shape}")
        widths = head_dim // quantiser.per_byte, quantiser.scale_columns(head_dim)
        codes, scales = (
            as_bytes(jnp.asarray(x))[..., :width].reshape(-1, width)
            for x, width in zip((cache, scales), widths, strict=True)
        )
        return cls(codes, scales, quantiser, cache.shape[1])

    def to_vllm(self) -> jax.Array:
        """vLLM's uint8 [blocks, size, bytes + 4]: in each block all codes, then all scales.

        For a `head_dim` of 128, in mode 1 with "e4m3" or mode 3 with "e2m1".
        """
        if (self.head_dim, self.element_format) != (128, _VLLM_FORMATS.get(self.quant_mode)):
            raise ValueError(
                f"vLLM's layout holds keys of 128 in mode 1 e4m3 or mode 3 e2m1; this is {self}"
            )
        parts = self._codes, lax.bitcast_convert_type(self._scales, jnp.uint8)
        blocks = jnp.concatenate([x.reshape(self.num_blocks, -1) for x in parts], axis=1)
        return blocks.reshape(self.num_blocks, self.block_size, -1)

    @classmethod
    def from_vllm(
        cls, packed: Any, *, quant_mode: int | str = 1, round_scale: bool = True
    ) -> "IndexerCache":
        """From what `to_vllm` gives; DeepGEMM's [blocks, size, 1, bytes + 4] will do too."""
        quantiser = checks.check_quantiser(quant_mode, None, round_scale, 1.0)
        if quantiser.mode not in _VLLM_FORMATS:
            raise ValueError(f"vLLM's layout is for quant_mode 1 or 3; got {quant_mode!r}")
        packed, width = inputs.as_array("packed", packed), _VLLM_HEAD_DIM // quantiser.per_byte
        if packed.dtype != np.uint8:
            raise TypeError(f"packed must be uint8; got {packed.dtype}")
        if packed.shape[2:] not in ((width + 4,), (1, width + 4)) or inputs.is_empty(*packed.shape):
            raise ValueError(
                f"packed must have shape [blocks, size, {width + 4}]; got {packed.shape}"
            )
        count, size = packed.shape[:2]
        checks.check_slot_count(count * size)
        blocks = jnp.asarray(packed).reshape(count, -1)
        codes, scales = blocks[:, : size * width], blocks[:, size * width :].reshape(-1, 4)
        if quantiser.mode == ROW_SCALED:
            scales = lax.bitcast_convert_type(scales, jnp.float32)[:, None]
        return cls(codes.reshape(-1, width), scales, quantiser, size)


def _serialise_format(static: tuple[Quantiser, int]) -> bytes:
    quantiser, block_size = static
    fields = {name: getattr(quantiser, name) for name in _SERIALISED_FIELDS}
    return json.dumps({"version": _SERIALISED_VERSION, "block_size": block_size, **fields}).encode()


def _deserialise_format(data: bytes) -> tuple[Quantiser, int]:
    fields = json.loads(data)
    if fields["version"] != _SERIALISED_VERSION:
        raise ValueError(
            f"this export holds an IndexerCache of version {fields['version']}, and this release "
            f"reads version {_SERIALISED_VERSION}; upgrade jax_ascend_ops"
        )
    return Quantiser(**{name: fields[name] for name in _SERIALISED_FIELDS}), fields["block_size"]


jax.export.register_pytree_node_serialization(
    IndexerCache,
    serialized_name="jax_ascend_ops.IndexerCache",
    serialize_auxdata=_serialise_format,
    deserialize_auxdata=_deserialise_format,
)


@functools.partial(jax.jit, static_argnames="request")
def _read(cache: IndexerCache, slots: jax.Array, *, request: Request) -> jax.Array:
    def read(codes: jax.Array, scales: jax.Array, slots: jax.Array) -> jax.Array:
        return compute(
            READ, request, codes, scales, saturate_to_int32(slots), quantiser=cache._quantiser
        )

    spec = PartitionSpec(*meshes.spec_of(slots))
    return meshes.with_auto_axes(read, spec, cache._codes, cache._scales, slots)
