"""Meshes of CPU devices, and what a compiled program exchanges between them."""

import math
import pathlib
import re
import socket
import subprocess
import sys

import jax
from jax.sharding import AxisType

AXIS_TYPES = [AxisType.Auto, AxisType.Explicit]
COLLECTIVES = "all-gather|all-to-all|collective-permute|all-reduce|reduce-scatter"


def mesh_of(axis_type, **sizes):
    """A mesh with the given size for each axis name."""
    devices = jax.devices()[: math.prod(sizes.values())]
    types = (axis_type,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), types, devices=devices)


def collectives(compiled):
    """A pair (kind, shape) for each array that a collective in the compiled program produces."""
    found = re.findall(rf"= (\S+|\(.*?\)) ({COLLECTIVES})(?:-start)?\(", compiled.as_text())
    return [
        (kind, tuple(map(int, re.findall(r"\d+", shape))))
        for types, kind in found
        for shape in re.findall(r"\[(.*?)\]", types)
    ]


def run_two_processes(module):
    """Runs `python -m module PORT RANK` for both ranks, and returns their outputs."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command, root = [sys.executable, "-m", module, str(port)], pathlib.Path(__file__).parents[2]
    options = {"cwd": root, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    workers = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    for worker, output in zip(workers, outputs, strict=True):
        assert worker.returncode == 0, output
    return outputs


def join_two_processes(port, rank):
    """What each of those processes calls first. It speaks only to this machine."""
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=90,
    )
