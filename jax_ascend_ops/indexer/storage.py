"""How an `IndexerCache` is stored with its format: in a file of its own, and in an export."""

import json
import pathlib
from typing import Any

import numpy as np

from jax_ascend_ops.core import archives, inputs
from jax_ascend_ops.core.files import UnreadableFile
from jax_ascend_ops.indexer import checks
from jax_ascend_ops.indexer.quantiser import Quantiser

_FILE = archives.Format("jax_ascend_ops.IndexerCache", version=1, writer="IndexerCache.save")
# The fields of `Quantiser` that each version of an export holds.
_EXPORTED_FIELDS = {
    1: ("mode", "element_format", "round_scale", "x_scale"),
    2: ("mode", "element_format", "round_scale", "x_scale", "ceil_scale"),
}


def _file_fields(quantiser: Quantiser) -> dict[str, Any]:
    return {
        "quant_mode": quantiser.mode,
        "element_format": quantiser.element_format,
        "round_scale": quantiser.round_scale,
        "x_scale": quantiser.x_scale,
        "ceil_scale": quantiser.ceil_scale,
    }


def _check_arrays(codes: np.ndarray, scales: np.ndarray, quantiser: Quantiser) -> None:
    """A file holds exactly the cache's own dtypes and widths."""
    columns = quantiser.scale_columns(checks.check_stacked_cann_arrays(codes, scales, quantiser))
    if (codes.dtype, scales.dtype, scales.shape[-1]) != (np.uint8, quantiser.scale_dtype, columns):
        raise TypeError(
            f"cache must hold uint8 codes and {columns} columns of {quantiser.scale_dtype} scales; "
            f"got {codes.dtype} and {scales.shape[-1]} columns of {scales.dtype}"
        )


def on_host(leaf: object) -> np.ndarray:
    """The values of one of a cache's arrays, for `write_file`."""
    if (values := inputs.concrete_values(inputs.as_array("cache", leaf))) is None:
        raise TypeError(
            "save needs the cache's values, but they are traced or held by other processes; "
            "call it outside jit, and use Orbax for a cache that spans processes"
        )
    return values


def write_file(
    path: pathlib.Path, codes: np.ndarray, scales: np.ndarray, quantiser: Quantiser
) -> None:
    """Stores uint8 codes and their scales, which have CANN's shapes after any leading axes."""
    _check_arrays(codes, scales, quantiser)
    arrays = {"cache": codes, "cache_scale": scales}
    archives.write(path, _FILE, archives.Contents(_file_fields(quantiser), arrays))


def read_file(path: pathlib.Path) -> tuple[np.ndarray, np.ndarray, Quantiser]:
    """The arguments of `write_file`, checked. Raises `UnreadableFile` for any other file."""
    fields, arrays = archives.read(path, _FILE)
    try:
        codes, scales = arrays["cache"], arrays["cache_scale"]
        quantiser = checks.check_quantiser(**fields, cache_dtype=codes.dtype)
        if fields != _file_fields(quantiser):  # No default may stand in for what the file says.
            raise ValueError(f"its format is incomplete or inconsistent: {fields}")
        _check_arrays(codes, scales, quantiser)
    except (KeyError, TypeError, ValueError) as error:
        raise UnreadableFile(f"{path} does not hold a valid IndexerCache: {error!r}") from None
    return codes, scales, quantiser


def serialise_for_export(static: tuple[Quantiser, int]) -> bytes:
    """Uses the oldest version that holds the format, so that older releases can still load it."""
    quantiser, block_size = static
    version = 2 if quantiser.ceil_scale else 1
    fields = {name: getattr(quantiser, name) for name in _EXPORTED_FIELDS[version]}
    return json.dumps({"version": version, "block_size": block_size, **fields}).encode()


def deserialise_from_export(data: bytes) -> tuple[Quantiser, int]:
    fields = json.loads(data)
    if (version := fields["version"]) not in _EXPORTED_FIELDS:
        raise ValueError(
            f"this export holds an IndexerCache of version {version}, and this release reads up "
            f"to version {max(_EXPORTED_FIELDS)}; upgrade jax_ascend_ops"
        )
    quantiser = Quantiser(**{name: fields[name] for name in _EXPORTED_FIELDS[version]})
    return quantiser, fields["block_size"]
