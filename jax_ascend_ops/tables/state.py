"""`OptimizerState`: what an optimiser keeps between steps.

Pickles name this module, the class and its fields, and Orbax checkpoints name its arrays and the
rules' slots. So none of them can be renamed.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import exports, floats, inputs
from jax_ascend_ops.pallas.row_update.arithmetic import Slots
from jax_ascend_ops.tables import checks, pytrees, storage
from jax_ascend_ops.tables.layout import Layout
from jax_ascend_ops.tables.rules import Rule
from jax_ascend_ops.tables.sharding import Axes, on_each_shard


@pytrees.register(arrays=["count", "_slots"], by_stack="_slots", static=["_layout"])
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OptimizerState:
    """An optimiser's state for all tables. It is a pytree, and is sharded as the tables are.

    Attributes:
        count: An int32 scalar, the number of steps done.
    """

    count: jax.Array
    _slots: tuple[Slots, ...]  # for each stack
    _layout: Layout

    def __repr__(self) -> str:
        return f"OptimizerState({', '.join(['count', *self._slots[0]])}; {self._layout})"

    def of_table(self, table: int) -> dict[str, jax.Array]:
        """Copies out one table's state.

        Args:
            table: Its number.

        Returns:
            By name, arrays [V, D] or [V] in float32, or in float64 for such a table: "accumulator"
            for both Adagrads, and "m" and "v" for Adam. With `count_per_row`, Adam also has each
            row's 1 - β₁ⁿ and 1 - β₂ⁿ, as "m_correction" and "v_correction".

        Raises:
            ValueError: If there is no such table.
        """
        number = checks.check_table_number(table, self._layout)
        slots = self._slots[self._layout.places[number].stack]
        return {name: storage.rows_of_table(x, self._layout, number) for name, x in slots.items()}


exports.register_pytree(
    OptimizerState,
    version=1,
    to_fields=lambda static: static[0].to_fields(),
    from_fields=lambda fields: (Layout.from_fields(fields),),
)


def _slot_types(rule: Rule, stack: jax.Array) -> dict[str, tuple[tuple[int, ...], np.dtype]]:
    dtype = floats.accumulator_dtype(inputs.device_dtype(stack))
    return {
        name: (stack.shape if kind == "element" else stack.shape[:1], dtype)
        for name, kind in rule.slot_kinds.items()
    }


# The stacks' values are unused, but the state must go to their devices.
@functools.partial(jax.jit, static_argnames=("rule", "layout", "row_axes"), keep_unused=True)
def initial_state(
    stacks: Sequence[jax.Array], *, rule: Rule, layout: Layout, row_axes: Axes
) -> OptimizerState:
    def zeros(axes: Axes, shards: Sequence[jax.Array], _: None) -> tuple[object, jax.Array]:
        slots = tuple(
            {name: jnp.zeros(*each) for name, each in _slot_types(rule, shard).items()}
            for shard in shards
        )
        return slots, jnp.zeros((), jnp.int32)

    like = tuple(dict.fromkeys(rule.slot_kinds, stack) for stack in stacks)
    slots, count = on_each_shard(zeros, row_axes, stacks, None, results_like=like)
    return OptimizerState(count, slots, layout)


def check_state(state: object, rule: Rule, stacks: Sequence[jax.Array], layout: Layout) -> None:
    if not isinstance(state, OptimizerState):
        raise TypeError(f"state must come from the optimiser's init; got {type(state).__name__}")
    if state._layout != layout:
        raise ValueError(f"state is for other tables: {layout.difference(state._layout)}")
    if np.shape(state.count) != () or jnp.result_type(state.count) != jnp.int32:
        raise ValueError(f"state.count must be an int32 scalar; got {jax.typeof(state.count)}")
    for slots, stack in zip(state._slots, stacks, strict=True):
        wanted = _slot_types(rule, stack)
        found = {name: (x.shape, inputs.device_dtype(x)) for name, x in slots.items()}
        if found != wanted:
            raise ValueError(
                f"state holds {_describe(found)}, but this optimiser needs {_describe(wanted)}; "
                "make it with this optimiser's init"
            )


def _describe(types: dict[str, tuple[tuple[int, ...], np.dtype]]) -> str:
    described = [f"{name} {dtype}{list(shape)}" for name, (shape, dtype) in types.items()]
    return " and ".join(described) or "no arrays"
