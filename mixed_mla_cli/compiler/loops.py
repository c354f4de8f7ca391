"""Finds the loops in AMDGCN or SASS."""

import re
from collections.abc import Iterator

import networkx

_INSTRUCTION = re.compile(r"\s+(?:/\*\w+\*/\s+)?(@\S+ +)?([a-zA-Z][\w.]*)([^;]*)")
_BRANCH = re.compile(r"s_c?branch|BRA|CALL")  # SASS leaves a long loop by a call to a local label
_NEVER_FALLS_THROUGH = re.compile(r"(s_branch|s_endpgm|BRA|BRX|EXIT|RET\S*)$")


def _control_flow(assembly: str) -> tuple[list[str], networkx.DiGraph]:
    """Each instruction's opcode, and a graph of their indices."""
    opcodes: list[str] = []
    labels, jumps, graph = {}, {}, networkx.DiGraph()
    for line in assembly.partition(".amdgpu_metadata")[0].splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := _INSTRUCTION.match(line):
            predicate, opcode, operands = instruction.groups()
            if predicate or re.search(r"P\d", operands) or not _NEVER_FALLS_THROUGH.match(opcode):
                graph.add_edge(len(opcodes), len(opcodes) + 1)
            if _BRANCH.match(opcode) and (target := re.search(r"\.L\w+", operands)):
                jumps[len(opcodes)] = target[0]
            opcodes.append(opcode)
    graph.add_edges_from((source, labels[target]) for source, target in jumps.items())
    return opcodes, graph


def _innermost(graph: networkx.DiGraph, marked: set[int]) -> Iterator[list[int]]:
    for body in networkx.strongly_connected_components(graph):
        if len(body) > 1 and body & marked:
            entries = [node for node in body if not body.issuperset(graph.predecessors(node))] or [min(body)]
            inside = graph.subgraph(body).copy()
            inside.remove_edges_from(list(inside.in_edges(entries)))
            yield from list(_innermost(inside, marked)) or [sorted(body)]


def innermost_loops(assembly: str, *wanted: re.Pattern[str]) -> list[list[str]]:
    """The opcodes of the innermost loops that have a wanted one. In each nest, only the first pattern found counts.

    A loop is a cycle of the control flow, since compilers put some of its blocks far from the rest.
    """
    opcodes, graph = _control_flow(assembly)
    bodies: list[list[int]] = []
    for nest in networkx.strongly_connected_components(graph):
        matches = ({index for index in nest if pattern.match(opcodes[index])} for pattern in wanted)
        if len(nest) > 1 and (marked := next(filter(None, matches), None)):
            bodies += _innermost(graph, marked)
    return [[opcodes[index] for index in body] for body in sorted(bodies)]
