"""Check cases and benchmark workloads: a module for each operator family, with a list `SUITES`.

The modules are discovered, so a new one needs no registration. Those whose names start with an
underscore hold shared code, and are skipped.
"""

import functools
import importlib
import pkgutil

from jax_ascend_ops.harness.suite import Suite


@functools.cache
def all_suites() -> tuple[Suite, ...]:
    """The suites of all families. Some sizes depend on the device, so this starts JAX's backend."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    modules = [importlib.import_module(f"{__name__}.{n}") for n in names if not n.startswith("_")]
    return tuple(suite for module in modules for suite in module.SUITES)
