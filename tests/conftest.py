import gc
import importlib.util
import os

import jax
import pytest

from jax_ascend_ops.pallas import compat
from jax_ascend_ops.pallas.backends.cpu import host, launch
from jax_ascend_ops.testing.outcome import races_raise
from tests import quick_compile, sampling

jax.config.update("jax_num_cpu_devices", 4)
# Programs are lowered faster without pytest's deep stack in them.
jax.config.update("jax_traceback_in_locations_limit", 0)
# Tracing makes many small objects, and by default the collector keeps walking all of JAX's caches.
gc.set_threshold(200_000, 50, 50)
quick_compile.install()


def pytest_addoption(parser):
    parser.addoption("--sample-seed", default="0", help="which shapes and dtypes are sampled")
    parser.addoption(
        "--sample-factor", type=float, default=1, help="multiplies each sample's size; inf for all"
    )
    parser.addoption("--cpu-processor", help="build CPU kernels for this one, such as haswell")
    parser.addoption("--cpu-unchecked", action="store_true", help="build them as users get them")


def pytest_sessionstart(session):
    config = session.config
    launch.settings.checked = not config.getoption("--cpu-unchecked")
    if name := config.getoption("--cpu-processor"):
        launch.settings.processor = host.Processor(host.processor().triple, name)
    reason = compat.gpu_unsupported_reason()
    if reason and os.environ.get("JAO_REQUIRE_GPU_KERNELS"):
        raise pytest.UsageError(f"JAO_REQUIRE_GPU_KERNELS is set, but {reason}")
    # Most of the suite's time is compilation. Workers and later runs share it through pytest's
    # cache folder, which `--cache-clear` empties and `-p no:cacheprovider` turns off.
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_sessionfinish():
    # pytest and Python collect several times as they exit, and would walk all of JAX's caches.
    gc.freeze()


def pytest_generate_tests(metafunc):
    option = metafunc.config.option
    sampling.parametrise(metafunc, option.sample_seed, option.sample_factor)


def pytest_terminal_summary(terminalreporter, config):
    seed, factor = config.option.sample_seed, config.option.sample_factor
    terminalreporter.write_line(f"sampled with --sample-seed={seed} --sample-factor={factor:g}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu_kernels") and jax.default_backend() != "cpu":
        pytest.skip("about the CPU")
    if item.get_closest_marker("gpu_kernels") and (reason := compat.gpu_unsupported_reason()):
        pytest.skip(reason)
    for mark in item.iter_markers("needs_package"):
        if importlib.util.find_spec(mark.args[0]) is None:
            pytest.skip(f"needs {mark.args[0]}")


@pytest.fixture
def no_races():
    with races_raise():
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
