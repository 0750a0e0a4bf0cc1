"""The static arguments of the bag functions, and the attributes of their operators."""

from typing import Literal, NamedTuple, NotRequired, TypedDict

from jax_ascend_ops.bag.packing import Packing
from jax_ascend_ops.core.operator import Knobs
from jax_ascend_ops.core.types import Extent

Mode = Literal["sum", "mean", "max"]


class Options(NamedTuple):
    """The checked static arguments of a public function.

    Attributes:
        padding_idx: The row to leave out, counted from the start of the table, or None. With
            `skip_negative` and no such row, it is -1.
        skip_negative: Whether negative indices are to be replaced with `padding_idx`.
        table_axes: The `shard_map` axes over which the table's rows are sharded.
        table_is_computed: Whether the table is the result of an operation in the same program,
            such as `tables[i]`. XLA may then be able to avoid storing it.
        packing: The format of a quantised table, which is uint8 [V, bytes]; None for floats.
        unrounded: Whether y keeps the dtype of its sums, and is not rounded to a 16-bit table's.
        features: The bags come in this many runs of equal length, one for each feature, and y has
            them by sample; see `bags.by_sample`. Only for sums and means.
    """

    mode: Mode
    include_last_offset: bool
    padding_idx: int | None
    scale_grad_by_freq: bool
    skip_negative: bool = False
    table_axes: tuple[str, ...] = ()
    table_is_computed: bool = False
    packing: Packing | None = None
    unrounded: bool = False
    features: int = 1


class CommonAttributes(TypedDict):
    """The fields of `Options` that both the forward pass and the table's gradient take."""

    mode: Mode
    padding_idx: int | None
    scale_grad_by_freq: bool


class ForwardAttributes(CommonAttributes):
    """The attributes of the forward pass.

    Attributes:
        find_argmax: Whether to return the position of each maximum too.
        partial: Whether the table is one device's shard; see `row_sharding`.
        table_is_computed, packing, unrounded, features: As in `Options`.
    """

    find_argmax: bool
    partial: NotRequired[bool]
    table_is_computed: NotRequired[bool]
    packing: NotRequired[Packing]
    unrounded: NotRequired[bool]
    features: NotRequired[int]


class GradientAttributes(CommonAttributes):
    """The attributes of the table's gradient, which does not take the table as an operand."""

    table_rows: Extent


_ATTRIBUTE_NAMES = ForwardAttributes.__annotations__.keys() | GradientAttributes.__annotations__


def knobs_among(keywords: Knobs) -> Knobs:
    """The knobs among the keywords of a `make_tiling`, which also include the attributes."""
    return {name: value for name, value in keywords.items() if name not in _ATTRIBUTE_NAMES}
