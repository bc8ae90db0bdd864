"""Greedy elimination orders: min-weight, weighted min-fill and min-fill (Koller & Friedman 2009, section 9.4.3)."""

import heapq
import math
from collections.abc import Callable, Collection, Iterable, Mapping

from cogspec.ir.evaluator import MAX_ELEMENTS, make_array_size_error

type Graph = dict[int, set[int]]  # each variable is among its own neighbours
type StateCounts = Mapping[int, int]

_SEARCH_THRESHOLD = 100_000  # elements; below it, finding a better order would take longer than it saves
_MAX_STEP_COST = 8 * MAX_ELEMENTS  # elements of one product, which is summed without being stored
_MAX_REMAINING_FOR_RETRY = 250  # with more variables left when min-weight fails, no other heuristic is tried
_MAX_SCORED_DEGREE = 60


def find_elimination_order(scopes: Iterable[tuple[int, ...]], sizes: StateCounts, kept: Collection[int]) -> list[int]:
    """Order the variables of `scopes` that are not in `kept`, or raise an error if every order found is too costly."""
    graph = _build_interaction_graph(scopes)
    costs, order = _order_greedily(graph, sizes, kept, _compute_weight)
    if len(graph) - len(kept) - len(order) <= _MAX_REMAINING_FOR_RETRY:
        for score, threshold in ((_compute_weighted_fill, _SEARCH_THRESHOLD), (_compute_fill, 50 * _SEARCH_THRESHOLD)):
            if sum(costs) > threshold:
                costs, order = min((costs, order), _order_greedily(graph, sizes, kept, score), key=_get_order_cost)
    if max(costs, default=0) > _MAX_STEP_COST:
        raise make_array_size_error(max(costs))
    return order


def estimate_elimination_costs(scopes: Iterable[tuple[int, ...]], sizes: StateCounts) -> list[int]:
    """Return the size of each product in a min-weight elimination of `scopes`, up to the first that is too large."""
    return _order_greedily(_build_interaction_graph(scopes), sizes, (), _compute_weight)[0]


def _build_interaction_graph(scopes: Iterable[tuple[int, ...]]) -> Graph:
    graph: Graph = {}
    for scope in scopes:
        for variable in scope:
            graph.setdefault(variable, set()).update(scope)
    return graph


def _get_order_cost(candidate: tuple[list[int], list[int]]) -> tuple[bool, int]:
    return max(candidate[0]) > _MAX_STEP_COST, sum(candidate[0])


def _order_greedily(
    original: Graph, sizes: StateCounts, kept: Collection[int], score: Callable[[Graph, StateCounts, int], int]
) -> tuple[list[int], list[int]]:
    """Return the cost and the variable of each step, which eliminates the variable with the lowest `score`."""
    graph = {variable: set(neighbours) for variable, neighbours in original.items()}

    def make_heap_entry(variable: int) -> tuple[float, int]:
        return (score(graph, sizes, variable) if len(graph[variable]) < _MAX_SCORED_DEGREE else math.inf), variable

    entries = {variable: make_heap_entry(variable) for variable in graph if variable not in kept}
    heap = sorted(entries.values())
    costs: list[int] = []
    order: list[int] = []
    while entries and (not costs or costs[-1] <= _MAX_STEP_COST):
        entry = heapq.heappop(heap)
        if entries.get(variable := entry[1]) is not entry:
            continue
        costs.append(_compute_weight(graph, sizes, variable))
        order.append(variable)
        del entries[variable]
        neighbours = graph.pop(variable) - {variable}
        for neighbour in neighbours:
            graph[neighbour].discard(variable)
            graph[neighbour] |= neighbours
        for neighbour in neighbours & entries.keys():
            entries[neighbour] = make_heap_entry(neighbour)
            heapq.heappush(heap, entries[neighbour])
    return costs, order


def _compute_weight(graph: Graph, sizes: StateCounts, variable: int) -> int:
    return math.prod(map(sizes.__getitem__, graph[variable]))


def _compute_fill(graph: Graph, sizes: StateCounts, variable: int) -> int:
    neighbours = graph[variable]
    return sum([len(neighbours - graph[neighbour]) for neighbour in neighbours])


def _compute_weighted_fill(graph: Graph, sizes: StateCounts, variable: int) -> int:
    neighbours = graph[variable]
    return sum([sizes[other] * sum(map(sizes.__getitem__, neighbours - graph[other])) for other in neighbours])
