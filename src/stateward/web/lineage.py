"""Lays out a lineage graph: sources on the left, and each fact to the right of what it rests on."""

from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from statistics import fmean

from msgspec import Struct

from stateward.log.records import Pin
from stateward.memory.types import Finding

MOST_FACTS = 40
WIDTH, HEIGHT = 208, 52
_ACROSS, _DOWN, _MARGIN = WIDTH + 52, HEIGHT + 14, 4


class Node(Struct):
    """A version of a fact, or without one, a source."""

    name: str
    fact: Finding | None
    x: int = 0
    y: int = 0


class Edge(Struct):
    start: Node
    end: Node

    @property
    def path(self) -> str:
        x1, y1 = self.start.x + WIDTH, self.start.y + HEIGHT // 2
        x2, y2 = self.end.x - 2, self.end.y + HEIGHT // 2
        turn = x2 - (_ACROSS - WIDTH) + 2
        return f"M{x1} {y1}H{turn}C{turn + 26} {y1} {x2 - 30} {y2} {x2} {y2}"


class Graph(Struct):
    nodes: list[Node]
    edges: list[Edge]
    width: int
    height: int
    omitted: int


def draw(facts: Sequence[Finding], sources: Iterable[str], omitted: int = 0) -> Graph:
    """An edge is drawn where both of its ends are given."""
    nodes: dict[str | Pin, Node] = {name: Node(name, None) for name in sources}
    nodes.update({(fact.key, fact.generation): Node(fact.key, fact) for fact in facts})
    parents = {
        name: [p for p in (*node.fact.derived_from, node.fact.source) if p in nodes]
        if node.fact
        else []
        for name, node in nodes.items()
    }
    try:
        order = list(TopologicalSorter(parents).static_order())
    except CycleError:  # Only a forged log has one, and the gate withholds it.
        order = list(nodes)
    depth: dict[str | Pin, int] = {}
    for name in order:
        depth[name] = max((depth.get(parent, 0) + 1 for parent in parents[name]), default=0)
    # A source stands just before the first fact that it gave, which keeps its edges short.
    for name in nodes:
        if isinstance(name, str):
            children = [depth[child] for child in nodes if name in parents[child]]
            depth[name] = min(children, default=1) - 1

    def level(name: str | Pin) -> float:
        above = [nodes[parent].y for parent in parents[name]]
        return fmean(above) if above else float("inf")

    for column in sorted(set(depth.values())):
        names = sorted((name for name in nodes if depth[name] == column), key=level)
        # An edge that passes through this column keeps its row free.
        taken = {
            nodes[parent].y
            for child, above in parents.items()
            for parent in above
            if depth[parent] < column < depth[child]
        }
        y = _MARGIN
        for name in names:
            while y in taken:
                y += _DOWN
            nodes[name].x, nodes[name].y = _MARGIN + column * _ACROSS, y
            y += _DOWN
    return Graph(
        sorted(nodes.values(), key=lambda node: (node.x, node.y)),
        [Edge(nodes[parent], nodes[child]) for child in nodes for parent in parents[child]],
        max(node.x for node in nodes.values()) + WIDTH + _MARGIN,
        max(node.y for node in nodes.values()) + HEIGHT + _MARGIN,
        omitted,
    )
