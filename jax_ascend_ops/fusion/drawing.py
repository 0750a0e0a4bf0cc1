"""Draws graphs as SVG, for notebooks. Graphviz is not used because pip cannot install it."""

import collections
import html
from collections.abc import Sequence

from jax_ascend_ops.fusion.nodes import Node, consumers_of

# In pixels.
_BOX_WIDTH, _BOX_HEIGHT = 124, 32
_COLUMN_WIDTH, _ROW_HEIGHT = 138, 50
_TITLE_HEIGHT, _MARGIN = 28, 10
_FILLS = {
    "cube": "#ffd9a8",
    "elementwise": "#c9e4ff",
    "broadcast": "#c9e4ff",
    "load": "#f1f1f1",
    "store": "#f1f1f1",
    None: "#d5f0d0",
}
_LEGEND = {
    "cube": "cube: a matmul, after Ascend's matrix unit",
    "elementwise": "vector: an elementwise op, after its vector unit",
    "load": "a load or store",
    None: "an array in memory or a constant; a Workspace holds the product",
}


def legend() -> str:
    """HTML that says what the colour of a box means."""
    entries = (
        f'<span style="background: {_FILLS[kind]}; color: black; padding: 2px 6px">'
        f"{html.escape(text)}</span>"
        for kind, text in _LEGEND.items()
    )
    return f"<p>{' '.join(entries)}</p>"


def svg(title: str, nodes: Sequence[Node]) -> str:
    """Draws nodes given in topological order. Data flows downwards, and tooltips give details."""
    corners = {
        node: (_MARGIN + column * _COLUMN_WIDTH, _TITLE_HEIGHT + row * _ROW_HEIGHT)
        for node, (row, column) in _grid_positions(nodes).items()
    }
    width = max((x for x, _ in corners.values()), default=_MARGIN) + _BOX_WIDTH + _MARGIN
    height = max((y for _, y in corners.values()), default=0) + _BOX_HEIGHT + _MARGIN
    shapes = [
        f'<rect width="{width}" height="{height}" fill="white" stroke="#ccc"/>',
        f'<text x="{width / 2}" y="17" font-weight="bold">{html.escape(title)}</text>',
    ]
    for node, (x, y) in corners.items():
        for source in node.inputs:
            from_x, from_y = corners[source][0] + _BOX_WIDTH / 2, corners[source][1] + _BOX_HEIGHT
            to_x, bend = x + _BOX_WIDTH / 2, y - (_ROW_HEIGHT - _BOX_HEIGHT) / 2
            path = f"M{from_x},{from_y} V{bend - 9} C{from_x},{bend} {to_x},{bend} {to_x},{y}"
            shapes.append(f'<path d="{path}" fill="none" stroke="#555"/>')
    for node, (x, y) in corners.items():
        shapes.append(_box(node, x, y))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'font-family="sans-serif" font-size="11" text-anchor="middle">{"".join(shapes)}</svg>'
    )


def _grid_positions(nodes: Sequence[Node]) -> dict[Node, tuple[int, int]]:
    """The row and column of each node.

    A node sits one row above its highest consumer. Its column stays free down to its lowest
    consumer, so that no edge runs through a box.
    """
    consumers = consumers_of(nodes)
    height: dict[Node, int] = {}
    for node in reversed(nodes):
        height[node] = max((height[consumer] + 1 for consumer in consumers[node]), default=0)
    top = max(height.values(), default=0)
    occupied: dict[int, set[int]] = collections.defaultdict(set)
    positions: dict[Node, tuple[int, int]] = {}
    for node in sorted(nodes, key=height.__getitem__):
        below = [positions[consumer] for consumer in consumers[node]]
        row = top - height[node]
        rows = range(row, max((each for each, _ in below), default=row + 1))
        column = min((each for _, each in below), default=0)
        while any(column in occupied[each] for each in rows):
            column += 1
        for each in rows:
            occupied[each].add(column)
        positions[node] = row, column
    return positions


def _box(node: Node, x: int, y: int) -> str:
    detail = str(node.attributes["value"]) if node.op == "Scalar" else node.name
    detail = detail if len(detail) <= 23 else f"{detail[:22]}…"
    middle = x + _BOX_WIDTH / 2
    tooltip = f"{node!r}\n{_LEGEND['cube']}" if node.kind == "cube" else repr(node)
    return (
        f"<g><title>{html.escape(tooltip)}</title>"
        f'<rect x="{x}" y="{y}" width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" rx="5" '
        f'fill="{_FILLS[node.kind]}" stroke="#555"/>'
        f'<text x="{middle}" y="{y + 14}" font-weight="bold">{html.escape(node.op)}</text>'
        f'<text x="{middle}" y="{y + 26}" font-size="9">{html.escape(detail)}</text></g>'
    )
