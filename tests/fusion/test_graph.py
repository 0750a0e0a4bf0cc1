"""Building, drawing and pickling a `Graph`."""

import ast
import pickle
import sys
import xml.etree.ElementTree

import pytest

from jax_ascend_ops.fusion import Layout, partition
from tests.fusion.support import (
    Builder,
)
from tests.support import (
    ROOT,
)


@pytest.fixture
def b():
    return Builder()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda b: b.graph.data("data0"), ValueError, "already has a node named 'data0'"),
        (lambda b: b.graph.layout("z"), ValueError, "has axes .* not 'z'"),
        (lambda b: b.load(Builder().data0), ValueError, "reads 'data0', which is not in 'g'"),
        (lambda b: b.op("Add", b.load(b.data0), 2), TypeError, "must be nodes; got 2"),
        (lambda b: b.op("Store", b.data0), ValueError, "add .* with Graph.store"),
        (lambda b: Layout("mn", (1,), (1,)), ValueError, "must have the same length"),
        (lambda b: partition(b), TypeError, "takes a Graph; got Builder"),
    ],
)
def test_mistakes_in_building(b, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(b)


def test_the_drawing_has_each_node_in_a_place_of_its_own(b):
    graph = b.finish(b.graph.vector("a < b", "Lt", b.matmul(), b.load(b.data0)))
    boxes = xml.etree.ElementTree.fromstring(graph._repr_svg_()).findall("{*}g")
    assert sorted(box.findtext("{*}title") for box in boxes) == sorted(map(repr, graph.nodes))
    corners = {(box.find("{*}rect").get("x"), box.find("{*}rect").get("y")) for box in boxes}
    assert len(corners) == len(graph.nodes)


def test_a_pickle_of_the_first_release_loads(b):
    """That release defined Node and Layout in the module of Graph."""
    graph = b.finish(b.matmul())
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
