"""The test vectors of IndexerQuantCache, on every implementation.

Their outputs come from a transcription of the NumPy path of CANN's golden script, not from the
script itself or from Ascend hardware. They are kept outside the repository.

Compiling takes nearly all the time, so vectors with the same attributes are joined into one call:
their tokens are concatenated, and so are their caches.
"""

import functools
import json
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import EXACT, compare
from tests.indexer import oracle
from tests.support import ACCELERATOR_KERNELS, CPU_KERNEL, VECTORS, spec

INDEX, ARRAYS = VECTORS / "indexer_quant_cache.json", VECTORS / "indexer_quant_cache.npz"
CASES = json.loads(INDEX.read_text())["cases"] if INDEX.exists() else {}

pytestmark = [
    pytest.mark.usefixtures("no_races"),
    pytest.mark.skipif(not CASES, reason=f"{INDEX.name} is not in ../shared/vectors"),
]

ELEMENT_FORMATS = {
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "hifloat8": "hifloat8",
    "float4_e2m1fn": "e2m1",
    "float4_e1m2": "e1m2",
}
# The widest key that each kernel supports, and what a key's bytes must be a multiple of.
KERNEL_LIMITS = {
    "interpret_gpu": (256, 32),
    "pallas_gpu": (256, 32),
    "interpret_tpu": (512, 1),
    "pallas_tpu": (512, 1),
}


class Signature(NamedTuple):
    """What vectors must have in common to share a call."""

    mode: int
    element_format: str
    round_scale: bool | None  # None where the mode ignores it, as is x_scale
    x_scale: float | None
    x_dtype: str
    width: int
    cache_columns: int
    scale_columns: int

    def __str__(self):
        return "-".join(str(value) for value in self if value is not None)

    @classmethod
    def of(cls, case):
        mode = case["quant_mode"]
        return cls(
            mode,
            ELEMENT_FORMATS[case["cache_dtype"]],
            case["round_scale"] if mode == 1 else None,
            case["x_scale"] if mode == 2 else None,
            case["x_dtype"],
            *(case[name][-1] for name in ("x_shape", "cache_shape", "scale_shape")),
        )

    @property
    def key_bytes(self):
        return self.width // 2 if self.mode == 3 else self.width

    def widened(self):
        """The signature with keys padded to 128 elements, unless the rows have spare columns.

        Zeros change no scale and no other code, so the vector's own columns stay as they are.
        """
        if self.width > 128 or self.cache_columns > self.key_bytes:
            return self
        return self._replace(
            width=128,
            cache_columns=64 if self.mode == 3 else 128,
            scale_columns=4 if self.mode in (0, 3) else 1,
        )


def batches(signature_of):
    """Parameters (signature, names of its vectors). All but the first run only in CI."""
    names = {}
    for name, case in CASES.items():
        names.setdefault(signature_of(case), []).append(name)
    return [
        pytest.param(*batch, id=str(batch[0]), marks=[pytest.mark.thorough] if number else [])
        for number, batch in enumerate(names.items())
    ]


def refusal(implementation, signature):
    """Part of the reason for which a kernel must decline the call, or None if it must run it."""
    max_width, byte_multiple = KERNEL_LIMITS[implementation]
    if signature.width > max_width:
        return f"at most {max_width} elements"
    return f"a multiple of {byte_multiple} bytes" if signature.key_bytes % byte_multiple else None


def writer(name, implementation):
    """The call with a vector's attributes, including those that its mode must ignore."""
    case = CASES[name]
    return functools.partial(
        jao.indexer_quant_cache,
        element_format=ELEMENT_FORMATS[case["cache_dtype"]],
        implementation=implementation,
        **{key: case[key] for key in ("quant_mode", "round_scale", "x_scale")},
    )


def as_rows(array, columns=None):
    rows = np.asarray(array).reshape(-1, array.shape[-1])
    return rows if columns is None else np.pad(rows, ((0, 0), (0, columns - rows.shape[1])))


