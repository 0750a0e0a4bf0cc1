"""The GPU and TPU backends: each picks a task, and generates the kernel's epilogue from it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax

from jax_ascend_ops.core import meshes
from jax_ascend_ops.core.casts import cast_tile
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.operator import Backend, Knobs
from jax_ascend_ops.core.types import ArrayType, Shape
from jax_ascend_ops.fusion import tasks, xla
from jax_ascend_ops.fusion.kernels import arithmetic
from jax_ascend_ops.fusion.kernels.problem import matmul_problem, storage_dtype
from jax_ascend_ops.fusion.nodes import Node
from jax_ascend_ops.fusion.partitioned import FusionTiling, GraphInputs, PartitionedGraph
from jax_ascend_ops.fusion.partitioner import Task, Template
from jax_ascend_ops.pallas.matmul import gpu, tpu
from jax_ascend_ops.pallas.matmul import tiling as tilings
from jax_ascend_ops.pallas.tiling import Declined, Tiling


@dataclasses.dataclass(frozen=True)
class _MatmulKernel:
    """One platform's kernel.

    Attributes:
        make_kernel_tiling: `(device, problem, **knobs) -> tiling`.
        matmul: `pallas.matmul.gpu.matmul` or its TPU counterpart.
        uses_barriers: Whether it does, which limits where JAX can interpret it.
    """

    tile_arithmetic: arithmetic.TileArithmetic
    make_kernel_tiling: Callable[..., Tiling]
    matmul: Callable[..., Sequence[jax.Array]]
    uses_barriers: bool = False

    def make_tiling(
        self,
        device: Device,
        inputs: Sequence[ArrayType],
        *,
        graph: PartitionedGraph,
        **knobs: object,
    ) -> FusionTiling:
        """Picks UBFuse if the kernel supports the epilogue. Otherwise it runs only the matmul."""
        *preferred, last = graph.allowed_tasks
        reason = None
        for task in preferred:
            try:
                return FusionTiling.of(task, self._tile_task(device, task, graph, knobs))
            except Declined as declined:
                reason = str(declined)
        return FusionTiling.of(last, self._tile_task(device, last, graph, knobs), reason)

    def _tile_task(
        self, device: Device, task: Task, graph: PartitionedGraph, knobs: Knobs
    ) -> Tiling:
        if task.template is Template.UBFuse:
            for node in task.graphs[0].nodes:
                self.tile_arithmetic.require(node)
        return self.make_kernel_tiling(device, _problem(task, graph), **knobs)

    def run(
        self, tiling: FusionTiling, inputs: GraphInputs, *, graph: PartitionedGraph, interpret: bool
    ) -> list[jax.Array]:
        if interpret and self.uses_barriers:
            meshes.require_one_device_to_interpret_barriers()
        task = graph.task(tiling.template)
        cube, problem = tasks.Cube.of(task), _problem(task, graph)
        epilogue_operands = [
            tasks.read_input(load, inputs).astype(expected.dtype).reshape(expected.shape)
            for load, expected in zip(_epilogue_loads(task), problem.epilogue_operands, strict=True)
        ]
        results = self.matmul(
            functools.partial(self._epilogue, task),
            problem,
            tiling.kernel_tiling,
            tasks.read_input(cube.x1, inputs).reshape(problem.x1_shape),
            [tasks.read_input(cube.x2, inputs).reshape(problem.x2_shape)],
            epilogue_operands,
            interpret=interpret,
        )
        results = [result.reshape(cube.node.layout.repeats) for result in results]
        if task.template is Template.UBFuse:
            return [y.astype(node.dtype) for y, node in zip(results, graph.outputs, strict=True)]
        (product,) = results
        return xla.run_epilogue(task, product, inputs)

    def _epilogue(
        self, task: Task, accumulators: Sequence[jax.Array], *operands: jax.Array
    ) -> list[jax.Array]:
        """What the kernel does to each tile. It gets a tile for each of `_epilogue_loads`."""
        cube, (accumulator,) = tasks.Cube.of(task), accumulators
        tiles = dict(zip(map(_operand_key, _epilogue_loads(task)), operands, strict=True))
        bias = None if cube.bias is None else tiles[_operand_key(cube.bias)]
        product = cube.finish(accumulator, bias)
        if task.template is not Template.UBFuse:
            return [product]

        def read(load: Node) -> jax.Array:
            if tasks.loads_product(load):
                return product
            return cast_tile(tiles[_operand_key(load)], load.dtype)

        results = tasks.evaluate_epilogue(task, accumulator.shape, read, self.tile_arithmetic.apply)
        return [cast_tile(tile, storage_dtype(tile.dtype)) for tile in results]


def _epilogue_loads(task: Task) -> list[Node]:
    """One load for each distinct array that the kernel's epilogue reads, the bias included."""
    bias = tasks.Cube.of(task).bias
    loads = [] if bias is None else [bias]
    if task.template is Template.UBFuse:
        nodes = task.graphs[0].nodes
        loads += [node for node in nodes if node.kind == "load" and not tasks.loads_product(node)]
    return list({_operand_key(load): load for load in loads}.values())


def _operand_key(load: Node) -> tuple[int, Shape]:
    """Loads with equal keys share an operand. A vector read as a row and as a column needs two."""
    return tasks.input_index(load), load.layout.stored


def _problem(task: Task, graph: PartitionedGraph) -> tilings.MatmulProblem:
    cube = tasks.Cube.of(task)
    results = graph.outputs if task.template is Template.UBFuse else [cube.node]
    return matmul_problem(cube, _epilogue_loads(task), results)


def _gpu_tiling(device: Device, problem: tilings.MatmulProblem, **knobs: int) -> Tiling:
    if not device.is_hopper:
        raise Declined(f"it needs a Hopper GPU, such as an H100; got {device.kind}")
    return tilings.gpu_matmul(problem, device.multiprocessors, **knobs)


def _tpu_tiling(
    device: Device, problem: tilings.MatmulProblem, **knobs: tuple[int, int, int]
) -> Tiling:
    return tilings.tpu_matmul(problem, **knobs)


_GPU = _MatmulKernel(arithmetic.GPU, _gpu_tiling, gpu.matmul, uses_barriers=True)
_TPU = _MatmulKernel(arithmetic.TPU, _tpu_tiling, tpu.matmul)
KERNELS = {
    "cuda": Backend(_GPU.make_tiling, _GPU.run, tilings.GPU_SWEEP),
    "tpu": Backend(_TPU.make_tiling, _TPU.run, tilings.TPU_SWEEP),
}
