"""Tuning files: which calls follow an entry, and which files are refused.

`explain` shows the choice for any device, so these tests need no accelerator.
"""

import dataclasses
import functools
import json

import jax.numpy as jnp
import pytest

import jax_ascend_ops as jao
from jax_ascend_ops.core import tuning
from jax_ascend_ops.core.choice import choose
from jax_ascend_ops.core.device import NAMED_DEVICES
from jax_ascend_ops.core.implementations import IMPLEMENTATIONS
from tests.harness.support import RELEASED_TUNING, calls_in, calls_of_all_cases
from tests.support import ROOT, spec, tiled

BAG = functools.partial(jao.embedding_bag, mode="sum")


def bag_operands(bags=4096, width=128, dtype=jnp.float32):
    """By default, the shapes of the released file's first entry."""
    return spec((500_000, width), dtype), spec((32 * bags,), jnp.int32), spec((bags,), jnp.int32)


def explained(function, operands, device):
    (call,) = jao.explain(function, *operands, device=device)
    return call


def assert_follows_file(function, operands, device, request):
    """Asserts that the loaded file makes the automatic choice the same as `request`."""
    (call,) = [call for call in calls_in(function, *operands) if not call.operator.is_internal]
    automatic = choose(call, NAMED_DEVICES[device])
    named = choose(dataclasses.replace(call, request=request), NAMED_DEVICES[device])
    assert (automatic.implementation, automatic.tiling) == (named.implementation, named.tiling)
    assert "any other" in explained(function, operands, device).declined


def test_a_released_file_decides_calls_near_its_entries():
    jao.load_tuning(RELEASED_TUNING)
    tuned_kernel = tiled("pallas_tpu", rows_in_flight=16)
    assert_follows_file(BAG, bag_operands(), "v5e", tuned_kernel)
    assert_follows_file(BAG, bag_operands(2048), "v5e", tuned_kernel)
    assert_follows_file(BAG, bag_operands(100), "v5e", tiled("xla"))  # Another entry is nearer.
    assert_follows_file(BAG, bag_operands(), "cpu", tiled("xla", group=4))
    squares = [spec((4096, 4096), jnp.bfloat16)] * 2
    assert_follows_file(jao.matmul, squares, "v5e", tiled("pallas_tpu", tile=(512, 512, 2048)))


@pytest.mark.parametrize(
    ("function", "operands", "device"),
    [
        pytest.param(BAG, bag_operands(), "v6e", id="another device"),
        pytest.param(BAG, bag_operands(2**16), "v5e", id="far larger"),
        pytest.param(BAG, bag_operands(dtype=jnp.bfloat16), "v5e", id="another dtype"),
        pytest.param(jao.embedding_bag, bag_operands(), "v5e", id="another mode"),
        pytest.param(
            functools.partial(BAG, implementation="pallas_tpu"), bag_operands(), "v5e", id="named"
        ),
    ],
)
def test_a_released_file_leaves_other_calls_alone(function, operands, device):
    untuned = explained(function, operands, device)
    jao.load_tuning(RELEASED_TUNING)
    assert explained(function, operands, device) == untuned


def test_a_call_that_the_tuned_kernel_does_not_support_is_chosen_as_usual():
    jao.load_tuning(RELEASED_TUNING)
    call = explained(BAG, bag_operands(width=100), "v5e")
    assert call.implementation == "xla"
    assert "100" in call.declined["as tuned"]


def test_loading_none_restores_the_automatic_choice():
    untuned = explained(BAG, bag_operands(), "v5e")
    jao.load_tuning(RELEASED_TUNING)
    assert explained(BAG, bag_operands(), "v5e") != untuned
    jao.load_tuning(None)
    assert explained(BAG, bag_operands(), "v5e") == untuned


def edited_file(tmp_path, **fields):
    """A copy of the released file, with other values for fields of its header or first entry."""
    content = json.loads(RELEASED_TUNING.read_text())
    (content if {"version", "entries"} & fields.keys() else content["entries"][0]).update(fields)
    (tmp_path / "edited.json").write_text(json.dumps(content))
    return tmp_path / "edited.json"


