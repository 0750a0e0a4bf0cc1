"""Kernel selection as Ascend Transformer Boost (ATB) does it, for porting code that relies on it.

Here a *kernel* is ATB's name for one Elewise type and dtype, such as "SinF32Kernel", and a *launch*
is ATB's description of a call. Answering a question runs nothing. As in ATB, a launch that is not
supported gives None or False, and does not raise.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.inputs import as_array, device_dtype, is_empty, is_static
from jax_ascend_ops.core.types import ArrayLike, Shape
from jax_ascend_ops.elewise import numbers
from jax_ascend_ops.elewise.atb_table import CAST_TARGETS, F16, F32, I8, TYPE_ROWS, TypeRow

__all__ = ["ElewiseParam", "ElewiseType", "Kernel", "LaunchParam", "TensorDesc", "get_op_by_name"]


class ElewiseType(enum.IntEnum):
    """The Elewise types, numbered as in ATB's public enum.

    ATB's kernel-level enum has other numbers from 16 up, so convert those by name.
    """

    UNDEFINED = 0
    CAST = 1
    MULS = 2
    COS = 3
    SIN = 4
    NEG = 5
    QUANT = 6
    LOGICAL_NOT = 7
    ADD = 8
    MUL = 9
    REALDIV = 10
    LOGICAL_AND = 11
    LOGICAL_OR = 12
    LESS = 13
    GREATER = 14
    SUB = 15
    EQUAL = 16
    QUANT_PER_CHANNEL = 17
    DEQUANT_PER_CHANNEL = 18
    DYNAMIC_QUANT = 19
    TANH = 20


_TYPE_OF_ROW = {row: ElewiseType[row.function.__name__.upper()] for row in TYPE_ROWS}
_ROW_OF_TYPE = {kind: row for row, kind in _TYPE_OF_ROW.items()}
_PER_CHANNEL_TYPES = (ElewiseType.QUANT_PER_CHANNEL, ElewiseType.DEQUANT_PER_CHANNEL)
_ND_ONLY_TYPES = (ElewiseType.CAST, ElewiseType.QUANT, ElewiseType.DYNAMIC_QUANT)


class _Tensor(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...


@dataclasses.dataclass(frozen=True)
class ElewiseParam:
    """ATB's parameter record. Each type reads only its own fields.

    Attributes:
        elewise_type: An `ElewiseType`, or its number.
        var_attr: The factor of MULS.
        input_scale: The scale of QUANT.
        input_offset: The offset of QUANT.
        asymmetric: Whether DYNAMIC_QUANT also computes an offset for each row.
        out_tensor_type: The dtype that CAST gives. With None, float32 becomes float16 and float16
            becomes float32.
    """

    elewise_type: ElewiseType = ElewiseType.UNDEFINED
    var_attr: float = 0.0
    input_scale: float = 1.0
    input_offset: int = 0
    asymmetric: bool = False
    out_tensor_type: DTypeLike | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "elewise_type", ElewiseType(self.elewise_type))
        if self.out_tensor_type is not None:
            object.__setattr__(self, "out_tensor_type", jnp.dtype(self.out_tensor_type))


@dataclasses.dataclass(frozen=True)
class TensorDesc:
    """A tensor without its data. For format "ND", a `jax.ShapeDtypeStruct` or an array will do.

    Attributes:
        shape: Its extents.
        dtype: Anything that `jnp.dtype` accepts.
        format: Ascend's name for its memory layout, such as "ND" (row-major) or "FRACTAL_NZ".
    """

    shape: Shape
    dtype: np.dtype
    format: str = "ND"

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "dtype", jnp.dtype(self.dtype))

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} in {self.format}"


@dataclasses.dataclass(frozen=True)
class LaunchParam:
    """ATB's description of a call.

    Attributes:
        param: The parameter record. No kernel supports any but an `ElewiseParam`.
        inputs: `TensorDesc`s, `jax.ShapeDtypeStruct`s or arrays. They are stored as `TensorDesc`s.
        outputs: Likewise.
    """

    param: Any
    inputs: Sequence[Any] = ()
    outputs: Sequence[Any] = ()

    def __post_init__(self) -> None:
        for name in ("inputs", "outputs"):
            tensors = getattr(self, name)
            if not isinstance(tensors, Sequence) or not all(
                hasattr(each, "shape") and hasattr(each, "dtype") for each in tensors
            ):
                raise TypeError(
                    f"{name} must be a list of tensors with shape and dtype; got {tensors!r}"
                )
            described = (
                x if isinstance(x, TensorDesc) else TensorDesc(x.shape, x.dtype) for x in tensors
            )
            object.__setattr__(self, name, tuple(described))


class Kernel:
    """One of ATB's kernels. Calling it calls the `elewise` function of its type.

    Get one from the operation's `get_best_kernel` or `get_kernel_by_name`.

    Attributes:
        name: ATB's name for it, such as "SinF32Kernel".
    """

    def __init__(self, name: str, row: TypeRow, param: ElewiseParam | None = None) -> None:
        """Called by the operation, which supplies `row` from its private table of types."""
        self.name = name
        self._row, self._type = row, _TYPE_OF_ROW[row]
        self._input_dtypes, self._cast_target = row.kernels[name], CAST_TARGETS.get(name)
        self._param = param or ElewiseParam(self._type)

    def __repr__(self) -> str:
        return self.name

    def can_support(self, launch: LaunchParam) -> bool:
        """Whether the launch has this kernel's type, tensor counts and dtypes.

        As in ATB, shapes are ignored.
        """
        return self.why_not(launch) is None

    def why_not(self, launch: LaunchParam) -> str | None:
        """Why `can_support(launch)` is false, or None if it is true."""
        if reason := _wrong_record(launch):
            return reason
        param = launch.param
        # ATB's per-channel kernels do not read the type.
        if param.elewise_type != self._type and self._type not in _PER_CHANNEL_TYPES:
            return f"it is for {self._type.name}, not {param.elewise_type.name}"
        if reason := _wrong_count(self._row, launch):
            return reason
        source = launch.inputs[0].dtype
        if self._type is ElewiseType.TANH:  # ATB only checks that input and output agree.
            return _wrong_dtype("output", launch.outputs, [(source,)])
        if self._type in _ND_ONLY_TYPES:
            for tensor in (*launch.inputs, *launch.outputs):
                if tensor.format != "ND":
                    return f"it needs format ND, not {tensor.format}"
        target, asked = self._cast_target, param.out_tensor_type
        if target is not None and asked is not None and asked != target:
            return f"it casts to {target}, but out_tensor_type is {asked}"
        outputs = [(dtype,) for dtype in _output_dtypes(self._row, source, target)]
        return self._wrong_input_dtype(launch.inputs, self._input_dtypes) or _wrong_dtype(
            "output", launch.outputs, outputs
        )

    def __call__(
        self,
        *inputs: ArrayLike | None,
        implementation: ImplementationName | None = None,
        **fields: Any,
    ) -> Any:
        """Runs the `elewise` function of this kernel's type.

        Args:
            *inputs: Arrays of this kernel's dtypes, or Python numbers. A per-channel kernel's
                offset may be None or left out.
            implementation: None to choose automatically, or a name such as "xla".
            **fields: Override fields of the parameter record. That is the launch's record for a
                kernel from `get_best_kernel`, and the default one for a kernel found by name.

        Returns:
            What the function returns: an array, or a tuple of arrays for DYNAMIC_QUANT.

        Raises:
            TypeError: If the inputs have another count or dtype, or a field is not this type's.
        """
        return self._row.function(
            *self._checked_inputs(inputs),
            **self._checked_options(fields),
            implementation=implementation,
        )

    def _checked_inputs(self, inputs: Sequence[ArrayLike | None]) -> list[ArrayLike | None]:
        count = self._row.input_count
        omits_offset = self._type in _PER_CHANNEL_TYPES and len(inputs) == count - 1
        if len(inputs) != count and not omits_offset:
            raise TypeError(f"{self.name} takes {count} inputs; got {len(inputs)}")
        # Python numbers have no dtype to check.
        arrays = [
            None if x is None or numbers.is_python_number(x) else as_array("an input", x)
            for x in inputs
        ]
        # Dtypes are compared as JAX holds them, which is in 32 bits if 64-bit mode is off.
        held = [None if x is None else TensorDesc(x.shape, device_dtype(x)) for x in arrays]
        accepted = tuple(map(jax.dtypes.canonicalize_dtype, self._input_dtypes))
        if reason := self._wrong_input_dtype(held, accepted):
            raise TypeError(f"{self.name} cannot run this: {reason}")
        checked = [x if array is None else array for x, array in zip(inputs, arrays, strict=True)]
        if arrays[0] is None and (count != 2 or arrays[1] is None):
            # No array decides the dtype, so the kernel's does.
            checked[0] = numbers.as_dtype("input 0", inputs[0], self._input_dtypes[0])
        return checked

    def _checked_options(self, fields: dict[str, Any]) -> dict[str, object]:
        param = dataclasses.replace(self._param, **fields)
        options = {name: getattr(param, name) for name in self._row.fields}
        if self._cast_target is not None:
            options["out_tensor_type"] = self._cast_target
        for name, value in fields.items():
            changes_cast = name == "out_tensor_type" and param.out_tensor_type != self._cast_target
            if name not in options or changes_cast:
                raise TypeError(f"{self.name} cannot run with {name}={value!r}")
        return options

    def _wrong_input_dtype(
        self, inputs: Sequence[_Tensor | None], accepted: tuple[np.dtype, ...]
    ) -> str | None:
        """Checks only the inputs that ATB checks. `accepted` are the dtypes for input 0."""
        wanted = [accepted]
        if self._type is ElewiseType.REALDIV:
            wanted.append(accepted)
        if self._type in _PER_CHANNEL_TYPES:
            x, _, offset = (*inputs, None)[:3]
            if self._type is ElewiseType.DEQUANT_PER_CHANNEL:
                wanted.append((F16,))
            else:
                wanted.append(accepted if x is None else (x.dtype,))
            if offset is not None and not is_empty(*offset.shape):
                wanted.append((I8,))
        return _wrong_dtype("input", inputs, wanted)


class _ElewiseOperation:
    """ATB's Elewise operation, which finds kernels.

    Attributes:
        name: "ElewiseOperation".
    """

    name = "ElewiseOperation"

    def __repr__(self) -> str:
        return self.name

    @property
    def kernel_names(self) -> list[str]:
        """The names of all its kernels."""
        return [name for row in TYPE_ROWS for name in row.kernels]

    def get_kernel_by_name(self, name: str) -> Kernel | None:
        """A new kernel of exactly that name, with default parameters; or None if there is none."""
        rows = (row for row in TYPE_ROWS for candidate in row.kernels if candidate == name)
        return next((Kernel(name, row) for row in rows), None)

    def get_best_kernel(self, launch: LaunchParam) -> Kernel | None:
        """The kernel for the launch's type and dtypes, bound to its parameters; or None.

        The launch's outputs must be those that shape inference gives. As in ATB, the kernel's
        `can_support` is not consulted.
        """
        found = _select(launch)
        return found if isinstance(found, Kernel) else None

    def why_not(self, launch: LaunchParam) -> str | None:
        """Why `get_best_kernel(launch)` gives None, or None if it gives a kernel."""
        found = _select(launch)
        return None if isinstance(found, Kernel) else found


_ELEWISE = _ElewiseOperation()


def get_op_by_name(name: str) -> _ElewiseOperation | None:
    """Finds one of ATB's operations.

    Args:
        name: "ElewiseOperation" is the only one.

    Returns:
        The operation, which is the same object every time, or None for any other name. It has
        `get_best_kernel`, `get_kernel_by_name`, `kernel_names` and `why_not`.
    """
    return _ELEWISE if name == _ELEWISE.name else None


def _select(launch: LaunchParam) -> Kernel | str:
    """The best kernel, or the reason that there is none."""
    if reason := _wrong_record(launch):
        return reason
    kind = launch.param.elewise_type
    if kind is ElewiseType.UNDEFINED:
        return "the type is UNDEFINED"
    row = _ROW_OF_TYPE[kind]
    if reason := _wrong_count(row, launch):
        return reason
    try:
        inferred = _infer_outputs(row, launch.param, launch.inputs)
    except ValueError as error:
        return str(error)
    for index, (given, wanted) in enumerate(zip(launch.outputs, inferred, strict=True)):
        if given != wanted:
            return f"output {index} must be {wanted}; got {given}"
    source, target = launch.inputs[0].dtype, inferred[0].dtype
    for name, dtypes in row.kernels.items():
        has_dtypes = source in dtypes and CAST_TARGETS.get(name, target) == target
        if has_dtypes or kind in _PER_CHANNEL_TYPES:  # ATB picks those by type alone.
            return Kernel(name, row, launch.param)
    conversion = f"{source} to {target}" if kind is ElewiseType.CAST else source
    return f"{kind.name} has no kernel for {conversion}"


def _infer_outputs(
    row: TypeRow, param: ElewiseParam, inputs: Sequence[TensorDesc]
) -> list[TensorDesc]:
    """ATB's shape inference: our functions' checks, and a few limits of its own.

    Raises:
        ValueError: If the inputs are not valid.
    """
    x, kind = inputs[0], param.elewise_type
    if row.input_count == 2 and x.dtype != inputs[1].dtype:
        raise ValueError(f"the inputs must have one dtype; got {x.dtype} and {inputs[1].dtype}")
    if kind is ElewiseType.QUANT and not (
        x.shape and is_static(x.shape[-1]) and x.shape[-1] % 32 == 0
    ):
        raise ValueError(f"the last extent must be a multiple of 32; got shape {x.shape}")
    cast_target = _cast_target(param, x.dtype) if kind is ElewiseType.CAST else None
    shape = row.output_shape(*(each.shape for each in inputs))
    first, *per_row = _output_dtypes(row, x.dtype, cast_target)
    return [
        TensorDesc(shape, first, x.format),
        *(TensorDesc(shape[:-1], dtype, x.format) for dtype in per_row),
    ]


def _cast_target(param: ElewiseParam, source: np.dtype) -> np.dtype:
    if param.out_tensor_type is not None:
        return jnp.dtype(param.out_tensor_type)
    if source not in (F16, F32):
        raise ValueError(f"a cast from {source} needs out_tensor_type")
    return F16 if source == F32 else F32


def _output_dtypes(row: TypeRow, source: np.dtype, cast_target: np.dtype | None) -> list[np.dtype]:
    first = next(dtype for dtype in (cast_target, row.output_dtype, source) if dtype is not None)
    return [first, *[F32] * (row.output_count - 1)]


# Each of these returns the reason that a launch is not supported, or None.


def _wrong_record(launch: object) -> str | None:
    if not isinstance(launch, LaunchParam):
        raise TypeError(f"launch must be a LaunchParam; got {type(launch).__name__}")
    if isinstance(launch.param, ElewiseParam):
        return None
    return f"the parameter record must be an ElewiseParam; got {type(launch.param).__name__}"


def _wrong_count(row: TypeRow, launch: LaunchParam) -> str | None:
    for role, tensors, count in (
        ("input", launch.inputs, row.input_count),
        ("output", launch.outputs, row.output_count),
    ):
        if len(tensors) != count:
            plural = "s" if count > 1 else ""
            return f"{_TYPE_OF_ROW[row].name} has {count} {role}{plural}; got {len(tensors)}"
    return None


def _wrong_dtype(
    role: Literal["input", "output"],
    tensors: Sequence[_Tensor | None],
    wanted: Sequence[Sequence[np.dtype]],
) -> str | None:
    for index, (tensor, dtypes) in enumerate(zip(tensors, wanted, strict=False)):
        if tensor is not None and tensor.dtype not in dtypes:
            return f"{role} {index} must be {' or '.join(map(str, dtypes))}; got {tensor.dtype}"
    return None
