"""The direction of imports, and what importing the package does."""

import ast
import graphlib
import subprocess
import sys

from tests.support import ROOT

PACKAGE = "jax_ascend_ops"
# A module may import from its own layer and from those before it.
LAYERS = ("pallas", "core", "families", "public modules", "testing", "package", "harness")


def modules():
    """The path of each module, by its name within the package."""
    found = {}
    for folder, prefix in ((ROOT / PACKAGE, ()), (ROOT / "pallas", ("pallas",))):
        for path in folder.rglob("*.py"):
            parts = (*prefix, *path.relative_to(folder).with_suffix("").parts)
            found[".".join(parts).removesuffix("__init__").rstrip(".")] = path
    return found


MODULES = modules()


def imports_of(source):
    """The package's modules that `source` imports, also inside functions and for type checking."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    inside = [name.partition(".")[2] for name in names if name.partition(".")[0] == PACKAGE]
    return {name if name in MODULES else name.rpartition(".")[0] for name in inside}


IMPORTS = {name: imports_of(path.read_text()) for name, path in MODULES.items()}


def layer(module):
    top = module.partition(".")[0]
    named = {"": "package", "__main__": "harness"}.get(top, top)
    if named in LAYERS:
        return LAYERS.index(named)
    return LAYERS.index("families" if (ROOT / PACKAGE / top).is_dir() else "public modules")


def test_every_form_of_import_is_seen():
    source = (
        "import jax_ascend_ops.harness.cli\n"
        "from jax_ascend_ops.core import floats\n"
        "def f():\n"
        "    from jax_ascend_ops.bag.api import embedding_bag\n"
    )
    assert imports_of(source) == {"harness.cli", "core.floats", "bag.api"}


def test_imports_run_one_way():
    upward = [(a, b) for a, imported in IMPORTS.items() for b in imported if layer(b) > layer(a)]
    assert not upward


def test_no_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(MODULES)


def test_nothing_imports_the_private_part_of_jax():
    assert not [name for name, path in MODULES.items() if "jax._src" in path.read_text()]


def test_import_is_light_touches_no_device_and_changes_no_setting():
    program = (
        "import os, re, sys, jax\n"
        "before = dict(jax.config.values), dict(os.environ)\n"
        "import jax_ascend_ops\n"
        "assert before == ({name: jax.config.values[name] for name in before[0]}, os.environ)\n"
        "heavy = 'jax.experimental.pallas|torch|flax|llvmlite|jax_ascend_ops.harness'\n"
        "assert not [name for name in sys.modules if re.match(heavy, name)]\n"
        "jax.config.update('jax_num_cpu_devices', 2)"  # This raises once a backend exists.
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
