"""Steers how XLA's CPU runtime spreads a computation over threads.

XLA runs a call that carries the attribute `xla_cpu_small_call` as one kernel on one thread. Waking
its thread pool costs more than a small array's arithmetic, so small work asks for that, and loops
over large arrays refuse it. Results are the same either way.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.indexing import int32
from jax_ascend_ops.core.inputs import is_static


def fits_one_kernel(device: Device, work: Any, limit: int) -> bool:
    """Whether to ask for one kernel. The attribute is XLA's own: only where it was tested."""
    is_whole = not (device.partitioned or device.mapped)
    is_tested = jax.__version_info__ < (0, 13) and not device.exported
    return device.platform == "cpu" and is_whole and is_tested and is_static(work) and work <= limit


def run_on_cpu(function: Callable[..., Any], *operands: Any, one_kernel: bool) -> Any:
    """`function(*operands)`. One kernel can hold no scatter, sort, product or float reduction.

    Only for use at lowering: anywhere else JAX would drop the tuple's unused entry.
    """
    if not one_kernel:
        return function(*operands)

    def with_a_tuple_for_root(*operands: Any) -> Any:
        # XLA may divide any other root among threads, and then cannot compile the kernel.
        return function(*operands), int32(0)

    # Without the barrier XLA moves constants into the call, and may abort on what they fold to.
    results = jax.jit(with_a_tuple_for_root)(*lax.optimization_barrier(operands))
    return set_xla_metadata(results, xla_cpu_small_call="true", inlineable="false")[0]


def on_all_threads() -> Any:
    """A context for loops over large arrays, which jax 0.12 would give to a single thread."""
    return set_xla_metadata(xla_cpu_small_call="false")


def threaded_loop(steps: Any, body: Callable[[jax.Array, Any], Any], state: Any) -> Any:
    """`lax.fori_loop` from 0, `on_all_threads`."""
    if isinstance(steps, int) and steps <= 1:
        return body(int32(0), state) if steps else state
    with on_all_threads():
        return lax.fori_loop(int32(0), int32(steps), body, state)
