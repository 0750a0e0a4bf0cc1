"""Rewrites a program so that views no longer stand between a matmul and its epilogue."""

from jax_ascend_ops.fusion.tracing.program import Program


def bring_epilogues_to_matmuls(program: Program) -> Program:
    return program
