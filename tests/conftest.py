import collections
import gc
import os

import jax
import pytest

from jax_ascend_ops.harness.check import races_raise
from jax_ascend_ops.pallas import compat

jax.config.update("jax_num_cpu_devices", 4)
# Programs are lowered faster without pytest's deep stack in them.
jax.config.update("jax_traceback_in_locations_limit", 0)
# Tracing makes many small objects, and by default the collector keeps walking all of JAX's caches.
gc.set_threshold(200_000, 50, 50)


def pytest_sessionstart():
    obstacle = compat.version_obstacle("cuda")
    if obstacle and os.environ.get("JAO_REQUIRE_GPU_KERNELS"):
        raise pytest.UsageError(f"JAO_REQUIRE_GPU_KERNELS is set, but {obstacle}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Thins out the everyday run, by the `sampled` marker. Interpreted cases are sampled anyway."""
    obstacle, seen = compat.version_obstacle("cuda"), collections.Counter()
    for item in items:
        if obstacle and item.get_closest_marker("gpu_kernels"):
            item.add_marker(pytest.mark.skip(reason=obstacle))
        interpreter = next(
            (name for name in ("interpret_gpu", "interpret_tpu") if name in item.name), None
        )
        strides = {"everyday": 4 if interpreter else 1, "ci": 1}
        strides |= getattr(item.get_closest_marker("sampled"), "kwargs", {})
        position = seen[item.path, item.originalname, interpreter]
        seen[item.path, item.originalname, interpreter] += 1
        if position % strides["ci"]:
            item.add_marker("exhaustive")
        elif position % strides["everyday"]:
            item.add_marker("thorough")


@pytest.fixture
def no_races():
    with races_raise():
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
