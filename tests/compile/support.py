"""What the compile checks of all kernels assert."""

import functools
import re

import jax_ascend_ops as jao

MB = 2**20


def compile_kernel(target, function, *operands, donated=0, registers=128):
    """Compiles what `explain` says that the target takes; returns the program and its tiling."""
    function = functools.partial(function, implementation=target.kernel)
    *_, call = jao.explain(function, *operands, device=target.name)
    program = target.compile(function, *operands, donated=donated)
    assert target.custom_call in program.text
    if target.is_gpu:
        assert program.registers, "no PTX was dumped"
        assert program.spilled_bytes == 0
        assert max(program.registers) <= registers  # with 128, four blocks fit on a multiprocessor
    return program, call.tiling


def wide_loads(program):
    return len(re.findall(r"ld(?:\.global)?\.v4\.b32", program.ptx[0]))


def assert_in_flight(program, bytes_per_block, wanted=24 * 1024):
    """An H100's bandwidth times half a microsecond of latency is 13 KB for each multiprocessor."""
    assert program.resident_blocks * bytes_per_block >= wanted
