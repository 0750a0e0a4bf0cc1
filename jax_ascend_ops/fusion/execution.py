"""Runs a partitioned graph. Whatever the backend, the code is generated from one task's graphs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ascend_ops.core import meshes
from jax_ascend_ops.core.casts import cast_tile
from jax_ascend_ops.core.device import Device
from jax_ascend_ops.core.operator import Backend, Operator
from jax_ascend_ops.fusion import primitives
from jax_ascend_ops.fusion.cube import Cube
from jax_ascend_ops.fusion.graph import Graph
from jax_ascend_ops.fusion.nodes import Layout, Node
from jax_ascend_ops.fusion.partitioner import Task, Template, partition
from jax_ascend_ops.pallas.matmul import gpu as gpu_matmul
from jax_ascend_ops.pallas.matmul import tiling as matmul_tiling
from jax_ascend_ops.pallas.matmul import tpu as tpu_matmul
from jax_ascend_ops.pallas.tiling import Declined, Tiling


@dataclasses.dataclass(frozen=True, repr=False)
class Work:
    """A graph with one cube, and its tasks. Equal graphs are equal, and so are compiled once.

    Attributes:
        forced: The template that the user asked for, if the graph has such a task.
    """

    graph: Graph = dataclasses.field(compare=False)
    tasks: list[Task] = dataclasses.field(compare=False)
    forced: Template | None
    listing: str

    @classmethod
    def of(cls, graph: Graph, template: Template | None) -> "Work":
        tasks = partition(graph)
        forced = template if template in [task.template for task in tasks] else None
        constants = [n.attributes["value"].tobytes() for n in graph.nodes if n.op == "Scalar"]
        return cls(graph, tasks, forced, f"{graph}{constants}")

    @property
    def candidates(self) -> list[Task]:
        return [task for task in self.tasks if self.forced in (None, task.template)]

    @property
    def outputs(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op == "Output"]

    def __repr__(self) -> str:
        computing = [node for node in self.graph.nodes if node.kind in ("cube", "elementwise")]
        return " ".join(node.op + " relu" * ("has_relu" in node.attributes) for node in computing)


@dataclasses.dataclass(frozen=True, repr=False)
class Launch:
    """The task that runs, and with a kernel its tiling.

    Attributes:
        passed_over: Why UBFuse, which was on offer, is not the task.
    """

    task: Task
    tiles: Tiling | None = None
    passed_over: str | None = None

    @property
    def reason_to_avoid(self) -> str | None:
        if self.task.template is not Template.UBFuse:
            return self.passed_over or "with no epilogue on chip, XLA's own matmul is preferred"
        return None if self.tiles is None else self.tiles.reason_to_avoid

    def __repr__(self) -> str:
        return f"template={self.task.template}" + (f", {self.tiles}" if self.tiles else "")


def _evaluate(
    graph: Graph,
    read: Callable[[Node], jax.Array],
    apply: Callable[..., jax.Array],
    shape: tuple[Any, ...],
) -> list[jax.Array]:
    """The Outputs of a vector subgraph in order, each value having `shape`. `read` does a load."""
    values: dict[Node, jax.Array] = {}
    for node in graph.nodes:
        if node.op == "Scalar":
            values[node] = jnp.full(shape, node.attributes["value"], node.dtype)
        elif node.kind == "load":
            values[node] = read(node)
        elif node.kind == "elementwise":
            values[node] = apply(node, *(values[source] for source in node.inputs))
        elif node.inputs:  # a Broadcast, Store or Output
            values[node] = jnp.broadcast_to(values[node.inputs[0]], shape)
    outputs = [node for node in graph.nodes if node.op == "Output"]
    return [values[node] for node in sorted(outputs, key=lambda node: node.attributes["index"])]


def _loaded(load: Node, operands: Sequence[jax.Array]) -> jax.Array:
    return operands[load.inputs[0].attributes["index"]].reshape(load.layout.stored)


def _vector_stage(task: Task, product: jax.Array, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """What follows a product that lies whole in memory."""
    if task.template is Template.Fixpip:
        return [product]

    def read(load: Node) -> jax.Array:
        stored = product if load.inputs[0].op == "Workspace" else _loaded(load, operands)
        return jnp.broadcast_to(stored, product.shape)

    return _evaluate(task.graphs[0], read, primitives.apply_plain, product.shape)


def _run_xla(launch: Launch, *operands: jax.Array, work: Work) -> list[jax.Array]:
    cube = Cube.of(launch.task)
    product = cube.by_xla(*(_loaded(load, operands) for load in cube.node.inputs))
    return _vector_stage(launch.task, product, operands)


def _plan_xla(device: Device | None, *operands: Any, work: Work, **knobs: Any) -> Launch:
    return Launch(work.candidates[-1])  # XLA stores the product, which is what Common means


def _side_loads(task: Task) -> list[Node]:
    """One load for each distinct array that the kernel's epilogue reads, the bias first."""
    loads = list(Cube.of(task).node.inputs[2:])
    if task.template is Template.UBFuse:
        loads += [n for n in task.graphs[0].nodes if n.kind == "load" and n.inputs[0].op == "Data"]
    return list({_source(load): load for load in loads}.values())


def _source(load: Node) -> tuple[Any, ...]:
    return load.inputs[0].index, load.layout.stored


def _in_memory(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.int8) if dtype == np.bool_ else dtype


