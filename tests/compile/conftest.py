import os

import pytest

from tests.compile.targets import GPUS, TPUS, Target


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    name = os.environ.get("JAO_COMPILE_TARGET")
    if name not in (*GPUS, *TPUS):
        raise pytest.UsageError("run these tests through .ci/compile")
    folder = tmp_path_factory.mktemp("ptx")
    os.environ.update(MOSAIC_GPU_DUMP_TO=str(folder), MOSAIC_GPU_DUMP_PTX="1")
    return Target(name, folder)
