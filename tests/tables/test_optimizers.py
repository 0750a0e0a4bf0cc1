"""The optimisers against float64 NumPy, and the arithmetic of sparse gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.testing.comparison import Tolerance
from tests.sampling import sample_product
from tests.support import CPU_KERNEL, GPU_KERNELS, XLA_AND_CPU, assert_matches, thorough, tiled
from tests.tables import oracle
from tests.tables.support import (
    ALIKE,
    CLOSE,
    MIXED,
    Model,
    assert_trained_like,
    densify,
    weights_for,
)

# With the usual ε, a gradient that nearly cancels would magnify the rounding of its sum.
EPS = {"eps": 0.01}
RULES = {
    "sgd": ("sgd", {}),
    "adagrad": ("adagrad", EPS),
    "rowwise": ("rowwise_adagrad", {}),
    "rowwise, L2": ("rowwise_adagrad", {"weight_decay": 0.3}),
    "rowwise, decoupled": ("rowwise_adagrad", {"weight_decay": 0.3, "decoupled": True}),
    "adam": ("adam", EPS | {"weight_decay": 0.3}),
    "adam, rowwise, own count": ("adam", {"b1": 0.5, "rowwise": True, "count_per_row": True}),
}


def optimizer_and_oracle(model, name, rate=0.25):
    rule, hyperparameters = RULES[name]
    trainer = oracle.Trainer(model.arrays(), rule, rate, **hyperparameters)
    return getattr(jao.optim, rule)(rate, **hyperparameters), trainer


def assert_trains_correctly(model, name, implementation, tolerance=CLOSE, *, length=3, **options):
    """Three steps, so that some rows are touched again and some are left out."""
    (optimizer, trainer), tables = optimizer_and_oracle(model, name), model.make()
    state, skips = optimizer.init(tables), options.get("mode") == "mean"
    for seed in range(3):
        batch = model.batch(seed, length=length, lowest=-skips)
        if not skips:
            options["per_sample_weights"] = weights_for(batch[1])
        tables, state = optimizer.step(
            tables, state, *batch, **options, skip_negative=skips, implementation=implementation
        )
        trainer.apply(model.gradients(*batch, **options))
    assert_trained_like(tables, state, trainer, tolerance)


@pytest.mark.parametrize("implementation", [thorough("reference"), thorough("xla"), CPU_KERNEL])
@pytest.mark.parametrize(
    "name", [name if name in ("rowwise", "adam") else thorough(name) for name in RULES]
)
def test_each_rule(name, implementation):
    assert_trains_correctly(ALIKE, name, implementation)


@pytest.mark.parametrize("implementation", GPU_KERNELS)
@pytest.mark.usefixtures("no_races")
@pytest.mark.thorough
def test_the_gpu_gradient_kernel_feeds_the_update(implementation):
    assert_trains_correctly(Model(((7, 16, "f4"),), (0, 0)), "adam", implementation, length=2)


@pytest.mark.parametrize("implementation", XLA_AND_CPU)
@pytest.mark.thorough
def test_mixed_tables_with_means_and_padding(implementation):
    assert_trains_correctly(MIXED, "adagrad", implementation, mode="mean")


@sample_product(1, width=[1, 13, 40, 100], name=["rowwise, L2", "adam", "adam, rowwise, own count"])
@pytest.mark.cpu_kernels
@pytest.mark.thorough
def test_the_cpu_kernel_with_small_tiles_and_blocks(width, name):
    knobs = {"columns": 16, "rows_per_block": 3, "positions_per_block": 7, "digit_bits": 2}
    request = tiled("pallas_cpu", **knobs, compensate_every=4, threads=3)
    model = Model(((3, width, "f4"), (40, width, "f4")), (0, 1, 0))
    assert_trains_correctly(model, name, request, length=9)


@pytest.mark.parametrize("implementation", XLA_AND_CPU)
@pytest.mark.usefixtures("x64")
@pytest.mark.thorough
def test_float64_tables_train_in_float64(implementation):
    model = Model(((9, 5, "f8"),), (0, 0))
    assert_trains_correctly(model, "adam", implementation, Tolerance(absolute=1e-13), mode="mean")


@pytest.mark.parametrize("implementation", XLA_AND_CPU)
@pytest.mark.thorough
def test_a_named_row_decays_without_a_gradient_and_no_other_does(implementation):
    table = np.float32([[2], [-0.0], [np.nan], [1e-42], [4]])
    tables, optimizer = (
        jao.EmbeddingTables.from_arrays([table]),
        jao.optim.adam(1, eps=0, weight_decay=0.5),
    )
    batch = np.zeros((1, 1)), [0, 4], [0, 1]
    tables, _ = optimizer.step(
        tables, optimizer.init(tables), *batch, implementation=implementation
    )
    table[0] = 1
    assert np.asarray(tables.to_arrays()[0]).tobytes() == table.tobytes()


@pytest.mark.parametrize("implementation", XLA_AND_CPU)
@pytest.mark.thorough
def test_an_eps_that_is_flushed_to_zero_gives_no_nan(implementation):
    tables = jao.EmbeddingTables.from_arrays([np.ones((1, 2), np.float32)])
    optimizer, batch = jao.optim.adagrad(0.25, eps=1e-40), (np.float32([[0, 2]]), [0], [0, 1])
    tables, _ = optimizer.step(
        tables, optimizer.init(tables), *batch, implementation=implementation
    )
    assert tables.to_arrays()[0].tolist() == [[1, 0.75]]


def test_a_schedule_gets_the_number_of_steps_done():
    optimizer, trainer = optimizer_and_oracle(ALIKE, "sgd", lambda steps: 0.5**steps)
    tables, batch = ALIKE.make(), ALIKE.batch()
    state = optimizer.init(tables)
    for _ in range(3):
        tables, state = optimizer.step(tables, state, *batch)
        trainer.apply(ALIKE.gradients(*batch))
    assert_trained_like(tables, state, trainer)


@pytest.mark.thorough
def test_steps_in_a_scan_with_a_traced_rate():
    batches = [ALIKE.batch(seed) for seed in range(3)]

    @jax.jit
    def train(tables, rate, batches):
        optimizer = jao.optim.rowwise_adagrad(rate)
        start = tables, optimizer.init(tables)
        return jax.lax.scan(lambda old, x: (optimizer.step(*old, *x), None), start, batches)[0]

    trainer = oracle.Trainer(ALIKE.arrays(), "rowwise_adagrad", 0.25)
    for batch in batches:
        trainer.apply(ALIKE.gradients(*batch))
    stacked = tuple(map(np.stack, zip(*batches, strict=True)))
    assert_trained_like(*train(ALIKE.make(), 0.25, stacked), trainer)


@pytest.mark.parametrize("implementation", [thorough("xla"), CPU_KERNEL])
def test_gradients_are_accumulated_and_clipped(implementation):
    (optimizer, trainer), tables = optimizer_and_oracle(ALIKE, "adagrad"), ALIKE.make()
    batches = [ALIKE.batch(seed) for seed in range(2)]
    grad = sum(tables.sparse_grad(*batch) for batch in batches)
    by_row = [
        {row: a.get(row, 0) + b.get(row, 0) for row in a | b}
        for a, b in zip(*(ALIKE.gradients(*batch) for batch in batches), strict=True)
    ]
    norm = np.sqrt(sum((g**2).sum() for rows in by_row for g in rows.values()))
    assert_matches(grad.norm(), np.float32(norm), CLOSE)
    clipped = np.float32(3) * grad / grad.norm()
    trained = optimizer.apply(
        tables, optimizer.init(tables), clipped, implementation=implementation
    )
    trainer.apply([{row: 3 * g / norm for row, g in rows.items()} for rows in by_row])
    assert_trained_like(*trained, trainer)


@pytest.mark.parametrize("implementation", XLA_AND_CPU)
@pytest.mark.thorough
def test_sum_merges_the_gradients_that_a_scan_stacks(implementation):
    tables, batches = ALIKE.make(), [ALIKE.batch(seed) for seed in range(3)]
    stacked = tuple(map(np.stack, zip(*batches, strict=True)))
    grads = jax.lax.map(lambda batch: tables.sparse_grad(*batch), stacked)
    each = [oracle.dense(ALIKE.arrays(), ALIKE.gradients(*batch)) for batch in batches]
    expected = [np.float32(sum(arrays)) for arrays in zip(*each, strict=True)]
    assert_matches(densify(grads.sum(implementation=implementation), tables), expected, CLOSE)
    for misuse in (grads.norm, lambda: grads + grads, lambda: grads.of_table(0)):
        with pytest.raises(ValueError, match=r"merge them with grad.sum\(\)"):
            misuse()


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e30, np.inf, np.nan])
def test_the_norm_neither_overflows_nor_underflows(size):
    tables = jao.EmbeddingTables.from_arrays([np.zeros((3, 2), np.float32)])
    grad = tables.sparse_grad(np.float32([[3, 4]]), [1, 2], [0, 1]) * size
    assert_matches(grad.norm(), np.float32(5 * size), Tolerance(ulps=2))


def step_down(dtype, start, change, key, implementation, steps=1):
    """Subtracts `change` from every element of a table that is full of `start`."""
    tables = jao.EmbeddingTables.from_arrays([np.full((400, 100), start, dtype)])
    optimizer, batch = jao.optim.sgd(1), (np.full((1, 100), change), np.arange(400), [0, 400])
    state = optimizer.init(tables)
    for _ in range(steps):
        tables, state = optimizer.step(
            tables, state, *batch, key=key, implementation=implementation
        )
    return np.asarray(tables.to_arrays()[0]).astype(np.float64)


@pytest.mark.parametrize("implementation", [thorough("xla"), CPU_KERNEL])
@pytest.mark.parametrize("dtype", [np.float16, thorough(jnp.bfloat16)])
def test_stochastic_rounding_is_unbiased(dtype, implementation):
    key, unit = jax.random.key(1), 2.0 ** -jnp.finfo(dtype).nmant
    subnormal = [(2.0**-22, 2.0**-24), (-(2.0**-22), 2.0**-24)] * (dtype == np.float16)
    for start, spacing in [(1.5, unit), (-3, 2 * unit), *subnormal]:
        moves = (start - step_down(dtype, start, spacing / 4, key, implementation)) / spacing
        assert set(np.unique(moves)) == {0, 1}
        assert abs(moves.mean() - 0.25) < 0.01  # 4.6 standard deviations
        # Rows, and columns, draw independently.
        assert 0.035 < moves.mean(1).std() < 0.052 and 0.015 < moves.mean(0).std() < 0.029
    twice = (1.5 - step_down(dtype, 1.5, unit / 4, key, implementation, steps=2)) / unit
    assert abs((twice == 2).mean() - 1 / 16) < 0.006  # So do steps.
    for special in (np.inf, -np.inf, np.nan):
        result = step_down(dtype, special, 1.0, key, implementation)
        assert_matches(result, np.full(result.shape, special))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.cpu_kernels
@pytest.mark.thorough
def test_only_the_key_decides_how_a_value_is_rounded(dtype):
    def run(key, implementation):
        return step_down(dtype, 1.5, 2**-12, key, implementation)

    expected = run(jax.random.key(1), "reference")
    for implementation in ("xla", tiled("pallas_cpu", columns=48, rows_per_block=7)):
        assert_matches(run(jax.random.PRNGKey(1), implementation), expected)
    assert (run(jax.random.key(2), "xla") != expected).any()
    assert (run(None, "xla") == 1.5).all()
