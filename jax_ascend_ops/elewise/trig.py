"""Sine and cosine from operations that vectorise, for XLA's CPU and for the kernels' tiles.

With t = 0 for sine and 1 for cosine, |x| + t·π/2 = k·π + r, where |r| is about π/2 at most. The
result is then (-1)^k·sin r, from one polynomial. Nothing relies on fused multiply-adds.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.inputs import is_static
from jax_ascend_ops.core.operator import Backend
from jax_ascend_ops.core.reductions import any_by_rows
from jax_ascend_ops.pallas.map.arithmetic import Shortcut

# π/2 to 68 bits, enough for the worst cancellation below HUGE. All parts but the last have 7
# bits, so that their products with a count of up to 2^17 are exact.
_HALF_PI_PARTS = tuple(
    float.fromhex(part)
    for part in (
        "0x1.94p+0",
        "-0x1.ep-8",
        "-0x1.2cp-18",
        "0x1.1p-26",
        "0x1.0cp-34",
        "-0x1.73dcb4p-43",
    )
)
HUGE = 200_000.0  # just under 2^17·π/2
_HUGE_BITS = floats.bits_of(HUGE, np.float32)
_TINY_BITS = floats.bits_of(2.0**-12, np.float32)  # below this, sin x rounds to x, and cos x to 1
_INF_BITS = floats.bits_of(np.inf, np.float32)
_ONE_BITS = floats.bits_of(1.0, np.float32)
_SIGN_BIT = -(2**31)
_DIRECT_SEARCH_ELEMENTS = 2**16

# The binary fraction of 2/π, after one word of zeros.
_TWO_OVER_PI_WORDS = (
    np.array(
        [0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB],
        np.uint32,
    )
    .view(np.int32)
    .tolist()
)

# A minimax fit of (sin r - r) / r³ in r², for |r| <= π/2 + 0.03: the margin covers a k that is off
# by one.
_SINE_TERMS = (-0.16666658, 0.00833303, -0.00019806842, 2.5994661e-06)

_Function = Callable[[jax.Array], jax.Array]
Reduced = tuple[jax.Array, jax.Array]  # r, and an integer whose lowest bit is k's


def sine(quarter_turns: int) -> tuple[_Function, Shortcut]:
    """sin(x + quarter_turns·π/2), for `quarter_turns` 0 or 1, computed in float32."""
    shortcut = Shortcut(
        function=lambda x: _sine(x, quarter_turns, _reduce_moderate),
        needs_general=lambda x: _size_bits(x) >= _HUGE_BITS,
    )
    return lambda x: _sine(x, quarter_turns, _reduce_any), shortcut


def xla_path(native: _Function, general: _Function, shortcut: Shortcut, *, is_odd: bool) -> Backend:
    def plan(device: Device, x: Any, **_: Any) -> str:
        if x.dtype == jnp.float64 or device.platform not in ("cpu", "tpu"):
            return "native"  # a GPU's own function is accurate, and fuses
        if device.platform == "tpu":
            return "branch-free polynomial"
        if jax.__version_info__ >= (0, 12, 1) and not device.exported:
            return "native, tiny values kept" if is_odd else "native"  # which now vectorises
        # The faster search flattens x, which would move a split array between devices.
        return "polynomial" + ", plain search" * (device.partitioned or not is_static(*x.shape))

    def run(form: str, x: jax.Array, *, dtype: np.dtype) -> jax.Array:
        if form.startswith("polynomial"):
            unusual = _any_unusual(shortcut, x, flatten="plain search" not in form)
            return lax.cond(unusual, general, shortcut.function, x)
        if form == "native, tiny values kept":  # XLA would flush subnormals
            bits = floats.to_bits(x), floats.to_bits(native(x).astype(dtype))
            return floats.from_bits(jnp.where(_size_bits(x) < _TINY_BITS, *bits), dtype)
        return native(x).astype(dtype) if form == "native" else general(x)

    return Backend(plan, run)


def _any_unusual(shortcut: Shortcut, x: jax.Array, *, flatten: bool) -> jax.Array:
    """Whether any element needs the long reduction, on a CPU."""

    def search() -> jax.Array:
        if not flatten:
            return shortcut.needs_general(x).any()
        flat = x.reshape(-1)
        return any_by_rows(lambda start, stop: shortcut.needs_general(flat[start:stop]), x.size)

    if x.dtype != jnp.float32 or (is_static(x.size) and x.size <= _DIRECT_SEARCH_ELEMENTS):
        return search()
    # The sum of squares costs half as much as the search, and clears most arrays by itself.
    cleared = jnp.tensordot(x, x, x.ndim) < (HUGE / 2) ** 2
    return lax.cond(cleared, lambda: jnp.bool_(False), search)


def _size_bits(x: jax.Array) -> jax.Array:
    return floats.magnitude(floats.to_bits(x.astype(jnp.float32)), jnp.float32)


def _sine(x: jax.Array, turns: int, reduce: Callable[[jax.Array, int], Reduced]) -> jax.Array:
    size_bits = _size_bits(x)
    r, half_turns = reduce(size_bits, turns)
    z = r * r
    a, b, c, d = _SINE_TERMS
    value = r + r * z * (a + z * (b + z * (c + z * d)))
    # Each of these is one instruction on a CPU, where a clip must also look after NaN.
    value = jnp.where(value > 1, 1, value)
    value = jnp.where(value < -1, -1, value)
    bits = floats.to_bits(value) ^ (half_turns << 31)
    bits = jnp.where(size_bits < _TINY_BITS, _ONE_BITS if turns else size_bits, bits)
    if turns == 0:
        bits ^= floats.to_bits(x.astype(jnp.float32)) & _SIGN_BIT
    return floats.from_bits(bits, jnp.float32).astype(x.dtype)


def _reduce_moderate(size_bits: jax.Array, turns: int) -> Reduced:
    """Cody and Waite's reduction."""
    r = floats.from_bits(size_bits, jnp.float32)
    # Adding 2^23 rounds to an integer, and leaves it in the low bits.
    half_turns = floats.to_bits((r + np.pi / 2 if turns else r) * (1 / np.pi) + 2.0**23)
    count = (half_turns & (2**23 - 1)).astype(jnp.float32) - turns / 2
    for part in _HALF_PI_PARTS:
        r -= count * (2 * part)
    return r, half_turns


