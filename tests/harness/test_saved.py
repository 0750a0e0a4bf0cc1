"""`check --save` and `check --against`."""

import json
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest

from jax_ascend_ops.harness import cli, saved
from jax_ascend_ops.harness.cases import all_suites
from tests.support import ROOT, assert_matches, on_cpu_only

RELEASED = ROOT / "tests/data/check_v1.npz"


def test_bfloat16_and_fp8_keep_their_bits_in_the_file(tmp_path):
    every_byte = np.arange(256, dtype=np.uint8)
    dtypes = jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e8m0fnu, np.float16
    arrays = [every_byte.view(dtype).reshape(2, -1).T for dtype in dtypes]
    arrays += [np.array(True), np.zeros((0, 3), np.int32)]
    path = tmp_path / "no suffix"
    saved.write(path, saved.Recording("here", None, [saved.SavedCase("op", "a", arrays, [], [])]))
    for actual, expected in zip(saved.read(path).cases[0].inputs, arrays, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
    assert {x.dtype.name for x in np.load(path, allow_pickle=False).values()} == {"uint8"}


@pytest.mark.parametrize("part", ["results", "gradients"])
def test_replay_finds_a_machine_that_differs(tmp_path, capsys, part):
    path = str(tmp_path / "mul.npz")
    assert cli.main(["check", "mul", "--save", path, "--seed", "3"]) == 0
    assert cli.main(["check", "--against", path]) == 0
    recording = saved.read(tmp_path / "mul.npz")
    x, y = recording.cases[0].inputs
    assert_matches(recording.cases[0].results, [x * y])
    getattr(recording.cases[0], part)[0][1, 2, 3] += 1
    saved.write(tmp_path / "mul.npz", recording)
    assert cli.main(["check", "--against", path]) == 1
    assert "1 of 840 elements differ, first at [1, 2, 3]" in capsys.readouterr().out


def with_manifest(**changes):
    """A function that rewrites some fields of a file's manifest."""

    def change(path):
        entries = dict(np.load(path))
        manifest = json.loads(entries["manifest"].tobytes()) | changes
        np.savez(path, **entries | {"manifest": np.frombuffer(json.dumps(manifest).encode(), "u1")})

    return change


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[zipfile.ZipFile(path).infolist()[1].header_offset - 20] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated or damaged"),
        (lambda path: path.write_bytes(b""), "truncated or damaged"),
        (flip_a_byte, "damaged"),
        (lambda path: path.write_text("{}"), "not written by `check --save`: it is not an .npz"),
        (lambda path: np.savez(path, x=np.ones(3)), "it has no manifest"),
        (lambda path: np.savez(path, manifest=np.array([{}])), "not written by `check --save`"),
        (with_manifest(format="other"), 'its "format" is not'),
        (with_manifest(version=2), "format version 2, and this release reads up to 1"),
        (with_manifest(cases=[]), "has no cases"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_an_unusable_file_exits_with_status_2(tmp_path, capsys, damage, message):
    path = tmp_path / "cases.npz"
    path.write_bytes(RELEASED.read_bytes())
    damage(path)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["check", "--against", str(path)])
    assert message in capsys.readouterr().err


def test_a_case_from_a_later_release_fails(capsys):
    later = saved.Recording("there", None, [saved.SavedCase("tan", "small", [], [], [])])
    assert not saved.replay(later, all_suites(), ["xla"])
    assert "upgrade" in capsys.readouterr().out


def test_every_released_case_is_still_there():
    known = {(suite.operator, case.name) for suite in all_suites() for case in suite.cases}
    assert len(known) == sum(len(suite.cases) for suite in all_suites()), (
        "two cases have the same name"
    )
    assert {(case.operator, case.name) for case in saved.read(RELEASED).cases} <= known


@on_cpu_only
@pytest.mark.parametrize("operator", sorted({case.operator for case in saved.read(RELEASED).cases}))
@pytest.mark.thorough
def test_a_released_file_replays(operator):
    assert cli.main(["check", operator, "--against", str(RELEASED)]) == 0
