"""EmbeddingBag's formulas as loops in float64 NumPy. They share no code with the library."""

import numpy as np


def kept_positions(indices, offsets, rows, include_last_offset=False, padding_idx=None):
    """For each bag, the range of its positions and a list of those that are not padding."""
    if indices.ndim == 2:
        bounds = [b * indices.shape[1] for b in range(indices.shape[0] + 1)]
    else:
        bounds = [*map(int, offsets)] + ([] if include_last_offset else [indices.size])
    padding = None if padding_idx is None else padding_idx % rows
    flat = indices.reshape(-1).tolist()
    spans = [range(bounds[b], bounds[b + 1]) for b in range(len(bounds) - 1)]
    return [(span, [j for j in span if flat[j] != padding]) for span in spans]


def forward(weight, indices, offsets=None, *, mode, per_sample_weights=None, **options):
    """(y, offset2bag, bag_size, max_indices), with y still in float64."""
    table, flat = np.asarray(weight, np.float64), indices.reshape(-1).astype(np.int64)
    weights = _weights_or_ones(per_sample_weights, flat.size)
    bags = kept_positions(indices, offsets, len(table), **options)
    y = np.zeros((len(bags), table.shape[1]))
    max_indices = np.full(y.shape, -1)
    offset2bag = np.full(flat.size, -1)
    for b, (span, kept) in enumerate(bags):
        offset2bag[span.start : span.stop] = b
        for j in kept:
            row = table[flat[j]]
            if mode == "max":
                is_greater = (row > y[b]) | (j == kept[0])
                y[b, is_greater], max_indices[b, is_greater] = row[is_greater], flat[j]
            else:
                y[b] += weights[j] * row
        if mode == "mean" and kept:
            y[b] /= len(kept)
    sizes = [len(kept) for _, kept in bags]
    sizes += [0] * (indices.ndim == 1 and options.get("include_last_offset", False))
    return y, offset2bag, np.array(sizes, int), max_indices if mode == "max" else np.zeros(0, int)


def gradients(
    cotangent,
    weight,
    indices,
    offsets=None,
    *,
    mode,
    per_sample_weights=None,
    scale_grad_by_freq=False,
    **options,
):
    """The gradients of `weight` and `per_sample_weights`, in float64."""
    table, g = np.asarray(weight, np.float64), np.asarray(cotangent, np.float64)
    flat = indices.reshape(-1)
    weights = _weights_or_ones(per_sample_weights, flat.size)
    max_indices = forward(weight, indices, offsets, mode=mode, **options)[3]
    d_table, d_weights, frequencies = (
        np.zeros_like(table),
        np.zeros(flat.size),
        np.zeros(len(table)),
    )
    for b, (_, kept) in enumerate(kept_positions(indices, offsets, len(table), **options)):
        if mode == "max" and kept:
            d_table[max_indices[b], np.arange(table.shape[1])] += g[b]
        for j in kept:
            frequencies[flat[j]] += 1
            d_weights[j] = g[b] @ table[flat[j]]
            if mode != "max":
                d_table[flat[j]] += g[b] * (weights[j] if mode == "sum" else 1 / len(kept))
    if scale_grad_by_freq:
        d_table /= np.maximum(frequencies, 1)[:, None]
    return d_table, d_weights.reshape(indices.shape)


def _weights_or_ones(per_sample_weights, size):
    if per_sample_weights is None:
        return np.ones(size)
    return np.asarray(per_sample_weights, np.float64).reshape(-1)
