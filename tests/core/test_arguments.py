"""What every operator takes as an array, and JAX's modes under which valid input must work."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_ascend_ops as jao
from jax_ascend_ops import elewise
from jax_ascend_ops.core.inputs import as_array, as_integer, is_array_like
from jax_ascend_ops.testing.comparison import Tolerance
from tests.core.operators import for_each_operator, has_empty_array, numpy_arrays
from tests.core.test_transformations import results_and_gradients
from tests.support import CPU_KERNEL, assert_matches


class Parameter:
    """It holds an array as a Flax NNX parameter does."""

    def __init__(self, value):
        self.value = value

    def __jax_array__(self):
        return self.value


TABLE = np.float32([[1, 2], [3, 4], [5, 7]])
IDS, OFFSETS, ONES = np.int32([0, 2, 1]), np.int32([0, 2]), np.ones(3, np.float32)
# Public functions whose arguments are all arrays, and an example of those.
CALLS = {
    "embedding_bag": (
        lambda *arrays: jao.embedding_bag(*arrays[:3], mode="sum", per_sample_weights=arrays[3]),
        (TABLE, IDS, OFFSETS, ONES),
    ),
    "with_aux": (jao.embedding_bag_with_aux, (TABLE, IDS, OFFSETS)),
    "sparse_grad": (jao.embedding_bag_sparse_grad, (TABLE[:2], TABLE, IDS, OFFSETS)),
    "renorm": (jao.embedding_renorm, (TABLE, IDS, np.array(1, np.float32))),
    "tensor_equal": (jao.tensor_equal, (TABLE, TABLE)),
    "matmul": (jao.matmul, (TABLE, TABLE.T)),
    "sin": (elewise.sin, (TABLE,)),
    "cast": (elewise.cast, (TABLE,)),
    "muls": (elewise.muls, (TABLE, np.array(2, np.float32))),
    "add": (elewise.add, (TABLE, TABLE)),
    "less": (elewise.less, (TABLE, TABLE[0])),
    "quant_per_channel": (elewise.quant_per_channel, (TABLE, TABLE[0], np.int8([1, 2]))),
    "dynamic_quant": (elewise.dynamic_quant, (TABLE,)),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_object_that_holds_a_tracer_gives_the_same_program(name):
    function, arrays = CALLS[name]
    wrapped = jax.make_jaxpr(lambda *arrays: function(*map(Parameter, arrays)))(*arrays)
    assert str(wrapped) == str(jax.make_jaxpr(lambda *arrays: function(*arrays))(*arrays))


@pytest.mark.thorough
@pytest.mark.needs_package("flax")
def test_a_flax_parameter_is_trained_under_jit():
    from flax import nnx

    model = nnx.Embed(3, 2, rngs=nnx.Rngs(0))
    gradient = nnx.jit(nnx.grad(lambda m: jao.embedding_bag(m.embedding, [[0, 2]]).sum()))(model)
    assert_matches(gradient["embedding"][...], np.float32([[0.5, 0.5], [0, 0], [0.5, 0.5]]))


@pytest.mark.parametrize("name", CALLS)
def test_a_masked_array_is_refused_as_any_argument(name):
    function, arrays = CALLS[name]
    for i, array in enumerate(arrays):
        with pytest.raises(TypeError, match="is a masked array"):
            function(*arrays[:i], np.ma.masked_equal(array, 1), *arrays[i + 1 :])


def test_what_is_inside_a_list_counts():
    for masked in ([np.ma.masked_equal([1, 0], 0)], [[1, np.ma.masked]]):
        with pytest.raises(TypeError, match="x is a masked array"):
            as_array("x", masked)
    stack = jax.jit(lambda x: as_array("x", [[Parameter(x)], [x + 1]]))
    assert stack(1).tolist() == [[1], [2]]


def test_integer_attributes():
    values = [np.int16(1025), np.array(1025, np.uint64), Parameter(jnp.int32(1025))]
    assert [(type(n), n) for n in map(functools.partial(as_integer, "n"), values)] == [
        (int, 1025)
    ] * 3
    for wrong in (True, 1.0, None, "1", [1], 2**64, np.ma.masked_equal(1, 1)):
        with pytest.raises(TypeError, match=r"^n (must be an integer|is a masked array)"):
            as_integer("n", wrong)


def test_what_presents_itself_as_an_array():
    assert all(map(is_array_like, [TABLE, jnp.ones(1), Parameter(TABLE), memoryview(TABLE)]))
    assert not any(map(is_array_like, [1.0, [1.0], "1", b"1", None, np.ndarray, len]))


def _small_finite_cases(operator, implementation, cases):
    def is_small_and_finite(x):
        return x.size < 2**16 and np.isfinite(x.astype(np.float32)).all()

    if operator.transformed_like not in (None, "mul") or operator.reference_is_plain_jax:
        return []
    cases = [case for case in cases if all(map(is_small_and_finite, numpy_arrays(case)))]
    return [case for case in cases if not has_empty_array(case)]


@for_each_operator([None], _small_finite_cases, sample=1)
def test_jaxs_debugging_modes_find_nothing_in_valid_input(operator, case, implementation):
    function, arrays = results_and_gradients(case, implementation), numpy_arrays(case)
    error, (results, gradients) = jax.jit(checkify.checkify(function, checkify.all_checks))(*arrays)
    assert error.get() is None
    with jax.debug_nans(True), jax.disable_jit():
        op_by_op = function(*arrays)
    assert_matches(op_by_op[0], results, case.tolerance)
    assert_matches(op_by_op[1], gradients, case.gradient_tolerance)


def _float64_results(x, implementation):
    """Each function that takes float64, on values that float32 would round."""
    options = {"implementation": implementation}
    pool = functools.partial(jao.embedding_bag, indices=IDS, offsets=OFFSETS, **options)
    results = [pool(x), jax.grad(lambda x: (pool(x) ** 2).sum() / 2)(x)]
    results += [jao.embedding_bag_sparse_grad(x[:2], x, IDS, OFFSETS, mode="sum", **options)[1]]
    results += [jao.tensor_equal(x, x.round(), **options).astype(x.dtype)]
    if implementation != "pallas_cpu":
        results += [elewise.sin(x, **options), elewise.realdiv(x, 3, **options)]
        results += [elewise.cast(elewise.cast(x, np.int64, **options) << 40, x.dtype, **options)]
        results += [jao.embedding_renorm(x, [0], 1, norm_type=1, **options)[0]]
    return results


@pytest.mark.parametrize("implementation", [None, CPU_KERNEL])
def test_64_bit_mode_that_is_on_only_inside_a_jitted_function(implementation):
    @jax.jit
    def high_and_low_words(table):
        with jax.enable_x64(True):
            results = _float64_results(table.astype(jnp.float64) + 2.0**-40, implementation)
            return [y.reshape(-1).view(jnp.uint32) for y in results]

    x = np.float64(TABLE) + 2.0**-40
    mean = (x[0] + x[2]) / 2
    expected = [[mean, x[1]], [mean / 2, x[1], mean / 2], x[[0, 0, 1]], 0.0]
    expected += [np.sin(x), x / 3, TABLE * 2.0**40, x[0] / (x[0].sum() + 1e-7)]
    for words, y in zip(high_and_low_words(TABLE), expected, strict=False):
        got = np.asarray(words).view(np.float64)
        assert_matches(got, np.float64(y).reshape(-1), Tolerance(ulps=2))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: elewise.mul(x, x), 2 * TABLE),
        (lambda x: jao.embedding_bag(x, [[0, 1, 2]], mode="sum"), np.ones_like(TABLE)),
        (
            lambda x: jao.embedding_bag(x, [[0]] * 3, mode="sum", per_sample_weights=x[:, :1]),
            np.outer([TABLE[:, 0].sum(), 0, 0], [1, 1]) + np.outer([1] * 3, [TABLE[0].sum(), 0]),
        ),
    ],
    ids=["mul", "bag", "weighted bag"],
)
def test_the_gradient_of_a_jitted_function_with_a_64_bit_block(function, expected):
    @jax.jit
    def loss(x):
        with jax.enable_x64(True):
            return function(x.astype(jnp.float64)).sum().astype(jnp.float32)

    assert_matches(jax.grad(loss)(TABLE), np.float32(expected), Tolerance(ulps=2))
