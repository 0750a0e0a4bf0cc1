"""A `LatentCache` that is stored, now or by an earlier release, must open with the same bytes.

The samples hold `sample()`, and were written under Python 3.11, jax 0.10.2 and orbax-checkpoint
0.12.13:

- latent_cache_v1.npz is its `save`.
- latent_cache_v1.pickle is `pickle.dumps(sample(), protocol=4)`.
- latent_cache_v1.orbax.zip is the folder of `StandardCheckpointer().save(folder, sample())`, with
  its commit_success.txt emptied.
- latent_export_v1.bin is the serialised export of `LatentCache.write` for a CPU, which makes it
  from an empty cache, `KEYS` and `SLOTS`.

Never regenerate them: they stand for files that users hold.
"""

import pickle
import zipfile

import jax
import numpy as np
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core import archives
from tests.attention import cache_oracle as oracle
from tests.support import ROOT, assert_matches, on_cpu_only

DATA = ROOT / "tests" / "data"
KEYS = np.float32((np.arange(3 * 260).reshape(3, 260) * 37 % 101 - 50) / 8 * [[1], [2**-9], [48]])
KEYS[:, 128:256] *= 4
SLOTS = np.int32([3, 0, 2])


def empty():
    return jao.LatentCache.empty(2, 2, 256, 4)


def sample():
    return empty().write(KEYS, SLOTS)


def expected_bytes():
    data = np.zeros((4, 272), np.uint8)
    data[SLOTS] = oracle.pack(*oracle.quantise(KEYS, 256))
    return data.reshape(2, 2, 272)


def assert_is_sample(cache):
    assert (cache.num_blocks, cache.block_size, cache.latent_dim, cache.rope_dim) == (2, 2, 256, 4)
    assert_matches(cache.to_bytes(), expected_bytes())


def test_a_released_file_opens():
    assert_is_sample(jao.LatentCache.load(DATA / "latent_cache_v1.npz"))


def test_a_released_pickle_opens():
    assert_is_sample(pickle.loads((DATA / "latent_cache_v1.pickle").read_bytes()))


@on_cpu_only
def test_a_released_export_opens():
    loaded = jax.export.deserialize(bytearray((DATA / "latent_export_v1.bin").read_bytes()))
    assert_is_sample(loaded.call(empty(), KEYS, SLOTS))


@pytest.mark.needs_package("orbax")
def test_a_released_orbax_checkpoint_opens(tmp_path):
    import orbax.checkpoint as ocp

    with zipfile.ZipFile(DATA / "latent_cache_v1.orbax.zip") as archive:
        archive.extractall(tmp_path)
    with ocp.StandardCheckpointer() as checkpointer:
        assert_is_sample(checkpointer.restore(tmp_path, empty()))


def test_a_stack_is_saved_and_loaded(tmp_path):
    data = np.stack([expected_bytes(), ~expected_bytes(), expected_bytes()[::-1]])
    jao.LatentCache.from_bytes(data, latent_dim=256, rope_dim=4).save(tmp_path / "cache")
    assert_matches(jao.LatentCache.load(tmp_path / "cache").to_bytes(), data)
    with np.load(tmp_path / "cache") as file:
        parts = [file[name].view(np.uint8) for name in ("codes", "scales", "rope")]
    assert_matches(np.concatenate(parts, axis=-1), data)


def test_a_traced_cache_cannot_be_saved(tmp_path):
    with pytest.raises(TypeError, match="call it outside jit"):
        jax.eval_shape(lambda cache: cache.save(tmp_path / "cache"), empty())


def test_the_indexers_file_is_refused():
    with pytest.raises(ValueError, match=r"not written by LatentCache\.save"):
        jao.LatentCache.load(DATA / "indexer_cache_saved_v1.npz")


@pytest.mark.parametrize(
    ("version", "change", "message"),
    [
        (2, {}, "version 2"),
        (1, {"rope": None}, "valid LatentCache: KeyError"),
        (1, {"rope": np.zeros((), np.uint16)}, "valid LatentCache"),
        (1, {"rope": np.zeros((2, 2, 4), np.float16)}, "rope must be uint16"),
        (1, {"scales": np.zeros((2, 2, 1), np.float32)}, r"scales must be .* \(2, 2, 2\)"),
        (1, {"codes": np.zeros((2, 2, 200), np.uint8)}, "multiple of 128"),
        (1, {"codes": np.zeros((2, 0, 256), np.uint8)}, "at least one slot"),
    ],
)
def test_a_newer_or_inconsistent_file_is_refused(tmp_path, version, change, message):
    kind = archives.Format("jax_ascend_ops.LatentCache", version, "a test")
    arrays = {**archives.read(DATA / "latent_cache_v1.npz", kind).arrays, **change}
    kept = {name: x for name, x in arrays.items() if x is not None}
    archives.write(tmp_path / "cache", kind, archives.Contents({}, kept))
    with pytest.raises(ValueError, match=message):
        jao.LatentCache.load(tmp_path / "cache")