def _reduce_any(size_bits: jax.Array, turns: int) -> Reduced:
    """Chooses by element, so that no result depends on its neighbours."""
    huge = size_bits >= _HUGE_BITS
    r, half_turns = _reduce_moderate(size_bits, turns)
    huge_r, huge_half_turns = _reduce_huge(size_bits, turns)
    huge_r = jnp.where(size_bits < _INF_BITS, huge_r, np.nan)
    return jnp.where(huge, huge_r, r), jnp.where(huge, huge_half_turns, half_turns)


def _reduce_huge(size_bits: jax.Array, turns: int) -> Reduced:
    """Payne and Hanek's reduction: |x|·2/π modulo 4, in fixed point with 62 fractional bits."""
    mantissa = (size_bits & (2**23 - 1)) | 2**23
    # Earlier bits of 2/π than these only add multiples of 4.
    top, middle, bottom = _two_over_pi_from((size_bits >> 23) - 120)
    product = mantissa * middle
    low = product + _multiply_high(mantissa, bottom)
    carry = _unsigned_shift(product & ~low, 31)  # enough, as the second term has only 24 bits
    high = mantissa * top + _multiply_high(mantissa, middle) + carry + (turns << 30)

    half_turns = _unsigned_shift(high + 2**30, 31)
    high -= half_turns << 31
    negative = high >> 31  # all ones or none
    high, low = high ^ negative, low ^ negative
    # Three pieces that convert exactly, added from the smallest up.
    pieces = (low & (2**20 - 1), ((high & 511) << 12) | _unsigned_shift(low, 20), high >> 9)
    small, medium, large = (piece.astype(jnp.float32) for piece in pieces)
    rest = large * 2.0**-21 + (medium * 2.0**-42 + small * 2.0**-62)
    r = rest + rest * (np.pi / 2 - 1)
    return floats.from_bits(floats.to_bits(r) ^ (negative & _SIGN_BIT), jnp.float32), half_turns


def _two_over_pi_from(first_bit: jax.Array) -> list[jax.Array]:
    """Three words of `_TWO_OVER_PI_WORDS` from a bit offset under 160, without a gather."""
    first_word, shift = first_bit >> 5, first_bit & 31
    words = []
    for k in range(4):
        word = jnp.full_like(first_bit, _TWO_OVER_PI_WORDS[k])
        for candidate in range(1, 5):
            word = jnp.where(first_word == candidate, _TWO_OVER_PI_WORDS[candidate + k], word)
        words.append(word)
    return [
        (word << shift) | lax.shift_right_logical(_unsigned_shift(following, 1), 31 - shift)
        for word, following in itertools.pairwise(words)
    ]


def _multiply_high(a: jax.Array, b: jax.Array) -> jax.Array:
    """The upper word of the unsigned product."""
    (a_high, a_low), (b_high, b_low) = ((_unsigned_shift(v, 16), v & 0xFFFF) for v in (a, b))
    first = a_low * b_high + _unsigned_shift(a_low * b_low, 16)
    second = a_high * b_low + (first & 0xFFFF)
    return a_high * b_high + _unsigned_shift(first, 16) + _unsigned_shift(second, 16)


def _unsigned_shift(word: jax.Array, count: int) -> jax.Array:
    return lax.shift_right_logical(word, np.int32(count))
