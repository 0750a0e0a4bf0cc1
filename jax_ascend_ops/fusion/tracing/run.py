"""Evaluates a schedule. This runs under `jit`, so it only traces."""

import functools

import jax

from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.fusion.tracing import calls
from jax_ascend_ops.fusion.tracing.derivatives import run_region
from jax_ascend_ops.fusion.tracing.program import Environment
from jax_ascend_ops.fusion.tracing.region import Region
from jax_ascend_ops.fusion.tracing.schedule import Schedule


def run_schedule(schedule: Schedule, request: Request, *arguments: jax.Array) -> list[jax.Array]:
    """The flat results of the scheduled program, given its flat arguments."""
    environment = Environment(zip(schedule.program.inputs, arguments, strict=True))
    for item in schedule.items:
        operands = environment.read(item.inputs)
        if isinstance(item, Region):
            results = run_region(item, request, operands)
        elif item in schedule.nested:
            bodies = [functools.partial(run_schedule, x, request) for x in schedule.nested[item]]
            results = calls.bind_with_bodies(item, bodies, operands)
        else:
            results = item.bind(operands)
        environment.write(item.outputs, results)
    return environment.read(schedule.program.outputs)
