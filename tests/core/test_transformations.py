"""Every operator and its gradient under JAX's transformations, compared with the reference."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_ascend_ops.core.operator import Request
from tests.core.meshes import AXIS_TYPES
from tests.core.operators import for_each_operator, has_empty_array, numpy_arrays
from tests.support import ACCELERATOR_KERNELS, CPU_KERNEL, assert_matches, on_cpu_only

pytestmark = pytest.mark.usefixtures("no_races")

BATCH = 2
# A named kernel cannot be exported for three platforms, or split over a mesh by XLA.
PORTABLE = [None, "reference", "xla"]


def transformed_cases(operator, implementation, cases):
    """The cases marked `transformed`, or the first if the implementation supports none of those."""
    if operator.transformed_like or (
        operator.reference_is_plain_jax and implementation == "reference"
    ):
        return []
    named = Request.of(implementation).implementation
    if named and named.is_kernel:
        cases = [case for case in cases if not has_empty_array(case)]
    return [case for case in cases if case.transformed] or cases[:1]


def first_case(operator, implementation, cases):
    return transformed_cases(operator, implementation, cases)[:1]


def cases_with_several_operands(operator, implementation, cases):
    cases = transformed_cases(operator, implementation, cases)
    cases = [case for case in cases if len(numpy_arrays(case)) > 1]
    # An interpreter loops over the batch whatever the case, so one case is enough for it.
    return cases[:1] if Request.of(implementation).interpreted else cases


def results_and_gradients(case, implementation):
    """The case as a function from its arrays to its flat results and its flat gradients."""

    def function(*arrays):
        results = jax.tree.leaves(case.function(*arrays, implementation=implementation))
        if not case.differentiable:
            return results, []
        return results, list(case.gradient(*arrays, implementation=implementation))

    return function


def checkpointed(case):
    def function(*arrays, implementation):
        named = functools.partial(case.function, implementation=implementation)
        return jax.checkpoint(named)(*arrays)

    return dataclasses.replace(case, function=function)


@functools.cache
def reference(case):
    """It is compiled once, for all the tests of this module."""
    return jax.jit(results_and_gradients(case, "reference"))


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def stack_on_axes(inputs, axes):
    """Stacks BATCH**axes lists of arrays into one list of arrays with `axes` new leading axes."""
    return [x.reshape(*[BATCH] * axes, *x.shape[1:]) for x in stack(inputs)]


def assert_matches_reference(case, outputs, inputs, axes=0):
    """`outputs` has `axes` leading axes, whose elements belong to `inputs` in row-major order."""
    results, gradients = jax.tree.map(
        lambda x: np.asarray(x).reshape(len(inputs), *x.shape[axes:]), outputs
    )
    expected_results, expected_gradients = stack([reference(case)(*arrays) for arrays in inputs])
    assert_matches(results, expected_results, case.tolerance)
    assert_matches(gradients, expected_gradients, case.gradient_tolerance)


def batch_mesh(axis_type):
    return jax.make_mesh((BATCH,), ("batch",), (axis_type,), devices=jax.devices("cpu")[:BATCH])


def scan(function):
    return lambda *arrays: jax.lax.scan(lambda _, x: (None, function(*x)), None, arrays)[1]


def shard_map(function):
    def mapped(*arrays):
        # jax 0.11.2 crashes on any shard_map with an empty operand, so those are made inside.
        def on_one_device(*shards):
            elements = [
                jnp.zeros(x.shape[1:], x.dtype) if shard is None else shard[0]
                for x, shard in zip(arrays, shards, strict=True)
            ]
            return jax.tree.map(lambda x: x[None], function(*elements))

        specs = {"in_specs": P("batch"), "out_specs": P("batch")}
        operands = [x if x.size else None for x in arrays]
        return jax.shard_map(on_one_device, mesh=batch_mesh(AxisType.Auto), **specs)(*operands)

    return mapped


def assert_maps_correctly(case, function, maps):
    """Applies `maps` to `function`, innermost first, each over a leading axis of its own."""
    for transform in maps:
        function = transform(function)
    inputs = [case.arrays(seed) for seed in range(BATCH ** len(maps))]
    outputs = jax.jit(function)(*stack_on_axes(inputs, len(maps)))
    assert_matches_reference(case, outputs, inputs, len(maps))


@for_each_operator([*PORTABLE, CPU_KERNEL], transformed_cases, sample=1)
def test_checkpoint_in_vmap_in_scan_in_shard_map(operator, case, implementation):
    function = results_and_gradients(checkpointed(case), implementation)
    assert_maps_correctly(case, function, [jax.vmap, scan, shard_map])


@for_each_operator(ACCELERATOR_KERNELS, first_case)
def test_gpu_and_tpu_kernels_in_vmap_in_scan_in_shard_map(operator, case, implementation):
    """There is no checkpoint here, because the interpreters do not work under it."""
    function, maps = results_and_gradients(case, implementation), [jax.vmap, scan, shard_map]
    if implementation == "interpret_gpu" and operator.gpu_kernel_has_barriers:
        with pytest.raises(NotImplementedError, match="barriers on several devices"):
            assert_maps_correctly(case, function, [shard_map])
        maps.remove(shard_map)
    assert_maps_correctly(case, function, maps)


@for_each_operator([None], first_case, by_default=[None])
def test_the_automatic_choice_in_scan_in_shard_map(operator, case, implementation):
    """Under vmap the automatic choice avoids most kernels. Here it takes them."""
    assert_maps_correctly(case, results_and_gradients(case, implementation), [scan, shard_map])


@for_each_operator(
    [*PORTABLE, CPU_KERNEL, *ACCELERATOR_KERNELS], cases_with_several_operands, sample=1
)
def test_nested_vmap_with_a_shared_first_operand(operator, case, implementation):
    shared = case.arrays()[0]
    inputs = [[shared, *case.arrays(seed)[1:]] for seed in range(BATCH**2)]
    function = functools.partial(results_and_gradients(case, implementation), shared)
    mapped = jax.vmap(jax.vmap(function), in_axes=1, out_axes=1)
    outputs = jax.jit(mapped)(*stack_on_axes(inputs, 2)[1:])
    assert_matches_reference(case, outputs, inputs, 2)


@for_each_operator(PORTABLE, transformed_cases, sample=1)
def test_checkpoint_in_an_export_for_three_platforms(operator, case, implementation):
    arrays = case.arrays()
    function = jax.jit(results_and_gradients(checkpointed(case), implementation))
    exported = jax.export.export(function, platforms=["cpu", "cuda", "tpu"])(*arrays)
    loaded = jax.export.deserialize(exported.serialize())
    assert_matches_reference(case, loaded.call(*arrays), [arrays])


@on_cpu_only
@pytest.mark.parametrize("axis_type", AXIS_TYPES, ids=lambda axis_type: axis_type.name)
@for_each_operator(PORTABLE, first_case)
def test_operands_on_a_mesh(operator, case, implementation, axis_type):
    """Each operand is split along its first axis of even length, whatever that axis means."""
    mesh, arrays = batch_mesh(axis_type), case.arrays()

    def split(x):
        axis = next((axis for axis, extent in enumerate(x.shape) if extent % BATCH == 0), None)
        spec = P() if axis is None else P(*[None] * axis, "batch")
        return jax.device_put(x, NamedSharding(mesh, spec))

    operands = list(map(split, arrays))
    with jax.set_mesh(mesh):
        outputs = jax.jit(results_and_gradients(case, implementation))(*operands)
    assert_matches_reference(case, outputs, [arrays])
