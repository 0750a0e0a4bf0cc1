"""The temporaries of compiled programs at DeepSeek-V3.2's sizes. Nothing is run."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core.pieces import widens_bfloat16_slices
from tests.support import XLA_AND_CPU, on_cpu_only, spec, thorough

pytestmark = [on_cpu_only, pytest.mark.parametrize("implementation", XLA_AND_CPU)]

MIB = 2**20
HEADS, ENTRIES, WIDTH, VALUE_DIM = 128, 2048, 576, 512
PAGED_KEYS = spec((4096, 64, 1, WIDTH), jnp.bfloat16)  # 288 MiB


def size_of(*arrays):
    return sum(x.size * x.dtype.itemsize for x in arrays)


def temporaries(implementation, batch, queries, k, varied=(), *, paged):
    """Returns their size with the gradients of the arguments `varied`, and the types of results."""
    arrays = {
        "q": spec((batch, queries, HEADS, WIDTH), jnp.bfloat16),
        "k": k,
        "indices": spec((batch, queries, ENTRIES), jnp.int32),
        "block_table": spec((batch, 512), jnp.int32) if paged else None,
    }
    attend = functools.partial(
        jao.sparse_attention, v=None, scale=0.1, value_dim=VALUE_DIM, implementation=implementation
    )

    def run(arrays, d_out):
        if not varied:
            return attend(**arrays), {}
        out, pull_back = jax.vjp(lambda x: attend(**arrays | x), {n: arrays[n] for n in varied})
        return out, *pull_back(d_out)

    d_out = spec((batch, queries, HEADS, VALUE_DIM), jnp.bfloat16)
    lowered = jax.jit(run).lower(arrays, d_out)
    return lowered.compile().memory_analysis().temp_size_in_bytes, lowered.out_info


@pytest.mark.parametrize(
    ("keys", "varied"), [("bfloat16", ""), thorough("bfloat16", "q"), thorough("latent", "q")]
)
def test_decoding_neither_copies_a_frozen_cache_nor_gives_it_a_gradient(
    implementation, keys, varied
):
    k = jax.eval_shape(lambda: jao.LatentCache.empty(4096, 64)) if keys == "latent" else PAGED_KEYS
    assert temporaries(implementation, 64, 1, k, varied, paged=True)[0] < 64 * MIB


@pytest.mark.thorough
@pytest.mark.parametrize(("batch", "varied"), [(1, ""), (8, "qk")])
def test_4096_queries_need_no_copy_of_q_or_of_the_keys(implementation, batch, varied):
    """Their gathered keys would take 9 GiB, q takes 576 MiB, and out 512 MiB."""
    k = spec((batch, 2**18 // batch, 1, WIDTH), jnp.bfloat16)
    size, (out, gradients) = temporaries(
        implementation, batch, 4096 // batch, k, varied, paged=False
    )
    allowed = 128 * MIB
    if varied:
        allowed += 3 * size_of(k)  # The gradient's float32 sums, and their rounded copy.
    if widens_bfloat16_slices("cpu"):  # The results are then joined as bits, and copied once.
        allowed += size_of(out, *jax.tree.leaves(gradients.get("q")))
    assert size < allowed
