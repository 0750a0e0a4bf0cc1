import collections
import gc
import hashlib
import os
import re

import jax
import pytest

from jax_ascend_ops.harness.check import races_raise
from jax_ascend_ops.pallas import compat
from jax_ascend_ops.pallas.backends.cpu import host, launch

jax.config.update("jax_num_cpu_devices", 4)
# Programs are lowered faster without pytest's deep stack in them.
jax.config.update("jax_traceback_in_locations_limit", 0)
# Tracing makes many small objects, and by default the collector keeps walking all of JAX's caches.
gc.set_threshold(200_000, 50, 50)


def pytest_addoption(parser):
    parser.addoption("--cpu-processor", help="build CPU kernels for this one, such as haswell")
    parser.addoption("--cpu-unchecked", action="store_true", help="build them as users get them")


def pytest_sessionstart(session):
    launch.settings.checked = not session.config.getoption("--cpu-unchecked")
    if name := session.config.getoption("--cpu-processor"):
        launch.settings.processor = host.Processor(host.processor().triple, name)
    obstacle = compat.gpu_version_obstacle()
    if obstacle and os.environ.get("JAO_REQUIRE_GPU_KERNELS"):
        raise pytest.UsageError(f"JAO_REQUIRE_GPU_KERNELS is set, but {obstacle}")


# Nearly all of the tests' time is compilation, and the most is spent in these modules.
COSTLY = re.compile("test_(bag|cache_|elewise|export|fuse|matmul|sharding|tensor_equal|tr[ai])")
ERRORS_ONLY = re.compile("bad_input|wrong|raise|refused")  # which compile nothing
# What CI never samples: upstream's cases, stored formats, and what runs in other processes.
WHOLE_IN_CI = re.compile("upstream_(case|vector)$|released|another_process|examples|strict")


def is_costly(item):
    is_cheap = item.path.name == "test_bag_inputs.py" or ERRORS_ONLY.search(item.originalname)
    return COSTLY.match(item.path.name) and not is_cheap


def is_drawn(item, one_in):
    """By name: a stride would keep skipping one value of a parameter."""
    return hashlib.sha1(item.name.encode()).digest()[0] % one_in == 0


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Thins out the everyday run and CI, to fit their time.

    A test's first case always stays, and so does every case of a CPU kernel.
    """
    obstacle, seen = compat.gpu_version_obstacle(), collections.Counter()
    for item in items:
        if item.get_closest_marker("cpu_kernels"):
            if jax.default_backend() != "cpu":
                item.add_marker(pytest.mark.skip(reason="about the CPU"))
            continue
        is_for_gpu = item.get_closest_marker("gpu_kernels")
        if obstacle and is_for_gpu:
            item.add_marker(pytest.mark.skip(reason=obstacle))
        interpreter = next(
            (name for name in ("interpret_gpu", "interpret_tpu") if name in item.name), None
        )
        strides = {"everyday": 4 if interpreter else 1, "ci": 1}
        strides |= getattr(item.get_closest_marker("sampled"), "kwargs", {})
        position = seen[item.path, item.originalname, interpreter]
        seen[item.path, item.originalname, interpreter] += 1
        if not position or item.get_closest_marker("slow"):
            continue
        if position % strides["ci"]:
            item.add_marker("exhaustive")
        elif position % strides["everyday"] or item.get_closest_marker("thorough"):
            in_ci = WHOLE_IN_CI.search(item.originalname) or is_drawn(item, one_in=12)
            item.add_marker("thorough" if in_ci else "exhaustive")
        elif is_costly(item) and not is_drawn(item, one_in=3):
            item.add_marker("thorough" if is_drawn(item, one_in=4) else "exhaustive")


@pytest.fixture
def no_races():
    with races_raise():
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
