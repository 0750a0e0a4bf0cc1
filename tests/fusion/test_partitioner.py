"""The partitioner, on graphs that are built with `Graph`'s methods."""

import sys

import pytest

from jax_ascend_ops.fusion import Graph, Layout, partition
from tests.fusion.support import Builder


@pytest.fixture
def builder():
    return Builder()


def task_sizes(tasks):
    return [(task.template, len(task.graphs)) for task in tasks]


def nodes_with_op(graph, op):
    return [node for node in graph.nodes if node.op == op]


def names(graph, op):
    return [node.name for node in nodes_with_op(graph, op)]


# The `task_sizes` of a graph that splits into a cube and a vector subgraph.
SPLIT = [("UBFuse", 2), ("Common", 2)]


# The next four are ported from CANN's CubeScheduleCaseGeneratorTest, and have its names.
def test_just_matmul_store(builder):
    scalar = builder.graph.load(
        "load1", builder.data1, builder.graph.layout("m", "n", broadcast=("m", "n"))
    )
    assert task_sizes(builder.tasks(builder.matmul(builder.load(builder.data0), scalar))) == [
        ("Fixpip", 1)
    ]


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
    assert task_sizes(partition(g)) == [("Fixpip", 1)]


def test_matmul_add_store(builder):
    data2 = builder.graph.data("data2", "float32", index=1)  # CANN's test repeats the index too.
    assert (
        task_sizes(builder.tasks(builder.op("Add", builder.matmul(), builder.load(data2)))) == SPLIT
    )


def test_matmul_add_shared_data_split(builder):
    tasks = builder.tasks(
        builder.op(
            "Mul",
            builder.op("Add", builder.matmul(), builder.load(builder.data0)),
            builder.load(builder.data0),
        )
    )
    assert task_sizes(tasks) == SPLIT
    for task in tasks:
        vector, cube = task.graphs
        assert [graph.find_data(0).name for graph in task.graphs] == ["data0", "data0"]
        assert (vector.has_cube, cube.has_cube) == (False, True)
        assert [node.op for node in vector.consumers()[vector.find_data(0)]] == ["Load", "Load"]
        assert vector.find_data(1) is None


def test_the_cut_routes_the_product_through_a_workspace(builder):
    product = builder.matmul()
    vector, cube = builder.tasks(builder.op("Mul", product, product), product)[1].graphs
    assert [node.name for node in cube.nodes[-3:]] == ["mm", "mm_Store", "mm_Workspace"]
    workspace, load = vector.nodes[:2]
    assert (workspace.name, workspace.inputs) == ("mm_Workspace", ())
    assert (load.name, load.dtype, load.layout) == ("Cube_Load_mm_Load", "float32", builder.full)
    assert [node.op for node in vector.consumers()[load]] == ["Mul", "Mul", "Store"]


def test_names_order_and_axes_of_the_subgraphs(builder):
    operand = builder.op("Exp", builder.load(builder.data0))
    on_chip, common = builder.tasks(builder.op("Add", builder.op("Abs", builder.matmul()), operand))
    assert [graph.name for graph in common.graphs] == ["g_1", "g_0"]
    assert [graph.name for graph in on_chip.graphs] == ["g_1_ub", "g_0_ub"]
    assert [graph.axes for graph in common.graphs] == [{"m": 64, "n": 64}] * 2
    order = "Workspace Load Abs Data Load Exp Add Store Output"
    assert [node.op for node in common.graphs[0].nodes] == order.split()
    assert not set(on_chip.graphs[0].nodes) & set(common.graphs[0].nodes)


def test_without_a_cut_components_follow_the_names_of_the_outputs(builder):
    builder.graph.output("z", builder.graph.store("store_z", builder.matmul()))
    builder.graph.output(
        "a",
        builder.graph.store(
            "store_a", builder.op("Abs", builder.load(builder.graph.data("other")))
        ),
    )
    assert [(g.name, g.has_cube) for g in partition(builder.graph)[1].graphs] == [
        ("g_0", False),
        ("g_1", True),
    ]


def test_no_cube_gives_no_task(builder):
    assert (
        builder.tasks(builder.op("Add", builder.load(builder.data0), builder.load(builder.data1)))
        == []
    )


