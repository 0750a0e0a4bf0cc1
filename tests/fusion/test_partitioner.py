"""The partitioner, on graphs built by hand."""

import ast
import sys
import xml.etree.ElementTree

import pytest

from jax_ascend_ops.fusion import Graph, Layout, partition
from tests.support import ROOT


class Builder:
    """A graph with data0 and data1, over axes of 64."""

    def __init__(self):
        self.g = Graph("g", {"m": 64, "n": 64, "k": 64, "unused": 3})
        self.full = self.g.layout("m", "n")
        self.data0, self.data1 = (self.g.data(f"data{i}", "float32", index=i) for i in (0, 1))

    def name(self, stem):
        return f"{stem}{len(self.g.nodes)}"

    def load(self, data, *axes, **options):
        return self.g.load(self.name("load"), data, self.g.layout(*axes or "mn", **options))

    def matmul(self, x1=None, x2=None, name="mm", layout=None):
        x1, x2 = x1 or self.load(self.data0, *"mk"), x2 or self.load(self.data1, *"kn")
        return self.g.matmul(name, x1, x2, layout or self.full)

    def op(self, op, *inputs, **options):
        return self.g.vector(self.name(op), op, *inputs, **options)

    def finish(self, *results):
        for index, result in enumerate(results):
            self.g.output(f"y{index}", self.g.store(f"store{index}", result), index=index)
        return self.g

    def tasks(self, *results):
        return partition(self.finish(*results))


@pytest.fixture
def b():
    return Builder()


def shape_of(tasks):
    return [(task.template, len(task.graphs)) for task in tasks]


def having(graph, op):
    return [node for node in graph.nodes if node.op == op]


def names(graph, op):
    return [node.name for node in having(graph, op)]


SPLIT = [("UBFuse", 2), ("Common", 2)]


def test_just_matmul_store(b):
    scalar = b.g.load("load1", b.data1, b.g.layout("m", "n", broadcast=("m", "n")))
    assert shape_of(b.tasks(b.matmul(b.load(b.data0), scalar))) == [("Fixpip", 1)]


def test_matmul_bias_store():
    g = Graph("g", {"m": 31, "n": 1})
    dtypes, full = ("float16", "float16", "float32"), g.layout("m", "n")
    x1, x2, bias = (
        g.load(f"load{i}", g.data(f"data{i}", dtype, index=i), full)
        for i, dtype in enumerate(dtypes)
    )
    cube = g.matmul("mm", x1, x2, full, bias=bias, transpose_x1=True)
    g.output("y", g.store("store", cube), index=0)
    assert (cube.op, cube.dtype) == ("MatMulBias", "float32")
    assert shape_of(partition(g)) == [("Fixpip", 1)]


def test_matmul_add_store(b):
    data2 = b.g.data("data2", "float32", index=1)  # upstream repeats the index too
    assert shape_of(b.tasks(b.op("Add", b.matmul(), b.load(data2)))) == SPLIT


def test_matmul_add_shared_data_split(b):
    tasks = b.tasks(b.op("Mul", b.op("Add", b.matmul(), b.load(b.data0)), b.load(b.data0)))
    assert shape_of(tasks) == SPLIT
    for task in tasks:
        vector, cube = task.graphs
        assert [graph.find_data(0).name for graph in task.graphs] == ["data0", "data0"]
        assert (vector.has_cube, cube.has_cube) == (False, True)
        assert [node.op for node in vector.consumers()[vector.find_data(0)]] == ["Load", "Load"]
        assert vector.find_data(1) is None


def test_the_cut(b):
    product = b.matmul()
    vector, cube = b.tasks(b.op("Mul", product, product), product)[1].graphs
    assert [node.name for node in cube.nodes[-3:]] == ["mm", "mm_Store", "mm_Workspace"]
    workspace, load = vector.nodes[:2]
    assert (workspace.name, workspace.inputs) == ("mm_Workspace", ())
    assert (load.name, load.dtype, load.layout) == ("Cube_Load_mm_Load", "float32", b.full)
    assert [node.op for node in vector.consumers()[load]] == ["Mul", "Mul", "Store"]


def test_names_order_and_axes_of_the_subgraphs(b):
    side = b.op("Exp", b.load(b.data0))
    on_chip, common = b.tasks(b.op("Add", b.op("Abs", b.matmul()), side))
    assert [graph.name for graph in common.graphs] == ["g_1", "g_0"]
    assert [graph.name for graph in on_chip.graphs] == ["g_1_ub", "g_0_ub"]
    assert [graph.axes for graph in common.graphs] == [{"m": 64, "n": 64}] * 2
    order = "Workspace Load Abs Data Load Exp Add Store Output"
    assert [node.op for node in common.graphs[0].nodes] == order.split()
    assert not set(on_chip.graphs[0].nodes) & set(common.graphs[0].nodes)


