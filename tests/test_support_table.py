"""docs/support.md agrees with the code. If a test here fails, run `.ci/support`."""

import pytest

from tests import support_table
from tests.core.operators import OPERATORS
from tests.support import cpu_kernels, needs_gpu_kernels


def test_the_page_has_a_complete_row_for_every_operator_and_dtype():
    assert all(list(operator.probes()) for operator in OPERATORS)
    cells = support_table.read()
    assert cells.keys() == support_table.probes().keys()
    assert not [key for key, row in cells.items() if support_table.NOT_CHECKED in row.values()]


@pytest.mark.parametrize(
    "column",
    [
        pytest.param("pallas_cpu", marks=cpu_kernels),
        pytest.param("h100", marks=needs_gpu_kernels),
        pytest.param("t4", marks=needs_gpu_kernels),
        "v5e",
    ],
)
@pytest.mark.thorough
def test_the_page_lists_exactly_the_kernels_that_exist(column):
    cells = support_table.read()
    for key, probe in support_table.probes().items():
        is_listed = cells[key][column] != support_table.NO_KERNEL
        assert is_listed == support_table.has_kernel(probe, column), key
