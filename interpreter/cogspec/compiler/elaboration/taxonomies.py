"""Elaborates category trees, which are declared, read from a table, or clustered from a similarity matrix."""

from collections import Counter

import numpy as np

from cogspec.compiler.elaboration.context import Frame
from cogspec.compiler.elaboration.matrices import evaluate_static_matrix, read_column_rows
from cogspec.compiler.semantics.scopes import Binding
from cogspec.compiler.semantics.values import Category, Plate, Value, describe_value, format_value
from cogspec.errors import DeclarationError, DomainError, Span, SpecTypeError
from cogspec.syntax import ast


def elaborate_category(frame: Frame, node: ast.Category, binding: Binding) -> Value:
    if not isinstance(binding.cache, Category) or len(binding.statements) > 1:
        if node.origin:
            rows, _ = read_column_rows(frame, node.origin)
            children = _build_forest([tuple(map(_to_label, row)) for row in rows])
        else:
            children = [_elaborate_child(frame, member) for member in node.members]
        if not children:
            raise DeclarationError(node.span, f"the category `{binding.name}` has no members")
        tree = Category(binding.name, children)
        _check_unique_nodes(tree, node.span)
        binding.cache = tree
    return binding.cache


def get_parent_category(child: Category, tree: Category) -> Category:
    if (index := tree.nodes.find_index(child)) is None:
        raise tree.nodes.make_membership_error(child, None, f"in the tree `{tree}`")
    if index == 0:
        raise DomainError(None, f"`{tree}` is the root, and has no parent")
    return tree.parents[tree.nodes.members[index]]


def cluster_by_average_linkage(similarity: Value, span: Span) -> Category:
    """Return the UPGMA tree (Sokal and Michener, 1958) for the distances 1 - `similarity`.

    The length of a branch is the difference between the merge heights of its ends.
    """
    if not isinstance(similarity, Plate) or len(similarity.keys) != 2 or similarity.keys[0] != similarity.keys[1]:
        raise SpecTypeError(span, f"`cluster` takes a similarity matrix, not {describe_value(similarity)}")
    distances = 1 - evaluate_static_matrix(similarity, span)
    np.fill_diagonal(distances, np.inf)
    if not len(distances) or (distances < -1e-12).any():
        hint = "Scale them, as in `cluster(judged / 20)`."
        raise DomainError(span, "`cluster` needs similarities of at most 1", hint)
    labels = list(map(_to_label, similarity.keys[0]))
    trees, indices = [Category(label) for label in labels], np.arange(len(labels))
    heights, sizes = np.zeros(len(trees)), np.ones(len(trees))
    nearest = distances.argmin(1)
    for _ in range(len(trees) - 1):
        closest = int(distances[indices, nearest].argmin())
        left, right = sorted([closest, int(nearest[closest])])
        height = distances[left, right]
        for child in (left, right):
            trees[child].length = max(float(height - heights[child]), 0)
        merged = (distances[left] * sizes[left] + distances[right] * sizes[right]) / (sizes[left] + sizes[right])
        sizes[left], heights[left] = sizes[left] + sizes[right], height
        trees[left] = Category(f"{labels[left]} and {sizes[left] - 1:.0f} more", [trees[left], trees[right]], length=0)
        distances[left], distances[:, left] = merged, merged
        distances[right], distances[:, right] = np.inf, np.inf
        stale = np.flatnonzero((nearest == left) | (nearest == right) | (indices == left))
        nearest[stale] = distances[stale].argmin(1)
    return trees[0]


def _elaborate_child(frame: Frame, node: ast.Name | ast.Literal) -> Category:
    binding = frame.scope.lookup(node.text) if isinstance(node, ast.Name) else None
    if isinstance(binding, Binding) and isinstance(binding.node, ast.Category):
        if isinstance(child := frame.elaborate_binding(binding, node.span), Category):
            return child
        raise SpecTypeError(node.span, f"`{binding.name}` is not a category under the `when` that holds here")
    return Category(node.text if isinstance(node, ast.Name) else format_value(node.value))


def _to_label(value: Value) -> str:
    """Return `value` as a label. `Text` stays `Text`, so that it still matches without regard to case."""
    return value if isinstance(value, str) else format_value(value)


def _build_forest(paths: list[tuple[str, ...]]) -> list[Category]:
    """Return the trees whose root-to-leaf paths are `paths`, such as (mammal, cow)."""
    subpaths_by_root: dict[str, list[tuple[str, ...]]] = {}
    for path in filter(None, paths):
        subpaths_by_root.setdefault(path[0], []).append(path[1:])
    return [Category(root, _build_forest(subpaths)) for root, subpaths in subpaths_by_root.items()]


def _check_unique_nodes(tree: Category, span: Span) -> None:
    [(name, count)] = Counter(tree.nodes).most_common(1)
    if count > 1:
        parents = [f"`{node}`" for node in tree.nodes for child in node.children if child == name]
        detail = f"under {' and under '.join(parents[:2])}" if len(parents) > 1 else "as a category and inside itself"
        raise DeclarationError(span, f"`{name}` occurs twice in `{tree}`: {detail}", "A tree has each member once.")
