"""`QuantizedTable`: an embedding table in 8, 4 or 2 bits for each element.

Pickles name this module, the class and its fields, and Orbax checkpoints name its array. So none of
them can be renamed.
"""

import dataclasses
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.bag.bags import MAX_POSITIONS
from jax_ascend_ops.bag.packing import BITS, Packing
from jax_ascend_ops.core import archives, exports, inputs, meshes, shapes
from jax_ascend_ops.core.files import UnreadableFile
from jax_ascend_ops.core.types import Array, ArrayLike, Extent

_FILE = archives.Format("jax_ascend_ops.QuantizedTable", version=1, writer="QuantizedTable.save")
_ELEMENTS_PER_CHUNK = 2**18  # NumPy's temporaries for this many stay in the processor's cache.


@functools.partial(jax.tree_util.register_dataclass, data_fields=["_data"], meta_fields=["bits"])
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedTable:
    """An embedding table for serving, with a scale and a bias for each row.

    Its bytes are those of PyTorch's `embedding_bag_byte_prepack`, `embedding_bag_4bit_prepack` and
    `embedding_bag_2bit_prepack`. Make one with `quantize`, `from_torch` or `load`, and pass it to
    `embedding_bag` or `EmbeddingTables.from_arrays`. It is a pytree, so it passes through `jit`,
    `scan`, donation, `jax.export`, pickle and Orbax.

    Attributes:
        bits: The size of each element's code: 8, 4 or 2.
    """

    _data: jax.Array  # uint8 [V, bytes]
    bits: int

    @property
    def shape(self) -> tuple[Extent, ...]:
        """(V, D), the shape of the table that it stands for."""
        return (*self._data.shape[:-1], Packing(self.bits).width(self._data.shape[-1]))

    @property
    def nbytes(self) -> int:
        """The bytes that it takes, scales and biases included."""
        return self._data.size

    def __repr__(self) -> str:
        # JAX sometimes fills a pytree with placeholders.
        size = " x ".join(map(str, self.shape)) + ", " if np.ndim(self._data) >= 2 else ""
        return f"QuantizedTable({size}bits={self.bits})"

    @classmethod
    def quantize(cls, weight: ArrayLike, bits: int = 8) -> "QuantizedTable":
        """Quantises each row between its own minimum and maximum.

        Values that are known are quantised on the host, which gives PyTorch's bytes on any device.
        Traced ones are quantised by XLA, which flushes subnormals to zero, and on a TPU may round
        a quotient differently.

        Args:
            weight: [V, D] in any float dtype, which is converted to float32 first. D must fill
                whole bytes, so it is a multiple of 2 at 4 bits, and of 4 at 2 bits.
            bits: 8, 4 or 2.

        Returns:
            The table. A traced row that would be refused reads back as NaN.

        Raises:
            TypeError, ValueError: For a wrong dtype, shape or `bits`, or a row that holds NaN or
                an infinity, or whose values or range overflow the format: float32 at 8 bits, and
                float16 otherwise.
        """
        packing, weight = _check_bits(bits), inputs.as_float_array("weight", weight)
        rows, width = shapes.check_rank("weight", weight.shape, 2)
        if inputs.is_empty(width) or width % packing.codes_per_byte != 0:
            raise ValueError(
                f"weight must have a positive multiple of {packing.codes_per_byte} columns, to "
                f"fill whole bytes at {packing.bits} bits; got {width}"
            )
        _check_row_count("weight", rows)
        if (values := inputs.concrete_values(weight)) is None:
            return cls(_pack_on_device(weight, packing), packing.bits)
        return cls(inputs.placed_like(_pack_on_host(values, packing), [weight]), packing.bits)

    def dequantize(self) -> jax.Array:
        """Converts the whole table back: each element is `code · scale + bias`.

        Returns:
            float32 [V, D].
        """
        return _unpack(packed_rows(self), Packing(self.bits))

    def to_torch(self) -> np.ndarray:
        """Copies the bytes to the host, for `torch.from_numpy` and PyTorch's quantised bags.

        Returns:
            uint8 [V, bytes]. A row is its codes, lowest bits first, then its scale and its bias:
            float32 at 8 bits, and float16 otherwise. It is a JAX array if the table is traced.
        """
        values = inputs.concrete_values(self._data)
        return self._data if values is None else values.copy()  # type: ignore[return-value]

    @classmethod
    def from_torch(cls, data: ArrayLike, bits: int = 8) -> "QuantizedTable":
        """Takes the bytes that `to_torch` describes.

        Args:
            data: uint8 [V, bytes], such as the tensor from `embedding_bag_byte_prepack`. FBGEMM's
                tables for inference put the scale and bias first, and are not in this layout.
            bits: 8, 4 or 2. The bytes do not say which; `save` and `load` carry it.

        Returns:
            The table.

        Raises:
            TypeError, ValueError: For a wrong dtype, shape or `bits`.
        """
        packing, data = _check_bits(bits), inputs.as_array("data", data)
        _check_bytes("data", data, packing)
        return cls(jnp.array(data), packing.bits)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Stores the table with its `bits` in an .npz file, which `load` opens.

        Args:
            path: The file's exact name. One that exists is replaced only by a complete new one.

        Raises:
            TypeError: If the table is traced, or other processes hold part of it.
            OSError: If the file cannot be written.
        """
        path, data = archives.as_path(path), inputs.concrete_values(packed_rows(self))
        if data is None:
            raise TypeError(
                "save needs the table's values, but they are traced or held by other processes; "
                "call it outside jit, and use Orbax for a table that spans processes"
            )
        archives.write(path, _FILE, archives.Contents({"bits": self.bits}, {"data": data}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "QuantizedTable":
        """Opens a file that `save` wrote. It never unpickles anything.

        Args:
            path: The file.

        Returns:
            A table with the same bytes, on the default device.

        Raises:
            ValueError: If the file is missing, damaged, of another kind, or of a newer version.
        """
        fields, arrays = archives.read(archives.as_path(path), _FILE)
        try:
            return cls.from_torch(arrays["data"], fields["bits"])
        except (KeyError, TypeError, ValueError) as error:
            message = f"{path} does not hold a valid QuantizedTable: {error!r}"
            raise UnreadableFile(message) from None


exports.register_pytree(
    QuantizedTable,
    version=1,
    to_fields=lambda static: {"bits": static[0]},
    from_fields=lambda fields: (fields["bits"],),
)


def packed_rows(table: QuantizedTable) -> Array:
    """The table's uint8 [V, bytes]. It is checked, since `jax.tree.map` can put anything there."""
    data = inputs.as_array("the quantised table", table._data)
    _check_bytes("the quantised table", data, _check_bits(table.bits))
    return data


