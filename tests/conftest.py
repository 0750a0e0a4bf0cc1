import gc
import os

import jax
import pytest

from jax_ascend_ops.harness.check import races_raise
from jax_ascend_ops.pallas import compat

jax.config.update("jax_num_cpu_devices", 4)
# Tracing makes many small objects, and by default the collector keeps walking all of JAX's caches.
gc.set_threshold(200_000, 50, 50)


def pytest_sessionstart():
    obstacle = compat.version_obstacle("cuda")
    if obstacle and os.environ.get("JAO_REQUIRE_GPU_KERNELS"):
        raise pytest.UsageError(f"JAO_REQUIRE_GPU_KERNELS is set, but {obstacle}")


@pytest.fixture
def no_races():
    with races_raise():
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
