"""The operator record, and the record of one call of it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jax_ascend_ops.core.implementations import (
    COMPILED_KERNELS,
    IMPLEMENTATIONS,
    XLA,
    Implementation,
)


@dataclasses.dataclass(frozen=True)
class Backend:
    """One way to compute an operator.

    Attributes:
        plan: `(device, *operand_types, **attributes, **knobs) -> tiling`. A pure function, which
            raises `Declined` for a case that it cannot take. Knobs override its choices.
        run: `(tiling, *operands, **attributes) -> results`. That of a kernel which has an
            interpreter also takes `interpret`.
        sweep: The sets of knobs that `tune` tries, and so the only ones that a tuning file can set.
        drawback: Why the automatic choice passes over this kernel in every case, if it does. A
            reason that depends on the case belongs to the tiling.
    """

    plan: Callable[..., Any]
    run: Callable[..., Any]
    sweep: Sequence[Mapping[str, Any]] = ()
    drawback: str | None = None

    @classmethod
    def untiled(cls, function: Callable[..., Any]) -> "Backend":
        """For an operator whose reference is as fast as XLA gets."""
        return cls(
            lambda *_, **__: None, lambda _, *operands, **named: function(*operands, **named)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """Everything that dispatch and `explain` need to know about an operator.

    Operands are positional arrays, or None where optional; attributes are hashable keywords. Both
    were checked by the public function, so nothing here validates.

    Attributes:
        name: As shown to users.
        result_types: `(*operand_types, **attributes) ->` a pytree of `ShapeDtypeStruct`.
        reference: `(*operands, **attributes) -> results` in plain jnp. It also supplies any
            derivative that the public function has no rule for.
        xla: The tuned jnp path, which takes every case.
        kernels: Backends by lowering platform.
        fold_batch: `(compute, operands, batched, **attributes) -> results`. Expresses `vmap` as
            one larger call of `compute(*operands)`; batch axes lead. May return NotImplemented.
        explained: Whether `explain` lists it; not so a mere step of another operator.
        byte_operands: How many leading operands are only storage, so that a tuning measured for
            uint8 serves every dtype of one byte.
    """

    name: str
    result_types: Callable[..., Any]
    reference: Callable[..., Any]
    xla: Backend
    kernels: Mapping[str, Backend] = dataclasses.field(default_factory=dict)
    fold_batch: Callable[..., Any] | None = None
    explained: bool = True
    byte_operands: int = 0

    def __post_init__(self) -> None:
        if unknown := self.kernels.keys() - COMPILED_KERNELS.keys():
            raise ValueError(f"no implementation runs {self.name}'s kernels for {sorted(unknown)}")

    def has(self, implementation: Implementation) -> bool:
        return not implementation.is_kernel or implementation.platform in self.kernels

    def backend(self, implementation: Implementation) -> Backend:
        """That of XLA, or of a kernel that the operator `has`."""
        return self.xla if implementation is XLA else self.kernels[str(implementation.platform)]


class Request(NamedTuple):
    """A value of `implementation=`. Tests pass one directly, with knobs that force a tiling."""

    name: str | None
    knobs: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, implementation: "str | Request | None") -> "Request":
        """Checks what a user gave as `implementation=`."""
        if isinstance(implementation, Request):
            return implementation
        if implementation not in (None, *IMPLEMENTATIONS):
            raise ValueError(
                f"implementation must be None or one of {', '.join(IMPLEMENTATIONS)}; "
                f"got {implementation!r}"
            )
        return cls(implementation)

    def passed_to(self, step: Operator) -> "Request":
        """The request for a step or gradient of the operator that this one was made for.

        A kernel that the step lacks leaves it to the automatic choice. Knobs stay behind.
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
        operand_types: Shapes and dtypes as the operator sees them, without the axes of `vmaps`.
        vmaps: For each `vmap` that the operator could not fold, innermost first, which of the
            operands that are not None have a leading batch axis.
    """

    operator: Operator
    request: Request
    attributes: tuple[tuple[str, Any], ...]
    operand_types: tuple[jax.ShapeDtypeStruct | None, ...]
    vmaps: tuple[tuple[bool, ...], ...] = ()

    def __str__(self) -> str:
        operands = [
            f"{operand.dtype}[{', '.join(map(str, operand.shape))}]"
            for operand in self.operand_types
            if operand is not None
        ]
        attributes = [f"{name}={value}" for name, value in self.attributes]
        return f"{self.operator.name}({', '.join(operands + attributes)})"

    __repr__ = __str__

    def with_gaps(self, present: Any) -> tuple[Any, ...]:
        """Spreads one value for each operand that is present over all operand positions."""
        values = iter(present)
        return tuple(None if operand is None else next(values) for operand in self.operand_types)

    def result_types(self) -> Any:
        return self.operator.result_types(*self.operand_types, **dict(self.attributes))