def _check_bits(bits: object) -> Packing:
    if (number := inputs.as_integer("bits", bits)) not in BITS:
        raise ValueError(f"bits must be 8, 4 or 2; got {number}")
    return Packing(number)


def _check_row_count(name: str, rows: Extent) -> None:
    if inputs.is_static(rows) and rows >= MAX_POSITIONS:
        raise ValueError(f"there must be fewer than 2^30 rows in {name}; got {rows}")


def _check_bytes(name: str, data: Array, packing: Packing) -> None:
    if data.dtype != np.uint8:
        raise TypeError(f"{name} must be uint8; got {data.dtype}")
    rows, row_bytes = shapes.check_rank(name, data.shape, 2)
    _check_row_count(name, rows)
    if inputs.is_static(row_bytes) and packing.code_bytes(row_bytes) < 1:
        raise ValueError(
            f"{name} must have more than {packing.row_bytes(0)} bytes in a row, which the scale "
            f"and the bias take at {packing.bits} bits; got {row_bytes}"
        )


def _pack_on_host(weight: np.ndarray, packing: Packing) -> np.ndarray:
    rows, width = weight.shape
    data = np.empty((rows, packing.row_bytes(width)), np.uint8)
    step = max(_ELEMENTS_PER_CHUNK // width, 1)
    for start in range(0, rows, step):
        with np.errstate(all="ignore"):  # `fits` reports what overflows.
            chunk = weight[start : start + step].astype(np.float32)
            data[start : start + step], fits = packing.pack(np, chunk)
        if not fits.all():
            row = start + int(np.argmin(fits))
            raise ValueError(
                f"weight[{row}] runs from {weight[row].min()} to {weight[row].max()}, but at "
                f"{packing.bits} bits a row's values and its scale must be finite in "
                f"{packing.scale_dtype}"
            )
    return data


@functools.partial(jax.jit, static_argnames="packing")
def _pack_on_device(weight: jax.Array, packing: Packing) -> jax.Array:
    def pack(weight: jax.Array) -> Array:
        return packing.pack(jnp, jax.lax.stop_gradient(weight).astype(jnp.float32))[0]

    return jnp.asarray(meshes.with_auto_axes(pack, meshes.first_axis_spec(weight), weight))


@functools.partial(jax.jit, static_argnames="packing")
def _unpack(data: jax.Array, packing: Packing) -> jax.Array:
    return meshes.with_auto_axes(packing.unpack, meshes.first_axis_spec(data), data)
