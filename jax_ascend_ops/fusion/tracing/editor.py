"""Edits a program in place, at a cost that does not grow with the program's length."""

import collections
import itertools
from collections.abc import Callable, Container, Iterable, Sequence

import jax

from jax_ascend_ops.fusion.tracing.program import Program, Step, Value, flatten, trace


class Editor:
    """A program whose values can be replaced. Steps that lose their last use are removed."""

    def __init__(self, program: Program) -> None:
        self._inputs = program.inputs
        self._output_numbers: dict[Value, list[int]] = {}
        for number, value in enumerate(program.outputs):
            self._output_numbers.setdefault(value, []).append(number)
        # A new step extends the position of its origin, so it sorts directly after that.
        self._positions: dict[Step, tuple[int, ...]] = {}
        self._consumers: dict[Value, dict[Step, None]] = collections.defaultdict(dict)
        self._counter = itertools.count()
        for step in program.steps:
            self._register(step, ())

    def __contains__(self, step: Step) -> bool:
        return step in self._positions

    def position(self, step: Step) -> tuple[int, ...]:
        return self._positions[step]

    def in_order(self, steps: Iterable[Step]) -> list[Step]:
        return sorted(steps, key=self.position)

    def consumers(self, value: Value) -> list[Step]:
        return list(self._consumers[value])

    def is_shared(self, value: Value, kind: Callable[[Step], bool]) -> bool:
        """Whether at least two steps of a kind read the value. It looks no further than that."""
        return len(list(itertools.islice(filter(kind, self._consumers[value]), 2))) == 2

    def is_result(self, value: Value) -> bool:
        return value in self._output_numbers

    def escapes(self, value: Value, steps: Container[Step]) -> bool:
        """Whether anything but these steps needs the value."""
        return self.is_result(value) or any(x not in steps for x in self._consumers[value])

    def insert(self, origin: Step, step: Step) -> None:
        """Adds a step after `origin`, and after the steps that were added there before."""
        step.callers = origin.callers
        self._register(step, self._positions[origin])

    def emit(
        self,
        origin: Step,
        function: Callable[..., jax.Array],
        *inputs: Value,
        purpose: str | None = None,
    ) -> Value:
        """Inserts the steps of `function(*inputs)`, with the source location of `origin`."""
        traced = flatten(trace(function, [value.aval for value in inputs]), inputs)
        for step in traced.steps:
            step.equation = step.equation.replace(source_info=origin.equation.source_info)
            step.purpose = purpose
            self.insert(origin, step)
        return traced.outputs[0]

    def replace(self, old: Value, new: Value) -> None:
        """Makes every use of `old` read `new`, which must be computed before them all."""
        for step in self._consumers.pop(old, {}):
            step.inputs = [new if value is old else value for value in step.inputs]
            self._consumers[new][step] = None
        if numbers := self._output_numbers.pop(old, None):
            self._output_numbers.setdefault(new, []).extend(numbers)

    def rewire(self, step: Step, old: Value, new: Value, **params: object) -> None:
        """Makes one step read `new` for `old`, with parameters that keep its result the same."""
        step.inputs = [new if value is old else value for value in step.inputs]
        step.equation = step.equation.replace(params={**step.params, **params})
        del self._consumers[old][step]
        self._consumers[new][step] = None

    def remove_unused(self, steps: Sequence[Step]) -> None:
        """Removes those of the steps that nothing uses, and then what only they used."""
        pending = list(steps)
        while pending:
            step = pending.pop()
            if step not in self or step.has_effects:
                continue
            if not any(self.escapes(value, ()) for value in step.outputs):
                del self._positions[step]
                for value in step.inputs:
                    self._consumers[value].pop(step, None)
                    pending += [value.producer] if value.producer else []

    def finish(self) -> Program:
        outputs = {n: value for value, numbers in self._output_numbers.items() for n in numbers}
        steps = self.in_order(self._positions)
        return Program(self._inputs, steps, [outputs[n] for n in range(len(outputs))])

    def _register(self, step: Step, after: tuple[int, ...]) -> None:
        self._positions[step] = (*after, next(self._counter))
        for value in step.inputs:
            self._consumers[value][step] = None
