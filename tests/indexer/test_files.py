"""`IndexerCache.save` and `load`, and arrays that went through other files."""

import json
import pathlib
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ascend_ops as jao
from tests.indexer import oracle
from tests.indexer.support import cache_of
from tests.support import assert_matches, thorough

KEYS = np.random.default_rng(0).standard_normal((4, 32), np.float32)
ATTRIBUTES = "quant_mode", "element_format", "round_scale", "x_scale", "ceil_scale"


@pytest.fixture(scope="module")
def cache():
    return cache_of(KEYS, 2, 2, "hifloat8")[0]


@pytest.fixture
def path(cache, tmp_path):
    cache.save(tmp_path / "cache.npz")
    return tmp_path / "cache.npz"


@pytest.mark.parametrize(
    ("options", "attributes"),
    [
        ({"round_scale": False, "x_scale": 2, "ceil_scale": True}, (1, "e4m3", False, 1, False)),
        ({"quant_mode": 2, "x_scale": -0.1}, (2, "hifloat8", True, float(np.float32(-0.1)), False)),
        ({"quant_mode": 3, "element_format": "e1m2"}, (3, "e1m2", True, 1, False)),
        ({"quant_mode": 3, "ceil_scale": True}, (3, "e2m1", True, 1, True)),
        ({"quant_mode": 0, "element_format": "e5m2"}, (0, "e5m2", True, 1, False)),
    ],
)
def test_a_file_carries_the_whole_format_and_every_bit(options, attributes, tmp_path):
    def noise(x):
        data = np.random.default_rng(0).bytes(x.size * x.dtype.itemsize)
        return np.frombuffer(data, x.dtype).reshape(x.shape)

    cache = jax.tree.map(noise, jax.eval_shape(lambda: jao.IndexerCache.empty(2, 2, 32, **options)))
    cache.save(str(tmp_path / "no suffix"))
    assert [each.name for each in tmp_path.iterdir()] == ["no suffix"]
    loaded = jao.IndexerCache.load(str(tmp_path / "no suffix"))
    assert tuple(getattr(loaded, name) for name in ATTRIBUTES) == attributes
    assert jax.tree.structure(loaded) == jax.tree.structure(cache)
    for new, old in zip(jax.tree.leaves(loaded), jax.tree.leaves(cache), strict=True):
        assert (new.dtype, new.shape, new.tobytes()) == (old.dtype, old.shape, old.tobytes())


def test_repr_shows_the_attributes_that_are_set(cache):
    assert repr(cache) == "IndexerCache(2 blocks of 2 x 32, mode 2 hifloat8, x_scale=3.0)"


def test_a_truncated_file_is_refused(path):
    data = path.read_bytes()
    for length in range(0, len(data), 7):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"cache\.npz is truncated or damaged"):
            jao.IndexerCache.load(path)


@pytest.mark.parametrize("step", [13, thorough(1)])
def test_no_damaged_byte_changes_what_is_loaded(path, cache, step):
    data, messages = path.read_bytes(), []
    for position in range(0, len(data), step):
        damaged = bytearray(data)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        try:
            loaded = jao.IndexerCache.load(path)
        except ValueError as error:
            messages.append(str(error))
        else:  # Some bytes of a zip file, such as its dates, mean nothing.
            assert jax.tree.structure(loaded) == jax.tree.structure(cache)
            assert_matches(loaded, cache)
    assert len(messages) > len(data) / step / 2
    assert all(message.startswith(str(path)) for message in messages)


def test_damage_that_shortens_a_large_array_is_noticed(tmp_path):
    """NumPy then stops reading ahead of the checksum."""
    path = tmp_path / "cache.npz"
    jao.IndexerCache.empty(9, 64, 96, quant_mode=2).save(path)
    path.write_bytes(path.read_bytes().replace(b"(9, 64, 1, 96)", b"(9, 64, 1, 32)"))
    with pytest.raises(ValueError, match="is truncated or damaged"):
        jao.IndexerCache.load(path)


