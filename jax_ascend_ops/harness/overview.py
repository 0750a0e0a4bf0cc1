"""What runs without a command: each main operator once at a realistic size, checked and timed."""

from collections.abc import Iterable

from jax_ascend_ops.harness import bench_report, timing
from jax_ascend_ops.harness.baselines import jnp_baseline
from jax_ascend_ops.harness.bench import automatic_choice
from jax_ascend_ops.harness.info import describe_machine
from jax_ascend_ops.harness.suite import Suite
from jax_ascend_ops.testing.comparison import compare

_ROUNDS = 3


def overview(suites: Iterable[Suite]) -> bool:
    """Prints a row for each headline workload. Returns True if some ran and all were right."""
    workloads = [each for suite in suites for each in suite.workloads if each.headline]
    if not workloads:
        print("FAILED: there is no workload to run")
        return False
    print(describe_machine())
    print(f"{bench_report.HEADING_START}{'max error':>11}{'speedup over jnp':>18}")
    all_match = True
    for workload in workloads:
        inputs = workload.inputs()
        ours = timing.cycling_call(workload.program(None), inputs, workload.donated)
        baseline = jnp_baseline(workload, inputs)
        expected = workload.expected(inputs[0])
        comparison = compare(ours(), expected, workload.tolerance)
        seconds = timing.elapsed_seconds({"ours": ours, "jnp": baseline}, _ROUNDS)
        implementation = automatic_choice(workload, inputs[0])
        print(
            f"{bench_report.row_start(workload.name, implementation, seconds['ours'])}"
            f"{comparison.error:>11.2g}{seconds['jnp'] / seconds['ours']:>17.1f}x",
            flush=True,
        )
        if comparison.mismatch:
            all_match = False
            print(f"  MISMATCH with the reference: {comparison.mismatch}")
    return all_match
