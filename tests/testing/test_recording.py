"""`jao.testing.record` and `replay`."""

import collections
import dataclasses
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops import testing
from tests.support import ROOT

X = np.float32([1, -2, 3])


class Pair(NamedTuple):
    first: object
    second: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    values: np.ndarray
    factor: int = dataclasses.field(metadata={"static": True})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "call.npz"


def round_trip(path, /, *args, like=None, **kwargs):
    """The arguments as `replay` passes them on."""
    calls = []

    def fn(*args, **kwargs):
        calls.append((args, kwargs))
        return 0

    testing.record(path, fn, *args, **kwargs)
    assert testing.replay(path, fn, like=like)
    return calls[1]


def test_replay_finds_results_that_differ(path):
    def fn(x, *, power, error=0):
        return {"y": x**power + error, "rest": [x > 0, 7]}

    testing.record(str(path), fn, X, power=2)
    assert testing.replay(path, lambda x, power: {"y": np.float32([1, 4, 9]), "rest": (x > 0, 7)})
    mine = {"off": lambda x, power: fn(x, power=power, error=0.01)}
    report = testing.replay(path, fn, implementations=mine)
    assert "result['y']: 3 of 3 elements differ" in report.outcomes["off"].detail
    assert testing.replay(path, mine["off"], tolerance=1e-2)
    assert "got ['result']" in repr(testing.replay(path, lambda x, power: x**power))
    assert not testing.replay(path, lambda: None)


def test_names_replace_the_recorded_implementation(path):
    table, bags = np.float32([[1, 2], [3, 4]]), [[0, 1]]
    testing.record(path, jao.embedding_bag, table, bags, implementation="reference")
    assert testing.replay(path, jao.embedding_bag, implementations="xla")
    assert not testing.replay(path, jao.embedding_bag, implementations="interpret_tpu")


def test_arrays_keep_their_types_and_bits(path):
    every_byte = np.arange(256, dtype=np.uint8)
    dtypes = jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e8m0fnu, np.float64, np.int64
    arrays = [every_byte.view(dtype).reshape(2, -1).T for dtype in dtypes]
    arrays += [jnp.asarray(arrays[0]), np.float16(3), np.array(True), np.zeros((0, 3), np.int32)]
    arrays += [jnp.full((2, 3), 0.5), jnp.asarray(3), jnp.int4([-3, 2])]
    for actual, expected in zip(round_trip(path, *arrays)[0], arrays, strict=True):
        assert type(actual) is type(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert getattr(actual, "weak_type", None) == getattr(expected, "weak_type", None)
        assert actual.tobytes() == expected.tobytes()
    assert {x.dtype.kind for x in np.load(path, allow_pickle=False).values()} <= set("biuf")


def test_other_arguments_come_back_as_they_were(path):
    args = ({2: [1, 2.0], 1: (None, "é", True)}, Pair(2**70, {(1, 2): -np.inf}), 1j)
    actual, kwargs = round_trip(path, *args, dtype=jnp.bfloat16, path=np.int8, fn="sum")
    assert (actual, type(actual[1])) == (args, Pair)
    assert [type(x) for x in jax.tree.leaves(actual)] == [type(x) for x in jax.tree.leaves(args)]
    assert kwargs == {"dtype": jnp.bfloat16, "path": np.int8, "fn": "sum"}
    assert kwargs["dtype"] is jnp.bfloat16 and kwargs["path"] is np.int8
    (unknown,), _ = round_trip(path, collections.namedtuple("Local", "a b")(1, 2))
    assert (unknown.a, unknown.b) == (1, 2)


def test_random_keys_are_arguments_and_results(path):
    testing.record(path, jax.random.split, jax.random.key(5, impl="rbg"))
    assert testing.replay(path, jax.random.split)
    assert not testing.replay(path, lambda key: jax.random.split(key)[::-1])


def test_custom_pytrees_take_their_structure_from_examples(path):
    like = {"b": Scaled(0, 2), "a": Scaled(0, 3)}
    (actual,), _ = round_trip(path, {"b": Scaled(X, 2), "a": Scaled(-X, 3)}, like=like)
    assert (actual["b"].factor, actual["b"].values.tolist()) == (2, [1, -2, 3])
    assert (actual["a"].factor, actual["a"].values.tolist()) == (3, [-1, 2, -3])
    with pytest.raises(ValueError, match=r"type Scaled with 1 leaves, so `like` must.*got none"):
        testing.replay(path, lambda tree: 0)


def test_a_donated_cache_is_recorded_as_it_was_before_the_call(path):
    cache, x = jao.IndexerCache.empty(2, 4, 32), np.ones((1, 32), np.float32)
    testing.record(path, jao.IndexerCache.write, cache, x, np.int32([3]), donate=True)
    assert testing.replay(path, jao.IndexerCache.write, like=cache)
    assert not testing.replay(path, lambda cache, *_, donate: cache, like=cache)


def test_64_bit_jax_arrays_are_not_narrowed(path):
    with jax.enable_x64(True):
        testing.record(path, lambda x: 0, jnp.float64(1))
    with pytest.raises(ValueError, match="float64 JAX array, so it needs JAX's 64-bit mode"):
        testing.replay(path, lambda x: 0)


def test_what_cannot_be_recorded_leaves_no_file(tmp_path, path):
    with pytest.raises(FileNotFoundError, match="missing"):
        testing.record(tmp_path / "missing/call.npz", pytest.fail)
    with pytest.raises(TypeError, match=r"kwargs\['options'\]\[1\] must be .* got function"):
        testing.record(path, pytest.fail, options=[1, lambda: 0])
    with pytest.raises(TypeError, match=r"result\[1\] must be an array of numbers"):
        testing.record(path, lambda: (X, "text"))
    with pytest.raises(ValueError, match="nothing to record"):
        testing.record(path, lambda: None)
    assert not list(tmp_path.iterdir())


def with_header(change):
    """A function that applies `change` to a file's header."""

    def rewrite(path):
        entries = dict(np.load(path))
        header = json.loads(entries["header"].tobytes())
        change(header)
        np.savez(path, **entries | {"header": np.frombuffer(json.dumps(header).encode(), "u1")})

    return rewrite


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "truncated or damaged"),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(X.tobytes(), bytes(12))),
            "damaged",
        ),
        (lambda path: path.write_text("{}"), "not written by jao.testing.record"),
        (
            lambda path: path.write_bytes((ROOT / "tests/data/check_v1.npz").read_bytes()),
            "not writ",
        ),
        (with_header(lambda header: header.update(version=2)), "this release reads up to 1"),
        (with_header(lambda header: header["fields"].pop("args")), "is damaged"),
        (with_header(lambda header: header["fields"]["args"].update(kind="set")), "is damaged"),
        (with_header(lambda header: header["fields"].update(results={})), "holds no results"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_an_unusable_file_gets_a_clear_error(path, damage, message):
    testing.record(path, np.negative, X)
    damage(path)
    with pytest.raises(ValueError, match=message):
        testing.replay(path, np.negative)


def test_a_stored_recording_of_version_1_replays():
    def fn(x, options, dtype):
        assert (x.dtype, x.tolist(), dtype) == (jnp.bfloat16, [1, -2, 3], jnp.float16)
        assert options == {"factor": 2, "terms": (0.5, None)}
        return {"y": np.float16([2.5, -3.5, 6.5])}

    assert testing.replay(ROOT / "tests/data/recording_v1.npz", fn, tolerance=0)