def test_knobs_outside_the_sweep_never_reach_a_kernel(tmp_path):
    untuned = explained(BAG, bag_operands(), "v5e")
    jao.load_tuning(edited_file(tmp_path, knobs={"rows_in_flight": 3}))
    call = explained(BAG, bag_operands(), "v5e")
    assert (call.implementation, call.tiling) == (untuned.implementation, untuned.tiling)
    assert "this release has no" in call.declined["as tuned"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 2}, "version 2, and this release reads up to 1"),
        ({"entries": {}}, 'no list of "entries"'),
        ({"entries": [7]}, "entry 1 must be an object"),
        ({"implementation": ["xla"]}, 'entry 1: "implementation" must be one of'),
        ({"extents": [0]}, '"extents" must be a list of positive'),
        ({"knobs": {"tile": True}}, '"knobs" must be'),
    ],
)
def test_a_bad_file_leaves_the_loaded_one_in_place(tmp_path, fields, message):
    jao.load_tuning(str(RELEASED_TUNING))
    with pytest.raises(ValueError, match=message):
        jao.load_tuning(edited_file(tmp_path, **fields))
    assert_follows_file(BAG, bag_operands(), "cpu", tiled("xla", group=4))


def test_files_that_are_missing_truncated_or_saved_by_an_editor(tmp_path):
    path, text = tmp_path / "tuning.json", RELEASED_TUNING.read_text()
    with pytest.raises(ValueError, match=r"cannot read .*No such file"):
        jao.load_tuning(path)
    path.write_text(text[:200])
    with pytest.raises(ValueError, match="cut short"):
        jao.load_tuning(path)
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert tuning.read(path) == tuning.read(RELEASED_TUNING)


def test_an_entry_also_applies_to_a_table_that_the_program_computes():
    def of_negated_table(table, *bags):
        return BAG(-table, *bags)

    jao.load_tuning(RELEASED_TUNING)
    assert_follows_file(of_negated_table, bag_operands(), "cpu", tiled("xla", group=4))


def test_an_entry_for_a_uint8_cache_also_applies_to_an_fp8_one():
    def key(dtype, scale_dtype):
        write = functools.partial(jao.indexer_quant_cache, quant_mode=0)
        cache = spec((2, 4, 1, 32), dtype), spec((2, 4, 1, 1), scale_dtype)
        (call,) = calls_in(write, *cache, spec((3, 32)), spec((3,), jnp.int32))
        return tuning.call_key(call)

    fp8_key = key(jnp.float8_e4m3fn, jnp.float8_e8m0fnu)
    assert fp8_key == key(jnp.uint8, jnp.uint8)
    assert fp8_key.startswith("indexer_quant_cache(uint8 4-D, uint8 4-D, float32 2-D")


def test_the_table_size_of_a_sparse_gradient_counts_as_an_extent():
    def call_for(rows):
        operands = spec((4, 8)), spec((rows, 8)), spec((4, 2), jnp.int32)
        calls = calls_in(jao.embedding_bag_sparse_grad, *operands)
        return next(call for call in calls if not call.operator.is_internal)

    cpu = NAMED_DEVICES["cpu"]
    with tuning.using([tuning.Entry.of(call_for(100), cpu, "xla", {})]):
        assert tuning.loaded_entry(call_for(800), cpu)
        assert not tuning.loaded_entry(call_for(801), cpu)


@pytest.mark.thorough
def test_every_released_key_and_knob_still_selects_a_call():
    """The sample has the key of each call in the first release's cases, and each of its sweeps."""
    calls = {tuning.call_key(call): call for call in calls_of_all_cases()}
    for entry in tuning.read(ROOT / "tests/data/tuning_keys_v1.json"):
        call = calls[entry.call]
        assert len(tuning.extents_of(call)) == len(entry.extents)
        backend = call.operator.backend(IMPLEMENTATIONS[entry.implementation])
        assert not entry.knobs or entry.knobs in backend.sweep