def _product(task: Task, work: Work) -> matmul_tiling.Product:
    cube = Cube.of(task)
    results = work.outputs if task.template is Template.UBFuse else [cube.node]
    return cube.as_product(
        [(load.layout, _in_memory(load.dtype)) for load in _side_loads(task)],
        [_in_memory(node.dtype) for node in results],
    )


@dataclasses.dataclass(frozen=True)
class _Kernel:
    arithmetic: primitives.TileArithmetic
    tile: Callable[..., Tiling]  # (device, product, **knobs)
    matmul: Callable[..., Sequence[jax.Array]]

    def plan(self, device: Device, *operands: Any, work: Work, **knobs: Any) -> Launch:
        """UBFuse if the kernel can hold the epilogue; else the kernel does the matmul alone."""
        *preferred, last = work.candidates
        passed_over = None
        for task in preferred:
            try:
                return Launch(task, self._tiles(device, task, work, knobs))
            except Declined as reason:
                passed_over = str(reason)
        return Launch(last, self._tiles(device, last, work, knobs), passed_over)

    def _tiles(self, device: Device, task: Task, work: Work, knobs: dict[str, Any]) -> Tiling:
        for node in task.graphs[0].nodes if task.template is Template.UBFuse else ():
            if node.op in self.arithmetic.lacking or node.dtype in self.arithmetic.lacking_dtypes:
                raise Declined(f"its epilogue has no {node.op} of {node.dtype}")
        return self.tile(device, _product(task, work), **knobs)

    def run(self, launch: Launch, *operands: jax.Array, work: Work, interpret: bool) -> Any:
        if interpret and self is _GPU:
            meshes.require_one_device_to_interpret_barriers()
        task = launch.task
        cube, product, loads = Cube.of(task), _product(task, work), _side_loads(task)
        sides = [
            _loaded(load, operands).astype(side.dtype).reshape(side.shape)
            for load, side in zip(loads, product.sides, strict=True)
        ]
        x1, x2 = (
            _loaded(load, operands).reshape(shape)
            for load, shape in zip(cube.node.inputs, product.operand_shapes, strict=False)
        )
        epilogue = functools.partial(self._epilogue, task)
        results = self.matmul(epilogue, product, launch.tiles, x1, x2, *sides, interpret=interpret)
        results = [result.reshape(cube.node.layout.repeats) for result in results]
        if task.template is Template.UBFuse:
            return [y.astype(node.dtype) for y, node in zip(results, work.outputs, strict=True)]
        return _vector_stage(task, results[0], operands)

    def _epilogue(self, task: Task, sums: jax.Array, *sides: jax.Array) -> list[jax.Array]:
        cube = Cube.of(task)
        product = cube.write_back(sums, *sides[: len(cube.node.inputs) - 2])
        if task.template is not Template.UBFuse:
            return [product]
        tiles = dict(zip(map(_source, _side_loads(task)), sides, strict=True))

        def read(load: Node) -> jax.Array:
            if load.inputs[0].op == "Workspace":
                return product
            return cast_tile(tiles[_source(load)], load.dtype)

        results = _evaluate(task.graphs[0], read, self.arithmetic.apply, sums.shape)
        return [cast_tile(tile, _in_memory(tile.dtype)) for tile in results]


def _tile_for_gpu(device: Device, product: matmul_tiling.Product, **knobs: Any) -> Tiling:
    if not device.is_hopper:
        raise Declined(f"it needs a Hopper GPU's wgmma and TMA, and this is a {device.kind}")
    return matmul_tiling.gpu_matmul(product, device.multiprocessors, **knobs)


def _fold_batch(compute: Any, operands: Any, batched: Sequence[bool], *, work: Work) -> Any:
    """Gives the graph one more batch axis, and partitions it again."""
    size = next(x.shape[0] for x, is_batched in zip(operands, batched, strict=True) if is_batched)
    axis = f"v{len(work.graph.axes)}"
    graph = work.graph.copy()
    graph.axes = {axis: size, **graph.axes}
    (cube,) = (node for node in graph.nodes if node.kind == "cube")
    if size == 0 or not any(batched[x.inputs[0].attributes["index"]] for x in cube.inputs[:2]):
        return NotImplemented
    for node in graph.nodes:
        if node.op not in ("Data", "Scalar"):
            is_shared = node.op == "Load" and not batched[node.inputs[0].attributes["index"]]
            node.loops = (axis, *node.layout.axis)
            node.layout = Layout.dense(node.loops, (1 if is_shared else size, *node.layout.repeats))
    return compute(*operands, work=Work.of(graph, work.forced))


_GPU = _Kernel(primitives.GPU, _tile_for_gpu, gpu_matmul.matmul)
_TPU = _Kernel(
    primitives.TPU,
    lambda device, product, **knobs: matmul_tiling.tpu_matmul(product, **knobs),
    tpu_matmul.matmul,
)
MATMUL = Operator(
    name="matmul",
    result_types=lambda *operands, work: [
        jax.ShapeDtypeStruct(node.layout.repeats, node.dtype) for node in work.outputs
    ],
    reference=lambda *operands, work: _run_xla(_plan_xla(None, work=work), *operands, work=work),
    xla=Backend(_plan_xla, _run_xla),
    kernels={
        "cuda": Backend(_GPU.plan, _GPU.run, matmul_tiling.GPU_SWEEP),
        "tpu": Backend(_TPU.plan, _TPU.run, matmul_tiling.TPU_SWEEP),
    },
    fold_batch=_fold_batch,
)
