"""Sine and cosine in float32, from operations that vectorise, for the XLA path and the kernels.

Cosine is the sine of an angle one quarter turn further on. With t quarter turns, range reduction
finds an integer k and a remainder r, with |r| at most about π/2, such that

    |x| + t·π/2 = k·π + r.

Then sin(|x| + t·π/2) = (-1)^k · sin r, and one polynomial gives sin r. The error bound holds with
or without fused multiply-adds.
"""

import itertools
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ascend_ops.core import floats
from jax_ascend_ops.pallas.map.arithmetic import Shortcut

QuarterTurns: TypeAlias = Literal[0, 1]  # 0 for sine, 1 for cosine

# From here on, an angle needs the slow reduction. It is just under 2^17 · π/2.
HUGE = 200_000.0

# π/2 to 68 bits, which is enough for the worst cancellation below HUGE. Every part but the last
# has 7 bits, so its product with a count of up to 2^17 is exact.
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

# The binary fraction of 2/π in 32-bit words, after one word of zeros.
_TWO_OVER_PI_WORDS = (
    np.array(
        [0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB],
        np.uint32,
    )
    .view(np.int32)
    .tolist()
)

# A minimax fit of (sin r - r) / r³ as a polynomial in r², for |r| <= π/2 + 0.03. The margin allows
# for a k that rounding has put off by one.
_SINE_COEFFICIENTS = (-0.16666658, 0.00833303, -0.00019806842, 2.5994661e-06)

_HUGE_BITS = floats.bits_of(HUGE, np.float32)
_TINY_BITS = floats.bits_of(2.0**-12, np.float32)  # Below this, sin x rounds to x and cos x to 1.
_INF_BITS = floats.bits_of(np.inf, np.float32)
_ONE_BITS = floats.bits_of(1.0, np.float32)
_SIGN_BIT = -(2**31)


class _Reduced(NamedTuple):
    r: jax.Array
    half_turns: jax.Array  # Only the lowest bit counts, which is that of k.


def sine(x: jax.Array, quarter_turns: QuarterTurns) -> jax.Array:
    """sin(x + quarter_turns · π/2) for any x. Every element pays for both reductions."""
    return _sine(x, quarter_turns, _reduce_any)


def shortcut(quarter_turns: QuarterTurns) -> Shortcut:
    """`sine` with only the fast reduction. It is wrong from HUGE on, and for ±inf and NaN."""
    return Shortcut(
        function=lambda x: _sine(x, quarter_turns, _reduce_moderate),
        needs_general=lambda x: _magnitude_bits(x) >= _HUGE_BITS,
    )


def is_tiny(x: jax.Array) -> jax.Array:
    """Whether sin x rounds to x in float32."""
    return _magnitude_bits(x) < _TINY_BITS


def _magnitude_bits(x: jax.Array) -> jax.Array:
    return floats.magnitude(floats.to_bits(x.astype(jnp.float32)), jnp.float32)


def _sine(
    x: jax.Array, quarter_turns: QuarterTurns, reduce: Callable[[jax.Array, int], _Reduced]
) -> jax.Array:
    magnitude = _magnitude_bits(x)
    r, half_turns = reduce(magnitude, quarter_turns)
    z = r * r
    a, b, c, d = _SINE_COEFFICIENTS
    value = r + r * z * (a + z * (b + z * (c + z * d)))
    # On a CPU each `where` is one instruction. `clip` takes more, because of how it treats NaN.
    value = jnp.where(value > 1, 1, value)
    value = jnp.where(value < -1, -1, value)
    bits = floats.to_bits(value) ^ (half_turns << 31)
    bits = jnp.where(magnitude < _TINY_BITS, _ONE_BITS if quarter_turns else magnitude, bits)
    if quarter_turns == 0:  # Sine is odd, and cosine is even.
        bits ^= floats.to_bits(x.astype(jnp.float32)) & _SIGN_BIT
    return floats.from_bits(bits, jnp.float32).astype(x.dtype)


