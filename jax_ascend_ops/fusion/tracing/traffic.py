"""What an epilogue writes to memory, and which of its steps add to that for no gain."""

import dataclasses
from collections.abc import Callable, Collection, Container, Iterable, Sequence

from jax.extend.core import primitives

from jax_ascend_ops.fusion.tracing.program import Step, Value


def bytes_per_element(values: Iterable[Value]) -> int:
    return sum(value.aval.dtype.itemsize for value in values)


@dataclasses.dataclass(frozen=True)
class Uses:
    """How a program uses its values.

    Attributes:
        is_in_region: Whether a step runs in a region, and so reads its operands from memory.
    """

    consumers: Callable[[Value], Sequence[Step]]
    is_result: Callable[[Value], bool]
    is_in_region: Callable[[Step], bool]

    def escapes(self, value: Value, inside: Container[Step]) -> bool:
        """Whether anything but these steps needs the value."""
        return self.is_result(value) or any(step not in inside for step in self.consumers(value))

    def stored_values(self, steps: Sequence[Step]) -> list[Value]:
        """The values that a region of these steps writes to memory, since others need them."""
        inside = set(steps)
        return [value for step in steps for value in step.outputs if self.escapes(value, inside)]

    def need_buffers(self, values: Iterable[Value], inside: Container[Step]) -> bool:
        """Whether any of the values reaches memory even if XLA computes it.

        That is so for a result of the program, and for an input of another region.
        """
        return any(
            self.is_result(value)
            or any(
                self.is_in_region(step)
                or (
                    step.primitive is primitives.reshape_p
                    and self.need_buffers(step.outputs, inside)
                )
                for step in self.consumers(value)
                if step not in inside
            )
            for value in values
        )

    def wasteful_steps(self, products: Collection[Value], epilogue: Sequence[Step]) -> set[Step]:
        """The trailing steps of an epilogue that XLA merges into their consumers, storing nothing.

        Those are final steps that only widen, or whose operands are stored anyway, like `y * y` in
        a norm.
        """
        whole, kept = set(epilogue), set(epilogue)
        on_chip = {*products, *(value for step in epilogue for value in step.outputs)}
        for step in reversed(epilogue):
            operands = on_chip.intersection(step.inputs)
            is_final = all(kept.isdisjoint(self.consumers(value)) for value in step.outputs)
            is_cast = step.primitive is primitives.convert_element_type_p
            widens = is_cast and bytes_per_element(step.outputs) > bytes_per_element(operands)
            adds_store = widens or all(self.escapes(value, kept) for value in operands)
            if is_final and adds_store and not self.need_buffers(step.outputs, whole):
                kept.remove(step)
        return whole - kept
