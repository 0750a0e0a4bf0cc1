"""Refs, control flow, the checked mode, and what the CPU compiler declines."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import jax_ascend_ops as jao
from jax_ascend_ops.core.dispatch import compute
from jax_ascend_ops.core.operator import Backend, Operator, Request
from jax_ascend_ops.pallas.backends.cpu import host, launch, native, primitives
from jax_ascend_ops.pallas.backends.cpu.launch import Stage, View
from jax_ascend_ops.pallas.backends.cpu.program import Program
from jax_ascend_ops.pallas.backends.cpu.tiling import CpuTiling
from tests.pallas.cpu_support import run_body, run_on_rows
from tests.support import assert_matches, cpu_kernels, spec

pytestmark = cpu_kernels

X = np.arange(4 * 6 * 8, dtype=np.int32).reshape(4, 6, 8)
WINDOWS = {
    "whole": lambda i, ds: ...,
    "one element": lambda i, ds: (i, 2, 7),
    "a row": lambda i, ds: (3, i),
    "a traced slice": lambda i, ds: (1, 2, ds(i, 5)),
    "whole rows": lambda i, ds: (0, ds(i, 3)),
    "a column": lambda i, ds: (slice(None), i, 3),
    "a box": lambda i, ds: (ds(i, 2), slice(1, 4), slice(2, 5)),
    "strided": lambda i, ds: (i, slice(0, 6, 2), slice(1, 8, 3)),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_windows_are_read_and_written_as_in_numpy(name):
    index = WINDOWS[name](2, lambda start, size: slice(start, start + size))
    expected = X.copy()
    expected[index] = -X[index]

    def body(block, x_ref, i_ref, y_ref, old_ref):
        y_ref[...] = x_ref[...]
        window = WINDOWS[name](i_ref[...], pl.ds)
        old_ref[...] = y_ref.swap(-x_ref[window], window)

    got = run_body(body, [X, np.int32(2)], [spec(X.shape, X.dtype), spec(X[index].shape, X.dtype)])
    assert_matches(got, [expected, np.asarray(X[index])])


def test_pallas_control_flow_views_and_scratch():
    def body(block, x_ref, y_ref):
        sums_ref, row_ref = jax.empty_ref(spec((8,), jnp.int32)), x_ref.at[block]
        sums_ref[...] = lax.switch(block - 1, [lambda k=k: jnp.full(8, k) for k in (10, 20)])

        @pl.loop(0, block)
        def _(k):
            @pl.when(k != 1)
            def _():
                sums_ref[...] += row_ref.at[k][...]

        last = lax.fori_loop(0, 6, lambda k, total: total + row_ref[k, 7], jnp.int32(0))
        y_ref[block] = jax.nn.relu(sums_ref[...] - 11) + last + np.arange(8, dtype=np.int32)

    expected = [
        np.maximum([10, 10, 20, 20][b] + X[b, [k for k in range(b) if k != 1]].sum(0) - 11, 0)
        + X[b, :, 7].sum()
        + np.arange(8)
        for b in range(4)
    ]
    assert (
        run_body(body, [X], [spec((4, 8), jnp.int32)], 4)[0].tolist() == np.array(expected).tolist()
    )


@pytest.mark.parametrize("access", ["load", "store", "prefetch", "view", "scratch"])
def test_the_checked_mode_raises_just_outside_each_axis(monkeypatch, access):
    monkeypatch.setattr(launch.settings, "checked", True)

    def body(block, x_ref, at_ref, y_ref):
        window = (at_ref[0], pl.ds(at_ref[1], 3))
        if access == "load":
            y_ref[0, :3] = x_ref[window]
        elif access == "store":
            y_ref[window] = x_ref[0, :3]
        elif access == "prefetch":
            primitives.prefetch(x_ref.at[window])
        elif access == "view":
            y_ref[0, :3] = x_ref.at[window[0]].at[window[1]][...]
        else:
            jax.empty_ref(spec((6, 8), jnp.int32))[window] = x_ref[0, :3]

    @jax.jit
    def call(at):
        outputs = [spec((6, 8), jnp.int32)]
        return launch.launch(
            [Stage(body, range(1))], name="k", threads=1, inputs=[X[0], at], outputs=outputs
        )

    for inside in ([0, 0], [5, 5]):
        jax.block_until_ready(call(np.int32(inside)))
    for outside in ([6, 0], [-1, 0], [0, 6], [0, -1], [2**31 - 1, 0], [0, -(2**31)]):
        with pytest.raises(Exception, match=r"out-of-bounds access to .*int32\[6, 8\], along axis"):
            jax.block_until_ready(call(np.int32(outside)))


def test_no_stage_runs_after_one_that_failed(monkeypatch):
    monkeypatch.setattr(launch.settings, "checked", True)

    def fail(block, first_ref, second_ref):
        first_ref[block] = block

    def fail_too(block, first_ref, second_ref):
        second_ref[block + 99] = block

    def call():
        stages, outputs = [Stage(fail, range(5)), Stage(fail_too, range(9))], [spec((4,), "i4")] * 2
        return launch.launch(stages, name="k", threads=4, outputs=outputs)

    with pytest.raises(Exception, match="result 0 of the kernel k"):
        jax.block_until_ready(jax.jit(call)())


def operator_with(function):
    def body(block, x_ref, y_ref):
        y_ref[...] = function(x_ref).reshape(-1)[:1].astype(jnp.float32)

    def run(tiling, x):
        stages, outputs = [Stage(body, range(1))], [spec((1,))]
        return launch.launch(stages, name="k", threads=1, inputs=[x], outputs=outputs)[0]

    def fallback(x):
        return jnp.full(1, 7.0)

    kernels = {"cpu": Backend(lambda *_: CpuTiling(threads=1), run)}
    return Operator("probe", lambda x: spec((1,)), fallback, Backend.untiled(fallback), kernels)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda ref: jnp.tan(ref[:8]), "no primitive tan"),
        (lambda ref: lax.cond(ref[0] > 0, jnp.cbrt, jnp.abs, ref[1]), "no primitive cbrt"),
        (lambda ref: ref[:8] @ ref[8:16], "no primitive dot_general"),
        (lambda ref: lax.rem(ref[0], ref[1]), "no rem of floats"),
        (lambda ref: ref[0].astype(jnp.float8_e4m3fn), "no dtype float8_e4m3fn"),
        (lambda ref: ref[...], "arrays of 1 to 256 elements; got 512"),
        (lambda ref: ref[ref[:4].astype(jnp.int32)], "no indexing of a Ref by an array"),
        (
            lambda ref: lax.scan(lambda c, x: (c + x, None), ref[0], ref[:4])[0],
            "no scan that slices",
        ),
        (lambda ref: jax.empty_ref(spec((2**24,)))[0], "may have 33554432 bytes of scratch"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_the_compiler_lacks_is_declined_by_name_when_planning(function, reason):
    operator, x = operator_with(function), jnp.ones(512)

    def call(x, name=None):
        return compute(operator, Request(name), x)

    assert reason in jao.explain(call, x)[0].declined["pallas_cpu"]
    assert call(x).tolist() == [7]
    with pytest.raises(jao.UnsupportedError, match=f"pallas_cpu cannot run probe.*{reason}"):
        jao.explain(lambda x: call(x, "pallas_cpu"), x)


@pytest.mark.usefixtures("x64")
def test_a_conversion_that_needs_a_library_is_declined():
    with pytest.raises(Exception, match="from float64 to float16"):
        run_on_rows(lambda x: x.astype(jnp.float16), np.ones((1, 4)))


def test_an_unresolved_symbol_raises_instead_of_crashing():
    text = """declare i64 @no_such_function()
    define i64 @handler(i64 %frame) { %result = call i64 @no_such_function() ret i64 %result }"""
    with pytest.raises(RuntimeError, match=r"no_such_function|Failed to materialize"):
        native.register(Program("broken", text), host.processor())


def test_a_view_must_cover_the_same_bytes():
    assert View(jnp.zeros((2, 4)), (32,), np.uint8).shape == (32,)
    with pytest.raises(ValueError, match=re.escape("cannot view float32[2, 4] as uint8[33]")):
        View(jnp.zeros((2, 4)), (33,), np.uint8)


def test_only_the_last_stage_can_skip_blocks():
    def skip(block, ref):
        primitives.skip_remaining_blocks()

    with pytest.raises(ValueError, match="only the last stage"):
        launch.launch([Stage(skip, range(2))] * 2, name="k", threads=1, outputs=[spec(())])
