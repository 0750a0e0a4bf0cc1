"""`IndexerCache`: a paged cache that carries its own format.

Pickles name this module, the class and its fields, and Orbax checkpoints name its two arrays. So
none of them can be renamed.
"""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core import inputs
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import ArrayLike
from jax_ascend_ops.indexer import checks, operator
from jax_ascend_ops.indexer.formats import FP8_DTYPES, ElementFormat
from jax_ascend_ops.indexer.operands import as_bytes
from jax_ascend_ops.indexer.quantiser import MX_FP4, ROW_SCALED, Mode, Quantiser, QuantMode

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
    """A paged cache of quantised keys, which the lightning indexer scores.

    Make one with `empty`, `from_arrays` or `from_vllm`. It is a pytree, so it passes through
    `jit`, `scan`, donation, `jax.export`, pickle and Orbax. It stores one row of bytes for each
    slot, a shape that every device can update in place.

    Attributes:
        block_size: The number of slots in each block. Slot n is row `n % block_size` of block
            `n // block_size`.
    """

    _codes: jax.Array  # uint8 [slots, bytes]
    _scales: jax.Array  # float32 [slots, 1], or E8M0 codes as uint8 [slots, head_dim / 32]
    _quantiser: Quantiser
    block_size: int

    @property
    def num_blocks(self) -> int:
        """The number of blocks."""
        return self._codes.shape[-2] // self.block_size

    @property
    def head_dim(self) -> int:
        """The number of elements in each key."""
        return self._codes.shape[-1] * self._quantiser.codes_per_byte

    @property
    def quant_mode(self) -> Mode:
        """The `quant_mode` of `indexer_quant_cache`, as a number from 0 to 3."""
        return self._quantiser.mode

    @property
    def element_format(self) -> ElementFormat:
        """The format of the codes: "e4m3", "e5m2", "hifloat8", "e2m1" or "e1m2"."""
        return self._quantiser.element_format

    def __repr__(self) -> str:
        if np.ndim(self._codes) < 2:  # JAX sometimes fills a pytree with placeholders.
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
        quant_mode: QuantMode = 1,
        element_format: ElementFormat | None = None,
        round_scale: bool = True,
        x_scale: float = 1.0,
    ) -> "IndexerCache":
        """Makes a cache in which every slot reads as zeros.

        Args:
            num_blocks: The number of blocks. The cache must have fewer than 2^31 - 1 slots in all.
            block_size: The number of slots in each block.
            head_dim: The number of elements in each key: a multiple of 32, up to 8192.
            quant_mode: 0 or "mxfp8", 1 or "fp8", 2 or "hifloat8", 3 or "mxfp4", as in
                `indexer_quant_cache`.
            element_format: The format of the codes. It defaults to "e4m3" in modes 0 and 1,
                "hifloat8" in mode 2 and "e2m1" in mode 3.
            round_scale: In mode 1, whether to round each scale up to a power of two.
            x_scale: In mode 2, the factor by which keys are multiplied before they are stored.

        Returns:
            The new cache.

        Raises:
            TypeError, ValueError: For a wrong argument.
        """
        quantiser = checks.check_quantiser(quant_mode, element_format, round_scale, x_scale)
        for name, extent in (("num_blocks", num_blocks), ("block_size", block_size)):
            if inputs.is_static(extent):
                checks.check_positive(name, extent)
        checks.check_head_dim("head_dim", inputs.as_integer("head_dim", head_dim))
        checks.check_slot_count(slots := num_blocks * int(block_size))
        codes = jnp.zeros((slots, head_dim // quantiser.codes_per_byte), jnp.uint8)
        scales = jnp.zeros((slots, quantiser.scale_columns(head_dim)), quantiser.scale_dtype)
        return cls(codes, scales, quantiser, int(block_size))

    def write(
        self,
        x: ArrayLike,
        slot_mapping: ArrayLike,
        donate: bool = False,
        *,
        implementation: ImplementationName | None = None,
    ) -> "IndexerCache":
        """Quantises keys and stores each in its slot, as `indexer_quant_cache` does.

        Args:
            x: The keys, `[..., head_dim]` with two or more axes, in float16, bfloat16 or float32.
            slot_mapping: Integers of shape `x.shape[:-1]`. A token with a negative slot is skipped.
            donate: Whether to update in place, after which this cache can no longer be used.
                Inside your own `jax.jit`, donate the cache to that function instead.
            implementation: None to choose automatically, or "reference", "xla", "pallas_cpu", ...

        Returns:
            The updated cache. It has no gradient.

        Raises:
            TypeError, ValueError: For a wrong argument, or a concrete slot that is past the end or
                given twice. Nothing has then been written or donated.
        """
        keys = checks.check_keys(x)
        if keys.shape[-1] != self.head_dim:
            raise ValueError(f"x must have shape [..., {self.head_dim}]; got {keys.shape}")
        slots = checks.check_slot_mapping(slot_mapping, keys, self._codes.shape[-2])
        in_place, request = inputs.as_flag("donate", donate), Request.of(implementation)
        write = operator.write_in_place if in_place else operator.write_to_copy
        codes, scales = write(
            self._codes, self._scales, keys, slots, quantiser=self._quantiser, request=request
        )
        return dataclasses.replace(self, _codes=codes, _scales=scales)

    def read(
        self, slots: ArrayLike, *, implementation: ImplementationName | None = None
    ) -> jax.Array:
        """Dequantises the keys in the given slots.

        Args:
            slots: Integers of any shape. A slot may be repeated.
            implementation: None to choose automatically, or "reference" or "xla".

        Returns:
            float32 `[*slots.shape, head_dim]`. A negative slot gives zeros, and so does a traced
            slot that is past the end.

        Raises:
            TypeError, ValueError: If the slots are not integers, or a concrete one is past the end.
        """
        slots = checks.check_slots("slots", slots, self._codes.shape[0], distinct=False)
        request = Request.of(implementation)
        return operator.read(
            self._codes, self._scales, slots, quantiser=self._quantiser, request=request
        )

    def to_arrays(self) -> tuple[jax.Array, jax.Array]:
        """Converts to the two arrays of CANN and of `indexer_quant_cache`.

        Returns:
            `(cache, cache_scale)`. The codes are `[blocks, size, 1, head_dim]`, with an FP8 dtype
            for "e4m3" and "e5m2" and uint8 for "hifloat8"; 4-bit codes are `head_dim / 2` uint8.
            The scales are float32 `[blocks, size, 1, 1]`, or in modes 0 and 3 float8_e8m0fnu
            `[blocks, size, 1, head_dim / 32]`.
        """
        code_dtype = FP8_DTYPES.get(self.element_format, jnp.uint8)
        scale_dtype = jnp.float8_e8m0fnu if self._quantiser.group else jnp.float32
        codes, scales = (
            lax.bitcast_convert_type(x, dtype).reshape(self.num_blocks, self.block_size, 1, -1)
            for x, dtype in ((self._codes, code_dtype), (self._scales, scale_dtype))
        )
        return codes, scales

    @classmethod
    def from_arrays(
        cls,
        cache: ArrayLike,
        cache_scale: ArrayLike,
        *,
        quant_mode: QuantMode = 1,
        element_format: ElementFormat | None = None,
        round_scale: bool = True,
        x_scale: float = 1.0,
        head_dim: int | None = None,
    ) -> "IndexerCache":
        """Converts from the two arrays of CANN and of `indexer_quant_cache`.

        Args:
            cache: The codes, `[blocks, size, 1, width]`: FP8, FP4, or uint8 holding their bytes.
            cache_scale: The scales, `[blocks, size, 1, columns]`: float32 in modes 1 and 2, and
                float8_e8m0fnu or uint8 in modes 0 and 3.
            quant_mode: The mode in which the arrays were written.
            element_format: The format of the codes in a uint8 cache, as in `indexer_quant_cache`.
            round_scale: In mode 1, whether later writes round each scale up to a power of two.
            x_scale: In mode 2, the factor by which the keys were multiplied.
            head_dim: The number of elements in each key, if the rows are wider than that. The rest
                of each row is dropped.

        Returns:
            A cache with the same keys.

        Raises:
            TypeError, ValueError: If a shape or dtype does not suit the mode, or there is no slot.
        """
        codes, scales = inputs.as_array("cache", cache), inputs.as_array("cache_scale", cache_scale)
        quantiser = checks.check_quantiser(
            quant_mode, element_format, round_scale, x_scale, codes.dtype
        )
        if head_dim is not None:
            checks.check_head_dim("head_dim", inputs.as_integer("head_dim", head_dim))
        head_dim = checks.check_cann_arrays(codes, scales, quantiser, head_dim)
        if inputs.is_empty(*codes.shape):
            raise ValueError(f"cache must have at least one slot; got shape {codes.shape}")
        widths = head_dim // quantiser.codes_per_byte, quantiser.scale_columns(head_dim)
        code_rows, scale_rows = (
            as_bytes(jnp.asarray(x))[..., :width].reshape(-1, width)
            for x, width in zip((codes, scales), widths, strict=True)
        )
        return cls(code_rows, scale_rows, quantiser, codes.shape[1])

    def to_vllm(self) -> jax.Array:
        """Converts to the single array in which vLLM and DeepGEMM keep codes and scales.

        Returns:
            uint8 `[blocks, size, bytes + 4]`, where a key's codes take 128 bytes, or 64 in mode 3.
            It is not laid out row by row: a block holds the codes of all its slots, and then 4
            bytes of scales for each slot.

        Raises:
            ValueError: Unless `head_dim` is 128, and the format is mode 1 with "e4m3" or mode 3
                with "e2m1".
        """
        has_vllm_format = self.element_format == _VLLM_FORMATS.get(self.quant_mode)
        if self.head_dim != _VLLM_HEAD_DIM or not has_vllm_format:
            raise ValueError(
                "vLLM's layout needs a head_dim of 128, in mode 1 with e4m3 or mode 3 with e2m1; "
                f"got {self}"
            )
        parts = self._codes, lax.bitcast_convert_type(self._scales, jnp.uint8)
        blocks = jnp.concatenate([x.reshape(self.num_blocks, -1) for x in parts], axis=1)
        return blocks.reshape(self.num_blocks, self.block_size, -1)

    @classmethod
    def from_vllm(
        cls, packed: ArrayLike, *, quant_mode: QuantMode = 1, round_scale: bool = True
    ) -> "IndexerCache":
        """Converts from the layout that `to_vllm` describes.

        Args:
            packed: uint8 `[blocks, size, bytes + 4]`, or DeepGEMM's `[blocks, size, 1, bytes + 4]`.
            quant_mode: 1 or "fp8" for E4M3 codes; 3 or "mxfp4" for E2M1 codes.
            round_scale: In mode 1, whether later writes round each scale up to a power of two.

        Returns:
            A cache with the same keys, and a `head_dim` of 128.

        Raises:
            TypeError, ValueError: For another mode, dtype or shape.
        """
        quantiser = checks.check_quantiser(quant_mode, None, round_scale, 1.0)
        if quantiser.mode not in _VLLM_FORMATS:
            raise ValueError(f"vLLM's layout is for quant_mode 1 or 3; got {quant_mode!r}")
        packed = inputs.as_array("packed", packed)
        width = _VLLM_HEAD_DIM // quantiser.codes_per_byte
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
