"""The family's operators, and the jitted functions through which the public API calls them."""

import functools
from typing import Generic, NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_ascend_ops.core import inputs, meshes
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.indexing import int32, iota, saturate_to_int32
from jax_ascend_ops.core.operator import Operator, Request, TuningKey
from jax_ascend_ops.core.types import Array
from jax_ascend_ops.indexer import kernels, reference, xla
from jax_ascend_ops.indexer.operands import ScoreInputs, WriteInputs, as_bytes, from_bytes
from jax_ascend_ops.indexer.quantiser import Quantiser

WRITE = Operator(
    name="indexer_quant_cache",
    result_types=lambda operands, *, quantiser: (operands.cache, operands.scales),
    reference=reference.write,
    xla=xla.WRITE,
    kernels=kernels.WRITE,
    tuning_key=TuningKey(byte_operands=2),
)

READ = Operator(
    name="indexer_cache_read",
    result_types=lambda codes, scales, slots, *, quantiser: jax.ShapeDtypeStruct(
        (*slots.shape, codes.shape[1] * quantiser.codes_per_byte), jnp.float32
    ),
    reference=reference.read,
    xla=xla.READ,
)

SCORES = Operator(
    name="indexer_scores",
    result_types=lambda operands, *, quantiser, block_size: jax.ShapeDtypeStruct(
        (*operands.limits.shape, operands.block_table.shape[1] * block_size), jnp.float32
    ),
    reference=reference.scores,
    xla=xla.SCORES,
    kernels=kernels.SCORES,
    tuning_key=TuningKey(sizes=("block_size",)),
)

BEST_POSITIONS = Operator(
    name="best_positions",
    result_types=lambda scores, limits, *, top_k: jax.ShapeDtypeStruct(
        (*limits.shape, top_k), jnp.int32
    ),
    reference=reference.best_positions,
    xla=xla.BEST_POSITIONS,
    kernels=kernels.BEST_POSITIONS,
    is_internal=True,
    tuning_key=TuningKey(sizes=("top_k",)),
)


@jax.custom_jvp
def forbid_gradient(x: jax.Array) -> jax.Array:
    """The identity, which raises if it is differentiated."""
    return x


@forbid_gradient.defjvp
def _raise_for_gradient(*_: object) -> NoReturn:
    raise TypeError(
        "indexer_quant_cache has no gradient, and nor has a cache's write, as they round to codes; "
        "pass jax.lax.stop_gradient(x)"
    )


