"""The record that describes an operator to dispatch, and the record of one call of it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from jax_ascend_ops.core.implementations import (
    COMPILED_KERNELS,
    IMPLEMENTATIONS,
    XLA,
    Implementation,
    ImplementationName,
)
from jax_ascend_ops.core.inputs import keeping_64_bits
from jax_ascend_ops.core.types import ArrayType, PyTree

# Overrides of a tiling's defaults, by name. `tune` tries them, and tests force small tiles so.
Knobs: TypeAlias = Mapping[str, Any]

# The `reason_to_avoid` of a TPU kernel that has changed since the TPU compiler last built it.
NOT_COMPILED_FOR_TPU = "this version of the kernel has not been compiled for a TPU"


@dataclasses.dataclass(frozen=True)
class Backend:
    """One way to compute an operator: its XLA path, or its kernel for one platform.

    Attributes:
        make_tiling: `(device, *operand_types, **attributes, **knobs) -> tiling`. A pure function,
            which raises `Declined` for a call that the backend does not support.
        run: `(tiling, *operands, **attributes) -> results`. A GPU or TPU kernel also takes the
            keyword `interpret`.
        sweep: The sets of knobs that `tune` tries. A tuning file can set no others.
        reason_to_avoid: Why the automatic choice never picks this kernel, or None. A reason that
            depends on the call belongs to the tiling.
    """

    make_tiling: Callable[..., object]
    run: Callable[..., PyTree]
    sweep: Sequence[Knobs] = ()
    reason_to_avoid: str | None = None

    @classmethod
    def untiled(cls, function: Callable[..., PyTree]) -> "Backend":
        """An XLA path with nothing to tune: `function(*operands, **attributes)`."""
        return cls(
            lambda *_, **__: None, lambda _, *operands, **named: function(*operands, **named)
        )


@dataclasses.dataclass(frozen=True)
class TuningKey:
    """Exceptions to how tuning files identify an operator's calls; see `tuning.call_key`.

    Attributes:
        sizes: Attributes that are extents, and so are matched approximately, as shapes are.
        ignored: Attributes that describe the program around the call, and not the work.
        stored_names: For an attribute that has been renamed, its name in the files.
        byte_operands: How many leading arrays are plain storage, so that a tuning measured for
            uint8 serves every dtype of one byte.
    """

    sizes: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    stored_names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    byte_operands: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """Everything that dispatch, `explain` and the tuner need to know about an operator.

    Each operand is an array, None, or a tuple or dict of those. Attributes are hashable keywords.
    The public function has checked both, so nothing here validates them.

    Attributes:
        name: As shown to users, and as stored in tuning files.
        result_types: `(*operand_types, **attributes) ->` a pytree of `ShapeDtypeStruct`.
        reference: `(*operands, **attributes) -> results` in plain jnp. It also supplies any
            derivative for which the public function has no rule.
        xla: The portable path, which supports every call.
        kernels: Backends by lowering platform.
        fold_batch: `(compute, operands, batched, **attributes) -> results`. Expresses `vmap` as
            one larger call of `compute(*operands)`. Batch axes come first, and `batched` has a
            bool in place of each array. It returns NotImplemented where that is impossible.
        is_internal: Whether it is only a step of another operator. `explain` and the tuner leave
            such steps out.
    """

    name: str
    result_types: Callable[..., PyTree]
    reference: Callable[..., PyTree]
    xla: Backend
    kernels: Mapping[str, Backend] = dataclasses.field(default_factory=dict)
    fold_batch: Callable[..., PyTree] | None = None
    is_internal: bool = False
    tuning_key: TuningKey = TuningKey()

    def __post_init__(self) -> None:
        if unknown := self.kernels.keys() - COMPILED_KERNELS.keys():
            raise ValueError(f"no implementation runs {self.name}'s kernels for {sorted(unknown)}")

    def has(self, implementation: Implementation) -> bool:
        return not implementation.is_kernel or implementation.platform in self.kernels

    def backend(self, implementation: Implementation) -> Backend:
        """The backend of XLA, or of a kernel that the operator `has`."""
        return self.xla if implementation is XLA else self.kernels[str(implementation.platform)]


class Request(NamedTuple):
    """A checked value of `implementation=`. Tests pass one directly, with knobs for its tiling."""

    name: ImplementationName | None
    knobs: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, implementation: "ImplementationName | Request | None") -> "Request":
        """Checks what a user gave as `implementation=`."""
        if isinstance(implementation, Request):
            return implementation
        if implementation not in (None, *IMPLEMENTATIONS):
            raise ValueError(
                f"implementation must be None or one of {', '.join(IMPLEMENTATIONS)}; "
                f"got {implementation!r}"
            )
        return cls(implementation)

    def for_step(self, step: Operator) -> "Request":
        """The request for a step or gradient of the operator that this request was made for.

        If the step lacks the named kernel, it gets the automatic choice. Knobs are not passed on.
        """
        named = self.implementation
        return Request(self.name if named is None or step.has(named) else None)

    @property
    def implementation(self) -> Implementation | None:
        """The one that is named, or None for the automatic choice."""
        return None if self.name is None else IMPLEMENTATIONS[self.name]

    @property
    def interpreted(self) -> bool:
        return self.implementation is not None and self.implementation.interpreted


@dataclasses.dataclass(frozen=True)
class Call:
    """The static part of one operator call.

    Attributes:
        operand_types: The operands with an `ArrayType` in place of each array, as the operator
            sees them: without the batch axes of `vmaps`.
        vmaps: For each `vmap` that `fold_batch` did not absorb, innermost first, which of the
            arrays have a leading batch axis.
    """

    operator: Operator
    request: Request
    attributes: tuple[tuple[str, Any], ...]
    operand_types: tuple[PyTree, ...]
    vmaps: tuple[tuple[bool, ...], ...] = ()

    def __str__(self) -> str:
        arrays = [f"{x.dtype}[{', '.join(map(str, x.shape))}]" for x in self.array_types]
        attributes = [f"{name}={value}" for name, value in self.attributes]
        return f"{self.operator.name}({', '.join(arrays + attributes)})"

    __repr__ = __str__

    def __hash__(self) -> int:
        # An operand may be a dict, which has no hash.
        return hash((self.operator, self.request, self.attributes, *self.array_types, self.vmaps))

    @property
    def array_types(self) -> list[ArrayType]:
        """The types of all arrays among the operands, in order."""
        return jax.tree.leaves(self.operand_types)

    def unflatten(self, leaves: Iterable[object]) -> tuple[PyTree, ...]:
        """The operands' structure, filled with one value for each of `array_types`."""
        return jax.tree.unflatten(jax.tree.structure(self.operand_types), leaves)

    def result_types(self) -> PyTree:
        return self.operator.result_types(*self.operand_types, **dict(self.attributes))

    def keeping_64_bits(self) -> contextlib.AbstractContextManager[object]:
        """Turns JAX's 64-bit mode on if an operand or a result needs it."""
        return keeping_64_bits((self.operand_types, self.result_types()))