def rewrite(path, change):
    with np.load(path) as archive:
        entries = dict(archive)
    header = json.loads(entries["header"].tobytes())
    change(header, entries)
    np.savez(path, **entries | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header, _: header.update(version=2), "version 2, .* up to 1; upgrade"),
        (lambda header, _: header.update(format="other"), "not written by IndexerCache.save"),
        (lambda header, _: header["fields"].pop("x_scale"), "not hold a valid .*x_scale"),
        (lambda header, _: header["fields"].update(element_format=None), "incomplete"),
        (lambda header, _: header["fields"].update(quant_mode=7), "quant_mode must be 0 to 3"),
        (lambda header, _: header["dtypes"].update(cache="int8"), "the header says int8"),
        (lambda _, entries: entries.pop("cache_scale"), "damaged.*cache_scale"),
        (lambda _, entries: entries.update(cache=entries["cache"][:1]), "block counts"),
        (lambda _, entries: entries.update(cache_scale=np.ones((2, 2, 1, 2), "f4")), "2 columns"),
        (lambda _, entries: entries.update(cache=np.array([None])), "allow_pickle=False"),
    ],
)
def test_an_altered_file_is_refused(path, change, message):
    rewrite(path, change)
    with pytest.raises(ValueError, match=message):
        jao.IndexerCache.load(path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "cannot read .*other.npz: No such file"),
        (pathlib.Path.mkdir, "cannot read .*other.npz"),
        (lambda path: path.write_text("{}"), "not written by IndexerCache.save: it is not an .npz"),
        (lambda path: np.savez(path, cache=KEYS), "not written by IndexerCache.save: it has no"),
        (lambda path: np.savez(path, header=KEYS), "not written by IndexerCache.save: its .format"),
    ],
)
def test_a_foreign_file_is_refused(tmp_path, make, message):
    make(tmp_path / "other.npz")
    with pytest.raises(ValueError, match=message):
        jao.IndexerCache.load(tmp_path / "other.npz")


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(zipfile.ZipFile, "open", disk_full)
    with pytest.raises(OSError, match=r"No space left on device: .*/cache\.npz'"):
        jao.IndexerCache.empty(2, 2, 32).save(path)
    assert [(each, each.read_bytes()) for each in path.parent.iterdir()] == [(path, before)]


def test_bad_calls_of_save_and_load(cache, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/cache\.npz"):
        cache.save(tmp_path / "absent" / "cache.npz")
    with pytest.raises(TypeError, match="call it outside jit"):
        jax.eval_shape(lambda cache: cache.save(tmp_path / "cache.npz"), cache)
    with pytest.raises(TypeError, match="cache_scale must be float32"):
        jax.tree.map(lambda x: np.asarray(x).astype(np.uint8), cache).save(tmp_path / "cache.npz")
    for method in cache.save, jao.IndexerCache.load:
        with pytest.raises(TypeError, match="path must be a str"):
            method(None)
    assert not any(tmp_path.iterdir())


def through_npz(arrays, folder):
    np.savez(folder / "arrays.npz", *arrays)
    with np.load(folder / "arrays.npz") as archive:
        return list(archive.values())


@pytest.mark.parametrize(("mode", "element_format"), [(0, "e4m3"), (1, "e4m3"), (3, "e2m1")])
def test_typed_arrays_load_from_a_plain_npz(mode, element_format, tmp_path):
    cache, _ = cache_of(KEYS, 2, mode, element_format)
    arrays = through_npz(cache.to_arrays(), tmp_path)
    assert any(x.dtype.kind == "V" for x in arrays)
    options = {"quant_mode": mode, "element_format": element_format}
    assert_matches(jao.IndexerCache.from_arrays(*arrays, **options), cache)


def test_fp8_from_a_plain_npz_is_written_to_only_if_its_format_is_given(tmp_path):
    typed = np.zeros((2, 2, 1, 32), jnp.float8_e4m3fn), np.ones((2, 2, 1, 1), jnp.float8_e8m0fnu)
    arguments = *through_npz(typed, tmp_path), KEYS, np.arange(4)
    with pytest.raises(ValueError, match=r"cache has lost its FP8 dtype.* needs element_format"):
        jao.indexer_quant_cache(*arguments, quant_mode=0)
    written = jao.indexer_quant_cache(*arguments, quant_mode=0, element_format="e4m3")
    assert [x.dtype for x in written] == [x.dtype for x in typed]
    assert [x.tobytes() for x in written] == [x.tobytes() for x in oracle.quantise(KEYS, 0, "e4m3")]


def test_fp4_from_a_plain_npz_has_one_code_in_each_byte(tmp_path):
    keys = np.resize(oracle.values("e2m1"), (1, 1, 1, 64))
    typed = keys.astype(jnp.float4_e2m1fn), np.ones((1, 1, 1, 2), jnp.float8_e8m0fnu)
    codes, scales = through_npz(typed, tmp_path)
    assert_matches(jao.IndexerCache.from_arrays(codes, scales, quant_mode=3).read(0), keys.ravel())
    with pytest.raises(ValueError, match="one FP4 code in each byte; got 66"):
        jao.IndexerCache.from_arrays(
            np.full(codes.shape, 66, "u1").view("V1"), scales, quant_mode=3
        )


@pytest.mark.thorough
@pytest.mark.needs_package("torch")
def test_pytorch_fp8_tensors_load():
    """They are what safetensors gives for FP8, and NumPy cannot convert them."""
    import torch

    cache, _ = cache_of(KEYS, 2, 0, "e5m2")
    codes, scales = (torch.tensor(x).reshape(2, 2, 1, -1) for x in oracle.quantise(KEYS, 0, "e5m2"))
    tensors = codes.view(torch.float8_e5m2), scales.view(torch.float8_e8m0fnu)
    loaded = jao.IndexerCache.from_arrays(*tensors, quant_mode=0)
    codes.zero_()
    assert loaded.element_format == "e5m2"
    assert_matches(loaded, cache)
