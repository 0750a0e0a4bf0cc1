"""Which arguments the bag functions accept, and the errors that they raise for the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao

TABLE = np.arange(10, dtype=np.float32).reshape(5, 2)
GOOD = {"weight": TABLE, "indices": np.array([0, 1, 4]), "offsets": np.array([0, 2]), "mode": "sum"}
ONES = np.ones(3, np.float32)

BAD = [
    ({"weight": GOOD["indices"], "indices": TABLE}, TypeError, "look swapped"),
    ({"weight": TABLE.astype(int)}, TypeError, "weight must be float32.*got int64"),
    ({"weight": TABLE[0]}, ValueError, r"weight must have 2 axes; got \(2,\)"),
    ({"weight": jax.random.key(0)}, TypeError, "weight must be an array of numbers; got dtype key"),
    ({"weight": None}, TypeError, "weight must be an array"),
    ({"indices": [[0, 1], [2]]}, TypeError, "indices must be an array"),
    ({"indices": ONES}, TypeError, "indices must have an integer dtype; got float32"),
    ({"indices": ONES.astype(bool)}, TypeError, "indices must have an integer dtype; got bool"),
    ({"indices": np.zeros((1, 1, 1), int)}, ValueError, "offsets must be None"),
    ({"indices": 1}, ValueError, "indices must have 1 or more axes"),
    ({"skip_negative": None}, TypeError, "skip_negative must be True or False"),
    ({"indices": [0, 5, 1]}, ValueError, r"indices\[1\] is 5.*\[0, 5\)"),
    ({"indices": jnp.array([[0, 1], [-1, 2]])}, ValueError, r"\[1, 0\] is -1.*skip_negative=True"),
    ({"indices": np.array([0, 1, 2**32])}, ValueError, r"indices\[2\] is 4294967296"),
    ({"indices": np.uint64([0, 1, 2**64 - 1])}, ValueError, "is 18446744073709551615"),
    ({"offsets": None}, ValueError, "1-D indices need offsets"),
    ({"offsets": [[0]]}, ValueError, "offsets must have 1 ax"),
    ({"offsets": [0.0]}, TypeError, "offsets must have an integer dtype"),
    ({"offsets": [1, 2]}, ValueError, r"offsets\[0\] must be 0; got 1"),
    ({"offsets": np.uint8([0, 2, 1])}, ValueError, r"offsets\[2\] is 1, after 2"),
    ({"offsets": [0, 2**32 + 1]}, ValueError, "must not exceed the number of indices, 3"),
    ({"offsets": [], "include_last_offset": True}, ValueError, "at least one entry"),
    ({"mode": "avg"}, ValueError, "mode must be 'sum', 'mean' or 'max'; got 'avg'"),
    ({"padding_idx": 5}, ValueError, r"padding_idx must be None or in \[-5, 5\); got 5"),
    ({"padding_idx": -6}, ValueError, "padding_idx"),
    ({"padding_idx": 1.0}, TypeError, "padding_idx must be an integer"),
    ({"include_last_offset": "no"}, TypeError, "include_last_offset must be True or False"),
    ({"per_sample_weights": ONES, "mode": "max"}, ValueError, "needs mode='sum'"),
    ({"per_sample_weights": ONES[:, None]}, ValueError, "the shape of indices"),
    ({"per_sample_weights": ONES.astype(int)}, TypeError, "per_sample_weights must be float32"),
    ({"implementation": "cuda"}, ValueError, "implementation must be None or one of"),
]


def sparse_grad(**arguments):
    return jao.embedding_bag_sparse_grad(np.ones((2, 2), np.float32), **arguments)


@pytest.mark.parametrize("function", [jao.embedding_bag, jao.embedding_bag_with_aux, sparse_grad])
@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_argument(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**(GOOD | change))


def test_bad_cotangent():
    with pytest.raises(ValueError, match=r"the shape of y, \(2, 2\); got \(3, 2\)"):
        jao.embedding_bag_sparse_grad(np.ones((3, 2)), **GOOD)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": [5]}, "outside the table"),
        ({"max_norm": -1}, "max_norm must be 0 or more"),
        ({"max_norm": np.nan}, "max_norm must be 0 or more"),
        ({"max_norm": [1, 2]}, "max_norm must be a real scalar"),
        ({"norm_type": 0}, "norm_type must be a positive"),
    ],
)
def test_bad_renorm_argument(change, message):
    with pytest.raises(ValueError, match=message):
        jao.embedding_renorm(**({"weight": TABLE, "indices": [0], "max_norm": 1} | change))


def test_concrete_values_are_checked_inside_a_trace_too():
    with pytest.raises(ValueError, match="outside the table"):
        jax.jit(lambda table: jao.embedding_bag(table, [[7]]))(TABLE)


def test_indices_after_the_final_offset_may_be_anything():
    y = jao.embedding_bag(TABLE, [1, -1, 2**40], [0, 1], include_last_offset=True)
    assert y.tolist() == [[2, 3]]


def test_64_bit_constants_do_not_wrap_when_the_offsets_are_traced():
    def bag(offsets):
        return jao.embedding_bag(TABLE, np.array([1, 2**32]), offsets, include_last_offset=True)

    np.testing.assert_array_equal(jax.jit(bag)(np.int32([0, 1, 2])), [[2, 3], [np.nan] * 2])


def test_2d_indices_ignore_offsets_and_include_last_offset():
    y = jao.embedding_bag(TABLE, [[0, 1], [4, 4]], [9, 3], include_last_offset=True)
    assert y.tolist() == [[1, 2], [8, 9]]


def test_numpy_defaults_and_foreign_byte_order():
    y = jao.embedding_bag(TABLE.astype(">f8"), np.array([[4]], ">i8"), padding_idx=np.int64(0))
    assert (y.dtype, y.tolist()) == (np.float32, [[8, 9]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cotangent": (2,)}, "cotangent must have 2 axes"),
        ({"offsets": (0,), "include_last_offset": True}, "at least one entry"),
    ],
)
def test_infer_shapes_applies_the_same_checks(change, message):
    given = {"weight": (5, 2), "indices": (3,), "offsets": (2,), "mode": "sum"}
    given |= {"cotangent": (-1, 2), "per_sample_weights": (-2,)}
    assert jao.infer_shapes("embedding_bag_sparse_grad", **given) == {
        "rows": (3,),
        "values": (3, 2),
    }
    with pytest.raises(ValueError, match=message):
        jao.infer_shapes("embedding_bag_sparse_grad", **given | change)
