"""How the Hopper attention kernel's producer gathers a chunk of keys into shared memory."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from jax_ascend_ops.pallas.backends.gpu import gather
from jax_ascend_ops.pallas.backends.gpu.layouts import spread
from jax_ascend_ops.pallas.compat import plgpu

# Converts a tile of uint8 codes to float32, unscaled. A code of 0 must give a finite number.
Decode = Callable[[jax.Array], jax.Array]


class StoredKeys(NamedTuple):
    """Arrays outside the kernel, and refs inside. A key is its decoded codes, and then its floats.

    Attributes:
        floats: [pools, slots, width] in the dtype of q. There is one pool, or one for each sequence.
        codes: uint8 [slots, groups * group width], or None. With codes there is one pool.
        scales: float32 [slots, groups], or None.
    """

    floats: jax.Array
    codes: jax.Array | None = None
    scales: jax.Array | None = None


def gather_chunk(
    decode: Decode,
    keys: StoredKeys,
    pool: jax.Array,
    slots_ref: jax.Ref,
    stage: jax.Ref,
    wait_until_empty: Callable[[], None],
    *,
    interpret: bool,
) -> None:
    """Fills `stage` [64, Dk] with the keys in 64 slots, and with zeros where a slot is -1.

    Whatever goes to registers is requested before `wait_until_empty`, which hides its latency.
    """
    groups = []
    if keys.codes is not None and keys.scales is not None:
        rows = plgpu.load(slots_ref, layout=gather.byte_layout().reduce(1), optimized=False)
        width = keys.codes.shape[1] // keys.scales.shape[1]
        for group in range(keys.scales.shape[1]):
            codes = gather.load_bytes(keys.codes, rows, group * width, width, interpret=interpret)
            groups.append(
                (codes, gather.load_floats(keys.scales, rows, group, interpret=interpret))
            )
    # Next to the load of `rows`, Mosaic would merge the two, and then find no layout for both.
    slots = plgpu.load(slots_ref, layout=gather.copy_layout(), optimized=False)
    wait_until_empty()

    first_float = stage.shape[1] - keys.floats.shape[2]
    gather.start_row_copies(keys.floats.at[pool], slots, stage, first_float, interpret=interpret)
    for group, (codes, scales) in enumerate(groups):
        values = decode(codes) * spread(scales, (0,), codes.shape, gather.byte_layout())
        stage[:, group * width : (group + 1) * width] = values.astype(stage.dtype)
    gather.wait_for_row_copies(interpret=interpret)
    plgpu.commit_smem()
