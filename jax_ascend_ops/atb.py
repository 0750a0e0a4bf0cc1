"""Ascend Transformer Boost's kernel selection, as a view of the table behind `elewise`.

Nothing is run to answer a question, and as upstream a refusal is an answer, not an exception.
"""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops import elewise
from jax_ascend_ops.core.implementations import ImplementationName
from jax_ascend_ops.core.inputs import as_array, device_dtype, is_empty, is_static
from jax_ascend_ops.elewise import checks
from jax_ascend_ops.elewise.table import CAST_KERNELS, INT8, ROWS, TAGS, Row

__all__ = ["ElewiseParam", "ElewiseType", "Kernel", "LaunchParam", "TensorDesc", "get_op_by_name"]

ElewiseType = enum.IntEnum(  # type: ignore[misc]
    "ElewiseType",
    {"UNDEFINED": 0, **{name.upper(): row.number for name, row in ROWS.items()}},
    module=__name__,
)
ElewiseType.__doc__ = "ATB's public numbers. Its kernel-level enum differs from 16 up."

_F16, _F32 = TAGS["F16"], TAGS["F32"]
_ROWS_BY_TYPE = {row.number: row for row in ROWS.values()}


@dataclasses.dataclass(frozen=True)
class ElewiseParam:
    """The parameter record. Each type reads only its own fields.

    Attributes:
        var_attr: MULS's factor.
        input_scale: QUANT's, as is `input_offset`.
        asymmetric: DYNAMIC_QUANT's.
        out_tensor_type: CAST's dtype. None swaps float32 and float16.
    """

    elewise_type: ElewiseType = ElewiseType.UNDEFINED  # type: ignore[attr-defined]
    var_attr: float = 0.0
    input_scale: float = 1.0
    input_offset: int = 0
    asymmetric: bool = False
    out_tensor_type: Any = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "elewise_type", ElewiseType(self.elewise_type))
        if self.out_tensor_type is not None:
            object.__setattr__(self, "out_tensor_type", jnp.dtype(self.out_tensor_type))


@dataclasses.dataclass(frozen=True)
class TensorDesc:
    """A tensor without its data. Only needed for a format other than "ND", such as "FRACTAL_NZ"."""

    shape: tuple[Any, ...]
    dtype: np.dtype
    format: str = "ND"

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(self.shape))
        object.__setattr__(self, "dtype", jnp.dtype(self.dtype))

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)} in {self.format}"


