"""One module for each operator family, each with a list `SUITES`. They need no registering.

Modules whose names start with an underscore are their helpers.
"""

import functools
import importlib
import pkgutil

from jax_ascend_ops.harness.suite import Suite


@functools.cache
def all_suites() -> tuple[Suite, ...]:
    names = sorted(
        module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"
    )
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return tuple(suite for module in modules for suite in module.SUITES)