def _reduce_moderate(magnitude: jax.Array, quarter_turns: int) -> _Reduced:
    """Cody and Waite's reduction: subtracts the multiple of π one exact part at a time."""
    r = floats.from_bits(magnitude, jnp.float32)
    # Adding 2^23 rounds to an integer, and leaves it in the low bits.
    half_turns = floats.to_bits((r + np.pi / 2 if quarter_turns else r) * (1 / np.pi) + 2.0**23)
    multiple = (half_turns & (2**23 - 1)).astype(jnp.float32) - quarter_turns / 2
    for part in _HALF_PI_PARTS:
        r -= multiple * (2 * part)
    return _Reduced(r, half_turns)


def _reduce_any(magnitude: jax.Array, quarter_turns: int) -> _Reduced:
    """Picks the reduction for each element, so that no result depends on its neighbours."""
    is_huge = magnitude >= _HUGE_BITS
    moderate = _reduce_moderate(magnitude, quarter_turns)
    huge = _reduce_huge(magnitude, quarter_turns)
    huge_r = jnp.where(magnitude < _INF_BITS, huge.r, np.nan)
    return _Reduced(
        jnp.where(is_huge, huge_r, moderate.r),
        jnp.where(is_huge, huge.half_turns, moderate.half_turns),
    )


def _reduce_huge(magnitude: jax.Array, quarter_turns: int) -> _Reduced:
    """Payne and Hanek's reduction: |x| · 2/π modulo 4, in fixed point with 62 fractional bits."""
    mantissa = (magnitude & (2**23 - 1)) | 2**23
    # The earlier bits of 2/π would only add multiples of 4, that is, whole turns.
    top, middle, bottom = _two_over_pi_from((magnitude >> 23) - 120)
    product = mantissa * middle
    low = product + _multiply_high(mantissa, bottom)
    # The second term has only 24 bits, so the sum carried exactly if the top bit went from 1 to 0.
    carry = _unsigned_shift(product & ~low, 31)
    high = mantissa * top + _multiply_high(mantissa, middle) + carry + (quarter_turns << 30)

    half_turns = _unsigned_shift(high + 2**30, 31)
    high -= half_turns << 31
    sign_mask = high >> 31  # All ones if the remainder is negative, and otherwise 0.
    high, low = high ^ sign_mask, low ^ sign_mask
    # Each of these three pieces converts to float32 exactly. They are added smallest first.
    pieces = (low & (2**20 - 1), ((high & 511) << 12) | _unsigned_shift(low, 20), high >> 9)
    small, medium, large = (piece.astype(jnp.float32) for piece in pieces)
    remainder = large * 2.0**-21 + (medium * 2.0**-42 + small * 2.0**-62)  # in quarter turns
    r = remainder + remainder * (np.pi / 2 - 1)
    signed_r = floats.from_bits(floats.to_bits(r) ^ (sign_mask & _SIGN_BIT), jnp.float32)
    return _Reduced(signed_r, half_turns)


def _two_over_pi_from(first_bit: jax.Array) -> list[jax.Array]:
    """The 96 bits of `_TWO_OVER_PI_WORDS` from `first_bit` < 160 on, as three words.

    It selects among the candidates for each word, because a gather would not vectorise.
    """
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
    """The upper 32 bits of the product of two words, taken as unsigned."""
    (a_high, a_low), (b_high, b_low) = ((_unsigned_shift(v, 16), v & 0xFFFF) for v in (a, b))
    first = a_low * b_high + _unsigned_shift(a_low * b_low, 16)
    second = a_high * b_low + (first & 0xFFFF)
    return a_high * b_high + _unsigned_shift(first, 16) + _unsigned_shift(second, 16)


def _unsigned_shift(word: jax.Array, count: int) -> jax.Array:
    return lax.shift_right_logical(word, np.int32(count))
