"""Times several ways of doing the same work on the host's clock, under equal conditions."""

import functools
import itertools
import random
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping

import jax
import jax.numpy as jnp

from jax_ascend_ops.core.types import PyTree
from jax_ascend_ops.harness.suite import (
    InputSets,
    Repeatable,
    Timed,
    generator,
    normal,
    on_accelerator,
)

# Long enough for the threads of the previously timed function to stop spinning.
_WARM_UP_SECONDS = 0.02
_SECONDS_PER_TURN = 0.03
_MAX_QUEUED_CALLS = 20
_MATMUL_SIZE = 1536
MATMUL_OPERATIONS = 2 * _MATMUL_SIZE**3


def cycling_call(function: Callable[..., PyTree], inputs: InputSets, donated: int) -> Repeatable:
    """Wraps a JAX function so that each call takes the next set of `inputs`, and waits for it.

    The first `donated` arrays are copied once. After that, each call's results replace them.
    """
    sets = itertools.cycle([arrays[donated:] for arrays in inputs])
    state = [jnp.copy(x) for x in inputs[0][:donated]]

    def call(times: int = 1) -> object:
        for _ in range(times):
            results = function(*state, *next(sets))
            state[:] = results[:donated] if donated else ()
        for result in (results,) if isinstance(results, jax.Array) else jax.tree.leaves(results):
            result.block_until_ready()  # jax.block_until_ready would add microseconds.
        return results

    return call


def empty_call(inputs: InputSets) -> Repeatable:
    """A jitted call that takes `inputs` and ignores them. Its time is JAX's dispatch overhead."""
    empty = jax.jit(lambda *arrays: jnp.zeros(()), keep_unused=True)
    return cycling_call(empty.lower(*inputs[0]).compile(), inputs, donated=0)


def float32_matmul() -> Repeatable:
    """A large square product in XLA. Its rate shows what the device's float32 arithmetic allows."""
    x = normal(generator("matmul", 0), (_MATMUL_SIZE, _MATMUL_SIZE))
    product = jax.jit(functools.partial(jnp.dot, precision="highest")).lower(x, x.T).compile()
    return cycling_call(product, [[x, x.T]], 0)


def shuffled_turns(names: Collection[str], rounds: int) -> Iterator[str]:
    """Yields each name once per round, shuffled so that none always follows the same other."""
    order = random.Random(0)
    for _ in range(rounds):
        yield from order.sample(list(names), len(names))


def median_seconds(functions: Mapping[str, Timed], rounds: int) -> dict[str, float]:
    """The median time of a call of each function.

    They take turns in every round, so that a change in the machine's speed affects them all.
    """
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for name in shuffled_turns(functions, rounds):
        _time_calls(functions[name], _WARM_UP_SECONDS)
        samples[name] += _time_calls(functions[name], _SECONDS_PER_TURN)
    return {name: statistics.median(times) for name, times in samples.items()}


def elapsed_seconds(functions: Mapping[str, Repeatable], rounds: int) -> dict[str, float]:
    """The median time that passes for a call of each function, with the gaps between its launches.

    An accelerator gets several calls at once, as it does from a real program. Waiting after each
    one would add a round trip that takes longer than many kernels do.
    """
    if not on_accelerator():
        return median_seconds(functions, rounds)
    counts = {name: calls_per_turn(function) for name, function in functions.items()}
    batches = {name: functools.partial(functions[name], count) for name, count in counts.items()}
    return {name: t / counts[name] for name, t in median_seconds(batches, rounds).items()}


def calls_per_turn(function: Timed) -> int:
    """How many calls to queue at once. A slow function gets fewer."""
    function()
    (seconds,) = _time_calls(function, 0)
    return max(int(_SECONDS_PER_TURN / max(seconds, _SECONDS_PER_TURN / _MAX_QUEUED_CALLS)), 1)


def _time_calls(function: Timed, seconds: float) -> list[float]:
    """Calls `function` for `seconds`, and at least once. Returns the time of each call."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
        del result  # Freeing it here keeps that cost out of the next measurement.
    return times


def copy_bandwidth(measure: Callable[[Mapping[str, Repeatable]], dict[str, float]]) -> float:
    """Bytes read plus bytes written per second, when 256 MiB are copied into an existing buffer."""
    source = jnp.arange(2**26, dtype=jnp.float32)
    buffers = [jnp.zeros_like(source)]

    @functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
    def overwrite(destination: jax.Array, source: jax.Array) -> jax.Array:
        return -source  # On a CPU, XLA would run a plain copy on a single thread.

    def copy(times: int = 1) -> None:
        for _ in range(times):
            buffers.append(overwrite(buffers.pop(), source))
        buffers[0].block_until_ready()

    return 2 * source.nbytes / measure({"copy": copy})["copy"]