@dataclasses.dataclass(frozen=True)
class LaunchParam:
    """A launch. Its tensors are `TensorDesc`s, `jax.ShapeDtypeStruct`s or arrays."""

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
    """One of upstream's kernels. Calling it calls the `elewise` function of its type."""

    def __init__(self, name: str, row: Row, param: ElewiseParam | None = None) -> None:
        self.name, self._row = name, row
        self._param = param or ElewiseParam(ElewiseType(row.number))

    def __repr__(self) -> str:
        return self.name

    def can_support(self, launch: LaunchParam) -> bool:
        """Whether the type, the counts and the dtypes are this kernel's, whatever the shapes."""
        return self.why_not(launch) is None

    def why_not(self, launch: LaunchParam) -> str | None:
        """The reason for which `can_support` is false, or None."""
        row = self._row
        if refusal := _record_refusal(launch):
            return refusal
        # Upstream's per-channel kernels do not read the type.
        if launch.param.elewise_type != row.number and row.inputs != 3:
            return f"it is for {row.name.upper()}, not {launch.param.elewise_type.name}"
        if refusal := _count_refusal(row, launch):
            return refusal
        if row.name == "tanh":  # upstream's only compare the input with the output
            return _dtype_refusal("output", launch.outputs, [(launch.inputs[0].dtype,)])
        if row.name in ("cast", "quant", "dynamic_quant"):
            for tensor in (*launch.inputs, *launch.outputs):
                if tensor.format != "ND":
                    return f"it needs format ND, not {tensor.format}"
        outputs = _output_dtypes(row, launch.inputs[0].dtype, self._cast_target)
        asked = launch.param.out_tensor_type
        if row.name == "cast" and asked is not None and asked != outputs[0]:
            return f"it casts to {outputs[0]}, and out_tensor_type is {asked}"
        return self._input_refusal(launch.inputs) or _dtype_refusal(
            "output", launch.outputs, [(dtype,) for dtype in outputs]
        )

    def __call__(
        self, *inputs: Any, implementation: ImplementationName | None = None, **fields: Any
    ) -> Any:
        """What the `elewise` function returns.

        Args:
            **fields: Replace those of the parameter record, which is the launch's for a kernel from
                `get_best_kernel`, and the default one for a kernel found by name.

        Raises:
            TypeError: If the inputs or the fields are not this kernel's.
        """
        row = self._row
        if len(inputs) != row.inputs and (len(inputs), row.inputs) != (2, 3):
            raise TypeError(f"{self.name} takes {row.inputs} inputs; got {len(inputs)}")
        arrays = [x if checks.is_weak(x) or x is None else as_array("an input", x) for x in inputs]
        typed = [None if x is None or checks.is_weak(x) else x for x in arrays]
        if refusal := self._input_refusal(typed, narrowed=True):
            raise TypeError(f"{self.name} cannot run this: {refusal}")
        if typed[0] is None and (row.inputs != 2 or typed[1] is None):  # only Python numbers
            arrays[0] = checks.operand("input 0", arrays[0], row.dtypes, row.kernels[self.name][0])
        param = dataclasses.replace(self._param, **fields)
        for name in fields.keys() - row.fields:
            if (
                name != "out_tensor_type"
                or row.name != "cast"
                or param.out_tensor_type != self._cast_target
            ):
                raise TypeError(f"{self.name} cannot run with {name}={fields[name]!r}")
        options = {name: getattr(param, name) for name in row.fields}
        if row.name == "cast":
            options["out_tensor_type"] = self._cast_target
        return getattr(elewise, row.name)(*arrays, **options, implementation=implementation)

    @property
    def _cast_target(self) -> np.dtype | None:
        return CAST_KERNELS[self.name][1] if self.name in CAST_KERNELS else None

    def _input_refusal(self, inputs: Sequence[Any], *, narrowed: bool = False) -> str | None:
        """With `narrowed`, dtypes count as JAX holds them: in 32 bits, if 64-bit mode is off."""
        row, own = self._row, self._row.kernels[self.name]
        if narrowed:
            inputs = [x if x is None else TensorDesc(x.shape, device_dtype(x)) for x in inputs]
            own = tuple(map(jax.dtypes.canonicalize_dtype, own))
        wanted = [own] * (2 if row.name == "realdiv" else 1)
        if row.inputs == 3:
            matching = own if inputs[0] is None else (inputs[0].dtype,)
            wanted.append(matching if row.name == "quant_per_channel" else (_F16,))
            if len(inputs) == 3 and inputs[2] is not None and not is_empty(*inputs[2].shape):
                wanted.append((INT8,))
        return _dtype_refusal("input", inputs, wanted)


class _ElewiseOperation:
    name = "ElewiseOperation"

    def __repr__(self) -> str:
        return self.name

    @property
    def kernel_names(self) -> list[str]:
        return [name for row in ROWS.values() for name in row.kernels]

    def get_kernel_by_name(self, name: str) -> Kernel | None:
        """A new kernel of exactly that name, or None."""
        row = next((row for row in ROWS.values() if name in list(row.kernels)), None)
        return None if row is None else Kernel(name, row)

    def get_best_kernel(self, launch: LaunchParam) -> Kernel | None:
        """The kernel for the launch's type and dtype, bound to its parameters; or None.

        The given outputs must be those that shape inference gives. `can_support` is not asked.
        """
        found = _select(launch)
        return found if isinstance(found, Kernel) else None

    def why_not(self, launch: LaunchParam) -> str | None:
        """The reason for which `get_best_kernel` gives None, or None."""
        found = _select(launch)
        return None if isinstance(found, Kernel) else found


