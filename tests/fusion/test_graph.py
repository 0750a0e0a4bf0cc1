"""Building, drawing and pickling a `Graph`."""

import ast
import pickle
import sys
import xml.etree.ElementTree

import numpy as np
import pytest

from jax_ascend_ops.fusion import Graph, Layout, partition
from tests.fusion.support import (
    Builder,
)
from tests.support import (
    ROOT,
)


@pytest.fixture
def builder():
    return Builder()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (
            lambda builder: builder.graph.data("data0"),
            ValueError,
            "already has a node named 'data0'",
        ),
        (lambda builder: builder.graph.layout("z"), ValueError, "has axes .* not 'z'"),
        (
            lambda builder: builder.load(Builder().data0),
            ValueError,
            "reads 'data0', which is not in 'g'",
        ),
        (
            lambda builder: builder.op("Add", builder.load(builder.data0), 2),
            TypeError,
            "must be nodes; got 2",
        ),
        (lambda builder: builder.op("Store", builder.data0), ValueError, "add .* with Graph.store"),
        (lambda builder: Layout("mn", (1,), (1,)), ValueError, "must have the same length"),
        (lambda builder: partition(builder), TypeError, "takes a Graph; got Builder"),
        (lambda _: Graph("g", None), TypeError, "axes must map names to sizes; got None"),
        (lambda _: Graph("g", {}, None), TypeError, "nodes must be a sequence; got None"),
        (lambda _: Graph("g", {}, [None]), TypeError, "nodes must hold only nodes; got None"),
        (lambda _: Graph("g", {"m": None}).layout("m"), TypeError, "extents of axes .*'m'"),
        (lambda _: Layout("m", None, (1,)), TypeError, "repeats must be a sequence"),
        (lambda builder: builder.full.along(None), TypeError, "axis must be a sequence"),
        (lambda builder: builder.graph.layout("m", broadcast=None), TypeError, "broadcast must"),
        (
            lambda builder: builder.graph.matmul("y", builder.data0, builder.data1, None),
            TypeError,
            "the layout of 'y' must be a Layout; got None",
        ),
    ],
)
def test_mistakes_in_building(builder, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(builder)


@pytest.mark.parametrize("size", [np.uint8(200), np.int16(300), np.int64(sys.maxsize)])
def test_strides_do_not_overflow(size):
    graph = Graph("g", dict.fromkeys("bmn", size))
    for layout in (graph.layout(*"bmn"), Layout.dense("bmn", np.full(3, size))):
        assert layout.strides == (int(size) ** 2, int(size), 1)


def test_the_drawing_has_each_node_in_a_place_of_its_own(builder):
    graph = builder.finish(
        builder.graph.vector("a < b", "Lt", builder.matmul(), builder.load(builder.data0))
    )
    boxes = xml.etree.ElementTree.fromstring(graph._repr_svg_()).findall("{*}g")
    cube = "\ncube: a matmul, after Ascend's matrix unit"
    titles = [repr(node) + cube * (node.kind == "cube") for node in graph.nodes]
    assert sorted(box.findtext("{*}title") for box in boxes) == sorted(titles)
    corners = {(box.find("{*}rect").get("x"), box.find("{*}rect").get("y")) for box in boxes}
    assert len(corners) == len(graph.nodes)


def test_a_pickle_of_the_first_release_loads(builder):
    """That release defined Node and Layout in the module of Graph."""
    graph = builder.finish(builder.matmul())
    stored = pickle.dumps(graph, protocol=0).replace(b"fusion.nodes", b"fusion.graph")
    assert repr(pickle.loads(stored)) == repr(graph)


@pytest.mark.parametrize("module", ["nodes", "graph", "partitioner", "drawing"])
def test_the_graph_modules_need_only_the_standard_library(module):
    tree = ast.parse((ROOT / "jax_ascend_ops" / "fusion" / f"{module}.py").read_text())
    imported = {n.module for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)}
    imported |= {
        n.name for each in ast.walk(tree) if isinstance(each, ast.Import) for n in each.names
    }
    foreign = {name for name in imported if name.split(".")[0] not in sys.stdlib_module_names}
    assert foreign <= {f"jax_ascend_ops.fusion{name}" for name in ("", ".graph", ".nodes")}
