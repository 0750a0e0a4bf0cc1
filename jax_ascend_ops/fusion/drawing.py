"""Graphs as SVG, for notebooks. Graphviz would need a program that pip cannot install."""

import collections
import html
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax_ascend_ops.fusion.graph import Graph, Node

_BOX_WIDTH, _BOX_HEIGHT, _COLUMN, _ROW, _TITLE, _MARGIN = 124, 32, 138, 50, 28, 10
_FILLS = {
    "cube": "#ffd9a8",
    "elementwise": "#c9e4ff",
    "broadcast": "#c9e4ff",
    "load": "#f1f1f1",
    "store": "#f1f1f1",
    None: "#d5f0d0",
}


def svg(graph: "Graph") -> str:
    """Data flows downwards. A node's tooltip is its line of the listing."""
    places = _places(graph)
    corners = {
        node: (_MARGIN + column * _COLUMN, _TITLE + row * _ROW)
        for node, (row, column) in places.items()
    }
    width = max((x for x, _ in corners.values()), default=_MARGIN) + _BOX_WIDTH + _MARGIN
    height = max((y for _, y in corners.values()), default=0) + _BOX_HEIGHT + _MARGIN
    shapes = [
        f'<rect width="{width}" height="{height}" fill="white" stroke="#ccc"/>',
        f'<text x="{width / 2}" y="17" font-weight="bold">{html.escape(graph.name)}</text>',
    ]
    for node, (x, y) in corners.items():
        for source in node.inputs:
            from_x, from_y = corners[source][0] + _BOX_WIDTH / 2, corners[source][1] + _BOX_HEIGHT
            to_x, turn = x + _BOX_WIDTH / 2, y - (_ROW - _BOX_HEIGHT) / 2
            path = f"M{from_x},{from_y} V{turn - 9} C{from_x},{turn} {to_x},{turn} {to_x},{y}"
            shapes.append(f'<path d="{path}" fill="none" stroke="#555"/>')
    for node, (x, y) in corners.items():
        shapes.append(_box(node, x, y))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'font-family="sans-serif" font-size="11" text-anchor="middle">{"".join(shapes)}</svg>'
    )


def _places(graph: "Graph") -> dict["Node", tuple[int, int]]:
    """Row and column. Each node lies just above its first reader; long edges keep a column free."""
    consumers = graph.consumers()
    height: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        height[node] = max((height[reader] + 1 for reader in consumers[node]), default=0)
    top = max(height.values(), default=0)
    occupied: dict[int, set[int]] = collections.defaultdict(set)
    places: dict[Node, tuple[int, int]] = {}
    for node in sorted(graph.nodes, key=height.__getitem__):
        readers = consumers[node]
        row = top - height[node]
        rows = range(row, max((places[reader][0] for reader in readers), default=row + 1))
        column = min((places[reader][1] for reader in readers), default=0)
        while any(column in occupied[each] for each in rows):
            column += 1
        for each in rows:
            occupied[each].add(column)
        places[node] = row, column
    return places


def _box(node: "Node", x: int, y: int) -> str:
    detail = str(node.attributes["value"]) if node.op == "Scalar" else node.name
    detail = detail if len(detail) <= 23 else f"{detail[:22]}…"
    middle = x + _BOX_WIDTH / 2
    return (
        f"<g><title>{html.escape(repr(node))}</title>"
        f'<rect x="{x}" y="{y}" width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" rx="5" '
        f'fill="{_FILLS[node.kind]}" stroke="#555"/>'
        f'<text x="{middle}" y="{y + 14}" font-weight="bold">{html.escape(node.op)}</text>'
        f'<text x="{middle}" y="{y + 26}" font-size="9">{html.escape(detail)}</text></g>'
    )
