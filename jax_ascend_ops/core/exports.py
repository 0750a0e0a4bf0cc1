"""Lets a pytree of ours be an argument or a result of a serialised `jax.export`."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import jax


def register_pytree(
    cls: type,
    *,
    version: int,
    to_fields: Callable[[Any], Mapping[str, Any]],
    from_fields: Callable[[Mapping[str, Any]], object],
) -> None:
    """Stores the class's static fields as JSON, under its name and with a version.

    Args:
        to_fields: Converts the tuple of static fields to what JSON can hold.
        from_fields: Its inverse.
    """

    def serialise(static: object) -> bytes:
        return json.dumps({"version": version, **to_fields(static)}).encode()

    def deserialise(data: bytes) -> object:
        fields = json.loads(data)
        if fields["version"] > version:
            raise ValueError(
                f"this export holds a {cls.__name__} of version {fields['version']}, and this "
                f"release reads up to version {version}; upgrade jax_ascend_ops"
            )
        return from_fields(fields)

    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jax_ascend_ops.{cls.__name__}",
        serialize_auxdata=serialise,
        deserialize_auxdata=deserialise,
    )
