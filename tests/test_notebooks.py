"""Runs each notebook, and their install cell on simulated runtimes.

The notebooks' own assertions do the checking. Here pip never runs: `.ci/package` runs it.
"""

import ast
import importlib.metadata
import json
import re
import subprocess
import sys
import tomllib
import types

import pytest

from tests.support import ROOT

NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)

URL = "git+https://example.invalid/owner/repository"
COLAB = {"jax": "0.7.2", "jaxlib": "0.7.2", "numpy": "2.1.3", "numba": "0.61.2"}
KEPT = ["numpy==2.1.3", "numba==0.61.2"]


def code_cells(path):
    cells = json.loads(path.read_bytes())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def jax_at(version, *plugins):
    return dict.fromkeys(("jax", "jaxlib", *plugins), version)


@pytest.mark.slow
@pytest.mark.needs_package("nbclient")
@each_notebook
def test_notebook(monkeypatch, path):
    import nbclient
    import nbformat

    monkeypatch.setenv("JAO_OPERATORS", "sin")  # This keeps check_and_bench short.
    assert any("assert" in cell for cell in code_cells(path))
    nbclient.execute(nbformat.read(path, as_version=4), cwd=path.parent, timeout=600)


def test_the_notebooks_share_one_install_cell():
    assert len({re.sub("NEEDED = .*", "", code_cells(path)[0]) for path in NOTEBOOKS}) == 1


@each_notebook
def test_a_notebook_installs_what_it_imports(path):
    install_cell, *others = code_cells(path)
    imported = set(re.findall(r"^(?:import|from) (\w+)", "\n".join(others), re.MULTILINE))
    packages = ast.literal_eval(re.search("NEEDED = (.*)", install_cell)[1])
    needed = {name.partition("-")[0] for name in packages}  # orbax-checkpoint installs orbax.
    assert imported - sys.stdlib_module_names - {"jax", "jax_ascend_ops", "numpy"} <= needed