def _write(
    cache: jax.Array,
    scales: jax.Array,
    x: jax.Array,
    slots: jax.Array,
    *,
    quantiser: Quantiser,
    request: Request,
) -> tuple[jax.Array, jax.Array]:
    def run(
        cache: jax.Array, scales: jax.Array, x: jax.Array, slots: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if inputs.is_empty(*slots.shape, *cache.shape):
            return cache, scales
        operands = WriteInputs(
            # FP8 keeps its dtype, because viewing it as bytes would copy the cache on a CPU.
            cache=as_bytes(cache) if cache.dtype == jnp.float4_e2m1fn else cache,
            scales=forbid_gradient(scales),
            x=forbid_gradient(x).reshape(slots.size, x.shape[-1]),
            slots=saturate_to_int32(slots).ravel(),
        )
        new_cache, new_scales = compute(WRITE, request, operands, quantiser=quantiser)
        return from_bytes(new_cache, cache), new_scales

    specs = tuple(PartitionSpec(*meshes.spec_of(stored)) for stored in (cache, scales))
    return meshes.with_auto_axes(run, specs, cache, scales, x, slots)


write_to_copy = jax.jit(_write, static_argnames=("quantiser", "request"))
write_in_place = jax.jit(_write, static_argnames=("quantiser", "request"), donate_argnums=(0, 1))


@functools.partial(jax.jit, static_argnames=("quantiser", "request"))
def read(
    codes: jax.Array, scales: jax.Array, slots: jax.Array, *, quantiser: Quantiser, request: Request
) -> jax.Array:
    def run(codes: jax.Array, scales: jax.Array, slots: jax.Array) -> jax.Array:
        return compute(READ, request, codes, scales, saturate_to_int32(slots), quantiser=quantiser)

    return meshes.with_auto_axes(run, PartitionSpec(*meshes.spec_of(slots)), codes, scales, slots)


_Leaf = TypeVar("_Leaf", bound=Array)  # NumPy arrays stay on the host until they reach `score`.


class ScoreArguments(NamedTuple, Generic[_Leaf]):
    """The checked arrays of `indexer_scores`, with its cache taken apart."""

    q: _Leaf
    weights: _Leaf
    codes: _Leaf
    scales: _Leaf
    block_table: _Leaf
    lengths: _Leaf
    residual: _Leaf | None


class ScoreOptions(NamedTuple):
    """Its static arguments. `top_k` is None for the scores themselves."""

    quantiser: Quantiser
    block_size: int
    causal: bool
    compress_ratio: int
    top_k: int | None


def _limits(arguments: ScoreArguments[jax.Array], options: ScoreOptions) -> jax.Array:
    """int32 [B, Sq]: how many keys each query sees. Traced values out of range are clipped."""
    queries = arguments.q.shape[1]
    capacity = arguments.block_table.shape[1] * options.block_size
    lengths = jnp.clip(saturate_to_int32(arguments.lengths), 0, int32(capacity))[:, None]
    residual = int32(0) if arguments.residual is None else saturate_to_int32(arguments.residual)
    residual = jnp.clip(residual, 0, options.compress_ratio - 1).reshape(-1, 1)
    if options.causal:
        later_tokens = int32(queries) - 1 - iota(queries)
    else:
        later_tokens = jnp.zeros(queries, jnp.int32)
    return jnp.maximum(lengths + (residual - later_tokens[None]) // options.compress_ratio, 0)


def _scores(operands: ScoreInputs[jax.Array], options: ScoreOptions, request: Request) -> jax.Array:
    """The scores, whose derivative is always that of the reference."""

    def run(request: Request, operands: ScoreInputs[jax.Array]) -> jax.Array:
        return compute(
            SCORES, request, operands, quantiser=options.quantiser, block_size=options.block_size
        )

    if not request.interpreted:
        return run(request, operands)

    # An interpreted kernel is traced inline, and so bypasses the derivative that dispatch supplies.
    interpreted = jax.custom_jvp(functools.partial(run, request))

    @interpreted.defjvp
    def _(
        primals: tuple[ScoreInputs[jax.Array]], tangents: tuple[ScoreInputs[jax.Array]]
    ) -> tuple[jax.Array, jax.Array]:
        _, tangent = jax.jvp(functools.partial(run, Request("reference")), primals, tangents)
        return interpreted(*primals), tangent

    return interpreted(operands)


@functools.partial(jax.jit, static_argnames=("options", "request"))
def score(
    arguments: ScoreArguments[jax.Array], *, options: ScoreOptions, request: Request
) -> jax.Array:
    """The scores, or with `options.top_k` the positions of the best."""

    def run(arguments: ScoreArguments[jax.Array]) -> jax.Array:
        q, limits = arguments.q, _limits(arguments, options)
        operands = ScoreInputs(
            q=q.astype(jnp.float32) if q.dtype.itemsize > 4 else q,
            weights=arguments.weights.astype(jnp.float32),
            codes=arguments.codes,
            scales=arguments.scales,
            block_table=saturate_to_int32(arguments.block_table),
            limits=limits,
        )
        if options.top_k is None:
            return _scores(operands, options, request)
        with jax.debug_infs(False):  # The -inf of a masked key never reaches the caller.
            scores = lax.stop_gradient(_scores(operands, options, request))
            selection = request.for_step(BEST_POSITIONS)
            return compute(BEST_POSITIONS, selection, scores, limits, top_k=options.top_k)

    return meshes.with_auto_axes(run, PartitionSpec(*meshes.spec_of(arguments.q)[:2]), arguments)
