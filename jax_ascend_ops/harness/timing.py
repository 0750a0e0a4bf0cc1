"""Timing several ways to do the same work, fairly."""

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

# Long enough for the previous contender's threads to stop spinning.
_WARM_UP_SECONDS = 0.02
_SECONDS_PER_TURN = 0.03

Contender = Callable[[], Any]  # does the work once and returns when it is done


def in_turn(
    function: Callable[..., Any], inputs: Sequence[Sequence[Any]], donated: int
) -> Contender:
    """Calls a JAX function on each set of `inputs` in turn.

    The first `donated` arrays are its own copies, which each call's results replace.
    """
    sets = itertools.cycle([arrays[donated:] for arrays in inputs])
    state = [jnp.copy(x) for x in inputs[0][:donated]]

    def call() -> Any:
        results = function(*state, *next(sets))
        for result in (results,) if isinstance(results, jax.Array) else jax.tree.leaves(results):
            result.block_until_ready()  # jax.block_until_ready would add microseconds
        state[:] = results[:donated] if donated else ()
        return results

    return call


def empty_call(inputs: Sequence[Sequence[Any]]) -> Contender:
    """The least that a jitted call on `inputs` costs: it reads none of them, and returns a zero."""
    empty = jax.jit(lambda *arrays: jnp.zeros(()), keep_unused=True)
    return in_turn(empty.lower(*inputs[0]).compile(), inputs, donated=0)


def shuffled_turns(names: Collection[str], rounds: int) -> Iterator[str]:
    """Each name once in every round, and none always after the same one."""
    order = random.Random(0)
    for _ in range(rounds):
        yield from order.sample(list(names), len(names))


def median_seconds(contenders: Mapping[str, Contender], rounds: int) -> dict[str, float]:
    """Gives each contender a warm turn in every round, so that drift in the machine hits all."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for name in shuffled_turns(contenders, rounds):
        _time_for(contenders[name], _WARM_UP_SECONDS)
        samples[name] += _time_for(contenders[name], _SECONDS_PER_TURN)
    return {name: statistics.median(times) for name, times in samples.items()}


def _time_for(contender: Contender, seconds: float) -> list[float]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        result = contender()
        times.append(time.perf_counter() - start)
        del result  # freed outside the timed span
    return times


def copy_bandwidth(measure: Callable[[Mapping[str, Contender]], dict[str, float]]) -> float:
    """Bytes read and written each second when 256 MB are copied into a buffer that exists."""
    source = jnp.arange(2**26, dtype=jnp.float32)
    buffers = [jnp.zeros_like(source)]

    @functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
    def overwrite(destination: jax.Array, source: jax.Array) -> jax.Array:
        return -source  # XLA's CPU would give a plain copy to a single thread

    def copy() -> None:
        buffers.append(overwrite(buffers.pop(), source).block_until_ready())

    return 2 * source.nbytes / measure({"copy": copy})["copy"]
