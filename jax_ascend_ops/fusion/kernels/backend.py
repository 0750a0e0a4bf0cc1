"""The kernels' backends: each picks a task, and generates the kernel's epilogue from it."""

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
from jax_ascend_ops.fusion.kernels import cpu as cpu_arithmetic
from jax_ascend_ops.fusion.kernels.problem import matmul_problem, storage_dtype
from jax_ascend_ops.fusion.nodes import Node
from jax_ascend_ops.fusion.partitioned import FusionTiling, GraphInputs, PartitionedGraph
from jax_ascend_ops.fusion.partitioner import Task, Template
from jax_ascend_ops.pallas.matmul import cpu, cpu_tiling, gpu, tpu
from jax_ascend_ops.pallas.matmul import tiling as tilings
from jax_ascend_ops.pallas.tiling import Declined, Tiling


@dataclasses.dataclass(frozen=True)
class _Launch:
    """The part of a task that one launch of a kernel computes.

    Attributes:
        cubes: The matmuls that the kernel computes.
        left_to_xla: Any other, whose product the kernel or XLA's epilogue reads from memory.
    """

    task: Task
    cubes: list[tasks.Cube]
    left_to_xla: list[tasks.Cube]

    @classmethod
    def of(cls, task: Task, *, one_product: bool) -> "_Launch":
        cubes = tasks.cubes_of(task)
        if one_product:
            return cls(task, cubes[-1:], cubes[:-1])
        packed = None if task.template is Template.UBFuse else tasks.packed_cube(cubes)
        return cls(task, cubes if packed is None else [packed], [])

    @functools.cached_property
    def loads(self) -> list[Node]:
        """One load for each distinct array that the kernel's epilogue reads, the bias included."""
        loads = [cube.bias for cube in self.cubes if cube.bias is not None]
        if self.task.template is Template.UBFuse:
            on_chip = {cube.workspace for cube in self.cubes}
            nodes = (node for node in self.task.graphs[0].nodes if node.kind == "load")
            loads += [load for load in nodes if load.inputs[0].name not in on_chip]
        return list({_operand_key(load): load for load in loads}.values())

    def problem(self, graph: PartitionedGraph) -> tilings.MatmulProblem:
        is_fused = self.task.template is Template.UBFuse
        results = graph.outputs if is_fused else [cube.node for cube in self.cubes]
        return matmul_problem(self.cubes, self.loads, results)


def _operand_key(load: Node) -> tuple[str, Shape]:
    """Loads with equal keys share an operand. A vector read as a row and as a column needs two."""
    return load.inputs[0].name, load.layout.stored


