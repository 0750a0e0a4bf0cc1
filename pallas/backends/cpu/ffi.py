"""The parts of XLA's foreign function interface that the runtime reads and writes.

Each structure mirrors the start of `XLA_FFI_<name>` in jaxlib's `xla/ffi/api/c_api.h`. A test
compiles that header and compares every offset; run it before adding a version.
"""

import ctypes
import functools
import pathlib
import re
from ctypes import c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import jax

KNOWN_VERSIONS = ((0, 3), (0, 4), (0, 5), (0, 6))
METADATA_EXTENSION = 1
OUT_OF_RANGE = 11
RESOURCE_EXHAUSTED = 8

STRUCTURES: dict[str, Any] = {}


def _structure(name: str, *, extensible: bool = True, **fields: type) -> type[ctypes.Structure]:
    header = {"struct_size": c_size_t} | ({"extension_start": c_void_p} if extensible else {})
    STRUCTURES[name] = type(name, (ctypes.Structure,), {"_fields_": [*(header | fields).items()]})
    return STRUCTURES[name]


_Version = _structure("Api_Version", major_version=c_int32, minor_version=c_int32)
_structure("Metadata", extensible=False, api_version=_Version, traits=c_int32)
# The first three fields are those of its `extension_base`.
_structure("Metadata_Extension", extensible=False, type=c_int32, next=c_void_p, metadata=c_void_p)
_structure("Buffer", dtype=c_int32, data=c_void_p)
_Args = _structure("Args", size=c_int64, types=c_void_p, args=c_void_p)
_Rets = _structure("Rets", size=c_int64, types=c_void_p, rets=c_void_p)
_structure("CallFrame", api=c_void_p, ctx=c_void_p, stage=c_int32, args=_Args, rets=_Rets)
_structure("Error_Create_Args", message=c_void_p, errc=c_int32)
_structure("Error_Destroy_Args", error=c_void_p)
_structure("ThreadPool_Schedule_Args", ctx=c_void_p, task=c_void_p, data=c_void_p)
_structure("ThreadPool_NumThreads_Args", ctx=c_void_p, num_threads=c_void_p)
_structure(
    "Api",
    api_version=_Version,
    internal_api=c_void_p,
    XLA_FFI_Error_Create=c_void_p,
    _unused=c_void_p,
    XLA_FFI_Error_Destroy=c_void_p,
    _more_unused=c_void_p * 8,
    XLA_FFI_ThreadPool_Schedule=c_void_p,
    XLA_FFI_ThreadPool_NumThreads=c_void_p,
)


def offset(path: str) -> int:
    """The byte offset of a field such as "CallFrame.args.size"."""
    name, *fields = path.split(".")
    structure, total = STRUCTURES[name], 0
    for field in fields:
        total += getattr(structure, field).offset
        structure = dict(structure._fields_)[field]
    return total


def size(name: str) -> int:
    return ctypes.sizeof(STRUCTURES[name])


def header() -> pathlib.Path:
    return pathlib.Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h"


@functools.cache
def unsupported_version_reason() -> str | None:
    """Why these structures cannot be trusted with the installed jaxlib, or None."""
    try:
        numbers = re.findall(rb"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header().read_bytes())
    except OSError as error:
        return f"jaxlib's FFI version is unknown, as its header cannot be read ({error.strerror})"
    if (version := tuple(map(int, numbers))) in KNOWN_VERSIONS:
        return None
    found, oldest, newest = (
        ".".join(map(str, each)) for each in (version, KNOWN_VERSIONS[0], KNOWN_VERSIONS[-1])
    )
    return (
        f"this jaxlib has FFI version {found or 'unknown'}, and the CPU kernels know {oldest} to "
        f"{newest}; upgrade jax_ascend_ops"
    )