class Runtime:
    """The packages, imported modules and pip that the tour's install cell sees."""

    def __init__(self):
        self.packages = {**COLAB, "matplotlib": "3.10.0"}
        self.python = (3, 13)
        self.modules = {}
        self.pip_error = ""

    def version(self, name):
        if self.packages.get(name) is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return self.packages[name]

    def pip(self, command, **options):
        assert command[:4] == [sys.executable, "-m", "pip", "install"]
        self.requested += command[4:]
        if not self.pip_error:
            self.packages["jax-ascend-ops"] = "0.1.0"
            if jax := re.search(r" jax(?:\[.*\])?==(\S+)", " ".join(command)):
                self.packages |= jax_at(jax[1], *(name for name in self.packages if "cuda" in name))
        return subprocess.CompletedProcess(command, bool(self.pip_error), self.pip_error)

    def run_cell(self, source=URL):
        """Fills in the form as Colab does, and returns what pip was asked to install."""
        self.requested = []
        cell = code_cells(ROOT / "notebooks/tour.ipynb")[0]
        cell = cell.replace('SOURCE = ""  # @param', f"SOURCE = {source!r}  # @param")
        system = types.SimpleNamespace(
            executable=sys.executable, version_info=self.python, modules=self.modules
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(importlib.metadata, "version", self.version)
            patch.setattr(subprocess, "run", self.pip)
            exec(cell.replace("import sys\n", ""), {"sys": system})
        return self.requested


@pytest.fixture
def runtime(monkeypatch, tmp_path):
    monkeypatch.delenv("JAO_SOURCE", raising=False)
    (tmp_path / "content").mkdir()
    monkeypatch.chdir(tmp_path / "content")
    return Runtime()


RUNTIMES = {
    "Colab's CPU": ({}, ["jax==0.11.2", *KEPT]),
    "Colab's GPU": ({"jax-cuda12-plugin": "0.7.2"}, ["jax[cuda12]==0.11.2", *KEPT]),
    "Colab's TPU": ({"libtpu": "0.0.21.1"}, ["jax[tpu]==0.11.2", *KEPT]),
    "CUDA 13": ({"jax-cuda13-plugin": "0.7.2"}, ["jax[cuda13]==0.11.2", *KEPT]),
    "nothing installed": (dict.fromkeys(COLAB), ["jax==0.11.2"]),
    "numpy 2.0": ({"numpy": "2.0.2"}, ["jax==0.10.2", "numpy==2.0.2", "numba==0.61.2"]),
    "a jax that will do": (jax_at("0.10.2"), [*KEPT, "jax==0.10.2", "jaxlib==0.10.2"]),
    "a TPU whose jax will do": (
        {**jax_at("0.10.2"), "libtpu": "0.0.42"},
        [*KEPT, "jax==0.10.2", "jaxlib==0.10.2"],
    ),
    "a jax too old for the GPU kernels": (
        jax_at("0.10.2", "jax-cuda12-plugin"),
        ["jax[cuda12]==0.11.2", *KEPT],
    ),
    "a newer jax": (
        jax_at("0.12.2", "jax-cuda13-plugin"),
        [*KEPT, "jax==0.12.2", "jaxlib==0.12.2"],
    ),
    "a plugin that an upgrade left behind": (
        {**jax_at("0.12.2"), "jax-cuda12-plugin": "0.7.2"},
        ["jax[cuda12]==0.12.2", *KEPT],
    ),
}


@pytest.mark.parametrize(("packages", "expected"), RUNTIMES.values(), ids=RUNTIMES)
def test_jax_moves_only_when_it_must_and_a_second_run_does_nothing(runtime, packages, expected):
    runtime.packages |= packages
    assert runtime.run_cell() == [URL, *expected]
    assert runtime.run_cell(source="") == []


def test_python_3_11_gets_its_last_jax_and_hears_of_the_gpu_kernels(runtime, capsys):
    runtime.python = (3, 11)
    runtime.packages["jax-cuda12-plugin"] = "0.7.2"
    assert runtime.run_cell() == [URL, "jax[cuda12]==0.10.2", *KEPT]
    assert "The GPU kernels need Python 3.12" in capsys.readouterr().out
    assert runtime.run_cell() == []


def test_the_oldest_jax_that_is_kept_is_the_packages_floor(runtime):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (floor,) = re.findall(r"\bjax>=(\S+)", " ".join(project["dependencies"]))
    runtime.packages |= jax_at(floor)
    assert f"jaxlib=={floor}" in runtime.run_cell()


def test_a_notebooks_own_packages_move_neither_jax_nor_numpy(runtime):
    runtime.packages |= {**jax_at("0.11.2"), "jax-ascend-ops": "0.1.0", "matplotlib": None}
    assert runtime.run_cell() == ["matplotlib", *KEPT, "jax==0.11.2", "jaxlib==0.11.2"]


def test_a_restart_is_asked_for_until_it_is_done(runtime, capsys):
    runtime.modules["jax"] = types.SimpleNamespace(__version__="0.7.2")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"restart is needed: jax 0\.11\.2 .* 0\.7\.2"):
            runtime.run_cell()
    runtime.modules["jax"] = types.SimpleNamespace(__version__="0.11.2")
    assert runtime.run_cell() == []
    assert capsys.readouterr().out.endswith("No restart is needed.\n")


def test_a_failure_of_pip_stops_the_notebook_with_its_output(runtime):
    runtime.pip_error = "ERROR: ResolutionImpossible"
    with pytest.raises(RuntimeError, match=r"pip failed.*\nERROR: ResolutionImpossible"):
        runtime.run_cell()


@pytest.mark.parametrize(
    ("source", "problem"), [("", "empty"), (" ", "empty"), ("jax-ascend-ops", "no URL or path")]
)
def test_a_missing_source_is_explained_before_pip_runs(runtime, tmp_path, source, problem):
    (tmp_path / "pyproject.toml").touch()  # The folder above belongs to another project.
    with pytest.raises(ValueError, match=rf"SOURCE is .*{problem}.* set it to git\+https://"):
        runtime.run_cell(source)
    assert runtime.requested == []


@pytest.mark.parametrize("folder", [ROOT, ROOT / "notebooks"], ids=["root", "notebooks"])
def test_in_a_clone_the_source_may_be_empty(runtime, monkeypatch, folder):
    monkeypatch.chdir(folder)
    assert runtime.run_cell(source="")[0] == str(ROOT.resolve())


def test_pip_cannot_take_a_folder_for_a_name_on_pypi(runtime, tmp_path):
    clone = tmp_path / "content/jax_ascend_ops"
    clone.mkdir()
    assert runtime.run_cell(source="jax_ascend_ops")[0] == str(clone.resolve())


def test_the_environment_can_name_the_source(runtime, monkeypatch):
    monkeypatch.setenv("JAO_SOURCE", URL)
    assert runtime.run_cell(source="")[0] == URL
