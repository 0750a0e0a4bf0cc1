"""Caches that an earlier release stored must still open.

The samples were written by commit 2d6e241 under Python 3.11, jax 0.10.2 and orbax-checkpoint
0.12.13, from this dict:

    caches = {
        name: jao.IndexerCache.empty(2, 2, 128, **options).write(KEYS, SLOTS)
        for name, options in SAMPLES.items()
    }

- indexer_caches_v1.pickle is `pickle.dumps(caches, protocol=4)`.
- indexer_caches_v1.orbax.zip is the folder of `StandardCheckpointer().save(folder, caches)`. Its
  commit_success.txt held only the folder's path, and has been emptied.
- indexer_caches_v1.npz has each cache's `to_arrays()`, with FP8 and E8M0 viewed as uint8, and its
  `to_vllm()` where the format has one.

Two were written later, under the same versions:

- indexer_cache_saved_v1.npz is `save` of two `CEIL_SAMPLE` caches in a stack: one written as above,
  and an empty one.
- indexer_export_v2.bin is `export_write(CEIL_SAMPLE)`.

Never regenerate them: they stand for files that users hold.
"""

import json
import pickle
import re
import zipfile

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.indexer import oracle
from tests.support import ROOT, assert_matches, on_cpu_only, spec

DATA = ROOT / "tests" / "data"
KEYS = np.float32((np.arange(3 * 128).reshape(3, 128) * 37 % 101 - 50) / 8 * [[1], [2**-6], [48]])
SLOTS = [3, 0, 2]
SAMPLES = {
    "mode0_e4m3": {"quant_mode": 0, "element_format": "e4m3"},
    "mode0_e5m2": {"quant_mode": 0, "element_format": "e5m2"},
    "mode1_e4m3": {"quant_mode": 1, "element_format": "e4m3"},
    "mode1_e4m3_unrounded": {"quant_mode": 1, "element_format": "e4m3", "round_scale": False},
    "mode1_e5m2": {"quant_mode": 1, "element_format": "e5m2"},
    "mode1_hifloat8": {"quant_mode": 1, "element_format": "hifloat8"},
    "mode2_hifloat8": {"quant_mode": 2, "element_format": "hifloat8", "x_scale": 0.75},
    "mode3_e2m1": {"quant_mode": 3, "element_format": "e2m1"},
    "mode3_e1m2": {"quant_mode": 3, "element_format": "e1m2"},
}
CEIL_SAMPLE = {"quant_mode": 3, "element_format": "e1m2", "ceil_scale": True}
VLLM_SAMPLES = ["mode1_e4m3", "mode1_e4m3_unrounded", "mode3_e2m1"]


def expected_contents(quant_mode, element_format, x_scale=1.0, **options):
    """The codes, the scales and the float32 keys of all four slots."""
    new_codes, new_scales = oracle.quantise(
        KEYS, quant_mode, element_format, x_scale=x_scale, **options
    )
    new_scales = np.zeros((3, 1), np.float32) if new_scales is None else new_scales
    codes, scales = (np.zeros((4, x.shape[1]), x.dtype) for x in (new_codes, new_scales))
    codes[SLOTS], scales[SLOTS] = new_codes, new_scales
    keys = oracle.dequantise(codes, scales, quant_mode, element_format, x_scale)
    return codes, scales, keys.astype(np.float32)


def empty_cache(name):
    return jax.eval_shape(lambda: jao.IndexerCache.empty(2, 2, 128, **SAMPLES[name]))


def assert_is_sample(cache, name):
    codes, scales, keys = expected_contents(**SAMPLES[name])
    assert jax.tree.structure(cache) == jax.tree.structure(empty_cache(name))  # the whole format
    assert_matches(jax.tree.leaves(cache), [codes, scales])
    assert_matches(cache.read(np.arange(4)), keys)


@pytest.fixture(scope="module")
def stored_arrays():
    with np.load(DATA / "indexer_caches_v1.npz") as archive:
        return dict(archive)


@pytest.fixture(scope="module")
def unpickled():
    return pickle.loads((DATA / "indexer_caches_v1.pickle").read_bytes())


def test_a_released_pickle_opens(unpickled):
    assert unpickled.keys() == SAMPLES.keys()
    for name, cache in unpickled.items():
        assert_is_sample(cache, name)


def test_a_released_pickle_has_the_attributes_that_came_later(unpickled):
    cache = unpickled["mode3_e2m1"]
    assert (cache.round_scale, cache.x_scale, cache.ceil_scale) == (True, 1, False)
    assert unpickled["mode2_hifloat8"].x_scale == 0.75


