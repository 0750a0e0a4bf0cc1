import os

import pytest

from tests.compile.targets import GPUS, TPUS, Target


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    name = os.environ.get("JAO_COMPILE_TARGET")
    if name not in (*GPUS, *TPUS):
        raise pytest.UsageError("run these tests through .ci/compile")
    return Target(name, tmp_path_factory.mktemp("ptx"))
