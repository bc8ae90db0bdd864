"""Checks the structural invariants of the IR."""

from collections.abc import Iterator, Sequence

from cogspec.ir.axes import get_shape, sort_axes
from cogspec.ir.node import CARRIED, DEFERRED, NON_CONSTANT, PARAMETRIC, RANDOM, Node, Operand, get_axes, merge_flags
from cogspec.ir.nodes.elementwise import Elementwise, Identity
from cogspec.ir.nodes.indexing import Gather
from cogspec.ir.nodes.loops import FixedPoint
from cogspec.ir.nodes.probabilistic import RandomVariableRef
from cogspec.ir.nodes.reductions import Contract, Reduce
from cogspec.ir.nodes.scan import Scan
from cogspec.ir.primitives import IDENTITIES, PRIMITIVES
from cogspec.ir.printer import format_ir, get_referenced_nodes
from cogspec.ir.traversal import sort_topologically


class VerificationError(AssertionError):
    """The IR violates an invariant. This is a bug in the interpreter."""


def verify_ir(outputs: Sequence[Operand], forbidden_flags: int = 0) -> None:
    """Raise `VerificationError` unless `outputs` are well formed, closed, and free of `forbidden_flags`."""
    if unexpected := merge_flags(outputs) & (forbidden_flags | CARRIED):
        raise VerificationError(f"an output has the forbidden flags {unexpected:#b}")
    for node in sort_topologically(outputs, get_referenced_nodes):
        for violation in _find_violations(node):
            raise VerificationError(f"{violation}: {format_ir([node]).splitlines()[-2]}")


def _find_violations(node: Node) -> Iterator[str]:
    if node.axes != sort_axes(node.axes):
        yield "the axes are not sorted and distinct"
    if node.axes != node.infer_axes():
        yield f"the axes should be {node.infer_axes()}"
    inherited = merge_flags(node.operands)
    if isinstance(node, Identity):
        inherited &= RANDOM | PARAMETRIC | CARRIED | DEFERRED
    if inherited & ~node.flags:
        yield "a flag of an operand is missing"
    match node:
        case Elementwise() if node.op not in PRIMITIVES:
            yield "the primitive is unknown"
        case Reduce() if node.op not in IDENTITIES or node.axis not in get_axes(node.operands[0]):
            yield "the primitive is not associative, or the operand lacks the reduced axis"
        case Gather() if merge_flags(node.operands[1:]) & (PARAMETRIC | CARRIED):
            yield "an index depends on a parameter or a carry"
        case Gather() if not set(node.indexed_axes) <= set(get_axes(node.operands[0])):
            yield "the source lacks an indexed axis"
        case Contract() if [get_shape(get_axes(operand)) for operand in node.operands] != [*map(get_shape, node.views)]:
            yield "a view differs in shape from its operand"
        case FixedPoint() if [update.axes for update in node.updates] != [carry.axes for carry in node.carries]:
            yield "an update differs in axes from its carry"
        case Scan() if list(map(get_axes, node.updates)) != [carry.axes for carry in node.carries]:
            yield "an update differs in axes from its carry"
        case Scan() if [get_axes(x) for x in node.get_sequences()] != [
            sort_axes([node.axis, *s.axes]) for s in node.slices
        ]:
            yield "a sequence differs in axes from its slice"
        case RandomVariableRef() if merge_flags(node.operands[:1]) & NON_CONSTANT:
            yield "the variable's index is not constant"
