import pytest

from jax_ascend_ops.harness.cases import all_suites
from tests import support_table
from tests.support import needs_gpu_kernels


@needs_gpu_kernels
@pytest.mark.thorough
def test_the_page_names_the_kernels_that_exist():
    """If not, run .ci/support."""
    cells, probes = support_table.read(), support_table.probes()
    assert cells.keys() == probes.keys()
    assert {name.split(".")[-1] for name, _ in cells} >= {suite.operator for suite in all_suites()}
    for key, probe in probes.items():
        assert "?" not in cells[key].values()
        for column in ("pallas_cpu", "h100", "t4", "v5e"):
            is_listed = cells[key][column] != support_table.NO_KERNEL
            assert is_listed == support_table.has_kernel(*probe, column), (key, column)