_ELEWISE = _ElewiseOperation()


def get_op_by_name(name: str) -> _ElewiseOperation | None:
    """The shared operation of that name, or None. There is only "ElewiseOperation"."""
    return _ELEWISE if name == _ELEWISE.name else None


def _select(launch: LaunchParam) -> Kernel | str:
    if refusal := _record_refusal(launch):
        return refusal
    param, row = launch.param, _ROWS_BY_TYPE.get(launch.param.elewise_type)
    if row is None:
        return "the type is UNDEFINED"
    if refusal := _count_refusal(row, launch):
        return refusal
    try:
        inferred = _infer(row, param, launch.inputs)
    except ValueError as reason:
        return str(reason)
    for index, (given, wanted) in enumerate(zip(launch.outputs, inferred, strict=True)):
        if given != wanted:
            return f"output {index} must be {wanted}; got {given}"
    source, target = launch.inputs[0].dtype, inferred[0].dtype
    for name, dtypes in row.kernels.items():
        if row.inputs == 3 or (
            source in dtypes and CAST_KERNELS.get(name, (source, target))[1] == target
        ):
            return Kernel(name, row, param)
    return f"{row.name.upper()} has no kernel for {source}" + f" to {target}" * (row.name == "cast")


def _infer(row: Row, param: ElewiseParam, inputs: Sequence[TensorDesc]) -> list[TensorDesc]:
    x = inputs[0]
    if row.inputs == 2 and x.dtype != inputs[1].dtype:
        raise ValueError(f"the inputs must have one dtype; got {x.dtype} and {inputs[1].dtype}")
    if row.name == "quant" and not (x.shape and is_static(x.shape[-1]) and x.shape[-1] % 32 == 0):
        raise ValueError(f"the last extent must be a multiple of 32; got shape {x.shape}")
    target = param.out_tensor_type
    if row.name == "cast" and target is None:
        if x.dtype not in (_F16, _F32):
            raise ValueError(f"a cast from {x.dtype} needs out_tensor_type")
        target = _F16 if x.dtype == _F32 else _F32
    shape = row.shape(*(each.shape for each in inputs))
    shapes = (shape, shape[:-1], shape[:-1])
    dtypes = _output_dtypes(row, x.dtype, target)
    return [TensorDesc(*each, x.format) for each in zip(shapes, dtypes, strict=False)]


def _output_dtypes(row: Row, source: np.dtype, cast_target: Any) -> list[np.dtype]:
    """Upstream's DYNAMIC_QUANT kernel has its offset output even where it does not write it."""
    first = cast_target if row.name == "cast" else source if row.output is None else row.output
    return [first, *[_F32] * (row.outputs - 1)]


def _record_refusal(launch: LaunchParam) -> str | None:
    if not isinstance(launch, LaunchParam):
        raise TypeError(f"launch must be a LaunchParam; got {type(launch).__name__}")
    if isinstance(launch.param, ElewiseParam):
        return None
    return f"the parameter record must be an ElewiseParam; got {type(launch.param).__name__}"


def _count_refusal(row: Row, launch: LaunchParam) -> str | None:
    for side, tensors, count in (
        ("input", launch.inputs, row.inputs),
        ("output", launch.outputs, row.outputs),
    ):
        if len(tensors) != count:
            return f"{row.name.upper()} has {count} {side}{'s' * (count > 1)}; got {len(tensors)}"
    return None


def _dtype_refusal(
    side: str, tensors: Sequence[Any], wanted: Sequence[Sequence[np.dtype]]
) -> str | None:
    for index, (tensor, dtypes) in enumerate(zip(tensors, wanted, strict=False)):
        if tensor is not None and tensor.dtype not in dtypes:
            return f"{side} {index} must be {' or '.join(map(str, dtypes))}; got {tensor.dtype}"
    return None
