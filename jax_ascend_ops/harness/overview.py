"""The main job: each operator once, at a realistic size, checked and timed."""

from collections.abc import Iterable

from jax_ascend_ops.harness import timing
from jax_ascend_ops.harness.baselines import plain_contender
from jax_ascend_ops.harness.bench import automatic_choice
from jax_ascend_ops.harness.info import describe_machine
from jax_ascend_ops.harness.suite import Suite
from jax_ascend_ops.testing.comparison import compare

_ROUNDS = 3


def overview(suites: Iterable[Suite]) -> bool:
    """Prints a row for each headline workload. Returns whether all matched the reference."""
    print(describe_machine())
    print(f"{'case':<42} {'runs':<11}{'max error':>10}{'ms':>9}{'vs plain jnp':>14}")
    all_match = True
    for workload in (each for suite in suites for each in suite.workloads if each.headline):
        inputs = workload.inputs()
        ours, reference = workload.program(None), workload.program("reference")
        contenders = {
            "ours": timing.in_turn(ours, inputs, workload.donated),
            "jnp": plain_contender(workload, inputs),
        }
        expected = timing.in_turn(reference, inputs, workload.donated)()
        comparison = compare(contenders["ours"](), expected, workload.tolerance)
        seconds = timing.median_seconds(contenders, _ROUNDS)
        print(
            f"{workload.name:<42} {automatic_choice(workload, inputs[0]):<11}"
            f"{comparison.error:>10.2g}{seconds['ours'] * 1e3:>9.3f}"
            f"{seconds['jnp'] / seconds['ours']:>13.1f}x",
            flush=True,
        )
        if comparison.mismatch:
            all_match = False
            print(f"  MISMATCH with the reference: {comparison.mismatch}")
    return all_match