def test_a_pickle_keeps_ceil_scale():
    assert pickle.loads(pickle.dumps(jao.IndexerCache.empty(2, 2, 128, **CEIL_SAMPLE))).ceil_scale


def test_a_released_file_opens():
    cache = jao.IndexerCache.load(DATA / "indexer_cache_saved_v1.npz")
    assert {name: getattr(cache, name) for name in CEIL_SAMPLE} == CEIL_SAMPLE
    assert (cache.num_blocks, cache.block_size, cache.head_dim) == (2, 2, 128)
    expected = [np.stack([x, 0 * x]) for x in expected_contents(**CEIL_SAMPLE)[:2]]
    assert_matches(jax.tree.leaves(cache), expected)


def export_write(options):
    cache = jax.eval_shape(lambda: jao.IndexerCache.empty(2, 2, 128, **options))
    export = jax.export.export(jax.jit(jao.IndexerCache.write), platforms=["cpu"])
    return bytes(export(cache, spec(KEYS.shape), spec((3,), np.int32)).serialize())


@on_cpu_only
def test_a_released_export_with_ceil_scale_opens():
    loaded = jax.export.deserialize(bytearray((DATA / "indexer_export_v2.bin").read_bytes()))
    cache = loaded.call(jao.IndexerCache.empty(2, 2, 128, **CEIL_SAMPLE), KEYS, np.int32(SLOTS))
    assert cache.ceil_scale
    assert_matches(jax.tree.leaves(cache), list(expected_contents(**CEIL_SAMPLE)[:2]))


@pytest.mark.parametrize(
    ("ceil_scale", "fields"), [(False, {"version": 1}), (True, {"version": 2, "ceil_scale": True})]
)
def test_only_ceil_scale_needs_the_second_version_of_an_export(ceil_scale, fields):
    stored = re.search(rb'{"version".*?}', export_write(CEIL_SAMPLE | {"ceil_scale": ceil_scale}))
    common = {"mode": 3, "element_format": "e1m2", "round_scale": True, "x_scale": 1}
    assert json.loads(stored[0]) == {"block_size": 2, **common, **fields}


def test_a_newer_export_is_refused():
    data = (DATA / "indexer_export_v2.bin").read_bytes().replace(b'"version": 2', b'"version": 3')
    with pytest.raises(ValueError, match=r"version 3, .* up to version 2; upgrade"):
        jax.export.deserialize(bytearray(data))


def test_an_unpickled_cache_can_be_written_to(unpickled):
    cache = unpickled["mode1_e4m3_unrounded"].write(KEYS[:1], [1])
    keys = expected_contents(**SAMPLES["mode1_e4m3_unrounded"])[2]
    assert_matches(cache.read(np.arange(4)), keys[[0, 3, 2, 3]])


@pytest.mark.needs_package("orbax")
def test_a_released_orbax_checkpoint_opens(tmp_path):
    import orbax.checkpoint as ocp

    with zipfile.ZipFile(DATA / "indexer_caches_v1.orbax.zip") as archive:
        archive.extractall(tmp_path)
    target = {name: jao.IndexerCache.empty(2, 2, 128, **SAMPLES[name]) for name in SAMPLES}
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(tmp_path, target)
    for name in SAMPLES:
        assert_is_sample(restored[name], name)


@pytest.mark.parametrize("name", SAMPLES)
def test_released_cann_arrays_open_and_are_written_alike(stored_arrays, name):
    stored = stored_arrays[f"{name}/cache"], stored_arrays[f"{name}/cache_scale"]

    @jax.jit
    def round_trip(*arrays):
        cache = jao.IndexerCache.from_arrays(*arrays, **SAMPLES[name])
        return cache, cache.to_arrays()

    cache, arrays = round_trip(*stored)
    assert_is_sample(cache, name)
    for array, old in zip(arrays, stored, strict=True):
        assert_matches(np.asarray(array).view(old.dtype), old)


@pytest.mark.parametrize("name", VLLM_SAMPLES)
def test_released_vllm_bytes_open_and_are_written_alike(stored_arrays, name):
    packed, (codes, scales, _) = stored_arrays[f"{name}/vllm"], expected_contents(**SAMPLES[name])
    blocks = [codes[rows].tobytes() + scales[rows].tobytes() for rows in (slice(2), slice(2, 4))]
    assert packed.tobytes() == b"".join(blocks)
    options = {key: value for key, value in SAMPLES[name].items() if key != "element_format"}

    @jax.jit
    def round_trip(packed):
        cache = jao.IndexerCache.from_vllm(packed, **options)
        return cache, cache.to_vllm()

    cache, repacked = round_trip(packed)
    assert_is_sample(cache, name)
    assert_matches(repacked, packed)