def test_a_product_stored_twice_is_not_fixpip(builder):
    product = builder.matmul()
    tasks = builder.tasks(product, product)
    assert task_sizes(tasks) == SPLIT
    assert names(tasks[1].graphs[0], "Store") == ["store0", "store1"]


@pytest.mark.parametrize("kept", ["m", "n", ""])
def test_a_broadcast_product(builder, kept):
    tasks = builder.tasks(
        builder.graph.broadcast(
            "wide", builder.matmul(layout=builder.graph.layout(*kept)), builder.full
        )
    )
    assert task_sizes(tasks) == SPLIT
    (load,) = nodes_with_op(tasks[1].graphs[0], "Load")
    assert load.layout.repeats == tuple(64 if axis in kept else 1 for axis in "mn")
    assert load.layout.strides == tuple(int(axis in kept) for axis in "mn")


@pytest.mark.parametrize("with_cast", [False, True])
def test_a_broadcast_is_done_while_loading(builder, with_cast):
    row = builder.load(builder.graph.data("row", "float16", index=2), broadcast="m")
    row = builder.op("Cast", row, dtype="float32") if with_cast else row
    on_chip, common = builder.tasks(
        builder.op("Add", builder.matmul(), builder.graph.broadcast("wide", row, builder.full))
    )
    assert names(common.graphs[0], "Broadcast") == ["wide"]
    assert not nodes_with_op(on_chip.graphs[0], "Broadcast")
    (nddma,) = nodes_with_op(on_chip.graphs[0], "Nddma")
    assert (nddma.dtype, nddma.layout) == ("float16", Layout("mn", (64, 64), (0, 1)))
    operand = nodes_with_op(on_chip.graphs[0], "Add")[0].inputs[1]
    assert (operand.op, operand.layout.repeats) == ("Cast" if with_cast else "Nddma", (64, 64))


@pytest.mark.parametrize(("broadcast", "expected"), [("m", SPLIT[1:]), (("m", "n"), SPLIT)])
def test_only_a_scalar_may_be_broadcast_on_chip(builder, broadcast, expected):
    computed = builder.op("Exp", builder.load(builder.data0, broadcast=broadcast))
    wide = builder.graph.broadcast("wide", computed, builder.full)
    assert task_sizes(builder.tasks(builder.op("Add", builder.matmul(), wide))) == expected


@pytest.mark.parametrize("own_load", [False, True])
def test_one_load_feeds_both_sides(builder, own_load):
    load = builder.load(builder.data0)
    result = builder.op("Add", builder.matmul(load), load)
    tasks = builder.tasks(
        builder.op("Mul", result, builder.load(builder.data0)) if own_load else result
    )
    assert task_sizes(tasks) == SPLIT
    vector, cube = tasks[0].graphs
    assert load.name in names(vector, "Load")
    assert load.name in names(cube, "Load")
    assert len(vector.consumers()[vector.find_data(0)]) == 1 + own_load


def test_the_temporary_name_is_taken(builder):
    taken = ["data0_shared_split_data", "data0_shared_split_data_1"]
    loads = [
        builder.load(data)
        for data in (builder.data0, *(builder.graph.data(name) for name in taken))
    ]
    vector = builder.tasks(builder.op("Sum", builder.matmul(), *loads))[0].graphs[0]
    assert sorted(names(vector, "Data")) == ["data0", *taken]


def test_an_input_whose_copy_stays_connected_to_it_is_refused(builder):
    shared = builder.op("Abs", builder.load(builder.data1))
    with pytest.raises(ValueError, match="the input 'data0' cannot be split"):
        builder.tasks(
            builder.op("Sum", builder.matmul(x2=shared), shared, builder.load(builder.data0))
        )


def test_a_cut_graph_that_stays_whole_is_never_fixpip(builder):
    shared = builder.op("Abs", builder.load(builder.data0))
    with pytest.raises(ValueError, match="'mm' cannot be separated from its consumers"):
        builder.tasks(builder.op("Add", builder.matmul(shared), shared))