def test_without_a_cut_components_follow_the_names_of_the_outputs(b):
    b.g.output("z", b.g.store("store_z", b.matmul()))
    b.g.output("a", b.g.store("store_a", b.op("Abs", b.load(b.g.data("other")))))
    assert [(g.name, g.has_cube) for g in partition(b.g)[1].graphs] == [
        ("g_0", False),
        ("g_1", True),
    ]


def test_no_cube_gives_no_task(b):
    assert b.tasks(b.op("Add", b.load(b.data0), b.load(b.data1))) == []


def test_a_product_stored_twice_is_not_fixpip(b):
    product = b.matmul()
    tasks = b.tasks(product, product)
    assert shape_of(tasks) == SPLIT
    assert names(tasks[1].graphs[0], "Store") == ["store0", "store1"]


@pytest.mark.parametrize("kept", ["m", "n", ""])
def test_a_broadcast_product(b, kept):
    tasks = b.tasks(b.g.broadcast("wide", b.matmul(layout=b.g.layout(*kept)), b.full))
    assert shape_of(tasks) == SPLIT
    (load,) = having(tasks[1].graphs[0], "Load")
    assert load.layout.repeats == tuple(64 if axis in kept else 1 for axis in "mn")
    assert load.layout.strides == tuple(int(axis in kept) for axis in "mn")


@pytest.mark.parametrize("with_cast", [False, True])
def test_a_broadcast_is_done_while_loading(b, with_cast):
    row = b.load(b.g.data("row", "float16", index=2), broadcast="m")
    row = b.op("Cast", row, dtype="float32") if with_cast else row
    on_chip, common = b.tasks(b.op("Add", b.matmul(), b.g.broadcast("wide", row, b.full)))
    assert names(common.graphs[0], "Broadcast") == ["wide"]
    assert not having(on_chip.graphs[0], "Broadcast")
    (nddma,) = having(on_chip.graphs[0], "Nddma")
    assert (nddma.dtype, nddma.layout) == ("float16", Layout("mn", (64, 64), (0, 1)))
    operand = having(on_chip.graphs[0], "Add")[0].inputs[1]
    assert (operand.op, operand.layout.repeats) == ("Cast" if with_cast else "Nddma", (64, 64))


@pytest.mark.parametrize(("broadcast", "expected"), [("m", SPLIT[1:]), (("m", "n"), SPLIT)])
def test_only_a_scalar_may_be_broadcast_on_chip(b, broadcast, expected):
    computed = b.op("Exp", b.load(b.data0, broadcast=broadcast))
    wide = b.g.broadcast("wide", computed, b.full)
    assert shape_of(b.tasks(b.op("Add", b.matmul(), wide))) == expected


@pytest.mark.parametrize("own_load", [False, True])
def test_one_load_feeds_both_sides(b, own_load):
    load = b.load(b.data0)
    result = b.op("Add", b.matmul(load), load)
    tasks = b.tasks(b.op("Mul", result, b.load(b.data0)) if own_load else result)
    assert shape_of(tasks) == SPLIT
    vector, cube = tasks[0].graphs
    assert load.name in names(vector, "Load")
    assert load.name in names(cube, "Load")
    assert len(vector.consumers()[vector.find_data(0)]) == 1 + own_load


def test_the_temporary_name_is_taken(b):
    taken = ["data0_shared_split_data", "data0_shared_split_data_1"]
    loads = [b.load(data) for data in (b.data0, *(b.g.data(name) for name in taken))]
    vector = b.tasks(b.op("Sum", b.matmul(), *loads))[0].graphs[0]
    assert sorted(names(vector, "Data")) == ["data0", *taken]


def test_copy_and_original_meet(b):
    shared = b.op("Abs", b.load(b.data1))
    with pytest.raises(ValueError, match="the input 'data0' cannot be split"):
        b.tasks(b.op("Sum", b.matmul(x2=shared), shared, b.load(b.data0)))


def test_a_cut_graph_that_stays_whole_is_never_fixpip(b):
    shared = b.op("Abs", b.load(b.data0))
    with pytest.raises(ValueError, match="'mm' cannot be separated from its consumers"):
        b.tasks(b.op("Add", b.matmul(shared), shared))


def test_data_on_one_side_is_not_split(b):
    product = b.matmul(b.load(b.data0), b.load(b.data0))
    vector, cube = b.tasks(b.op("Add", product, b.load(b.data1)))[0].graphs
    assert (names(vector, "Data"), names(cube, "Data")) == (["data1"], ["data0"])


def test_vector_side_loads_share_one_copy(b):
    tasks = b.tasks(b.op("Add", b.matmul(), b.load(b.data0)), b.op("Abs", b.load(b.data0)))
    assert shape_of(tasks) == SPLIT
    assert names(tasks[0].graphs[0], "Data") == ["data0"]


