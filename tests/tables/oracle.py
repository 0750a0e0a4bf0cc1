"""Lookups and optimisers as loops in float64 NumPy. They share no code with the library."""

import numpy as np


def terms(tables, feature_table_map, indices, offsets, mode="sum", per_sample_weights=None):
    """Yields (sample, columns of y, table, row, factor) for each index that is not negative."""
    samples, column = (len(offsets) - 1) // len(feature_table_map), 0
    for feature, table in enumerate(feature_table_map):
        columns = slice(column, column + tables[table].shape[1])
        for sample in range(samples):
            bag = feature * samples + sample
            kept = [j for j in range(offsets[bag], offsets[bag + 1]) if indices[j] >= 0]
            for j in kept:
                weight = 1.0 if per_sample_weights is None else float(per_sample_weights[j])
                yield (
                    sample,
                    columns,
                    table,
                    indices[j],
                    1 / len(kept) if mode == "mean" else weight,
                )
        column = columns.stop


def lookup(tables, feature_table_map, indices, offsets, **options):
    samples = (len(offsets) - 1) // len(feature_table_map)
    y = np.zeros((samples, sum(tables[t].shape[1] for t in feature_table_map)))
    for b, columns, t, row, factor in terms(tables, feature_table_map, indices, offsets, **options):
        y[b, columns] += factor * np.asarray(tables[t][row], np.float64)
    return y


def gradients(tables, feature_table_map, cotangent, indices, offsets, **options):
    """For each table, a dict from each touched row to its gradient."""
    found, cotangent = [{} for _ in tables], np.asarray(cotangent, np.float64)
    for b, columns, t, row, factor in terms(tables, feature_table_map, indices, offsets, **options):
        found[t][row] = found[t].get(row, 0) + factor * cotangent[b, columns]
    return found


def dense(tables, by_row):
    """The result of `gradients`, as arrays."""
    arrays = [np.zeros(table.shape) for table in tables]
    for array, rows in zip(arrays, by_row, strict=True):
        for row, g in rows.items():
            array[row] = g
    return arrays


def sgd(w, g, state, step, rate):
    return w - rate * g


def adagrad(w, g, state, step, rate, eps=1e-8):
    state["accumulator"] = state.get("accumulator", 0) + g**2
    return w - rate * g / (np.sqrt(state["accumulator"]) + eps)


def rowwise_adagrad(w, g, state, step, rate, eps=1e-8, weight_decay=0.0, decoupled=False):
    seen = g if decoupled else g + weight_decay * w
    state["accumulator"] = state.get("accumulator", 0) + np.mean(seen**2)
    mu = rate / (np.sqrt(state["accumulator"]) + eps)
    return (1 - (rate if decoupled else mu) * weight_decay) * w - mu * g


def adam(
    w,
    g,
    state,
    step,
    rate,
    b1=0.9,
    b2=0.999,
    eps=1e-8,
    weight_decay=0.0,
    rowwise=False,
    count_per_row=False,
):
    state["m"] = b1 * state.get("m", 0) + (1 - b1) * g
    state["v"] = b2 * state.get("v", 0) + (1 - b2) * (np.mean(g**2) if rowwise else g**2)
    state["n"] = state.get("n", 0) + 1
    n = state["n"] if count_per_row else step
    m, v = state["m"] / (1 - b1**n), state["v"] / (1 - b2**n)
    return w - rate * (m / (np.sqrt(v) + eps) + weight_decay * w)


class Trainer:
    """Tables in their own dtypes, and for each touched row a dict of its state in float64."""

    def __init__(self, tables, rule, rate, **hyperparameters):
        self.tables, self.state = [np.array(x) for x in tables], [{} for _ in tables]
        self.rule, self.rate, self.hyperparameters = globals()[rule], rate, hyperparameters
        self.steps = 0

    def apply(self, by_row):
        rate = self.rate(self.steps) if callable(self.rate) else self.rate
        self.steps += 1
        for table, state, rows in zip(self.tables, self.state, by_row, strict=True):
            for row, g in rows.items():
                w, own = table[row].astype(np.float64), state.setdefault(row, {})
                table[row] = self.rule(w, g, own, self.steps, rate, **self.hyperparameters)

    def slot(self, table, name, shape):
        array = np.zeros(shape)
        for row, state in self.state[table].items():
            array[row] = state[name]
        return array
