"""`IndexerCache`: a paged cache that carries its own format.

Pickles name this module, the class and its fields, and Orbax checkpoints name its two arrays. So
none of them can be renamed.
"""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core import archives, floats, inputs
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.core.types import Array, ArrayLike, Shape
from jax_ascend_ops.indexer import checks, operator, storage
from jax_ascend_ops.indexer.formats import FP8_DTYPES, ElementFormat
from jax_ascend_ops.indexer.operands import as_bytes
from jax_ascend_ops.indexer.quantiser import MX_FP4, ROW_SCALED, Mode, Quantiser, QuantMode

_VLLM_HEAD_DIM = 128
_VLLM_FORMATS = {ROW_SCALED: "e4m3", MX_FP4: "e2m1"}


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_codes", "_scales"],
    meta_fields=["_quantiser", "block_size"],
)
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class IndexerCache:
    """A paged cache of quantised keys, which the lightning indexer scores.

    Make one with `empty`, `load`, `from_arrays` or `from_vllm`. It is a pytree, so it passes
    through `jit`, `scan`, donation, `jax.export`, pickle and Orbax. It stores one row of bytes for
    each slot, a shape that every device can update in place.

    `vmap` and `scan` make a stack of caches, such as one for each layer. The attributes describe
    each cache of a stack, and `save`, `load` and the conversions keep its leading axes. To write,
    read or score a stack, map or scan over it.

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

    @property
    def round_scale(self) -> bool:
        """Whether mode 1 rounds each scale up to a power of two. True in the other modes."""
        return self._quantiser.round_scale

    @property
    def x_scale(self) -> float:
        """The factor by which mode 2 multiplies keys, rounded to float32. 1 in the other modes."""
        return self._quantiser.x_scale

    @property
    def ceil_scale(self) -> bool:
        """Whether mode 3 rounds each scale up, as vLLM does. False in the other modes."""
        return self._quantiser.ceil_scale

    @property
    def _blocks_shape(self) -> Shape:
        """The leading axes of a stack, and then the number of blocks."""
        return (*self._codes.shape[:-2], self.num_blocks)

    def __repr__(self) -> str:
        defaults = {"round_scale": True, "x_scale": 1.0, "ceil_scale": False}
        changed = [name for name, default in defaults.items() if getattr(self, name) != default]
        parts = [str(self._quantiser), *(f"{name}={getattr(self, name)}" for name in changed)]
        if np.ndim(self._codes) >= 2:  # JAX sometimes fills a pytree with placeholders.
            blocks = " x ".join(map(str, self._blocks_shape))
            parts.insert(0, f"{blocks} blocks of {self.block_size} x {self.head_dim}")
        return f"IndexerCache({', '.join(parts)})"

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
        ceil_scale: bool = False,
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
            ceil_scale: In mode 3, whether to round each scale up as vLLM does, so that nothing
                clips, instead of down as CANN does.

        Returns:
            The new cache.

        Raises:
            TypeError, ValueError: For a wrong argument.
        """
        quantiser = checks.check_quantiser(
            quant_mode, element_format, round_scale, x_scale, ceil_scale
        )
        num_blocks, block_size = checks.check_blocks(num_blocks, block_size)
        head_dim = inputs.as_integer("head_dim", head_dim)
        checks.check_head_dim("head_dim", head_dim)
        checks.check_slot_count(num_blocks, block_size)
        slots = num_blocks * block_size
        codes = jnp.zeros((slots, head_dim // quantiser.codes_per_byte), jnp.uint8)
        scales = jnp.zeros((slots, quantiser.scale_columns(head_dim)), quantiser.scale_dtype)
        return cls(codes, scales, quantiser, block_size)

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
        checks.check_not_stacked(self._codes)
        keys = checks.check_keys(x, width=self.head_dim)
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
        checks.check_not_stacked(self._codes)
        slots = checks.check_slots("slots", slots, self._codes.shape[0], distinct=False)
        request = Request.of(implementation)
        return operator.read(
            self._codes, self._scales, slots, quantiser=self._quantiser, request=request
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Stores the cache with its whole format in an .npz file, which `load` opens.

        Args:
            path: The file's exact name. One that exists is replaced only by a complete new one.

        Raises:
            TypeError: If the cache is traced, or other processes hold part of it.
            OSError: If the file cannot be written.
        """
        path = archives.as_path(path)
        # Here and in `load` the host reshapes, because a device may have no room for a copy.
        codes, scales = (
            storage.on_host(x).reshape(self._cann_shape(x)) for x in (self._codes, self._scales)
        )
        storage.write_file(path, codes, scales, self._quantiser)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "IndexerCache":
        """Opens a file that `save` wrote. It never unpickles anything.

        Args:
            path: The file.

        Returns:
            A cache with the same bytes, format and leading axes, on the default device.

        Raises:
            ValueError: If the file is missing, damaged, of another kind, or of a newer version.
        """
        codes, scales, quantiser = storage.read_file(archives.as_path(path))
        *stack, count, size = codes.shape[:-2]
        code_rows, scale_rows = (
            jnp.asarray(x.reshape(*stack, count * size, x.shape[-1])) for x in (codes, scales)
        )
        return cls(code_rows, scale_rows, quantiser, size)

    def _cann_shape(self, rows: Array) -> Shape:
        return (*self._blocks_shape, self.block_size, 1, rows.shape[-1])

    def to_arrays(self) -> tuple[jax.Array, jax.Array]:
        """Converts to the two arrays of CANN and of `indexer_quant_cache`.

        They do not carry the whole format, so use `save` to store a cache.

        Returns:
            `(cache, cache_scale)`. The codes are `[blocks, size, 1, head_dim]`, with an FP8 dtype
            for "e4m3" and "e5m2" and uint8 for "hifloat8"; 4-bit codes are `head_dim / 2` uint8.
            The scales are float32 `[blocks, size, 1, 1]`, or in modes 0 and 3 float8_e8m0fnu
            `[blocks, size, 1, head_dim / 32]`. A stack's leading axes come first in both.
        """
        code_dtype = FP8_DTYPES.get(self.element_format, jnp.uint8)
        scale_dtype = jnp.float8_e8m0fnu if self._quantiser.group else jnp.float32
        codes, scales = (
            lax.bitcast_convert_type(x, dtype).reshape(self._cann_shape(x))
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
        ceil_scale: bool = False,
        head_dim: int | None = None,
    ) -> "IndexerCache":
        """Converts from the two arrays of CANN and of `indexer_quant_cache`.

        The arrays do not say how they were written, and a wrong `element_format` or `x_scale`
        gives wrong keys. `save` and `load` carry both.

        Args:
            cache: The codes, `[..., blocks, size, 1, width]`: FP8, FP4, or uint8 holding their
                bytes. Leading axes make a stack. An FP8 array that lost its dtype in an .npz file
                needs `element_format`.
            cache_scale: The scales, `[..., blocks, size, 1, columns]`: float32 in modes 1 and 2,
                and float8_e8m0fnu or uint8 in modes 0 and 3.
            quant_mode: The mode in which the arrays were written.
            element_format: The format of the codes in a uint8 cache, as in `indexer_quant_cache`.
            round_scale: In mode 1, whether later writes round each scale up to a power of two.
            x_scale: In mode 2, the factor by which the keys were multiplied.
            ceil_scale: In mode 3, whether later writes round each scale up, as vLLM does.
            head_dim: The number of elements in each key, if the rows are wider than that. The rest
                of each row is dropped.

        Returns:
            A cache with the same keys.

        Raises:
            TypeError, ValueError: If a shape or dtype does not suit the mode, or there is no slot.
        """
        codes = checks.as_stored_array("cache", cache)
        scales = checks.as_stored_array("cache_scale", cache_scale)
        quantiser = checks.check_quantiser(
            quant_mode, element_format, round_scale, x_scale, ceil_scale, codes.dtype
        )
        if head_dim is not None:
            head_dim = inputs.as_integer("head_dim", head_dim)
            checks.check_head_dim("head_dim", head_dim)
        codes, scales = checks.restore_dtypes(codes, scales, quantiser)
        head_dim = checks.check_stacked_cann_arrays(codes, scales, quantiser, head_dim)
        *stack, count, size = codes.shape[:-2]
        widths = head_dim // quantiser.codes_per_byte, quantiser.scale_columns(head_dim)
        code_rows, scale_rows = (
            as_bytes(jnp.asarray(x))[..., :width].reshape(*stack, count * size, width)
            for x, width in zip((codes, scales), widths, strict=True)
        )
        return cls(code_rows, scale_rows, quantiser, size)

    def to_vllm(self) -> jax.Array:
        """Converts to the single array in which vLLM and DeepGEMM keep codes and scales.

        Returns:
            uint8 `[blocks, size, bytes + 4]`, where a key's codes take 128 bytes, or 64 in mode 3.
            It is not laid out row by row: a block holds the codes of all its slots, and then 4
            bytes of scales for each slot. A stack's leading axes come first.

        Raises:
            ValueError: Unless `head_dim` is 128, and the format is mode 1 with "e4m3" or mode 3
                with "e2m1". Also for a stack with a `block_size` of 1, whose shape `from_vllm`
                could not tell from DeepGEMM's.
        """
        has_vllm_format = self.element_format == _VLLM_FORMATS.get(self.quant_mode)
        if self.head_dim != _VLLM_HEAD_DIM or not has_vllm_format:
            raise ValueError(
                "vLLM's layout needs a head_dim of 128, in mode 1 with e4m3 or mode 3 with e2m1; "
                f"got {self}"
            )
        if self._codes.ndim > 2 and self.block_size == 1:
            raise ValueError(
                "a stack with a block_size of 1 would have the shape of one cache in DeepGEMM's "
                f"layout, so convert each of its caches; got {self}"
            )
        shape, size, width = self._blocks_shape, self.block_size, self._codes.shape[-1]
        codes = self._codes.reshape(*shape, size * width)
        scales = floats.bitcast(self._scales, jnp.uint8).reshape(*shape, size * 4)
        return jnp.concatenate([codes, scales], axis=-1).reshape(*shape, size, width + 4)

    @classmethod
    def from_vllm(
        cls,
        packed: ArrayLike,
        *,
        quant_mode: QuantMode = 1,
        round_scale: bool = True,
        ceil_scale: bool = False,
    ) -> "IndexerCache":
        """Converts from the layout that `to_vllm` describes.

        Args:
            packed: uint8 `[blocks, size, bytes + 4]`, or DeepGEMM's `[blocks, size, 1, bytes + 4]`.
                Leading axes make a stack, which must have DeepGEMM's form if `size` is 1.
            quant_mode: 1 or "fp8" for E4M3 codes; 3 or "mxfp4" for E2M1 codes.
            round_scale: In mode 1, whether later writes round each scale up to a power of two.
            ceil_scale: In mode 3, whether later writes round each scale up. Pass True for them to
                match vLLM's own.

        Returns:
            A cache with the same keys, and a `head_dim` of 128.

        Raises:
            TypeError, ValueError: For another mode, dtype or shape.
        """
        quantiser = checks.check_quantiser(quant_mode, None, round_scale, 1.0, ceil_scale)
        if quantiser.mode not in _VLLM_FORMATS:
            raise ValueError(f"vLLM's layout is for quant_mode 1 or 3; got {quant_mode!r}")
        packed = inputs.as_array("packed", packed)
        width = _VLLM_HEAD_DIM // quantiser.codes_per_byte
        if packed.dtype != np.uint8:
            raise TypeError(f"packed must be uint8; got {packed.dtype}")
        slots_shape = checks.slots_shape_of_packed(packed.shape)
        if packed.ndim < 3 or packed.shape[-1] != width + 4 or inputs.is_empty(*slots_shape[-2:]):
            raise ValueError(
                f"packed must have shape [..., blocks, size, {width + 4}]; got {packed.shape}"
            )
        *stack, count, size = slots_shape
        checks.check_slot_count(count, size)
        blocks = jnp.asarray(packed).reshape(*stack, count, size * (width + 4))
        codes = blocks[..., : size * width].reshape(*stack, count * size, width)
        scales = blocks[..., size * width :].reshape(*stack, count * size, 4)
        if quantiser.mode == ROW_SCALED:
            scales = floats.bitcast(scales, jnp.float32)[..., None]
        return cls(codes, scales, quantiser, size)


jax.export.register_pytree_node_serialization(
    IndexerCache,
    serialized_name="jax_ascend_ops.IndexerCache",
    serialize_auxdata=storage.serialise_for_export,
    deserialize_auxdata=storage.deserialise_from_export,
)