def test_data_on_one_side_is_not_split(builder):
    product = builder.matmul(builder.load(builder.data0), builder.load(builder.data0))
    vector, cube = builder.tasks(builder.op("Add", product, builder.load(builder.data1)))[0].graphs
    assert (names(vector, "Data"), names(cube, "Data")) == (["data1"], ["data0"])


def test_vector_side_loads_share_one_copy(builder):
    tasks = builder.tasks(
        builder.op("Add", builder.matmul(), builder.load(builder.data0)),
        builder.op("Abs", builder.load(builder.data0)),
    )
    assert task_sizes(tasks) == SPLIT
    assert names(tasks[0].graphs[0], "Data") == ["data0"]


def test_several_shared_data(builder):
    graphs = builder.tasks(
        builder.op(
            "Sum", builder.matmul(), builder.load(builder.data0), builder.load(builder.data1)
        )
    )[0].graphs
    assert [sorted(names(graph, "Data")) for graph in graphs] == [["data0", "data1"]] * 2


def test_data_read_by_something_other_than_a_load(builder):
    with pytest.raises(ValueError, match=r"Data 'data0' is read by the Add .* only a Load"):
        builder.tasks(builder.op("Add", builder.matmul(), builder.data0))


def test_a_shared_scalar_is_duplicated(builder):
    two = builder.graph.scalar("two", 2.0)
    tasks = builder.tasks(
        builder.op("Add", builder.matmul(builder.op("Mul", builder.load(builder.data0), two)), two)
    )
    assert task_sizes(tasks) == SPLIT
    assert [names(graph, "Scalar") for graph in tasks[0].graphs] == [["two"], ["two"]]


def test_data_with_no_index(builder):
    bare = builder.graph.data("bare")
    graphs = builder.tasks(
        builder.op(
            "Sum",
            builder.matmul(builder.load(bare)),
            builder.load(bare),
            builder.load(builder.data0),
        )
    )[0].graphs
    assert [nodes_with_op(graph, "Data")[-1].index for graph in graphs] == [None, None]
    assert [graph.find_data(None) for graph in graphs] == [None, None]
    assert graphs[0].find_data(0).name == "data0"


def test_data_with_no_layout_is_filled_on_each_side(builder):
    given = builder.graph.data("given", "float32", builder.graph.layout("k"), index=2)
    row = builder.graph.load(
        "row", builder.data0, builder.graph.layout("m", "n", broadcast="m"), dtype="float16"
    )
    vector, cube = builder.tasks(
        builder.op("Sum", builder.matmul(), row, builder.load(builder.data0), builder.load(given))
    )[1].graphs
    assert (vector.find_data(0).layout, vector.find_data(0).dtype) == (row.layout, "float16")
    assert (cube.find_data(0).layout, cube.find_data(0).loops) == (
        builder.graph.layout("m", "k"),
        ("m", "k"),
    )
    assert vector.find_data(2).layout == given.layout


def test_a_node_in_no_component(builder):
    builder.graph.data("forgotten")
    with pytest.raises(ValueError, match="the Data 'forgotten' is not connected to any Output"):
        builder.tasks(builder.matmul())


def test_two_cubes_that_share_an_input(builder):
    gate, up = builder.matmul(name="gate"), builder.matmul(name="up")
    vector, cubes = builder.tasks(builder.op("Mul", gate, up))[0].graphs
    assert (
        names(vector, "Workspace")
        == names(cubes, "Workspace")
        == ["gate_Workspace", "up_Workspace"]
    )


def wide_graph(size):
    builder = Builder()
    y = builder.matmul()
    for _ in range(size):
        y = builder.op(
            "Add",
            y,
            builder.graph.broadcast(
                builder.name("wide"), builder.load(builder.data0, broadcast="m"), builder.full
            ),
        )
    return builder.finish(y)


def test_the_input_is_not_modified():
    graph = wide_graph(3)
    before = repr(graph), [dict(vars(node)) for node in graph.nodes]
    for task in partition(graph):
        for node in (node for subgraph in task.graphs for node in subgraph.nodes):
            node.attributes["touched"] = True
    assert (repr(graph), [vars(node) for node in graph.nodes]) == before


def test_the_time_is_linear_and_not_recursive():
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
