"""What the tests of the CPU compiler share."""

import os
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params

from jax_ascend_ops.pallas.backends.cpu.launch import Stage, launch
from tests.support import ROOT


def run_body(body, inputs, outputs, blocks=1, **options):
    """Runs `body(block, *input_refs, *output_refs)`, and returns the outputs as NumPy arrays."""

    def call(*inputs):
        stages = [Stage(body, range(blocks))]
        return launch(
            stages, name="test", threads=blocks, inputs=inputs, outputs=outputs, **options
        )

    return jax.tree.map(np.asarray, jax.jit(call)(*inputs))


def run_on_rows(function, *arrays):
    """`function` of each row of the arrays in a kernel, with its results stacked."""
    rows = len(arrays[0])
    results = jax.eval_shape(function, *(x[0] for x in arrays))
    outputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), results)

    def body(row, *refs):
        values = function(*(ref[row] for ref in refs[:-1]))
        jax.tree.map(lambda ref, value: ref.set(value, row), refs[-1], values)

    return run_body(body, arrays, [outputs], blocks=rows)[0]


def edge_values(dtype):
    """Sixteen values, or thirty-two for floats, at which operations change their behaviour."""
    dtype = np.dtype(dtype)
    if dtype == np.bool_:
        return np.resize([False, True, True], 16)
    if dtype.kind in "iu":
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
        numbers = [0, 1, 2, 3, 7, -1, -2, -7, low, low + 1, high, high - 1, high // 2 + 2]
        numbers += [bits - 1, bits, bits + 1]
        return np.array([n % 2**bits for n in numbers], f"u{dtype.itemsize}").view(dtype)
    limits = jnp.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5 - float(limits.eps) / 4, 0.5, 1, 1.5]
    sizes += [2.5, 1 + 3 * 2.0**-8, 127.5, 65520, 2.0**31, 2.0**63, limits.max, np.inf, np.nan]
    with np.errstate(over="ignore"):
        return np.array([sign * float(x) for x in sizes for sign in (1, -1)]).astype(dtype)


def differences(got, expected):
    """Where two arrays differ in their bits. Any NaN stands for any other."""
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    bits = f"u{got.itemsize}"
    with np.errstate(invalid="ignore"):
        return (got.view(bits) != expected.view(bits)) & ~((got != got) & (expected != expected))


def primitives_of(jaxpr):
    names = set()
    for equation in jaxpr.eqns:
        names |= {equation.primitive.name}.union(
            *map(primitives_of, jaxprs_in_params(equation.params))
        )
    return names


def run_python(script, *arguments, **environment):
    """What a new process prints. It builds kernels as a user's does: unchecked, for this CPU."""
    header = "import sys, jax, jax.numpy as jnp, numpy as np, jax_ascend_ops as jao\n"
    done = subprocess.run(
        [sys.executable, "-c", header + textwrap.dedent(script), *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
