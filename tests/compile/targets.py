"""Compiling for a GPU or TPU that is not there. Each process handles one target."""

import contextlib
import dataclasses
import functools
import io
import os
import pathlib
import re
import subprocess
import sysconfig
import tempfile
from unittest import mock

import jax
from jax.experimental import topologies

from jax_ascend_ops.core.device import NAMED_DEVICES
from tests.compile import sass

# Compute capability, and bytes of shared memory.
GPUS = {"h100": (9, 0, 232448), "a100": (8, 0, 166912), "l4": (8, 9, 101376), "t4": (7, 5, 65536)}
TPUS = ("v5e", "v6e")
CUDA_TOOLS = pathlib.Path(sysconfig.get_path("purelib")) / "nvidia/cu13/bin"


@dataclasses.dataclass
class Compiled:
    text: str
    temporary_bytes: int
    aliased_bytes: int
    ptx: list[str]
    cubins: list[bytes]
    registers: list[int]
    spilled_bytes: int
    assembler_report: str
    shared_bytes: int
    shared_limit: int

    @functools.cached_property
    def sass(self):
        """Each kernel's machine code, in the order of `ptx`."""
        return [sass.parse(_disassemble(cubin)) for cubin in self.cubins]

    def sass_of(self, name):
        """The machine code of the kernels that were launched under this name."""
        entry = f".entry {name}_mosaic_gpu_kernel"
        return [code for code, ptx in zip(self.sass, self.ptx, strict=True) if entry in ptx]

    @property
    def resident_blocks(self):
        """Of one warpgroup each, on a multiprocessor."""
        by_registers = 2**16 // (128 * (-(-max(self.registers) // 8) * 8))
        by_memory = (self.shared_limit + 1024) // (self.shared_bytes + 1024)
        return min(by_registers, by_memory, 8 if self.shared_limit == GPUS["t4"][2] else 12)


class Target:
    def __init__(self, name, dump_folder):
        self.name, self.is_gpu, self._dump_folder = name, name in GPUS, dump_folder
        self.kernel = "pallas_gpu" if self.is_gpu else "pallas_tpu"
        self.custom_call = "mosaic_gpu" if self.is_gpu else "tpu_custom_call"
        # Given a folder to dump to, Mosaic dumps everything, which takes longer than compiling.
        os.environ.update(MOSAIC_GPU_DUMP_MLIR_PASSES="1", MOSAIC_GPU_DUMP_PTX="1")
        self._device = _gpu(name) if self.is_gpu else _tpu(name)

    def compile(self, function, *operands, donated=0):
        mesh = jax.sharding.Mesh([self._device], ("x",))
        sharding = jax.NamedSharding(mesh, jax.P())
        operands = jax.tree.map(lambda x: x.update(sharding=sharding), operands)
        for stale in self._dump_folder.iterdir():
            stale.unlink()
        # Without the default device Mosaic GPU would assume Hopper.
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.default_device(self._device):
            with contextlib.redirect_stdout(io.StringIO()) as modules:
                lowered = jax.jit(function, donate_argnums=range(donated)).lower(*operands)
            with _ptx_dumped_to(self._dump_folder):
                program = lowered.compile()
        ptx, cubins, reports = [], [], ""
        for path in sorted(self._dump_folder.glob("*.ptx")):
            ptx.append(path.read_text())
            reports += self._assemble(path)
            cubins.append(path.with_suffix(".cubin").read_bytes())
        # Each kernel is printed twice: before its layouts are inferred, and after.
        shared = re.findall(r"dynamic_shared_memory_size %c(\d+)", modules.getvalue())[1::2]
        assert len(shared) == len(ptx), "the dump no longer shows each kernel's shared memory"
        return Compiled(
            program.as_text(),
            program.memory_analysis().temp_size_in_bytes,
            program.memory_analysis().alias_size_in_bytes,
            ptx,
            cubins,
            [int(n) for n in re.findall(r"Used (\d+) registers", reports)],
            sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack frame)", reports))),
            reports,
            max(map(int, shared), default=0),
            GPUS[self.name][2] if self.is_gpu else 0,
        )

    def _assemble(self, path):
        ptxas = CUDA_TOOLS / "ptxas"
        major, minor, _ = GPUS[self.name]
        architecture = f"sm_{major}{minor}{'a' if major == 9 else ''}"
        command = [ptxas, "-v", "-arch", architecture, path, "-o", path.with_suffix(".cubin")]
        return subprocess.run(command, check=True, capture_output=True, text=True).stderr


@contextlib.contextmanager
def _ptx_dumped_to(folder):
    """Has the compiler print the PTX and none of its passes, and saves that by kernel."""
    with mock.patch.dict(os.environ), tempfile.TemporaryFile("w+") as printed:
        os.environ.pop("MOSAIC_GPU_DUMP_MLIR_PASSES", None)
        stdout = os.dup(1)
        os.dup2(printed.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout, 1)
            os.close(stdout)
        printed.seek(0)
        for number, ptx in enumerate(re.split(r"(?m)^(?=\.version )", printed.read())[1:]):
            (folder / f"{number:03}.ptx").write_text(ptx)


def _disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(cubin)
        command = [CUDA_TOOLS / "nvdisasm", "--print-code", file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _gpu(name):
    major, minor, shared = GPUS[name]
    extension = "feature_extension: ACCELERATED_FEATURES" if major == 9 else ""
    capability = f"major: {major} minor: {minor} {extension}"
    limits = {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": shared,
        "shared_memory_per_core": shared,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        # The rest only feeds XLA's cost model.
        "core_count": 100,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.5,
        "l2_cache_size": 40 * 10**6,
        "memory_bandwidth": 2 * 10**12,
        "device_memory_size": 16 * 10**9,
    }
    description = (
        f'platform_name: "CUDA" device_description_str: "{NAMED_DEVICES[name].kind}" '
        f"gpu_device_info {{ cuda_compute_capability {{ {capability} }} "
        f"{' '.join(f'{key}: {value}' for key, value in limits.items())} }}"
    )
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x1"
    )
    return topology.devices[0]


def _tpu(name):
    routes = pathlib.Path("/proc/net/route").read_text().splitlines()[1:]
    if routes:
        raise RuntimeError("libtpu asks a cloud metadata server as it loads; use .ci/compile")
    return topologies.get_topology_desc(f"{name}:2x2", "tpu").devices[0]