@dataclasses.dataclass(frozen=True)
class _MatmulKernel:
    """One platform's kernel.

    Attributes:
        make_kernel_tiling: `(device, problem, **knobs) -> tiling`.
        matmul: `pallas.matmul.gpu.matmul` or its counterpart for another device.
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
                return self._tile_task(device, task, graph, knobs)
            except Declined as declined:
                reason = str(declined)
        tiling = self._tile_task(device, last, graph, knobs)
        return dataclasses.replace(tiling, ubfuse_unsupported_reason=reason)

    def _tile_task(
        self, device: Device, task: Task, graph: PartitionedGraph, knobs: Knobs
    ) -> FusionTiling:
        def tile(*, one_product: bool) -> Tiling:
            problem = _Launch.of(task, one_product=one_product).problem(graph)
            return self.make_kernel_tiling(device, problem, **knobs)

        if task.template is Template.UBFuse:
            for node in task.graphs[0].nodes:
                self.tile_arithmetic.require(node)
        try:
            return FusionTiling.of(task, tile(one_product=False))
        except Declined as declined:
            cubes = tasks.cubes_of(task)
            # Half of a packed weight would have to be copied, so that is multiplied as a whole.
            if len(cubes) == 1 or tasks.packed_cube(cubes) is not None:
                raise
            return FusionTiling.of(task, tile(one_product=True), str(declined))

    def run(
        self, tiling: FusionTiling, inputs: GraphInputs, *, graph: PartitionedGraph, **options: bool
    ) -> list[jax.Array]:
        """`options` go to the kernel. They hold `interpret` if the platform has an interpreter."""
        if options.get("interpret") and self.uses_barriers:
            meshes.require_one_device_to_interpret_barriers()
        task = graph.task(tiling.template)
        launch = _Launch.of(task, one_product=tiling.one_product_reason is not None)
        cubes, problem = launch.cubes, launch.problem(graph)
        products = [xla.matmul(cube, inputs) for cube in launch.left_to_xla]

        def read(load: Node) -> jax.Array:
            return products[0] if tasks.loads_product(load) else tasks.read_input(load, inputs)

        epilogue_operands = [
            read(load).astype(expected.dtype).reshape(expected.shape)
            for load, expected in zip(launch.loads, problem.epilogue_operands, strict=True)
        ]
        x1 = read(cubes[0].x1).reshape(problem.x1_shape)
        if problem.x2_width > problem.n:
            x2s = [inputs[tasks.input_index(cubes[0].x2)].reshape(problem.x2_shape)] * len(cubes)
        else:
            x2s = [read(cube.x2).reshape(problem.x2_shape) for cube in cubes]
        epilogue = functools.partial(self._epilogue, launch)
        results = self.matmul(
            epilogue, problem, tiling.kernel_tiling, x1, x2s, epilogue_operands, **options
        )
        results = [result.reshape(cubes[0].node.layout.repeats) for result in results]
        if task.template is Template.UBFuse:
            return [y.astype(node.dtype) for y, node in zip(results, graph.outputs, strict=True)]
        products += results
        if len(products) < len(all_cubes := tasks.cubes_of(task)):
            products = tasks.unpack_products(all_cubes, *products)
        return xla.run_epilogue(task, products, inputs)

    def _epilogue(
        self, launch: _Launch, accumulators: Sequence[jax.Array], *operands: jax.Array
    ) -> list[jax.Array]:
        """What the kernel does to each tile. It gets a tile for each of `launch.loads`."""
        tiles = dict(zip(map(_operand_key, launch.loads), operands, strict=True))
        products = {}
        for cube, accumulator in zip(launch.cubes, accumulators, strict=True):
            bias = None if cube.bias is None else tiles[_operand_key(cube.bias)]
            products[cube.workspace] = cube.finish(accumulator, bias)
        if launch.task.template is not Template.UBFuse:
            return list(products.values())

        def read(load: Node) -> jax.Array:
            if load.inputs[0].name in products:
                return products[load.inputs[0].name]
            return cast_tile(tiles[_operand_key(load)], load.dtype)

        shape = accumulators[0].shape
        results = tasks.evaluate_epilogue(launch.task, shape, read, self.tile_arithmetic.apply)
        return [cast_tile(tile, storage_dtype(tile.dtype)) for tile in results]


def _cpu_tiling(device: Device, problem: tilings.MatmulProblem, **knobs: int) -> Tiling:
    return cpu_tiling.cpu_matmul(problem, **knobs)


def _gpu_tiling(device: Device, problem: tilings.MatmulProblem, **knobs: int) -> Tiling:
    if not device.is_hopper:
        raise Declined(f"it needs a Hopper GPU, such as an H100; got {device.kind}")
    return tilings.gpu_matmul(problem, device.multiprocessors, **knobs)


def _tpu_tiling(
    device: Device, problem: tilings.MatmulProblem, **knobs: tuple[int, int, int]
) -> Tiling:
    return tilings.tpu_matmul(problem, **knobs)


_CPU = _MatmulKernel(cpu_arithmetic.ARITHMETIC, _cpu_tiling, cpu.matmul)
_GPU = _MatmulKernel(arithmetic.GPU, _gpu_tiling, gpu.matmul, uses_barriers=True)
_TPU = _MatmulKernel(arithmetic.TPU, _tpu_tiling, tpu.matmul)
KERNELS = {
    "cpu": Backend(_CPU.make_tiling, _CPU.run, cpu_tiling.CPU_SWEEP),
    "cuda": Backend(_GPU.make_tiling, _GPU.run, tilings.GPU_SWEEP),
    "tpu": Backend(_TPU.make_tiling, _TPU.run, tilings.TPU_SWEEP),
}