def assert_vectors_pass(signature, names, implementation):
    with np.load(ARRAYS) as archive:
        fields = ("x", "slot_mapping", "cache_in", "scale_in", "cache_out", "scale_out")
        vectors = [{field: archive[f"{name}/{field}"] for field in fields} for name in names]
    counts = [math.prod(vector["cache_in"].shape[:2]) for vector in vectors]
    starts, block_size = np.cumsum([0, *counts]), vectors[0]["cache_in"].shape[1]
    total = starts[-1] + -starts[-1] % block_size

    def joined(field, columns):
        return np.concatenate([as_rows(vector[field], columns) for vector in vectors])

    def as_blocks(rows):
        return np.pad(rows, ((0, total - len(rows)), (0, 0))).reshape(
            -1, block_size, 1, rows.shape[1]
        )

    slots = []
    for vector, start, count in zip(vectors, starts, counts, strict=False):
        # A slot outside the vector's cache stays just as far outside the joined one.
        own = vector["slot_mapping"].ravel().astype(np.int64)
        moved = own + np.select([own < 0, own < count], [0, start], total - count)
        slots.append(moved.clip(max=2**31 - 1).astype(np.int32))
    x = joined("x", signature.width).view(jnp.dtype(signature.x_dtype))
    cache = as_blocks(joined("cache_in", signature.cache_columns))
    scales = as_blocks(joined("scale_in", signature.scale_columns))
    typed_scales = scales.view(np.float32) if scales.itemsize == 4 else scales
    # Under jit, because a concrete slot past the end would raise.
    write = jax.jit(writer(names[0], implementation))
    new_cache, new_scales = write(cache, typed_scales, x[None], np.concatenate(slots)[None])

    results = as_rows(new_cache), as_rows(new_scales).view(scales.dtype)
    failures = []
    for name, vector, start in zip(names, vectors, starts, strict=False):
        expected = [as_rows(vector["cache_out"]), as_rows(vector["scale_out"])]
        got = [
            rows[start : start + len(wanted), : wanted.shape[1]]
            for rows, wanted in zip(results, expected, strict=True)
        ]
        if "nan_codes" in CASES[name]["tags"]:
            for arrays in got, expected:
                arrays[0] = oracle.with_one_nan(arrays[0], signature.element_format)
        if mismatch := compare(got, expected, EXACT).mismatch:
            failures.append(f"{name}: {mismatch}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("implementation", ["reference", "xla", CPU_KERNEL])
@pytest.mark.parametrize(("signature", "names"), batches(Signature.of))
def test_vectors(signature, names, implementation):
    assert_vectors_pass(signature, names, implementation)


@pytest.mark.parametrize("implementation", ACCELERATOR_KERNELS)
@pytest.mark.parametrize(("signature", "names"), batches(lambda case: Signature.of(case).widened()))
def test_vectors_on_an_accelerator_kernel(signature, names, implementation):
    """These compile slowest, so vectors of different widths share a call too."""
    if reason := refusal(implementation, signature):
        with pytest.raises(jao.UnsupportedError, match=reason):
            assert_vectors_pass(signature, names, implementation)
    else:
        assert_vectors_pass(signature, names, implementation)


@pytest.mark.parametrize(
    ("kernel", "device"),
    [pytest.param("pallas_gpu", "h100", marks=pytest.mark.gpu_kernels), ("pallas_tpu", "v5e")],
)
def test_which_of_the_vectors_own_widths_a_kernel_declines(kernel, device):
    one_of_each = {
        (case["quant_mode"] == 3, case["x_shape"][-1]): name for name, case in CASES.items()
    }
    for name in one_of_each.values():
        case = CASES[name]
        operands = (
            spec(case["cache_shape"], jnp.uint8),
            spec(case["scale_shape"], jnp.float32 if case["quant_mode"] in (1, 2) else jnp.uint8),
            spec(case["x_shape"], case["x_dtype"]),
            spec(case["x_shape"][:-1], jnp.int32),
        )
        if reason := refusal(kernel, Signature.of(case)):
            with pytest.raises(jao.UnsupportedError, match=reason):
                jao.explain(writer(name, kernel), *operands, device=device)
        else:
            jao.explain(writer(name, kernel), *operands, device=device)
