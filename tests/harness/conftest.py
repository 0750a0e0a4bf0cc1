import jax
import pytest

from jax_ascend_ops.core import tuning
from jax_ascend_ops.harness import cli

_CLEAR_CACHES = jax.clear_caches


@pytest.fixture(autouse=True)
def keep_jax_caches(monkeypatch):
    """Loading a tuning and benchmarking clear JAX's caches, which would slow every later test."""
    monkeypatch.setattr(tuning, "_loaded", ())
    monkeypatch.setattr(jax, "clear_caches", lambda: None)


@pytest.fixture
def real_cache_clearing(keep_jax_caches, monkeypatch):
    """For tests that lower a program again after a tuning has changed."""
    monkeypatch.setattr(jax, "clear_caches", _CLEAR_CACHES)
    yield
    _CLEAR_CACHES()


@pytest.fixture
def use_suites(monkeypatch):
    """A function that replaces the suites that the commands run."""
    return lambda *suites: monkeypatch.setattr(cli, "all_suites", lambda: suites)
