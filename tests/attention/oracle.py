"""Sparse attention and its gradients in float64 NumPy. It imports nothing from the library.

The functions take the arguments of `sparse_attention`. For a `LatentCache`, pass its dequantised
keys as floats [blocks, size, 1, width].
"""

from typing import NamedTuple

import numpy as np


class Gradients(NamedTuple):
    """Each has its argument's shape. `v` is None in the MLA form, and `sinks` is always [H]."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray | None
    sinks: np.ndarray


def kept_rows(k, indices, *, block_table=None, lengths=None, query_lengths=None, causal=False):
    """Yields `(b, i, rows)` for each query that keeps a key, where `k[rows]` is [kept, G, Dk]."""
    indices, size = np.asarray(indices), k.shape[1]
    capacity = size if block_table is None else size * np.shape(block_table)[1]
    for b, i in np.ndindex(indices.shape[:2]):
        length = capacity if lengths is None else int(lengths[b])
        real = indices.shape[1] if query_lengths is None else int(query_lengths[b])
        visible = length - real + i + 1 if causal else length
        kept = np.array([j for j in indices[b, i].tolist() if 0 <= j < visible], np.int64)
        if i >= real or not kept.size:
            continue
        if block_table is None:
            yield b, i, (np.full_like(kept, b), kept)
        else:
            yield b, i, (np.asarray(block_table)[b, kept // size], kept % size)


def _float64(q, k, v, value_dim, sinks):
    q, k = np.asarray(q).astype(np.float64), np.asarray(k).astype(np.float64)
    v = k[..., :value_dim] if v is None else np.asarray(v).astype(np.float64)
    sinks = np.full(q.shape[2], -np.inf) if sinks is None else np.asarray(sinks).astype(np.float64)
    return q, k, v, sinks


def _by_head(rows, heads):
    """[kept, G, width] as [H, kept, width]: head h reads group h // (H / G)."""
    return rows.repeat(heads // rows.shape[1], axis=1).swapaxes(0, 1)


def _softmax(query, keys, scale, sinks):
    """The scores s [H, kept], lse [H, 1] and the weights p [H, kept] of one query."""
    s = scale * np.einsum("hd,hjd->hj", query, keys)
    lse = np.logaddexp.reduce(s, axis=1, keepdims=True)
    return s, lse, np.exp(s - np.logaddexp(lse, sinks[:, None]))


def attend(q, k, v, indices, *, scale, value_dim=None, sinks=None, **lists):
    """`out` [B, Sq, H, Dv] and `lse` [B, Sq, H]. `lists` are the keywords of `kept_rows`."""
    q, k, v, sinks = _float64(q, k, v, value_dim, sinks)
    out, lse = np.zeros((*q.shape[:3], v.shape[3])), np.full(q.shape[:3], -np.inf)
    for b, i, rows in kept_rows(k, indices, **lists):
        keys, values = (_by_head(x[rows], q.shape[2]) for x in (k, v))
        _, lse[b, i, :, None], p = _softmax(q[b, i], keys, scale, sinks)
        out[b, i] = np.einsum("hj,hjd->hd", p, values)
    return out, lse


def gradients(q, k, v, indices, d_out, d_lse=None, *, scale, value_dim=None, sinks=None, **lists):
    """The `Gradients` for the cotangents of `out` and `lse`, by their formulas."""
    is_mla = v is None
    q, k, v, sinks = _float64(q, k, v, value_dim, sinks)
    d_out = np.asarray(d_out).astype(np.float64)
    d_lse = np.zeros(q.shape[:3]) if d_lse is None else np.asarray(d_lse).astype(np.float64)
    dq, dk, dv, d_sinks = (np.zeros(x.shape) for x in (q, k, v, sinks))
    for b, i, rows in kept_rows(k, indices, **lists):
        keys, values = (_by_head(x[rows], q.shape[2]) for x in (k, v))
        s, lse, p = _softmax(q[b, i], keys, scale, sinks)
        delta = np.einsum("hd,hj,hjd->h", d_out[b, i], p, values)
        ds = p * (np.einsum("hd,hjd->hj", d_out[b, i], values) - delta[:, None])
        ds += d_lse[b, i, :, None] * np.exp(s - lse)
        dq[b, i] = scale * np.einsum("hj,hjd->hd", ds, keys)
        d_sinks -= delta * (1 - p.sum(1))
        for total, weights, vectors in ((dk, scale * ds, q[b, i]), (dv, p, d_out[b, i])):
            terms = np.einsum("hj,hd->jhd", weights, vectors)
            by_group = terms.reshape(len(terms), k.shape[2], -1, terms.shape[2])
            np.add.at(total, rows, by_group.sum(2))
    if is_mla:
        dk[..., : dv.shape[3]] += dv
    return Gradients(dq, dk, None if is_mla else dv, d_sinks)
