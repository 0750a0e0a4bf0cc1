"""Ascend (CANN) operators for JAX.

Only the names in `__all__` are public, and `nnx`, which needs Flax and so is imported on first use.
"""

import importlib as _importlib
from types import ModuleType as _ModuleType

from jax_ascend_ops import atb, elewise, fusion, optim, sharded, testing
from jax_ascend_ops.attention.api import sparse_attention
from jax_ascend_ops.attention.cache import LatentCache
from jax_ascend_ops.bag.api import (
    embedding_bag,
    embedding_bag_sparse_grad,
    embedding_bag_with_aux,
    embedding_renorm,
)
from jax_ascend_ops.bag.padding import pad_bags
from jax_ascend_ops.bag.quantized import QuantizedTable
from jax_ascend_ops.core.errors import UnsupportedError
from jax_ascend_ops.core.explain import explain
from jax_ascend_ops.core.implementations import use_cpu_kernels
from jax_ascend_ops.core.infer_shapes import infer_shapes
from jax_ascend_ops.core.tuning import load_tuning
from jax_ascend_ops.equality.api import tensor_equal
from jax_ascend_ops.fusion.api import fuse, matmul
from jax_ascend_ops.indexer.api import indexer_quant_cache, indexer_scores, lightning_indexer
from jax_ascend_ops.indexer.cache import IndexerCache
from jax_ascend_ops.indexer.sequences import slot_mapping
from jax_ascend_ops.tables.api import EmbeddingTables

__all__ = [
    "EmbeddingTables",
    "IndexerCache",
    "LatentCache",
    "QuantizedTable",
    "UnsupportedError",
    "atb",
    "elewise",
    "embedding_bag",
    "embedding_bag_sparse_grad",
    "embedding_bag_with_aux",
    "embedding_renorm",
    "explain",
    "fuse",
    "fusion",
    "indexer_quant_cache",
    "indexer_scores",
    "infer_shapes",
    "lightning_indexer",
    "load_tuning",
    "matmul",
    "optim",
    "pad_bags",
    "sharded",
    "slot_mapping",
    "sparse_attention",
    "tensor_equal",
    "testing",
    "use_cpu_kernels",
]


def __getattr__(name: str) -> _ModuleType:
    if name == "nnx":
        return _importlib.import_module("jax_ascend_ops.nnx")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
