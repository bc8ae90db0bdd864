"""Traversals of the IR that use no Python recursion, since a chain of 100,000 nodes is ordinary."""

from collections.abc import Callable, Generator, Iterable
from typing import Any

from cogspec.ir.node import RANDOM, Node, Operand, is_random

type Recursion[T] = Generator[Recursion[Any], Any, T]


def sort_topologically(roots: Iterable[Operand], get_children: Callable[[Node], list[Node]]) -> list[Node]:
    """Return the nodes that are reachable from `roots` through `get_children`, each after its children."""
    order: list[Node] = []
    is_finished: dict[Node, bool] = {}
    stack = [root for root in roots if isinstance(root, Node)][::-1]
    while stack:
        node = stack[-1]
        state = is_finished.get(node)
        if state is None:
            is_finished[node] = False
            stack += get_children(node)[::-1]
        elif not is_finished[stack.pop()]:
            is_finished[node] = True
            order.append(node)
    return order


def run_trampoline[T](call: Recursion[T]) -> T:
    """Run the generator `call`, which yields each recursive call and is sent its result, on an explicit stack."""
    stack: list[Recursion[Any]] = [call]
    result: Any = None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    final_result: T = result
    return final_result


def get_node_operands(node: Node) -> list[Node]:
    return [operand for operand in node.operands if isinstance(operand, Node)]


def get_random_operands(node: Node) -> list[Node]:
    return [operand for operand in node.operands if isinstance(operand, Node) and operand.flags & RANDOM]


def list_random_nodes(*roots: Operand) -> list[Node]:
    """Return the nodes under `roots` that read a random variable, in topological order."""
    return sort_topologically(filter(is_random, roots), get_random_operands)