def test_several_shared_data(b):
    graphs = b.tasks(b.op("Sum", b.matmul(), b.load(b.data0), b.load(b.data1)))[0].graphs
    assert [sorted(names(graph, "Data")) for graph in graphs] == [["data0", "data1"]] * 2


def test_data_read_by_something_else_than_a_load(b):
    with pytest.raises(ValueError, match=r"Data 'data0' is read by the Add .* only a Load"):
        b.tasks(b.op("Add", b.matmul(), b.data0))


def test_a_shared_scalar_is_duplicated(b):
    two = b.g.scalar("two", 2.0)
    tasks = b.tasks(b.op("Add", b.matmul(b.op("Mul", b.load(b.data0), two)), two))
    assert shape_of(tasks) == SPLIT
    assert [names(graph, "Scalar") for graph in tasks[0].graphs] == [["two"], ["two"]]


def test_data_with_no_index(b):
    bare = b.g.data("bare")
    graphs = b.tasks(b.op("Sum", b.matmul(b.load(bare)), b.load(bare), b.load(b.data0)))[0].graphs
    assert [having(graph, "Data")[-1].index for graph in graphs] == [None, None]
    assert [graph.find_data(None) for graph in graphs] == [None, None]
    assert graphs[0].find_data(0).name == "data0"


def test_data_with_no_layout_is_filled_on_each_side(b):
    given = b.g.data("given", "float32", b.g.layout("k"), index=2)
    row = b.g.load("row", b.data0, b.g.layout("m", "n", broadcast="m"), dtype="float16")
    vector, cube = b.tasks(b.op("Sum", b.matmul(), row, b.load(b.data0), b.load(given)))[1].graphs
    assert (vector.find_data(0).layout, vector.find_data(0).dtype) == (row.layout, "float16")
    assert (cube.find_data(0).layout, cube.find_data(0).loops) == (b.g.layout("m", "k"), ("m", "k"))
    assert vector.find_data(2).layout == given.layout


def test_a_node_in_no_component(b):
    b.g.data("forgotten")
    with pytest.raises(ValueError, match="the Data 'forgotten' is connected with no Output"):
        b.tasks(b.matmul())


def test_two_cubes_that_share_an_input(b):
    gate, up = b.matmul(name="gate"), b.matmul(name="up")
    vector, cubes = b.tasks(b.op("Mul", gate, up))[0].graphs
    assert (
        names(vector, "Workspace")
        == names(cubes, "Workspace")
        == ["gate_Workspace", "up_Workspace"]
    )


def wide_graph(size):
    b = Builder()
    y = b.matmul()
    for _ in range(size):
        y = b.op("Add", y, b.g.broadcast(b.name("wide"), b.load(b.data0, broadcast="m"), b.full))
    return b.finish(y)


def test_the_input_is_left_as_it_is():
    graph = wide_graph(3)
    before = repr(graph), [dict(vars(node)) for node in graph.nodes]
    for task in partition(graph):
        for node in (node for subgraph in task.graphs for node in subgraph.nodes):
            node.attributes["touched"] = True
    assert (repr(graph), [vars(node) for node in graph.nodes]) == before


def test_the_work_is_linear_and_not_recursive():
    def lines_run(graph):
        count = 0

        def on_event(frame, event, argument):
            nonlocal count
            count += 1
            return on_event

        previous = sys.gettrace()
        sys.settrace(on_event)
        try:
            partition(graph)
        finally:
            sys.settrace(previous)
        return count

    assert lines_run(wide_graph(1500)) <= 10 * lines_run(wide_graph(150))


@pytest.mark.parametrize("module", ["nodes", "graph", "partitioner", "drawing"])
def test_it_is_plain_python(module):
    tree = ast.parse((ROOT / "jax_ascend_ops" / "fusion" / f"{module}.py").read_text())
    imported = {n.module for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)}
    imported |= {
        n.name for each in ast.walk(tree) if isinstance(each, ast.Import) for n in each.names
    }
    foreign = {name for name in imported if name.split(".")[0] not in sys.stdlib_module_names}
    assert foreign <= {f"jax_ascend_ops.fusion{name}" for name in ("", ".graph", ".nodes")}


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda b: b.g.data("data0"), ValueError, "already has a node named 'data0'"),
        (lambda b: b.g.layout("z"), ValueError, "has axes .* not 'z'"),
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
    graph = b.finish(b.g.vector("a < b", "Lt", b.matmul(), b.load(b.data0)))
    boxes = xml.etree.ElementTree.fromstring(graph._repr_svg_()).findall("{*}g")
    assert sorted(box.findtext("{*}title") for box in boxes) == sorted(map(repr, graph.nodes))
    corners = {(box.find("{*}rect").get("x"), box.find("{*}rect").get("y")) for box in boxes}
    assert len(corners) == len(graph.nodes)
