"""Finds the line of the user's code that a step came from."""

import itertools
import os
import pathlib
import sysconfig
from typing import Any

import jax

from jax_ascend_ops.fusion.tracing.program import Step

_INTERNAL = tuple(
    f"{folder}{os.sep}" for folder in (*jax.__path__, pathlib.Path(__file__).parents[2])
)
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


def location_of(step: Step) -> str:
    """The step's origin as "file:line (function)", or "unknown".

    That is the innermost frame outside all installed packages, so that an op of a Flax layer is
    found where the user calls the layer. Failing that, it is the innermost frame outside JAX.
    """
    tracebacks: list[Any] = [each.source_info.traceback for each in (step.equation, *step.callers)]
    stacks = [traceback.frames for traceback in tracebacks if traceback is not None]
    # JAX caches traces, so the frames outside one may belong to an earlier call.
    traced = [frame for stack in stacks for frame in itertools.takewhile(_is_traced, stack)]
    for frames in (traced, stacks[-1] if stacks else []):
        outside = [frame for frame in frames if not frame.file_name.startswith(_INTERNAL)]
        installed = list(filter(_is_installed, outside))
        own = [
            frame
            for frame in outside
            if not (_is_installed(frame) or frame.file_name.startswith(_STANDARD_LIBRARY))
        ]
        for frame in own or installed:
            return f"{frame.file_name}:{frame.line_num} ({frame.function_name.rpartition('.')[2]})"
    return "unknown"


def _is_traced(frame: Any) -> bool:
    return not ("trace_to_jaxpr" in frame.function_name and frame.file_name.startswith(_INTERNAL))


def _is_installed(frame: Any) -> bool:
    return any(folder in frame.file_name for folder in _PACKAGE_FOLDERS)
