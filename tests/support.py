"""Lists of implementations, marks and helpers that many test modules share."""

import json
import pathlib

import jax
import jax.numpy as jnp
import pytest

from jax_ascend_ops.core.operator import Request
from jax_ascend_ops.pallas import compat
from jax_ascend_ops.testing.comparison import EXACT, compare
from jax_ascend_ops.testing.outcome import compiled_implementations

ROOT = pathlib.Path(__file__).parents[1]
VECTORS = ROOT.parent / "shared" / "vectors"

GPU_UNSUPPORTED_REASON = compat.gpu_unsupported_reason()
needs_gpu_kernels = pytest.mark.gpu_kernels
cpu_kernels = pytest.mark.cpu_kernels
on_cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU")

CPU_KERNEL = pytest.param("pallas_cpu", marks=cpu_kernels)
GPU_KERNELS = [pytest.param("interpret_gpu", marks=needs_gpu_kernels)]
GPU_KERNELS += [name for name in compiled_implementations() if name == "pallas_gpu"]
TPU_KERNELS = ["interpret_tpu"] + [
    name for name in compiled_implementations() if name == "pallas_tpu"
]
ACCELERATOR_KERNELS = GPU_KERNELS + TPU_KERNELS
ALL_BUT_THE_CPU_KERNEL = ["reference", "xla", *ACCELERATOR_KERNELS]
EVERY_IMPLEMENTATION = [*ALL_BUT_THE_CPU_KERNEL, CPU_KERNEL]
XLA_AND_CPU = ["xla", CPU_KERNEL]


def tiled(implementation, **knobs):
    """An `implementation=` that forces a tiling."""
    return Request(implementation, tuple(knobs.items()))


def assert_matches(actual, expected, tolerance=EXACT):
    mismatch = compare(actual, expected, tolerance).mismatch
    assert mismatch is None, mismatch


def spec(shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def cann_cases(name, key="cases"):
    """CANN's test cases as parameters. Their files are kept outside the repository."""
    path = VECTORS / name
    if not path.exists():
        reason = f"{name} is not in ../shared/vectors"
        return [pytest.param(None, marks=pytest.mark.skip(reason=reason))]
    cases = json.loads(path.read_text())[key]
    if isinstance(cases, dict):
        cases = [{"id": name, **case} for name, case in cases.items()]
    return [pytest.param(case, id=case["id"]) for case in cases]


def thorough(*values):
    """A case of a test that only CI runs."""
    return pytest.param(*values, marks=pytest.mark.thorough)
