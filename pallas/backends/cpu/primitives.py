"""What a CPU kernel's body can do beyond ordinary Pallas."""

from typing import Any

import jax
from jax.extend.core import Primitive

prefetch_p = Primitive("cpu_prefetch")
skip_remaining_blocks_p = Primitive("cpu_skip_remaining_blocks")
for _primitive in (prefetch_p, skip_remaining_blocks_p):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(lambda *operands, **params: [])


def prefetch(window: Any) -> None:
    """Starts loading `ref.at[...]` into the cache, without waiting for it."""
    indices, tree = jax.tree.flatten(window.transforms)
    prefetch_p.bind(window.ref, *indices, tree=tree)


def skip_remaining_blocks() -> None:
    """Cancels the blocks that no thread has begun. Only a kernel's last stage may call it."""
    skip_remaining_blocks_p.bind()
