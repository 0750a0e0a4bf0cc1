"""`LatentCache`: its bytes against NumPy's, its checks, and JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ascend_ops as jao
from jax_ascend_ops.pallas.cache_write.tiling import GPU_SWEEP
from tests.attention import cache_oracle as oracle
from tests.core.meshes import AXIS_TYPES, mesh_of
from tests.indexer.support import keys_of_every_magnitude
from tests.sampling import sample_product
from tests.support import (
    ACCELERATOR_KERNELS,
    CPU_KERNEL,
    GPU_KERNELS,
    XLA_AND_CPU,
    assert_matches,
    on_cpu_only,
    spec,
    thorough,
    tiled,
)

LATENT, ROPE = 256, 6
KEYS = np.random.default_rng(0).standard_normal((3, LATENT + ROPE), np.float32)
SLOTS = np.int32([5, -1, 0])
STORED = oracle.dequantise(*oracle.quantise(KEYS, LATENT)).astype(np.float32)
READ_BACK = np.where(SLOTS[:, None] < 0, 0, STORED)


def empty():
    return jao.LatentCache.empty(2, 3, LATENT, ROPE)


def from_bytes(data, **options):
    return jao.LatentCache.from_bytes(data, latent_dim=LATENT, rope_dim=ROPE, **options)


@pytest.mark.parametrize("dtype", [np.float32, thorough(jnp.bfloat16), thorough(np.float16)])
@pytest.mark.parametrize("implementation", ["reference", *XLA_AND_CPU])
def test_a_write_gives_numpys_bytes_and_keeps_the_other_slots(implementation, dtype):
    check_write(implementation, dtype)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
def test_so_do_the_gpu_and_tpu_kernels(implementation):
    check_write(implementation, jnp.bfloat16)


@pytest.mark.usefixtures("no_races")
@pytest.mark.parametrize("implementation", GPU_KERNELS)
@sample_product(
    3,
    knobs=GPU_SWEEP,
    case=[(jnp.bfloat16, 512, 64), (np.float16, 384, 8), (np.float32, 128, 36)],
)
def test_the_gpu_kernel_writes_whole_keys(implementation, knobs, case):
    """Three blocks share a key of 384, and a rotated part of 36 can take several turns."""
    check_write(tiled(implementation, **knobs), *case)


def check_write(implementation, dtype, latent=LATENT, rope=ROPE):
    """Times two groups, the three slots outside the cache would wrap around to rows inside it."""
    x, rng = keys_of_every_magnitude(40, latent + rope, dtype), np.random.default_rng(1)
    x[20, latent - 126], x[21, latent], x[22, latent + 1] = -np.nan, np.inf, -np.nan
    x[23, latent : latent + 2] = 1 + 2.0**-8, 1 + 3 * 2.0**-8  # Ties between two bfloat16.
    slots = rng.permutation(48)[:40].astype(np.int32)
    slots[[10, 11, 13, 14, 16]] = -1, 48, -(2**31), 1 - 2**31, 2**31 - 1
    expected = rng.integers(0, 0x70, (48, latent + latent // 32 + 2 * rope), np.uint8)

    @jax.jit
    def write(data, x, slots):
        cache = jao.LatentCache.from_bytes(data, latent_dim=latent, rope_dim=rope)
        return cache.write(x, slots, implementation=implementation).to_bytes()

    written = np.asarray(write(expected.reshape(12, 4, -1).copy(), x, slots))
    used = (slots >= 0) & (slots < 48)
    expected[slots[used]] = oracle.pack(*oracle.quantise(x, latent))[used]
    assert_matches(written, expected.reshape(12, 4, -1))


@pytest.mark.parametrize("implementation", ["reference", "xla"])
def test_the_scale_at_its_boundaries(implementation):
    scale_of = {
        0: 2.0**-13,
        1e-40: 2.0**-13,
        448 * 2.0**-13: 2.0**-13,
        np.nextafter(np.float32(448 * 2.0**-13), np.float32(1)): 2.0**-12,
        448: 1,
        np.nextafter(np.float32(448), np.float32(449)): 2,
        -896: 2,
        np.finfo(np.float32).max: 2.0**120,
    }
    x = np.zeros((len(scale_of), 129), np.float32)
    x[:, 7], x[:, 128] = list(scale_of), 1e30  # The rotated element has no part in the scale.
    cache = jao.LatentCache.empty(1, len(x), 128, 1)
    data = np.asarray(cache.write(x, np.arange(len(x)), implementation=implementation).to_bytes())
    assert data[0, :, 128:132].copy().view("<f4")[:, 0].tolist() == list(scale_of.values())


@pytest.mark.parametrize(("layout", "scales", "rope"), [("flashmla", 512, 528), ("cann", 640, 512)])
def test_where_each_layout_puts_the_parts(layout, scales, rope):
    x = np.float32([[*np.repeat([448, -896, 56, 3584], 128), *[1.5] * 63, -2]])
    cache = jao.LatentCache.empty(1, 2).write(x, [1])
    data = np.asarray(cache.to_bytes(layout))
    assert data.shape == (1, 2, 656)
    assert not data[0, 0].any()
    slot = data[0, 1].tobytes()
    assert slot[:512] == b"\x7e" * 128 + b"\xfe" * 128 + b"\x7e" * 256
    assert slot[scales : scales + 16] == np.array([1, 2, 1 / 8, 8], "<f4").tobytes()
    assert slot[rope : rope + 128] == b"\xc0\x3f" * 63 + b"\x00\xc0"
    assert_matches(jao.LatentCache.from_bytes(data[:, :, None], layout).read([1]), x)


@pytest.mark.parametrize("implementation", ["reference", "xla"])
def test_any_scale_reads_back_and_a_missing_slot_gives_zeros(implementation):
    rng = np.random.default_rng(2)
    codes = rng.integers(0, 256, (6, LATENT), np.uint8)
    scales = rng.uniform(-3, 3, (6, 2)).astype(np.float32)
    rope = rng.standard_normal((6, ROPE)).astype(jnp.bfloat16)
    scales[0], rope[0] = np.nan, np.nan
    cache = from_bytes(oracle.pack(codes, scales, rope, "cann").reshape(2, 3, -1), layout="cann")
    slots = np.int32([[5, 1, 5], [-1, 6, 1 - 2**31]])
    read = jax.jit(functools.partial(jao.LatentCache.read, implementation=implementation))
    expected = oracle.dequantise(codes, scales, rope)[slots[0]].astype(np.float32)
    assert_matches(read(cache, slots), np.stack([expected, np.zeros_like(expected)]))


def test_attributes_and_repr():
    cache = empty()
    assert (cache.num_blocks, cache.block_size, cache.latent_dim, cache.rope_dim) == (2, 3, 256, 6)
    assert repr(cache) == "LatentCache(2 blocks of 3 x (256 + 6))"
    assert repr(jax.tree.map(lambda _: object(), cache)) == "LatentCache(blocks of 3)"


def test_no_tokens():
    cache = empty().write(KEYS[:0], [])
    assert not cache.to_bytes().any()
    assert cache.read([]).shape == (0, LATENT + ROPE)


@pytest.mark.parametrize("donate", [False, True])
def test_donation(donate):
    cache = empty()
    assert_matches(cache.write(KEYS, SLOTS, donate).read(SLOTS), READ_BACK)
    assert [x.is_deleted() for x in jax.tree.leaves(cache)] == [donate] * 3


@on_cpu_only
@pytest.mark.parametrize("implementation", ["xla", CPU_KERNEL])
def test_a_large_cache_is_not_copied(implementation):
    """Its smallest array, the scales, takes 16 MiB."""
    cache = jax.eval_shape(lambda: jao.LatentCache.empty(2**14, 64))
    write = functools.partial(jao.LatentCache.write, implementation=implementation)
    tokens = spec((64, 576), jnp.bfloat16), spec((64,), jnp.int32)
    memory = jax.jit(write, donate_argnums=0).lower(cache, *tokens).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**20
    assert memory.alias_size_in_bytes == 2**20 * 656


def test_the_tpu_kernel_is_not_chosen_because_it_has_not_been_compiled():
    cache = jax.eval_shape(lambda: jao.LatentCache.empty(64, 64))
    operands = cache, spec((64, 576), jnp.bfloat16), spec((64,), jnp.int32)
    (call,) = jao.explain(jao.LatentCache.write, *operands, device="v5e")
    assert call.implementation == "xla"
    assert "never compiled for a TPU" in call.declined["pallas_tpu"]


def test_a_stack_under_scan_and_vmap():
    def decode(x):
        def step(cache, token):
            return cache.write(token[0][None], token[1][None]), None

        return jax.lax.scan(step, empty(), (x, SLOTS))[0]

    stack = jax.jit(jax.vmap(decode))(np.stack([KEYS, -KEYS]))
    assert repr(stack) == "LatentCache(2 x 2 blocks of 3 x (256 + 6))"
    data = stack.to_bytes("cann")
    assert_matches(data[1, 1, 2], oracle.pack(*oracle.quantise(-KEYS, LATENT), "cann")[0])
    keys = jax.vmap(lambda cache: cache.read([5, 0]))(from_bytes(data, layout="cann"))
    assert_matches(keys, np.stack([STORED[::2], -STORED[::2]]))
    for use in (lambda: stack.read([0]), lambda: stack.write(KEYS, SLOTS)):
        with pytest.raises(ValueError, match=r"single cache; got a stack of shape \(2,\)"):
            use()


@pytest.mark.thorough
def test_an_export_with_symbolic_sizes():
    def write_and_read(data, x, slots):
        cache = from_bytes(data).write(x, slots)
        return cache, cache.to_bytes(), cache.read(slots)

    blocks, tokens = jax.export.symbolic_shape("blocks, tokens")
    data = np.asarray(empty().to_bytes())
    types = spec((blocks, *data.shape[1:]), np.uint8), spec((tokens, 262)), spec((tokens,), "i4")
    export = jax.export.export(jax.jit(write_and_read), platforms=["cpu", "cuda", "tpu"])
    cache, data, keys = jax.export.deserialize(export(*types).serialize()).call(data, KEYS, SLOTS)
    assert (cache.num_blocks, cache.block_size) == (2, 3)
    assert_matches(data[1, 2], oracle.pack(*oracle.quantise(KEYS, LATENT))[0])
    assert_matches(keys, READ_BACK)


@on_cpu_only
@pytest.mark.thorough
@pytest.mark.parametrize("axis_type", AXIS_TYPES, ids=lambda axis_type: axis_type.name)
def test_a_cache_that_is_split_over_devices_stays_split(axis_type):
    sharding = NamedSharding(mesh_of(axis_type, blocks=2), P("blocks"))
    cache = jax.device_put(empty(), sharding).write(KEYS, SLOTS)
    assert all(x.sharding.is_equivalent_to(sharding, 2) for x in jax.tree.leaves(cache))
    assert_matches(cache.read(SLOTS), READ_BACK)
    assert_matches(from_bytes(cache.to_bytes()).read(SLOTS), READ_BACK)


@pytest.mark.thorough
@pytest.mark.parametrize("implementation", [None, "reference"])
def test_checkify_has_no_objection_to_a_skipped_token(implementation):
    def write_and_read(x, slots):
        named = {"implementation": implementation}
        return empty().write(x, slots, **named).read(slots, **named)

    error, keys = jax.jit(checkify.checkify(write_and_read, checkify.all_checks))(KEYS, SLOTS)
    error.throw()
    assert_matches(keys, READ_BACK)


@pytest.mark.parametrize(
    ("x", "slots", "error", "message"),
    [
        (KEYS[:, :LATENT], SLOTS, ValueError, r"x must have shape \[..., 262\]; got \(3, 256\)"),
        (KEYS[0], 0, ValueError, "x must have 2 or more axes"),
        (KEYS.astype(np.int32), SLOTS, TypeError, "x must be float16, bfloat16 or float32"),
        (KEYS, SLOTS[:2], ValueError, r"slot_mapping must have shape \(3,\)"),
        (KEYS, [0, 1, 6], ValueError, "slot 6, past the end of a cache of 6 slots"),
        (KEYS, [1, 0, 1], ValueError, "slot 1 more than once"),
    ],
)
def test_a_bad_write_donates_nothing(x, slots, error, message):
    cache = empty()
    with pytest.raises(error, match=message):
        cache.write(x, slots, donate=True)
    assert not any(x.is_deleted() for x in jax.tree.leaves(cache))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jao.LatentCache.empty(0, 4), ValueError, "num_blocks must be at least 1"),
        (lambda: jao.LatentCache.empty(1, 4, 448), ValueError, "multiple of 128, .* got 448"),
        (lambda: jao.LatentCache.empty(1, 4, 8320), ValueError, "to 8192; got 8320"),
        (lambda: jao.LatentCache.empty(1, 4, 512.0), TypeError, "latent_dim must be an integer"),
        (lambda: jao.LatentCache.empty(1, 4, 128, 0), ValueError, "rope_dim must be at least 1"),
        (lambda: jao.LatentCache.empty(2**23, 64), ValueError, "at most 536870911 slots"),
        (lambda: empty().read([6]), ValueError, "slot 6, past the end"),
        (lambda: empty().to_bytes("vllm"), ValueError, "'flashmla' or 'cann'; got 'vllm'"),
        (lambda: from_bytes(np.zeros((1, 2, 276), "u1"), layout=[]), ValueError, "layout must be"),
        (lambda: from_bytes(np.zeros((1, 2, 276), "i1")), TypeError, "must be uint8; got int8"),
        (lambda: from_bytes(np.zeros((1, 2, 656), "u1")), ValueError, "size, 276.* rope_dim 6"),
        (lambda: from_bytes(np.zeros((2, 276), "u1")), ValueError, r"got \(2, 276\)"),
        (lambda: from_bytes(np.zeros((0, 2, 276), "u1")), ValueError, "at least one slot"),
        (
            lambda: jax.grad(lambda x: empty().write(x, SLOTS).read(SLOTS).sum())(KEYS),
            TypeError,
            "no gradient",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
